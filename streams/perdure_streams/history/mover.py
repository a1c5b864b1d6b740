"""Taking turns at the history store: moving what has gone quiet, and carrying out deletes."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from perdure_streams.errors import MustRestart, PerdureError
from perdure_streams.history.restoring import restore_wanted
from perdure_streams.history.rows import Loan, Turn, Written
from perdure_streams.protocol.constants import MOST_WORDS, RUN_UNDER_CEILING
from perdure_streams.protocol.limits import MIB
from perdure_streams.store.operations import moving, reading, stats
from perdure_streams.store.store import Notification, Store

if TYPE_CHECKING:
    from perdure_streams.history.writing import SealedRows

# How often a partition is looked at: this many times in `hot`, within these bounds.
LOOKS_PER_HOT, SHORTEST_PAUSE, LONGEST_PAUSE = 10, 0.02, 1.0
# How long to wait for another process's turn, and after a failure.
BUSY_SECONDS, FAILED_SECONDS = 0.01, 1.0
# Past this share of a server's memory everything that is quiet moves, however briefly it has been.
SHORT_OF_MEMORY = 0.5
MEMORY_SECONDS = (5.0, 0.5)  # between looks at it: with plenty left, and with little
# A call reads so few actors that the worker's commits hardly wait for it. It reads one more for
# every so many milliseconds that moving is overdue, which slows the worker until moving keeps up.
FEWEST_MEMBERS, OVERDUE_MS_A_MEMBER = 24, 20
# A turn is extended until it has this many calls or bytes, or this much plan for `end_turn` to do.
TURN_CALLS, TURN_BYTES, PLAN_BYTES = 32, 8 * MIB, 80 * 1024
# Less than this is sealed on the event loop. A thread would wait for the GIL after every row.
THREAD_BYTES = 2 * MIB


async def take_turn(
    store: Store, partition: int, quiet_ms: int, most: int = moving.MOST_MEMBERS
) -> bool | None:
    """Returns whether there is more to do at once, or None if another process has the turn."""
    # No turn is begun for a database that is down or wrong.
    rows = await store.history.call(lambda database: database.new_rows())
    turn = await moving.begin_turn(store, partition, quiet_ms, most)
    if turn is None:
        return None
    if not (turn.orders or turn.streams or turn.runs):
        await moving.give_up_turn(store, turn)
        return turn.more
    try:
        whole = await _read_on(store, turn, rows, quiet_ms, most)
        written = await _write(store, turn := whole, rows) if whole else None
    except PerdureError:
        await moving.give_up_turn(store, turn)
        raise
    if written is None:
        await moving.give_up_turn(store, turn)
        return True
    await moving.end_turn(store, turn, written.done, await _staying(store, turn))
    store.history.on_moved(len(turn.runs), sum(stream.size for stream in turn.streams))
    for at in range(0, len(written.to_erase), MOST_WORDS):
        await moving.erase_filed(store, partition, written.to_erase[at : at + MOST_WORDS])
    return turn.more or bool(written.to_erase)


async def _read_on(
    store: Store, turn: Turn, rows: "SealedRows", quiet_ms: int, most: int
) -> Turn | None:
    """The whole turn, with its rows added, or None if it must be given up."""
    part, size = turn, 0
    while True:
        if (added := part.size) < THREAD_BYTES:
            rows.add(part)
        else:
            await store.history.in_a_thread(partial(rows.add, part))
        size, plan = size + added, sum(map(len, turn.plans))
        is_full = len(turn.plans) >= TURN_CALLS or size >= TURN_BYTES or plan >= PLAN_BYTES
        if is_full or turn.orders or not turn.more or not (part.streams or part.runs):
            return turn
        if (rest := await moving.extend_turn(store, turn, quiet_ms, most)) is None:
            return None
        turn, part = turn.extended(rest), rest


async def _write(store: Store, turn: Turn, rows: "SealedRows | None" = None) -> Written | None:
    loans = await _standing(store, turn.loans)
    written = await store.history.call(lambda database: database.write(turn, loans, rows))
    # A borrower that was deleted meanwhile may have had its values freed before it got this one.
    if loans and (lapsed := loans - await _standing(store, turn.loans)):
        await store.history.call(lambda database: database.take_back(lapsed))
    return written


async def _standing(store: Store, loans: set[Loan]) -> set[Loan]:
    """Those whose borrowers have the value or are about to, each with the borrower's full name."""
    records = await asyncio.gather(*(reading.run_record(store, run) for _, run in loans))
    return {
        (value, f"{record.created} {run}")
        for (value, run), record in zip(loans, records, strict=True)
        if record and (record.holds or not record.finished)
    }


async def _staying(store: Store, turn: Turn) -> list[str]:
    """Runs under a ceiling whose children are in Redis. Their usage has to pass through at once."""
    parents = [run for run in turn.runs if RUN_UNDER_CEILING in run.fields]
    by_partition = defaultdict(list)
    for run in parents:
        for child in run.children:
            by_partition[store.partition_of(child)].append(child)
    hot = set()
    for partition, ids in by_partition.items():
        for at in range(0, len(ids), MOST_WORDS):
            hot.update(await moving.hot_runs(store, partition, ids[at : at + MOST_WORDS]))
    return [run.id for run in parents if not hot.isdisjoint(run.children)]


