"""Keeps pydantic's validation from losing what it is given.

By default it drops the keys that a `TypedDict` or a model does not list, and turns a list under
`Iterable[...]` into an iterator that can be read once.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic_core import CoreConfig, SchemaValidator, core_schema

from perdure_streams.codec.packing import ATOMS
from perdure_streams.codec.schemas import VALUES, has_generics, nodes

#: Their clients take a part of a reply wherever they ask for a `TypedDict`.
_SDKS = ("openai", "anthropic")
#: Labels that choice in a union. The user did not write it, so errors leave it out.
A_REPLY = "<a reply>"


class DroppedKeys(Exception):
    """A dict was given for a class that has no field for some of its keys."""

    def __init__(self, cls: type, keys: list[Any]) -> None:
        names = ", ".join(f"{key!r:.40}" for key in keys[:3])
        super().__init__(f"{cls.__qualname__} has no field for {names}, which would be lost")


def lossless(schema: Any, validator: Any) -> tuple[Any, Any]:
    """The schema and its validator, changed so that `TypedDict`s and iterables keep everything."""
    if not any(node["type"] in ("typed-dict", "generator") for node in nodes(schema)):
        return schema, validator
    schema = rewritten(schema, _losslessly)
    return schema, validator_of(schema)


def lenient(schema: Any) -> SchemaValidator | None:
    """A validator that leaves the SDKs' objects as they are. None if the schema needs none.

    They give `Parsed[T]` where they promise `Parsed[Answer]`, which pydantic would rebuild, and
    a history that is annotated as their params holds their replies too.
    """
    if not has_generics(schema) and not any(map(_sdk_model, nodes(schema))):
        return None
    return validator_of(rewritten(schema, _leniently))


def validator_of(schema: Any, config: CoreConfig | None = None) -> SchemaValidator:
    """One that follows this schema all the way, and not each model's own."""
    return SchemaValidator(schema, config, _use_prebuilt=False)


def rewritten(held: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a schema with `change` applied to each node, from the inside out."""
    if type(held) is list or type(held) is tuple:
        return type(held)(rewritten(each, change) for each in held)
    if type(held) is not dict:
        return held
    kept = VALUES if type(held.get("type")) is str else ()
    node = {key: inner if key in kept else rewritten(inner, change) for key, inner in held.items()}
    return change(node) if kept else node


def wrapped(node: Any, function: Callable[[Any, Any], Any]) -> Any:
    return core_schema.no_info_wrap_validator_function(function, node, ref=node.pop("ref", None))


def _losslessly(node: Any) -> Any:
    if node["type"] == "typed-dict" and node.get("extra_behavior") != "forbid":
        if not _chooses_extra(node.get("cls")):
            node["extra_behavior"] = "allow"
    elif node["type"] == "generator":
        return wrapped(node | {"type": "list"}, _as_given)
    return node


def _leniently(node: Any) -> Any:
    if node["type"] == "model" and (origin := node.get("generic_origin")):
        return wrapped(node, partial(_unless_open, origin))
    if model := _sdk_model(node):
        choices = [(core_schema.is_instance_schema(model), A_REPLY), node]
        return core_schema.union_schema(choices, mode="left_to_right", ref=node.pop("ref", None))
    return node


def _sdk_model(node: Any) -> Any:
    """The base of an SDK's replies, if this is one of its `TypedDict`s."""
    if node["type"] != "typed-dict":
        return None
    package = getattr(node.get("cls"), "__module__", "").partition(".")[0]
    return getattr(sys.modules.get(package), "BaseModel", None) if package in _SDKS else None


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
    names.update(dict.fromkeys(getattr(cls, "__sqlmodel_relationships__", ()), ""))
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
    own_init = getattr(cls, "__pydantic_custom_init__", False)
    init = getattr(cls.__init__, "_sa_original_init", cls.__init__)
    own_init = own_init and not init.__module__.startswith("sqlmodel.")  # which drops them
    return bool(early or _chooses_extra(cls) or own_init)
