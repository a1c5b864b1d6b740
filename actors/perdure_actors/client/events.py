"""Reading a stream as events: the past, and then the live tail, with no gap or repeat."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Container, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, Protocol

from perdure_actors import fixes
from perdure_actors.client.texts import Piece, Texts
from perdure_actors.model.messages import refusal
from perdure_actors.model.status import NANO, Event, moment
from perdure_streams.errors import HistoryTrimmed, InvalidArguments
from perdure_streams.process.tasks import start_task
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import (
    PHASE_DONE,
    PHASE_FAILED,
    REFUSED_EXPIRED,
    REFUSED_MISSING,
)
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store

# Covers a notification that was lost with no reconnect to show for it.
REREAD_SECONDS = 10.0
MOST_SENT = 64

# Replay's own bookkeeping.
_HIDDEN = frozenset(
    {
        kinds.Arguments,
        kinds.Claimed,
        kinds.Spare,
        kinds.Elsewhere,
        kinds.Mark,
        kinds.Alias,
        kinds.Begun,
        kinds.Stopped,
        kinds.Drained,
        kinds.Undo,
    }
)

#: The kinds of the events that are not an extension's.
KINDS = frozenset(
    vars(each)["kind"]
    for each in vars(kinds).values()
    if isinstance(each, type) and "kind" in vars(each) and each not in (*_HIDDEN, kinds.Merged)
)

_unsent: dict[tuple[Store, str, int], list[asyncio.Future[reading.Slice | None]]] = {}
_reads: set[asyncio.Task[reading.Slice | None]] = set()


class Opener(Protocol):
    """A vault, or what stands in for one."""

    def open(self, payload: bytes) -> Any: ...
    def show_note(self, note: str) -> str: ...


def event_of(entry: Entry, vault: Opener, only: Container[str] | None = None) -> Event | None:
    """A vault gives exact values. What shows them to people must mask them first."""
    try:
        return _event_of(entry, vault, only)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise kinds.damaged(entry.seq) from error


def _event_of(entry: Entry, vault: Opener, only: Container[str] | None) -> Event | None:
    kind = (isinstance(entry, kinds.Event) and entry.tag) or entry.kind
    if type(entry) in _HIDDEN or (only is not None and kind not in only):
        return None
    data: Any = vault.open(entry.payload) if entry.payload and _has_value(entry) else None
    if isinstance(entry, Piece):
        if not (data := entry.text):
            return None
    elif isinstance(entry, kinds.AttemptEnd):
        data = {"attempt": entry.attempt, "result" if entry.ok else "error": data}
    elif isinstance(entry, kinds.Usage):
        given, produced, cost = entry.amounts
        data = {"input_tokens": given, "output_tokens": produced, "cost": cost / NANO}
    elif isinstance(entry, kinds.Parked):
        data = vault.show_note(entry.reason)
    call = (
        ""
        if isinstance(entry, (*kinds.MAIL, kinds.Branch, kinds.End, kinds.Cancel, kinds.Joined))
        else entry.key
    )
    return Event(entry.seq, kind, entry.name, data, moment(entry.time), entry.run, call)


def _has_value(entry: Entry) -> bool:
    return not isinstance(entry, kinds.Reply) or entry.name in (PHASE_DONE, PHASE_FAILED)


async def follow(
    store: Store, address: str, after: int, must_exist: bool = False
) -> AsyncGenerator[Entry]:
    """Every entry after this number, until the actor is deleted."""
    if type(after) is not int or after < 0:
        raise InvalidArguments(f"after is {after!r}. Give the number of an event, or 0.")
    incarnation, news = None, News()
    batcher = store.batcher(reading.partition_at(store, address))
    with reading.notified(store, address, news.add), rereading(news.add):
        while True:
            news.messages.clear()
            found = await shared_read(store, address, after)
            if (incarnation or must_exist) and (
                not found or incarnation not in (None, found.incarnation)
            ):
                return
            top = found.page.top if found else 0
            if after > top or (found and found.trimmed > after):
                raise out_of_reach(address, after, found.trimmed if found else 0)
            if found is not None:
                incarnation, after = found.incarnation, found.page.through
                for entry in found.page.entries:
                    yield entry
            while after >= top:
                while not news.messages:
                    await news.arrival()
                if (chunks := news.chunks(incarnation, after)) is None or batcher.replicas:
                    break
                after += len(chunks)
                for chunk in chunks:
                    yield chunk


class News:
    """The notifications about a stream that its follower has yet to look at."""

    def __init__(self) -> None:
        self.messages: deque[bytes] = deque()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def add(self, message: bytes = b"") -> None:
        if len(self.messages) >= MOST_SENT:  # a slow reader gets them in pages instead
            self.messages.clear()
            message = b""
        self.messages.append(message)
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def chunks(self, incarnation: str | None, after: int) -> list[Entry] | None:
        """Takes the entries that come next from them, or gives None if the stream must be read.

        With replicas it must be read anyway, since a notification may not be durable yet.
        """
        found: list[Entry] = []
        while self.messages:
            if not (message := self.messages.popleft()):
                return None
            its_incarnation, chunk = reading.sent_chunk(message)
            if its_incarnation != incarnation or chunk.seq > after + 1:
                return None
            if chunk.seq > after:
                after = chunk.seq
                found.append(chunk)
        return found

    def arrival(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter


@contextmanager
def rereading(wake: Callable[[], None]) -> Iterator[None]:
    """One timer for a follower's life: one for each wait is costly in a crowd."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def ring() -> None:
        nonlocal timer
        timer = loop.call_later(REREAD_SECONDS, ring)
        wake()

    timer = loop.call_later(REREAD_SECONDS, ring)
    try:
        yield
    finally:
        timer.cancel()


