"""What a tool, a session or an MCP server returns, as a record."""

from contextlib import suppress
from typing import Any

from agents import ItemHelpers

from perdure_actors.lowlevel import Codec
from perdure_actors.public import ConfigError, Unreadable, Unstorable

_RESULT = "the result of a tool"


def dump_output(value: Any, has_schema: bool = False) -> dict[str, Any]:
    """A tool may return anything. What would not come back the same is kept as the model gets it.

    The model is sent most values' `str()`, but the JSON of one whose tool has an output schema.
    """
    if type(value) is str:
        return {"value": value}
    sent = ItemHelpers._convert_tool_output(value)
    with suppress(Unstorable, Unreadable, ConfigError):
        record = dump(value)
        if has_schema or ItemHelpers._convert_tool_output(load(record)) == sent:
            return record
    if isinstance(sent, str):
        return {"value": sent}
    return dump([{**part, "type": part["type"].removeprefix("input_")} for part in sent])


def dump(value: Any) -> dict[str, Any]:
    with suppress(Unstorable):
        return {"value": Codec.of(Any).dump(value, _RESULT)}
    kind = type(value)
    if kind is list or kind is tuple:
        return {"items" if kind is list else "tuple": [dump(item) for item in value]}
    if kind is dict:
        return {"pairs": [[dump(key), dump(item)] for key, item in value.items()]}
    if (name := Codec.class_name(kind)) is None:
        raise Unstorable(f"A {kind.__name__} cannot be stored. Return data in its place.")
    return {"class": name, "value": Codec.of(kind).dump(value, _RESULT)}


def load(record: dict[str, Any]) -> Any:
    if "items" in record:
        return [load(item) for item in record["items"]]
    if "tuple" in record:
        return tuple(map(load, record["tuple"]))
    if "pairs" in record:
        return {load(key): load(item) for key, item in record["pairs"]}
    if "class" not in record:
        return Codec.of(Any).load(record["value"], _RESULT)
    if (codec := Codec.of_class_name(record["class"])) is None:
        raise Unreadable(
            f"A tool returned a {'.'.join(record['class'])}, and the code no longer has that "
            "class. Restore it, and resume the run."
        )
    return codec.load(record["value"], _RESULT)
