"""The described form: what is there, for a value that its annotation alone would not bring back.

Each object in it is a dict of its attributes by name, with its class under the key `Mark.CLASS`.
So a subclass, a model under `Any` and a model built without validation are all one case. A mark is
no string, so neither JSON nor a user's own dict can pass for an object.

A described value shows at its top, or at the top of a list's items, so loading any other value
needs no search. A container with objects further down is wrapped, with None for its class.
"""

from collections.abc import Callable, Collection
from enum import Enum
from itertools import repeat
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from perdure_streams.codec.compare import same
from perdure_streams.codec.ext_types import Mark
from perdure_streams.codec.flatten import Flattener, NotData, TypedFlattener
from perdure_streams.codec.packing import ATOMS, canonical
from perdure_streams.codec.records import (
    ROW_STATE,
    assemble,
    attributes_of,
    is_record,
    relationships,
    shape_of,
)
from perdure_streams.codec.storables import CONVERSIONS
from perdure_streams.codec.type_names import Name, UnknownClass, find_type, type_name

CLASS, VALUE, ABSENT = Mark.CLASS, Mark.VALUE, Mark.ABSENT
UNSET, EXTRA, PRIVATE = Mark.UNSET, Mark.EXTRA, Mark.PRIVATE
_set = object.__setattr__


class Misfit(Exception):
    """The stored class is not one that the annotation allows, or is not data at all."""


def is_described(plain: Any) -> bool:
    kind = type(plain)
    if kind is dict:
        return CLASS in plain
    if kind is not list:
        return False
    try:
        return any(map(dict.__contains__, plain, repeat(CLASS)))
    except TypeError:  # not all of them are dicts
        return dict in set(map(type, plain)) and any(
            CLASS in item for item in plain if type(item) is dict
        )


def _has_schema(cls: type) -> bool:
    return hasattr(cls, "__get_pydantic_core_schema__")


def _is_text(value: Any) -> bool:
    """Whether it is of a subclass of str, and holds nothing but its text."""
    if not isinstance(value, str) or isinstance(value, Enum) or _has_schema(type(value)):
        return False
    return not attributes_of(value)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


class Describer(Flattener):
    """Describes one value. `serialize` gives an object's form under its own class, or raises."""

    def __init__(
        self, typed: TypedFlattener, serialize: Callable[[Any], Any], bare_text: bool = False
    ) -> None:
        self._typed, self._serialize = typed, serialize
        self._bare_text = bare_text  # whether a subclass of str counts as its text alone
        self._objects = 0
        #: The classes of the objects so far.
        self.classes: set[type] = set()
        self._open_rows: list[int] = []

    def describe(self, value: Any) -> Any:
        return list(self._items(value)) if type(value) is list else self._marked(value)

    def _items(self, items: list[Any]) -> Any:
        for at, item in enumerate(items):
            try:
                yield self._marked(item)
            except NotData as error:
                raise error.under(f"[{at}]") from None

    def _marked(self, value: Any) -> Any:
        before = self._objects
        plain = self.flatten(value)
        if self._objects == before or (type(plain) is dict and CLASS in plain):
            return plain
        return {CLASS: None, VALUE: plain}

    def flatten(self, value: Any) -> Any:
        kind = type(value)
        keyed = kind is dict or kind is set or kind is frozenset
        if keyed and not ATOMS.issuperset(map(type, value)):
            try:
                Flattener().flatten(list(value))
            except NotData:  # a described object could be no key
                return self._object(value)
        return super().flatten(value)

    def _object(self, value: Any) -> Any:
        kind: Any = type(value)
        if self._bare_text and _is_text(value):
            return str.__str__(value)
        self._objects += 1
        self.classes.add(kind)
        if conversion := CONVERSIONS.get(kind):
            try:
                converted = conversion.dump(value)
            except Exception as error:
                problem = f"its storable() dump raised {type(error).__qualname__}. Correct that."
                raise NotData(value, problem) from error
            inner = self.flatten(converted)
            if kind is set or kind is frozenset:
                inner.sort(key=canonical)
        elif isinstance(value, Enum):
            inner = self.flatten(value.value)
        elif _is_text(value):
            inner = str.__str__(value)
        elif _is_named_tuple(kind):
            inner = self._dict(dict(zip(kind._fields, value, strict=True)), ".{}")
        else:
            try:
                if not is_record(kind) or isinstance(value, dict | list | BaseException):
                    raise NotData(value)
                return self._record(value)
            except NotData as error:  # its class may know how to write what is no data here
                if not (_has_schema(kind) or is_record(kind)):
                    raise
                try:
                    inner = self._serialize(value)
                except Exception:
                    raise error from None
        return {CLASS: type_name(kind), VALUE: inner}

    def _record(self, record: Any) -> dict[Any, Any]:
        kind: Any = type(record)
        declared = shape_of(kind).fields
        is_row = ROW_STATE in getattr(record, "__dict__", ())
        attributes = self._row(record) if is_row else attributes_of(record)
        notes: dict[Any, Any] = {ABSENT: sorted(declared.keys() - attributes.keys())}
        if BaseModel in kind.__mro__:
            for name in declared.keys() - self._typed.stored_fields(record).keys():
                attributes.pop(name, None)
            extra = record.__pydantic_extra__ or {}
            names = (attributes.keys() & declared.keys()) | extra.keys()
            notes[UNSET] = sorted(names - record.__pydantic_fields_set__)
            notes[EXTRA] = self._dict(extra, ".{}")
            notes[PRIVATE] = self._dict(_changed_privates(record), ".{}")
        self._open_rows.append(id(record))
        try:
            plain = {CLASS: type_name(kind), **self._dict(attributes, ".{}")}
        finally:
            self._open_rows.pop()
        plain.update({mark: note for mark, note in notes.items() if note})
        return plain

    def _row(self, row: Any) -> dict[str, Any]:
        """Its columns, and the related rows that are loaded, less the ways back to this one."""
        if row.__dict__[ROW_STATE].expired_attributes:
            raise NotData(
                row,
                "a commit has expired its columns. Call session.refresh(row) first, or open the "
                "session with expire_on_commit=False.",
            )
        attributes = attributes_of(row)
        for name in attributes.keys() & relationships(type(row)):
            held = attributes.pop(name)
            if isinstance(held, list):
                if others := [each for each in held if id(each) not in self._open_rows]:
                    attributes[name] = others
            elif held is not None and id(held) not in self._open_rows:
                attributes[name] = held
        return attributes


