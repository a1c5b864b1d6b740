"""What nodes return, in a form that can be stored; and what they are given, as an identity."""

from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.store.base import Item, SearchItem
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel

from perdure_actors.lowlevel import flatten
from perdure_actors.public import ConfigError, Unstorable

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_TAG = "$"
_ITEM = ("namespace", "key", "value", "created_at", "updated_at")
#: LangGraph's own classes, which may hold anything, with the arguments that make each again.
_HOLDERS: dict[type, tuple[str, ...]] = {
    Command: ("graph", "update", "resume", "goto"),
    Send: ("node", "arg", "timeout"),
    Overwrite: ("value",),
    Interrupt: ("value", "id", "response_schema"),
    Item: _ITEM,
    SearchItem: (*_ITEM, "score"),
}
_BY_NAME = {kind.__name__: kind for kind in _HOLDERS}


def dump(value: Any) -> Any:
    """The value with LangGraph's own objects as dicts. A step can store the rest as it is."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(dump, value))
    if kind is dict:
        parts = {key: dump(item) for key, item in value.items()}
        return {_TAG: "dict", "items": list(parts.items())} if _TAG in parts else parts
    if kind in _HOLDERS:
        return {
            _TAG: kind.__name__,
            **{name: dump(getattr(value, name)) for name in _HOLDERS[kind]},
        }
    return value


def load(stored: Any) -> Any:
    kind = type(stored)
    if kind is list or kind is tuple:
        return kind(map(load, stored))
    if kind is not dict:
        return stored
    parts = {key: load(item) for key, item in stored.items()}
    if (tag := parts.pop(_TAG, None)) is None:
        return parts
    return dict(parts["items"]) if tag == "dict" else _BY_NAME[tag](**parts)


def outline(value: Any) -> Any:
    """What tells one input from another. It leaves out messages' ids, and what is not data."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, BaseMessage):
        return [value.type, outline(value.content), outline(vars(value).get("tool_calls"))]
    if isinstance(value, dict):
        return {str(outline(key)): outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [outline(item) for item in value]
    if isinstance(value, BaseModel):
        return {name: outline(item) for name, item in value}
    if kind in _HOLDERS or is_dataclass(kind):
        names = _HOLDERS.get(kind) or [field.name for field in fields(value)]
        return {name: outline(getattr(value, name, None)) for name in names}
    with suppress(Unstorable, ConfigError):
        return flatten(value, "a graph's input")
    return kind.__qualname__
