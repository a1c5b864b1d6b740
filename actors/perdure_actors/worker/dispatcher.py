"""Whose turn it is in an actor: taking mail, driving its run, and ending or parking that."""

from itertools import islice

from perdure_actors.model.definitions import Definition
from perdure_actors.model.hooks import RunInfo
from perdure_actors.model.messages import refusal
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_actors.model.side_queues import PINNED, Resting
from perdure_actors.replay.execution import Execution, sealed_failure, write_end
from perdure_actors.replay.journal import Journal
from perdure_actors.replay.live_state import NewerState
from perdure_actors.worker.attempts import StepRunner, record_stop
from perdure_actors.worker.earlier import EarlierRecords
from perdure_actors.worker.interfaces import Holder
from perdure_actors.worker.state_keeper import StateKeeper
from perdure_actors.worker.takes import Takes
from perdure_streams.errors import PerdureError
from perdure_streams.process import clock
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.constants import (
    PHASE_CANCELLED,
    PHASE_FAILED,
    PHASE_RUNNING,
    PHASE_WAITING,
    REFUSED_COMPENSATED,
    REFUSED_EXPIRED,
    REFUSED_STALE,
)
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.limits import CRASHES_TO_PARK, CRASHES_TO_THIN, MIB

# More than is ever shown, so that the sanitizer sees what follows the point where it cuts.
REASON_CHARS = 10_000
# Runs that need no step are committed together, up to these bounds.
COMMIT_ENTRIES, COMMIT_BYTES = 256, 4 * MIB
RECORD_SECONDS = 20e-6  # to load and replay one
ON_TRIAL = "its turn among the runs of a worker that died, one of which may have killed it"


