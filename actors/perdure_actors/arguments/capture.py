"""The plain form, for the transcript, of arguments that need not be data. Nothing here fails."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress, count, islice
from operator import is_not, ne
from typing import Any

from perdure_actors.arguments.transcript import TOO_LARGE
from perdure_actors.state.mutations import Watch
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.ext_types import Omitted
from perdure_streams.codec.flatten import SAFE, NotData, TypedFlattener
from perdure_streams.errors import LimitExceeded

NOT_RECORDED = Omitted("not recorded")
# How many lists an actor remembers. Their names may come from data.
MOST_LISTS = 32


class Repeated:
    """In what a `transcript=` function returns: a list that begins as the last of its name did.

    `describe` gives what to record of an item. It is not called again for one that is unchanged.
    """

    __slots__ = ("describe", "items", "name")

    def __init__(self, name: str, items: Sequence[Any], describe: Callable[[Any], Any]) -> None:
        self.name, self.items, self.describe = name, items, describe


class LastList:
    """The items of the last `Repeated` of one name, with their plain forms."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._plain: list[Any] = []
        self._watch, self._watched = Watch(), 0

    def update(self, given: Repeated) -> list[Any]:
        items = list(given.items)
        same = 0 if self._watch.touched() else _same_start(items, self._items)
        new = items[same:]
        if not new and same == len(self._plain):
            return self._plain
        self._plain = self._plain[:same] + [captured(given.describe(item)) for item in new]
        self._items[same:] = new
        # The watch keeps the items that have been dropped, until they outnumber the others.
        if not same or self._watched > 2 * len(items):
            self._watch, self._watched, new = Watch(), 0, self._items
        try:
            self._watch.add(new)
        except RecursionError:  # an item contains itself
            self._items = []
        self._watched += len(new)
        return self._plain


def _same_start(these: list[Any], those: list[Any]) -> int:
    """How many items at the start are the same objects, or else equal ones."""

    def first(differs: Iterable[Any], start: int) -> int:
        return next(compress(count(start), differs), min(len(these), len(those)))

    same = first(map(is_not, these, those), 0)
    with suppress(Exception):  # an array's comparison has no truth value
        same = first(map(ne, islice(these, same, None), islice(those, same, None)), same)
    return same


class _Lenient(TypedFlattener):
    """Leaves a placeholder for each object that is not data, and keeps what is around it."""

    def __init__(self, lists: dict[str, LastList] | None = None) -> None:
        super().__init__(lean=False)
        self._lists = lists

    def flatten(self, value: Any) -> Any:
        if type(value) is Repeated and self._lists is not None:
            # It is taken out meanwhile, since a step's thread may be here too.
            last = self._lists.pop(value.name, None) or LastList()
            plain = last.update(value)
            self._lists[value.name] = last
            if len(self._lists) > MOST_LISTS:
                self._lists.pop(next(iter(self._lists)), None)
            return plain
        try:
            return super().flatten(value)
        except NotData:
            # Libraries have their own kinds of string, such as the text of LangChain's messages.
            return str.__str__(value) if isinstance(value, str) else _not_data(value)


_LENIENT = _Lenient()
# These need no check of their size. The items of a `Repeated` get one each.
_SHALLOW = SAFE | {Repeated}


def captured(value: Any, dump: Callable[[Any], Any] | None = None) -> Any:
    """`dump` gives the exact form, if the value has one."""
    try:
        check_expansion(value, "")
        try:
            return (dump or _LENIENT.flatten)(value)
        except Exception:
            return _LENIENT.flatten(value)
    except (LimitExceeded, RecursionError):
        return TOO_LARGE
    except Exception:
        return _not_data(value)


def captured_from(
    describe: Callable[..., Mapping[str, Any]], args: Any, kwargs: Any, lists: dict[str, LastList]
) -> dict[str, Any]:
    """For a step that has a function of its own to say what it was asked."""
    flatten = _Lenient(lists).flatten
    try:
        return {
            str(name): flatten(value) if type(value) in _SHALLOW else captured(value, flatten)
            for name, value in describe(*args, **kwargs).items()
        }
    except Exception as error:
        return {"*": Omitted(f"its transcript= raised {type(error).__qualname__}")}


def with_requests(arguments: dict[str, Any], requests: list[dict[str, Any]]) -> dict[str, Any]:
    """The last request that a step has noted goes beside its arguments, and the others under it."""
    if not requests:
        return arguments
    *earlier, last = requests
    return arguments | last | ({"earlier_requests": earlier} if earlier else {})


def _not_data(value: object) -> Omitted:
    return Omitted(f"{type(value).__qualname__}, which is not data")
