"""The types that are stored by way of another value: those given to `storable`, and a few more."""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from perdure_streams.codec.packing import ATOMS
from perdure_streams.errors import ConfigError

T = TypeVar("T")

_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


class Conversion(NamedTuple):
    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


def _dump_defaultdict(value: defaultdict[Any, Any]) -> Any:
    names = (name for name, kind in _FACTORIES.items() if kind is value.default_factory)
    return [next(names, value.default_factory), dict(value)]


CONVERSIONS: dict[type, Conversion] = {
    # These three are plain, unless their keys or members are objects.
    dict: Conversion(lambda value: list(map(list, value.items())), dict),
    set: Conversion(list, set),
    frozenset: Conversion(list, frozenset),
    OrderedDict: Conversion(lambda value: list(map(list, value.items())), OrderedDict),
    Counter: Conversion(dict, Counter),
    defaultdict: Conversion(_dump_defaultdict, lambda v: defaultdict(_FACTORIES.get(v[0]), v[1])),
    deque: Conversion(lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    re.Pattern: Conversion(lambda value: [value.pattern, value.flags], lambda v: re.compile(*v)),
}
_BUILT_IN = frozenset({*CONVERSIONS, *ATOMS, list, tuple, object})


def storable(cls: type[T], *, dump: Callable[[T], Any], load: Callable[[Any], T]) -> None:
    """Let objects of exactly this class be stored, such as arrays or data frames.

    `dump` turns one into anything that can be stored, the same each time, and `load` turns that
    back. Call this at import time, in every process that writes or reads such a value.
    """
    if not isinstance(cls, type) or not (callable(dump) and callable(load)):
        raise ConfigError(
            "storable() takes a class and two functions, as in "
            "storable(Money, dump=lambda money: money.cents, load=Money)."
        )
    if cls in _BUILT_IN:
        raise ConfigError(
            f"storable() cannot change how {cls.__qualname__} is stored. Give it a class of your "
            "own, or of a library."
        )
    CONVERSIONS[cls] = Conversion(dump, load)
