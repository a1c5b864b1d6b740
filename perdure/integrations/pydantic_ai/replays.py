"""Makes pydantic-ai treat a tool call as its records say, whatever a deploy has changed."""

from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolCallPart, ToolDefinition
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.durable_exec._toolset import CallToolResult, unwrap_tool_call_result
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR

from perdure.integrations.common.changes import changes_so_far
from perdure.integrations.common.retired import Retired
from perdure.integrations.common.tool_calls import context
from perdure.integrations.pydantic_ai.calls import PydanticCall, find_call
from perdure.integrations.pydantic_ai.results import restored
from perdure.integrations.pydantic_ai.steps import absorbed, admit
from perdure_actors.public import PerdureError

_KEY = "perdure.retired"

_Validated = ValidatedToolCall[Any]


async def follow_records(manager: ToolManager[Any], calls: list[PydanticCall]) -> None:
    """The changes to `manager` last for this response only, so the model is never offered one."""
    assert manager.tools is not None
    past = {c.part.tool_call_id: c for c in calls if c.was_made() or c.was_asked_about()}
    for name in dict.fromkeys(call.name for call in calls):
        of_tool = [call for call in calls if call.name == name]
        tool = manager.tools.get(name)
        tool = await _stand_in(manager, of_tool) if tool is None else _as_it_was(tool, of_tool)
        if tool is not None:
            manager.tools = manager.tools | {name: tool}
    if past:
        # Outside every hook and wrapper, any of which may be what now refuses the call.
        vars(manager).update(
            validate_tool_call=partial(_validate, manager, past),
            execute_tool_call=partial(_execute, manager, past),
        )


def _as_it_was(tool: ToolsetTool[Any], calls: list[PydanticCall]) -> ToolsetTool[Any] | None:
    """The tool, if its declaration has gained an approval since these calls were made."""
    kind, position = tool.tool_def.kind, context().position
    # A record that the handler has passed is an earlier attempt's, for which approval is waived.
    if kind in ("unapproved", "external") and all(
        call.was_made() and not call.was_asked_about() and (call.made_at() or 0) > position
        for call in calls
    ):
        return replace(tool, tool_def=replace(tool.tool_def, kind="function"))
    return None


async def _stand_in(
    manager: ToolManager[Any], calls: list[PydanticCall]
) -> ToolsetTool[Any] | None:
    retired = Retired(calls[0].name, calls[0].step)
    if not any([await retired.was_called(c.part.tool_call_id, c, c.is_defined) for c in calls]):
        return None
    return ToolsetTool(
        toolset=manager.toolset,
        tool_def=ToolDefinition(name=retired.name, metadata={_KEY: retired}),
        max_retries=manager.default_max_retries,
        args_validator=TOOL_SCHEMA_VALIDATOR,
    )


def stands_in(tool: ToolDefinition) -> bool:
    return _KEY in (tool.metadata or ())


async def answer(ctx: RunContext[Any], tool: ToolDefinition, part: ToolCallPart, args: Any) -> Any:
    assert tool.metadata is not None
    retired: Retired = tool.metadata[_KEY]
    if (call := find_call(ctx, part.tool_call_id)) is not None:
        await admit(ctx, call)
    result = await retired.answer(part.tool_call_id, partial(_load, ctx))
    return await _edited(ctx, tool, part, args, result)


async def _edited(
    ctx: RunContext[Any], tool: ToolDefinition, part: ToolCallPart, args: Any, result: Any
) -> Any:
    """A hook may redact results, so a record that bypasses the others still goes through it."""
    assert ctx.root_capability is not None
    return await ctx.root_capability.after_tool_execute(
        ctx, call=part, tool_def=tool, args=args, result=result
    )


def _load(ctx: RunContext[Any], record: dict[str, Any]) -> Any:
    outcome = JSON_CODEC.load(CallToolResult, absorbed(record, ctx, changes_so_far())["value"])
    return unwrap_tool_call_result(restored(outcome, record))


async def _validate(
    manager: ToolManager[Any], past: dict[str, PydanticCall], part: ToolCallPart, **options: Any
) -> _Validated:
    """Validators still run, since their steps have records to claim. They only cannot refuse."""
    validate = partial(ToolManager.validate_tool_call, manager, part, **options)
    call = past.get(part.tool_call_id)
    if call is None or not (call.was_made() or call.was_asked_about()):
        return await validate()
    try:
        validated = await validate(wrap_validation_errors=False)
    except (ValidationError, ModelRetry, ToolFailed):
        assert manager.tools is not None
        tool, approved = manager.tools[call.name], options.get("approved", False)
        ctx = manager._build_tool_context(part, tool, allow_partial=False, approved=approved)
        validated = ValidatedToolCall(part, tool, ctx, True, part.args_as_dict())
        if call.was_asked_about():
            validated.deferral = ApprovalRequired()
    return validated if call.was_asked_about() else replace(validated, deferral=None)


async def _execute(
    manager: ToolManager[Any], past: dict[str, PydanticCall], validated: _Validated, **options: Any
) -> Any:
    execute = partial(ToolManager.execute_tool_call, manager, validated, **options)
    call, tool, ctx = past.get(validated.call.tool_call_id), validated.tool, validated.ctx
    if call is None or tool is None or stands_in(tool.tool_def) or not call.was_made():
        return await execute()
    made = call.made_at()
    try:
        result = await execute()
    except Exception as error:
        asks_again = isinstance(error, ApprovalRequired) and call.was_asked_about()
        if call.made_at() != made or asks_again or isinstance(error, PerdureError):
            raise
    else:
        if call.made_at() != made:
            return result
    # The record is still unclaimed, so a hook or a wrapper has kept the call from it.
    await admit(ctx, call)
    result = _load(ctx, await Retired(call.name, call.step).record(call.identity))
    return await _edited(ctx, tool.tool_def, call.part, validated.validated_args, result)
