"""The OpenAI Agents SDK's tool calls as steps."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, Unpack

from agents import (
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    ShellTool,
    ToolGuardrailFunctionOutput,
    function_tool,
)
from agents._tool_identity import get_tool_call_trace_name
from agents.usage import _usage_delta

from perdure.integrations.common.calls import StepOptions, checked, lent, recorded
from perdure.integrations.common.mocking import Body, Mockable
from perdure.integrations.common.results import OPENAI_TOOL
from perdure.integrations.common.retired import Retired
from perdure.integrations.common.tool_calls import NOT_MADE
from perdure.integrations.openai_agents import responses, results
from perdure.integrations.openai_agents.calls import OpenAICall
from perdure.integrations.openai_agents.history import note_call
from perdure.integrations.openai_agents.scope import OPTIONS, Scope, active, entered, in_tool
from perdure.integrations.openai_agents.sessions import record_session
from perdure_actors.lowlevel import in_handler
from perdure_actors.public import ConfigError

ToolT = TypeVar("ToolT")

_TOOLS = FunctionTool, CustomTool, ShellTool, LocalShellTool, ApplyPatchTool, ComputerTool
_IN_HANDLER = "make the tool async and mark it @not_a_step, so that it runs in the handler"


def as_step(**options: Unpack[StepOptions]) -> Callable[[ToolT], ToolT]:
    """Give the steps of one tool, or of a session, these options. Put it above `@function_tool`.

    A session that is not derived from `SessionABC` needs `as_step()(session)` if the handler calls
    it before a runner has, or gives it only to `as_tool`.
    """
    return lambda tool: _marked(tool, checked(options, "as_step"))


def not_a_step(tool: ToolT) -> ToolT:
    """Run this tool or session in the handler, where it may call steps, tasks and actors."""
    return _marked(tool, None)


def _marked(tool: ToolT, options: StepOptions | None) -> ToolT:
    if not isinstance(tool, _TOOLS) and not hasattr(tool, "add_items"):
        raise ConfigError(f"{tool!r} is not a tool. Put this decorator above @function_tool.")
    if not isinstance(tool, _TOOLS):
        record_session(tool)
    setattr(tool, OPTIONS, options)
    return tool


def record_tool(tool: Any) -> None:
    if isinstance(tool, FunctionTool | CustomTool):
        # Beneath the SDK's handling of errors, so that the step sees them and can retry.
        holder, name = tool.on_invoke_tool, "_invoke_tool_impl"
        if not hasattr(holder, name):
            holder, name = tool, "on_invoke_tool"  # type: ignore[assignment]
        invoke = getattr(holder, name)
        # A copy of a tool, which may have another name, starts with the original's wrapper.
        if getattr(invoke, "recorded_for", None) is not tool:
            setattr(holder, name, _wrapper(tool, getattr(invoke, "unrecorded", invoke)))
        for guardrail in getattr(tool, "tool_input_guardrails", None) or ():
            vars(guardrail).setdefault("run", partial(_verdict, guardrail))


def _wrapper(tool: Any, invoke: Callable[[Any, str], Any]) -> Any:
    async def bare(ctx: Any, arguments: str) -> Any:
        value = invoke(ctx, arguments)
        return await value if inspect.isawaitable(value) else value

    async def body(ctx: Any, arguments: str) -> Any:
        own = copy(ctx)
        before = copy(ctx.usage)
        own.usage = replace(before, request_usage_entries=[*before.request_usage_entries])
        known = len(before.request_usage_entries)
        token = in_tool.set(asyncio.get_running_loop())
        try:
            with lent(ctx.context, "ctx.context", _IN_HANDLER) as own.context:
                record = dump(await bare(own, arguments))
        finally:
            in_tool.reset(token)
        added = _usage_delta(before, own.usage)  # such as an inner agent's
        added.request_usage_entries = own.usage.request_usage_entries[known:]
        if added.requests or added.total_tokens:
            record["usage"] = responses.dump_usage(added)
        custom = getattr(own, "_custom_data", None)  # an MCP tool leaves it there
        return record | {"custom": custom} if custom else record

    def dump(value: Any) -> dict[str, Any]:
        return results.dump_output(value, getattr(tool, "output_json_schema", None) is not None)

    async def mocked(answer: Body) -> dict[str, Any]:
        return dump(await answer())

    async def make(scope: Scope, call: OpenAICall, ctx: Any, arguments: str) -> Any:
        if not _is_step(tool):
            # An inner agent makes steps of its own, and its text is not the answer.
            with entered(replace(scope, stream=False, begun={})):
                return await bare(ctx, arguments)
        options = getattr(tool, OPTIONS, scope.tool_step)
        run = Mockable(partial(body, ctx, arguments), OPENAI_TOOL, call.shown, mocked)
        record = await recorded(call.step, call.identity, run, options)
        if "usage" in record:
            ctx.usage.add(responses.load_usage(record["usage"]))
        if "custom" in record:
            ctx._custom_data = record["custom"]
        return results.load(record)

    @wraps(invoke)
    async def wrapper(ctx: Any, arguments: str) -> Any:
        if (scope := active.get()) is None or not in_handler():
            return await bare(ctx, arguments)
        call = scope.call(_name(tool), ctx.tool_call_id, arguments)
        with scope.guarded():
            if (refusal := await _last_word(scope, call)) is not None:
                return refusal
            return await note_call(scope, tool, ctx, make(scope, call, ctx, arguments))

    vars(wrapper).update(recorded_for=tool, unrecorded=invoke)
    return wrapper


def _name(tool: Any) -> str:
    return str(getattr(tool, "qualified_name", tool.name))


def _is_step(tool: Any) -> bool:
    return getattr(tool, OPTIONS, {}) is not None and not getattr(tool, "_is_agent_tool", False)


async def _last_word(scope: Scope, call: OpenAICall) -> str | None:
    """What to tell the model if the call is not to be made after all."""
    if call.lacks_approval() and (refusal := await call.ask(scope.approver)) is not None:
        return refusal
    return NOT_MADE if await call.was_refused() else None


async def _verdict(guardrail: Any, data: Any) -> Any:
    """A guardrail still runs, since its steps have records to claim. It only cannot refuse."""
    verdict = await type(guardrail).run(guardrail, data)
    if verdict.behavior["type"] == "allow" or (scope := active.get()) is None or not in_handler():
        return verdict
    ctx = data.context
    call = scope.call(ctx.qualified_tool_name, ctx.tool_call_id, ctx.tool_arguments)
    if call.was_made():
        return ToolGuardrailFunctionOutput.allow(verdict.output_info)
    # Left unclaimed, its request would answer for a later one with the same arguments.
    if call.lacks_approval() and (refusal := await call.ask(scope.approver)) is not None:
        return ToolGuardrailFunctionOutput.reject_content(refusal)
    if call.is_step or verdict.behavior["type"] == "reject_content":
        call.note_refusal()
    return verdict


async def open_calls(scope: Scope, tools: list[Any], output: Sequence[Any]) -> None:
    """`tools` is the SDK's list for this turn, in which it will look up the response's calls."""
    for tool in tools:
        record_tool(tool)  # those of MCP servers are made anew for each turn
    known = {_name(tool): tool for tool in tools}
    items = [item for item in output if item.type in ("function_call", "custom_tool_call")]
    ids = [item.call_id for item in items]
    missing: dict[str, Retired] = {}
    added = {}
    for item in items:
        name = get_tool_call_trace_name(item) or ""
        key = name, item.call_id, item.arguments if item.type == "function_call" else item.input
        call = scope.calls[key] = OpenAICall.of(*key, ids)
        if name in known:
            call.is_step = _is_step(known[name])
            continue
        retired, hidden = missing.setdefault(name, Retired(name, call.step)), _hidden(scope, name)
        if await retired.was_called(item.call_id, call, hidden is not None):
            stand_in = added[name] = _stand_in(scope, retired, item)
            if hidden is not None and isinstance(stand_in, FunctionTool):
                stand_in.tool_output_guardrails = hidden.tool_output_guardrails
    tools += added.values()


def _hidden(scope: Scope, name: str) -> FunctionTool | None:
    """The tool of this name that `is_enabled` keeps from the model."""
    tools = (tool for agent in scope.agents.values() for tool in agent.tools)
    hideable = (t for t in tools if isinstance(t, FunctionTool) and t.is_enabled is not True)
    return next((tool for tool in hideable if _name(tool) == name), None)


def _stand_in(scope: Scope, retired: Retired, call: Any) -> FunctionTool | CustomTool:
    async def invoke(ctx: Any, arguments: str) -> Any:
        with scope.guarded():
            refusal = await _last_word(scope, scope.call(retired.name, ctx.tool_call_id, arguments))
            return refusal or await retired.answer(ctx.tool_call_id, results.load)

    if call.type == "custom_tool_call":
        return CustomTool(call.name, "", invoke)
    # The API gives a deferred tool its own name as a namespace.
    deferred = call.namespace == call.name
    tool = function_tool(lambda: None, name_override=call.name, defer_loading=deferred)
    # Beneath the SDK's handling of errors, so that a recorded one goes to the model as before.
    tool.on_invoke_tool._invoke_tool_impl = invoke  # type: ignore[attr-defined]
    tool._tool_namespace = None if deferred else call.namespace
    return tool
