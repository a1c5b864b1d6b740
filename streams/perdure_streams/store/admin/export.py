"""Reading an app's keys as records, and making an app from records."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import msgpack

from perdure_streams.errors import ConfigError, LimitExceeded, Unavailable, Unreadable
from perdure_streams.protocol import constants
from perdure_streams.protocol.ids import random_id
from perdure_streams.store.admin.pause import Exclusive
from perdure_streams.store.admin.records import Record
from perdure_streams.store.admin.scanning import command, direct
from perdure_streams.store.operations import transfer
from perdure_streams.store.script import REPLACE, key_prefix
from perdure_streams.store.servers.topology import Topology
from perdure_streams.store.settings import Settings, agree
from perdure_streams.vault import wrap_key

# By how a key starts: its records' kind, and how export.lua reads it.
_DATA = {
    constants.KEY_ACTOR: ("actor", "string"),
    constants.KEY_STREAM: ("entries", "stream"),
    constants.KEY_SNAPSHOT: ("snapshot", "string"),
    constants.KEY_RUN: ("run", "string"),
    constants.KEY_FINALIZERS: ("debts", "large_hash"),
    constants.KEY_CHILDREN: ("children", "zset"),
}
# Read whole, by `_timers` and `_commands`.
_SHARED = frozenset({"timers", "outbox"})
# What an import builds anew, and what belongs to processes.
_REBUILT = frozenset({"i", "ip", "is", "names", "t", "renewed", "q", "queues", "sent", "received"})
_PASSING = frozenset({"meta", "calls", "offers", "workers", "fleet", "relay", "swept"})


async def dump(store: Exclusive) -> AsyncGenerator[list[Record]]:
    """Pages of all the records of a paused app."""
    async with aclosing(store.key_pages()) as pages:
        async for keys in pages:
            unread = [(partition, key, b"0") for partition, key in keys if _is_data(store, key)]
            while unread:
                records, unread = await _read_some(store, unread)
                yield records
    for partition in range(store.partitions):
        async for flat in _pages(store, partition, "zset", "timers"):
            yield [_timer(*row) for row in zip(flat[::2], flat[1::2], strict=True)]
    async for records in _commands(store):
        yield records


def _is_data(store: Exclusive, key: str) -> bool:
    is_data = key[:2] in _DATA
    if not is_data and key.partition(":")[0] not in _SHARED | _REBUILT | _PASSING:
        raise Unreadable(
            f"The app {store.app} has a key, {key!r}, that this release of perdure does not know. "
            "Upgrade perdure, or move the key if it is not perdure's."
        )
    return is_data


_Unread = list[tuple[int, str, bytes]]


async def _read_some(store: Exclusive, unread: _Unread) -> tuple[list[Record], _Unread]:
    replies = await asyncio.gather(
        *(transfer.dump(store, n, _DATA[key[:2]][1], key, cursor) for n, key, cursor in unread)
    )
    records, rest = [], []
    for (partition, key, _), (items, cursor, more) in zip(unread, replies, strict=True):
        if items:
            records.append(Record(_DATA[key[:2]][0], key[2:], items))
        if more:
            rest.append((partition, key, cursor))
    return records, rest


async def _pages(
    store: Exclusive, partition: int, how: str, key: str
) -> AsyncIterator[list[bytes]]:
    cursor, more = b"0", True
    while more:
        flat, cursor, more = await transfer.dump(store, partition, how, key, cursor)
        yield flat


def _timer(member: bytes, due: bytes) -> Record:
    has_key = member.startswith(constants.TIMER_OF_RUN.encode())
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
                if int(number) > accepted.get((partition, int(to)), 0)
            ]


def _addressee(command: bytes) -> str:
    """The second part of a command as `commands.encode` stores it."""
    run: bytes = msgpack.unpackb(command, raw=True)[1]
    return run.decode()


class Restorer:
    """Writes the records of an import, and holds back those that need all the rest in place."""

    def __init__(self, store: Exclusive) -> None:
        self._store = store
        self._orphans: list[Record] = []
        self._commands: list[Record] = []

    async def add(self, records: list[Record]) -> None:
        self._commands += (record for record in records if record.kind == "letter")
        self._orphans += (
            Record("orphan", record.subject, [])
            for record in records
            if record.kind == "actor" and "fence" in record.fields
        )
        await self._write([record for record in records if record.kind != "letter"])

    async def finish(self) -> None:
        """Commands were posted before the owners were lost, so they go first."""
        await self._write(self._commands)
        await self._write(self._orphans)

    async def _write(self, records: list[Record]) -> None:
        store = self._store
        requests = [transfer.restore(store, store.partition_of(r.home), r) for r in records]
        if constants.REFUSED_FULL.encode() in await asyncio.gather(*requests):
            raise LimitExceeded(
                f"The memory of {store.label} is full. Raise maxmemory, and import again."
            )


@asynccontextmanager
async def restoring(
    topology: Topology, app: str, data_key: bytes, partitions: int | None, masks: str = ""
) -> AsyncIterator[Restorer]:
    """Nobody can open the app from before the first record until the block has ended well."""
    proposal = Settings.new(topology, partitions)
    found = await agree(topology, app, 0, proposal, importing=True)
    async with Exclusive.on(app, topology, found) as store:
        if not await store.pause([0]):
            await store.pause(range(1, found.partitions))
            await _require_empty(store)
        # The new id tells a client that is still connected that its data key is out of date.
        wrapped = wrap_key(data_key, topology.seal_key or "")
        settings = replace(found, id=random_id(), wrapped_key=wrapped, importing=True, masks=masks)
    await _replace_settings(store, settings)
    async with Exclusive.on(app, topology, settings, store.session) as store:
        await _wipe(store)
        await store.pause([0])
        restorer = Restorer(store)
        yield restorer
        await restorer.finish()
        await store.unpause(imported=True)


async def _require_empty(store: Exclusive) -> None:
    async with aclosing(store.key_pages()) as pages:
        async for keys in pages:
            if any(_is_data(store, key) for _, key in keys):
                raise ConfigError(
                    f"The app {store.app} on {store.label} already has data, and an import never "
                    "replaces or merges any. Import under another name, or into another server."
                )
    if workers := await store.live_workers():
        raise ConfigError(f"{store.app} has running workers ({workers}). Stop them, then import.")


async def _replace_settings(store: Exclusive, settings: Settings) -> None:
    prefix, topology = key_prefix(store.app, 0), store.topology
    async with direct(topology, topology.node(prefix)) as connection:
        words = (*REPLACE.command(prefix, cached=False), store.session, *settings.fields(0))
        if not await command(connection, *words):
            raise Unavailable(f"Another process is importing {store.app}. Wait for it to end.")


async def _wipe(store: Exclusive) -> None:
    """Remove what an empty app, or an import that was cut short, has left."""
    async for keys in store.key_pages():
        doomed: dict[str, list[str]] = {}
        for partition, key in keys:
            if (partition, key) != (0, "meta"):
                prefix = key_prefix(store.app, partition)
                doomed.setdefault(prefix, []).append(prefix + key)
        for prefix, names in doomed.items():
            async with direct(store.topology, store.topology.node(prefix)) as connection:
                await command(connection, "UNLINK", *names)
