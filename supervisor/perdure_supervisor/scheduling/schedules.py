"""One schedule's ticks: which are due, and what overlap and catch-up make of them."""

import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Protocol

from pydantic import BaseModel

from perdure_actors.lowlevel import StoredCall, handler_context
from perdure_supervisor.scheduling.cron import Cron
from perdure_supervisor.scheduling.manifest import Schedule

log = logging.getLogger("perdure")

#: How many ticks may wait for their runs. Beyond it the oldest are dropped.
BACKLOG = 1000
#: A tick that is later than this has been missed.
LATE_MS = 60_000
#: How many runs before its last one a schedule remembers.
EARLIER_RUNS = 9


@dataclass(frozen=True)
class ScheduleInfo:
    """One schedule, as `app.schedules()` lists it."""

    id: str
    #: The name of the task or handler, and for a handler its actor's key.
    call: str
    key: str | None
    cron: str
    tz: str
    overlap: str
    catch_up: str
    #: None while it is paused.
    next_tick: datetime | None
    #: The latest tick that started a run, and that run's id.
    last_tick: datetime | None
    last_run: str | None
    # A step may have stored one of these in format 1, which had none of the following.
    project: str | None = None
    #: Whether it is declared in code, as opposed to made at run time.
    declared: bool = True
    paused: bool = False
    #: The ids of the few runs before the last, newest first.
    earlier_runs: tuple[str, ...] = ()


class Launcher(Protocol):
    """How a schedule acts on its runs."""

    #: How many it can start at once.
    most: int

    def start(self, call: StoredCall, id: str, tick: int) -> str: ...

    async def cancel(self, run_id: str) -> None: ...

    async def is_busy(self, run_id: str) -> bool: ...


def scheduled_at() -> datetime | None:
    """The tick that this run is for, in UTC, however late it runs. None if it is for none."""
    run = handler_context("scheduled_at()").info
    if "label" in run.options:
        tick = run.options["label"]
        return None if tick is None else datetime.fromtimestamp(tick / 1000, UTC)
    # Format 1 stored no labels, and has the tick only in the id.
    found = re.search(r"@(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)$", run.id)
    return datetime.fromisoformat(found[1]) if found else None


class ScheduleState(BaseModel):
    """What is kept of one schedule. Times are in milliseconds."""

    id: str
    schedule: Schedule
    next_tick: int
    last_tick: int | None = None
    last_run: str | None = None
    earlier_runs: list[str] = []
    backlog: list[int] = []
    #: Since when no live worker has declared it.
    dormant: int | None = None

    @classmethod
    def new(cls, id: str, schedule: Schedule, now: int) -> "ScheduleState":
        return cls(id=id, schedule=schedule, next_tick=_next_tick(schedule, now))

    def redeclare(self, schedule: Schedule, now: int) -> None:
        if (schedule.cron, schedule.tz) != (self.schedule.cron, self.schedule.tz):
            self.next_tick, self.backlog = _next_tick(schedule, now), []
        self.schedule, self.dormant = schedule, None

    def skip_to(self, now: int) -> None:
        """The ticks until now were not missed, so there is no catching up."""
        self.next_tick = _next_tick(self.schedule, now)

    def take_due(self, now: int) -> list[int]:
        if self.next_tick > now:
            return []
        schedule, first = self.schedule, self.next_tick
        since = max(first, now - LATE_MS) if schedule.catch_up == "none" else first
        self.skip_to(now)
        most = BACKLOG if schedule.catch_up == "all" else 1
        return Cron(schedule.cron, schedule.tz).latest(since, now, most)

    async def take(self, due: list[int], runs: Launcher) -> None:
        """Start what may start, of the backlog and of these ticks."""
        overlap = self.schedule.overlap
        if overlap == "allow":
            ticks = self.backlog + due
            for tick in ticks[: runs.most]:
                self._start(tick, runs)
            self.backlog = ticks[runs.most :][-BACKLOG:]
        elif due or self.backlog:
            busy = self.last_run if self.last_run and await runs.is_busy(self.last_run) else None
            if busy and due and overlap == "cancel":
                await runs.cancel(busy)
            if busy and due and overlap == "skip":
                log.info("The schedule %r skips a tick: the run %r has not ended.", self.id, busy)
            else:
                self.backlog = (self.backlog + due)[-1 if overlap == "cancel" else -BACKLOG :]
            if not busy:
                self._start(self.backlog.pop(0), runs)

    @property
    def awaited(self) -> str | None:
        """The run that ticks wait for, if any do."""
        return self.last_run if self.backlog and self.schedule.overlap != "allow" else None

    def _start(self, tick: int, runs: Launcher) -> None:
        if self.last_run:
            self.earlier_runs = [self.last_run, *self.earlier_runs][:EARLIER_RUNS]
        id = f"{self.id}@{_tick_name(tick)}"
        self.last_tick, self.last_run = tick, runs.start(self.schedule.call, id, tick)

    def info(self, declared: bool = True, paused: bool = False) -> ScheduleInfo:
        schedule = self.schedule
        last = self.last_tick
        return ScheduleInfo(
            id=self.id,
            call=schedule.call.name,
            key=schedule.call.key,
            cron=schedule.cron,
            tz=schedule.tz,
            overlap=schedule.overlap,
            catch_up=schedule.catch_up,
            next_tick=None if paused else datetime.fromtimestamp(self.next_tick / 1000, UTC),
            last_tick=None if last is None else datetime.fromtimestamp(last / 1000, UTC),
            last_run=self.last_run,
            earlier_runs=tuple(self.earlier_runs),
            project=schedule.project,
            declared=declared,
            paused=paused,
        )


def _tick_name(tick: int) -> str:
    """What follows the @ in the id of a tick's run."""
    fraction = f".{tick % 1000:03}" if tick % 1000 else ""  # only a trigger has one
    return f"{datetime.fromtimestamp(tick // 1000, UTC):%Y-%m-%dT%H:%M:%S}{fraction}Z"


def _next_tick(schedule: Schedule, now: int) -> int:
    return next(Cron(schedule.cron, schedule.tz).after(now))
