"""The cursor of a tree's feed, which says how far its reader has got in each open run.

A run is named by its parent and the number of the `ask` that started it. So a cursor holds only
numbers, and no made-up cursor can name a run outside its tree.

A few rows fit in the cursor itself, which then needs no storage and never expires. With more, the
reader logs each change in Redis before it hands out the cursor, which is a place in that log.
"""

import re
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgpack

from perdure_streams.errors import HistoryTrimmed, InvalidArguments
from perdure_streams.protocol.ids import random_id
from perdure_streams.store.operations import positions
from perdure_streams.store.store import Store

ROOT = 0
INLINE_ROWS = 8
#: A log is kept for this long after its last write. A reader that is idle renews it.
LOG_SECONDS = 3600.0
# A log with this many changes, and several for each open run, is left for a new one.
LOG_CHANGES = 4096

_NUMBER = re.compile(r"[0-9]{1,15}")
_INLINE = re.compile(r"t([\w-]{1,400})", re.ASCII)
_LOGGED = re.compile(r"l([0-9a-f]{24})-([0-9]{1,9})")


class Row(NamedTuple):
    """One run of a tree. Rows are numbered, each higher than its parent."""

    parent: int
    ask: int
    #: The last of its entries that the reader has had, or 0.
    position: int


_GONE = Row(0, 0, -1)
_WIDTH = 1 + len(Row._fields)


def plain_number(cursor: str) -> int | None:
    """The cursor as the number of an event in one stream, if it is that."""
    return int(cursor) if _NUMBER.fullmatch(cursor) else None


async def rows_at(store: Store, cursor: str) -> dict[int, Row]:
    flat: list[int] = []
    if logged := _LOGGED.fullmatch(cursor):
        pages, length = await positions.pages(store, logged[1]), _WIDTH * int(logged[2])
        flat = [*chain.from_iterable(map(msgpack.unpackb, pages))][:length]
        if len(flat) < length:
            raise HistoryTrimmed(
                "This cursor of a large tree has expired, since nobody has followed it for an "
                "hour. Follow the tree from its start, or from a view's cursor."
            )
    elif inline := _INLINE.fullmatch(cursor):
        with suppress(ValueError, TypeError, msgpack.UnpackException):
            given = msgpack.unpackb(urlsafe_b64decode(inline[1] + "=="))
            if len(given) % _WIDTH == 0 and all(type(n) is int and 0 <= n < 10**14 for n in given):
                flat = list(given)
    rows = {flat[at]: Row(*flat[at + 1 : at + _WIDTH]) for at in range(0, len(flat), _WIDTH)}
    rows = {number: row for number, row in sorted(rows.items()) if row != _GONE}
    if ROOT in rows and all(row.parent in rows and row.parent < n for n, row in rows.items() if n):
        return rows
    raise InvalidArguments(
        f"after is {cursor[:60]!r}. Give the cursor of an event of this tree, or 0."
    )


class Cursors:
    """One reader's rows. A cursor from `current` may be handed out once `save` has returned."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows: dict[int, Row] = {}
        self._log = ""
        self._unsaved: list[int] = []
        self._changes = self._pages = 0
        self._saved_at = 0.0

    def put(self, number: int, row: Row) -> None:
        self._rows[number] = row
        self._note(number, row)

    def drop(self, number: int) -> None:
        del self._rows[number]
        self._note(number, _GONE)

    def current(self) -> str:
        if not self._log:
            flat = [n for number, row in self._rows.items() for n in (number, *row)]
            if len(self._rows) <= INLINE_ROWS:
                return "t" + urlsafe_b64encode(msgpack.packb(flat)).decode().rstrip("=")
            self._log, self._unsaved = random_id(), flat
            self._changes, self._pages = len(self._rows), 0
        return f"l{self._log}-{self._changes}"

    async def save(self) -> None:
        """Call it now and then even if nothing has changed, so that the log does not expire."""
        age = time.monotonic() - self._saved_at
        if not self._log or not (self._unsaved or age > LOG_SECONDS / 60):
            return
        page, lifetime = msgpack.packb(self._unsaved), int(LOG_SECONDS * 1000)
        is_whole = await positions.put(self._store, self._log, self._pages, page, lifetime)
        self._unsaved, self._pages, self._saved_at = [], self._pages + 1, time.monotonic()
        if not is_whole:
            self._log = ""

    def _note(self, number: int, row: Row) -> None:
        if self._log and not self._unsaved and self._may_leave_log():
            self._log = ""
        if self._log:
            self._unsaved += (number, *row)
            self._changes += 1

    def _may_leave_log(self) -> bool:
        """Asked only at a change, so that the log of an idle reader's last cursor is renewed."""
        is_long = self._changes + self._pages > max(LOG_CHANGES, 8 * len(self._rows))
        may_have_expired = time.monotonic() - self._saved_at > LOG_SECONDS / 2
        return len(self._rows) < INLINE_ROWS or is_long or may_have_expired