@asynccontextmanager
async def deleting(store: Store) -> AsyncIterator[None]:
    """Ends when what the block has deleted is gone from both stores.

    A delete of what has never left Redis needs no history store, even while others wait for that.
    """
    before = await _ordered(store)
    # A command that is on its way may carry a value for what is being deleted.
    await asyncio.gather(*map(store.relay.flush, range(store.partitions)))
    yield
    await store.relay.emptied()
    if await _ordered(store) != before:
        await settle(store)


async def _ordered(store: Store) -> list[int]:
    partitions = range(store.partitions if store.history.in_use else 0)
    backlogs = await asyncio.gather(*(moving.backlog(store, n) for n in partitions))
    return [backlog.ordered for backlog in backlogs]


async def settle(store: Store) -> None:
    """Carry out every pending delete, and all that follows from it, in both stores."""
    partitions = range(store.partitions)
    await store.relay.emptied()
    while store.history.in_use:
        # Any process may restore a run for its delete, which then goes on from that run's outbox.
        before = await _ordered(store)
        await asyncio.gather(*map(store.relay.flush, partitions))
        await store.relay.emptied()
        had_any = await asyncio.gather(*(catch_up(store, n) for n in partitions))
        if not any(had_any) and await _ordered(store) == before:
            return


async def catch_up(store: Store, partition: int) -> bool:
    """Carry out some of a partition's pending deletes and restores. Returns whether it had any."""
    backlog = await moving.backlog(store, partition)
    if backlog.wanted:
        await restore_wanted(store, partition)
    elif backlog.orders and await take_turn(store, partition, moving.ONLY_ORDERS) is None:
        await asyncio.sleep(BUSY_SECONDS)
    return bool(backlog.wanted or backlog.orders)


async def _reseal(store: Store, partition: int) -> None:
    """lua/resealing.lua says why."""
    vault = store.vault
    for run_id, old in (await moving.unsealed(store, partition)).items():
        note = vault.reseal_note(old[0].decode(errors="replace")).encode()
        await moving.reseal(store, partition, run_id, old, [note, *map(vault.reseal, old[1:])])


class Mover:
    """A worker's share of the moving and restoring. Any number of workers may have one."""

    def __init__(self, store: Store, hot: float) -> None:
        self._store, self._hot_ms = store, round(hot * 1000)
        self._pause = min(max(hot / LOOKS_PER_HOT, SHORTEST_PAUSE), LONGEST_PAUSE)
        self._pause *= max(store.partitions / 16, 1)
        self._woken = [asyncio.Event() for _ in range(store.partitions)]
        self._short_of_memory = False

    def start(self) -> None:
        store = self._store
        store.notifications[b"history"] = self._hear
        store.keep_running(self._watch_memory)
        for partition in range(store.partitions):
            store.keep_running(self._serve, partition)

    def _hear(self, partition: int, notification: Notification) -> None:
        self._woken[partition].set()

    async def _serve(self, partition: int) -> None:
        woken, listing = self._woken[partition], True
        while True:
            woken.clear()
            try:
                listing = listing and await moving.enrol(self._store, partition)
                backlog = await moving.backlog(self._store, partition)
                listing = listing or backlog.stored < 0  # the server may have been emptied
                if await self._work(partition, backlog) or listing:
                    continue
            except MustRestart:
                return  # the store has been told, and its worker stops
            except PerdureError as error:
                self._store.complain(f"Nothing moves out of Redis for now. {error}")
                await asyncio.sleep(FAILED_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pause):
                    await woken.wait()

    async def _work(self, partition: int, backlog: moving.Backlog) -> bool:
        """Returns whether to go on at once."""
        store = self._store
        if backlog.wanted:
            await restore_wanted(store, partition)
        if backlog.unsealed:
            await _reseal(store, partition)
        short = self._short_of_memory or store.batcher(partition).memory_full
        quiet_ms = 0 if short else self._hot_ms
        overdue = backlog.quiet_for - quiet_ms
        most = min(FEWEST_MEMBERS + max(overdue, 0) // OVERDUE_MS_A_MEMBER, moving.MOST_MEMBERS)
        more = (backlog.orders or overdue >= 0) and await take_turn(
            store, partition, quiet_ms, most
        )
        return bool(more or backlog.wanted or backlog.unsealed)

    async def _watch_memory(self) -> None:
        while True:
            share = 0.0
            with suppress(PerdureError):  # an outage is reported by the calls that matter
                share = max(each.share for each in (await stats.memory(self._store)).values())
            self._short_of_memory = share > SHORT_OF_MEMORY
            if self._short_of_memory:  # what is left may not last until their next look
                for woken in self._woken:
                    woken.set()
            await asyncio.sleep(MEMORY_SECONDS[share > SHORT_OF_MEMORY / 4])
