"""Typed stubs of the operations by which workers take and take over actors."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgpack

from perdure_streams.store.store import Store

# Long enough for every live worker to beat.
SECOND_LOOK_SECONDS = 0.3
#: A worker that has not beaten for so many milliseconds is in trouble. beat.lua's grace is over.
SILENT_MS = 2000


@dataclass(slots=True)
class Lease:
    """A worker's right to run one actor, with what it needs to begin."""

    address: str
    fence: bytes
    active: str  # the run that was under way, if any
    crashes: int  # workers that died holding it since it last made progress
    lasted: int  # the milliseconds for which it had run at the last of those deaths
    deaths: int  # workers that ever lost it
    seen: int  # how far its last owner had fed the active run, if it let it go of its own accord
    removed: int  # entries up to this one may have been deleted or trimmed
    loaded: list[Any]  # for `Loaded.of`; empty if the batch had read its fill, and once it is used

    @classmethod
    def of(cls, reply: list[Any]) -> "Lease":
        address, fence, active, *rest = reply
        return cls(address.decode(), fence, active.decode(), *rest)


class Waiting(NamedTuple):
    """Whose work waits for a worker."""

    #: Empty for runs with no project, and None for several projects.
    project: str | None
    priority: int  # the highest
    #: Those of the projects that are next, as far as a poll has told.
    weights: Mapping[str, float]

    @classmethod
    def of(cls, words: list[Any]) -> "Waiting | None":
        if not words:
            return None
        project, priority, *next_ones = words
        weights = {name.decode(): float(weight) for name, weight in next_ones}
        return cls(None if project == 0 else project.decode(), priority, weights)

    def beside(self, other: "Waiting") -> "Waiting":
        project = self.project if self.project == other.project else None
        return Waiting(project, max(self.priority, other.priority), self.weights)


class Polled(NamedTuple):
    """The reply to a poll."""

    leases: list[Lease]
    next_timer: int | None = None
    timer_lag: int | None = None  # milliseconds, if a timer was fired
    #: The queue that filled the room, if one did, and whose work is left there and in the others.
    queue: bytes = b""
    waiting: Waiting | None = None
    #: If the worker's offer has been taken: the lease, unless that is over already.
    handed: list[Lease] | None = None


async def poll(
    store: Store,
    partition: int,
    offer: int,
    room: int,
    queues: Sequence[str],
    depth: int,
    lenders: Mapping[str, int] | None = None,
    owed: str | None = None,
) -> Polled:
    """Fire the timers that are due, claim up to `room` actors, and ask after an offer.

    They come from the first `depth` queues. `lenders` counts, by project, the steps that wait in
    their slots for a permit. So many more actors that have been granted one are claimed.
    The project that is `owed` goes first.
    """
    lent = msgpack.packb([sum(lenders.values()), lenders]) if lenders else b""
    terms = (offer, room, depth, lent, "" if owed is None else "=" + owed)
    reply = await store.request(partition, "poll", *terms, *queues, patient=True)
    claimed, due, lag, queue, waiting, handed = reply
    return Polled(
        [*map(Lease.of, claimed)],
        int(float(due)) if due else None,
        lag if lag >= 0 else None,
        queue,
        Waiting.of(waiting),
        None if handed == 0 else [*map(Lease.of, handed)],
    )


async def queues(store: Store, partition: int) -> list[str]:
    return [name.decode() for name in await store.request(partition, "queues", patient=True)]


async def consumers(store: Store, partition: int) -> set[str]:
    return {name.decode() for name in await store.request(partition, "consumers", patient=True)}


async def workers(store: Store, patient: bool = False) -> dict[str, dict[str, Any]]:
    """The listed workers by name: what each says of itself, its lease, and its last beat.

    One that is lost with its helper process is struck off by the living, so the last of those stay
    listed. A worker is `leased` until it has been `silent` for its lease, since until then it may
    still be running steps. It is `live` unless the living would strike it off: it is leased, and is
    either beating or connected. A beat in the future is from before the clock went back.
    """
    flat = await store.request(0, "workers", patient=patient)
    found, now = {}, store.batcher(0).time
    for name, value in zip(flat[::2], flat[1::2], strict=True):
        beat, lease, description = value.split(b" ", 2)
        silent = abs(now - int(beat))
        times = {"beat": int(beat), "lease": int(lease), "silent": silent}
        found[name.decode()] = json.loads(description) | times | {"leased": silent <= int(lease)}
    for name, about in found.items():
        about["live"] = about["leased"] and (
            about["silent"] < SILENT_MS
            or bool(await store.request(0, "connected", name, patient=patient))
        )
    return found


async def live_workers(
    store: Store, patient: bool = False, test: Literal["live", "leased"] = "live"
) -> dict[str, dict[str, Any]]:
    found = await workers(store, patient)
    if not all(about[test] for about in found.values()):
        # When the server's clock has just jumped, every worker seems silent until its next beat.
        await asyncio.sleep(SECOND_LOOK_SECONDS)
        found = await workers(store, patient)
    return {name: about for name, about in found.items() if about[test]}


async def evict(store: Store, partition: int, worker: str, crashed: bool) -> int:
    """Fence a worker out of all its actors in a partition. Returns how many it had."""
    total = 0
    while count := await store.request(partition, "evict", worker, int(crashed), patient=True):
        total += count
    return total


async def tidy(store: Store, partition: int, cursor: bytes, alive: Sequence[str]) -> bytes:
    """Forget some processes that are long gone. Returns the cursor to go on from."""
    following: bytes = await store.request(partition, "tidy", cursor, *alive, patient=True)
    return following
