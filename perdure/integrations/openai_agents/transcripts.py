"""The OpenAI Agents SDK's model requests as a transcript has them."""

from dataclasses import fields, is_dataclass
from typing import Any

from agents import FunctionTool

from perdure.integrations.common.transcripts import as_json, function_tool, model_request
from perdure_actors.lowlevel import Repeated

#: In an item that has its own content, these say nothing to the model.
_BOOKKEEPING = ("id", "status", "provider_data")
_WHOLE = ("message", "function_call", "function_call_output")
#: What a tool has for the handler, and not for the model.
_LOCAL = ("executor", "editor", "computer")


def request_of(
    model: str,
    instructions: str | None,
    input: str | list[Any],
    settings: Any,
    tools: list[Any],
    output_schema: Any = None,
    handoffs: Any = (),
    *others: Any,
    **options: Any,
) -> dict[str, Any]:
    items = [{"role": "user", "content": input}] if isinstance(input, str) else input
    offered = [*map(_tool, tools)]
    offered += [
        function_tool(h.tool_name, h.tool_description, h.input_json_schema) for h in handoffs
    ]
    given = vars(settings) | {
        name: options.get(name) for name in ("previous_response_id", "conversation_id", "prompt")
    }
    if output_schema is not None and not output_schema.is_plain_text():
        given["output_schema"] = output_schema.json_schema()
    return model_request(model, instructions, Repeated("messages", items, _item), offered, given)


def _tool(tool: Any) -> Any:
    if isinstance(tool, FunctionTool):
        return function_tool(tool.qualified_name, tool.description, tool.params_json_schema)
    names = [field.name for field in fields(tool)] if is_dataclass(tool) else []
    own = {name: getattr(tool, name) for name in names if name[0] != "_" and name not in _LOCAL}
    sent = {name: value for name, value in own.items() if value and not callable(value)}
    return as_json({"name": tool.name} | sent)


def _item(item: Any) -> Any:
    if type(item) is not dict or item.get("type", "message") not in _WHOLE:
        return item
    kept = {name: value for name, value in item.items() if name not in _BOOKKEEPING}
    if type(content := kept.get("content")) is list:
        kept["content"] = [_without_empties(part) for part in content]
    return kept


def _without_empties(part: Any) -> Any:
    if type(part) is not dict:
        return part
    return {name: value for name, value in part.items() if value is not None and value != []}
