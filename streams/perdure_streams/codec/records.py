"""Objects that are nothing but named fields: pydantic models, dataclasses and attrs classes.

They are taken apart and put together as they are. No constructor and no validator is run.
"""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import MemberDescriptorType, NoneType
from typing import Any, NamedTuple

from pydantic import BaseModel

#: Where SQLAlchemy keeps a row's tie to its session, which is no part of the row's value.
ROW_STATE = "_sa_instance_state"


class Shape(NamedTuple):
    """What a class says about the attributes of its objects."""

    #: Each field, and what makes its default from the object so far, if it has one.
    fields: dict[str, Callable[[Any], Any] | None]
    slots: dict[str, MemberDescriptorType]
    #: Attributes that the object works out again by itself.
    derived: frozenset[str]
    #: For a model that has all in its `__dict__`: the fields in order, with the defaults that are
    #: constants, and the names of the other fields.
    template: tuple[dict[str, Any], frozenset[str]] | None


def is_record(cls: type) -> bool:
    return (
        BaseModel in cls.__mro__ or dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")
    )


@lru_cache(maxsize=4096)
def shape_of(cls: type) -> Shape:
    members = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    slots = {
        name: item
        for name, item in members.items()
        if type(item) is MemberDescriptorType and not name.startswith("__")
    }
    derived = {name for name, item in members.items() if isinstance(item, cached_property)}
    derived |= {ROW_STATE, "__orig_class__", "__pydantic_private__", "_attrs_cached_hash"}
    is_simple = BaseModel in cls.__mro__ and not slots and "_sa_class_manager" not in members
    return Shape(
        dict(_fields(cls)), slots, frozenset(derived), _template(cls) if is_simple else None
    )


def _template(cls: Any) -> tuple[dict[str, Any], frozenset[str]]:
    defaults = {name: info.default for name, info in cls.model_fields.items()}
    others = (
        name
        for name, info in cls.model_fields.items()
        if info.default_factory or type(info.default) not in (NoneType, bool, int, float, str)
    )
    return defaults, frozenset(others)


def _fields(cls: Any) -> Iterable[tuple[str, Callable[[Any], Any] | None]]:
    if issubclass(cls, BaseModel):
        for name, info in cls.model_fields.items():
            yield name, None if info.is_required() else partial(_model_default, info)
    elif dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            if field.default_factory is not dataclasses.MISSING:
                yield field.name, partial(_made, field.default_factory, False)
            elif field.default is dataclasses.MISSING:
                yield field.name, None
            elif hasattr(field.default, "get_default"):  # pydantic's Field()
                info = field.default
                yield field.name, None if info.is_required() else partial(_model_default, info)
            else:
                yield field.name, partial(_constant, field.default)
    else:
        for each in getattr(cls, "__attrs_attrs__", ()):
            default = each.default
            if hasattr(default, "takes_self"):
                yield each.name, partial(_made, default.factory, default.takes_self)
            else:
                required = type(default).__name__ == "_Nothing"
                yield each.name, None if required else partial(_constant, default)


def _model_default(info: Any, record: Any) -> Any:
    so_far = getattr(record, "__dict__", {})
    return info.get_default(call_default_factory=True, validated_data=so_far)


def _made(factory: Callable[..., Any], takes_self: bool, record: Any) -> Any:
    return factory(record) if takes_self else factory()


def _constant(value: Any, record: Any) -> Any:
    return value


def attributes_of(record: Any) -> dict[str, Any]:
    """Its fields and whatever else has been set on it, without a model's extras and privates."""
    _, slots, derived, _ = shape_of(type(record))  # type: ignore[arg-type]
    found = dict(getattr(record, "__dict__", ()))
    for name, slot in slots.items():
        with suppress(AttributeError):
            found[name] = slot.__get__(record)
    for name in derived.intersection(found):
        del found[name]
    return found


def has_loose_attributes(value: Any) -> bool:
    """Whether a model holds more than its fields, as an SDK's reply holds `_request_id`."""
    kind: Any = type(value)
    if BaseModel not in kind.__mro__ or len(value.__dict__) <= len(kind.__pydantic_fields__):
        return False
    return bool(attributes_of(value).keys() - kind.__pydantic_fields__.keys())


def relationships(cls: type) -> Iterable[str]:
    """The attributes of a SQLAlchemy row that lead to other rows."""
    manager = vars(cls).get("_sa_class_manager")
    return () if manager is None else list(manager.mapper.relationships.keys())


def assemble(cls: Any, attributes: dict[str, Any], absent: Iterable[str] = ()) -> Any:
    """An object with these attributes. A field that the class has gained gets its default."""
    fields, slots, _, template = shape_of(cls)
    if template and not absent and attributes.keys() >= template[1]:
        model = object.__new__(cls)
        model.__dict__.update(template[0] | attributes)
        return model
    related = [name for name in relationships(cls) if name in attributes]
    manager = vars(cls).get("_sa_class_manager")
    record = object.__new__(cls) if manager is None else manager.new_instance()

    def put(name: str, item: Any) -> None:
        if name in slots:
            slots[name].__set__(record, item)
        elif hasattr(record, "__dict__"):
            record.__dict__[name] = item

    for name, default in fields.items():
        if name in attributes:
            put(name, attributes[name])
        elif name not in absent:
            if default is None:
                raise MissingField(f"{cls.__qualname__}.{name}")
            put(name, default(record))
    for name, item in attributes.items():
        if name in related:
            getattr(cls, name).__set__(record, item)  # which also sets the way back
        elif name not in fields:
            put(name, item)
    return record


class MissingField(Exception):
    """The class has a required field that the stored object lacks."""
