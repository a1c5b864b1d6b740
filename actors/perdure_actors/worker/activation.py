"""An actor while a worker owns it: its slot, and when to let the actor go."""

import asyncio
import logging
from contextvars import Context
from typing import Any

from perdure_actors.api.system_actors import is_system_actor
from perdure_actors.model import propagation
from perdure_actors.model.hooks import RunInfo
from perdure_actors.replay.execution import Execution, sealed_failure
from perdure_actors.worker.committer import Committer, Owner, unfollowable
from perdure_actors.worker.dispatcher import Dispatcher
from perdure_actors.worker.failure_log import log_failure
from perdure_actors.worker.in_flight import InFlight
from perdure_actors.worker.interfaces import Host
from perdure_actors.worker.slots import Slot
from perdure_actors.worker.trials import Trial
from perdure_streams.errors import LimitExceeded, Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.constants import PHASE_FAILED
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.limits import CRASHES_TO_THIN
from perdure_streams.store.operations.fleet import Lease

log = logging.getLogger("perdure")

# An actor with nothing to do is kept for a while, and longer the more it cost to load.
LINGER_SECONDS, LINGER_FACTOR, LONGEST_LINGER = 1.0, 100, 300.0
# With this many more actors than slots it is kept for less, which bounds a worker's memory.
CROWD, CROWDED_DIVISOR = 512, 10
# One that is never idle is let go now and then, so that new workers get a share.
TENURE_LINGERS = 3
# While another project's work waits for its slot, that is after this long.
RIVALLED_SECONDS = 0.1
_TURNING_POINTS = frozenset({kinds.Start, kinds.End, kinds.Continue, kinds.Parked})


