"""A node's input, and the requests that it makes to chat models, as a transcript has them."""

from dataclasses import is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage, SystemMessage
from pydantic import BaseModel

from perdure.integrations.common.transcripts import function_tool, model_request
from perdure_actors.lowlevel import Repeated

#: What a message says to a model beside its content, if it has them.
_SENT = ("role", "name", "tool_call_id")
#: Among a model's parameters, those that are no settings, or that the request has elsewhere.
_NO_SETTINGS = ("_type", "model", "model_name", "stream", "tools", "ls_structured_output_format")


def input_of(state: Any) -> dict[str, Any]:
    """Each list in a state may grow, so it is compared with the last of its name."""
    if isinstance(state, BaseMessage):
        return {"input": _item(state)}
    if isinstance(state, BaseModel) or (is_dataclass(state) and hasattr(state, "__dict__")):
        state = vars(state)
    if not isinstance(state, dict):
        return {"input": _field("", state)}
    return {"input": {name: _field(name, value) for name, value in state.items()}}


def _field(name: object, value: Any) -> Any:
    return Repeated(f"state {name}", value, _item) if isinstance(value, list) else _item(value)


def request_of(model: str, messages: list[Any], parameters: dict[str, Any]) -> dict[str, Any]:
    has_system = bool(messages) and isinstance(messages[0], SystemMessage)
    instructions = messages[0].content if has_system else None
    said = Repeated("messages", messages[has_system:], _item)
    tools = [_tool(tool) for tool in parameters.get("tools") or ()]
    settings = {name: value for name, value in parameters.items() if name not in _NO_SETTINGS}
    return model_request(model, instructions, said, tools, settings)


def _tool(tool: Any) -> Any:
    """Each provider has its own form of a function."""
    own = tool.get("function", tool) if type(tool) is dict else None
    if type(own) is not dict or "name" not in own:
        return tool
    parameters = own.get("parameters", own.get("input_schema"))
    return (
        tool
        if parameters is None
        else function_tool(own["name"], own.get("description"), parameters)
    )


def _item(item: Any) -> Any:
    """A message has no id, usage or metadata here. `convert_to_messages` can load it."""
    if not isinstance(item, BaseMessage):
        return item
    fields = vars(item)
    kept = {"type": item.type, "content": item.content}
    kept |= {name: fields[name] for name in _SENT if fields.get(name)}
    if calls := fields.get("tool_calls"):
        kept["tool_calls"] = [
            {name: call[name] for name in ("name", "args", "id")} for call in calls
        ]
    if fields.get("status") == "error":
        kept["status"] = "error"
    return kept | {
        name: value for name, value in item.additional_kwargs.items() if value and name not in kept
    }
