"""One feed of the entries of a run or an actor, and of all the runs below it.

The reader does all the work, so writers pay nothing for a tree that nobody follows. It subscribes
to the stream of each open run, reads those that have grown, and merges what it has read by time.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import heappop, heappush
from itertools import count, groupby
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from perdure_actors.client import events
from perdure_actors.client.texts import Texts
from perdure_actors.client.tree_members import Include, Member, Tree, names_run
from perdure_actors.model.status import Event
from perdure_actors.replay.journal import CALL, WATCH
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import PHASE_FAILED, TASK_PREFIX
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

# How many entries are merged before their cursors are saved and they are handed out.
BATCH_ENTRIES = 512
# A stream that has grown is read with the others unless this many of its entries wait. If each were
# read only once it had run dry, a busy tree would cost a round trip for every few entries.
WAITING_ENTRIES = 16


class TextReader(Protocol):
    """`Texts`, or what stands in for it."""

    def read(self, entry: Entry, /) -> Sequence[Entry]: ...


T = TypeVar("T", bound=TextReader)


class Passage(NamedTuple):
    """What a reader gets for one number of one stream, and its cursor after that."""

    entries: Sequence[Entry]
    cursor: str
    #: The run's parent. It is empty at the root.
    parent: str = ""


@dataclass(eq=False)
class _Reading(Generic[T]):
    """Where the feed is in one member's entries."""

    member: Member
    texts: T
    #: The last that `texts` has been given. It may hold that one back from the reader.
    fed: int
    #: The children that its asks which have been read name, if any, by their numbers.
    named: dict[int, RunRecord | None] = field(default_factory=dict)
    #: The runs that it awaits, by the keys of its calls.
    awaited: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Stream(Generic[T]):
    """One actor's stream, which is read once however many of its runs are members."""

    address: str
    #: How far it has been read. The members' entries among those wait in `buffer`.
    after: int
    readings: dict[str, _Reading[T]] = field(default_factory=dict)
    buffer: deque[Entry] = field(default_factory=deque)
    has_more: bool = False
    incarnation: str = ""
    subscription: ExitStack | None = None
    news: events.News = field(default_factory=events.News)

    def reading_of(self, entry: Entry) -> _Reading[T] | None:
        found = self.readings.get(entry.run) or self.readings.get("")
        return found if found and entry.seq > found.fed else None