class Dispatcher:
    """Gives an actor's mail its turns, one `Execution` at a time."""

    __slots__ = (
        "_activation", "_closing", "_cost", "_earlier", "_fed", "_leaving", "_phase", "_records",
        "_takes", "_trial", "_version", "active_at", "attempts", "committer", "execution",
        "has_run", "is_task", "lease", "runs", "seat_asked", "state", "worker",
    )  # fmt: skip

    def __init__(self, activation: Holder) -> None:
        self._activation = activation
        self.worker, self.lease = activation.worker, activation.lease
        self.committer, self.attempts = activation.committer, activation.attempts
        self.is_task = self.lease.address[0] == "/"
        self.execution: Execution | None = None
        #: The runs begun here whose ends are not yet committed.
        self.runs: dict[str, RunInfo] = {}
        #: Whether a handler has run under this lease, and when one last did.
        self.has_run = False
        self.active_at = self.worker.loop.time()
        self._cost = 0.0  # the most seconds that beginning a turn has taken
        self._trial = 0
        #: The last commit whose answer may be that the run's project is at its cap.
        self.seat_asked = 0
        self.state = StateKeeper(self.worker, self.committer, self.is_task)
        self._records: list[Entry] = []
        self._fed = 0
        self._earlier: EarlierRecords | None = None
        self._phase: tuple[str, str] | None = None
        #: The commit that held back signals to the run that is ending, if one has.
        self._closing = 0
        #: Whether to let go of the actor before another turn, once no thread is left running.
        self._leaving = False
        self._takes: Takes | None = None
        self._version: str | None = None

    @property
    def has_work(self) -> bool:
        execution = self.execution
        if execution is None:
            committer = self.committer
            return committer.actor_log.next_mail() is not None or committer.has_unread_mail
        return (
            execution.replay.has_news
            or execution.replay.working > len(self.attempts.waits)
            or execution.done
            or (self._takes is not None and self._takes.has_work)
        )

    @property
    def is_fetching(self) -> bool:
        """Whether it is reading what a resumed run had recorded."""
        return self._earlier is not None and self._earlier.entries is None

    @property
    def reload_seconds(self) -> float:
        """Roughly what it would cost another owner to get to where this one is."""
        return max(self._cost, RECORD_SECONDS * len(self._records))

    def drop(self) -> None:
        execution, self.execution = self.execution, None
        self.attempts.execution_over()
        self._takes = None
        if execution is not None:
            self.worker.loop.call_soon(execution.unload)

    def detach(self) -> None:
        """Break the cycle that would leave each finished task and its records to the collector."""
        del self._activation

    def work(self) -> None:
        """Begin, drive and end turns until there is something to wait for."""
        committer, actor_log = self.committer, self.committer.actor_log
        if actor_log.overtaken:
            committer.commit = Commit()
            self._activation.release(again=True)
            return
        if actor_log.cancels:
            self._cancel_queued()
        while (
            not committer.closing
            and (self.execution is not None or self._begin())
            and self._drive()
        ):
            pass
        if not committer.closing and actor_log.mail_through < actor_log.seen:
            committer.top_up_mail()

    # Beginning a turn.

    def _begin(self) -> bool:
        committer, actor_log = self.committer, self.committer.actor_log
        commit = committer.commit
        if self.attempts.lingering:  # nothing may overtake a thread of the last run
            return False
        if self._leaving:
            self._activation.release(again=not self.is_task)
            return False
        if len(commit.entries) >= COMMIT_ENTRIES or commit.size >= COMMIT_BYTES:
            return False
        trimming = self.state.trimming
        wanted = actor_log.wants_snapshot or (trimming and trimming.is_due(actor_log))
        if wanted and not self.state.snapshot():
            return False
        mail = actor_log.next_mail()
        if mail is None or self.worker.draining:
            return False
        if not self._activation.slot.held and not self._activation.take_slot():
            trial = self._activation.trial
            if trial and not trial.may_run and self._phase is None and self.lease.active:
                self._phase = (PHASE_WAITING, ON_TRIAL)
                commit.await_trial(self.lease.active, ON_TRIAL)
            return False
        if self._activation.suspect and not self._on_trial():
            return False
        earlier = (
            self._earlier_records(mail, stretch) if (stretch := actor_log.lacking(mail)) else ()
        )
        if earlier is None:
            return False
        began = clock.monotonic()
        records = actor_log.records.setdefault(mail.run, [])
        journal = actor_log.journal(mail, earlier)
        definition = self._admit(mail, journal)
        if definition is None:
            return not committer.closing and self._begin()
        try:
            self._start(mail, definition, journal)
        except NewerState as newer:
            self._lacks(mail, journal, newer.version, f"the newer version of {definition.name}")
        except PerdureError as error:
            self._park(mail.run, str(error))
        else:
            self._records, self._fed = records, len(records)
            if journal.start is not None:
                self._drive_replay()
            self._cost = max(self._cost, clock.monotonic() - began)
        return not committer.closing

    def _on_trial(self) -> bool:
        """Whether the server knows that it is running, so that another death counts against it."""
        if self.lease.crashes >= CRASHES_TO_THIN and not self._trial:
            self._trial = self.committer.building
            self.committer.commit.trial()
        if self.committer.answered_to < self._trial:
            return False
        if self._activation.trial is not None:
            self._activation.trial.began()
        return True

    def _earlier_records(self, mail: Entry, stretch: tuple[int, int]) -> list[Entry] | None:
        """What the actor log lacks of a run's records, or None while that is being fetched."""
        if self._earlier is None or self._earlier.mail.seq != mail.seq:
            self._earlier, store = EarlierRecords(mail), self.worker.store
            store.spawn(self._earlier.fetch, store, self.committer, stretch, self._activation.wake)
        return self._earlier.entries

    def _admit(self, mail: Entry, journal: Journal) -> Definition | None:
        """The code for this mail, if it is to run here and now. Otherwise this deals with it."""
        worker = self.worker
        if journal.message is None:
            self._refuse(mail, REFUSED_EXPIRED)
            return None
        name, options = journal.message.name, journal.message.options
        queue = options.get("queue", DEFAULT_QUEUE) if options else DEFAULT_QUEUE
        definition = worker.registry.find(name)
        crashed = self._activation.suspect and self.lease.crashes >= CRASHES_TO_PARK
        if (journal.parked or crashed) and journal.cancelled:
            self._end_unrun(mail.run, self.committer.actor_log.take_mail().seq, "all")
        elif journal.parked:
            self._activation.release()
        elif queue not in worker.queues:
            self._activation.release(queue=queue, again=True)
        elif journal.version and journal.version != worker.registry.version:
            needs = f"the version {journal.version}"
            self._hand_back(mail, Resting(queue, PINNED + journal.version, 0), needs, False)
        elif self.has_run and queue in worker.outdated and not journal.version:
            self._activation.release(queue=queue, again=True)
        elif definition is None or (definition.actor is None) != self.is_task:
            self._lacks(mail, journal, 0 if self.is_task else 1, name)
        elif self.state.live is not None and self.state.live.kind is not definition.actor:
            self._activation.release(again=True)  # its class has been declared anew
        elif crashed:
            worker.trials.pardon()
            self._park(
                mail.run,
                "Its worker died again and again before it made progress, the last times with no "
                "other suspect running. Find what in it kills the process, then resume it.",
            )
        elif journal.compensated:
            self._refuse(mail, REFUSED_COMPENSATED)
        elif type(mail) is kinds.Resume and self.state.is_stale(mail, journal, definition):
            self._refuse(mail, REFUSED_STALE)
        else:
            return definition
        return None

    def _refuse(self, mail: Entry, status: str) -> None:
        vault = self.worker.store.vault
        payload = sealed_failure(vault, refusal(status, mail.run, b"", vault))
        write_end(
            self.committer.commit,
            mail.run,
            self.committer.actor_log.take_mail().seq,
            PHASE_FAILED,
            payload,
        )

    def fail(self, run: str, error: PerdureError) -> None:
        """End a run that has begun here, without its code. A resume goes on from its records."""
        if run in self.runs:
            payload = sealed_failure(self.worker.store.vault, error)
            write_end(self.committer.commit, run, self.runs[run].mail, PHASE_FAILED, payload)

    def _start(self, mail: Entry, definition: Definition, journal: Journal) -> None:
        committer, worker = self.committer, self.worker
        actor_log, vault = committer.actor_log, worker.store.vault
        if definition.actor is not None and self.state.prepare(mail, definition, journal):
            self._activation.barrier = committer.building
        fetched = self._earlier if self._earlier and self._earlier.mail.seq == mail.seq else None
        known = self.lease.seen if mail.run == self.lease.active else 0
        execution = self.execution = Execution(
            worker.registry, vault, definition, committer.address, committer.incarnation, mail,
            journal, self.state.live, committer.batcher.now(), actor_log.seen, known,
            fetched.children if fetched else None,
        )  # fmt: skip
        execution.replay.loop.on_fault = self._activation.wake_from_thread
        actor_log.take_mail()
        self.has_run = True
        self.runs[mail.run], self.state.compact = execution.info, definition.compact
        self._phase, self._earlier, self._closing, self._version = None, None, 0, journal.version

    def _drive_replay(self) -> None:
        assert self.execution is not None
        journal, info = self.execution.replay.journal, self.execution.info
        if self.worker.hooks.replayed:
            steps = sum(isinstance(entry, kinds.Step) for entry in journal.outcomes.values())
            usage = [entry for entry in journal.usage if entry.key in journal.outcomes]
            restarted = info.resumed and journal.last_own < self.execution.mail.seq
            recovering = self._activation.suspect or restarted
            self.worker.call_hooks(self.worker.hooks.replayed, info, steps, usage, recovering)
        if not self.execution.forced:
            self.execution.advance(self.committer.commit)

    # Driving it.

    def _drive(self) -> bool:
        """Returns whether the turn is over."""
        execution, committer, records = self.execution, self.committer, self._records
        assert execution is not None
        replay = execution.replay
        if self._fed < len(records):
            for entry in records[self._fed :]:
                replay.accept(entry)
            self._fed = len(records)
            if replay.side_outcomes:
                self.attempts.wake_waiting(replay.side_outcomes)
        if replay.journal.interrupts and execution.forced:
            self.drop()
            self._end_unrun(execution.info.id, execution.mail.seq, "force")
            self._activation.release(again=not self.is_task)
            return False
        if replay.journal.version != self._version:  # it has been moved
            if not self.attempts.starting:
                self._activation.release(again=True)
            return False
        done = execution.done
        if (execution.unstarted or replay.has_news) and not done:
            if not self._activation.slot.held and not self._activation.take_slot():
                return False
            execution.advance(committer.commit)
            self.active_at, done = self.worker.loop.time(), execution.done
        if replay.divergence is not None:
            self._park(execution.info.id, replay.divergence)
            return False
        if done:
            return self._finish(execution)
        if replay.unsettled:
            replay.unsettled = replay.has_news  # what is unsettled may not have left yet
            if committer.commit or not committer.settled:
                self._activation.barrier = committer.building
        if replay.to_stop:
            self._stop_steps(execution)
        for call in replay.to_start:
            if not call.cancelled:
                self.attempts.live[call.key] = StepRunner(self._activation, execution, call)
        replay.to_start.clear()
        if execution.context.inbox is not None:
            self._takes = self._takes or Takes(committer, execution)
            self._takes.serve()
        self._report(execution)
        return False

    def _stop_steps(self, execution: Execution) -> None:
        replay = execution.replay
        for call in replay.to_stop:
            if (attempt := self.attempts.live.get(call.key)) is not None:
                attempt.stop()
            else:
                # It may have been in line at a limit when the run was unloaded.
                for key in replay.journal.side_holds.get(call.key, ()):
                    self.committer.commit.run_finalizer(execution.info.id, key, True)
                record_stop(self.committer.commit, execution.info.id, call, absorbed=False)
        replay.to_stop.clear()

    def _report(self, execution: Execution) -> None:
        replay, attempts = execution.replay, self.attempts
        if self.committer.batcher.memory_full and attempts.starting and not attempts.running:
            phase = (PHASE_WAITING, "room in the server's memory, which is full")
        elif replay.working > len(attempts.waits):
            phase = (PHASE_RUNNING, "")
        else:
            waits = [*dict.fromkeys(islice(attempts.waits.values(), 3)), replay.describe_waits()]
            phase = (
                PHASE_WAITING,
                ", ".join(filter(None, waits)) or "a cancel: nothing else can wake it",
            )
        if phase != self._phase:
            if phase[0] == PHASE_RUNNING and (project := execution.info.project) is not None:
                self._await_seat(project)
            self._set_phase(execution, phase)

    def _await_seat(self, project: str) -> None:
        """Under a project's cap, the server may answer a run's going on by taking it away."""
        settings = self.worker.client.project_settings.known(project)
        if settings is None or settings.concurrency:
            self._activation.barrier = self.seat_asked = self.committer.building
            if self.attempts.has_permit:
                self.committer.commit.has_permit()

    def _set_phase(self, execution: Execution, phase: tuple[str, str]) -> None:
        if phase != self._phase:
            self._phase = phase
            self.committer.commit.phase(execution.info.id, *phase)

    def _finish(self, execution: Execution) -> bool:
        committer, attempts = self.committer, self.attempts
        if attempts.live:
            attempts.stop_all()
        if self._takes is not None and self._takes.in_flight:
            return False
        # Steps that are left unwind first. A thread cannot, but must keep its permits and locks.
        if attempts.running and (
            attempts.running > attempts.lingering
            or attempts.holding
            or execution.replay.end_waits_for_a_thread
        ):
            self._set_phase(execution, (PHASE_RUNNING, ""))
            return False
        if (
            execution.replay.drained
            and execution.ends_on_a_drain
            and not self._no_signal_missed(execution)
        ):
            return False
        self.execution = self._takes = None
        if attempts.nested:
            attempts.execution_over()
        intact = execution.end(committer.commit, committer.actor_log.seen)
        self._activation.barrier = committer.building
        if self._activation.suspect:
            self._activation.made_progress()
        last = committer.commit.entries[-1]
        if not isinstance(last, kinds.End):  # it continues as new
            return True
        if last.patch or execution.context.commits:
            committer.actor_log.changed_at = committer.actor_log.seen + 1
        overstayed = committer.actor_log.mailbox and self._activation.overstayed
        self._leaving = bool(self.is_task or not intact or overstayed)
        return True

    def _no_signal_missed(self, execution: Execution) -> bool:
        """Hold back new signals, and see whether any came after the handler's last drain.

        If so its end is called off, and it is replayed with a drain that has them.
        """
        committer = self.committer
        if not self._closing:
            self._closing = committer.building
            self._set_phase(execution, (PHASE_RUNNING, ""))
            committer.commit.closing(execution.info.id)
        if committer.answered_to < self._closing or not committer.settled:
            return False
        if missed := execution.missed_signals(committer.actor_log.seen):
            for record in missed:
                committer.commit.append(record)
            self._activation.release(again=True)
        return not missed

    def _cancel_queued(self) -> None:
        """End runs that were cancelled before their turn, however long that is in coming."""
        actor_log = self.committer.actor_log
        cancels, actor_log.cancels = actor_log.cancels, []
        for cancel in cancels:
            mail, records = cancel.mail, actor_log.records.get(cancel.run, ())
            begun = actor_log.has_begun(cancel.run)
            if mail > actor_log.taken and mail not in actor_log.ended and not begun and records:
                actor_log.ended |= {mail}
                self._end_unrun(cancel.run, mail, cancel.name or "all")

    def _end_unrun(self, run: str, mail: int, how: str) -> None:
        write_end(self.committer.commit, run, mail, PHASE_CANCELLED)
        self.committer.commit.cancel_children(run, how)

    def _lacks(self, mail: Entry, journal: Journal, version: int, code: str) -> None:
        assert journal.message is not None
        if journal.version:  # no other worker may have it
            reason = f"It needs {code}, which its version {journal.version} lacks. Move it."
            self._park(mail.run, reason)
        else:
            home = journal.options.get("queue", DEFAULT_QUEUE)
            self._hand_back(mail, Resting(home, journal.message.name, version), code, True)

    def _hand_back(self, mail: Entry, resting: Resting, code: str, is_odd: bool) -> None:
        needs = f"a worker that has {code}"
        if is_odd:
            self.worker.complain(f"Leaving runs for {needs}.")
        self.committer.commit.note(mail.run, needs)
        self._activation.made_progress()
        self._activation.release(resting.queue, again=True)

    def _park(self, run: str, reason: str) -> None:
        reason = self.worker.store.vault.seal_as_text(reason[:REASON_CHARS])
        self.committer.commit.append(kinds.Parked(run, reason=reason))
        self.committer.commit.park(run, reason)
        self._activation.release(
            again=self.execution is not None and self.execution.replay.journal.cancelled
        )
