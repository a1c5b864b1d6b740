"""Keeps pydantic's validation from losing what it is given.

By default it drops the keys that a `TypedDict` or a model does not list, and turns a list under
`Iterable[...]` into an iterator that can be read once.
"""

import dataclasses
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic_core import SchemaValidator, core_schema

from perdure_streams.codec.packing import ATOMS
from perdure_streams.codec.schemas import VALUES, nodes


class DroppedKeys(Exception):
    """A dict was given for a class that has no field for some of its keys."""

    def __init__(self, cls: type, keys: list[Any]) -> None:
        names = ", ".join(f"{key!r:.40}" for key in keys[:3])
        super().__init__(f"{cls.__qualname__} has no field for {names}, which would be lost")


def lossless(schema: Any, validator: Any) -> tuple[Any, Any]:
    """The schema and its validator, changed so that `TypedDict`s and iterables keep everything."""
    if not any(node["type"] in ("typed-dict", "generator") for node in nodes(schema)):
        return schema, validator
    schema = _rewritten(schema)
    return schema, validator_of(schema)


def lenient(schema: Any) -> SchemaValidator:
    """A validator that takes a generic model whose arguments are open for the annotated one.

    The SDKs give `Parsed[T]` where they promise `Parsed[Answer]`, and pydantic would rebuild it.
    """
    return validator_of(_rewritten(schema, open_generics=True))


def validator_of(schema: Any) -> SchemaValidator:
    """One that follows this schema all the way, and not each model's own."""
    return SchemaValidator(schema, _use_prebuilt=False)


def _rewritten(held: Any, open_generics: bool = False) -> Any:
    if type(held) is list or type(held) is tuple:
        return type(held)(_rewritten(each, open_generics) for each in held)
    if type(held) is not dict:
        return held
    kind = held.get("type")
    kept = VALUES if type(kind) is str else ()
    node = {
        key: inner if key in kept else _rewritten(inner, open_generics)
        for key, inner in held.items()
    }
    if kind == "typed-dict" and node.get("extra_behavior") != "forbid":
        if not _chooses_extra(node.get("cls")):
            node["extra_behavior"] = "allow"
    elif kind == "generator":
        node["type"] = "list"
        return core_schema.no_info_wrap_validator_function(
            _as_given, node, ref=node.pop("ref", None)
        )
    elif open_generics and kind == "model" and (origin := node.get("generic_origin")):
        keep = partial(_unless_open, origin)
        return core_schema.no_info_wrap_validator_function(keep, node, ref=node.pop("ref", None))
    return node


def _unless_open(origin: type[BaseModel], value: Any, validate: Any) -> Any:
    is_open = isinstance(value, origin) and value.__pydantic_generic_metadata__["parameters"]
    return value if is_open else validate(value)


def _as_given(value: Any, validate: Any) -> Any:
    items = validate(value)
    return tuple(items) if type(value) is tuple else items


def _chooses_extra(cls: Any) -> bool:
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    return "extra" in config


def check_keys(given: Any, valid: Any) -> None:
    """Raise `DroppedKeys` if making models or dataclasses of the dicts in `given` lost any."""
    kind: Any = type(valid)
    if given is valid or kind in ATOMS:
        return
    pairs: Any = ()
    if issubclass(kind, RootModel):
        pairs = [(given, valid.root)]
    elif isinstance(given, dict):
        if isinstance(valid, dict):
            same_keys = given.keys() == valid.keys()
            if not same_keys and len(valid) == len(given):  # the keys were converted, in order
                pairs = zip(given.values(), valid.values(), strict=True)
            else:
                pairs = [(item, valid[key]) for key, item in given.items() if key in valid]
        elif issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind):
            names = _field_by_key(kind)
            if (lost := [key for key in given if key not in names]) and not _reads_any_key(kind):
                raise DroppedKeys(kind, lost)
            pairs = [(v, getattr(valid, names[k], None)) for k, v in given.items() if names.get(k)]
    elif isinstance(given, list | tuple) and isinstance(valid, list | tuple):
        pairs = zip(given, valid, strict=False) if len(given) == len(valid) else ()
    for item, twin in pairs:
        if item is not twin:
            check_keys(item, twin)


@lru_cache(maxsize=4096)
def _field_by_key(cls: Any) -> dict[Any, str]:
    """The field that each key fills. Empty text for one that is read in some other way."""
    # Computed fields are in what the class itself writes out, and are worked out again.
    names: dict[Any, str] = dict.fromkeys(getattr(cls, "model_computed_fields", ()), "")
    names.update({name: name for name in getattr(cls, "__dataclass_fields__", ())})
    for name, field in getattr(cls, "__pydantic_fields__", {}).items():
        names[name] = name
        names.update(_aliases(field.validation_alias or field.alias, name))
    return names


def _aliases(alias: Any, name: str) -> Iterator[tuple[Any, str]]:
    if isinstance(alias, AliasChoices):
        for choice in alias.choices:
            yield from _aliases(choice, name)
    elif isinstance(alias, AliasPath):
        yield alias.path[0], ""
    elif alias:
        yield alias, name


def _reads_any_key(cls: Any) -> bool:
    """Whether the class says what becomes of other keys, or has code that sees them."""
    found = getattr(cls, "__pydantic_decorators__", None)
    early = found and (
        found.root_validators
        or any(v.info.mode != "after" for v in found.model_validators.values())
    )
    return bool(early or _chooses_extra(cls) or getattr(cls, "__pydantic_custom_init__", False))
