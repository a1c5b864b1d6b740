"""Makes a caller's dicts into the objects that pydantic does not validate by itself.

It knows nothing of an attrs class's fields, and a SQLModel table takes whatever it is given.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

from perdure_streams.codec.coercion import DroppedKeys, rewritten, wrapped
from perdure_streams.codec.schemas import nodes

#: Validates a value by an annotation.
Coerce = Callable[[Any, Any], Any]


def input_schema(schema: Any, coerce: Coerce) -> Any:
    """The same schema if it has no such class."""

    def change(node: Any) -> Any:
        if _is_table(node):
            return wrapped(node, partial(_row, node["cls"]))
        return wrapped(node, partial(_attrs, node["cls"], coerce)) if _is_attrs(node) else node

    if not any(_is_table(node) or _is_attrs(node) for node in nodes(schema)):
        return schema
    return rewritten(schema, change)


def _is_table(node: Any) -> bool:
    return node["type"] == "model" and bool(node["cls"].model_config.get("table"))


def _is_attrs(node: Any) -> bool:
    return node["type"] == "is-instance" and hasattr(node["cls"], "__attrs_attrs__")


def _row(cls: Any, value: Any, validate: Any) -> Any:
    return cls.model_validate(value) if isinstance(value, dict) else validate(value)


def _attrs(cls: Any, coerce: Coerce, value: Any, validate: Any) -> Any:
    if not isinstance(value, dict):
        return validate(value)
    fields = {field.alias: field for field in cls.__attrs_attrs__ if field.init}
    if lost := [key for key in value if key not in fields]:
        raise DroppedKeys(cls, lost)
    hints = get_type_hints(cls, include_extras=True)
    # An annotation says what a converter gives, not what it takes.
    kinds = {key: hints.get(f.name, Any) for key, f in fields.items() if f.converter is None}
    valid = {key: coerce(kinds.get(key, Any), item) for key, item in value.items()}
    try:
        return cls(**valid)
    except TypeError as error:  # pydantic tries a union's other members only after a ValueError
        raise ValueError(str(error)) from error
