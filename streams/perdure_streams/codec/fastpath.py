"""The quick way to a plain form, for a value that has exactly the types of its schema.

Pydantic gives an exact `str` back as it is under a bare `str`, and so on up through lists, dicts
and models. So a copy that checks each type on its way proves what otherwise takes loading the value
again and comparing it. A part about which the schema says more, such as a constraint or a
validator, is still loaded again and compared ("tried"), apart from the rest.

A copier gives the tree that the flattener would, or raises. Raising does not refuse the value: the
codec then tries the whole of it, and explains any difference.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, NoReturn

from pydantic import BaseModel
from pydantic_core import core_schema

from perdure_streams.codec.coercion import validator_of
from perdure_streams.codec.compare import difference
from perdure_streams.codec.flatten import SAFE, Flattener, TypedFlattener, clone
from perdure_streams.codec.schemas import (
    is_bare,
    is_separable,
    nodes,
    plain_fields,
    rebuilds,
    unchanged_types,
)

Copier = Callable[[Any], Any]

_ONLY_STR = frozenset({str})


class _Inexact(Exception):
    """The value does not have exactly its schema's types, so it needs the full round trip."""


class _Part(NamedTuple):
    """How to copy the values of one part of a schema."""

    #: The types whose values need no copy and no further look.
    direct: frozenset[type]
    copy: Copier


def copier(schema: Any, flattener: TypedFlattener) -> Copier | None:
    """None if the schema allows nothing quicker than trying the whole value."""
    if not is_separable(schema):
        return None
    definitions = []
    if schema["type"] == "definitions":
        schema, definitions = schema["schema"], schema["definitions"]
    part = _Planner(definitions, flattener).plan(schema)
    return part.copy if part else None


class _Planner:
    """Builds the copier for a schema from the copiers for its parts."""

    def __init__(self, definitions: list[Any], flattener: TypedFlattener) -> None:
        self._definitions = {schema["ref"]: schema for schema in definitions}
        self._flattener = flattener
        self._planned: dict[str, _Part | None] = {}

    def plan(self, schema: Any) -> _Part | None:
        """None for a part that has to be tried. A list of such parts is quicker to try whole."""
        if direct := unchanged_types(schema):
            return _Part(direct, self._tried(schema))
        match schema["type"]:
            case "any":
                return _Part(SAFE, Flattener().flatten)
            case "definition-ref":
                return self._reference(schema["schema_ref"])
            case "default":
                return self.plan(schema["schema"])
            case "nullable" if inner := self.plan(schema["schema"]):
                return _nullable(inner)
            case "literal" if {*map(type, schema["expected"])} == {str}:
                return _literal(frozenset(schema["expected"]))
            case "list" if is_bare(schema, "items_schema"):
                items = self.plan(schema.get("items_schema", core_schema.any_schema()))
                return _list(items) if items else None
            case "dict" if is_bare(schema, "keys_schema", "values_schema"):
                keys = self.plan(schema.get("keys_schema", core_schema.any_schema()))
                values = self.plan(schema.get("values_schema", core_schema.any_schema()))
                return _dict(keys.direct, values) if keys and keys.direct and values else None
            case "tagged-union" if type(schema["discriminator"]) is str:
                return _tagged(schema["discriminator"], self._each(schema["choices"]))
            case "model" | "dataclass" | "typed-dict" if fields := plain_fields(schema):
                return self._record(schema, self._each(fields))
        return None

    def _record(self, schema: Any, parts: dict[str, _Part]) -> _Part:
        if schema["type"] == "model":
            return _model(schema["cls"], parts, self._flattener, self._tried(schema))
        if schema["type"] == "dataclass":
            return _dataclass(schema["cls"], parts)
        return _typed_dict(parts, self._tried(schema))

    def _each(self, schemas: dict[Any, Any]) -> dict[Any, _Part]:
        return {
            name: self.plan(schema) or _Part(frozenset(), self._tried(schema))
            for name, schema in schemas.items()
        }

    def _reference(self, name: str) -> _Part | None:
        if name not in self._planned:
            self._planned[name] = self.plan(self._definitions[name])
        return self._planned[name]

    def _tried(self, schema: Any) -> Copier:
        loader = cache(lambda: self._loader(schema))  # most are never needed

        def copy(value: Any) -> Any:
            validate, harmless = loader()
            plain = self._flattener.flatten(value)
            given = plain if harmless else clone(plain)
            back = validate(given, strict=False, by_alias=False, by_name=True)
            if back is not value and difference(value, back):
                raise _Inexact
            return plain

        return copy

    def _loader(self, schema: Any) -> tuple[Callable[..., Any], bool]:
        if any(node["type"] == "definition-ref" for node in nodes(schema)):
            schema = core_schema.definitions_schema(schema, list(self._definitions.values()))
        return validator_of(schema).validate_python, rebuilds(schema)


