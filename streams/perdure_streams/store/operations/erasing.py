"""Typed stubs of the operations that erase a project, which lua/erasing.lua describes."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgpack

from perdure_streams.history.rows import MovedRun
from perdure_streams.protocol.commands import Arg
from perdure_streams.protocol.constants import (
    REFUSED_FINISHED,
    RETRY_COLD,
    RETRY_READ,
    RETRY_WATCH,
)
from perdure_streams.store.store import Store

#: What erasing a run may give in place of "ok". The second means that it has to be looked at again.
COLD, AGAIN = RETRY_COLD.encode(), RETRY_WATCH.encode()


class ErasureEnded(Exception):
    """Another process has ended the erase, so the operation did nothing."""


class Progress(NamedTuple):
    """An erase that is under way."""

    project: str
    #: For how many milliseconds nobody has said that it is at work on it.
    silent_for: int
    #: How many of each kind of thing it has removed.
    counts: Counter[str]


class Spared(NamedTuple):
    """An actor that is not known to be the project's alone."""

    address: str
    incarnation: str
    #: Otherwise its stream has to show who has used it.
    shared: bool
    #: Up to this number it may have entries of runs that have no record.
    through: int


async def _act(store: Store, partition: int, op: str, *args: Arg, size: int = 0) -> Any:
    while (reply := await store.request(partition, op, *args, size=size)) == RETRY_READ.encode():
        pass
    if reply == REFUSED_FINISHED.encode():
        raise ErasureEnded
    return reply


async def _everywhere(store: Store, op: str, *args: Arg) -> list[Any]:
    return await asyncio.gather(*(_act(store, n, op, *args) for n in range(store.partitions)))


def _fields(flat: list[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}


async def begin(store: Store, project: str) -> None:
    """From now on the project takes no new work. It may be repeated."""
    await _everywhere(store, "begin_erasure", project)


async def beat(store: Store, project: str) -> None:
    await _act(store, 0, "erasure_beat", project)


async def progress(store: Store, user: str) -> Progress | None:
    """None unless some partition has the erase of the project that `user` stands for."""
    project, silences, counts = "", [], Counter[str]()
    for now, flat in await _everywhere(store, "erasure", user):
        if fields := _fields(flat):
            project = fields.pop("project").decode()
            silences.append(abs(now - int(fields.pop("beat", 0))))  # the clock may have gone back
            counts.update({name: int(count) for name, count in fields.items()})
    return Progress(project, min(silences), counts) if project else None


async def tally(store: Store, project: str, what: str, count: int) -> None:
    await _act(store, 0, "tally_erased", project, what, count)


async def end(store: Store, project: str) -> Counter[str]:
    """Let the project take work again. Returns the counts that nobody else has been given."""
    counts = Counter[str]()
    requests = (store.request(n, "end_erasure", project) for n in range(store.partitions))
    for reply in await asyncio.gather(*requests):
        if type(reply) is list:
            counts.update({name: int(count) for name, count in _fields(reply).items()})
    return counts


async def erase_reminders(store: Store, project: str) -> None:
    await _everywhere(store, "erase_reminders", project)


async def kept_results(store: Store, address: str) -> dict[str, bytes]:
    """The outcomes that a system actor's runs still keep for their clients, by the run's id."""
    found, latest = dict[str, bytes](), None
    while latest != 0:
        latest, page = await store.request(
            store.partition_of(address), "kept_results", address, latest or ""
        )
        found.update((run_id.decode(), result) for run_id, result in page)
    return found


async def traces(store: Store, partition: int, project: str) -> AsyncIterator[list[str]]:
    """Pages of them. One may come twice."""
    cursor = None
    while cursor != b"0":
        cursor, page = await store.request(partition, "traces", project, cursor or 0)
        yield [trace.decode() for trace in page]


async def erase_trace(store: Store, partition: int, project: str, trace: str) -> Spared | None:
    reply = await _act(store, partition, "erase_trace", project, trace)
    if type(reply) is not list:
        return None
    verdict, incarnation, through = reply
    return Spared(trace[1:], incarnation.decode(), verdict == b"shared", through)


async def prove_user(store: Store, project: str, actor: Spared, alone: bool) -> None:
    words = project, actor.address, actor.incarnation, int(alone)
    await _act(store, store.partition_of(actor.address), "prove_user", *words)


async def erase_expired(
    store: Store, project: str, actor: Spared, run_id: str, stretches: list[int]
) -> None:
    """`stretches` are the first and last numbers of those that have the run's entries."""
    words = project, actor.address, actor.incarnation, run_id, msgpack.packb(stretches)
    await _act(store, store.partition_of(run_id), "erase_expired", *words)


async def erase_run(store: Store, project: str, run_id: str) -> bytes:
    reply: bytes = await _act(store, store.partition_of(run_id), "erase_run", project, run_id)
    return reply


async def erase_cold(
    store: Store, project: str, run: MovedRun, token: bytes, parent_goes: bool
) -> bytes:
    words = project, run.id, token, run.record, run.task, int(parent_goes)
    reply: bytes = await _act(
        store, store.partition_of(run.id), "erase_cold", *words, size=len(run.record)
    )
    return reply
