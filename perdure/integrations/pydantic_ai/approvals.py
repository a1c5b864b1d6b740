"""Asks about a tool call, and sees to it that the tool gets the arguments that were approved."""

from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr
from pydantic_ai import ToolCallPart
from pydantic_ai._deferred import jsonable_validated_args
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.tool_manager import ToolManager, ValidatedToolCall

from perdure.integrations.common.approved import as_approved
from perdure.integrations.common.calls import Approver, recorded
from perdure.integrations.common.tool_calls import context, step_position
from perdure.integrations.pydantic_ai.calls import PydanticCall, approval_step_name, call_identity

_Validated = ValidatedToolCall[Any]


async def ask(
    agent: str, approver: Approver, part: ToolCallPart, args: Any, again: bool = False
) -> tuple[Any, str | None]:
    """Gives the arguments that were asked about, and what to tell the model if they are denied."""

    async def as_they_are_now() -> Any:
        return args

    # A default that differs every time would make each replay a new request.
    step = approval_step_name(agent, part.tool_name)
    asked = await recorded(step, _identity(part, again), as_they_are_now, {})
    return asked, await approver.refusal(part.tool_name, asked)


async def ask_about(call: PydanticCall, args: Any, again: bool = False) -> str | None:
    asked, refusal = await ask(call.agent, call.approver, call.part, args, again)
    call.approved = asked if refusal is None else None
    return refusal


def _identity(part: ToolCallPart, again: bool) -> dict[str, Any]:
    return call_identity(part) | ({"again": True} if again else {})


def shown(value: Any) -> Any:
    """Arguments as JSON, but with what a model's serializer would keep from an approver."""
    if context().rules_version > 1:
        if isinstance(value, SecretStr | SecretBytes):
            return value  # the request masks it, and says so
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: shown(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [shown(item) for item in value]
    plain = jsonable_validated_args({"": value})[""]
    if isinstance(value, BaseModel) and type(plain) is dict and context().rules_version > 1:
        for name, field in type(value).model_fields.items():
            plain[field.serialization_alias or name] = shown(getattr(value, name, None))
    return plain


def hold_to_approvals(manager: ToolManager[Any], calls: dict[str, PydanticCall]) -> None:
    """Like `follow_records`, this changes `manager` for one response."""
    vars(manager).update(
        validate_tool_call=partial(_validate, manager.validate_tool_call, calls),
        execute_tool_call=partial(_execute, manager.execute_tool_call, calls),
        _raw_execute=partial(_call_tool, manager._raw_execute, calls),
    )


async def _validate(
    validate: Any, calls: dict[str, PydanticCall], part: ToolCallPart, **options: Any
) -> _Validated:
    validated: _Validated = await validate(part, **options)
    if (call := calls.get(part.tool_call_id)) is not None:
        call.validated = validated.validated_args
    return validated


async def _execute(
    execute: Any, calls: dict[str, PydanticCall], validated: _Validated, **options: Any
) -> Any:
    """Before the hooks, so that they too see what was approved."""
    return await execute(_pinned(validated, calls.get(validated.call.tool_call_id)), **options)


def _pinned(validated: _Validated, call: PydanticCall | None) -> _Validated:
    if call is None or call.approved is None or validated.validated_args is None:
        return validated
    args = as_approved(validated.validated_args, call.approved, shown)
    return replace(validated, validated_args=args)


async def _call_tool(
    call_tool: Any, calls: dict[str, PydanticCall], validated: _Validated, **options: Any
) -> Any:
    """After the hooks. One may have changed the arguments, or a deploy may have added one."""
    call = calls.get(validated.call.tool_call_id)
    if call is not None and call.approved is not None and _needs_asking_again(call, validated):
        refusal = await ask_about(call, shown(validated.validated_args), again=True)
        validated = _pinned(validated, call)
        if refusal is None and _differs(call, validated) and not call.was_made():
            refusal = "The call was not made, as its arguments have changed since its approval."
        if refusal is not None:
            raise _failure(validated, refusal, options.get("wrap_validation_errors", True))
    return await call_tool(validated, **options)


def _needs_asking_again(call: PydanticCall, validated: _Validated) -> bool:
    step = approval_step_name(call.agent, call.name)
    if (asked := step_position(step, _identity(call.part, True))) is not None:
        return asked < (call.answered_at() or asked + 1)
    # A tool in the handler has no record to say that a run of release 0.1 went ahead.
    is_open = not call.was_made() and (call.is_step or context().rules_version > 1)
    return is_open and _differs(call, validated)


def _differs(call: PydanticCall, validated: _Validated) -> bool:
    return bool(shown(validated.validated_args) != call.approved)


def _failure(validated: _Validated, refusal: str, is_wrapped: bool) -> Exception:
    error, part = ToolFailed(refusal), validated.call
    return ToolManager._wrap_error_as_failed(part.tool_name, part, error) if is_wrapped else error
