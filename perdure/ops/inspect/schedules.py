"""How a schedule's latest runs have gone."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from perdure.ops.inspect.tree import TROUBLE
from perdure.ops.inspect.views import sanitized
from perdure_actors.client.queries import status_of
from perdure_actors.model.status import Phase, Status
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store
from perdure_supervisor.scheduling.schedules import ScheduleInfo


@dataclass
class TrackRecord:
    """A schedule's latest runs, newest first."""

    runs: list[Status]

    @property
    def failures(self) -> list[Status]:
        """Those in a row, up to now. A run that is still under way does not break the row."""
        settled = (run for run in self.runs if run.phase.finished or run.phase in TROUBLE)
        return list(takewhile(lambda run: run.phase in TROUBLE, settled))


async def track_records(store: Store, schedules: Sequence[ScheduleInfo]) -> dict[str, TrackRecord]:
    """By id, for those whose last run is still stored. Only trouble is followed further back."""
    last = await reading.run_records(store, [each.last_run for each in schedules if each.last_run])

    async def of(schedule: ScheduleInfo) -> TrackRecord:
        records = [last[schedule.last_run or ""]]
        if records[0].phase != Phase.DONE:
            earlier = await reading.run_records(store, schedule.earlier_runs)
            records += (earlier[id] for id in schedule.earlier_runs if id in earlier)
        statuses = (status_of(record, store.vault) for record in records)
        return TrackRecord([sanitized(status, store.vault.sanitizer) for status in statuses])

    known = [each for each in schedules if each.last_run in last]
    found = await asyncio.gather(*map(of, known))
    return {each.id: record for each, record in zip(known, found, strict=True)}
