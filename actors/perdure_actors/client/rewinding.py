"""Working out how a run goes back to before one of its steps, for `resume(at=)` and `fork`.

The journal drops the later records by itself. What it cannot know is found out here: what became of
the run's children, and which earlier approvals were for later steps.

A later child is treated in one of three ways, so that none of its effects is doubled:

- A message that has had an effect, a child that is not this run's to start again, and a finished
  child that began an at-most-once step keep their outcomes for the same call.
- Any other is started anew, with a *twin* by which its steps keep their idempotency keys.
- If that child had begun at-most-once steps, a new call of those parks.
"""

import asyncio
from dataclasses import asdict
from typing import NamedTuple

from perdure_actors import fixes
from perdure_actors.client.records import StoredRun
from perdure_actors.errors import ForkRefused, ResumeRefused, RunNotFound
from perdure_actors.model.definitions import Registry
from perdure_actors.model.messages import refusal
from perdure_actors.replay import journal as verbs
from perdure_actors.replay.journal import RELEASE, SIDE, Journal
from perdure_actors.replay.rewinds import Borrowed, Rewind, Twin
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol import constants
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store


class Act(NamedTuple):
    """A step or a child of a run that goes back. `Registry.before_rewind` gets them in order.

    Before them it gets the vault, and the events that the run emitted before the step.
    """

    position: int
    name: str
    at_most_once: bool
    #: Whether it comes at or after the step.
    is_later: bool


def stopped_at(run: StoredRun, at: int, forking: bool) -> kinds.Step:
    """The step to go back to, if the run is in a phase for that."""
    record, steps = run.record, run.steps()
    has_stopped = record.finished or record.phase == constants.PHASE_PARKED
    if forking and not has_stopped:
        raise ForkRefused(
            f"The run {record.id} is {record.phase}. Only a run that has ended or is parked can be "
            "forked, so wait for it or cancel it."
        )
    if not forking and (record.phase == constants.PHASE_DONE or not has_stopped):
        detail = record.phase.encode()
        raise refusal(constants.REFUSED_UNRESUMABLE, record.id, detail, run.store.vault)
    for step in steps:
        if type(at) is int and run.number_of(step) == at:
            return step
    known = (
        f"Its steps are from {run.number_of(steps[0])} to {run.number_of(steps[-1])}"
        if steps
        else "It has none"
    )
    raise InvalidArguments(
        f"The run {run.record.id} has no step at {at!r}. {known}. Give the seq of a step, "
        f"{fixes.FIND_STEP}."
    )


async def go_back(
    registry: Registry,
    run: StoredRun,
    step: kinds.Step,
    policy: str,
    forking: bool,
    stands_in: bool = False,
) -> kinds.Resume:
    """The entry that takes the run back. It is added to the run's journal, and is not stored."""
    record, journal, vault = run.record, run.journal, run.store.vault
    rewind = await _Planner(run, step, forking).plan(registry, stands_in)
    if not record.finished:
        journal.add(kinds.End(record.id, str(record.mail), constants.PHASE_CANCELLED))
    resume = kinds.Resume(record.id, str(record.origin), policy, b"", record.cursor + 2, 0)
    resume.rewind = asdict(rewind)
    journal.add(resume)
    if journal.compensated and not forking:
        raise refusal(constants.REFUSED_COMPENSATED, record.id, b"", vault)
    return resume


async def borrowed_runs(run: StoredRun) -> dict[str, Borrowed]:
    """The runs that it has started, as a fork of it is to know them."""
    journal = run.journal
    asks = [ask for ask in _children(journal) if ask.subject not in journal.borrowed]
    records = await reading.run_records(run.store, [ask.subject for ask in asks])

    async def borrow(ask: kinds.Ask) -> tuple[str, Borrowed]:
        child = records.get(ask.subject)
        once = _once_under(run, ask, child)
        is_done = child.phase == constants.PHASE_DONE if child else _has_outcome(journal, ask)
        is_kept = (child is not None and not child.finished) or (is_done and bool(once))
        is_repeatable = child is not None and _is_own(child) and not is_kept
        twin = await _twin_of(run.store, ask.subject, []) if is_repeatable else []
        return ask.subject, Borrowed(is_kept, once, twin)

    return journal.borrowed | dict(await asyncio.gather(*map(borrow, asks)))


