"""One pass of retention over a partition, in both stores. retention.lua has the rules."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

from perdure_streams.errors import HistoryUnavailable, Unreadable
from perdure_streams.history import restoring
from perdure_streams.history.rows import Mark, MovedRun
from perdure_streams.protocol import commands
from perdure_streams.protocol.constants import RUN_UNDER_CEILING
from perdure_streams.store.operations import commanding, expiry, moving, reading
from perdure_streams.store.operations.expiry import Chore
from perdure_streams.store.store import Store

if TYPE_CHECKING:
    from perdure_streams.history.ageing import OldRuns
    from perdure_streams.history.database import Database

# A busy worker ends hundreds of runs with each call, so a page a call could fall behind for good.
MOST_PAGES = 8
# How many runs, and how many entries, are taken from the history store at once.
COLD_RUNS, COLD_ENTRIES = 256, 2048
# Nothing moves out of Redis while deletes are left over from a turn. So a pass waits for a mover to
# carry out those that it has ordered, looking so often and so many times.
ORDERS_PAUSE_SECONDS, ORDERS_LOOKS = 0.005, 2000


class RetentionSweep:
    """Removes one partition's runs that ended over `retention` seconds ago, and their history."""

    def __init__(self, store: Store, partition: int, retention: float) -> None:
        self._store, self._partition = store, partition
        self._age = round(retention * 1000)
        #: How many things it looked at and had to leave, which the next pass will look at again.
        self.kept = 0

    async def run(self, interval: float) -> None:
        """Do nothing if any worker has begun a pass here in the last `interval` seconds."""
        indexes = await expiry.begin_pass(self._store, self._partition, round(interval * 1000))
        if indexes is not None:
            await asyncio.gather(*map(self._expire, indexes))
            with self._if_readable():
                await self._sweep_cold()
            await self._trim_renewed()

    @contextmanager
    def _if_readable(self) -> Iterator[None]:
        """What depends on the history store is left for a later pass, and the rest goes on."""
        try:
            yield
        except (HistoryUnavailable, Unreadable) as error:
            self._store.complain(f"Some old runs cannot be removed for now. {error}")

    # Runs in Redis.

    async def _expire(self, index: bytes) -> None:
        store, partition = self._store, self._partition
        more, passed, burst = True, 0, 1
        while more:
            pages = await asyncio.gather(
                *(
                    expiry.expire_page(store, partition, self._age, index, passed)
                    for _ in range(burst)
                )
            )
            more, kept, _ = pages[-1]
            chores = [chore for page in pages for chore in page.chores]
            free = await self._not_held({c.run: c.other for c in chores if c.kind == "parent"})
            replies = await asyncio.gather(
                *(expiry.expire_run(store, partition, self._age, *each) for each in free.items())
            )
            more_chores = [*map(Chore.of, free, replies)]
            await self._follow_up(chores + more_chores)
            passed = max(passed + kept - sum(c.kind == "history" for c in more_chores), 0)
            burst = 1 if kept else min(2 * burst, MOST_PAGES)
        self.kept += passed

    async def _not_held(self, parents: dict[str, str]) -> dict[str, bytes]:
        """Given runs with their parents: those that may go, each with its parent's verdict."""
        families = defaultdict(list)
        for child, parent in parents.items():
            families[parent].append(child)
        by_partition: dict[int, dict[str, list[str]]] = defaultdict(dict)
        for parent, children in families.items():
            by_partition[self._store.partition_of(parent)][parent] = children
        found = await asyncio.gather(*map(self._verdicts, by_partition, by_partition.values()))
        return {
            child: verdict
            for verdicts in found
            for child, verdict in verdicts.items()
            if verdict not in (expiry.HOLDS, expiry.COLD)
        }

    async def _verdicts(self, partition: int, families: dict[str, list[str]]) -> dict[str, bytes]:
        """Redis is asked first, since a parent that it lacks has its row already, or has gone."""
        store, age = self._store, self._age
        answers = await asyncio.gather(
            *(expiry.holds(store, partition, age, *family) for family in families.items())
        )
        verdicts = {p: each for p, (_, each) in zip(families, answers, strict=True)}
        if cold := [parent for parent in families if verdicts[parent][0] == expiry.COLD]:
            with self._if_readable():
                rows = await self._rows(max(mark for mark, _ in answers), cold)
                asked = (
                    expiry.cold_holds(store, partition, age, rows[p], families[p]) for p in rows
                )
                verdicts |= zip(rows, await asyncio.gather(*asked), strict=True)
                verdicts |= {p: [expiry.GONE] * len(families[p]) for p in cold if p not in rows}
        return {c: v for p in families for c, v in zip(families[p], verdicts[p], strict=True)}

    async def _follow_up(self, chores: Sequence[Chore]) -> None:
        actors = {c.other: c.run for c in chores if c.kind == "history" and c.other[1:] != c.run}
        await asyncio.gather(
            *map(self._trim, actors),
            *map(self._disown_strangers, {c.run: 0 for c in chores if c.kind == "children"}),
        )

    async def _disown_strangers(self, run: str) -> None:
        """A child that was refused, or was another's already, will never say that it has gone."""
        store, partition = self._store, self._partition
        children = await expiry.oldest_children(store, partition, run)
        self.kept += len(children)
        with self._if_readable():
            await asyncio.gather(
                *(
                    commanding.execute(store, partition, commands.disown(run, child), patient=True)
                    for child in await self._strangers(run, children)
                )
            )

    async def _strangers(self, run: str, children: list[str]) -> list[str]:
        records = await asyncio.gather(*(reading.run_record(self._store, c) for c in children))
        return [c for c, r in zip(children, records, strict=True) if not r or r.parent != run]

    # Runs in the history store.

    async def _rows(self, mark: Mark, ids: Iterable[str]) -> dict[str, MovedRun]:
        return await self._store.history.call(lambda database: database.runs(mark, list(ids)))

    async def _sweep_cold(self) -> None:
        store, partition = self._store, self._partition
        mark, cutoff = await expiry.cold_cutoff(store, partition, self._age)
        if not mark.turn:
            return
        async for page in self._old_runs(mark, "ended", cutoff):
            for generation in _top_down(page):
                await self._expire_cold(generation)
        # Where a finished task's history starts is in its record, which only Redis can change.
        async for page in self._old_runs(mark, "sheds", cutoff):
            mark, tokens = await expiry.claim_cold(store, partition, [run.id for run in page])
            await asyncio.gather(*(restoring.restore(store, mark, *t, ()) for t in tokens.items()))
            await asyncio.gather(*(self._trim_both(run.fields["actor"]) for run in page))

    async def _old_runs(
        self, mark: Mark, by: Literal["ended", "sheds"], cutoff: int
    ) -> AsyncIterator[list[MovedRun]]:
        """The latest come first, and so most parents before their children."""

        def read(before: tuple[int, bytes], database: "Database") -> "OldRuns":
            from perdure_streams.history.ageing import old_runs

            return old_runs(database, mark, by, before, COLD_RUNS)

        before: tuple[int, bytes] | None = (cutoff + 1, b"")
        while before:
            page, before = await self._store.history.call(partial(read, before))
            if page:
                await self._let_the_mover_catch_up()
                yield page

    async def _let_the_mover_catch_up(self) -> None:
        for _ in range(ORDERS_LOOKS):
            if (await moving.backlog(self._store, self._partition)).orders <= 2 * COLD_RUNS:
                return
            await asyncio.sleep(ORDERS_PAUSE_SECONDS)
        raise HistoryUnavailable("The history store is behind with its deletes.")

    async def _expire_cold(self, old: list[MovedRun]) -> None:
        store, partition, age = self._store, self._partition, self._age
        parents = {run.id: run.fields["parent"] for run in old if "parent" in run.fields}
        verdicts = await self._not_held(parents)
        free = [run for run in old if run.id in verdicts or run.id not in parents]
        free = [run for run in free if not await self._waits_for_descendants(run)]
        self.kept += len(old) - len(free)
        if not free:
            return
        mark, tokens = await expiry.claim_cold(store, partition, [run.id for run in free])
        rows = await self._rows(mark, tokens)

        async def restore_first(run_id: str, verdict: bytes) -> bytes:
            await restoring.restore(store, mark, run_id, tokens[run_id], ())
            return await expiry.expire_run(store, partition, age, run_id, verdict)

        claimed = [run for run in free if run.id in tokens]
        replies = await asyncio.gather(
            *(
                expiry.expire_cold(store, partition, age, run, verdict, tokens[run.id])
                if rows.get(run.id) == run and not _may_outlast(run)
                else restore_first(run.id, verdict)
                for run in claimed
                for verdict in [verdicts.get(run.id, b"")]
            )
        )
        await self._follow_up([*map(Chore.of, (run.id for run in claimed), replies)])

    async def _waits_for_descendants(self, run: MovedRun) -> bool:
        """Whether it has been found to, and still does. Restoring it would then change nothing."""
        if not _may_outlast(run) or run.fields.get("lapsed") != run.fields["ended"]:
            return False
        return not await self._strangers(run.id, run.children[:1])

    # History.

    async def _trim(self, address: str) -> bool:
        """Returns whether it has come to entries that are in the history store."""
        left = expiry.MORE
        while left == expiry.MORE:
            left = await expiry.trim_history(self._store, self._partition, self._age, address)
        return left == expiry.COLD

    async def _trim_both(self, address: str) -> None:
        with self._if_readable():
            while await self._trim(address) and await self._trim_cold(address):
                pass

    async def _trim_cold(self, address: str) -> bool:
        """Remove a page of the entries that nothing needs. Returns whether there may be more."""
        store, partition = self._store, self._partition
        if (found := await reading.read(store, address, 0)) is None:
            return False
        entries, through = found.page.entries, found.page.through
        if len(entries) > COLD_ENTRIES:
            entries, through = entries[:COLD_ENTRIES], entries[COLD_ENTRIES].seq - 1
        mark, origins = await expiry.origins(store, partition, [*{e.run: 0 for e in entries}])
        rows = await self._rows(mark, (run for run, origin in origins.items() if origin < 0))
        origins |= {run.id: run.fields["origin"] for run in rows.values()}
        listed = [(entry.seq, entry.time, max(origins[entry.run], 0)) for entry in entries]
        page = expiry.ColdPage(address, found.incarnation, found.trimmed, through, listed)
        return await expiry.trim_cold(store, partition, self._age, page) == expiry.MORE

    async def _trim_renewed(self) -> None:
        cursor = None
        while cursor != b"0":
            cursor, addresses = await expiry.renewed(self._store, self._partition, cursor or b"0")
            are_cold = await asyncio.gather(*map(self._trim, addresses))
            for address, is_cold in zip(addresses, are_cold, strict=True):
                if is_cold:  # one at a time, since each may read megabytes
                    await self._trim_both(address)
            self.kept += len(addresses)


def _may_outlast(run: MovedRun) -> bool:
    """Whether it has descendants that are charged through it."""
    return RUN_UNDER_CEILING in run.fields and bool(run.children)


def _top_down(runs: list[MovedRun]) -> Iterator[list[MovedRun]]:
    """In generations. A child that went first would have its parent restored, only to tell it."""
    while runs:
        ids = {run.id for run in runs}
        below = [run for run in runs if run.fields.get("parent") in ids]
        if len(below) == len(runs):  # runs with ids of their own may have started each other
            below = []
        waiting = {run.id for run in below}
        yield [run for run in runs if run.id not in waiting]
        runs = below