def _changed_privates(model: BaseModel) -> dict[str, Any]:
    declared = model.__private_attributes__
    return {
        name: item
        for name, item in (model.__pydantic_private__ or {}).items()
        if name not in declared or not same(item, declared[name].default)
    }


class _Class(NamedTuple):
    """What a reviver needs to know of a class. A long list has many objects of each."""

    cls: Any
    is_record: bool
    is_model: bool
    is_container: bool
    #: Whether the annotation allows it outside any other object.
    fits: bool


class Reviver:
    """Builds the objects in described values, for one annotation.

    `known` are the classes that it names, and `outer` those that an object outside any other has
    to derive from. `deserialize` undoes the describer's `serialize`.
    """

    def __init__(
        self,
        known: Collection[type],
        outer: tuple[type, ...],
        deserialize: Callable[[type, Any], Any],
    ) -> None:
        self._known, self._outer, self._deserialize = known, outer, deserialize
        self._found: dict[Name, _Class] = {}

    def revive(self, plain: Any, inside: bool = False) -> Any:
        """A copy of `plain`, with an object for each description."""
        kind = type(plain)
        if kind is dict:
            if CLASS in plain:
                return self._object(plain, inside)
            return {k: v if type(v) in ATOMS else self.revive(v, inside) for k, v in plain.items()}
        if kind is list or kind is tuple:
            return kind([v if type(v) in ATOMS else self.revive(v, inside) for v in plain])
        return set(plain) if kind is set else plain

    def _find(self, name: Name) -> _Class:
        if not isinstance(cls := find_type(name, self._known), type):
            raise UnknownClass(name)
        is_container = cls.__module__ in ("builtins", "collections", "re") and cls in CONVERSIONS
        is_text = issubclass(cls, str) and cls not in CONVERSIONS  # which fits `str`
        fits = is_container or is_text or issubclass(cls, self._outer)
        self._found[name] = _Class(
            cls, is_record(cls), BaseModel in cls.__mro__, is_container, fits
        )
        return self._found[name]

    def _object(self, plain: dict[Any, Any], inside: bool) -> Any:
        if (name := plain[CLASS]) is None:
            return self.revive(plain[VALUE], inside)
        cls, has_fields, is_model, is_container, fits = self._found.get(name) or self._find(name)
        if not (inside or fits):
            raise Misfit(cls.__qualname__)
        if has_fields and VALUE not in plain:
            return self._record(cls, plain, is_model)
        if VALUE in plain:
            inner = self.revive(plain[VALUE], inside or not is_container)
            if conversion := CONVERSIONS.get(cls):
                return conversion.load(inner)
            if issubclass(cls, Enum):
                return cls(inner)
            if issubclass(cls, str) and not _has_schema(cls):
                return str.__new__(cls, inner)
            if _is_named_tuple(cls):
                fields = cls._field_defaults | inner
                return tuple.__new__(cls, [fields[name] for name in cls._fields])
            if _has_schema(cls) or is_record(cls):
                return self._deserialize(cls, inner)
        raise UnknownClass(plain[CLASS])

    def _record(self, cls: Any, plain: dict[Any, Any], is_model: bool) -> Any:
        attributes = {}
        for name, item in plain.items():
            if type(name) is str:
                attributes[name] = item if type(item) in ATOMS else self.revive(item, True)
        record = assemble(cls, attributes, plain.get(ABSENT, ()))
        if not is_model:
            return record
        given = attributes.keys() & shape_of(cls).fields.keys()
        if extra := self.revive(plain[EXTRA], True) if EXTRA in plain else None:
            given.update(extra)
        else:
            extra = {} if cls.model_config.get("extra") == "allow" else None
        if UNSET in plain:
            given.difference_update(plain[UNSET])
        has_privates = PRIVATE in plain or cls.__private_attributes__
        privates = self._privates(cls, plain) if has_privates else None
        _set(record, "__pydantic_fields_set__", given)
        is_root = cls.__pydantic_root_model__  # its class has None for these two
        if extra is not None or not is_root:
            _set(record, "__pydantic_extra__", extra)
        if privates is not None or not is_root:
            _set(record, "__pydantic_private__", privates)
        return record

    def _privates(self, cls: type[BaseModel], plain: dict[Any, Any]) -> dict[str, Any] | None:
        privates: dict[str, Any] = self.revive(plain.get(PRIVATE, {}), True)
        for name, declared in cls.__private_attributes__.items():
            if name in privates:
                continue
            if declared.default_factory:
                privates[name] = declared.default_factory()  # type: ignore[call-arg]
            elif declared.default is not PydanticUndefined:
                privates[name] = declared.get_default()
        return privates if privates or cls.__private_attributes__ else None
