"""What nodes return, as plain data and back; and what they are given, as an identity."""

from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.messages.base import TextAccessor
from langgraph.store.base import Item, SearchItem
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel

from perdure_actors.lowlevel import Codec, flatten
from perdure_actors.public import ConfigError, Unreadable, Unstorable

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


def dump(value: Any, what: str) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is TextAccessor:  # what a message's `text` and StrOutputParser give
        return str.__str__(value)
    if kind is list:
        return [dump(item, what) for item in value]
    if kind is tuple:
        return {_TAG: "tuple", "items": dump(list(value), what)}
    if kind is dict:
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: dump(item, what) for key, item in value.items()}
        return {_TAG: "dict", "items": dump([list(pair) for pair in value.items()], what)}
    if kind in _HOLDERS:
        parts = {name: dump(getattr(value, name), what) for name in _HOLDERS[kind]}
        return {_TAG: kind.__name__, **parts}
    try:
        return {_TAG: "value", "value": Codec.of(Any).dump(value, what)}
    except Unstorable:
        if (name := Codec.class_name(kind)) is None:
            raise
    return {_TAG: "class", "class": name, "value": Codec.of(kind).dump(value, what)}


def load(plain: Any, what: str) -> Any:
    if type(plain) is list:
        return [load(item, what) for item in plain]
    if type(plain) is not dict:
        return plain
    tag = plain.get(_TAG)
    if tag == "value":
        return Codec.of(Any).load(plain["value"], what)
    if tag == "class":
        if (codec := Codec.of_class_name(plain["class"])) is None:
            raise Unreadable(f"Cannot read {what}: import its class, {plain['class']}.")
        return codec.load(plain["value"], what)
    parts = {key: load(item, what) for key, item in plain.items() if key != _TAG}
    if tag is None:
        return parts
    if tag in ("tuple", "dict"):
        return tuple(parts["items"]) if tag == "tuple" else dict(parts["items"])
    return _BY_NAME[tag](**parts)


def outline(value: Any) -> Any:
    """What tells one input from another. It leaves out messages' ids, and what is not data."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is TextAccessor:
        return str.__str__(value)
    if isinstance(value, BaseMessage):
        return [value.type, outline(value.content), outline(getattr(value, "tool_calls", None))]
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
