"""Saying so when a run is awaited that no worker is going to carry on."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from perdure_actors import fixes
from perdure_actors.model.side_queues import Resting
from perdure_streams.errors import PerdureError
from perdure_streams.store.operations import fleet, reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

log = logging.getLogger("perdure")

ADVICE_SECONDS = 5.0


async def advise_on_long_waits(store: Store, longest_awaited: Callable[[], str | None]) -> None:
    oldest: str | None = None
    advised = None
    rounds = 0
    while True:
        await asyncio.sleep(ADVICE_SECONDS / 2)
        previous, oldest = oldest, longest_awaited()
        rounds = rounds + 1 if oldest == previous else 0
        # Long waits are normal, so it asks ever more rarely.
        due = rounds in (1, 4, 16) or rounds % 64 == 63
        if due and oldest is not None and oldest != advised:
            with suppress(PerdureError):
                if reason := await why_stuck(store, oldest):
                    log.warning("Still waiting for the run %s: %s", oldest, reason)
                    advised = oldest


async def why_stuck(store: Store, run_id: str) -> str | None:
    """Why no worker is going to carry this run on, and the fix; None if one is, or need not."""
    record = await reading.run_record(store, run_id)
    if record is None or record.finished:
        return None
    return obstacle(store, record, (await fleet.live_workers(store)).values())


def obstacle(store: Store, record: RunRecord, live: Collection[dict[str, Any]]) -> str | None:
    """The same for an unfinished run, given the live workers."""
    name, queue = record.name, record.queue
    if not live:
        return (
            f"no worker of the app {store.app} is running on {store.label}. "
            f"Start one with `perdure worker MODULE:APP`{fixes.OWN_WORKER}."
        )
    if not any(queue in worker["queues"] for worker in live):
        return f"no worker serves the queue {queue}. Start one with --queue {queue}."
    if record.version:
        if any(queue in each["queues"] and each.get("version") == record.version for each in live):
            return None
        return (
            f"it is pinned to the version {record.version}, which has no worker. Start one with "
            "that code, or move the run to today's with `perdure move`."
        )
    if record.note and Resting.of(record.ready_in):
        return (
            f"it needs {record.note}. Restart the workers with the code that has "
            f"{name}, and check that no other app is named {store.app}."
        )
    return None
