"""What a pydantic schema does with its input."""

import dataclasses
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from perdure_streams.codec.packing import SCALARS

_SCALARS = {"none" if kind is type(None) else kind.__name__: kind for kind in SCALARS}
# Keys of a schema, and settings of a model, that cannot change or refuse a value of the exact type.
_INERT = frozenset({"type", "ref", "metadata", "serialization", "strict", "fail_fast"})
_INERT_SETTINGS = frozenset(
    {"title", "strict", "from_attributes", "revalidate_instances", "hide_input_in_errors"}
    | {"loc_by_alias", "validate_by_alias", "validate_by_name", "serialize_by_alias"}
    | {"extra_fields_behavior", "cache_strings"}
)
# These hold a user's values, which may look like schemas.
VALUES = frozenset({"default", "expected", "members", "metadata", "serialization"})

# Schemas with no parts to check. A reference counts as one, since every definition is checked.
_ENDS = frozenset(
    {"none", "bool", "int", "float", "str", "bytes", "literal", "enum", "definition-ref"}
    | {"date", "time", "datetime", "timedelta", "decimal", "uuid"}
)
_PARTS = {
    "list": ("items_schema",),
    "set": ("items_schema",),
    "frozenset": ("items_schema",),
    "tuple": ("items_schema",),
    "dict": ("keys_schema", "values_schema"),
    "nullable": ("schema",),
    "default": ("schema",),
    "function-after": ("schema",),
    "model": ("schema",),
    "model-fields": ("fields",),
    "model-field": ("schema",),
    "union": ("choices",),
    "tagged-union": ("choices",),
    "definitions": ("schema", "definitions"),
}


def rebuilds(schema: Any) -> bool:
    """Whether validation surely makes every container anew, and shows the input to no user code.

    Such a schema needs no copy of a plain value to keep it from being shared or changed.
    """
    kind = schema.get("type") if isinstance(schema, dict) else None
    if kind in _ENDS:
        return not schema.get("missing")
    if kind not in _PARTS or schema.get("custom_init") or callable(schema.get("discriminator")):
        return False
    extra = schema.get("extra_behavior"), schema.get("config", {}).get("extra_fields_behavior")
    return "allow" not in extra and all(
        rebuilds(inner) for part in _PARTS[kind] for inner in _schemas(part, schema.get(part))
    )


def _schemas(part: str, held: Any) -> list[Any]:
    if isinstance(held, list):
        return held
    return list(held.values()) if part in ("fields", "choices") else [held]


def is_bare(schema: Any, *parts: str) -> bool:
    """Whether the schema has no constraint of its own."""
    return _INERT.issuperset(schema.keys() - parts)


def unchanged_types(schema: Any) -> frozenset[type]:
    """The types whose every value comes through as it is, if the schema is only of such types."""
    kind = schema["type"]
    if kind in _SCALARS and is_bare(schema):
        return frozenset({_SCALARS[kind]})
    if kind == "nullable":
        members = [schema["schema"], {"type": "none"}]
    elif kind == "union" and schema.get("mode", "smart") == "smart":
        members = [choice[0] if type(choice) is tuple else choice for choice in schema["choices"]]
    else:
        return frozenset()
    found = list(map(unchanged_types, members))
    return frozenset().union(*found) if all(found) else frozenset()


def plain_fields(schema: Any) -> dict[str, Any] | None:
    """Each field's schema, if loading a model, dataclass or TypedDict only loads its fields."""
    inner = schema.get("schema", schema)
    if inner["type"] == "dataclass-args":
        fields = {field["name"]: field for field in inner["fields"]}
        declared = {field.name for field in dataclasses.fields(schema["cls"])}
    elif inner["type"] == "model-fields":
        fields, declared = inner["fields"], set(getattr(schema["cls"], "model_fields", ()))
    elif schema["type"] == "typed-dict":
        fields, declared = inner["fields"], set(inner["fields"])
    else:
        return None
    if (
        fields.keys() != declared
        or schema.get("custom_init")
        or schema.get("post_init")
        or schema.get("root_model")
        or not _INERT_SETTINGS.issuperset(schema.get("config", ()))
        or any(
            f.get("init") is False or f["schema"].get("validate_default") for f in fields.values()
        )
    ):
        return None
    return {name: field["schema"] for name, field in fields.items()}


def is_separable(schema: Any) -> bool:
    """Whether each part loads by itself as it does in the whole.

    A validator that takes `info` sees its neighbours, and recursion is limited from the top.
    """
    if any(n is not schema and n["type"] in ("with-info", "definitions") for n in nodes(schema)):
        return False
    uses = {
        each["ref"]: [n["schema_ref"] for n in nodes(each) if n["type"] == "definition-ref"]
        for each in schema.get("definitions", ())
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return False
    return True


def invents(schema: Any) -> bool:
    """Whether a missing field may get another default at each load, such as a new id."""
    return any(node.get("default_factory") not in (None, list, dict, set) for node in nodes(schema))


def nodes(held: Any) -> Iterator[Any]:
    """A schema and all those inside it. References are not followed."""
    if isinstance(held, dict) and type(held.get("type")) is str:
        yield held
        held = [inner for key, inner in held.items() if key not in VALUES]
    if isinstance(held, dict | list | tuple):
        for inner in held.values() if isinstance(held, dict) else held:
            yield from nodes(inner)


def has_generics(schema: Any) -> bool:
    return any(node["type"] == "model" and node.get("generic_origin") for node in nodes(schema))


def classes_in(schema: Any) -> set[type]:
    return {node["cls"] for node in nodes(schema) if isinstance(node.get("cls"), type)}


def outer_classes(schema: Any) -> tuple[type, ...]:
    """The classes that the schema allows outside any model or dataclass. `object` if it is open."""
    by_ref = {node["ref"]: node for node in nodes(schema) if "ref" in node}
    found: set[type] = set()
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        kind = node["type"]
        if kind in ("model", "dataclass", "enum", "is-instance"):
            found.add(node.get("generic_origin") or node["cls"])
        elif kind == "definition-ref":
            waiting += filter(None, [by_ref.pop(node["schema_ref"], None)])
        elif kind == "definitions":
            waiting.append(node["schema"])
        elif kind in _PARTS and all(part in node for part in _PARTS[kind]):
            inner = [each for part in _PARTS[kind] for each in _schemas(part, node[part])]
            waiting += [each[0] if type(each) is tuple else each for each in inner]
        elif kind not in _ENDS or kind == "literal":
            return (object,)
    return tuple(each if isinstance(each, type) else object for each in found)
