"""Typed stubs of the operations that read streams and runs."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure_streams.errors import HistoryTrimmed
from perdure_streams.protocol.commands import Arg
from perdure_streams.protocol.constants import CHANNEL_EVENTS, FINISHED_PHASES, RETRY_READ
from perdure_streams.protocol.entries import Entry, decode_range
from perdure_streams.protocol.ids import home_of_address
from perdure_streams.store.admin.records import unpack_record
from perdure_streams.store.listener import Subscription
from perdure_streams.store.script import key_prefix
from perdure_streams.store.store import Store


class Page(NamedTuple):
    """Entries up to the number `through`, of a stream whose last is `top`."""

    through: int
    top: int
    entries: list[Entry]
    #: Whether the numbers that it lacks may be mail. Otherwise they are holes.
    skips_mail: bool = False

    @classmethod
    def of(cls, reply: list[Any]) -> "Page":
        return cls(reply[0], reply[1], decode_range(reply[2]), reply[3:] == [1])


class Loaded(NamedTuple):
    """An actor's snapshot, taken at the number `base`, and the first page after it."""

    incarnation: str
    base: int
    snapshot: bytes
    page: Page

    @classmethod
    def of(cls, reply: list[Any]) -> "Loaded":
        return cls(reply[0].decode(), reply[1], reply[2], Page.of(reply[3]))


class Slice(NamedTuple):
    """A page of every entry. Those up to the number `trimmed` have been removed."""

    incarnation: str
    trimmed: int
    page: Page


@dataclass(slots=True)
class RunRecord:
    """What readers use of a run's record, and what goes with it. docs/format.md has the fields."""

    id: str
    name: str
    #: The address of its stream.
    actor: str
    phase: str
    created: int  # in microseconds
    queue: str = "default"
    note: str = ""
    parent: str | None = None
    bond: str = ""
    project: str | None = None
    session: str | None = None
    cancelling: str | None = None
    deferred: str | None = None
    once: str = ""
    #: Numbers of entries, and 0 for those that it does not have.
    origin: int = 0
    mail: int = 0
    began: int = 0
    ended: int = 0
    signalled: int = 0
    ended_at: int | None = None
    #: Tokens in, tokens out and cost in billionths: of its own steps, and with its descendants'.
    own_usage: tuple[int, ...] = (0, 0, 0)
    tree_usage: tuple[int, ...] = (0, 0, 0)
    #: The number of the last entry in its stream, and the run that its actor is busy with.
    cursor: int = 0
    active: str = ""
    #: The queue that its actor is in now, which may be a side queue.
    ready_in: str = ""
    #: The payloads of its exception and of its pinned event.
    failure: bytes = b""
    pinned: bytes = b""
    children: list[str] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.phase in FINISHED_PHASES

    @property
    def is_tombstone(self) -> bool:
        """Whether retention has left only its id."""
        return self.finished and not self.ended

    @classmethod
    def of(cls, reply: list[Any]) -> "RunRecord":
        packed, cursor, active, failure, pinned, children, ready_in = reply
        stored = unpack_record(packed)
        record = cls(**{name: stored[name] for name in _STORED_FIELDS.intersection(stored)})
        record.cursor, record.active = cursor, active.decode()
        record.ready_in = ready_in.decode()
        record.failure, record.pinned = failure, pinned
        record.children = [child.decode() for child in children]
        if "tree_in" in stored or "ahead_in" in stored or "own_in" in stored:
            record.own_usage = tuple(int(stored.get(f"own_{kind}", 0)) for kind in _AMOUNTS)
            # A ceiling's owner is told early of usage that is still on its way up a deep tree.
            record.tree_usage = tuple(
                int(stored.get(f"tree_{kind}", 0) + max(stored.get(f"ahead_{kind}", 0), 0))
                for kind in _AMOUNTS
            )
        return record


_STORED_FIELDS = frozenset(RunRecord.__slots__)
_AMOUNTS = ("in", "out", "cost")


