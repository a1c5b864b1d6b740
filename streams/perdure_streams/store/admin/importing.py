"""Making an app from records. What had moved goes straight to its history store, if it has one."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from perdure_streams.errors import ConfigError, LimitExceeded, Unavailable
from perdure_streams.protocol import constants
from perdure_streams.protocol.ids import random_id
from perdure_streams.protocol.limits import MIB
from perdure_streams.store.admin import moved
from perdure_streams.store.admin.export import is_data
from perdure_streams.store.admin.pause import Exclusive
from perdure_streams.store.admin.records import HOLDER, MOVED, MOVED_RUN, VALUE, VERSIONS, Record
from perdure_streams.store.admin.scanning import command, direct
from perdure_streams.store.operations import moving, transfer
from perdure_streams.store.script import REPLACE, key_prefix
from perdure_streams.store.servers.topology import Topology
from perdure_streams.store.settings import Settings, agree
from perdure_streams.vault import wrap_key

# How much is gathered for the history store before each partition takes a turn at writing it.
GATHERED_BYTES = 4 * MIB


class Restorer:
    """Writes the records of an import, and holds back those that need all the rest in place."""

    def __init__(self, store: Exclusive) -> None:
        self._store = store
        self._orphans: list[Record] = []
        self._commands: list[Record] = []
        self._moved: list[Record] = []

    async def add(self, records: list[Record]) -> None:
        self._commands += (record for record in records if record.kind == "letter")
        self._orphans += (
            Record("orphan", record.subject, [])
            for record in records
            if record.kind == "actor" and "fence" in record.fields
        )
        if large := [record for record in records if record.kind in (VALUE, HOLDER)]:
            from perdure_streams.history.copying import add_large_values

            await self._store.history.call(lambda database: add_large_values(database, large))
        records = [record for record in records if record.kind not in ("letter", VALUE, HOLDER)]
        if self._store.history.in_use:
            self._moved += (record for record in records if record.kind in MOVED)
            # Redis counts the runs that have moved.
            records = [r for r in records if r.kind not in MOVED or r.kind == MOVED_RUN]
        await self._write(records)
        if sum(record.size for record in self._moved) >= GATHERED_BYTES:
            await self._write_moved()

    async def finish(self) -> None:
        """Commands were posted before the owners were lost, so they go first."""
        await self._write_moved()
        await self._write(self._commands)
        await self._write(self._orphans)

    async def _write(self, records: list[Record]) -> None:
        store = self._store
        requests = [
            transfer.restore(store, 0 if r.kind == VERSIONS else store.partition_of(r.home), r)
            for r in records
        ]
        if constants.REFUSED_FULL.encode() in await asyncio.gather(*requests):
            raise LimitExceeded(
                f"The memory of {store.label} is full. Raise maxmemory, and import again."
            )

    async def _write_moved(self) -> None:
        by_partition = defaultdict(list)
        for record in self._moved:
            by_partition[self._store.partition_of(record.home)].append(record)
        self._moved = []
        for partition, records in by_partition.items():
            await self._take_turn(partition, records)

    async def _take_turn(self, partition: int, records: list[Record]) -> None:
        store, (streams, runs) = self._store, moved.rows(records)
        if (begun := await moving.begin_turn(store, partition, moving.ONLY_ORDERS)) is None:
            raise _another_import(store)
        turn = begun._replace(streams=streams, runs=runs)
        # Nobody else takes turns, so one that is void has been written by an earlier attempt.
        await store.history.call(lambda database: database.write(turn))
        await moving.end_turn(store, turn, [], [])


@asynccontextmanager
async def restoring(
    topology: Topology,
    app: str,
    data_key: bytes,
    partitions: int | None,
    masks: str = "",
    history: str | None = None,
) -> AsyncIterator[Restorer]:
    """Nobody can open the app from before the first record until the block has ended well."""
    proposal = Settings.new(topology, partitions)
    found = await agree(topology, app, 0, proposal, importing=True)
    async with Exclusive.on(app, topology, found, history=history) as store:
        if not await store.pause([0]):
            await store.pause(range(1, found.partitions))
            await _require_empty(store)
            if store.history.in_use or found.has_history:
                # This refuses a database that has a real history under the app's name.
                await _discard_rows(store, "")
                await store.history.call(lambda _: None)
        # The new id tells a client that is still connected that its data key is out of date.
        wrapped = wrap_key(data_key, topology.seal_key or "")
        settings = replace(found, id=random_id(), wrapped_key=wrapped, importing=True, masks=masks)
    await _replace_settings(store, settings)
    async with Exclusive.on(app, topology, settings, store.session, history) as store:
        await _wipe(store)
        await store.pause([0])
        await _mark_rows(store, importing=True)
        if store.history.in_use:
            await asyncio.gather(*(moving.enrol(store, n) for n in range(store.partitions)))
        restorer = Restorer(store)
        yield restorer
        await restorer.finish()
        await _mark_rows(store, importing=False)
        await store.unpause(imported=True)


async def _mark_rows(store: Exclusive, importing: bool) -> None:
    if store.history.in_use:
        from perdure_streams.history.copying import mark_importing

        await store.history.call(lambda database: mark_importing(database, importing))


async def _discard_rows(store: Exclusive, paired: str) -> None:
    """Those of an import that was cut short, and those of the history store `paired`."""
    if store.history.in_use:
        from perdure_streams.history.copying import discard_some

        while await store.history.call_unchecked(lambda db: discard_some(db, store.app, paired)):
            pass


def _another_import(store: Exclusive) -> Unavailable:
    return Unavailable(f"Another process is importing {store.app}. Wait for it to end.")


async def _require_empty(store: Exclusive) -> None:
    async with aclosing(store.key_pages()) as pages:
        async for keys in pages:
            if any(is_data(store, key) or key == "moved" for _, key in keys):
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
            raise _another_import(store)


async def _wipe(store: Exclusive) -> None:
    """Remove what an empty app, or an import that was cut short, has left in either store."""
    async for keys in store.key_pages():
        doomed: dict[str, list[str]] = {}
        for partition, key in keys:
            if (partition, key) != (0, "meta"):
                prefix = key_prefix(store.app, partition)
                doomed.setdefault(prefix, []).append(prefix + key)
        for prefix, names in doomed.items():
            async with direct(store.topology, store.topology.node(prefix)) as connection:
                await command(connection, "UNLINK", *names)
    await _discard_rows(store, (await moving.backlog(store, 0)).paired)
    await transfer.unpair(store)
