"""pydantic-ai's model requests as a transcript has them."""

from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from pydantic_ai import InstructionPart, ModelRequest
from pydantic_ai.messages import tool_return_ta

from perdure.integrations.common.transcripts import as_json, function_tool, model_request
from perdure_actors.lowlevel import Repeated

#: These say nothing to the model, and would take more room than a message's text.
_BOOKKEEPING = frozenset(
    {"timestamp", "metadata", "id", "provider_name", "provider_details", "ui_visibility"}
)
_SCALARS = frozenset({str, int, float, bool, type(None)})


def request_of(name: str, params: Any) -> dict[str, Any]:
    model, asked = params.run_context.model, params.model_request_parameters
    # A hook may have chosen another model than the run's.
    settings = dict(model.settings or {}) if name == model.model_name else {}
    settings |= params.model_settings or {}
    if (output := asked.output_object) is not None:
        settings["output_schema"] = output.json_schema
    tools: list[Any] = [
        function_tool(tool.name, tool.description, tool.parameters_json_schema)
        for tool in (*asked.function_tools, *asked.output_tools)
    ]
    tools += map(as_json, asked.native_tools)
    # Only the parts are compared with the last request's, since the rest is not recorded.
    contents = [(message.kind, message.parts) for message in params.messages]
    messages = Repeated("messages", contents, _message)
    return model_request(name, _instructions(params), messages, tools, settings)


def _instructions(params: Any) -> str | None:
    if (parts := params.model_request_parameters.instruction_parts) is not None:
        return InstructionPart.join(parts)
    requests = (m for m in reversed(params.messages) if isinstance(m, ModelRequest))
    return next((request.instructions for request in requests), None)


def _message(content: tuple[str, list[Any]]) -> dict[str, Any]:
    """`ModelMessagesTypeAdapter` can load it."""
    return {"kind": content[0], "parts": [_part(part) for part in content[1]]}


def _part(part: Any) -> dict[str, Any]:
    kept = {"part_kind": part.part_kind}
    for name, default in _fields_of(type(part)):  # type: ignore[arg-type]
        if (value := getattr(part, name)) is not default and (
            default is MISSING or value != default
        ):
            kept[name] = value if type(value) in _SCALARS else _as_sent(value)
    return kept


def _as_sent(value: Any) -> Any:
    try:
        return tool_return_ta.dump_python(value, mode="json", by_alias=True, warnings=False)
    except ValueError:
        return value  # the transcript keeps as much of it as is data


@cache
def _fields_of(kind: type) -> list[tuple[str, Any]]:
    """Those to record, each with its default."""
    return [
        (field.name, field.default)
        for field in fields(kind)
        if field.name not in _BOOKKEEPING or field.default is field.default_factory is MISSING
    ]
