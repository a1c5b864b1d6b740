"""The tool calls of a pydantic-ai agent's latest response, and where their records are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import ModelResponse, RunContext, ToolCallPart, toolsets

from perdure.integrations.common.calls import Approver
from perdure.integrations.common.tool_calls import ToolCall, context, step_position
from perdure_actors.lowlevel import HandlerContext


@dataclass
class PydanticCall(ToolCall):
    """A tool call in a response of a pydantic-ai agent's model."""

    agent: str
    part: ToolCallPart
    #: The identity of the model request that follows, unless a tool adds a prompt to it.
    answer: dict[str, Any]
    #: Whether the agent has the tool in its code, though `prepare` or a filter may hide it.
    is_defined: bool
    approver: Approver
    #: Its arguments as they were last validated, and as an approver saw and granted them.
    validated: dict[str, Any] | None = None
    approved: Any = None

    def asked_at(self) -> int | None:
        return step_position(approval_step_name(self.agent, self.name), call_identity(self.part))

    def answered_at(self) -> int | None:
        return step_position(model_step_name(self.agent), self.answer)


# By the handler, the agent's run and the id that the model gave.
_latest: WeakKeyDictionary[HandlerContext, dict[str | None, dict[str, PydanticCall]]]
_latest = WeakKeyDictionary()


def open_calls(
    agent: str, approver: Approver, ctx: RunContext[Any], response: ModelResponse
) -> list[PydanticCall]:
    assert ctx.tool_manager is not None
    ids = [part.tool_call_id for part in response.tool_calls]
    answer = {"turn": ctx.run_step + 1} | question([], ids)
    calls = {}
    for part in response.tool_calls:
        own_name = next(_own_names(ctx.tool_manager.toolset, part.tool_name), None)
        calls[part.tool_call_id] = PydanticCall(
            name=part.tool_name,
            step=tool_step_name(agent, own_name or part.tool_name),
            identity={"turn": ctx.run_step} | call_identity(part),
            agent=agent,
            part=part,
            answer=answer,
            is_defined=own_name is not None,
            approver=approver,
        )
    _latest.setdefault(context(), {})[ctx.run_id] = calls
    return list(calls.values())


def find_call(ctx: RunContext[Any], call_id: str | None) -> PydanticCall | None:
    """None for a call that a tool has made up, as a sandbox's does."""
    return _latest.get(context(), {}).get(ctx.run_id, {}).get(call_id or "")


def close_calls(ctx: RunContext[Any], *, failed: bool = False) -> None:
    for call in _latest.get(context(), {}).pop(ctx.run_id, {}).values():
        # After a failure a resume may yet run a tool in the handler, which leaves no record.
        if not call.reached and (call.is_step or not failed):
            call.note_refusal()


def _own_names(toolset: toolsets.AbstractToolset[Any], name: str) -> Iterator[str]:
    """What a function tool that the model calls `name` is called in its own toolset."""
    match toolset:
        case toolsets.PrefixedToolset():
            if name.startswith(prefix := f"{toolset.prefix}_"):
                yield from _own_names(toolset.wrapped, name.removeprefix(prefix))
        case toolsets.RenamedToolset():
            if name in toolset.name_map or name not in toolset.name_map.values():
                yield from _own_names(toolset.wrapped, toolset.name_map.get(name, name))
        case toolsets.WrapperToolset():
            yield from _own_names(toolset.wrapped, name)
        case toolsets.CombinedToolset():
            for member in toolset.toolsets:
                yield from _own_names(member, name)
        case toolsets.FunctionToolset() if name in toolset.tools:
            yield name


def model_step_name(agent: str) -> str:
    return f"{agent}.model"


def tool_step_name(agent: str, tool: str) -> str:
    return f"{agent}.tool.{tool}"


def approval_step_name(agent: str, tool: str) -> str:
    return f"{agent}.approval.{tool}"


def question(prompts: list[str], answered: list[str]) -> dict[str, Any]:
    return {"prompt": prompts, "after": sorted(answered)}


def call_identity(call: ToolCallPart) -> dict[str, Any]:
    """The call as the model made it. Validation may add defaults that differ every time."""
    return {"id": call.tool_call_id, "args": call.args}
