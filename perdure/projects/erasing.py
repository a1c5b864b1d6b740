"""Erasing a project: all that it has in both stores, whoever dies meanwhile.

The caller does the work, so it needs no worker. First it starts a task that stands by, and that it
deletes when it has finished. If the caller falls silent, that task takes the work over.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from perdure.approvals.client import Approvals
from perdure_actors.lowlevel import (
    UNTIL_AVAILABLE,
    Erasure,
    ProjectWriter,
    Registry,
    handler_context,
    in_handler,
    system_task,
)
from perdure_actors.public import LimitExceeded, step

log = logging.getLogger("perdure")

#: After how long a silence of whoever is erasing a worker takes over.
SILENCE_SECONDS = 5.0


@dataclass(frozen=True)
class Erased:
    """What an erase has removed, and what it has had to leave."""

    runs: int = 0
    actors: int = 0
    #: The ids that retention had kept of removed runs.
    tombstones: int = 0
    schedules: int = 0
    #: Requests that were pending, and grants that stood.
    approvals: int = 0
    grants: int = 0
    #: The type and key of each actor that others have used too. Its state is as it was.
    shared: tuple[tuple[str, str], ...] = ()


async def erase(registry: Registry, project: str) -> Erased:
    if in_handler() and handler_context("An erase").registry is registry:
        return await _recorded(project)
    return await _erase(Erasure.of(registry, project))


@step(name="perdure.erase_project", retry=UNTIL_AVAILABLE)
async def _recorded(project: str) -> Erased:
    return await _erase(Erasure.of(None, project))


async def _erase(erasure: Erasure) -> Erased:
    while True:
        await erasure.begin(_stand_by.options(delay=SILENCE_SECONDS).target)
        # An erase that another process has ended may have begun before this call did.
        with suppress(Erasure.Ended):
            return await _finish(erasure)


async def _finish(erasure: Erasure) -> Erased:
    async with erasure.beating():
        # Requests count only while their runs are there. With memory full, those have to go first.
        with suppress(LimitExceeded):
            await _erase_approvals(erasure)
        shared = await erasure.sweep()
        await _erase_approvals(erasure)
        await Approvals(erasure)._shed(erasure.project)
        await erasure.beat()
        await ProjectWriter(erasure.registry, erasure.project).forget()
    counts = await erasure.end()
    counts["schedules"] = counts.pop("reminders", 0)
    return Erased(**counts, shared=tuple(shared))


async def _erase_approvals(erasure: Erasure) -> None:
    await erasure.beat()
    for what, count in (await Approvals(erasure)._erase(erasure.project)).items():
        await erasure.tally(what, count)


@step(name="perdure.take_over_erase", retry=UNTIL_AVAILABLE)
async def _take_over(digest: str) -> tuple[bool, Erased | None]:
    """Whether the erase has ended, and the report if it was this that ended it."""
    if (found := await Erasure.under_way(digest)) is None:
        return True, None
    erasure, silent_for = found
    if silent_for >= SILENCE_SECONDS:
        log.warning("Going on with the erase of a project, which its caller has left unfinished.")
        await erasure.begin()
        with suppress(Erasure.Ended):
            return True, await _finish(erasure)
    return False, None


@system_task("perdure.erase")
async def _stand_by(digest: str) -> Erased | None:
    """Its result may be the only report, so its run stays, and has only a digest of the name."""
    while True:
        ended, erased = await _take_over(digest)
        if ended:
            return erased
        await asyncio.sleep(SILENCE_SECONDS / 2)
