"""Refuses a value whose shared parts would multiply past a limit, before anything copies it.

Stored values are trees, so a part is written out once for each reference to it. Forty lists that
each hold the next one twice, as YAML's anchors can make, are a million million lists when stored.

Every value gets a quick count, which follows each reference and gives up at the limit. Only a value
that fails it is measured properly, with each part visited once.
"""

from collections import deque
from collections.abc import Collection, Mapping
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import lru_cache
from gc import get_referents
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_, length_hint
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from perdure_streams.codec.flatten import SAFE, TypedFlattener
from perdure_streams.codec.packing import ATOMS, pack
from perdure_streams.codec.records import is_record, shape_of
from perdure_streams.errors import LimitExceeded
from perdure_streams.protocol.limits import MIB, PAYLOAD_BYTES

_SHORT = frozenset({type(None), bool, float, complex, date, datetime, time, timedelta, UUID})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_FIELDS = attrgetter("__dict__")
_EXTRA = attrgetter("__pydantic_extra__")
_LEAN = TypedFlattener(lean=True)
# More items than this are worth counting without a loop in Python.
_FEW = 12
# After _MANY items the quick count looks out for repeated containers. After _MOST it gives up.
_MANY, _MOST = 20_000, 4_000_000
_POINTER = 8


def check_expansion(value: Any, what: str, limit: int = PAYLOAD_BYTES) -> None:
    """A value that is large without any sharing passes: copying it costs what making it did.

    Whatever stores a value still checks the size of its packed form.
    """
    if _plainly_fits(value, limit):
        return
    measure = _Measure()
    if measure.size(value) > max(limit, 2 * measure.unshared):
        raise LimitExceeded(
            f"Cannot store {what}: it refers to the same parts many times, and with each written "
            f"out it is over the limit of {limit // MIB} MiB. Keep each part once, in a dict for "
            "example, and refer to it by its key."
        )


def _plainly_fits(value: Any, room: int) -> bool:
    """The quick count, a group of items at a time. False means only that it has to be measured."""
    count = 0
    groups: list[Collection[Any]] = [(value,)]
    while groups:
        items = groups.pop()
        if len(items) > _FEW:
            if count > _MANY and _repeats(items):
                return False
            if counted := _count_alike(items, groups):
                room -= counted[0]
                count += counted[1]
                items = ()
        below: list[Any] = []  # what the short containers hold makes one group
        for item in items:
            kind = type(item)
            if kind is str:
                room -= len(item)
            elif kind is int:
                room -= item.bit_length() >> 3
            elif kind not in _SHORT:
                if kind is not dict and kind is not list:
                    if kind in ATOMS:
                        room -= _leaf_size(item)
                        item = ()
                    else:
                        item = _contents(item)
                    kind = type(item)
                count += len(item)
                if count > _MOST or room < 0:
                    return False
                if len(item) > _FEW:
                    groups += (item, item.values()) if kind is dict else (item,)
                else:
                    below += item
                    if kind is dict:
                        below += item.values()
        if count > room or count > _MOST:
            return False
        if below:
            groups.append(below)
            count += _FEW  # so that the count soon ends for a value that contains itself
    return True


def _repeats(items: Collection[Any]) -> bool:
    """Whether a container occurs twice among the first items. `_Measure` is then quicker."""
    ids = [id(item) for item in islice(items, 64) if type(item) not in ATOMS and _contents(item)]
    return len(set(ids)) < len(ids)


def _count_alike(items: Collection[Any], groups: list[Collection[Any]]) -> tuple[int, int] | None:
    """If the items are of one common type: their own bytes, and how many items they hold.

    What they hold is added to `groups`, unless it is too much. Many items of a few types are added
    themselves, as a group for each type.
    """
    kind, *others = set(map(type, items))
    if others:
        if len(others) >= _FEW or len(items) < _FEW * (1 + len(others)):
            return None
        types = list(map(type, items))
        for each in {kind, *others} - _SHORT:
            groups.append(list(compress(items, map(is_, types, repeat(each)))))
        return 0, 0
    if kind is str or kind is bytes:
        return sum(map(len, items)), 0
    if kind is int:
        return sum(map(int.bit_length, items)) >> 3, 0
    if kind in _SHORT:
        return 0, 0
    if BaseModel in kind.__mro__ and not any(map(_EXTRA, items)):
        items = list(map(_FIELDS, items))
    elif kind is not dict and kind is not list and kind is not tuple:
        return None
    size, count = 0, sum(map(len, items))
    if 0 < count <= _MOST:
        if kind is dict:  # get_referents leaves out keys that are strings
            size = count * max(map(length_hint, set().union(*items)))
        held = get_referents(*items)
        # Rows tend to have one type in each column.
        width = len(held) // len(items)
        groups += [held[at::width] for at in range(width)] if 1 < width < len(items) else [held]
    return size, count


def _leaf_size(leaf: Any) -> int:
    return len(leaf) if type(leaf) is bytes else len(pack(leaf))


def _contents(value: Any) -> Collection[Any]:
    """What any other value holds, as a dict or a sequence. One that is not data holds nothing."""
    kind: Any = type(value)
    if BaseModel in kind.__mro__:
        fields, extra = value.__dict__, value.__pydantic_extra__
        return fields | extra if extra else fields.values()  # type: ignore[no-any-return]
    if kind is dict or issubclass(kind, _SEQUENCES):
        return value  # type: ignore[no-any-return]
    if names := _field_names(kind):
        return [getattr(value, name, None) for name in names]
    if issubclass(kind, Enum):
        return (value.value,)
    if issubclass(kind, str | bytes | bytearray):  # validation makes a copy for each reference
        return (str.__str__(value) if issubclass(kind, str) else bytes(value),)
    return dict(value) if issubclass(kind, Mapping) else ()


@lru_cache(maxsize=4096)
def _field_names(kind: type) -> list[str]:
    return list(shape_of(kind).fields) if is_record(kind) else []


class _Measure:
    """Finds a lower bound on a value's packed size, visiting each shared part only once."""

    def __init__(self) -> None:
        #: About what the parts seen so far take in memory, where each is held only once.
        self.unshared = 0
        # Each part is kept alive, so that no other gets its id.
        self._known: dict[int, tuple[int, Any]] = {}

    def size(self, value: Any) -> int:
        kind = type(value)
        if kind is str and len(value) < _POINTER:
            return len(value) + 1
        if kind is float:
            return 9
        if kind in _SHORT or (kind is int and value.bit_length() <= 64):
            return 1
        if known := self._known.get(id(value)):
            return known[0]
        # A part that contains itself, or lies too deep, counts for nothing. The codec refuses it.
        self._known[id(value)] = 0, value
        if kind in SAFE:
            size = len(value) + 1 if kind is str and value.isascii() else _leaf_size(value)
            self.unshared += size
        else:
            try:
                size = 1 + sum(map(self.size, self._parts(value)))
            except RecursionError:
                return 0
        self._known[id(value)] = size, value
        return size

    def _parts(self, value: Any) -> Collection[Any]:
        parts: Collection[Any]
        if BaseModel in type(value).__mro__:
            parts = _LEAN.stored_fields(value) | (value.__pydantic_extra__ or {})
        else:
            parts = _contents(value)
        if type(parts) is dict:
            parts = list(chain(parts, parts.values()))
        self.unshared += _POINTER * len(parts)
        return parts
