"""Whether a value came back as it was: equal, and of the same type at every depth.

`==` is not enough. It takes True for 1, one time zone for another, and no NaN for itself.
"""

import dataclasses
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import BaseModel

from perdure_streams.codec.records import ROW_STATE

_EXACT = frozenset({type(None), bool, int, str, bytes})
_BY_REPR = frozenset({float, complex, Decimal, datetime, time})
_HIDDEN = attrgetter("__pydantic_private__", "__pydantic_extra__")
_MISSING = object()


class Difference(NamedTuple):
    """Where a value and its reloaded copy first differ, and what each holds there."""

    place: str
    given: Any
    back: Any

    def under(self, step: str) -> "Difference":
        return self._replace(place=step + self.place)


def same(one: Any, other: Any) -> bool:
    return one is other or not (difference(one, other) or difference(other, one))


def difference(given: Any, back: Any) -> Difference | None:
    """The first place where the two differ. An int may come back as the float that equals it."""
    kind = type(given)
    if kind is not type(back):
        equal = kind is int and type(back) is float and given == back
    elif kind in _EXACT:
        equal = given == back
    elif kind is dict:
        return _in_dicts(given, back)
    elif kind is list or kind is tuple:
        return _in_sequences(given, back)
    elif BaseModel in kind.__mro__:
        return _in_models(given, back)
    elif kind in _BY_REPR:
        equal = repr(given) == repr(back)
    else:
        return None if given is back else _in_objects(given, back)
    return None if equal else Difference("", given, back)


def _in_dicts(given: Any, back: Any, place: str = "[{!r:.40}]") -> Difference | None:
    other_keys = False
    for key, item in given.items():
        twin = back.get(key, _MISSING)
        if type(key) is not str:
            other_keys = True
        if type(item) is type(twin) is str and item == twin:
            continue
        if item is not twin and (found := difference(item, twin)):
            return found.under(place.format(key) if type(key) is str else "[...]")
    if len(given) != len(back):
        return Difference("", given, back)
    if other_keys or not _EXACT.issuperset(map(type, back)):
        return _in_sets(given, back)
    return None


def _in_sets(given: Any, back: Any) -> Difference | None:
    if len(given) != len(back):
        return Difference("", given, back)
    twins = {item: item for item in back}
    for item in given:
        if found := difference(item, twins.get(item, _MISSING)):
            return found.under("{...}")
    return None


def _in_sequences(given: Any, back: Any) -> Difference | None:
    if len(given) != len(back):
        return Difference("", given, back)
    for index, (item, twin) in enumerate(zip(given, back, strict=True)):
        if item is not twin and (found := difference(item, twin)):
            return found.under(f"[{index}]")
    return None


def _in_models(given: BaseModel, back: BaseModel) -> Difference | None:
    fields, twins = given.__dict__, back.__dict__
    if ROW_STATE in fields and given is not back:  # its fields say nothing of related rows
        return Difference("", given, back)
    if len(fields) != len(twins):  # a cached property is no part of the value
        names = type(given).model_fields
        fields, twins = ({n: d[n] for n in names if n in d} for d in (fields, twins))
    found = _in_dicts(fields, twins, ".{}")
    for hidden, twin in zip(_HIDDEN(given), _HIDDEN(back), strict=True):
        if hidden or twin:
            found = found or _in_dicts(hidden or {}, twin or {}, ".{}")
    return found


def _in_objects(given: Any, back: Any) -> Difference | None:
    if isinstance(given, set | frozenset):
        return _in_sets(given, back)
    if dataclasses.is_dataclass(type(given)):
        names = [field.name for field in dataclasses.fields(given)]
        fields, twins = ({n: getattr(v, n, _MISSING) for n in names} for v in (given, back))
        return _in_dicts(fields, twins, ".{}")
    if isinstance(given, deque) and given.maxlen != back.maxlen:
        return Difference(".maxlen", given.maxlen, back.maxlen)
    if isinstance(given, defaultdict) and given.default_factory is not back.default_factory:
        return Difference(".default_factory", given.default_factory, back.default_factory)
    if isinstance(given, list | tuple | deque):
        return _in_sequences(given, back)
    if isinstance(given, OrderedDict):
        return _in_sequences(list(given.items()), list(back.items()))
    if isinstance(given, dict):
        return _in_dicts(given, back)
    with suppress(Exception):
        if (given == back) is True:
            return None
    with suppress(Exception):  # an object that cannot be compared cannot be shown to be the same
        if _same_state(given, back):
            return None
    return Difference("", given, back)


def _same_state(given: Any, back: Any) -> bool:
    """For a class without a usable `==`: whether `copy` would be given the same to work from."""
    state, twin = given.__reduce_ex__(4), back.__reduce_ex__(4)
    # An object that holds nothing, such as a sentinel, has only its identity.
    holds_something = len(state[1]) > 1 or any(part is not None for part in state[2:])
    return holds_something and not difference(state, twin)


def is_missing(value: Any) -> bool:
    return value is _MISSING