def partition_at(store: Store, address: str) -> int:
    return store.partition_of(home_of_address(address))


async def _ask(store: Store, partition: int, name: str, *args: Arg, patient: bool) -> Any:
    """A batch that has read its fill says "later". The first operation of a batch always fits."""
    reply = RETRY_READ.encode()
    while reply == RETRY_READ.encode():
        reply = await store.request(partition, name, *args, patient=patient)
    return reply


async def load(store: Store, address: str, patient: bool = False) -> Loaded | None:
    reply = await _ask(store, partition_at(store, address), "load", address, patient=patient)
    return Loaded.of(list(reply)) if reply else None


async def scan(store: Store, address: str, incarnation: str, after: int) -> Page | None:
    """The next page of what an owner needs, which leaves out long stretches of mail."""
    reply = await store.request(partition_at(store, address), "scan", address, incarnation, after)
    return Page.of(reply) if reply else None


async def read(
    store: Store,
    address: str,
    after: int,
    through: int = 0,
    *,
    follow: bool = False,
    patient: bool = False,
) -> Slice | None:
    """The next page of entries, or None if there is no such actor. `through=0` is the end."""
    args = (address, after, through, int(follow))
    reply = await store.request(partition_at(store, address), "read", *args, patient=patient)
    return Slice(reply[0].decode(), reply[1], Page.of(reply[2])) if reply else None


async def history(
    store: Store, address: str, after: int, through: int = 0, *, patient: bool = False
) -> AsyncIterator[Entry]:
    """Every entry in a range. Raises `HistoryTrimmed` if some are gone."""
    while found := await read(store, address, after, through, patient=patient):
        if found.trimmed > after:
            raise HistoryTrimmed(
                f"The entries of {address} up to {found.trimmed} have been removed by retention. "
                "Start from a later event."
            )
        for entry in found.page.entries:
            yield entry
        after = found.page.through
        if after >= min(through or found.page.top, found.page.top):
            return


@contextmanager
def following(store: Store, address: str) -> Iterator[asyncio.Event]:
    """An event that is set when the stream may have grown. Clear it, then `read(follow=True)`."""
    grown = asyncio.Event()
    channel = f"{key_prefix(store.app, partition_at(store, address))}{CHANNEL_EVENTS}{address}"
    subscription = Subscription(channel, lambda _: grown.set(), grown.set)
    store.listener.subscribe(subscription)
    try:
        yield grown
    finally:
        store.listener.unsubscribe(subscription)


async def run_record(
    store: Store, run_id: str, children: int = 0, patient: bool = False
) -> RunRecord | None:
    """With up to so many of its children, oldest first; -1 is all."""
    reply = await _ask(store, store.partition_of(run_id), "run", run_id, children, patient=patient)
    return RunRecord.of(reply) if reply else None


async def listed(
    store: Store, partition: int, up_to: int, count: int, index: str, phase: str, name: str
) -> list[tuple[int, str]]:
    """The newest runs created up to a microsecond, each after its own.

    They are those of one `index`, or without one those of a phase and name, where empty is any.
    """
    rows = await store.request(partition, "list", up_to, count, index, phase, name)
    return [(created, run_id.decode()) for run_id, created in rows]


class Count(NamedTuple):
    """The runs of one name and phase."""

    runs: int
    oldest: int  # when the oldest was created, in microseconds


async def counts(store: Store) -> dict[tuple[str, str], Count]:
    """The runs of each name and phase."""
    totals: dict[tuple[str, str], Count] = {}
    requests = (store.request(partition, "counts") for partition in range(store.partitions))
    for rows in await asyncio.gather(*requests):
        for name, phase, number, oldest in rows:
            key = (name.decode(), phase.decode())
            before = totals.get(key, Count(0, oldest))
            totals[key] = Count(before.runs + number, min(before.oldest, oldest))
    return totals


async def index_size(store: Store, index: str) -> int:
    requests = (store.request(partition, "size", index) for partition in range(store.partitions))
    return sum(await asyncio.gather(*requests))
