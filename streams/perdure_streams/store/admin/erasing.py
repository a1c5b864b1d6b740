"""Removing a project's reminders, actors, tombstones and runs from both stores.

Nothing is kept in this process that Redis cannot tell again, so any other can go on after a crash.
The project takes no new work meanwhile, and passes are made until one finds nothing left.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from perdure_streams.history import restoring
from perdure_streams.history.mover import catch_up, settle
from perdure_streams.history.rows import MovedRun
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import user_of
from perdure_streams.protocol.search import Search
from perdure_streams.store.operations import erasing, expiry, reading, searching
from perdure_streams.store.operations.erasing import ErasureEnded, Spared
from perdure_streams.store.store import Store

PAGE = 256
# Entries of one run that are further apart than this are looked for in two stretches.
STRETCH_GAP = 64


@dataclass(slots=True)
class _Seen:
    """What an actor's stream has of one run."""

    #: Whether its message is there, and if so its project.
    introduced: bool = False
    project: str | None = None
    #: The first and last numbers of the stretches that a delete would remove something from.
    stretches: list[int] = field(default_factory=list)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, kinds.Message | kinds.Delayed):
            self.introduced, self.project = True, (entry.options or {}).get("project")
        if isinstance(entry, kinds.State) or (isinstance(entry, kinds.End) and not entry.payload):
            return
        if self.stretches and entry.seq - self.stretches[-1] <= STRETCH_GAP:
            self.stretches[-1] = entry.seq
        else:
            self.stretches += entry.seq, entry.seq


class ProjectSweep:
    """One process's work on an erase that has begun. It raises `ErasureEnded` if that ends."""

    def __init__(self, store: Store, project: str) -> None:
        self._store, self._project = store, project
        self._shared: dict[str, Spared] = {}
        #: Whether this pass has left something for the next.
        self._unfinished = False
        #: For the parents of the last page of moved runs: whether each goes too.
        self._parents: dict[str, bool] = {}

    async def run(self) -> list[str]:
        """Returns the addresses of the actors that stay, because others have used them too."""
        store, counts, self._unfinished = self._store, None, True
        # Retention may remove a run as well, and leave a trace behind a pass. The counts show that.
        while (before := await self._counts()) != counts or self._unfinished:
            counts, self._unfinished, self._shared = before, False, {}
            await asyncio.gather(*map(store.relay.flush, range(store.partitions)))
            await erasing.erase_reminders(store, self._project)
            for partition in range(store.partitions):
                async for page in erasing.traces(store, partition, self._project):
                    await self._erase_traces(partition, page)
            async for ids in self._run_ids():
                await self._erase_runs(ids)
            await settle(store)
        for actor in self._shared.values():
            await self._erase_expired(actor)
        await settle(store)
        return sorted(self._shared)

    async def _counts(self) -> Counter[str]:
        if (progress := await erasing.progress(self._store, user_of(self._project))) is None:
            raise ErasureEnded
        return progress.counts

    # Actors and tombstones.

    async def _erase_traces(self, partition: int, traces: list[str]) -> None:
        store, project = self._store, self._project
        erased = (erasing.erase_trace(store, partition, project, trace) for trace in traces)
        for actor in filter(None, await asyncio.gather(*erased)):
            if actor.shared:
                self._shared[actor.address] = actor
            else:
                whole, runs = await self._read(actor)
                alone = whole and all(run.project == project for run in runs.values())
                await erasing.prove_user(store, project, actor, alone)
                self._unfinished = True

    async def _read(self, actor: Spared) -> tuple[bool, dict[str, _Seen]]:
        """Whether nothing has been trimmed from its stream, and the runs that are in that."""
        whole, runs, after = True, defaultdict[str, _Seen](_Seen), 0
        while after < actor.through:
            found = await reading.read(self._store, actor.address, after, actor.through)
            if found is None or found.incarnation != actor.incarnation:
                return False, {}
            for entry in found.page.entries:
                if entry.run:
                    runs[entry.run].add(entry)
            whole, after = whole and found.trimmed <= after, max(found.page.through, found.trimmed)
        return whole, runs

    async def _erase_expired(self, actor: Spared) -> None:
        """Retention removes a message's record long before its entries, and its first entry first.

        What is left of a removed run whose message has gone may be the project's, so it goes too.
        """
        store, project, (_, runs) = self._store, self._project, await self._read(actor)
        doubtful = [
            run_id
            for run_id, run in runs.items()
            if run.stretches and (run.project == project or not run.introduced)
        ]
        for at in range(0, len(doubtful), PAGE):
            records = await reading.run_records(store, ids := doubtful[at : at + PAGE])
            await asyncio.gather(
                *(
                    erasing.erase_expired(store, project, actor, id, runs[id].stretches)
                    for id in ids
                    if id not in records or (records[id].is_tombstone and runs[id].introduced)
                )
            )

    # Runs.

    async def _run_ids(self) -> AsyncIterator[list[str]]:
        search = Search(project=self._project)
        async for rows in searching.candidates(self._store, search):
            for at in range(0, len(rows), PAGE):
                yield [run_id for _, run_id in rows[at : at + PAGE]]

    async def _erase_runs(self, ids: list[str]) -> None:
        store = self._store
        replies = await asyncio.gather(*(erasing.erase_run(store, self._project, i) for i in ids))
        self._unfinished |= erasing.AGAIN in replies
        cold = defaultdict(list)
        for run_id, reply in zip(ids, replies, strict=True):
            if reply == erasing.COLD:
                cold[store.partition_of(run_id)].append(run_id)
        for partition, run_ids in cold.items():
            await self._erase_cold(partition, run_ids)
            await catch_up(store, partition)  # so that orders do not pile up in Redis

    async def _erase_cold(self, partition: int, ids: list[str]) -> None:
        store, project = self._store, self._project
        mark, tokens = await expiry.claim_cold(store, partition, ids)
        rows = await store.history.call(lambda database: database.runs(mark, list(tokens)))
        own = [run for run in rows.values() if run.fields.get("project") == project]
        await self._look_up_parents(own)
        replies = await asyncio.gather(
            *(
                erasing.erase_cold(store, project, run, tokens[run.id], self._parent_goes(run))
                for run in own
            )
        )
        self._unfinished |= erasing.AGAIN in replies or len(tokens) < len(ids)
        # The others have changed since they were listed. Restoring them gives their tokens back.
        for run_id in tokens.keys() - {run.id for run in own}:
            await restoring.restore(store, mark, run_id, tokens[run_id], ())

    async def _look_up_parents(self, runs: list[MovedRun]) -> None:
        """One that stays must be told, which restores it. The rest need not be."""
        parents = {run.fields["parent"] for run in runs if "parent" in run.fields}
        known = {parent: self._parents[parent] for parent in parents & self._parents.keys()}
        records = await reading.run_records(self._store, unknown := list(parents - known.keys()))
        self._parents = known | {
            id: id not in records or records[id].project == self._project for id in unknown
        }

    def _parent_goes(self, run: MovedRun) -> bool:
        return self._parents.get(run.fields.get("parent", ""), False)
