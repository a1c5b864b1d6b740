"""A worker's care for the past: moving what has gone quiet, and removing what is too old."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure_actors.worker.worker import Worker
from perdure_streams.errors import PerdureError
from perdure_streams.history.mover import Mover
from perdure_streams.store.admin.retention import RetentionSweep

PASSES_PER_RETENTION = 10
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.05, 60.0
# Old runs that must stay are looked at in every pass. This keeps that a small share of the
# server's time, however many there are.
REST_PER_KEPT = 0.0002


@asynccontextmanager
async def moving(worker: Worker, hot: float) -> AsyncIterator[None]:
    if worker.store.history.in_use:
        Mover(worker.store, hot).start()
    yield


@asynccontextmanager
async def retaining(worker: Worker, retention: float | None) -> AsyncIterator[None]:
    if retention is not None:
        for partition in range(worker.store.partitions):
            worker.store.keep_running(_keep_expiring, worker, partition, retention)
    yield


async def _keep_expiring(worker: Worker, partition: int, retention: float) -> None:
    store = worker.store
    shortest = SHORTEST_INTERVAL * max(store.partitions / 4, 1)
    interval = min(max(retention / PASSES_PER_RETENTION, shortest), LONGEST_INTERVAL)
    while not worker.draining:
        sweep = RetentionSweep(store, partition, retention)
        try:
            await sweep.run(interval)
        except PerdureError as error:
            worker.complain(f"Cannot remove old runs: {error}")
        await asyncio.sleep(interval + sweep.kept * REST_PER_KEPT)
