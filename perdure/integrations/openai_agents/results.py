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
    return {"value": Codec.of(Any).dump(value, _RESULT)}


def load(record: dict[str, Any]) -> Any:
    if "value" in record and "class" not in record:
        return Codec.of(Any).load(record["value"], _RESULT)
    # Format 1 named a result's class itself.
    if "items" in record:
        return [load(item) for item in record["items"]]
    if (codec := Codec.of_class_name(record["class"])) is None:
        raise Unreadable(
            f"A tool returned a {'.'.join(record['class'])}, and the code no longer has that "
            "class. Restore it, and resume the run."
        )
    return codec.load(record["value"], _RESULT)
