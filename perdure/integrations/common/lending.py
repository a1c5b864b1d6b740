"""A tool's own copy of the handler's object, such as `ctx.deps`, and what the tool changes in it.

Replay skips the tool, so a change would be there before a crash and gone after it. It has to be
recorded, or refused. Clients are another matter: they must be shared, they change as they work, and
what they keep may be a credential. So the object is taken apart as far as it is made of data and of
what holds data.
"""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from io import BytesIO, StringIO
from typing import Any, NamedTuple, TypeVar

from perdure.integrations.common import frames
from perdure.integrations.common.holders import (
    COLLECTIONS,
    EXTRA,
    SCALARS,
    attributes,
    is_data,
    is_holder,
    is_row_class,
    is_users,
)
from perdure_actors.lowlevel import NonRetryable, watched_copy
from perdure_actors.public import NotDurable

T = TypeVar("T")
#: The keys, indexes and attributes that lead from the object to one of its parts.
Path = tuple[Any, ...]

_ABSENT = object()
_DEEPEST_LOOK = 4
_BUFFERS = (StringIO, BytesIO)
_log = logging.getLogger("perdure")


class ChangeLost(NotDurable, NonRetryable):
    """A tool changed an object of the handler's, which replay would not do again."""


class Edit(NamedTuple):
    """One change to the collection or the holder at `path`."""

    place: str
    path: Path
    #: "set" has a key and an item, "drop" a key, and "add" and "fill" any number of items.
    #: A change that cannot be made again is "lost".
    action: str
    items: list[Any]


@contextmanager
def lent(value: T, what: str, fix: str, *, in_place: bool = False) -> Iterator[T]:
    """Gives the copy, and raises `ChangeLost` if the block has changed it."""
    loan = Loan(value, what, in_place=in_place)
    try:
        yield loan.own
    except Exception as error:
        # The model is told of a tool's error, and the agent goes on without the change.
        _refuse_any(loan.end(), fix, error)
        raise
    _refuse_any(loan.end(), fix, None)


def _refuse_any(edits: list[Edit], fix: str, cause: Exception | None) -> None:
    if edits:
        raise ChangeLost(
            f"A tool changed {edits[0].place}, which replay would not do again. Return the change, "
            f"or {fix}. A cache beside a client may have a name that begins with an underscore."
        ) from cause


@contextmanager
def shared(value: Any, what: str) -> Iterator[None]:
    """Warns if the block changes an object that it cannot be given a copy of."""
    before = _glance(value)
    yield
    if _glance(value) != before:
        _warn(what)


