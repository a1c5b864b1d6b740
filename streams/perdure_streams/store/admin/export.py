"""Reading all that an app has in both stores, as of one moment, as records."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from contextlib import AsyncExitStack, aclosing, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgpack
from anyio import to_thread

from perdure_streams.errors import Unreadable
from perdure_streams.history.mover import catch_up
from perdure_streams.protocol import constants
from perdure_streams.protocol.ids import task_address
from perdure_streams.protocol.limits import MIB
from perdure_streams.store.admin.pause import Exclusive
from perdure_streams.store.admin.records import VERSIONS, Record
from perdure_streams.store.admin.spool import Spool
from perdure_streams.store.operations import moving, transfer

if TYPE_CHECKING:
    from perdure_streams.history.copying import Frozen

PAGE_BYTES = MIB

# By how a key starts: its records' kind, and how export.lua reads it.
_DATA = {
    constants.KEY_ACTOR: ("actor", "string"),
    constants.KEY_STREAM: ("entries", "stream"),
    constants.KEY_SNAPSHOT: ("snapshot", "string"),
    constants.KEY_BLANKED: ("blanked", "zset"),
    constants.KEY_RUN: ("run", "string"),
    constants.KEY_FINALIZERS: ("debts", "large_hash"),
    constants.KEY_CHILDREN: ("children", "zset"),
    constants.KEY_PROJECT: ("project", "string"),
    constants.KEY_PROJECT_WAITERS: ("waiters", "zset"),
    constants.KEY_REMINDER: ("reminder", "string"),
    constants.KEY_USERS: ("users", "zset"),
    constants.KEY_ERASURE: ("erasure", "hash"),
}
# Read whole, by `_in_redis` and `_commands`.
_SHARED = frozenset({"timers", "outbox", "versions"})
# What an import builds anew, and what belongs to processes.
_REBUILT = frozenset({"i", "ip", "is", "names", "t", "renewed", "q", "queues", "sent", "received"})
_REBUILT |= {"w", "wp", "wh", "ws", "projects", "caps", "awaited"}
_REBUILT |= {"it", "quiet", "moved", "unsealed"}
_REBUILT |= {"iv", "im", "undated", "iu"}
_PASSING = frozenset({"meta", "calls", "offers", "workers", "fleet", "relay", "swept"})
# Pending deletes and restores, which an export carries out first.
_PASSING |= {"orders", "ordering", "wanted", "d"}
_PASSING |= {"g"}  # a fork that is being copied
_PASSING |= {"counts"}  # for the metrics
_PASSING |= {"f"}  # readers' positions, which expire
_TIMERS_WITH_A_KEY = (constants.TIMER_OF_RUN, constants.TIMER_VALUE, constants.TIMER_DROP_VALUE)


async def dump(store: Exclusive, scratch: Path) -> AsyncGenerator[list[Record]]:
    """Pages of all the records of a paused app. It is let go once Redis has been read.

    What Redis has waits in the new file `scratch`, while a snapshot of the history store is read.
    """
    async with AsyncExitStack() as stack:
        spool = stack.enter_context(closing(Spool(scratch)))
        frozen: Frozen | None = None
        if has_history := (await moving.backlog(store, 0)).paired:
            while any(await asyncio.gather(*(catch_up(store, n) for n in range(store.partitions)))):
                pass
        async with aclosing(_in_redis(store, spool)) as pages:
            async for records in pages:
                # In a thread, so that a slow disk does not let the pause lapse.
                await to_thread.run_sync(spool.add, records)
        if has_history:
            from perdure_streams.history import copying

            frozen = await store.history.call(copying.Frozen)
            stack.push_async_callback(to_thread.run_sync, frozen.close)
        await store.unpause()
        ordered = stack.enter_context(closing(_ordered(spool, frozen)))
        while records := await to_thread.run_sync(_next_page, ordered):
            yield records


def _ordered(spool: Spool, frozen: "Frozen | None") -> Generator[Record]:
    """An actor comes before its entries, and those that had moved before the rest."""
    for actor in spool.actors():
        yield actor
        if frozen:
            yield from frozen.stream(actor.subject, actor.fields, spool.has)
    if frozen:
        yield from frozen.runs(spool.has)
        yield from frozen.large_values()
    yield from spool.others()


def _next_page(records: Generator[Record]) -> list[Record]:
    page, size = [], 0
    while size < PAGE_BYTES and (record := next(records, None)):
        page.append(record)
        size += record.size
    return page


async def _in_redis(store: Exclusive, spool: Spool) -> AsyncGenerator[list[Record]]:
    async with aclosing(store.key_pages()) as pages:
        async for keys in pages:
            data = [(partition, key) for partition, key in keys if is_data(store, key)]
            unread = [(*key, b"0") for key in await to_thread.run_sync(spool.unseen, data)]
            while unread:
                records, unread = await _read_some(store, unread)
                yield records
    for partition in range(store.partitions):
        async for flat in _pages(store, partition, "zset", "timers"):
            yield [_timer(*row) for row in zip(flat[::2], flat[1::2], strict=True)]
    # Without their order, whichever version's worker started last would count as the newest.
    async for flat in _pages(store, 0, "hash", "versions"):
        if any(flat[::2]):
            yield [Record(VERSIONS, VERSIONS, flat)]
    async for records in _commands(store):
        yield records


def is_data(store: Exclusive, key: str) -> bool:
    found = key[:2] in _DATA
    if not found and key.partition(":")[0] not in _SHARED | _REBUILT | _PASSING:
        raise Unreadable(
            f"The app {store.app} has a key, {key!r}, that this release of perdure does not know. "
            "Upgrade perdure, or move the key if it is not perdure's."
        )
    return found


_Unread = list[tuple[int, str, bytes]]


async def _read_some(store: Exclusive, unread: _Unread) -> tuple[list[Record], _Unread]:
    replies = await asyncio.gather(
        *(transfer.dump(store, n, _DATA[key[:2]][1], key, cursor) for n, key, cursor in unread)
    )
    records, rest = [], []
    for (partition, key, _), (items, cursor, more) in zip(unread, replies, strict=True):
        if items:
            records.append(_record(key, items))
        if more:
            rest.append((partition, key, cursor))
    return records, rest


def _record(key: str, items: list[bytes]) -> Record:
    record = Record(_DATA[key[:2]][0], key[2:], items)
    with suppress(Unreadable):  # the file's writer says which record is damaged
        if record.kind == "run" and "cold" in record.fields:
            return record._replace(kind="stub")
        if record.kind == "run" and record.fields.keys().isdisjoint({"actor", "origin"}):
            # A task's tombstone leaves out its address.
            whole = record.fields | {"actor": task_address(record.subject)}
            return record._replace(items=[msgpack.packb(whole)])
    return record


async def _pages(
    store: Exclusive, partition: int, how: str, key: str
) -> AsyncIterator[list[bytes]]:
    cursor, more = b"0", True
    while more:
        flat, cursor, more = await transfer.dump(store, partition, how, key, cursor)
        yield flat


def _timer(member: bytes, due: bytes) -> Record:
    has_key = member[:1].decode() in _TIMERS_WITH_A_KEY
    subject = member.partition(b" ")[2] if has_key else member[1:]
    return Record("timer", subject.decode(), [member, due])


async def _commands(store: Exclusive) -> AsyncIterator[list[Record]]:
    """Those not yet accepted, in each sender's order. An outbox is trimmed only afterwards."""
    accepted = {}
    for to in range(store.partitions):
        async for flat in _pages(store, to, "hash", "received"):
            for source, number in zip(flat[::2], flat[1::2], strict=True):
                accepted[int(source), to] = int(number)
    for partition in range(store.partitions):
        async for flat in _pages(store, partition, "stream", "outbox"):
            yield [
                Record("letter", _addressee(command), [command])
                for to, number, command in zip(flat[1::4], flat[2::4], flat[3::4], strict=True)
                if int(number) > accepted.get((partition, int(to)), 0) and _addressee(command)
            ]


def _addressee(command: bytes) -> str:
    """The second part of a command as `commands.encode` stores it.

    It is empty for a command to a partition, which is about what an import builds anew.
    """
    run: bytes | int = msgpack.unpackb(command, raw=True)[1]
    return "" if isinstance(run, int) else run.decode()