def shared_read(store: Store, address: str, after: int) -> Awaitable[reading.Slice | None]:
    """The followers that one notification has woken make one read between them."""
    place = (store, address, after)

    async def read() -> reading.Slice | None:
        # Closed to newcomers before it is sent, so nobody is given a page from before it asked.
        del _unsent[place]
        return await reading.read(store, address, after, follow=True, patient=True)

    if place not in _unsent:
        _unsent[place] = []
        _reads.add(task := start_task(read()))
        task.add_done_callback(partial(_share, _unsent[place]))
    # Plain futures, since a shield for each follower keeps the collector busy.
    _unsent[place].append(follower := asyncio.get_running_loop().create_future())
    return follower


def _share(followers: list[asyncio.Future[Any]], task: asyncio.Task[Any]) -> None:
    _reads.discard(task)
    error = None if task.cancelled() else task.exception()
    for follower in followers:
        if follower.done() or task.cancelled():
            follower.cancel()
        elif error is not None:
            follower.set_exception(error)
        else:
            follower.set_result(task.result())


def out_of_reach(address: str, after: int, trimmed: int) -> HistoryTrimmed:
    if trimmed > after:
        return HistoryTrimmed(
            f"The events of {address} up to {trimmed} have been removed by retention. "
            f"Read its state, and {fixes.FOLLOW_AFTER}{trimmed} or later."
        )
    return HistoryTrimmed(
        f"{address} has no event {after}: it may have been deleted since. {fixes.FOLLOW_ALL}."
    )


async def _events(source: AsyncGenerator[Entry], store: Store, after: int) -> AsyncGenerator[Event]:
    texts = Texts(store.vault, after)
    async with aclosing(source) as entries:
        async for stored in entries:
            for entry in texts.read(stored):
                if (event := event_of(entry, store.vault)) is not None:
                    yield event


def actor_events(store: Store, address: str, after: Any) -> AsyncGenerator[Event]:
    return _events(follow(store, address, after), store, after)


def run_events(store: Store, run_id: str, after: Any) -> AsyncGenerator[Event]:
    return _events(run_entries(store, run_id, after), store, after)


async def existing_record(store: Store, run_id: str) -> reading.RunRecord:
    record = await reading.run_record(store, run_id)
    if record is None:
        raise refusal(REFUSED_MISSING, run_id, b"", store.vault)
    if record.is_tombstone:
        raise refusal(REFUSED_EXPIRED, run_id, b"", store.vault)
    return record


async def run_entries(store: Store, run_id: str, after: int) -> AsyncGenerator[Entry]:
    record = await existing_record(store, run_id)
    if type(after) is int and after >= 0:
        if record.ended and record.ended <= after <= record.cursor:
            return
        after = after or record.origin - 1
    # The end of an earlier attempt is not the end of a run that has been resumed since.
    current_mail = record.mail
    async with aclosing(follow(store, record.actor, after, must_exist=True)) as entries:
        async for entry in entries:
            if entry.run == run_id:
                yield entry
                if isinstance(entry, kinds.End) and entry.seq > current_mail:
                    return