class _Planner:
    """Makes one `Rewind`, or says why there can be none."""

    def __init__(self, run: StoredRun, step: kinds.Step, forking: bool) -> None:
        self._run, self._journal, self._step, self._forking = run, run.journal, step, forking
        self._rewind = Rewind(self._journal.position(step))

    def _refusal(self, reason: str) -> Exception:
        step, run_id = self._step, self._run.record.id
        verb = "be forked" if self._forking else "be resumed"
        text = f"The run {run_id} cannot {verb} at {step.seq} ({step.name}): {reason}"
        if self._forking:
            return ForkRefused(text)
        error = ResumeRefused(text)
        error.run_id = run_id
        return error

    def _is_earlier(self, record: Entry | None) -> bool:
        return record is not None and self._journal.position(record) < self._rewind.at

    async def plan(self, registry: Registry, stands_in: bool) -> Rewind:
        journal, rewind = self._journal, self._rewind
        if cancel := next((e for e in journal.interrupts if type(e) is kinds.Cancel), None):
            if cancel.seq < rewind.at and self._step.began >= cancel.time:
                raise self._refusal("that step is part of a cleanup. Choose an earlier one.")
            rewind.at = min(rewind.at, cancel.seq)
        # A step whose result is given does not run again either.
        acts = [
            Act(
                journal.position(e),
                e.name,
                e.key in journal.once_steps,
                not (self._is_earlier(e) or (stands_in and e is self._step)),
            )
            for e in _acts(journal)
        ]
        events = [e for e in self._run.entries if type(e) is kinds.Event and e.seq < rewind.at]
        for find in registry.before_rewind:
            for key in find(self._run.store.vault, events, sorted(acts)):
                rewind.again += (key, f"{RELEASE}{key}.1") if key in journal.issued else ()
        self._check_holds()
        await self._place_children()
        return rewind

    def _check_holds(self) -> None:
        journal = self._journal
        for key, ask in journal.issued.items():
            is_hold = isinstance(ask, kinds.Ask) and ask.verb == verbs.HOLD and SIDE not in key
            if is_hold and key not in self._rewind.again:
                release = journal.issued.get(f"{RELEASE}{key}.1")
                if self._is_earlier(journal.outcomes.get(key)) and not self._is_earlier(release):
                    raise self._refusal(
                        "it held a lock or a limit there, so what it had seen may no longer hold. "
                        "Choose a step before that block, or after it."
                    )

    async def _place_children(self) -> None:
        journal, rewind = self._journal, self._rewind
        asks = _children(journal)
        records = await reading.run_records(self._run.store, [ask.subject for ask in asks])
        later = []
        for ask in asks:
            if not self._is_earlier(ask):
                later.append(ask)
                continue
            self._check_finished(ask, records.get(ask.subject))
            if (reply := journal.outcomes.get(ask.key)) and not self._is_earlier(reply):
                rewind.kept[ask.key] = []
        await asyncio.gather(*(self._place_later(ask, records.get(ask.subject)) for ask in later))
        kept = {ask.subject for ask in asks if ask.key not in rewind.twins}
        for key, watch in journal.issued.items():
            # A fork may outlive such a child, which is deleted with the original. Nor may it
            # resume one that failed.
            if isinstance(watch, kinds.Ask) and watch.verb == verbs.WATCH and watch.subject in kept:
                reply = journal.outcomes.get(key)
                is_final = _succeeded(reply) or (self._forking and reply is not None)
                if is_final and not self._is_earlier(reply):
                    rewind.kept[key] = []
        # Those that an attempt before a fresh start left, and that no call has taken over.
        started = {ask.subject for ask in asks}
        for key, child in journal.children.items():
            if child.subject not in started:
                rewind.elsewhere += journal.once_steps.get(key, ())
        rewind.elsewhere = sorted(set(rewind.elsewhere))

    def _check_finished(self, ask: kinds.Ask, child: RunRecord | None) -> None:
        if ask.verb == verbs.CALL and self._is_earlier(self._journal.outcomes.get(ask.key)):
            return
        matters = ask.verb == verbs.CALL or (child is not None and _is_own(child))
        ended = child.ended_at if child and child.finished else None
        if matters and (ask.verb == verbs.CALL or not ended or ended > self._step.time):
            raise self._refusal(
                f"its child {ask.subject} had not finished there. Choose a step before that child "
                "was started, or after it had ended."
            )

    async def _place_later(self, ask: kinds.Ask, child: RunRecord | None) -> None:
        rewind, once = self._rewind, _once_under(self._run, ask, child)
        if child is None or child.is_tombstone:
            # Without a twin, its steps would run again under new idempotency keys.
            child, borrowed = None, self._journal.borrowed.get(ask.subject)
            is_own = bool(borrowed and borrowed.twin)
        else:
            is_own = _is_own(child)
        is_done = child is not None and child.phase == constants.PHASE_DONE
        # Whether it has had an effect that is not this run's to make again.
        stands = child is not None and not is_own and (is_done or await self._changed_state(child))
        if stands and ask.verb != verbs.TELL and ask.key not in self._journal.outcomes:
            if not self._forking:
                return  # the same call has the same id, so it finds that run again
            await self._add_answer(ask)
        has_outcome = _has_outcome(self._journal, ask)
        if stands or (has_outcome and (not is_own or (once and (not child or is_done)))):
            rewind.kept[ask.key] = once
        else:
            rewind.elsewhere += once
            rewind.twins[ask.key] = await self._twin_of_later(ask.subject)

    async def _changed_state(self, child: RunRecord) -> bool:
        """Whether a message that did not succeed has left changes to its actor all the same."""
        if not child.finished:
            return False
        journal = (await StoredRun.read(self._run.store, child.id)).journal
        commits = (e for e in journal.outcomes.values() if isinstance(e, kinds.State) and e.key)
        return journal.undo is not None or any(commits)

    async def _add_answer(self, ask: kinds.Ask) -> None:
        """That of a run which ended after this one, and so could not tell it."""
        end = (await StoredRun.read(self._run.store, ask.subject)).entries[-1]
        status, payload = (end.name, end.payload) if ask.verb == verbs.CALL else ("ok", b"")
        self._journal.add(kinds.Reply(ask.run, ask.key, status, payload, ask.seq, ask.time))

    async def _twin_of_later(self, run_id: str) -> Twin:
        at_work: list[RunRecord] = []
        twin, borrowed = await _twin_of(self._run.store, run_id, at_work), self._journal.borrowed
        if at_work:
            raise self._refusal(
                f"the run {at_work[0].id}, which it started later, is still {at_work[0].phase}, "
                "and what that does would be done twice. Wait for it, or cancel it."
            )
        return twin or (borrowed[run_id].twin if run_id in borrowed else [])


