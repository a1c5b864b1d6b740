"""The heart of replay: it matches a handler's calls with the records in its journal.

A handler is a pure function of its stream. Live or on replay, it is driven the same way: deliver
one committed entry, run its private loop until idle, and repeat. The only difference is whether
the next entry is already there.

A call is identified by its name, a digest of its arguments, and how many such calls came before
it. A record is *claimable* once the call with its key has been made (a signal, once something
waits for it; a cancel, at once), and the earliest claimable record is always delivered next.
Entries become known in the order of the stream, so knowing more of them never changes that choice.

Calls that have no record are held back until nothing is claimable. By then, with unchanged code,
every record has been claimed. So if such a call has a candidate among the unclaimed records, as
matching.py defines it, replay cannot be sure that the call is new, and the run parks. Otherwise the
call is issued: written into a commit, or handed out as a step to run.

To cancel a step is one more call, whose record says that the step has stopped. So the step's await
raises after the step has unwound, as in asyncio, and at the same place on every replay.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from heapq import heappop, heappush
from typing import Any

from perdure_actors.durations import milliseconds
from perdure_actors.model import waiting
from perdure_actors.model.context import current
from perdure_actors.model.definitions import Registry
from perdure_actors.model.empties import EMPTY_DICT, EMPTY_LIST, EMPTY_SET
from perdure_actors.replay.call import Call, Stop
from perdure_actors.replay.divergence import divergence
from perdure_actors.replay.journal import SIDE, STOP, Journal
from perdure_actors.replay.matching import Matcher
from perdure_actors.replay.resume import Unwinding
from perdure_actors.replay.sandbox import logs, unawaited
from perdure_actors.replay.sandbox.loop import Loop, Timer
from perdure_streams.errors import LimitExceeded
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.limits import RUN_RECORDS
from perdure_streams.vault import Vault

# A wide fan-out leaves in several commits, so that its first children run while the rest are sent,
# and the server is never held up for long.
ISSUED_AT_ONCE = 64
# A handler that is being unloaded has this many calls refused at once, which unwinds its `finally`
# blocks. Later calls wait for ever, or a loop that swallows the refusals would never yield.
REFUSALS = 256

# These answer no call.
_UNASKED = frozenset({kinds.Signal, kinds.Cancel, kinds.Resume, kinds.Branch})
_is_done = asyncio.Future.done


class _StepFuture(asyncio.Future[Entry]):
    """Like a task, it passes a cancel on, and is done only when the step has stopped."""

    __slots__ = ("call",)
    call: Call

    def cancel(self, msg: Any = None) -> bool:
        loop: Any = self.get_loop()
        if _is_done(self) or loop.closed:
            return super().cancel(msg)
        loop.replay.stop(self.call, msg)
        return True

    def done(self) -> bool:
        """anyio cancels a task again and again until its future says this."""
        return self.call.cancelled or _is_done(self)


class Replay:
    """One run's handler, driven by its records. It takes entries, and gives commits and steps."""

    # With this many attributes in a dict, every access would take CPython's slow path.
    __slots__ = (
        "_after", "_calls", "_claimable", "_counts", "_held", "_held_back", "_known", "_queue",
        "_refused", "_timers", "_vault", "_waiters", "branched", "cancelled", "catching_up",
        "divergence", "drained", "holds", "horizon", "journal", "lingering", "loop", "matcher",
        "replaying", "resumes", "root", "rules", "run", "side_outcomes", "started", "stopping",
        "time", "timed_out", "to_start", "to_stop", "unclaimed", "unsettled", "unwinding", "waits",
        "working",
    )  # fmt: skip

    def __init__(
        self,
        run: str,
        journal: Journal,
        registry: Registry,
        vault: Vault,
        started: int,
        horizon: int,
        known: int,
    ) -> None:
        """`known` is how far the last owner fed it, if it said: up to there, it is replayed."""
        self.run, self.journal, self.rules = run, journal, journal.rules
        self.loop = Loop(self, run)
        self.started = self.time = started
        #: The furthest entry that has been delivered.
        self.horizon = horizon
        self.root: asyncio.Task[None] | None = None
        self.unwinding = Unwinding()
        #: How many resumes, and how many of a fork's branch points, have been delivered.
        self.resumes = self.branched = 0
        self.cancelled = False
        #: Whether the handler has used something that is not yet durable, which a step must await.
        self.unsettled = False
        #: Why the run must park, once it must.
        self.divergence: str | None = None
        #: Steps and commits under way, and everything else that the handler waits for.
        self.working = 0
        #: The waits for cancelled steps that have yet to stop.
        self.stopping: set[Stop] = EMPTY_SET
        #: Whether the run has passed its own timeout, and is cleaning up.
        self.timed_out: Callable[[], bool] = bool
        self.waits: dict[str, str] = EMPTY_DICT
        # The commands for the worker. Everything else is written into a commit.
        self.to_start: list[Call] = []
        self.to_stop: list[Call] = EMPTY_LIST
        self.side_outcomes: list[Entry] = EMPTY_LIST
        #: Steps that are over for the handler and still run in a thread. The worker keeps this.
        self.lingering: set[Call] = EMPTY_SET
        #: The calls whose holds, such as of a lock, have not been given up.
        self.holds: set[Call] = EMPTY_SET
        #: By name: the last drain of signals since the handler woke, and how far it saw.
        self.drained: dict[str, tuple[int, int]] = EMPTY_DICT
        self._vault = vault
        self._known = known or journal.last_own
        self.replaying = journal.start is not None
        self._calls: dict[str, Call] = {}
        self._counts: dict[str, int] = {}
        self._held: deque[Call] = deque()
        self._held_back: list[Call] = EMPTY_LIST
        self._timers: dict[int, dict[int, Timer]] = EMPTY_DICT  # those armed, by millisecond and id
        self._refused = 0
        self._after: list[Callable[[Commit], object]] = EMPTY_LIST
        #: Resolved, one at a time, when nothing is claimable.
        self.catching_up: list[asyncio.Future[None]] = EMPTY_LIST
        self._waiters: dict[str, deque[asyncio.Future[Entry]]] = EMPTY_DICT
        self._queue: list[int] = []
        self._claimable: dict[int, Entry] = {}
        #: None for a run that has no records yet.
        has_records = journal.outcomes or journal.issued or journal.earlier
        self.matcher = Matcher(journal, registry, vault) if has_records else None
        self.unclaimed = self.matcher.unclaimed if self.matcher else EMPTY_DICT
        for interrupt in (*journal.interrupts, *journal.branches):
            self._offer(interrupt)

    # Entries in.

    def accept(self, entry: Entry) -> None:
        """Take in an entry of this run that has been committed since the journal was made."""
        entry = self.journal.add(entry)
        if (call := self._calls.get(entry.key)) is not None:
            if call.open and self.journal.outcomes.get(entry.key) is entry:
                self._offer(entry)
        elif (kind := type(entry)) is kinds.Signal:
            self._offer_signal(entry.name)
        elif kind is kinds.Cancel:
            self._offer(entry)
        elif kind in (kinds.Reply, kinds.Fired) and SIDE in entry.key:
            self.side_outcomes += [entry]

    @property
    def has_news(self) -> bool:
        return bool(self._queue or self._held)

    def advance(self, commit: Commit) -> None:
        """Deliver all that is claimable, and then issue the calls that have no record."""
        root, loop = self.root, self.loop
        assert root is not None
        if self.replaying:
            logs.install()
        loop.driven = True
        if loop.ready and not loop.spinning:
            loop.run_until_idle()
        while not root.done() and self.divergence is None and loop.fault is None:
            if self._queue:
                if self._deliver(self._claimable.pop(heappop(self._queue))):
                    loop.run_until_idle()
            elif self.catching_up:
                if not (waiter := self.catching_up.pop(0)).done():
                    waiter.set_result(None)
                    loop.run_until_idle()
            elif not (self.unclaimed and self._reconcile(commit)):
                break
        loop.driven = False
        while self.unclaimed and root.done() and self._reconcile(commit):
            pass
        self.replaying = False
        if loop.prerequisites and any(call.acts for call in self._held):
            unawaited.check_prerequisites(loop)
        if loop.fault is not None:
            self._held = deque(call for call in self._held if not call.acts)
        # A handler's last calls leave with its end, which may yet be called off.
        if self.divergence is None and (self._held or self._after) and not root.done():
            self._issue(commit, False)

    def issue_the_rest(self, commit: Commit) -> None:
        if self._held_back:
            self._release_held_back()
        if self._held or self._after:
            self._issue(commit, True)

    @property
    def has_unissued(self) -> bool:
        return bool(self._held or self._after)

    @property
    def end_waits_for_a_thread(self) -> bool:
        """Whether to end now would overtake a step's thread: as cleanup, or by freeing a lock."""
        return any(
            self.cancelled or any(hold.index < step.index for hold in self.holds)
            for step in self.lingering
        )

    def thread_returned(self, call: Call) -> None:
        self.lingering.discard(call)
        self._release_held_back()

    def _release_held_back(self) -> None:
        self._held.extendleft(reversed(self._held_back))
        self._held_back.clear()

    def unclaimed_once(self) -> dict[str, str] | None:
        """The at-most-once steps of which an earlier attempt made a call that none has claimed.

        Each comes with what to do about a new call of it. None if the run has no such past.
        """
        journal = self.journal
        if not journal.earlier and journal.elsewhere is None:
            return None
        records = list(self.matcher.unclaimed_once()) if self.matcher else []
        if journal.elsewhere is not None:
            records += ((name, journal.elsewhere) for name in journal.elsewhere.steps)
        policies = ((name, journal.policy_for(record)) for name, record in records)
        return {name: policy for name, policy in policies if policy != "rerun"}

    def close(self) -> None:
        """Unwind the handler, and break the cycles that would leave the run to the collector."""
        if not self.loop.closed:
            self.loop.shut()
        for call in self._calls.values():
            call.waiter = call.write = call.variables = None
            if type(call) is Stop:
                call.target.stop = None
        self.root = None
        self._timers.clear()
        self.timed_out = bool
        self.unwinding.forget()

    def _offer(self, entry: Entry) -> None:
        if entry.seq not in self._claimable:
            self._claimable[entry.seq] = entry
            heappush(self._queue, entry.seq)

    def _offer_signal(self, name: str) -> None:
        if self._waiters.get(name) and (signals := self.journal.signals.get(name)):
            self._offer(signals[0])

    def _deliver(self, entry: Entry) -> bool:
        """Returns whether the handler took it."""
        kind = type(entry)
        if kind not in _UNASKED:
            call = self._calls[entry.key]
            call.open, call.settled_at, waiter = False, len(self._calls), call.waiter
            if not call.cancelled:
                self._stop_waiting(call)
                if kind is kinds.Fired:
                    self.unwinding.fired(call)
                if type(waiter) is Timer:
                    self._fire(waiter)
                elif type(call) is Stop:
                    self._end_stopped(call, entry)
                elif waiter is not None and not _is_done(waiter):
                    waiter.set_result(entry)
            call.waiter = call.payload = call.variables = call.arguments = None
        elif not self._deliver_unasked(entry):
            return False
        if self.drained:
            self.drained.clear()
        if entry.seq > self.horizon:
            self.horizon = entry.seq
            if entry.seq > self._known:
                self.replaying = False
        if entry.time > self.time:
            self.time = entry.time
            if (elapsed := (entry.time - self.started) / 1000) > self.loop.clock:
                self.loop.clock = elapsed
        return True

    def _deliver_unasked(self, entry: Entry) -> bool:
        if type(entry) is kinds.Signal:
            return self._deliver_signal(entry)
        if type(entry) is kinds.Cancel:
            self._deliver_cancel()
        elif type(entry) is kinds.Resume:
            self.resumes += 1
        else:
            self.branched += 1
            context: Any = self.loop.variables[current]
            context.reseed()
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
            self.mark("cancel", "", None, lambda commit: commit.cancel_children(self.run))
            self.root.cancel()

    # Calls, made by the handler through its context.

    def call(self, identity: str, name: str = "", key: str = "", kind: type[Call] = Call) -> Call:
        """Make a call. Only one with a name can diverge. `key` is for one that has been matched."""
        if self.loop.closed:
            self._refused += 1
            if self._refused <= REFUSALS:
                raise asyncio.CancelledError("this run is being unloaded")
            return Call("", name, 0)
        calls = self._calls
        if len(calls) >= RUN_RECORDS and kind is Call:
            raise LimitExceeded(
                f"The run {self.run} has made {RUN_RECORDS:,} durable calls, which is the limit. "
                "Use continue_as_new(), or split the work among child tasks."
            )
        if not key:
            count = self._counts[identity] = self._counts.get(identity, 0) + 1
            key = f"{identity}.{count}"
        call = calls[key] = kind(key, name, len(calls))
        if (error := sys.exception()) is not None:
            self.unwinding.called(call, error)
        journal = self.journal
        if (outcome := journal.outcomes.get(key)) is not None:
            call.recorded = True
            self._offer(outcome)
        elif (issue := journal.issued.get(key)) is not None and not isinstance(issue, kinds.Begun):
            call.recorded = True
        else:
            self._held.append(call)
        if self.unclaimed and self.matcher:
            self.matcher.claim(name, key)
        if key in journal.spare:
            self._after += [partial(self._note_claim, key, name)]
        return call

    def _note_claim(self, key: str, name: str, commit: Commit) -> None:
        commit.append(kinds.Claimed(self.run, key, name))
        outcome = self.journal.outcomes.get(key)
        if key in self.journal.copies and type(outcome) is kinds.Step:  # for the fork's readers
            commit.append(replace(outcome, seq=0, time=0, began=0))

    def mark(
        self,
        identity: str,
        name: str,
        value: str | bool | None,
        effect: Callable[[Commit], None] | None = None,
    ) -> Call:
        """Make a call that is only a `Mark`, and perhaps an effect."""
        call = self.call(identity)

        def write(commit: Commit) -> None:
            commit.append(kinds.Mark(self.run, call.key, name, value=value))
            if effect is not None:
                effect(commit)

        call.write = write
        return call

    def expect(self, call: Call, what: str | None = None) -> asyncio.Future[Entry]:
        """The future of a call's outcome. `what` describes the wait, unless it is work."""
        future = call.waiter = asyncio.Future(loop=self.loop)
        self._start_waiting(call, what)
        return future

    def expect_step(self, call: Call) -> asyncio.Future[Entry]:
        if not self.rules.waits_for_cancelled_steps:
            return self.expect(call)
        self.loop.making_future = True
        future = call.waiter = _StepFuture(loop=self.loop)
        future.call = call
        self.working += 1
        return future

    def stop(self, call: Call, message: Any) -> None:
        """The await of this step has been cancelled."""
        if call.stop is None:
            call.cancelled, call.settled_at = True, len(self._calls)
            stop: Any = self.call(STOP + call.key, kind=Stop)
            stop.target, stop.message = call, message
            self.stopping |= {stop}
            call.stop, stop.waiter, call.waiter = stop, call.waiter, None
        else:
            self.to_stop += [call]  # as in asyncio, a second cancel interrupts the unwinding
            if self.cancelled:  # which no cancel scope may take for its own
                call.stop.message = None

    def _end_stopped(self, stop: Stop, record: Entry) -> None:
        self.stopping.discard(stop)
        self._release_held_back()
        outcome = self.journal.outcomes.get(stop.target.key)
        if isinstance(record, kinds.Stopped) and record.absorbed and outcome is not None:
            stop.absorbed = True
            stop.waiter.set_result(outcome)
        else:
            asyncio.Future.cancel(stop.waiter, stop.message)

    def abandon(self, call: Call, undo: Callable[[Commit], None] | None = None) -> None:
        """The handler no longer waits for this call. It still claims its record."""
        if call.cancelled or not call.open or self.loop.closed:
            return
        call.cancelled, call.settled_at = True, len(self._calls)
        self._stop_waiting(call)
        if call.key in self.journal.outcomes:
            return
        if call.step is not None:
            self.to_stop += [call]
        elif undo is not None:
            self._after += [undo]

    def gave_up(self, wait: Call) -> None:
        """Tell readers that a wait for a signal is over. Replay makes no use of this record."""
        if not (self.replaying or self.cancelled or self.loop.closed):
            mark = kinds.Mark(self.run, f"{wait.key}{SIDE}left", value="left")

            def write(commit: Commit) -> None:
                commit.append(mark)

            self._after += [write]

    def _start_waiting(self, call: Call, what: str | None) -> None:
        if what is None:
            self.working += 1
        else:
            self.waits |= {call.key: what}

    def _stop_waiting(self, call: Call) -> None:
        if call.waiter is not None and self.waits.pop(call.key, None) is None:
            self.working -= 1

    def next_signal(self, name: str) -> asyncio.Future[Entry]:
        future: asyncio.Future[Entry] = asyncio.Future(loop=self.loop)
        if name not in self._waiters:
            self._waiters |= {name: deque()}
        waiters = self._waiters[name]
        while waiters and waiters[0].done():
            waiters.popleft()
        waiters.append(future)
        self._offer_signal(name)
        return future

    def next_issue(self, identity: str) -> Entry | None:
        """The record that the next mark or command with this identity would claim."""
        return self.journal.issued.get(f"{identity}.{self._counts.get(identity, 0) + 1}")

    def has_gone_further(self) -> bool:
        """Whether there is a record that the handler, having come this far, has yet to ask for."""
        records = (*self.journal.outcomes.items(), *self.journal.issued.items())
        return any(
            key not in self._calls
            and SIDE not in key
            and entry.seq > self.horizon
            and key not in self.journal.spare
            for key, entry in records
        )

    def describe_waits(self) -> str:
        return waiting.describe(self.waits)

    def calls(self) -> list[Call]:
        return list(self._calls.values())

    # Timers, made by the loop.

    def arm(self, timer: Timer, delay: float) -> None:
        span = milliseconds(delay)
        call = timer.call = self.timer(f"t{span}", span, False, f"a timer of {span / 1000:g} s")
        call.waiter = timer
        self._start_waiting(call, call.label)
        timer.millisecond = round(timer.when() * 1000)
        if self.rules.fires_timers_together:
            if timer.millisecond not in self._timers:
                self._timers |= {timer.millisecond: {}}
            self._timers[timer.millisecond][id(timer)] = timer

    def _fire(self, due: Timer) -> None:
        for timer in sorted(self._timers.pop(due.millisecond, {0: due}).values(), key=Timer.when):
            if timer is not due:
                self.drop_timer(timer.call)
            self.loop.fire(timer)

    def timer(self, identity: str, span: int, absolute: bool, shown: str) -> Call:
        call = self.call(identity, "sleep")

        def write(commit: Commit) -> None:
            if not call.cancelled:
                commit.append(kinds.Timer(self.run, call.key, "sleep", span=span, shown=shown))
                commit.arm(self.run, call.key, span, absolute)
                call.recorded = True

        call.write, call.label = write, shown
        return call

    def disarm(self, timer: Timer) -> None:
        together = self._timers.get(timer.millisecond)
        if together and together.pop(id(timer), None) and not together:
            del self._timers[timer.millisecond]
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
            if (self.lingering or self.stopping) and not everything and self._overtakes(call):
                self._held_back += [call]
            elif call.write is not None:
                call.write(commit)
                call.write = None
            elif type(call) is Stop:
                self.to_stop += [call.target]
            elif call.step is not None and not call.cancelled:
                self.to_start.append(call)
        if self._after and not held:
            after, self._after = self._after, EMPTY_LIST
            for effect in after:
                effect(commit)

    def _overtakes(self, call: Call) -> bool:
        """Whether it is a lock's release or a cleanup, while a step before it is still stopping.

        `gather` raises before its other steps have stopped, and a thread cannot be stopped at all.
        """
        steps = (*self.lingering, *(stop.target for stop in self.stopping))
        if (hold := call.releases) is not None:
            return any(hold.index < step.index < call.index for step in steps)
        if not call.name or call.name == "sleep":
            return False
        if self.cancelled or self.timed_out():
            return True
        return call.handling and any(stop.index < call.index for stop in self.stopping)

    def _reconcile(self, commit: Commit) -> bool:
        """Look for a divergence. Returns whether a call was given an old record instead."""
        assert self.matcher is not None
        for call in self._held:
            settled = call.adopted or not call.name or call.stand_in is not None
            if settled or (old := self.matcher.candidate(call)) is None:
                continue
            policy = self.journal.policy_for(old)
            if policy == "park":
                self.divergence = divergence(
                    self._vault, call, old, old.key in self.journal.earlier
                )
                return False
            # An earlier attempt's child is taken over, if it can be, as the call is made.
            if policy == "keep" and self.journal.children.get(old.key) is not old:
                self.matcher.claim(old.name, old.key)
                self._adopt(call, old, commit)
                return True
        return False

    def _adopt(self, call: Call, old: Entry, commit: Commit) -> None:
        self.journal.alias(old.key, call.key, call.name)
        commit.append(kinds.Alias(self.run, call.key, call.name, old_key=old.key))
        if (outcome := self.journal.outcomes.get(call.key)) is not None:
            self._offer(outcome)
        # A step that had only begun is handed out, to be given its unknown outcome.
        call.adopted = outcome is not None or call.step is None