class TreeFeed(Generic[T]):
    """Its root is the run with this record, or else the actor.

    `texts` makes a member's reader of text, from its address, its position and its run.
    """

    def __init__(
        self,
        store: Store,
        address: str,
        record: RunRecord | None,
        texts: Callable[[str, int, str], T],
        cursors: bool = True,
        include: Include | None = None,
    ) -> None:
        self._store, self._new_texts, self._has_cursors = store, texts, cursors
        self._tree = Tree(store, address, record, include)
        self._restored: list[_Reading[T]] = []
        self._streams: dict[str, _Stream[T]] = {}
        #: The first entry of each buffer, the earliest first. A child goes before its parent.
        self._heads: list[tuple[int, int, int, int, _Stream[T], Entry]] = []
        self._serial = count()
        # Streams that must be read before the merge goes on, and those that may have grown.
        self._behind: set[_Stream[T]] = set()
        self._hinted: set[_Stream[T]] = set()
        #: The ends of deleted runs, which have yet to be handed out.
        self._endings: list[Passage] = []
        self._woken, self._is_deleted = asyncio.Event(), False

    async def start_after(self, cursor: str) -> list[T]:
        """Call this first. Returns the readers of text that start in the middle of their runs."""
        await self._tree.restore(cursor)
        members = [member for member in self._tree.members.values() if not member.is_gone]
        self._restored = [self._reading(member) for member in members if not member.closed]
        return [each.texts for each in self._restored if each.member.row.position]

    @property
    def has_ended(self) -> bool:
        return not self._tree.unfinished

    async def passages(self) -> AsyncGenerator[Passage]:
        """They end when every run has ended, or the root has been deleted."""
        try:
            while self._restored:
                self._follow(self._restored.pop())
            for member in [each for each in self._tree.members.values() if each.is_gone]:
                self._lose(member)
            with events.rereading(self._hint_all):
                while not self._is_deleted:
                    self._woken.clear()
                    await self._read_due()
                    batch = await self._merged()
                    await self._tree.cursors.save()
                    for passage in batch:
                        yield passage
                    if not (self._heads or self._behind or self._is_deleted):
                        if self.has_ended:
                            return
                        await self._woken.wait()
        finally:
            for stream in list(self._streams.values()):
                self._forget(stream)

    # Following streams.

    def _reading(self, member: Member) -> _Reading[T]:
        position = member.row.position
        texts = self._new_texts(member.address, position, member.run)
        return _Reading(member, texts, position or member.first)

    def _follow(self, new: _Reading[T]) -> None:
        address = new.member.address
        stream = self._streams.setdefault(address, _Stream(address, new.fed))
        stream.readings[new.member.run] = new
        # The buffer lacks the new member's entries, so that stretch is read again.
        stream.after = min(new.fed, stream.buffer[0].seq - 1 if stream.buffer else stream.after)
        stream.buffer.clear()
        self._behind.add(stream)
        if stream.subscription is None and not new.member.last:
            stream.subscription = ExitStack()
            hints = reading.notified(self._store, address, partial(self._hint, stream))
            stream.subscription.enter_context(hints)

    def _drop_closed(self) -> None:
        while self._tree.closed:
            if (member := self._tree.closed.pop()).is_gone:
                continue
            stream = self._streams[member.address]
            del stream.readings[member.run]
            if not stream.readings:
                self._forget(stream)

    def _forget(self, stream: _Stream[T]) -> None:
        del self._streams[stream.address]
        stream.buffer.clear()
        self._behind.discard(stream)
        self._hinted.discard(stream)
        if stream.subscription is not None:
            stream.subscription.close()

    def _hint(self, stream: _Stream[T], message: bytes) -> None:
        stream.news.add(message)
        self._hinted.add(stream)
        self._woken.set()

    def _hint_all(self) -> None:
        for stream in self._streams.values():
            self._hint(stream, b"")
        self._woken.set()

    # Reading them.

    async def _read_due(self) -> None:
        for stream in self._hinted:
            if len(stream.buffer) >= WAITING_ENTRIES:
                stream.has_more = True
            elif not self._take_sent(stream):
                stream.has_more = True
                self._behind.add(stream)
            stream.news.messages.clear()
        due, self._hinted, self._behind = list(self._behind), set(), set()
        pages = await asyncio.gather(*map(self._read, due))
        for stream, found in zip(due, pages, strict=True):
            self._take(stream, found)
        self._drop_closed()

    def _take_sent(self, stream: _Stream[T]) -> bool:
        """Take chunks from their notifications. Returns whether those had all that is new."""
        if stream.has_more or stream in self._behind:
            return False
        batcher = self._store.batcher(reading.partition_at(self._store, stream.address))
        chunks = stream.news.chunks(stream.incarnation, stream.after)
        if chunks is None or batcher.replicas:
            return False
        stream.after += len(chunks)
        self._buffer(stream, chunks)
        return True

    def _buffer(self, stream: _Stream[T], entries: list[Entry]) -> None:
        is_queued = bool(stream.buffer)
        stream.buffer.extend(filter(stream.reading_of, entries))
        if not is_queued:
            self._queue(stream)

    async def _read(self, stream: _Stream[T]) -> reading.Slice | None:
        if last := self._last_of(stream):
            return await reading.read(self._store, stream.address, stream.after, last, patient=True)
        return await events.shared_read(self._store, stream.address, stream.after)

    def _last_of(self, stream: _Stream[T]) -> int:
        """A run that is known to be over needs none of what its actor has done since."""
        return next(iter(stream.readings.values())).member.last if len(stream.readings) == 1 else 0

    def _take(self, stream: _Stream[T], found: reading.Slice | None) -> None:
        goes_on = (
            found and found.incarnation == stream.incarnation and found.trimmed <= stream.after
        )
        if stream.buffer and not goes_on:
            return  # it is read again once the reader has had what came before
        if found is None and "" in stream.readings and not stream.incarnation:
            if stream.after:
                raise events.out_of_reach(stream.address, stream.after, 0)
            return  # an actor need not exist yet
        if found is None or stream.incarnation not in ("", found.incarnation):
            members = [each.member for each in stream.readings.values()]
            self._is_deleted |= any(member.parent is None for member in members)
            for member in members:
                self._lose(member)
            return
        page = found.page
        if stream.after > page.top:
            raise events.out_of_reach(stream.address, stream.after, 0)
        if found.trimmed > stream.after:
            self._pass_trimmed(stream, found.trimmed)
        stream.incarnation, stream.after = found.incarnation, page.through
        stream.has_more = page.through < (self._last_of(stream) or page.top)
        self._buffer(stream, page.entries)

    def _lose(self, member: Member) -> None:
        """A deleted child's entries have gone with it, so its end is made up.

        It is like the one that a deleted message leaves in its actor's stream.
        """
        is_told = bool(member.outcome) or self._is_deleted
        self._tree.close(member)
        if not is_told:
            seq, now = member.row.position + 1, int(time.time() * 1000)
            end = kinds.End(member.run, "", PHASE_FAILED, b"", seq, now)
            self._endings.append(self._passage([end], member))

    def _pass_trimmed(self, stream: _Stream[T], trimmed: int) -> None:
        """Retention may take what a reader has not begun, or has finished, but not the middle."""
        for each in stream.readings.values():
            member = each.member
            if each.fed >= trimmed:
                continue
            if not member.outcome and (member.row.position or member.parent is None):
                raise events.out_of_reach(stream.address, each.fed, trimmed)
            if not stream.address.startswith(TASK_PREFIX):  # a task loses only its old generations
                self._tree.close(member)

    def _queue(self, stream: _Stream[T]) -> None:
        if stream.buffer:
            entry = stream.buffer[0]
            each = stream.reading_of(entry)
            rank = (-each.member.depth, each.member.number) if each else (0, 0)
            heappush(self._heads, (entry.time, *rank, next(self._serial), stream, entry))
        elif stream.has_more:
            self._behind.add(stream)

    # Merging them.

    async def _merged(self) -> list[Passage]:
        batch, self._endings = self._endings, []
        while self._heads and len(batch) < BATCH_ENTRIES:
            *_, stream, entry = self._heads[0]
            if not stream.buffer or stream.buffer[0] is not entry:
                heappop(self._heads)  # the buffer has been cleared since
                continue
            each = stream.reading_of(entry)
            if each and type(entry) is kinds.Reply:
                self._catch_up_with(each.awaited.pop(entry.key, ""))
            # Asks may go ahead, so that many new children are read in one round trip.
            if self._behind and type(entry) is not kinds.Ask:
                break
            heappop(self._heads)
            if each and names_run(entry) and entry.seq not in each.named:
                await self._look_up_children(stream, each)
            stream.buffer.popleft()
            self._queue(stream)
            if each:
                each.fed = entry.seq
                if type(entry) is kinds.Ask:
                    await self._note_ask(each, entry)
                self._pass_on(each, entry, batch)
        return batch

    def _catch_up_with(self, run: str) -> None:
        """A child's last entries come before its parent's reply, even if their hint is late."""
        if (child := self._tree.members.get(run)) and child.run and not child.outcome:
            stream = self._streams[child.address]
            stream.has_more = True
            if not stream.buffer:
                self._behind.add(stream)

    async def _look_up_children(self, stream: _Stream[T], each: _Reading[T]) -> None:
        asks = [e for e in stream.buffer if names_run(e) and stream.reading_of(e) is each]
        found = await self._tree.named_by(each.member, asks)
        each.named = {ask.seq: found.get(ask.seq) for ask in asks}

    async def _note_ask(self, each: _Reading[T], ask: kinds.Ask) -> None:
        if ask.verb in (CALL, WATCH):
            each.awaited[ask.key] = ask.subject
        record = each.named.pop(ask.seq, None)
        if record and (child := await self._tree.adopt(each.member, ask, record)):
            self._follow(self._reading(child))

    def _pass_on(self, each: _Reading[T], stored: Entry, batch: list[Passage]) -> None:
        if type(stored) is kinds.End:
            each.awaited.clear()
        for _, group in groupby(each.texts.read(stored), attrgetter("seq")):
            entries = list(group)
            self._tree.advance(each.member, entries[-1])
            batch.append(self._passage(entries, each.member))
        self._drop_closed()

    def _passage(self, entries: Sequence[Entry], member: Member) -> Passage:
        cursor = self._tree.cursors.current() if self._has_cursors else ""
        return Passage(entries, cursor, member.starter)


async def tree_events(
    store: Store, address: str | None, run_id: str, after: int | str
) -> AsyncGenerator[Event]:
    """The events of the actor at `address`, or else of the run, and of all the runs below."""
    if type(after) is not str and (type(after) is not int or after):
        raise InvalidArguments(
            f"after is {after!r}. In a tree a seq counts in one run's stream only, so give an "
            "event's cursor, or str(view.cursor)."
        )
    record = None if address else await events.existing_record(store, run_id)
    address = record.actor if record else address or ""
    feed = TreeFeed(store, address, record, lambda _, position, run: Texts(store.vault, position))
    await feed.start_after(str(after))
    async with aclosing(feed.passages()) as passages:
        async for entries, cursor, parent in passages:
            for entry in entries:
                if event := events.event_of(entry, store.vault):
                    yield replace(event, cursor=cursor, parent=parent)
