"""Finding runs and adding up their usage, over Redis and the history store.

Redis is always asked first. A run's row is written before the run leaves Redis, and stays if it is
restored, so a run that Redis lacks at that moment has a row from then on, and none is missed.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgpack

from perdure_streams.history.rows import DAY, Mark
from perdure_streams.protocol import constants
from perdure_streams.protocol.search import Search
from perdure_streams.store.operations.reading import cold_mark
from perdure_streams.store.store import Store

if TYPE_CHECKING:
    from perdure_streams.history.database import Database

FIRST_PAGE, PAGE = 64, 512

#: A run's place in a listing, which is a microsecond, and its id.
Listed = tuple[int, str]


def _words(search: Search, count: int) -> list[str | int]:
    """The arguments of `list` in queries.lua."""
    named = [constants.KEY_TAG_INDEX + line for line in search.tags]
    if search.project is not None:
        named.append(constants.KEY_PROJECT_INDEX + search.project)
    if search.session is not None:
        named.append(constants.KEY_SESSION_INDEX + search.session)
    return [search.since, search.until - 1, count, search.phase or "", search.name or "", *named]


def _listed(rows: list[Any]) -> list[Listed]:
    return [(place, run_id.decode()) for run_id, place in rows]


async def _merged(
    read: Callable[[int, int], Awaitable[list[list[Listed]]]], until: int, size: int
) -> AsyncGenerator[list[Listed]]:
    """Pages, newest first. `read(until, size)` gives the next page of each of several sources."""
    given = set[Listed]()
    while True:
        pages = await read(until, size)
        # A full page may be followed by more, so nothing older than its end is certain to be next.
        floor = max((page[-1][0] for page in pages if len(page) >= size), default=0)
        rows = {row for page in pages for row in page if row[0] >= floor}
        yield sorted(rows - given, reverse=True)
        if not floor:
            return
        size = min(size * 2, PAGE) if floor + 1 < until else size * 2
        until, given = floor + 1, {row for row in given | rows if row[0] == floor}


async def _ask_all(store: Store, op: str, search: Search, count: int) -> list[Any]:
    words = _words(search, count)
    return await asyncio.gather(*(store.request(n, op, *words) for n in range(store.partitions)))


def _marks(replies: list[Any]) -> list[Mark]:
    """Those of the partitions that have moved anything."""
    return [Mark(n, reply[0]) for n, reply in enumerate(replies) if reply[0] > 0]


def candidates(store: Store, search: Search) -> AsyncGenerator[list[Listed]]:
    """Pages that have every match, by the time of its creation. Its record tells if one is."""

    async def read(until: int, count: int) -> list[list[Listed]]:
        rest = search._replace(until=until)
        replies = await _ask_all(store, "list", rest, count)
        pages = [_listed(rows) for _, rows in replies]
        if search.may_be_cold and (marks := _marks(replies)):
            pages.append(await store.history.call(partial(_newest, marks, rest, count)))
        return pages

    return _merged(read, search.until, FIRST_PAGE)


def _newest(marks: list[Mark], search: Search, count: int, database: "Database") -> list[Listed]:
    from perdure_streams.history.search import newest

    return newest(database, marks, search, count)


async def child_count(store: Store, parent: str) -> int | None:
    """None if the parent is not in Redis, and may be in the history store."""
    reply = await store.request(store.partition_of(parent), "list_children", parent, 0, 1)
    return None if type(reply) is bytes else int(reply[0])


def children(store: Store, parent: str, until: int) -> AsyncGenerator[list[Listed]]:
    """Pages of the runs that it has adopted, by the time of that."""
    partition = store.partition_of(parent)
    moved: list[Listed] | None = None

    async def read(until: int, count: int) -> list[list[Listed]]:
        nonlocal moved
        if moved is None:
            reply = await store.request(partition, "list_children", parent, until - 1, count)
            if type(reply) is not bytes:
                return [_listed(reply[1])]
            mark = cold_mark(partition, reply)
            run = (await store.history.call(lambda db: db.runs(mark, [parent]))).get(parent)
            flat = msgpack.unpackb(run.adoptions) if run else []
            moved = list(zip(map(int, flat[1::2]), flat[::2], strict=True))
        end = bisect_left(moved, (until, ""))
        return [moved[max(end - count, 0) : end][::-1]]

    return _merged(read, until, FIRST_PAGE)


#: Tokens in, tokens out and cost, by project, name or day.
Totals = dict[str | int, list[int]]


async def spending(store: Store, search: Search, *groupings: str) -> list[Totals]:
    """The own usage of the runs of a project and period, by each of "project", "name" or "day".

    A day is counted from 1970, and no project is empty. The row of each run that Redis has
    answered for is left out, so none counts twice, whatever moves meanwhile.
    """
    hot: dict[str, tuple[dict[str, str | int], list[float]]] = {}
    marks: list[Mark] = []

    async def read(until: int, count: int) -> list[list[Listed]]:
        replies = await _ask_all(store, "list_usage", search._replace(until=until), count)
        marks[:] = _marks(replies)
        for _, _, packed in replies:
            for run_id, created, project, name, *amounts in msgpack.unpackb(packed):
                if search.project in (None, project):
                    labels = {"project": project, "name": name, "day": int(created) // DAY}
                    hot[run_id] = labels, amounts
        return [_listed(rows) for _, rows, _ in replies]

    async for _ in _merged(read, search.until, max(PAGE // store.partitions, FIRST_PAGE)):
        pass
    deleted = await asyncio.gather(*(_deleted(store, mark.partition) for mark in marks))
    but, found = set(hot).union(*deleted), []
    for by in groupings:
        parts = [(labels[by], amounts) for labels, amounts in hot.values()]
        if marks:
            parts += await store.history.call(partial(_spending, marks, search, by, but))
        found.append(_totals(parts))
    return found


def _totals(parts: list[tuple[str | int, list[float]]]) -> Totals:
    totals = defaultdict[str | int, list[int]](lambda: [0, 0, 0])
    for label, amounts in parts:
        totals[label] = [
            total + int(more) for total, more in zip(totals[label], amounts, strict=True)
        ]
    return {label: amounts for label, amounts in totals.items() if any(amounts)}


def _spending(
    marks: list[Mark], search: Search, by: str, but: set[str], database: "Database"
) -> list[tuple[str | int, list[float]]]:
    from perdure_streams.history import search as in_sql

    return in_sql.spending(database, marks, search, by, but)


async def _deleted(store: Store, partition: int) -> list[str]:
    """The runs whose rows are yet to be deleted."""
    found, cursor = list[str](), None
    while cursor != b"0":
        cursor, orders = await store.request(partition, "deleted_runs", cursor or 0)
        found += (name[1:].decode() for name in orders[::2])
    return found
