"""The schedules and services that an app declares, and how its workers announce them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol
from zoneinfo import ZoneInfo

from perdure_actors.lowlevel import Codec, Reader, Registry, Startable, StoredCall, check_key
from perdure_actors.public import ConfigError, PerdureError, Task
from perdure_supervisor.scheduling.cron import Cron
from perdure_supervisor.scheduling.manifest import (
    CatchUp,
    Manifest,
    Overlap,
    Schedule,
    Service,
    source_digest,
)
from perdure_supervisor.scheduling.scheduler import KEY, Scheduler
from perdure_supervisor.supervision.policy import check_choice

# A worker repeats what it declares, in case it was taken for dead or the server lost its data.
REDECLARE_SECONDS = 30.0
# The id of a run adds up to 24 bytes to that of its schedule or service, and must fit in 1,024.
ID_BYTES = 1000


class Announcer(Protocol):
    """What announcing needs of a worker's connection."""

    #: The worker's id.
    session: str

    def complain(self, message: str) -> None:
        """Log a warning that may recur."""

    def keep_running(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run this in the background until the connection closes."""


def check_id(what: str, id: str) -> str:
    if len((id := check_key(f"The id of a {what}", id)).encode()) > ID_BYTES:
        raise ConfigError(f"Keep the id of a {what} to {ID_BYTES:,} bytes.")
    return id


def checked_schedule(
    registry: Registry,
    call: Startable[..., Any],
    cron: str,
    args: Sequence[Any],
    tz: str | ZoneInfo,
    overlap: Overlap,
    catch_up: CatchUp,
) -> Schedule:
    if not isinstance(args, tuple | list):
        raise ConfigError(f"args is a {type(args).__name__}. Give a tuple, like args=(value,).")
    stored = StoredCall.of(call, args, registry)
    zone = str(tz) if isinstance(tz, ZoneInfo) else tz
    Cron(cron, zone)
    check_choice("A schedule's overlap", overlap, Overlap)
    check_choice("A schedule's catch_up", catch_up, CatchUp)
    return Schedule(call=stored, cron=cron, tz=zone, overlap=overlap, catch_up=catch_up)


class Declarations:
    """Builds the app's manifest, which each worker sends to the scheduler."""

    def __init__(self, registry: Registry) -> None:
        self.name, self.registry, self._manifest = registry.name, registry, Manifest()

    def schedule(self, id: str | None, schedule: Schedule) -> None:
        if id is None:
            id = schedule.call.name + "".join((schedule.call.address or "").partition("/")[1:])
        self._manifest.schedules[self._new_id("schedule", id, self._manifest.schedules)] = schedule

    def has_schedule(self, id: str) -> bool:
        return id in self._manifest.schedules

    def service(
        self, task: Task[..., Any], args: Sequence[Any], id: str | None, version: object
    ) -> None:
        if not isinstance(task, Task):
            raise ConfigError(f"A service must be an @app.task, and not a {type(task).__name__}.")
        stored = StoredCall.of(task, args, self.registry)
        id = self._new_id("service", task.name if id is None else id, self._manifest.services)
        stamp = f"{source_digest(task.fn)} {version}"
        self._manifest.services[id] = Service(call=stored, version=stamp)

    def _new_id(self, what: str, id: str, taken: dict[str, Any]) -> str:
        if check_id(what, id) in taken:
            raise ConfigError(f"The app {self.name} already has a {what} {id}. Give this one id=.")
        if self.registry.connected:
            raise ConfigError(
                f"The app {self.name} is connected, and workers declare each {what} as they start. "
                f"Declare the {what} {id} before the worker starts, beside its task."
            )
        return id

    async def _without_collisions(self, source: Reader, worker: Announcer) -> Manifest:
        """A schedule that was made at run time keeps its id, and must not stop a deploy either."""
        declared, schedules = self._manifest.schedules, {}
        made = await asyncio.gather(*map(source.reminders.read, declared))
        for (id, schedule), other in zip(declared.items(), made, strict=True):
            name = id if other.state is None else f"{id} (declared)"
            if name != id:
                worker.complain(
                    f"The code declares the schedule {id!r}, and one that was made at run time has "
                    f"that id. Both run, the declared one as {name!r}. Delete one, or change an id."
                )
            schedules[name] = schedule
        return Manifest(schedules=schedules, services=self._manifest.services)

    @asynccontextmanager
    async def announced(self, source: Reader, worker: Announcer) -> AsyncIterator[None]:
        target = Scheduler.ref(KEY).declare.target

        async def declare() -> None:
            manifest = await self._without_collisions(source, worker)
            digest = source.vault.digest(Codec.of(Manifest).dump(manifest, "the schedules")).hex()
            await source.send(target, worker.session, digest, manifest)

        async def repeat() -> None:
            while True:
                await asyncio.sleep(REDECLARE_SECONDS)
                with suppress(PerdureError):
                    await declare()

        # That a worker declares nothing matters only if another has declared something.
        address = target.address or ""
        if self._manifest != Manifest() or await source.state(address):
            try:
                await declare()
            except PerdureError as error:  # with memory full, a worker must still start
                worker.complain(f"Cannot declare the schedules and services yet: {error}")
            worker.keep_running(repeat)
        yield
