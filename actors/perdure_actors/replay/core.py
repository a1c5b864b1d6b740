"""The heart of replay: it matches a handler's calls with the records in its journal.

A handler is a pure function of its stream. Live or on replay, it is driven the same way: deliver
one committed entry, run its private loop until idle, and repeat. The only difference is whether
the next entry is already there.

A call is identified by its name, a digest of its arguments, and how many such calls came before
it. A record is *claimable* once the call with its key has been made (a signal, once something
waits for it; a cancel, at once), and the earliest claimable record is always delivered next.
Entries become known in the order of the stream, so knowing more of them never changes that choice.

Calls that have no record are held back until nothing is claimable. By then, with unchanged code,
every record has been claimed. So if such a call finds unclaimed records of its own name, the code
has changed in a way that replay cannot be sure about, and the run parks; renames.py has one more
such case. Otherwise the call is issued: written into a commit, or handed out as a step to run.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import islice
from operator import attrgetter
from typing import Any

from perdure_actors.durations import milliseconds
from perdure_actors.replay import awaits, logs
from perdure_actors.replay.call import Call
from perdure_actors.replay.divergence import divergence
from perdure_actors.replay.journal import SIDE, Journal
from perdure_actors.replay.loop import Loop, Timer
from perdure_actors.replay.unwinding import Unwinding
from perdure_streams import entries as kinds
from perdure_streams.commits import Commit
from perdure_streams.entries import Entry
from perdure_streams.errors import LimitExceeded
from perdure_streams.limits import RUN_RECORDS

# A wide fan-out leaves in several commits, so that its first children run while the rest are sent,
# and the server is never held up for long.
ISSUED_AT_ONCE = 64


class Replay:
    def __init__(self, run: str, journal: Journal, started: int, horizon: int, known: int) -> None:
        """`known` is how far the last owner fed it, if it said: up to there, it is replayed."""
        self.run, self.journal = run, journal
        self.loop = Loop(self, run)  # type: ignore[abstract]
        self.started = self.time = started
        #: The furthest entry that has been delivered.
        self.horizon = horizon
        self.root: asyncio.Task[None] | None = None
        self.unwinding = Unwinding()
        self.resumes = 0
        self.cancelled = False
        #: Why the run must park, once it must.
        self.divergence: str | None = None
        #: Steps and commits under way, and everything else that the handler waits for.
        self.working = 0
        self.waits: dict[str, str] = {}
        # The commands for the worker. Everything else is written into a commit.
        self.to_start: list[Call] = []
        self.to_stop: list[Call] = []
        self.side_outcomes: list[Entry] = []
        self._known = known or journal.last_own
        self.replaying = journal.start is not None
        self._calls: dict[str, Call] = {}
        self._counts: dict[str, int] = {}
        self._held: deque[Call] = deque()
        self._after: list[Callable[[Commit], None]] = []
        self._waiters: dict[str, deque[asyncio.Future[Entry]]] = {}
        self._queue: list[int] = []
        self._claimable: dict[int, Entry] = {}
        #: The records that no call has asked for yet, by name and key.
        self.unclaimed: dict[str, dict[str, Entry]] = {}
        if journal.outcomes or journal.issued:
            for record in sorted(journal.comparable(), key=attrgetter("seq")):
                self.unclaimed.setdefault(record.name, {})[record.key] = record
        for interrupt in journal.interrupts:
            self._offer(interrupt)

    # Entries in.

    def accept(self, entry: Entry) -> None:
        """Take in an entry of this run that has been committed since the journal was made."""
        entry = self.journal.add(entry)
        kind = entry.kind
        call = self._calls.get(entry.key)
        if call is not None:
            if call.open and self.journal.outcomes.get(entry.key) is entry:
                self._offer(entry)
        elif kind == kinds.SIGNAL:
            self._offer_signal(entry.name)
        elif kind == kinds.CANCEL:
            self._offer(entry)
        elif kind in (kinds.REPLY, kinds.FIRED) and SIDE in entry.key:
            self.side_outcomes.append(entry)

    @property
    def has_news(self) -> bool:
        return bool(self._queue or self._held)

    def advance(self, commit: Commit) -> None:
        """Deliver all that is claimable, and then issue the calls that have no record."""
        root, loop = self.root, self.loop
        assert root is not None
        if self.replaying:
            logs.install()
        if loop.ready:
            loop.run_until_idle()
        while not root.done() and self.divergence is None and loop.fault is None:
            if self._queue:
                if self._deliver(self._claimable.pop(heappop(self._queue))):
                    loop.run_until_idle()
            elif not (self.unclaimed and self._reconcile(commit)):
                break
        while self.unclaimed and root.done() and self._reconcile(commit):
            pass
        self.replaying = False
        if loop.prerequisites and any(call.acts for call in self._held):
            awaits.check_prerequisites(loop)
        if loop.fault is not None:
            self._held = deque(call for call in self._held if not call.acts)
        if self.divergence is None and (self._held or self._after):
            self._issue(commit, root.done() or loop.fault is not None)

    def close(self) -> None:
        """Unwind the handler, and break the cycles that would leave the run to the collector."""
        if not self.loop.closed:
            self.loop.shut()
        for call in self._calls.values():
            call.waiter = call.write = None
        self.root = None
        self.unwinding.forget()

    def _offer(self, entry: Entry) -> None:
        if entry.seq not in self._claimable:
            self._claimable[entry.seq] = entry
            heappush(self._queue, entry.seq)

    def _offer_signal(self, name: str) -> None:
        if self._waiters.get(name) and (signals := self.journal.signals.get(name)):
            self._offer(signals[0])

    def _deliver(self, entry: Entry) -> bool:
        kind = entry.kind
        if kind == kinds.SIGNAL:
            if not self._deliver_signal(entry):
                return False
        elif kind == kinds.CANCEL:
            self._deliver_cancel()
        elif kind == kinds.RESUME:
            self.resumes += 1
        else:
            call = self._calls[entry.key]
            call.open, call.settled_at = False, len(self._calls)
            if not call.cancelled:
                self._stop_waiting(call)
                if kind == kinds.FIRED:
                    self.unwinding.fired(call)
                if type(call.waiter) is Timer:
                    self.loop.fire(call.waiter)
                elif call.waiter is not None and not call.waiter.done():
                    call.waiter.set_result(entry)
            call.waiter = call.payload = None
        if entry.seq > self.horizon:
            self.horizon = entry.seq
            if entry.seq > self._known:
                self.replaying = False
        if entry.time > self.time:
            self.time = entry.time
            self.loop.clock = max(self.loop.clock, (entry.time - self.started) / 1000)
        return True

    def _deliver_signal(self, entry: Entry) -> bool:
        waiters, signals = self._waiters.get(entry.name), self.journal.signals[entry.name]
        taken = False
        while waiters and signals and signals[0] is entry and not taken:
            waiter = waiters.popleft()
            if taken := not waiter.done():
                waiter.set_result(signals.popleft())
        self._offer_signal(entry.name)
        return taken

    def _deliver_cancel(self) -> None:
        assert self.root is not None
        if not self.cancelled:
            self.cancelled = True
            self.unwinding.cancelled(len(self._calls))
            # Only the children so far: those that the cleanup starts must get to finish.
            self.record("cancel", "", kinds.MARK, None, lambda commit: commit.sweep(self.run))
            self.root.cancel()

    # Calls, made by the handler through its context.

    def call(self, identity: str, name: str = "") -> Call:
        """Make a call. Only one with a name can diverge."""
        if self.loop.closed:
            raise asyncio.CancelledError("this run is being unloaded")
        calls = self._calls
        if len(calls) >= RUN_RECORDS:
            raise LimitExceeded(
                f"The run {self.run} has made {RUN_RECORDS:,} durable calls, which is the limit. "
                "Use continue_as_new(), or split the work among child tasks."
            )
        count = self._counts[identity] = self._counts.get(identity, 0) + 1
        key = f"{identity}.{count}"
        call = calls[key] = Call(key, name, len(calls))
        if (error := sys.exception()) is not None:
            self.unwinding.called(call, error)
        journal = self.journal
        if (outcome := journal.outcomes.get(key)) is not None:
            call.recorded = True
            self._offer(outcome)
        elif (issue := journal.issued.get(key)) is not None and issue.kind != kinds.BEGUN:
            call.recorded = True
        else:
            self._held.append(call)
        if self.unclaimed:
            self._claim(name, key)
        return call

    def _claim(self, name: str, key: str) -> None:
        records = self.unclaimed.get(name)
        if records and records.pop(key, None) and not records:
            del self.unclaimed[name]

    def record(
        self,
        identity: str,
        name: str,
        kind: str,
        info: Any,
        effect: Callable[[Commit], None] | None = None,
    ) -> Call:
        """Make a call that is one entry with no payload, and perhaps an effect."""
        call = self.call(identity)

        def write(commit: Commit) -> None:
            commit.append(Entry(kind, self.run, call.key, name, info))
            if effect is not None:
                effect(commit)

        call.write = write
        return call

    def expect(self, call: Call, what: str | None = None) -> asyncio.Future[Entry]:
        """The future of a call's outcome. `what` describes the wait, unless it is work."""
        future = call.waiter = asyncio.Future(loop=self.loop)
        self._start_waiting(call, what)
        return future

    def abandon(self, call: Call, undo: Callable[[Commit], None] | None = None) -> None:
        """The handler no longer waits for this call. It still claims its record."""
        if call.cancelled or not call.open or self.loop.closed:
            return
        call.cancelled, call.settled_at = True, len(self._calls)
        self._stop_waiting(call)
        if call.key in self.journal.outcomes:
            return
        if call.step is not None:
            self.to_stop.append(call)
        elif undo is not None:
            self._after.append(undo)

    def _start_waiting(self, call: Call, what: str | None) -> None:
        if what is None:
            self.working += 1
        else:
            self.waits[call.key] = what

    def _stop_waiting(self, call: Call) -> None:
        if call.waiter is not None and self.waits.pop(call.key, None) is None:
            self.working -= 1

    def next_signal(self, name: str) -> asyncio.Future[Entry]:
        future: asyncio.Future[Entry] = asyncio.Future(loop=self.loop)
        waiters = self._waiters.setdefault(name, deque())
        while waiters and waiters[0].done():
            waiters.popleft()
        waiters.append(future)
        self._offer_signal(name)
        return future

    def has_gone_further(self) -> bool:
        """Whether there is a record that the handler, having come this far, has yet to ask for."""
        records = (*self.journal.outcomes.items(), *self.journal.issued.items())
        return any(
            key not in self._calls and SIDE not in key and entry.seq > self.horizon
            for key, entry in records
        )

    def describe_waits(self) -> str:
        latest = dict.fromkeys(islice(reversed(self.waits.values()), 3))
        more = " and more" if len(self.waits) > 3 else ""
        return ", ".join(reversed(latest)) + more

    def calls(self) -> list[Call]:
        return list(self._calls.values())

    # Timers, made by the loop.

    def arm(self, timer: Timer, delay: float) -> None:
        span = milliseconds(delay)
        call = timer.call = self.timer(f"t{span}", span, False, f"a timer of {span / 1000:g} s")
        call.waiter = timer
        self._start_waiting(call, call.shown)

    def timer(self, identity: str, span: int, absolute: bool, shown: str) -> Call:
        call = self.call(identity, "sleep")

        def write(commit: Commit) -> None:
            if not call.cancelled:
                commit.append(Entry(kinds.TIMER, self.run, call.key, "sleep", [span, shown]))
                commit.arm(self.run, call.key, span, absolute)
                call.recorded = True

        call.write, call.shown = write, shown
        return call

    def disarm(self, timer: Timer) -> None:
        self.drop_timer(timer.call)

    def drop_timer(self, call: Call) -> None:
        # One that was cancelled before has been disarmed before, or will fire harmlessly.
        armed = call.recorded and not self.replaying
        self.abandon(call, (lambda commit: commit.disarm(self.run, call.key)) if armed else None)

    # Commands out.

    def _issue(self, commit: Commit, everything: bool) -> None:
        held = self._held
        while held and (everything or len(commit.entries) < ISSUED_AT_ONCE):
            call = held.popleft()
            if call.adopted:
                continue
            if call.write is not None:
                call.write(commit)
                call.write = None
            elif call.step is not None and not call.cancelled:
                self.to_start.append(call)
        if self._after and not held:
            after, self._after = self._after, []
            for effect in after:
                effect(commit)

    def _reconcile(self, commit: Commit) -> bool:
        """Look for a divergence. Returns whether a call was given an old record instead."""
        journal = self.journal
        for call in self._held:
            if call.adopted or call.key in journal.voided or call.key in journal.issued:
                continue
            records = self._rivals(call)
            # Under "rerun" only records from after the resume matter, and they come last.
            rerun = journal.policy == "rerun"
            for old in (reversed if rerun else iter)(records.values()) if records else ():
                policy = journal.policy_for(old)
                if policy == "park":
                    self.divergence = divergence(call, old)
                    return False
                if policy == "keep":
                    self._adopt(call, old, commit)
                    return True
                break
        return False

    def _rivals(self, call: Call) -> dict[str, Entry] | None:
        """The unclaimed records that this call may be a changed form of."""
        former = call.former
        if call.name in self.unclaimed or former is None:
            return self.unclaimed.get(call.name)
        records = self.unclaimed.get(former.name)
        return {former.key: former} if records and former.key in records else records

    def _adopt(self, call: Call, old: Entry, commit: Commit) -> None:
        self._claim(old.name, old.key)
        self.journal.alias(old.key, call.key, call.name)
        commit.append(Entry(kinds.ALIAS, self.run, call.key, call.name, old.key))
        if (outcome := self.journal.outcomes.get(call.key)) is not None:
            self._offer(outcome)
        # A step that had only begun is handed out, to be given its unknown outcome.
        call.adopted = outcome is not None or call.step is None
