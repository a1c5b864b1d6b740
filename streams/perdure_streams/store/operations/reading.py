"""Reading streams and runs, from Redis or, where it points there, from the history store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import msgpack

from perdure_streams.errors import HistoryTrimmed, HistoryUnavailable, Unreadable
from perdure_streams.history import values
from perdure_streams.history.rows import Mark, MovedRun
from perdure_streams.protocol.commands import Arg
from perdure_streams.protocol.constants import (
    CHANNEL_EVENTS,
    FINISHED_PHASES,
    RETRY_READ,
    TASK_PREFIX,
)
from perdure_streams.protocol.entries import Entry, decode, decode_range
from perdure_streams.protocol.ids import home_of_address
from perdure_streams.store.admin.records import unpack_record
from perdure_streams.store.listener import Subscription
from perdure_streams.store.script import key_prefix
from perdure_streams.store.store import Store

if TYPE_CHECKING:
    from perdure_streams.history.database import Database

P = ParamSpec("P")
T = TypeVar("T")

# How long a patient reader waits before it tries the history store again.
OUTAGE_PAUSE_SECONDS = 0.5
_LATER = RETRY_READ.encode()


class Page(NamedTuple):
    """Entries up to the number `through`, of a stream whose last is `top`."""

    through: int
    top: int
    entries: list[Entry]
    #: Whether the numbers that it lacks may be mail. Otherwise they are holes.
    skips_mail: bool = False
    #: If it is from the history store: the last number that is there.
    cold: int = 0

    @classmethod
    def of(cls, reply: list[Any]) -> "Page":
        return cls(reply[0], reply[1], decode_range(reply[2]), reply[3:4] == [1])


class Loaded(NamedTuple):
    """An actor's snapshot, taken at the number `base`, and the first page after it."""

    incarnation: str
    base: int
    snapshot: bytes
    page: Page
    #: Whether any of it came from the history store.
    was_cold: bool = False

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
    """What readers use of a run's record, and what goes with it. records.lua has the fields."""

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
    tags: str = ""  # see protocol/tags.py
    cancelling: str | None = None
    deferred: str | None = None
    once: str = ""
    holds: str = ""
    forked_from: str | None = None
    forked_at: str = "0"
    #: The version of the app that it is pinned to.
    version: str | None = None
    receipts: str = ""
    #: What its ceiling has been raised by. The cost is in billionths.
    extra_tokens: int = 0
    extra_cost: int = 0
    #: Numbers of entries, and 0 for those that it does not have.
    origin: int = 0
    mail: int = 0
    began: int = 0
    ended: int = 0
    signalled: int = 0
    plan: int = 0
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
    def of(cls, reply: list[Any], **more: Any) -> "RunRecord":
        packed, cursor, active, failure, pinned, children, ready_in = reply
        stored = unpack_record(packed) | more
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


class _Moved(Exception):
    """The history store lacks what Redis has just said it has: it has changed since, or is lost."""