def _refuse() -> NoReturn:
    raise _Inexact


def _nullable(inner: _Part) -> _Part:
    copy = inner.copy
    return _Part(inner.direct | {type(None)}, lambda value: None if value is None else copy(value))


def _literal(expected: frozenset[str]) -> _Part:
    return _Part(frozenset(), lambda v: v if type(v) is str and v in expected else _refuse())


def _list(items: _Part) -> _Part:
    direct, copy_item = items

    def copy(value: Any) -> list[Any]:
        if type(value) is not list:
            raise _Inexact
        for item in value:
            if type(item) not in direct:
                return [each if type(each) in direct else copy_item(each) for each in value]
        return value.copy()

    return _Part(frozenset(), copy)


def _dict(keys: frozenset[type], values: _Part) -> _Part:
    direct, copy_item = values

    def copy(value: Any) -> dict[Any, Any]:
        if type(value) is not dict:
            raise _Inexact
        plain = value.copy()
        for key, item in value.items():
            if type(key) not in keys:
                raise _Inexact
            if type(item) not in direct:
                plain[key] = copy_item(item)
        return plain

    return _Part(frozenset(), copy)


def _tagged(name: str, choices: dict[Any, _Part]) -> _Part:
    def copy(value: Any) -> Any:
        tag = value[name] if type(value) is dict else getattr(value, name)
        plain = choices[tag].copy(value)
        # Loading chooses by what is stored, which has to lead to the same choice.
        return plain if choices[plain[name]] is choices[tag] else _refuse()

    return _Part(frozenset(), copy)


def _model(
    cls: type[BaseModel], parts: dict[str, _Part], flattener: TypedFlattener, tried: Copier
) -> _Part:
    names, count = set(parts), len(parts)
    direct = {name: part.direct for name, part in parts.items()}
    copiers = {name: part.copy for name, part in parts.items()}

    def copy(model: Any) -> Any:
        if type(model) is not cls or model.__pydantic_extra__:
            return tried(model)
        fields: dict[str, Any] = model.__dict__
        if len(fields) != count or model.__pydantic_fields_set__ != names:
            fields = flattener.stored_fields(model) if fields.keys() >= names else _refuse()
        plain = fields.copy()
        for name, item in fields.items():
            if type(item) not in direct[name]:
                plain[name] = copiers[name](item)
        return plain

    return _Part(frozenset(), copy)


def _dataclass(cls: type, parts: dict[str, _Part]) -> _Part:
    names = [field.name for field in dataclasses.fields(cls)]

    def copy(value: Any) -> dict[str, Any]:
        if type(value) is not cls:
            raise _Inexact
        return _copy_fields({name: getattr(value, name) for name in names}, parts)

    return _Part(frozenset(), copy)


def _typed_dict(parts: dict[str, _Part], tried: Copier) -> _Part:
    def copy(value: Any) -> Any:
        whole = type(value) is dict and value.keys() == parts.keys()
        if whole and _ONLY_STR.issuperset(map(type, value)):
            return _copy_fields(value.copy(), parts)
        return tried(value)

    return _Part(frozenset(), copy)


def _copy_fields(plain: dict[str, Any], parts: dict[str, _Part]) -> dict[str, Any]:
    for name, (direct, copy) in parts.items():
        if type(plain[name]) not in direct:
            plain[name] = copy(plain[name])
    return plain
