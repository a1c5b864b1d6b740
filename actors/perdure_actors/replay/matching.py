"""Which record is a call's own, and which record a call that has none may be a changed form of.

With unchanged code a call's key finds its record, and nothing here makes a difference. After a
deploy or a fresh start there are four ways for an effect to be skipped or repeated in silence:

- The arguments have changed, so the key has.
- The step, task or handler has been renamed, perhaps with other arguments too.
- Another function has the same name, and so would make the same key.
- An earlier attempt made an at-most-once call, and this attempt is about to make it again.

A record that may be the call's in one of these ways is the call's *candidate*. If a candidate is
still unclaimed when replay has nothing more to deliver, the run parks.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from perdure_actors.api.steps import Step, declared_steps, steps_named
from perdure_actors.model.definitions import Registry
from perdure_actors.model.origins import Origin, variant_of
from perdure_actors.replay.call import Call
from perdure_actors.replay.journal import STARTING, Journal
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.vault import Vault


class Shared(Exception):
    """A record has been given to one function, and now the function that made it asks for it."""

    def __init__(self, record: Entry) -> None:
        self.record = record


class Matcher:
    """Keeps the records that no call has claimed yet, and says which belongs to a call."""

    def __init__(self, journal: Journal, registry: Registry, vault: Vault) -> None:
        self._journal, self._registry = journal, registry
        self._variant = partial(variant_of, vault)
        #: The records that no call has asked for yet, by name and key, in the order of the stream.
        self.unclaimed: dict[str, dict[str, Entry]] = {}
        # By the name and effect of earlier attempts' at-most-once calls: their keys.
        self._effects: dict[tuple[str, str], list[str]] = {}
        # By the name of an at-most-once step: earlier attempts' records in which it began.
        self._once: dict[str, list[Entry]] = {}
        self._first_free: dict[str, int] = {}
        self._taken: set[str] = set()
        # By the identity of a call and the origin of its record: a record that went to another.
        self._borrowed: dict[tuple[str, Origin], Entry] = {}
        for record in sorted(journal.comparable(), key=attrgetter("seq")):
            self.unclaimed.setdefault(record.name, {})[record.key] = record
            if record.key in journal.earlier:
                for name in journal.once_steps.get(record.key, ()):
                    self._once.setdefault(name, []).append(record)
                if effect := journal.effect_of(record.key):
                    self._effects.setdefault((record.name, effect), []).append(record.key)

    def unclaimed_once(self) -> Iterator[tuple[str, Entry]]:
        """Each at-most-once step that an earlier attempt began under a record still unclaimed."""
        for name, records in self._once.items():
            while records and records[-1].key not in self.unclaimed.get(records[-1].name, ()):
                records.pop()
            if records:
                yield name, records[-1]

    def claim(self, name: str, key: str) -> None:
        records = self.unclaimed.get(name)
        if records and records.pop(key, None) and not records:
            del self.unclaimed[name]

    # Choosing a step's key.

    def key_for(
        self, step: Step[..., Any], identity: str, origin: list[Any], effect: str
    ) -> tuple[str, Entry | None]:
        """The call's key, and any same-named step's record passed over. May raise `Shared`."""
        record = self._borrowed.get((identity, Origin(*origin))) if self._borrowed else None
        if record is not None and self._journal.policy_for(record) == "park":
            raise Shared(record)
        records, passed_over = self.unclaimed.get(step.name) or {}, None
        occurrence = self._first_free.get(identity, 1)
        while True:
            key, occurrence = self._free_key(identity, occurrence)
            if (record := records.get(key)) is None:
                key = self._same_effect(step.name, effect) or key
                break
            is_plainly_own = type(record) is kinds.Step and record.origin == origin
            if is_plainly_own or self._is_own(step, identity, origin, record):
                break
            passed_over, occurrence = passed_over or record, occurrence + 1
        self._taken.add(key)
        return key, passed_over

    def _free_key(self, identity: str, occurrence: int) -> tuple[str, int]:
        """The first from this occurrence on that no call has, and its occurrence."""
        while (key := f"{identity}.{occurrence}") in self._taken or key in self._journal.aliases:
            if self._first_free.get(identity, 1) == occurrence:
                self._first_free[identity] = occurrence + 1
            occurrence += 1
        return key, occurrence

    def _same_effect(self, name: str, effect: str) -> str | None:
        records = self.unclaimed.get(name, ())
        return next((key for key in self._effects.get((name, effect), ()) if key in records), None)

    def _is_own(self, step: Step[..., Any], identity: str, own: list[Any], record: Entry) -> bool:
        stored = stored_origin(record)
        if stored == own or stored is None or record.key in self._journal.aliases.values():
            return True
        theirs, ours = Origin(*stored), Origin(*own)
        candidates = self._same_named(step)
        if theirs.place != ours.place:
            # It may have moved, but only if no other function could be the one that made it.
            if any(other.origin.place != ours.place for other in candidates):
                return False
        elif theirs.variant == ours.variant:
            return True
        # One `def` has made two functions, or else a constant in it has been edited.
        elif (
            self._journal.policy_for(record) == "rerun" or self._registry.is_the_only_version
        ) and any(self._variant(other.constants) == theirs.variant for other in candidates):
            return False
        self._borrowed[identity, theirs] = record
        return True

    def _same_named(self, step: Step[..., Any]) -> list[Step[..., Any]]:
        """The other steps of its name in the app's code."""
        others = [other for other in steps_named(step.name) if other is not step]
        return [other for other in others if other.origin.module not in self._outdated]

    @cached_property
    def _outdated(self) -> set[str]:
        return self._registry.outdated_modules()

    def next_record(self, name: str, identity: str, effect: str = "") -> Entry | None:
        """The record that a call of this step would claim."""
        records = self.unclaimed.get(name) or {}
        key, _ = self._free_key(identity, self._first_free.get(identity, 1))
        return records.get(key) or records.get(self._same_effect(name, effect) or "")

    # Finding candidates.

    def candidate(self, call: Call) -> Entry | None:
        """The unclaimed record that this call, which has none, may be a changed form of."""
        journal, former = self._journal, call.former
        if call.key in journal.voided or call.key in journal.issued:
            return None
        if former is not None and former.key in self.unclaimed.get(former.name, ()):
            return former
        # A record is no candidate if another function of this name, which is still there, made it.
        others = set()
        if call.step is not None and call.name in self.unclaimed:
            others = {step.origin.place for step in self._same_named(call.step)}
            others.discard(call.step.origin.place)
        records = self.unclaimed.get(call.name) or self.unclaimed.get(former.name if former else "")
        # Under "rerun" only records from after the resume matter, and they come last.
        for old in (reversed if journal.policy == "rerun" else iter)((records or {}).values()):
            made_before = call.key in journal.repeatable and old.key in journal.earlier
            if not made_before and Origin(*stored_origin(old) or ()).place not in others:
                return old
        return None

    def renamed(self, call: Call, horizon: int, digest: Callable[[str], str]) -> Entry | None:
        """A record whose name the code no longer has, and that this call may stand in place of.

        `digest` gives what the call's identity would be under another name.
        """
        if call.name in self.unclaimed:
            return None
        occurrence, found = call.key.rpartition(".")[2], []
        for name, records in self.unclaimed.items():
            if name in declared_steps or self._registry.find(name) is not None:
                continue
            twin = records.get(f"{digest(name)}.{occurrence}")
            if twin is not None and self._is_ahead(twin, call, horizon):
                return twin
            ahead = (old for old in records.values() if self._is_ahead(old, call, horizon))
            # A step that was declared during a run may yet be again, so it is not surely gone.
            if (old := next(ahead, None)) and (not _is_late(old) or _both_late(call, old)):
                found.append(old)
        return min(found, key=attrgetter("seq"), default=None)

    def _is_ahead(self, record: Entry, call: Call, horizon: int) -> bool:
        """Whether the record is of the call's kind, and was made after the handler got this far."""
        if call.step is not None:
            if record.key in self._journal.earlier:
                return call.step.at_most_once and not isinstance(record, kinds.Ask)
            return isinstance(record, (kinds.Step, kinds.Begun)) and record.seq > horizon
        return isinstance(record, kinds.Ask) and record.verb in STARTING and record.seq > horizon


def stored_origin(record: Entry) -> list[Any] | None:
    """None for a record of format 1, and for one that is not a step's."""
    return record.origin if isinstance(record, (kinds.Step, kinds.Begun)) else None


def _is_late(record: Entry) -> bool:
    if (origin := stored_origin(record)) is not None:
        return Origin(*origin).late
    return isinstance(record, kinds.Begun) and bool(record.late)


def _both_late(call: Call, record: Entry) -> bool:
    """Whether one function declares both, or both are an adapter's and only the agent differs."""
    if call.step is None or not (ours := call.step.origin).late:
        return False
    if ours.module and (theirs := Origin(*stored_origin(record) or ())).module == ours.module:
        return theirs.function.rpartition(".")[0] == ours.function.rpartition(".")[0]
    return "." in call.name and call.name.partition(".")[2] == record.name.partition(".")[2]