class Activation(Owner):
    """One lease of one actor. It joins a committer, a dispatcher and the steps in flight."""

    __slots__ = (
        "_since", "_timer", "attempts", "barrier", "committer", "dispatcher", "lease", "scheduled",
        "slot", "suspect", "trial", "worker",
    )  # fmt: skip

    def __init__(self, worker: Host, partition: int, lease: Lease) -> None:
        self.worker, self.lease = worker, lease
        self.committer = Committer(worker.store, partition, lease, self)
        # System actors need no slot: the steps that fill the slots may be waiting for one of them.
        service = is_system_actor(lease.address)
        self.slot = Slot(worker.slots, 0 if service else 1)
        #: Its place among the suspects, if workers keep dying while they hold it.
        self.trial: Trial | None = None
        if lease.crashes >= CRASHES_TO_THIN and not service:
            self.trial = Trial(worker.trials, lease.crashes, lease.lasted / 1000, self._outlived)
        self.attempts = InFlight()
        #: Steps wait for this commit: it holds something that their arguments may depend on.
        self.barrier = 0
        self.scheduled = False
        #: Whether a worker died holding it, and it has made no progress since.
        self.suspect = lease.crashes > 0
        self.dispatcher = Dispatcher(self)
        self._since = worker.loop.time()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def execution(self) -> Execution | None:
        return self.dispatcher.execution

    def wake(self) -> None:
        if not self.scheduled:
            self.scheduled = True
            self.worker.schedule(self)

    def take_slot(self) -> bool:
        """Whether it has a slot. If not, it is woken when it gets one."""
        if self.slot.held:
            return True
        if self.trial is not None and not self.trial.may_run:
            return self.trial.take(self.wake)
        return self.slot.take(self.wake)

    def _outlived(self) -> None:
        self.committer.commit.outlived()
        self.wake()

    def wake_from_thread(self) -> None:
        self.worker.loop.call_soon_threadsafe(self.wake)

    def tick(self) -> None:
        """Do all that can be done now. It runs in a plain callback of the worker's loop."""
        self.scheduled = False
        committer = self.committer
        if not committer.closing and committer.loaded:
            try:
                self.dispatcher.work()
            except Unreadable as error:
                self.damaged(error)
            except Exception as error:
                # Only this actor suffers. Most likely its records are not what perdure wrote.
                log.exception("Cannot carry on with the actor %r.", committer.address)
                if not committer.closing:
                    self.damaged(unfollowable(error))
        if committer.closing:
            self._stand_down()
            return
        if committer.loaded:
            self._rest()
        if committer.commit.children and not committer.is_under_way:
            self.worker.claim_children(committer)
        committer.flush()

    def _stand_down(self) -> None:
        """The lease is ending. The slot is kept for as long as a step still runs."""
        if self.dispatcher.execution is not None or self.attempts.live or self.attempts.nested:
            self.dispatcher.drop()
        if not self.attempts.running:
            self.slot.leave()
            if self.trial is not None:
                self.trial.leave()

    def step_ended(self, recorded: bool) -> None:
        # An outcome needs only to go out: its answer is the next thing to act on.
        if recorded and self.committer.commit.entries and not self.committer.closing:
            self.committer.flush()
        else:
            self.wake()

    def made_progress(self) -> None:
        if self.suspect:
            self.suspect = False
            self.committer.commit.progress()
            if self.trial is not None:
                self.trial.leave()
                self.trial = None

    # Letting go.

    def keep_if_admitted(self) -> None:
        """The worker was idle when it made its offer, and may have filled up since."""
        if not self.slot.held and not self.committer.closing:
            self.committer.commit.decline()
            self.release(again=True)

    def _rest(self) -> None:
        """Give up the slot, and in time the actor, if there is nothing to do but wait."""
        committer, attempts = self.committer, self.attempts
        if attempts.running or (
            attempts.starting and not self.worker.draining and not attempts.without_slot
        ):
            return
        if self.worker.draining:
            if committer.settled:
                self._tidy_and_release(again=self.dispatcher.has_work)
            return
        if attempts.without_slot:
            if self.take_slot():
                attempts.admitted()
                return
        elif (
            not committer.settled
            or attempts.starting
            or (
                self.dispatcher.execution is None
                and committer.has_unread_mail
                and not committer.actor_log.mailbox
            )
        ):
            return
        elif not self.slot.waiting:
            if self.suspect and not self.dispatcher.has_work:
                self.made_progress()
            self.slot.leave()
        # One that has yet to run was chosen by the server, and has lent its slot while it loaded.
        wants_more = self.slot.waiting and self.dispatcher.has_run
        if wants_more and committer.settled and self._may_leave and self._has_rival:
            self._let_go()  # the server's lines decide who is next
        elif self._timer is None:
            self._timer = self.worker.loop.call_later(self._linger(), self._expire)

    @property
    def overstayed(self) -> bool:
        tenure = self.dispatcher.active_at - self._since
        if tenure > RIVALLED_SECONDS and not self.worker.slots.room and self._has_rival:
            return True
        lingers = tenure / TENURE_LINGERS
        return lingers > LINGER_SECONDS / CROWDED_DIVISOR and lingers > self._linger()

    @property
    def _options(self) -> dict[str, Any]:
        """Those of the run that it is busy with, or else of the next."""
        if (execution := self.dispatcher.execution) is not None:
            return execution.info.options
        mail = self.committer.actor_log.next_mail() if self.committer.loaded else None
        return getattr(mail, "options", None) or {}

    @property
    def project(self) -> str:
        project: str = self._options.get("project", "")
        return project

    @property
    def takes_a_slot(self) -> bool:
        return self.slot.held and self.slot.weight > 0

    @property
    def _has_rival(self) -> bool:
        """Whether work waits on the server that may be due for a slot before this actor."""
        priority = self._options.get("priority", 0)
        return self.slot.weight > 0 and self.worker.has_rival(self.project, priority)

    @property
    def _may_leave(self) -> bool:
        attempts = self.attempts
        # The next owner would begin a fetch again, and be no quicker.
        busy = attempts.running or attempts.starting or self.dispatcher.is_fetching
        return not (self.committer.closing or busy or self.trial)

    def _linger(self) -> float:
        worker = self.worker
        crowded = len(worker.activations) > worker.slots.size + CROWD
        linger = LINGER_SECONDS + LINGER_FACTOR * self.dispatcher.reload_seconds
        return min(linger / CROWDED_DIVISOR if crowded else linger, LONGEST_LINGER)

    def _expire(self) -> None:
        self._timer = None
        committer = self.committer
        if not self._may_leave:
            return
        remaining = self.dispatcher.active_at + self._linger() - self.worker.loop.time()
        if remaining > 0.001 or self.scheduled or not committer.settled:
            self._timer = self.worker.loop.call_later(max(remaining, 0.05), self._expire)
        else:
            self._let_go()

    def _let_go(self) -> None:
        execution, again = self.dispatcher.execution, self.dispatcher.has_work
        if execution is not None and not again and execution.fails_if_unloaded():
            self.wake()
            return
        if self.attempts.without_slot and self.attempts.has_permit:
            self.committer.commit.has_permit()
        self._tidy_and_release(again)

    def _tidy_and_release(self, again: bool) -> None:
        state, between_turns = self.dispatcher.state, self.dispatcher.execution is None
        if between_turns:
            state.trim_before_release()
        self.release(again=again, forget=between_turns and state.is_forgettable)

    def stalled(self) -> None:
        """Its slot goes to actors that are wholly in Redis, and its lease is not worth a wait."""
        if not self.attempts.running and not self.attempts.starting:
            self.slot.leave()
            if self.worker.draining and not self.committer.loaded and not self.committer.closing:
                self.release(again=True)

    def damaged(self, error: Unreadable) -> None:
        """The stream itself cannot be read, so there is no telling whose turn it is."""
        vault = self.worker.store.vault
        reason = vault.seal_as_text(str(error))
        log.error("The actor %r is parked: %s", self.committer.address, vault.show_note(reason))
        self.dispatcher.drop()  # nothing that it has read may go into the last commit
        self.committer.commit = Commit()
        self.committer.commit.quarantine(reason)
        self.release()

    def refused(self, commit: Commit, error: LimitExceeded) -> None:
        """Nothing of that commit was written. Its largest part is to blame."""
        size, run = commit.largest_part()
        self.dispatcher.drop()
        if run is None:
            self.worker.refused_snapshot = min(size, self.worker.refused_snapshot)
            self.worker.complain(f"Loading will be slow, as a snapshot was not stored. {error}")
        elif _drop_arguments(commit, size):
            self.committer.commit = commit
            self.release(again=True)
            return
        elif (step := _step_to_blame(commit, size)) is not None:
            # The step has failed, which its handler can catch, and clean up after.
            step.ok, step.payload = False, sealed_failure(self.worker.store.vault, error)
            self.committer.commit.append(step)
            self.release(again=True)
            return
        else:
            self.dispatcher.fail(run, error)
        self.release(again=not (self.dispatcher.is_task and self.committer.commit.entries))

    def release(self, queue: str = "", again: bool = False, forget: bool = False) -> None:
        if self.dispatcher.execution is not None:
            self.committer.commit.reached(self.dispatcher.execution.replay.horizon)
        elif not again:
            self.worker.offer(self.committer, self.slot.weight if self.slot.held else 0)
        self.committer.release(queue, again, forget)
        self._stand_down()

    # What the committer reports.

    def landed(self, entries: list[Entry]) -> None:
        runs, worker = self.dispatcher.runs, self.worker
        for entry in entries:
            if (run := runs.get(entry.run)) is not None:
                for hook in worker.hooks.committed:  # not through `call_hooks`, which costs more
                    try:
                        hook(run, entry)
                    except Exception as error:
                        worker.hook_failed(hook, error)
            if type(entry) in _TURNING_POINTS:
                self._turned(run, entry)

    def _turned(self, run: RunInfo | None, entry: Entry) -> None:
        hooks, vault = self.worker.hooks, self.worker.store.vault
        if (hooks.run_started or hooks.run_ended) and run is not None and run.of_app:
            self._tell_of_start_or_end(run, entry)
        if type(entry) is kinds.End:
            self.dispatcher.runs.pop(entry.run, None)
            if entry.name == PHASE_FAILED:
                self._variables_of(run).run(log_failure, vault, entry, run)
        elif type(entry) is kinds.Parked:
            log.warning("The run %r is parked. %s", entry.run, vault.show_note(entry.reason))

    def streamed(self) -> None:
        if self.attempts.running > self.attempts.lingering:
            self.committer.flush()  # that step's end will wake it
        else:
            self.wake()

    def followed(self) -> None:
        """A reader has come, who should not wait for text that was gathered while nobody read."""
        self.committer.followed = True
        for attempt in self.attempts.live.values():
            attempt.flush()

    def _variables_of(self, run: RunInfo | None) -> Context:
        """Those that its caller propagated, such as a request's id for the log."""
        variables, worker = Context(), self.worker
        if run is not None and propagation.OPTION in run.options:
            variables.run(worker.registry.propagation.restore, run.options, worker.store.vault)
        return variables

    def _tell_of_start_or_end(self, run: RunInfo, entry: Entry) -> None:
        worker, ends = self.worker, isinstance(entry, (kinds.End, kinds.Continue))
        if isinstance(entry, kinds.Start) or (ends and run.instant):
            self._variables_of(run).run(worker.call_hooks, worker.hooks.run_started, run)
        if ends:
            phase = entry.name if isinstance(entry, kinds.End) else "continued"
            self._variables_of(run).run(worker.call_hooks, worker.hooks.run_ended, run, phase)

    def lost(self, fenced: bool) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._stand_down()
        at_cap = 0 < self.dispatcher.seat_asked == self.committer.answered_to
        self.worker.forget(self, fenced and not at_cap)
        if not fenced:
            self.dispatcher.detach()


def _drop_arguments(commit: Commit, size: int) -> bool:
    """If a step's arguments are the commit's largest part, leave them out: they fail no step."""
    for entry in commit.entries:
        if type(entry) is kinds.Arguments and len(entry.payload) + len(entry.head()) == size:
            was_whole, entry.payload = bool(entry.payload), b""
            return was_whole
    return False


def _step_to_blame(commit: Commit, size: int) -> kinds.Step | None:
    """The step whose result is the commit's largest part, if its run's start is on record."""
    if any(isinstance(entry, (kinds.Start, kinds.End)) for entry in commit.entries):
        return None
    steps = (entry for entry in commit.entries if isinstance(entry, kinds.Step))
    return next((step for step in steps if 2 * len(step.payload) > size), None)
