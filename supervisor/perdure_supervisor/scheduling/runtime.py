"""Schedules that are made at run time. The scheduler, and so a deploy, knows nothing of them.

Each is a reminder that holds its `ScheduleState`. Whoever changes it, a client or its own `Ticker`,
reads it, works out the change, and writes that together with the runs to start. If another change
came between, it starts over. So a tick starts one run, and none starts after a pause or a delete.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from perdure_actors.lowlevel import (
    UNTIL_AVAILABLE,
    Codec,
    Reader,
    Reminder,
    StoredCall,
    system_actor,
)
from perdure_actors.public import Actor, Conflict, PerdureError, handler, step
from perdure_supervisor.scheduling.manifest import Schedule
from perdure_supervisor.scheduling.scheduler import KEY, Scheduler
from perdure_supervisor.scheduling.schedules import ScheduleInfo, ScheduleState

T = TypeVar("T")

#: How many runs one write starts. Each has a copy of the arguments.
STARTS_AT_ONCE = 32
#: How many triggers are remembered, for the steps that were in flight at a crash.
TRIGGERS = 16


class ScheduleNotFound(PerdureError, LookupError):
    """No schedule with this id has been set."""


class _Stored(BaseModel):
    state: ScheduleState
    paused: bool = False
    #: The latest, oldest first: by its caller's key, its tick and the run that it started.
    triggers: dict[str, tuple[int, str | None]] = {}

    @classmethod
    def of(cls, plain: Any) -> "_Stored":
        stored: _Stored = Codec.of(cls).load(plain, "a schedule")
        return stored

    def info(self) -> ScheduleInfo:
        return self.state.info(declared=False, paused=self.paused)


class _Launcher:
    """Implements `Launcher` of schedules.py, as part of a reminder's next write."""

    most = STARTS_AT_ONCE

    def __init__(self, reader: Reader, reminder: Reminder) -> None:
        self._reader, self._reminder = reader, reminder

    def start(self, call: StoredCall, id: str, tick: int) -> str:
        return self._reminder.start(call, id, tick)

    async def cancel(self, run_id: str) -> None:
        self._reminder.cancel(run_id)

    async def is_busy(self, run_id: str) -> bool:
        await self._reminder.delivered()
        record = await self._reader.run(run_id)
        return record is not None and not record.finished


class RuntimeSchedules:
    """Reads and changes them, from a client or a step. None of it needs a worker."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def get(self, id: str) -> ScheduleInfo | None:
        state = (await self._reader.reminders.read(id)).state
        return None if state is None else _Stored.of(state).info()

    async def page(self, project: str | None, after: str, limit: int | None) -> list[ScheduleInfo]:
        states = await self._reader.reminders.states(project, after, limit)
        return [_Stored.of(state).info() for state in states]

    async def count(self) -> dict[str, int]:
        """How many are active and paused, and how many others are declared."""
        total, paused = await self._reader.reminders.count()
        return {"active": total - paused, "paused": paused, "declared": len(await self._declared())}

    async def set(self, id: str, schedule: Schedule) -> None:
        while True:
            reminder = await self._reader.reminders.read(id)
            if reminder.state is None:
                await self._refuse_if_declared(id)
                stored = _Stored(state=ScheduleState.new(id, schedule, reminder.now))
            else:
                stored = _Stored.of(reminder.state)
                if stored.state.schedule.project != schedule.project:
                    raise Conflict(
                        f"The schedule {id} does not belong to the same project as this call. Use "
                        "another id, or delete that schedule first."
                    )
                stored.state.redeclare(schedule, reminder.now)
            if await _write(reminder, stored):
                return

    async def pause(self, id: str) -> None:
        async def change(stored: _Stored, reminder: Reminder) -> None:
            if not stored.paused:
                stored.paused, stored.state.backlog = True, []

        await self._change(id, change)

    async def resume(self, id: str) -> None:
        async def change(stored: _Stored, reminder: Reminder) -> None:
            if stored.paused:
                stored.paused = False
                stored.state.skip_to(reminder.now)

        await self._change(id, change)

    async def trigger(self, id: str, key: str) -> str | None:
        """The id of the run, if it starts at once. A repeat with the same `key` starts nothing."""

        async def change(stored: _Stored, reminder: Reminder) -> str | None:
            if key not in stored.triggers:
                state, earlier = stored.state, list(stored.triggers.items())[1 - TRIGGERS :]
                tick = max([reminder.now, *(tick + 1 for _, (tick, _) in earlier)])
                tick += tick % 1000 == 0  # whole seconds are for the cron's ticks
                await state.take([tick], _Launcher(self._reader, reminder))
                started = state.last_run if state.last_tick == tick else None
                stored.triggers = {**dict(earlier), key: (tick, started)}
            return stored.triggers[key][1]

        return await self._change(id, change)

    async def delete(self, id: str) -> bool:
        if await self._reader.reminders.delete(id):
            return True
        await self._refuse_if_declared(id)
        return False

    async def tick(self, id: str) -> None:
        while (reminder := await self._reader.reminders.read(id)).state is not None:
            stored = _Stored.of(reminder.state)
            due = [] if stored.paused else stored.state.take_due(reminder.now)
            await stored.state.take(due, _Launcher(self._reader, reminder))
            if await _write(reminder, stored):
                return

    async def _change(self, id: str, change: Callable[[_Stored, Reminder], Awaitable[T]]) -> T:
        while (reminder := await self._reader.reminders.read(id)).state is not None:
            outcome = await change(stored := _Stored.of(reminder.state), reminder)
            if await _write(reminder, stored):
                return outcome
        await self._refuse_if_declared(id)
        raise not_found(id)

    async def _refuse_if_declared(self, id: str) -> None:
        if id in await self._declared():
            raise declared_in_code(id)

    async def _declared(self) -> list[str]:
        address = Scheduler.ref(KEY).declare.target.address or ""
        states = (await self._reader.state(address)).get("schedules", {})
        return [id for id, state in states.items() if not state.get("dormant")]


def not_found(id: str) -> ScheduleNotFound:
    return ScheduleNotFound(f"There is no schedule {id}. Check the id, or set the schedule.")


def declared_in_code(id: str) -> Conflict:
    return Conflict(
        f"The schedule {id} is declared in the app's code, so only a deploy changes it. Give a "
        "schedule that is made at run time another id."
    )


async def _write(reminder: Reminder, stored: _Stored) -> bool:
    state, what = stored.state, f"The schedule {reminder.id}"
    if awaited := state.awaited:
        reminder.ring_after(awaited)
    due = reminder.now if state.backlog and not awaited else state.next_tick
    plain, ring = Codec.of(_Stored).dump(stored, what), Ticker.ref(reminder.id).ring.target
    return await reminder.write(
        plain, None if stored.paused else due, ring, state.schedule.project, what
    )


@step(name="perdure.tick", retry=UNTIL_AVAILABLE)
async def _tick(id: str) -> None:
    await RuntimeSchedules(Reader.of()).tick(id)


@system_actor("perdure.Ticker")
class Ticker(Actor):
    """Its key is a schedule's id. It has no state, so it exists only around a tick."""

    @handler
    async def ring(self) -> None:
        await _tick(self.key)