def _asking_again(read: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(read)
    async def repeat(*args: P.args, **kwargs: P.kwargs) -> T:
        said = None
        while True:
            try:
                return await read(*args, **kwargs)
            except _Moved as moved:
                if moved.args == said:
                    raise Unreadable(
                        f"The history store lacks entries of {said[0]}. Restore it from a backup, "
                        "or delete that actor."
                    ) from None
                said = moved.args

    return repeat


async def _ask(store: Store, partition: int, name: str, *args: Arg, patient: bool) -> Any:
    """A batch that has read its fill says "later". The first operation of a batch always fits."""
    reply = _LATER
    while reply == _LATER:
        reply = await store.request(partition, name, *args, patient=patient)
    return reply


def cold_mark(partition: int, reply: bytes) -> Mark:
    """From a reply that starts with `RETRY_COLD`."""
    return Mark(partition, int(reply.split()[1]))


async def _moved_run(store: Store, mark: Mark, run_id: str) -> MovedRun | None:
    return (await store.history.call(lambda database: database.runs(mark, [run_id]))).get(run_id)


class _Extent(NamedTuple):
    """A stream whose entries after `floor`, up to `cold`, are in the history store."""

    mark: Mark
    address: str
    incarnation: str
    floor: int
    cold: int
    top: int
    base: int = 0

    @classmethod
    async def of_task(cls, store: Store, address: str, mark: Mark) -> "_Extent | None":
        """That of a task that has no record in Redis."""
        run = await _moved_run(store, mark, address.removeprefix(TASK_PREFIX))
        if run is None or not run.task:
            return None
        actor = unpack_record(run.task)
        floor, top = actor.get("floor", 0), actor["top"]
        return cls(mark, address, actor["inc"], floor, top, top, actor.get("base", 0))

    async def page(self, store: Store, after: int, through: int = 0) -> Page:
        after, through = max(after, self.floor), min(through or self.cold, self.cold)
        if after >= through:
            return Page(after, self.top, [], cold=self.cold)

        def read(database: "Database") -> Page:
            found = database.segments(self.mark, self.address, self.incarnation, after, through)
            if not found:
                raise _Moved(self.address, self, after)
            entries = [entry for segment in found for entry in segment.entries(after, through)]
            return Page(min(found[-1].last, through), self.top, entries, cold=self.cold)

        return await store.history.call(read)


async def _page(
    store: Store, address: str, incarnation: str, reply: list[Any], through: int = 0
) -> Page:
    """The page that the script gave, or the one that it pointed to."""
    if len(reply) < 5:
        return Page.of(reply)
    after, top, _, _, (floor, cold, turn) = reply
    mark = Mark(partition_at(store, address), turn)
    return await _Extent(mark, address, incarnation, floor, cold, top).page(store, after, through)


async def _resolved(store: Store, page: Page) -> Page:
    """With its large values, which may make it shorter."""
    if not values.has_references(page.entries):
        return page
    count = await values.resolve_entries(store, page.entries)
    if count == len(page.entries):
        return page
    return page._replace(through=page.entries[count - 1].seq, entries=page.entries[:count])


@_asking_again
async def load(store: Store, address: str, patient: bool = False) -> Loaded | None:
    if (loaded := await _load(store, address, patient)) is None:
        return None
    snapshot = await values.resolved(store, loaded.snapshot)
    if loaded.snapshot and not snapshot:
        raise _Moved(address, loaded.snapshot)
    return loaded._replace(snapshot=snapshot, page=await _resolved(store, loaded.page))


async def _load(store: Store, address: str, patient: bool) -> Loaded | None:
    partition = partition_at(store, address)
    reply = await _ask(store, partition, "load", address, patient=patient)
    if type(reply) is bytes:
        return await _load_task(store, address, cold_mark(partition, reply))
    if not reply:
        return None
    incarnation, (base, snapshot, page, turn) = reply[0].decode(), reply[1:]
    was_cold = (base and not snapshot) or len(page) > 4
    if not snapshot and turn >= 0:
        snapshot = await _snapshot(store, Mark(partition, turn), address, incarnation, base)
    page = await _page(store, address, incarnation, page)
    return Loaded(incarnation, base, snapshot, page, was_cold)


async def _load_task(store: Store, address: str, mark: Mark) -> Loaded | None:
    if (extent := await _Extent.of_task(store, address, mark)) is None:
        return None
    snapshot = await _snapshot(store, mark, address, extent.incarnation, extent.base)
    page = await extent.page(store, extent.base)
    return Loaded(extent.incarnation, extent.base, snapshot, page, True)


async def _snapshot(store: Store, mark: Mark, address: str, incarnation: str, base: int) -> bytes:
    if not base:
        return b""
    found = await store.history.call(lambda db: db.snapshot(mark, address, incarnation, base))
    if not found:
        raise _Moved(address, mark, incarnation, base)
    return found


@_asking_again
async def scan(
    store: Store, address: str, incarnation: str, after: int, patient: bool = False
) -> Page | None:
    """The next page of what an owner needs, which leaves out long stretches of mail."""
    partition = partition_at(store, address)
    reply = await store.request(partition, "scan", address, incarnation, after, patient=patient)
    if type(reply) is not bytes:
        page = await _page(store, address, incarnation, reply) if reply else None
    else:
        extent = await _Extent.of_task(store, address, cold_mark(partition, reply))
        is_same = extent is not None and extent.incarnation == incarnation
        page = await extent.page(store, after) if extent and is_same else None
    return await _resolved(store, page) if page else None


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
    found = await _read(store, address, after, through, follow, patient)
    if found and (page := await _resolved(store, found.page)) is not found.page:
        return found._replace(page=page)
    return found


@_asking_again
async def _read(
    store: Store, address: str, after: int, through: int, follow: bool, patient: bool
) -> Slice | None:
    partition, args = partition_at(store, address), (address, after, through, int(follow))
    reply = await store.request(partition, "read", *args, patient=patient)
    if type(reply) is bytes:
        if (extent := await _Extent.of_task(store, address, cold_mark(partition, reply))) is None:
            return None
        return Slice(extent.incarnation, extent.floor, await extent.page(store, after, through))
    if not reply:
        return None
    incarnation = reply[0].decode()
    return Slice(incarnation, reply[1], await _page(store, address, incarnation, reply[2], through))


async def payload_at(store: Store, address: str, seq: int) -> bytes | None:
    """That of one entry as it is stored, so perhaps a reference. None if there is no such entry."""
    found = await _read(store, address, seq - 1, seq, False, False)
    return found.page.entries[0].payload if found and found.page.entries else None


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
def notified(store: Store, address: str, grown: Callable[[bytes], None]) -> Iterator[None]:
    """Call `grown` whenever the stream may have grown, for a `read(follow=True)`.

    It is given nothing, or a message for `sent_chunk`.
    """
    channel = f"{key_prefix(store.app, partition_at(store, address))}{CHANNEL_EVENTS}{address}"
    subscription = Subscription(channel, grown, partial(grown, b""))
    store.listener.subscribe(subscription)
    try:
        yield
    finally:
        store.listener.unsubscribe(subscription)


def sent_chunk(message: bytes) -> tuple[str, Entry]:
    """The stream's incarnation, and a chunk that was all that a call added to it.

    With replicas it may not be durable yet.
    """
    incarnation, *fields = msgpack.unpackb(message, raw=True)
    return incarnation.decode(), decode(*fields)


async def run_record(
    store: Store, run_id: str, children: int = 0, patient: bool = False
) -> RunRecord | None:
    """With up to so many of its children, oldest first; -1 is all."""
    partition = store.partition_of(run_id)
    while True:
        reply = await _ask(store, partition, "run", run_id, children, patient=patient)
        if type(reply) is not bytes:
            return RunRecord.of(reply) if reply else None
        try:
            run = await _moved_run(store, cold_mark(partition, reply), run_id)
            return await _record_of(store, run, children) if run else None
        except HistoryUnavailable as error:
            if not patient:
                raise
            store.complain(str(error))
            await asyncio.sleep(OUTAGE_PAUSE_SECONDS)


async def run_records(
    store: Store, ids: Sequence[str], cold: bool = True, children: int = 0
) -> dict[str, RunRecord]:
    """Those that exist, as from `run_record`. One query reads all that are `cold`, if wanted."""
    partitions = [store.partition_of(run_id) for run_id in ids]
    asked = zip(ids, partitions, strict=True)
    replies = await asyncio.gather(
        *(_ask(store, n, "run", id, children, patient=False) for id, n in asked)
    )
    found, moved, marks = {}, [], set()
    for run_id, partition, reply in zip(ids, partitions, replies, strict=True):
        if type(reply) is bytes:
            moved.append(run_id)
            marks.add(cold_mark(partition, reply))
        elif reply:
            found[run_id] = RunRecord.of(reply)
    if cold and moved:
        mark, *more = marks
        runs = await store.history.call(lambda database: database.runs(mark, moved, *more))
        records = await asyncio.gather(*(_record_of(store, run, children) for run in runs.values()))
        found.update(zip(runs, records, strict=True))
    return found


async def _record_of(store: Store, run: MovedRun, children: int) -> RunRecord:
    if run.task:
        cursor = unpack_record(run.task)["top"]
    else:
        ended = run.fields["ended"]
        extent = await read(store, run.fields["actor"], ended, ended)
        cursor = extent.page.top if extent else ended
    record = RunRecord.of([run.record, cursor, b"", run.failure, run.pinned, [], b""], id=run.id)
    record.children = run.children[: None if children < 0 else children] if children else []
    return record


class Count(NamedTuple):
    """The runs of one name and phase."""

    runs: int
    oldest: int  # when the oldest in Redis was created, in microseconds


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