class Loan:
    """`own` is the copy of `value`, or with `in_place` the value itself, which is only watched."""

    def __init__(self, value: Any, what: str, *, in_place: bool = False) -> None:
        self._in_place = in_place
        self._copies: dict[int, Any] = {}
        self._watches: list[Callable[[], Iterator[Edit]]] = []
        self._shared: list[tuple[str, Any, Any]] = []
        #: Where each part of the copy was, by its id.
        self.paths: dict[int, Path] = {}
        self.own = self._copy(value, what, ())

    def end(self) -> list[Edit]:
        edits = [edit for watch in self._watches for edit in watch()]
        for place, value, before in self._shared:
            if _glance(value) != before:
                _warn(place)
        return edits

    def _copy(self, value: Any, place: str, path: Path) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for a tuple that is inside itself
            own = self._copies[id(value)] = self._new_copy(value, place, path)
            if own is not value or not is_data(value):  # a date or an enum is only a value
                self.paths[id(own)] = path
        return self._copies[id(value)]

    def _new_copy(self, value: Any, place: str, path: Path) -> Any:
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self._copy(v, f"{place}[...]", (*path, at)) for at, v in enumerate(value)]
            return getattr(value, "_make", tuple)(items)
        if isinstance(value, COLLECTIONS):
            return self._collection(value, place, path)
        if is_holder(value, outermost=not path):
            return self._holder(value, place, path)
        own, has_changed = (frames.watched if frames.is_table(value) else watched_copy)(value)
        if own is value or self._in_place:
            if is_users(value) or isinstance(value, _BUFFERS):
                self._shared.append((place, value, _glance(value)))
            return value
        action = "set" if path and not is_row_class(type(value)) else "lost"
        edit = Edit(place, path[:-1], action, [*path[-1:], own])

        def edits() -> Iterator[Edit]:
            if has_changed():
                del self.paths[id(own)]  # it is stored whole
                yield edit

        self._watches.append(edits)
        return own

    def _key(self, key: Any, place: str, path: Path) -> Any:
        """One that goes by its identity has to be the copy that the tool finds elsewhere."""
        is_copied = hash(key) == object.__hash__(key) and is_holder(key, outermost=False)
        return self._copy(key, f"{place}[...]", (*path, _ABSENT)) if is_copied else key

    def _collection(self, value: Any, place: str, path: Path) -> Any:
        own = self._copies[id(value)] = value if self._in_place else copy.copy(value)
        if isinstance(own, dict):
            pairs = [
                (self._key(key, place, path), self._copy(item, f"{place}[...]", (*path, key)))
                for key, item in list(own.items())
            ]
            if not self._in_place:
                own.clear()
                for key, item in pairs:
                    own[key] = item
            self._watches.append(partial(_dict_edits, place, path, own, dict(own)))
            return own
        if isinstance(own, set):
            items = [self._key(item, place, path) for item in own]
        else:
            items = [self._copy(v, f"{place}[...]", (*path, at)) for at, v in enumerate(own)]
        if not self._in_place:
            own.clear()
            (own.update if isinstance(own, set) else own.extend)(items)
        self._watches.append(partial(_item_edits, place, path, own, items))
        return own

    def _holder(self, value: Any, place: str, path: Path) -> Any:
        try:
            own = self._copies[id(value)] = value if self._in_place else copy.copy(value)
        except Exception:
            own = value  # it refuses to be copied, and can still be watched
        has_client: bool | None = None

        def is_private(name: str) -> bool:
            """Beside a client it is the object's own business, such as a late connection."""
            nonlocal has_client
            if not name.startswith("_") or name == EXTRA:
                return False
            has_client = not is_data(value) if has_client is None else has_client
            return has_client

        for name, item in attributes(value).items():
            if item is not None and is_private(name):
                self._shared.append((f"{place}.{name}", item, _glance(item)))
            elif own is not value or self._in_place:
                item = self._copy(item, f"{place}.{name}", (*path, name))
            if own is not value:
                object.__setattr__(own, name, item)
        before = attributes(own)

        def edits() -> Iterator[Edit]:
            for edit in _key_edits(place, path, attributes(own), before):
                name, *item = edit.items
                if name not in before and hasattr(getattr(type(own), name, None), "attrname"):
                    continue  # a cached property
                is_client = name.startswith("_") and not is_data(item)
                if not is_client and not is_private(name):
                    yield edit._replace(action="lost") if own is value else edit
                elif item:
                    object.__setattr__(value, name, *item)
                    if not is_client:
                        _warn(f"{place}.{name}")

        self._watches.append(edits)
        return own


def _key_edits(place: str, path: Path, now: Any, before: dict[Any, Any]) -> Iterator[Edit]:
    yield from (Edit(place, path, "drop", [key]) for key in before if key not in now)
    for key, item in now.items():
        if not _is_same(item, before.get(key, _ABSENT)):
            yield Edit(place, path, "set", [key, item])


def _dict_edits(place: str, path: Path, now: Any, before: dict[Any, Any]) -> Iterator[Edit]:
    kept = [key for key in before if key in now]
    if list(now)[: len(kept)] == kept:
        yield from _key_edits(place, path, now, before)
    else:  # in another order
        yield Edit(place, path, "fill", [each for pair in now.items() for each in pair])


def _item_edits(place: str, path: Path, own: Any, before: list[Any]) -> Iterator[Edit]:
    now = list(own)
    if isinstance(own, set):
        is_longer, added = own.issuperset(before), list(own.difference(before))
    else:
        is_longer = not differ(now[: len(before)], before)
        added = now[len(before) :]
    if added or not is_longer:
        yield Edit(place, path, "add", added) if is_longer else Edit(place, path, "fill", now)


def differ(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or not all(map(_is_same, now, before))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in SCALARS and one == other)


def _glance(value: Any, depth: int = _DEEPEST_LOOK) -> Any:
    """Enough of the data in a shared object to notice most changes."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, COLLECTIONS):
        items = list(value.values() if isinstance(value, dict) else value) if depth else []
        return len(value), [_glance(item, depth - 1) for item in items[-8:]]
    if isinstance(value, _BUFFERS):
        return value.closed or len(value.getvalue())
    if depth and is_users(value):
        return {name: _glance(item, depth - 1) for name, item in attributes(value).items()} or None
    return None


@cache
def _warn(place: str) -> None:
    _log.warning(
        "A tool changed %s, which is taken for a client's own state, so replay will not change it "
        "again. If the agent depends on it, keep it as data under a public name, or run the tool "
        "in the handler.",
        place,
    )
