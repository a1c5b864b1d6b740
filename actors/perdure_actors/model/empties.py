"""Shared empty containers, for the many fields of a run that most runs never fill.

Containers of their own would cost each run their making, and each step a cache miss for every one
that it finds empty. Fill such a field with `|=` or `+=`, which gives it a container of its own the
first time. Any other way of adding to a shared one raises.
"""

from collections.abc import Iterable
from typing import Any, NoReturn


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("This empty container is shared. Add to it with |= or +=.")


class _Dict(dict[Any, Any]):
    __slots__ = ()
    __setitem__ = setdefault = update = _refuse

    def __ior__(self, items: Any) -> Any:  # type: ignore[misc]
        return dict(items)


class _Set(set[Any]):
    __slots__ = ()
    add = update = symmetric_difference_update = __ixor__ = _refuse

    def __ior__(self, members: Iterable[Any]) -> Any:  # type: ignore[misc]
        return set(members)


class _List(list[Any]):
    __slots__ = ()
    __setitem__ = append = extend = insert = _refuse

    def __iadd__(self, items: Iterable[Any]) -> Any:  # type: ignore[misc]
        return list(items)


EMPTY_DICT: dict[Any, Any] = _Dict()
EMPTY_SET: set[Any] = _Set()
EMPTY_LIST: list[Any] = _List()