async def _twin_of(store: Store, run_id: str, at_work: list[RunRecord]) -> Twin:
    """Empty for a run that has gone or is unfinished. The latter is added to `at_work`."""
    try:
        child = await StoredRun.read(store, run_id)
    except RunNotFound:
        return []
    if not child.record.finished:
        at_work.append(child.record)
        return []
    asks = _children(child.journal)
    twins = await asyncio.gather(*(_twin_of(store, ask.subject, at_work) for ask in asks))
    children = {ask.key: twin for ask, twin in zip(asks, twins, strict=True)}
    return [child.journal.lineage or child.seed, child.journal.twins | children]


def _is_own(child: RunRecord) -> bool:
    """Whether it is a part of its parent's work, as opposed to another actor's or its own."""
    is_task = child.actor.startswith(constants.TASK_PREFIX)
    return is_task and child.parent is not None and child.bond != constants.BOND_DETACHED


def _children(journal: Journal) -> list[kinds.Ask]:
    """The records with which the run started tasks and sent messages."""
    asks = (e for e in journal.issued.values() if isinstance(e, kinds.Ask))
    return [ask for ask in asks if ask.name and ask.verb in verbs.STARTING]


def _once_under(run: StoredRun, ask: kinds.Ask, child: RunRecord | None) -> list[str]:
    """The at-most-once steps that began in a child or under it."""
    if child and not child.is_tombstone:
        return child.once.split()
    if borrowed := run.journal.borrowed.get(ask.subject):
        return borrowed.once
    # Of a child that has gone, all that is known is what began anywhere under this run.
    return run.journal.once_steps.get(ask.key, run.record.once.split())


def _has_outcome(journal: Journal, ask: kinds.Ask) -> bool:
    return ask.verb == verbs.TELL or _succeeded(journal.outcomes.get(ask.key))


def _acts(journal: Journal) -> list[Entry]:
    """The records of the steps and the children that the run has come to."""
    steps = (e for e in journal.outcomes.values() if isinstance(e, kinds.Step))
    return [e for e in (*steps, *_children(journal)) if e.key not in journal.spare]


def _succeeded(reply: Entry | None) -> bool:
    return reply is not None and reply.name in ("ok", constants.PHASE_DONE)
