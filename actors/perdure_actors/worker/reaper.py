"""Taking actors from dead workers. The heartbeat says who is dead; the fence makes it safe."""

import asyncio
import logging
from contextlib import suppress

from perdure_actors.worker.interfaces import Host
from perdure_actors.worker.poller import Poller
from perdure_actors.worker.versions import difference
from perdure_streams.errors import PerdureError
from perdure_streams.store.operations import fleet

log = logging.getLogger("perdure")

# Covers a survivor that died while reaping, and a worker that claimed after it was declared dead.
SWEEP_SECONDS = 5.0
# A death is reported at once, so a claim that the dead worker had sent may arrive afterwards.
LATE_CLAIM_SECONDS = 0.5


class Reaper:
    """Looks for leases whose workers are dead, and frees them."""

    def __init__(self, worker: Host, poller: Poller) -> None:
        self._worker, self._poller = worker, poller
        self._alarm = asyncio.Event()
        self._cursors = [b"0"] * worker.store.partitions
        # The partitions being reaped, and whether each must be looked at once more.
        self._again: dict[int, bool] = {}

    def alert(self) -> None:
        self._alarm.set()

    async def run(self) -> None:
        store = self._worker.store
        while True:
            pause = LATE_CLAIM_SECONDS if self._alarm.is_set() else SWEEP_SECONDS
            self._alarm.clear()
            # Each on its own, so that a partition that is down holds up no other.
            for partition in range(store.partitions):
                if partition not in self._again:
                    store.spawn(self._keep_reaping, partition)
                self._again[partition] = True
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._alarm.wait()

    async def _keep_reaping(self, partition: int) -> None:
        try:
            while self._again[partition]:
                self._again[partition] = False
                await self._reap(partition)
        finally:  # whatever went wrong, or no later sweep would look at this partition
            del self._again[partition]

    async def _reap(self, partition: int) -> None:
        store = self._worker.store
        try:
            for queue in await fleet.queues(
                store, partition
            ):  # in case its notification was missed
                self._poller.learn_of(queue)
            # In this order: a worker registers before it claims.
            holders = await fleet.consumers(store, partition)
            alive = await fleet.workers(store, patient=True)
            # A worker of format 1 goes on beating, but can no longer serve what it holds.
            alive = {name: about for name, about in alive.items() if "format" in about}
            for theirs in alive.values():
                if warning := difference(store.app, self._worker.code, theirs):
                    self._worker.complain(warning)
            for name in holders - alive.keys() - {store.session}:
                if count := await fleet.evict(store, partition, name, crashed=True):
                    log.warning("The worker %s is gone. Taking over its %d actors.", name, count)
                    self._worker.call_hooks(self._worker.hooks.reclaimed, count)
            cursor = self._cursors[partition]
            self._cursors[partition] = await fleet.tidy(store, partition, cursor, list(alive))
        except PerdureError as error:
            self._worker.complain(f"Cannot look for dead workers: {error}")
