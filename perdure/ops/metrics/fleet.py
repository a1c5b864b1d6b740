"""The stats that are the whole fleet's, read from the server.

Only one process reports them at a time, so a sum over all targets counts them once. It is the
first to be scraped, for as long as it lives and goes on being scraped.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from perdure_actors.client.client import Client
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_streams.errors import PerdureError
from perdure_streams.store.operations import fleet, reading, stats, versions
from perdure_streams.store.store import Store

#: How long a reporter that has frozen keeps the role. One that has died loses it at once.
TERM_SECONDS = 15.0
#: Longer than any scrape interval that Prometheus works well with.
UNSCRAPED_SECONDS = 150.0
#: The rest of a scrape must be answered however slow the history store is.
HISTORY_SECONDS = 1.5


class History(NamedTuple):
    """How the history store is doing."""

    up: bool
    late: float  # in seconds
    deletes: int
    restores: int


class Fleet(NamedTuple):
    """One reading of the whole app."""

    now: int  # on the server's clock, in milliseconds
    names: list[str]
    counts: dict[tuple[str, str], reading.Count]
    pending: stats.Pending
    memory: dict[str, stats.Memory]
    workers: int
    approvals: int
    schedules: dict[str, int]
    history: History | None
    pinned: dict[str, int]


class Reporter:
    """Reads the fleet's stats for a scrape."""

    def __init__(
        self,
        count_approvals: Callable[[], Awaitable[int]],
        count_schedules: Callable[[], Awaitable[dict[str, int]]],
        hot: Callable[[], float],
    ) -> None:
        self._count_approvals, self._hot = count_approvals, hot
        self._count_schedules = count_schedules
        self._scraped = 0.0
        self._renewing: set[Store] = set()

    async def read(self, client: Client) -> Fleet | None:
        """The stats, unless another process reports them."""
        store, self._scraped = client.store, time.monotonic()
        if not await stats.claim_reporting(store, TERM_SECONDS):
            return None
        if store not in self._renewing:
            self._renewing.add(store)
            store.keep_running(self._renew, store)
        counts, pending, memory, workers, approvals, history = await asyncio.gather(
            reading.counts(store),
            stats.pending(store),
            stats.memory(store),
            fleet.live_workers(store),
            self._count_approvals(),
            self._history(store),
        )
        schedules, pinned = await asyncio.gather(
            self._count_schedules(), versions.pinned_counts(store)
        )
        pending.queues.setdefault(DEFAULT_QUEUE, stats.Backlog(0, 0))
        now, names = store.batcher(0).time, [*client.registry.definitions]
        return Fleet(
            now, names, counts, pending, memory, len(workers), approvals, schedules, history, pinned
        )

    async def _history(self, store: Store) -> History | None:
        if not store.history.in_use:
            return None
        waiting, up = await stats.to_move(store), False
        with suppress(PerdureError, TimeoutError):
            async with asyncio.timeout(HISTORY_SECONDS):
                up = bool(await stats.ask_history(store))
        return History(up, waiting.late(self._hot()), waiting.deletes, waiting.restores)

    async def _renew(self, store: Store) -> None:
        try:
            while time.monotonic() - self._scraped < UNSCRAPED_SECONDS:
                await asyncio.sleep(TERM_SECONDS / 3)
                with suppress(PerdureError):
                    if not await stats.claim_reporting(store, TERM_SECONDS):
                        return
        finally:
            self._renewing.discard(store)
