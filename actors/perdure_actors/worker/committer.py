"""An owner's link to its actor's stream: commits go out, and committed entries come back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Any

from perdure_actors.model.empties import EMPTY_DICT, EMPTY_LIST
from perdure_actors.replay.actor_log import ActorLog
from perdure_streams.errors import (
    HistoryUnavailable,
    LimitExceeded,
    PerdureError,
    Unavailable,
    Unreadable,
)
from perdure_streams.history import values
from perdure_streams.process import clock
from perdure_streams.protocol.commands import Arg
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.limits import MIB
from perdure_streams.protocol.references import is_reference
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.fleet import Lease
from perdure_streams.store.operations.reading import Loaded, Page
from perdure_streams.store.store import Store

log = logging.getLogger("perdure")

BULK_BYTES = MIB

_by_seq = attrgetter("seq")


def unfollowable(error: Exception) -> Unreadable:
    return Unreadable(f"Its records could not be followed: {error!r}.")


class Owner:
    """What a committer reports to. This class itself serves one whose lease is over."""

    __slots__ = ()

    def wake(self) -> None:
        """There is something new."""

    def landed(self, entries: list[Entry]) -> None:
        """These entries of its own have been committed."""

    def streamed(self) -> None:
        """A commit of nothing but chunks has been answered, and nothing else is new."""

    def lost(self, fenced: bool) -> None:
        """The lease is over: released, or else `fenced`."""

    def stalled(self) -> None:
        """It has to wait for the history store."""

    def damaged(self, error: Unreadable) -> None:
        """The stream cannot be read."""

    def refused(self, commit: Commit, error: LimitExceeded) -> None:
        """The server will never take this commit. The owner must release the actor."""


_NOBODY = Owner()


class Committer:
    """It has one commit in flight, and what is written meanwhile is the next."""

    __slots__ = (
        "_ahead",
        "_bulk",
        "_doubt",
        "_fence",
        "_fetching",
        "_final",
        "_final_seen",
        "_flying",
        "_owner",
        "_partition",
        "_queued",
        "_refilling",
        "_started",
        "_store",
        "_top",
        "_waiters",
        "actor_log",
        "address",
        "answered_to",
        "batcher",
        "building",
        "closing",
        "cold_through",
        "commit",
        "confirmed",
        "followed",
        "incarnation",
        "loaded",
        "over",
    )  # fmt: skip

    patient = True
    actor_log: ActorLog
    incarnation: str

    def __init__(self, store: Store, partition: int, lease: Lease, owner: Owner) -> None:
        self._store, self._partition, self._owner = store, partition, owner
        self.batcher = store.batcher(partition)
        self.address, self._fence = lease.address, lease.fence
        self.commit = Commit()
        #: The number of the commit being built, and of the last to have been answered.
        self.building, self.answered_to = 1, 0
        #: The entries up to this one were not in Redis when it loaded.
        self.cold_through = 0
        #: When the lease was last known to be good, on `uptime`.
        self.confirmed = clock.uptime()
        self.loaded = self.over = False
        #: Whether somebody follows the actor's events, as far as the last answer tells.
        self.followed = True
        #: Whether it has been released or is over. Nothing more that is written will go out.
        self.closing = False
        self._top = 0
        #: Committed entries that wait for earlier ones, by number.
        self._ahead: dict[int, Entry] = EMPTY_DICT
        self._flying: Commit | None = None
        self._queued = self._refilling = self._doubt = self._started = self._bulk = False
        #: Whether it is reading entries that have large values.
        self._fetching = False
        self._final: Commit | None = None
        self._final_seen = 0
        self._waiters: list[asyncio.Future[None]] = EMPTY_LIST

    def start(self, loaded: list[Any]) -> None:
        if not loaded:
            self._store.spawn(self._load)
            return
        try:
            incarnation, base, snapshot, page, _ = Loaded.of(loaded)
            if is_reference(snapshot) or values.has_references(page.entries):
                self._store.spawn(self._load)
            else:
                self._begin(incarnation, ActorLog(self._store.vault, base, snapshot), page)
        except Unreadable as error:
            self._owner.damaged(error)
        except Exception as error:
            # The other actors of the same claim are yet to be started.
            log.exception("Cannot load the actor %r.", self.address)
            self._owner.damaged(unfollowable(error))

    async def _load(self) -> None:
        try:
            await self.patiently(self._load_past_the_cold)
        except PerdureError as error:
            self.failed(error)
        except Exception as error:
            log.exception("Cannot load the actor %r.", self.address)
            self.failed(unfollowable(error))

    async def _load_past_the_cold(self) -> None:
        """The replies to commits bring the rest, but only of what is in Redis."""
        loaded = await reading.load(self._store, self.address, patient=True)
        if loaded is None:
            self._end(True)
            return
        actor_log = ActorLog(self._store.vault, loaded.base, loaded.snapshot)
        page: Page | None = loaded.page
        while page is not None:
            self.cold_through = max(self.cold_through, page.cold)
            if page.through >= page.cold:
                break
            actor_log.extend(page.entries, page.through)
            page = await reading.scan(
                self._store, self.address, loaded.incarnation, page.through, patient=True
            )
        if loaded.was_cold:
            actor_log.snapshot_soon()  # so that its next owner does not need the history store
        if page is None:
            self._end(True)
        else:
            self._begin(loaded.incarnation, actor_log, page)

    async def patiently(self, read: Callable[[], Awaitable[None]]) -> None:
        """Try a read until the history store answers, or the lease is over."""
        while not self.closing:
            try:
                await read()
                return
            except HistoryUnavailable as error:
                await self._stall(error)

    async def _stall(self, error: Unavailable) -> None:
        self._store.complain(str(error))
        self._owner.stalled()
        await asyncio.sleep(reading.OUTAGE_PAUSE_SECONDS)

    def _begin(self, incarnation: str, actor_log: ActorLog, page: Page) -> None:
        self.incarnation, self.actor_log, self._started = incarnation, actor_log, True
        self._ingest(page.through, page.top, page.entries, page.skips_mail)

    @property
    def settled(self) -> bool:
        """Whether all that has been written has been committed and folded in."""
        return self._flying is None and not self.commit and self.actor_log.seen >= self._top

    @property
    def is_bulky(self) -> bool:
        """Whether its next commit may reach the server after calls that are made later."""
        return self.commit.size >= BULK_BYTES or (self._bulk and self._flying is not None)

    @property
    def is_under_way(self) -> bool:
        """Whether a commit is queued or in flight, so that a flush would do nothing."""
        return self._queued or self._flying is not None

    def flush(self) -> None:
        if self._queued or self._flying is not None or self.closing:
            return
        commit = self.commit
        if (
            commit.entries
            or commit.effects
            or (
                self._started
                and (self._doubt or (self.actor_log.seen < self._top and not self._fetching))
            )
        ):
            self._submit(commit)

    def stream(self, chunk: Entry) -> int:
        """Append a chunk and send it. Returns its position."""
        position = self.commit.append(chunk)
        self.commit.chunks += 1
        self.flush()
        return position

    def _submit(self, commit: Commit) -> None:
        self._queued, self._bulk = True, commit.size >= BULK_BYTES
        if not self._bulk:
            self.batcher.submit(self)
        elif self._lacks_references(commit):
            self._store.spawn(self._upload)
        else:
            self._store.submit(self._partition, self, bulk=True)

    def _lacks_references(self, commit: Commit) -> bool:
        return self._store.history.in_use and not self.over and bool(commit.to_upload())

    async def _upload(self) -> None:
        """It counts as queued meanwhile, and may grow."""
        while not self.over:
            try:
                await values.upload_commit(self._store, self.address, self._final or self.commit)
                self._store.submit(self._partition, self, bulk=True)
                return
            except Unavailable as error:
                await self._stall(error)
            except PerdureError as error:
                self.failed(error)

    def check(self) -> None:
        """Find out whether the lease still holds, and what is new."""
        self._doubt = True
        self.flush()

    async def durable(self, number: int) -> None:
        """Wait until the commit with this number has been answered."""
        while self.answered_to < number:
            if self.over:
                raise asyncio.CancelledError("the lease is over")
            self.check()
            self._waiters += [waiter := asyncio.get_running_loop().create_future()]
            await waiter

    def release(self, queue: str = "", again: bool = False, forget: bool = False) -> None:
        """End the lease with the next commit. What arrives from now on is the next owner's."""
        self._final_seen = self.actor_log.seen if self._started else 0
        self.closing = True
        self.commit.release(queue, again, forget)
        self._final, self.commit = self.commit, Commit()
        self._submit_final()

    def _submit_final(self) -> None:
        if not self._queued and self._flying is None and not self.over:
            self._submit(self._final or self.commit)

    def notified(self, incarnation: str, entry: Entry) -> None:
        if self._started and entry.seq <= self.actor_log.seen:
            return
        # With replicas, a notification may show an entry that is not durable yet.
        if not self.loaded or self.batcher.replicas or is_reference(entry.payload):
            self.check()
        elif incarnation == self.incarnation:
            self._take_in_order([entry], entry.seq)

    def _take_in_order(self, entries: list[Entry], top: int) -> None:
        """Notifications and replies overtake each other. What is still missing is asked for."""
        seen = self.actor_log.seen
        if self._ahead or (entries and entries[0].seq != seen + 1):
            self._ahead |= {early.seq: early for early in entries}
            entries = []
            while (entry := self._ahead.pop(seen + len(entries) + 1, None)) is not None:
                entries.append(entry)
        if entries or self._flying is None:
            self._ingest(seen + len(entries), top, entries)
        else:
            self._top = max(self._top, top)

    # As an operation of the batcher.

    def write(self, into: list[Arg]) -> int | None:
        commit = self._final or self.commit
        if commit.size >= BULK_BYTES and (not self._bulk or self._lacks_references(commit)):
            self._submit(commit)  # it has grown while it was queued
            return None
        self._queued = self._doubt = False
        if self._final is None:
            commit, self.commit, seen = self.commit, Commit(), self.actor_log.seen
        else:
            commit, seen = self._final, self._final_seen
        self._flying = commit
        self.building += 1
        if self.over:
            into += ("nothing", 0)
        else:
            commit.write(into, self.address, self._fence, seen)
        return commit.size

    def answered(self, reply: Any) -> None:
        commit, self._flying = self._flying, None
        assert commit is not None
        if self.over or not reply:
            self._end(True)
            return
        if type(reply) is bytes:
            self._give_back()
            return
        batcher = self._store.batcher(self._partition, True) if self._bulk else self.batcher
        if type(reply) is int:
            self.followed, seq = reply > 0, abs(reply)
        else:
            seq = reply[0]
        at = batcher.time
        for entry in commit.entries:
            entry.seq, entry.time = seq, at
            seq += 1
        self.answered_to += 1
        self.confirmed = batcher.confirmed
        self._owner.landed(commit.entries)
        if self._final is not None and commit is not self._final:
            self._submit_final()
        elif self._final is not None or (type(reply) is not int and len(reply) == 1):
            self._end(self._final is None)
        elif commit.chunks and type(reply) is int and self._is_all_that_is_new(commit):
            self.actor_log.extend(commit.entries, seq - 1)
            self._top = max(self._top, seq - 1)
            self._owner.streamed()
        else:
            self._take(reply, seq - 1, commit.entries)

    def _is_all_that_is_new(self, commit: Commit) -> bool:
        """Whether it has only chunks, and nothing waits for its answer."""
        only_chunks = commit.chunks == len(commit.entries) and not commit.effects
        return only_chunks and not self._waiters and self._top <= self.actor_log.seen

    def _give_back(self) -> None:
        """A run in the commit had been ended from outside, so none of it was written."""
        self.commit = Commit()
        self.release(again=True)
        self._owner.wake()

    def _take(self, reply: Any, last: int, own: list[Entry]) -> None:
        try:
            if type(reply) is int:  # nobody else had appended
                self._take_in_order(own, last)
            elif type(reply[1]) is int:  # what others have appended is in notifications
                self._take_in_order(own, reply[1])
            else:
                through, top, others, skips_mail, _ = Page.of(reply[1])
                entries = others + [entry for entry in own if entry.seq <= through]
                if not values.has_references(others):
                    self._ingest(through, top, sorted(entries, key=_by_seq), skips_mail)
                else:
                    self._fetch_up_to(top)
        except Unreadable as error:
            self._owner.damaged(error)
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    def _fetch_up_to(self, top: int) -> None:
        self._top = max(self._top, top)
        if not self._fetching:
            self._fetching = True
            self._store.spawn(self._read_on, self._read_large_values)
        self._owner.wake()

    async def _read_large_values(self) -> None:
        after = self.actor_log.seen
        page = await reading.scan(self._store, self.address, self.incarnation, after, patient=True)
        self._fetching = False
        if page is None:
            self._end(True)
        else:
            self._ingest(page.through, page.top, page.entries, page.skips_mail)

    def failed(self, error: PerdureError) -> None:
        commit, self._flying, self._queued = self._flying, None, False
        if isinstance(error, LimitExceeded) and commit is not None and not self.over:
            # What was written since may rest on it, even the release.
            self.commit, self._final, self.closing = Commit(), None, False
            self.answered_to -= 1  # or the release's answer would pass for this commit's
            self._owner.refused(commit, error)
        elif isinstance(error, Unreadable) and not self.closing:
            self._owner.damaged(error)
        else:
            self._end(True)

    def _ingest(
        self, through: int, top: int, entries: list[Entry], skips_mail: bool = False
    ) -> None:
        self.actor_log.extend(entries, through, skips_mail)
        if top > self._top:
            self._top = top
        if self._ahead and through >= self._top:
            self._ahead.clear()
        if not self.loaded:
            self.loaded = through >= top
        self._owner.wake()

    def abandon(self) -> None:
        self._end(True)

    def _end(self, fenced: bool) -> None:
        if not self.over:
            self.over = self.closing = True
            owner, self._owner = self._owner, _NOBODY
            owner.lost(fenced)
            for waiter in self._waiters:
                waiter.cancel()

    # The mailbox.

    @property
    def has_unread_mail(self) -> bool:
        return self.actor_log.mail_through < self.actor_log.seen

    def top_up_mail(self) -> None:
        """Call this while it has unread mail."""
        if not self._refilling and self.actor_log.mailbox_is_low:
            self._refilling = True
            self._store.spawn(self._read_on, self._read_mail)

    async def _read_on(self, read: Callable[[], Awaitable[None]]) -> None:
        try:
            await self.patiently(read)
        except Unreadable as error:
            if not self.closing:
                self._owner.damaged(error)
        except PerdureError:
            pass  # what fails a patient read has ended the lease

    async def _read_mail(self) -> None:
        actor_log = self.actor_log
        after, through = actor_log.mail_through, actor_log.refill_through
        found = await reading.read(self._store, self.address, after, through, patient=True)
        self._refilling = False
        if found is None or found.incarnation != self.incarnation:
            self._end(True)
        else:
            actor_log.refill(found.page.entries, found.page.through)
            self._owner.wake()
