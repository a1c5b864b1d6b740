"""Tells the data in a handler's object, such as `ctx.deps`, from the clients in it."""

import dataclasses
import inspect
import sys
import sysconfig
from abc import ABC
from collections import ChainMap, UserDict, UserList, deque
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Generic
from uuid import UUID

from pydantic import BaseModel

SCALARS = (str, bytes, int, float, bool, type(None))
COLLECTIONS = (dict, list, deque, set)
#: Where a model keeps the fields that its class does not declare.
EXTRA = "__pydantic_extra__"

_VALUES = (*SCALARS, date, time, timedelta, Decimal, Enum, PurePath, UUID, bytearray)
_RECORDS = (BaseModel, UserDict, UserList, ChainMap)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# What has one of these owns something that a copy could close, or could leave open.
_OWNS = ("__del__", "__enter__", "__aenter__", "close", "aclose")


def is_holder(value: Any, outermost: bool) -> bool:
    """Whether it is a record of attributes, which can be copied and taken apart."""
    if (verdict := _is_holder_class(_kind(value))) is not None:
        return verdict
    if outermost:
        return not isinstance(value, (type, tuple, *COLLECTIONS, *_VALUES)) and is_users(value)
    return is_users(value) and bool(attributes(value)) and is_data(value)


@lru_cache(maxsize=1024)
def _is_holder_class(kind: type) -> bool | None:
    """None if that depends on the object."""
    if hasattr(kind, "__del__") or is_row_class(kind):
        return False
    return not _is_a_librarys(kind) or not _owns(kind) if _is_record(kind) else None


def is_plain_class(kind: type) -> bool:
    """Whether its objects are just attributes: all of it is the user's, and it owns nothing."""
    bases = (base for base in kind.__mro__ if base not in (object, ABC, Generic, SimpleNamespace))
    return kind is not object and not _owns(kind) and not any(map(_is_a_librarys, bases))


def is_row_class(kind: type) -> bool:
    """An ORM follows the changes to its rows, and would miss those to a copy."""
    return hasattr(kind, "_sa_class_manager")


def is_users(value: Any) -> bool:
    return not _is_a_librarys(_kind(value))


def is_data(value: Any, seen: set[int] | None = None) -> bool:
    """Whether there is no client in it."""
    seen = set() if seen is None else seen
    if isinstance(value, _VALUES) or id(value) in seen:
        return True
    seen.add(id(value))
    if isinstance(value, (tuple, frozenset, *COLLECTIONS)):
        return all(is_data(item, seen) for item in contents(value))
    if not _may_be_data(_kind(value)):
        return False
    return all(is_data(item, seen) for item in attributes(value).values())


def contents(collection: Any) -> list[Any]:
    if isinstance(collection, dict):
        return [*collection, *collection.values()]
    return list(collection)


def attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for name, member in _slots(_kind(value)):
        with suppress(AttributeError):
            found[name] = member.__get__(value)
    return found


def _kind(value: Any) -> type:
    return type(value)


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[tuple[str, Any]]:
    return [
        (name, member)
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
        and (not name.startswith("__") or name in (EXTRA, "__pydantic_private__"))
    ]


@lru_cache(maxsize=1024)
def _may_be_data(kind: type) -> bool:
    methods = (member for base in kind.__mro__ for member in vars(base).values())
    if _owns(kind) or any(map(inspect.iscoroutinefunction, methods)):
        return False
    return _is_record(kind) or is_plain_class(kind)


def _is_record(kind: type) -> bool:
    is_declared = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")
    return is_declared or kind is SimpleNamespace or issubclass(kind, _RECORDS)


def _owns(kind: type) -> bool:
    return any(hasattr(kind, name) for name in _OWNS)


@lru_cache(maxsize=1024)
def _is_a_librarys(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return file.startswith(_LIBRARIES)
