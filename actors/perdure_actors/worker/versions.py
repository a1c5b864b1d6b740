"""Workers of one app that run different code: which is the newest, and when that is a mistake."""

import asyncio
import hashlib
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from perdure_actors.model.definitions import Registry
from perdure_actors.worker.interfaces import Host
from perdure_actors.worker.poller import Poller
from perdure_streams.errors import PerdureError
from perdure_streams.protocol.constants import SYSTEM_QUEUE
from perdure_streams.store.operations import fleet, versions

log = logging.getLogger("perdure")

MOST_FILES = 16
# How often a worker looks for a newer version. An outdated one looks sooner, to take over from it.
NEWEST_SECONDS, OUTDATED_SECONDS = 5.0, 0.5


@asynccontextmanager
async def following_versions(worker: Host, poller: Poller) -> AsyncIterator[None]:
    """Leave each queue to the newest version that has a live worker for it."""
    store, own, changed = worker.store, worker.registry.version or "", asyncio.Event()

    async def look() -> None:
        ranks = await versions.ranks(store, patient=True)
        if own not in ranks:
            await versions.list_version(store, own)
            ranks = await versions.ranks(store, patient=True)
        live = (about for about in (await fleet.workers(store, True)).values() if about["live"])
        later = {name for name, rank in ranks.items() if rank > ranks.get(own, 0)}
        newer = (about for about in live if about.get("version") in later)
        outdated = {queue for about in newer for queue in about["queues"]} - {SYSTEM_QUEUE}
        if (outdated := outdated.intersection(worker.queues)) != worker.outdated:
            log.info("The version %s now takes %s.", own, "no new runs" if outdated else "new runs")
            worker.outdated = outdated
            poller.choose_queues()

    async def keep_looking() -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(OUTDATED_SECONDS if worker.outdated else NEWEST_SECONDS):
                    await changed.wait()
            changed.clear()
            with suppress(PerdureError):
                await look()

    store.notifications[b"versions"] = lambda partition, notification: changed.set()
    await versions.list_version(store, own)
    await look()
    store.keep_running(keep_looking)
    yield


def code_of(registry: Registry) -> dict[str, Any]:
    """What a worker says of its code: the names of the files that declare it, and their digest."""
    registry.check_version()
    modules = sorted({definition.fn.__module__ for definition in registry.definitions.values()})
    paths = [Path(getattr(sys.modules.get(name), "__file__", None) or name) for name in modules]
    digest = hashlib.blake2b(digest_size=8)
    for path in paths:
        digest.update(os.fsencode(path.name))
        with suppress(OSError):  # a notebook or a zipped application has no such file
            digest.update(path.read_bytes())
    files = sorted({path.name for path in paths})[:MOST_FILES]
    return {"files": files, "code": digest.hexdigest(), "version": registry.version}


def difference(app: str, mine: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """A warning, if these two workers' descriptions call for one."""
    if not mine["files"] or not theirs.get("files") or mine["code"] == theirs["code"]:
        return None
    if mine.get("version") != theirs.get("version"):
        return None
    own, other = ", ".join(mine["files"]), ", ".join(theirs["files"])
    what = f"another version of {own}" if own == other else f"{other}, and this one {own}"
    return (
        f"Another worker of the app {app} runs {what}. They share their runs, as they should "
        "during a deploy. If they are two apps, give one another name."
    )
