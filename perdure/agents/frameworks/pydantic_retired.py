"""Stand-ins for the retired tools of a pydantic-ai agent."""

from functools import partial
from typing import Any

from pydantic_ai import ModelResponse, RunContext, ToolDefinition
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.durable_exec._toolset import CallToolResult, unwrap_tool_call_result
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR

from perdure.agents.frameworks.pydantic_steps import call_identity, tool_step_name, unpacked
from perdure.agents.frameworks.retired import Retired

_KEY = "perdure.retired"


async def add_stand_ins(agent: str, ctx: RunContext[Any], response: ModelResponse) -> None:
    """They last for this response only, so the model is never offered one."""
    manager = ctx.tool_manager
    if manager is None or manager.tools is None:
        return
    missing: dict[str, Retired] = {}
    for call in response.tool_calls:
        if (name := call.tool_name) in missing or name not in manager.tools:
            retired = missing.setdefault(name, Retired(name, tool_step_name(agent, name)))
            identity = {"turn": ctx.run_step} | call_identity(call)
            if await retired.was_called(call.tool_call_id, identity):
                tool = ToolsetTool(
                    toolset=manager.toolset,
                    tool_def=ToolDefinition(name=name, metadata={_KEY: retired}),
                    max_retries=manager.default_max_retries,
                    args_validator=TOOL_SCHEMA_VALIDATOR,
                )
                manager.tools = manager.tools | {name: tool}


def stands_in(tool: ToolDefinition) -> bool:
    return _KEY in (tool.metadata or ())


async def answer(ctx: RunContext[Any], tool: ToolDefinition, call_id: str) -> Any:
    assert tool.metadata is not None
    return await tool.metadata[_KEY].answer(call_id, partial(_load, ctx))


def _load(ctx: RunContext[Any], record: dict[str, Any]) -> Any:
    return unwrap_tool_call_result(JSON_CODEC.load(CallToolResult, unpacked(record, ctx)))
