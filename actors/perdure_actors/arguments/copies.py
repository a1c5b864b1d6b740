"""Copies of arguments that are not stored, and so may be anything."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import GenericAlias
from typing import Any

from perdure_streams.codec.codec import codec_for, flatten
from perdure_streams.codec.compare import same
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.packing import ATOMS
from perdure_streams.codec.records import is_record
from perdure_streams.codec.storables import CONVERSIONS
from perdure_streams.errors import ConfigError, Unstorable

_MUTABLE = (set, bytearray, deque, dict, list)


def copy_argument(value: Any) -> Any:
    """A copy of whatever in it is data. Anything else, such as a client, is shared."""
    if type(value) in ATOMS:
        return value
    check_expansion(value, "a step's argument")
    try:
        return _copy_data(value)
    except RecursionError:
        return value


def watched_copy(value: Any) -> tuple[Any, Callable[[], bool]]:
    """A copy such as a step gets of an argument, and a test of whether it has since changed."""
    own, before = copy_argument(value), copy_argument(value)
    return own, lambda: own is not value and not same(own, before)


def _copy_data(value: Any) -> Any:
    """Goes by the value's own type, since a client's annotation often cannot be resolved."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is dict:
        return {key: _copy_data(item) for key, item in value.items()}
    if kind is list and len(kinds := set(map(type, value))) == 1:
        with suppress(Unstorable, ConfigError):
            return codec_for(GenericAlias(list, kinds.pop())).round_trip(value, "")[1]
    if kind is list or kind is tuple:
        return kind(map(_copy_data, value))
    if isinstance(value, _MUTABLE) or is_record(kind) or kind in CONVERSIONS:
        with suppress(Unstorable, ConfigError):
            return codec_for(kind).round_trip(value, "")[1]
        with suppress(Exception):  # data all the same, if it can be taken apart
            flatten(value, "")
            return copy.deepcopy(value)
    return value
