"""How a schedule's latest runs have gone."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from perdure.ops.inspect.tree import TROUBLE
from perdure.ops.inspect.views import sanitized
from perdure_actors.client.listing import Filter, newest_ids
from perdure_actors.client.queries import status_of
from perdure_actors.model.status import Phase, Status
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store
from perdure_supervisor.scheduling.cron import Cron
from perdure_supervisor.scheduling.schedules import ScheduleInfo, tick_name

MOST_RUNS = 10
_YEAR_MS = 366 * 86_400_000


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
            records += (await reading.run_records(store, await _earlier(store, schedule))).values()
        records.sort(key=lambda record: (record.created, record.id), reverse=True)
        statuses = (status_of(record, store.vault) for record in records[:MOST_RUNS])
        return TrackRecord([sanitized(status, store.vault.sanitizer) for status in statuses])

    known = [each for each in schedules if each.last_run in last]
    found = await asyncio.gather(*map(of, known))
    return {each.id: record for each, record in zip(known, found, strict=True)}


async def _earlier(store: Store, schedule: ScheduleInfo) -> list[str]:
    """Ids that its earlier runs may have.

    Those of its ticks are worked out, since other schedules may crowd the list of the same task.
    That list adds the runs that were triggered by hand.
    """
    start = (schedule.last_run or "").rpartition("@")[0] + "@"
    until = round(schedule.last_tick.timestamp() * 1000) if schedule.last_tick else 0
    ticks = Cron(schedule.cron, schedule.tz).latest(until - _YEAR_MS, until, MOST_RUNS)
    listed = await newest_ids(store, Filter(name=schedule.call))
    ids = [run_id for _, run_id in listed if run_id.startswith(start)][:MOST_RUNS]
    return list({*ids, *(start + tick_name(tick) for tick in ticks)} - {schedule.last_run or ""})
