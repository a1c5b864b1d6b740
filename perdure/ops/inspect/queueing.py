"""Why runs are not being worked on."""

from collections.abc import Iterable
from typing import Any

from perdure.ops.inspect.advice import for_operators
from perdure_actors.client.stuck import obstacle, why_stuck
from perdure_actors.model.status import Phase, Status
from perdure_streams.store.operations import fleet, reading, stats
from perdure_streams.store.operations.projects import project_record
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.operations.stats import Backlog
from perdure_streams.store.store import Store


async def why_queued(store: Store, runs: Iterable[Status]) -> dict[str, str]:
    """By id, for the queued runs whose status does not say what they wait for."""
    ids = [run.id for run in runs if run.phase is Phase.QUEUED and not run.waiting_for]
    if not ids:
        return {}
    records = (await reading.run_records(store, ids, cold=False)).values()
    live = [about for about in (await fleet.workers(store)).values() if about["live"]]
    queues = (await stats.pending(store)).queues
    projects = {record.project for record in records if record.project}
    caps = {name: (await project_record(store, name)).concurrency for name in projects}
    return {
        record.id: for_operators(obstacle(store, record, live) or "")
        or _in_line(record, live, queues.get(record.queue, Backlog(0, 0)), caps)
        for record in records
    }


async def why_idle(store: Store, run: Status) -> str | None:
    """What keeps workers from one run, in any phase."""
    queued = await why_queued(store, [run])
    return queued.get(run.id) or for_operators(await why_stuck(store, run.id) or "") or None


def _in_line(
    record: RunRecord, live: list[dict[str, Any]], backlog: Backlog, caps: dict[str, int | None]
) -> str:
    if backlog.capped and (cap := caps.get(record.project or "")):
        return f"the project {record.project} is at its cap of {cap:,} running at once."
    slots = sum(worker.get("concurrency", 0) for worker in live if record.queue in worker["queues"])
    return (
        f"it needs a free slot. The queue {record.queue} has {slots:,} in all, "
        f"and {max(backlog.actors, 1):,} waiting for one."
    )
