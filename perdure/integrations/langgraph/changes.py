"""Changes that a node makes to its state in place, and does not return.

In a plain run they reach the graph's own objects. Replay skips the node, so it works on a copy, and
its changes are recorded and then made in the handler.
"""

from collections import deque
from collections.abc import Iterator
from copy import copy
from dataclasses import fields, is_dataclass
from functools import cached_property
from operator import is_
from typing import Any

from pydantic import BaseModel

from perdure.integrations.common.holders import attributes, is_plain_class
from perdure.integrations.common.lending import ChangeLost, differ
from perdure.integrations.langgraph.values import ATOMS

#: The keys, indexes and attributes that lead from the state to one of its parts.
Path = tuple[Any, ...]
#: A path, the name of a method of the container there, and its argument.
Change = list[Any]


class _Fields:
    """The fields of an object, which may have slots or be frozen, as if in a dict."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    def items(self) -> Iterator[tuple[str, Any]]:
        return ((name, self[name]) for name in self._names if hasattr(self._owner, name))

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)


_KEYED = (dict, _Fields)


class Watched:
    """A copy of the data in a value. Anything else in it, such as a client, is shared."""

    def __init__(self, value: Any, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        #: By id: the class of the object that it is part of, the thing itself, and what it held.
        self._fixed: dict[int, tuple[type, Any, list[Any]]] = {}
        self._parts: list[tuple[Path, Any, Any]] = []
        self._empty: list[tuple[Path, Any]] = []
        self._copies: dict[int, Any] = {}
        self.value = self._copy(value, ())

    def _copy(self, value: Any, path: Path) -> Any:
        if (kind := type(value)) in ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if (kind is dict or kind is list) and not value and path:  # most of a message's parts
            self._empty.append((path, empty := self._copies.setdefault(id(value), kind())))
            return empty
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = (self._copy(item, (*path, at)) for at, item in enumerate(value))
            return getattr(kind, "_make", tuple)(items)
        if (part := _container(value)) is None:
            self._fix(value, kind)
            return value
        own = self._copies[id(value)] = value.copy() if kind in (list, dict) else copy(value)
        part = _container(own)
        if not isinstance(part, set):
            for key, item in list(part.items() if isinstance(part, _KEYED) else enumerate(part)):
                if type(item) not in ATOMS:
                    part[key] = self._copy(item, (*path, key))
        # Most often the outermost object is made for this one node, and is never read again.
        if path or self._is_shared:
            self._parts.append((path, part, _snapshot(part)))
        return own

    def _fix(self, value: Any, owner: type) -> None:
        """An object of the user's class may be compared by identity, so it is not copied."""
        if type(value) not in ATOMS and id(value) not in self._fixed:
            self._fixed[id(value)] = owner, value, (held := _held(value))
            for item in held:
                self._fix(item, owner)

    def changes(self) -> list[Change]:
        for owner, value, before in self._fixed.values():
            if differ(_held(value), before):
                raise ChangeLost(
                    f"A step changed the {owner.__name__} in its graph's state, which replay would "
                    "not do again. Make that class a dataclass, or return the change. A client may "
                    "keep what it changes under names that begin with an underscore."
                )
        parts = self._parts + [(path, now, type(now)()) for path, now in self._empty if now]
        return [[path, *edit] for path, now, before in parts for edit in _edits(now, before)]


def apply(changes: list[Change], value: Any) -> None:
    # All are found first, since one change may move what the next one's path leads through.
    targets = [_find(value, change[0]) for change in changes]
    for target, (_, method, *arguments) in zip(targets, changes, strict=True):
        getattr(target, method)(*arguments)


def _container(value: Any) -> Any:
    if isinstance(value, dict | list | set | deque):
        return value
    if isinstance(value, BaseModel):
        return vars(value)
    kind = type(value)
    if declared := fields(kind) if is_dataclass(kind) else getattr(kind, "__attrs_attrs__", None):
        return _Fields(value, [field.name for field in declared])
    return None


def _held(value: Any) -> list[Any]:
    """What is in it, unless it is a client. Beside a client, private attributes are left out."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    if _container(value) is None and not is_plain_class(type(value)):
        return []
    found = attributes(value)
    held: list[Any] = []
    is_data = all(type(item) in ATOMS or _container(item) is not None for item in found.values())
    for name, item in found.items():
        is_watched = not name.startswith("_") or (is_data and _container(item) is not None)
        if is_watched and not isinstance(getattr(type(value), name, None), cached_property):
            held += name, item
    return held


def _snapshot(part: Any) -> Any:
    if isinstance(part, _Fields):
        return dict(part.items())
    return dict(part) if isinstance(part, dict) else list(part)


def _find(value: Any, path: Path) -> Any:
    for key in path:
        value = (value if isinstance(value, tuple) else _container(value))[key]
    return _container(value)


def _edits(now: Any, before: Any) -> list[list[Any]]:
    if isinstance(now, _KEYED):
        now = _snapshot(now)
        if now.keys() == before.keys() and all(map(is_, now.values(), before.values())):
            return []
        new = {key: item for key, item in now.items() if before.get(key, _edits) is not item}
        gone = [["pop", key, None] for key in before if key not in now]
        return [*gone, *(["__setitem__", key, item] for key, item in new.items())]
    items, add = list(now), "update" if isinstance(now, set) else "extend"
    if len(items) < len(before) or not all(map(is_, items, before)):
        return [["clear"], [add, items]]
    return [[add, items[len(before) :]]] if len(items) > len(before) else []
