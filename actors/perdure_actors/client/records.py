"""One run's stored entries, read from outside, and its steps with what they were asked."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from perdure_actors.api.steps import RESULT_FORM, Step, result_forms, steps_named
from perdure_actors.arguments.transcript_reader import REMOVED, TranscriptReader
from perdure_actors.model.messages import refusal
from perdure_actors.model.origins import Origin
from perdure_actors.model.status import StepRecord, Usage, moment
from perdure_actors.replay.journal import Journal
from perdure_streams.codec.codec import codec_for
from perdure_streams.codec.exceptions import load_exception
from perdure_streams.codec.ext_types import Mark, Omitted
from perdure_streams.codec.flatten import clone
from perdure_streams.errors import PerdureError
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import REFUSED_EXPIRED, REFUSED_MISSING
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store
from perdure_streams.vault import Vault

_NOT_KEPT = Omitted("stored by a release that kept no arguments")


@dataclass
class StoredRun:
    """A run's record and its entries, as of one moment."""

    store: Store
    record: RunRecord
    incarnation: str
    entries: list[Entry]
    journal: Journal

    @classmethod
    async def read(cls, store: Store, run_id: str) -> Self:
        """Raises `RunNotFound`."""
        record = await reading.run_record(store, run_id)
        if record is None or record.is_tombstone:
            raise refusal(REFUSED_EXPIRED if record else REFUSED_MISSING, run_id, b"", store.vault)
        last = record.ended or record.cursor
        incarnation, entries = await _read(
            store, record.actor, record.origin - 1, last, lambda entry: entry.run == run_id
        )
        if not incarnation:
            raise refusal(REFUSED_MISSING, run_id, b"", store.vault)
        return cls(store, record, incarnation, entries, Journal(entries))

    @property
    def seed(self) -> str:
        """What `Scope.unique` derives from."""
        return f"{self.incarnation} {self.journal.birth}"

    def steps(self) -> list[kinds.Step]:
        """The outcomes that the run stands on, in the order that it got them."""
        journal = self.journal
        found = (e for e in journal.outcomes.values() if isinstance(e, kinds.Step))
        return sorted((e for e in found if e.key not in journal.spare), key=journal.position)

    def number_of(self, step: kinds.Step) -> int:
        """The one that readers know it by. A fork's spare record is written again when claimed."""
        is_copy = step.key in self.journal.copies and step.key in self.journal.claimed
        return self._last_outcomes.get(step.key, step.seq) if is_copy else step.seq

    @cached_property
    def _last_outcomes(self) -> dict[str, int]:
        return {entry.key: entry.seq for entry in self.entries if type(entry) is kinds.Step}

    async def arguments(self) -> Callable[[kinds.Step], dict[str, Any]]:
        """A function that gives a step's plain arguments, which must not be changed."""
        own = [entry for entry in self.entries if type(entry) is kinds.Arguments]
        reader = TranscriptReader(self.store.vault)
        earlier: list[Any] = []
        if own and own[0].first:  # the actor had stored sequences before
            stretch = min(entry.base for entry in own), own[-1].seq
            _, earlier = await _read(
                self.store, self.record.actor, *stretch, lambda e: type(e) is kinds.Arguments
            )
        for entry in (*earlier, *own):
            reader.add(entry)
        by_step = self.attempts()

        def read(step: kinds.Step) -> dict[str, Any]:
            if step.whole:
                return self.store.vault.open(step.shown) if type(step.shown) is bytes else {}
            stored = [e for e in by_step.get(step.seq, ()) if type(e) is kinds.Arguments]
            if not stored:
                return {"*": _NOT_KEPT} if step.shown else {}
            plain = reader.read(stored[-1])
            return {"*": REMOVED} if plain is None else plain

        return read

    def attempts(self) -> dict[int, list[Entry]]:
        """By the number of a step's outcome: the other entries that its attempts made."""
        pending: dict[str, list[Entry]] = {}
        found = {}
        for entry in self.entries:
            entry = entry.record() if type(entry) is kinds.Spare else entry
            if isinstance(entry, kinds.Arguments | kinds.Retry | kinds.Usage | kinds.Merged):
                pending.setdefault(entry.key, []).append(entry)
            elif type(entry) is kinds.Step:
                found[entry.seq] = pending.pop(entry.key, [])
        return found


async def step_records(store: Store, run_id: str, typed: bool = True) -> list[StepRecord]:
    """Unless `typed`, arguments and results are plain data, as they are stored."""
    run = await StoredRun.read(store, run_id)
    arguments, attempts, journal = await run.arguments(), run.attempts(), run.journal
    forked = journal.branches[-1].seq if journal.branches else 0
    records = []
    for step in run.steps():
        others, declared = attempts.get(step.seq, ()), declared_step(step) if typed else None
        starts = [e.began for e in (*others, step) if isinstance(e, kinds.AttemptEnd) and e.began]
        spent = [e.amounts for e in others if isinstance(e, kinds.Usage)]
        records.append(
            StepRecord(
                seq=run.number_of(step),
                name=step.name,
                attempts=step.attempt,
                usage=Usage.of([*map(sum, zip(*spent, strict=True))] or (0, 0, 0)),
                started=moment(min(starts, default=step.time)),
                ended=moment(step.time),
                ok=step.ok,
                inherited=step.seq < forked or step.key in journal.copies,
                _arguments=partial(_arguments, arguments, step, declared, typed),
                _outcome=partial(_outcome, store.vault, step, declared, typed),
            )
        )
    return records


def _arguments(
    read: Callable[[kinds.Step], dict[str, Any]],
    record: kinds.Step,
    step: Step[..., Any] | None,
    typed: bool,
) -> dict[str, Any]:
    values = {}
    for name, plain in read(record).items():
        by_parameter = step is not None and not callable(step.transcript)
        load = partial(step.signature.load_one, name) if step and by_parameter else None
        values[name] = _loaded(clone(plain), load) if typed else plain
    return values


def _outcome(vault: Vault, record: kinds.Step, step: Step[..., Any] | None, typed: bool) -> Any:
    plain = vault.open(record.payload)
    if not record.ok:
        return load_exception(plain)
    load = partial(step.signature.result.load, what=step.what) if step else None
    return _in_its_form(_loaded(plain, load) if typed else plain)


def _in_its_form(result: Any) -> Any:
    record: Any = result.get(Mark.VALUE, result) if type(result) is dict else None
    form = record.get(RESULT_FORM) if type(record) is dict else None
    return result_forms[form](record) if type(form) is str and form in result_forms else result


def _loaded(plain: Any, load: Callable[[Any], Any] | None) -> Any:
    """As today's annotation has it, or else with the classes that it names, or else as data."""
    for attempt in (load, partial(codec_for(Any).load, what="")):
        with suppress(PerdureError):
            if attempt is not None:
                return attempt(plain)
    return plain


def declared_step(record: kinds.Step) -> Step[..., Any] | None:
    """The step of this process that made the record, or else the only one of its name."""
    steps, place = steps_named(record.name), Origin(*record.origin or ()).place
    own = [step for step in steps if step.origin.place == place]
    return own[0] if own else steps[0] if len(steps) == 1 else None


async def _read(
    store: Store, address: str, after: int, through: int, wanted: Callable[[Any], bool]
) -> tuple[str, list[Any]]:
    """The stream's incarnation, and those of a stretch of its entries that are still there."""
    incarnation, entries = "", list[Entry]()
    while found := await reading.read(store, address, after, through):
        incarnation, after = found.incarnation, found.page.through
        entries += filter(wanted, found.page.entries)
        if after >= min(through, found.page.top):
            break
    return incarnation, entries
