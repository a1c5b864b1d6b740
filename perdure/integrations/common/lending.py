"""A tool's own copy of the handler's object, such as `ctx.deps`, and the refusal of changes to it.

Replay skips the tool, so a change would be there before a crash and gone after it. Refusing it
shows that on the first run. Clients are another matter: they must be shared, and they change as
they work. So the object is taken apart as far as it is made of data and of what holds data.
"""

import copy
import dataclasses
import sys
import sysconfig
from abc import ABC
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from perdure_actors.lowlevel import NonRetryable, watched_copy
from perdure_actors.public import NotDurable

T = TypeVar("T")

_SCALARS = (str, bytes, int, float, bool, type(None))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# What has one of these owns something that a copy could close, or could leave open.
_OWNS = ("__del__", "__enter__", "__aenter__", "close", "aclose")
_ABSENT = object()


class ChangeLost(NotDurable, NonRetryable):
    """A tool changed an object of the handler's, which replay would not do again."""


@contextmanager
def lent(value: T, what: str, fix: str) -> Iterator[T]:
    """Gives the copy, and raises `ChangeLost` if the block has changed it."""
    loan = _Loan()
    own: T = loan.copy(value, what, outermost=True)
    try:
        yield own
    except Exception as error:
        # The model is told of a tool's error, and the agent goes on without the change.
        loan.check(fix, error)
        raise
    finally:
        loan.give_back()
    loan.check(fix, None)


class _Loan:
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._watches: list[tuple[str, Callable[[], bool]]] = []
        self._holders: list[tuple[Any, Any, dict[str, Any]]] = []

    def check(self, fix: str, cause: Exception | None) -> None:
        for place, has_changed in self._watches:
            if has_changed():
                hint = " A cache beside a client may have a name that begins with an underscore."
                raise ChangeLost(
                    f"A tool changed {place}, which replay would not do again. Return the change, "
                    f"or {fix}.{hint if self._holders else ''}"
                ) from cause

    def give_back(self) -> None:
        """Private attributes are the object's own business, such as a connection opened late."""
        for holder, own, before in self._holders:
            for name, item in attributes(own).items():
                if name.startswith("_") and item is not before.get(name, _ABSENT):
                    object.__setattr__(holder, name, item)

    def copy(self, value: Any, place: str, outermost: bool = False) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for a tuple that is inside itself
            self._copies[id(value)] = self._new_copy(value, place, outermost)
        return self._copies[id(value)]

    def _new_copy(self, value: Any, place: str, outermost: bool) -> Any:
        if type(value) is tuple:
            return tuple(self.copy(item, f"{place}[...]") for item in value)
        if type(value) in (dict, list):
            return self._collection(value, place)
        own, has_changed = watched_copy(value)
        if own is not value:
            self._watches.append((place, has_changed))
            return own
        if _holds_data(value, outermost):
            return self._holder(value, place)
        is_collection = isinstance(value, dict | list | deque | set)
        return self._collection(value, place) if is_collection else value

    def _collection(self, value: Any, place: str) -> Any:
        own = self._copies[id(value)] = copy.copy(value)
        if not isinstance(own, set):
            for key, item in list(own.items() if isinstance(own, dict) else enumerate(own)):
                own[key] = self.copy(item, f"{place}[...]")
        before = _contents(own)
        self._watches.append((place, lambda: differ(_contents(own), before)))
        return own

    def _holder(self, value: Any, place: str) -> Any:
        try:
            own = self._copies[id(value)] = copy.copy(value)
        except Exception:
            own = value  # it refuses to be copied, and can still be watched
        if own is not value:
            for name, item in attributes(value).items():
                lent = item if name.startswith("_") else self.copy(item, f"{place}.{name}")
                object.__setattr__(own, name, lent)
            if isinstance(value, BaseModel):
                object.__setattr__(own, "__pydantic_private__", value.__pydantic_private__)
        before = attributes(own)
        self._holders.append((value, own, before))
        self._watches.append((place, partial(_has_other_attributes, own, before)))
        return own


def _holds_data(value: Any, outermost: bool) -> bool:
    """Whether it is a record of attributes. Any other object inside one is taken for a client."""
    kind = type(value)
    if kind is SimpleNamespace:
        return True
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(kind) or _is_attrs(kind):
        return not hasattr(kind, "__del__") and (not _is_a_librarys(kind) or not _owns(kind))
    if isinstance(value, type | dict | list | tuple | set | deque | str | int):
        return False
    return outermost and not _is_a_librarys(kind) and not hasattr(kind, "__del__")


def is_plain_class(kind: type) -> bool:
    """Whether its objects are just attributes: all of it is the user's, and it owns nothing."""
    bases = (base for base in kind.__mro__ if base not in (object, ABC, Generic, SimpleNamespace))
    return kind is not object and not _owns(kind) and not any(map(_is_a_librarys, bases))


def _is_attrs(kind: type) -> bool:
    return hasattr(kind, "__attrs_attrs__")


def _owns(kind: type) -> bool:
    return any(hasattr(kind, name) for name in _OWNS)


def _is_a_librarys(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return file.startswith(_LIBRARIES)


def attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def _has_other_attributes(own: Any, before: dict[str, Any]) -> bool:
    now, kind = attributes(own), type(own)
    names = [
        name
        for name in now.keys() | before.keys()
        if not name.startswith("_")
        and (name in before or not hasattr(getattr(kind, name, None), "attrname"))  # nor cached
    ]
    return differ(*([each.get(name, _ABSENT) for name in names] for each in (now, before)))


def _contents(collection: Any) -> list[Any]:
    if isinstance(collection, dict):
        return [*collection, *collection.values()]
    return list(collection)


def differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or not all(map(_is_same, now, before))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _SCALARS and one == other)
