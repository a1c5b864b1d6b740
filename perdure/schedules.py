"""What the app's methods for schedules do: outside a handler directly, and in one through steps."""

from contextlib import suppress
from heapq import merge
from itertools import islice
from operator import attrgetter
from typing import Any, Literal
from uuid import uuid4

from perdure.declarations import Declarations, check_id
from perdure_actors.lowlevel import (
    UNTIL_AVAILABLE,
    Codec,
    Reader,
    Registry,
    check_key,
    handler_context,
    in_handler,
)
from perdure_actors.public import (
    InvalidArguments,
    NotDurable,
    Run,
    current_run,
    current_step,
    step,
)
from perdure_supervisor.scheduling.manifest import Schedule
from perdure_supervisor.scheduling.runtime import RuntimeSchedules, declared_in_code
from perdure_supervisor.scheduling.schedules import ScheduleInfo

Verb = Literal["set", "pause", "resume", "trigger", "delete"]


class Schedules:
    """Checks what it is given, and passes it on to `RuntimeSchedules`."""

    def __init__(self, registry: Registry, declarations: Declarations) -> None:
        self._registry, self._declarations = registry, declarations

    async def set(self, id: str, schedule: Schedule) -> None:
        project = schedule.project
        with suppress(NotDurable):  # outside any run
            project = project or current_run().project
        await self.change("set", id, schedule.of_project(project) if project else schedule)

    async def trigger(self, id: str) -> Run[Any] | None:
        run_id = await self.change("trigger", id)
        return None if run_id is None else Run(run_id, self._registry)

    async def change(self, verb: Verb, id: str, schedule: Schedule | None = None) -> Any:
        id = check_id("schedule", id)
        declared = self._declarations.has_schedule(id)
        if self._is_recorded():
            return await _recorded_change(verb, id, declared, schedule)
        return await _change(self._reader, uuid4().hex, verb, id, declared, schedule)

    async def page(
        self, declared: list[ScheduleInfo], project: str | None, after: str, limit: int | None
    ) -> list[ScheduleInfo]:
        """Of the `declared` ones, which are in order, and those that were made at run time."""
        if project is not None:
            check_key("The project", project)
        if after != "":
            check_key("after", after)
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidArguments(f"limit is {limit!r}. Give a count, or None for all.")
        if self._is_recorded():
            made = await _page(project, after, limit)
        else:
            made = await RuntimeSchedules(self._reader).page(project, after, limit)
        wanted = (each for each in declared if each.id > after and project in (None, each.project))
        return list(islice(merge(wanted, made, key=attrgetter("id")), limit))

    async def count(self) -> dict[str, int]:
        return await RuntimeSchedules(self._reader).count()

    @property
    def _reader(self) -> Reader:
        """It refuses a handler, and so one of another app."""
        return Reader.of(self._registry)

    def _is_recorded(self) -> bool:
        return in_handler() and handler_context("A schedule").registry is self._registry


async def _change(
    reader: Reader, key: str, verb: Verb, id: str, declared: bool, schedule: Schedule | None
) -> str | bool | None:
    """`key` names this call. `declared` says that the caller's own code has this id."""
    schedules = RuntimeSchedules(reader)
    if declared and await schedules.get(id) is None:
        raise declared_in_code(id)
    if schedule is not None:
        await schedules.set(id, schedule)
    elif verb == "trigger":
        return await schedules.trigger(id, key)
    elif verb == "delete":
        return await schedules.delete(id)
    else:
        await (schedules.pause if verb == "pause" else schedules.resume)(id)
    return None


def _identity(verb: Verb, id: str, declared: bool, schedule: Schedule | None) -> list[str]:
    """It is recorded with the calling run, so it has a digest in place of the arguments."""
    if schedule is None:
        return [verb, id]
    plain = Codec.of(Schedule).dump(schedule, f"the schedule {id}")
    return [verb, id, handler_context("A schedule").vault.digest(plain).hex()]


@step(
    name="perdure.schedule",
    retry=UNTIL_AVAILABLE,
    identity=_identity,
    transcript=lambda verb, id, *_: {"verb": verb, "id": id},
)
async def _recorded_change(
    verb: Verb, id: str, declared: bool, schedule: Schedule | None
) -> str | bool | None:
    return await _change(Reader.of(), current_step().idempotency_key, verb, id, declared, schedule)


@step(name="perdure.schedules", retry=UNTIL_AVAILABLE)
async def _page(project: str | None, after: str, limit: int | None) -> list[ScheduleInfo]:
    return await RuntimeSchedules(Reader.of()).page(project, after, limit)
