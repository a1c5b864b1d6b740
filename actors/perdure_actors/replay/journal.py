"""One run's records, indexed by the keys of the calls that made them."""

import sys
from collections import Counter, deque
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from perdure_actors.model.empties import EMPTY_DICT, EMPTY_LIST, EMPTY_SET
from perdure_actors.replay import rules
from perdure_actors.replay.rewinds import Borrowed, Heritage, Rewind, Twin
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import CARRIED_TWIN
from perdure_streams.protocol.entries import Entry

# A call's key is stored, as `IDENTITY.N` for the Nth call with that identity in the run:
# - 32 hex digits: a step, or a command to another run, by the digest of its name and arguments.
# - `tSPAN`, `uDEADLINE`: a timer.
# - `e`, `w`, `p` or `o`, and 16 hex digits: an event, a wait for a signal, `patched`, or the
#   operator's choice for a recorded call whose code is gone.
# - `commit`, `cancel`: `commit()`, and the cancel of the run's children.

#: In the key of what a step's attempt waits for, as opposed to the handler.
SIDE = "/"
#: Precedes a hold's key in the identity of the record that it was given up.
RELEASE = "-"
#: Precedes a step's key in the identity of the record that it was cancelled and has stopped.
STOP = "~"

# The values of `Ask.verb`: what the run has asked for.
CALL, SEND, TELL, WATCH, ORDER, SIGNAL, HOLD = (
    "call",
    "send",
    "tell",
    "watch",
    "order",
    "signal",
    "hold",
)
#: Those that start a run.
STARTING = (CALL, SEND, TELL)

_OUTCOMES = frozenset({kinds.Step, kinds.Stopped, kinds.Reply, kinds.Fired, kinds.State})
_ISSUES = frozenset({kinds.Ask, kinds.Timer, kinds.Event, kinds.Mark, kinds.Begun})
_FOREIGN = {
    *kinds.MAIL,
    kinds.Elsewhere,
    kinds.Taken,
    kinds.Signal,
    kinds.Reply,
    kinds.Fired,
    kinds.Cancel,
    kinds.Unpark,
    kinds.Moved,
}


def outlasts(entry: Entry, end: kinds.Continue | kinds.End) -> bool:
    """Whether an attempt that closed with this continue or end had left the entry unread."""
    seen, unread = end.seen or 0, end.unread or {}
    if isinstance(entry, kinds.Signal):
        return entry.seq >= unread.get(entry.name, seen + 1)
    return isinstance(entry, kinds.Cancel) and entry.seq > seen


class Journal:
    """Fed the run's entries in order. A resume or a continue rewrites what came before it."""

    __slots__ = (
        "_end", "_policy_since", "_undecided", "aliases", "birth", "borrowed", "branches",
        "children", "claimed", "compensated", "copies", "drains", "earlier", "elsewhere",
        "interrupts", "issued", "last_own", "last_start", "lineage", "message", "once_steps",
        "outcomes", "parked", "policy", "repeatable", "restarted", "retries", "side_holds",
        "signals", "spare", "stand_in", "start", "streamed", "taken", "twins", "undo", "usage",
        "version", "voided",
    )  # fmt: skip

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        #: The entry that has the run's name, options and arguments.
        self.message: kinds.Message | kinds.Delayed | kinds.Continue | None = None
        #: The number of the entry with which its history began. Idempotency keys carry it.
        self.birth = 0
        self.start: kinds.Start | None = None
        self.last_start = 0  # a resumed run starts again, on the clock of its first start
        self.outcomes: dict[str, Entry] = {}
        self.issued: dict[str, Entry] = EMPTY_DICT
        self.retries: dict[str, kinds.Retry] = EMPTY_DICT
        #: By the key of a step's call: the keys of what its attempts have asked limits for.
        self.side_holds: dict[str, list[str]] = EMPTY_DICT
        self.signals: dict[str, deque[Entry]] = EMPTY_DICT
        #: Cancels and resumes: claimable at their position, with no call.
        self.interrupts: list[Entry] = EMPTY_LIST
        self.usage: list[kinds.Usage] = EMPTY_LIST
        self.streamed: set[str] = EMPTY_SET
        #: The keys whose records a resume has dropped, so that their calls are made again.
        self.voided: set[str] = EMPTY_SET
        #: From attempts before a fresh start: the keys of the at-most-once calls, and of the
        #: steps and children, which are plainly not those calls in another form.
        self.earlier: set[str] = EMPTY_SET
        self.repeatable: set[str] = EMPTY_SET
        #: The records with which those attempts started runs, by key. Once this attempt has
        #: begun, only those of the runs that it is to take over and not start anew.
        self.children: dict[str, kinds.Ask] = EMPTY_DICT
        #: By the key of a step's call or a child: the at-most-once steps that began in it.
        self.once_steps: dict[str, list[str]] = EMPTY_DICT
        #: Names the at-most-once steps that an ancestor's earlier attempt called outside this run.
        self.elsewhere: kinds.Elsewhere | None = None
        #: By a signal's name and the count of its drains: how far that drain sees.
        self.drains: dict[tuple[str, int], int] = EMPTY_DICT
        #: The messages that it has taken from its actor's mailbox.
        self.taken: list[Entry] = EMPTY_LIST
        #: What undoes the changes to the state that its last failure kept, until that is done.
        self.undo: kinds.Undo | None = None
        self.parked = False
        #: What to do about a divergence from records that are older than `_policy_since`.
        self.policy, self._policy_since = "park", 0
        #: The last entry that an owner wrote.
        self.last_own = 0
        #: Whether it was resumed although its earlier steps may no longer hold.
        self.compensated = False
        self._end: kinds.End | None = None
        #: The keys of an earlier attempt's effects that this one has yet to ask for, and may never.
        #: For those that it has asked for, the position at which it did.
        self.spare: set[str] = EMPTY_SET
        self.claimed: dict[str, int] = EMPTY_DICT
        self._undecided: Container[str] = ()
        #: In a fork, the keys of the records that came as `Spare` entries.
        self.copies: set[str] = EMPTY_SET
        #: What its idempotency keys derive from if they are another run's, and its children's.
        self.lineage = ""
        self.twins: dict[str, Twin] = {}
        #: For a child that a rewind has dropped, that rewind's number: the child gets a new id.
        self.restarted: dict[str, int] = EMPTY_DICT
        #: In a fork, the runs that its originals started, by id.
        self.borrowed: dict[str, Borrowed] = EMPTY_DICT
        #: The points at which it was forked, and the last if its result has yet to stand in.
        self.branches: list[kinds.Branch] = EMPTY_LIST
        self.stand_in: kinds.Branch | None = None
        #: The version of the app that it is pinned to. None if that is not settled yet.
        self.version: str | None = None
        #: For a key whose records have been given to another call, that call's key.
        self.aliases: dict[str, str] = EMPTY_DICT
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> Entry:
        """Returns the entry as it was filed, which may be under another key."""
        kind = type(entry)
        if kind in _OUTCOMES:
            if entry.key in self.aliases:
                entry = replace(entry, key=self.aliases[entry.key])
            self.outcomes.setdefault(entry.key, entry)
            if self.stand_in is not None and type(entry) is kinds.Step and not entry.attempt:
                self.stand_in = self.stand_in if entry.key in self.copies else None
        elif kind in _ISSUES:
            self.issued |= {entry.key: entry}
            if isinstance(entry, kinds.Begun):
                begun = self.once_steps.get(entry.key, ())
                self.once_steps |= {entry.key: [*begun, entry.step or entry.name]}
            elif SIDE in entry.key:
                if (call := entry.key.partition(SIDE)[0]) not in self.side_holds:
                    self.side_holds |= {call: []}
                self.side_holds[call].append(entry.key)
        elif kind is kinds.Signal:
            if entry.name not in self.signals:
                self.signals |= {entry.name: deque()}
            self.signals[entry.name].append(entry)
        elif type(entry) is kinds.Message or type(entry) is kinds.Delayed:
            self.message, self.birth = entry, entry.seq
            if entry.options:
                self.lineage, self.twins = entry.options.get(CARRIED_TWIN) or ("", {})
                self.version = entry.options.get("version")
        else:
            self._add_rare(entry)
        if kind not in _FOREIGN:
            self.last_own = entry.seq
        return entry

    def _add_rare(self, entry: Entry) -> None:
        match entry:
            case kinds.Start():
                if self.start is None and self.children:
                    self.keep_children(entry.children or {})
                self.start, self.last_start = self.start or entry, entry.seq
                self.version = entry.version or self.version
            case kinds.Moved():
                self.version = entry.name
            case kinds.Branch():
                self._branch(entry)
            case kinds.Spare():
                self.copies |= {entry.key}
                self.add(entry.record())
            case kinds.Claimed():
                self._claim(entry.key, entry.key, entry.seq)
            case kinds.Drained():
                self.drains |= {(entry.name, entry.number): entry.seen}
            case kinds.Elsewhere():
                self.elsewhere = entry
            case kinds.Taken():
                self.taken += [entry]
            case kinds.Undo():
                self.undo = entry if entry.payload else None
            case kinds.Retry():
                self.retries |= {entry.key: entry}
            case kinds.Cancel():
                self.interrupts += [entry]
            case kinds.Usage():
                self.usage += [entry]
            case kinds.Chunk():
                self.streamed |= {entry.key}
            case kinds.Alias():
                self.alias(entry.old_key, entry.key, entry.name)
                if entry.old_key in self.spare:
                    self._claim(entry.old_key, entry.key, entry.seq)
            case kinds.Parked():
                self.parked = True
            case kinds.Unpark():
                self._decide(entry)
            case kinds.End():
                self._end = entry
            case kinds.Resume():
                self._resume(entry)
            case kinds.Continue():
                self._continue(entry)

    @property
    def rules(self) -> rules.Rules:
        return rules.BY_VERSION[self.start.rules] if self.start else rules.LATEST

    def keep_children(self, kept: dict[str, list[str]]) -> None:
        """`kept` names, for each, the at-most-once steps that have begun in it or under it."""
        self.children = {key: record for key, record in self.children.items() if key in kept}
        self.earlier |= {key for key, once in kept.items() if once}
        self.once_steps |= kept

    def effect_of(self, key: str) -> str | None:
        begun = self.issued.get(key)
        return begun.effect if isinstance(begun, kinds.Begun) else None

    @property
    def cancelled(self) -> bool:
        return bool(self.interrupts) and any(isinstance(e, kinds.Cancel) for e in self.interrupts)

    def policy_for(self, record: Entry) -> str:
        """What to do about a divergence from it. A resume covers only the records before it."""
        covered = record.seq < self._policy_since and record.key not in self._undecided
        return self.policy if covered else "park"

    def _decide(self, entry: Entry) -> None:
        self.parked, self.policy, self._policy_since = False, entry.name, entry.seq
        self._undecided = ()

    def _claim(self, old: str, new: str, position: int) -> None:
        self.spare.discard(old)
        self.claimed |= {new: position}

    def position(self, record: Entry) -> int:
        """Where a record comes in this attempt. One from an earlier attempt comes when claimed."""
        return sys.maxsize if record.key in self.spare else self.claimed.get(record.key, record.seq)

    def alias(self, old: str, new: str, name: str) -> None:
        """Let the call with a new key have the records of an old one, and its answer to come."""
        self.aliases |= {old: new}
        if old in self.once_steps:
            self.once_steps |= {new: self.once_steps[old]}
        for table in (self.outcomes, self.issued):
            if old in table:
                record = table.pop(old)
                # The name of a reply is its status.
                renamed = record.name if isinstance(record, (kinds.Reply, kinds.Fired)) else name
                table[new] = replace(record, key=new, name=renamed)

    def _continue(self, entry: kinds.Continue) -> None:
        signals = (signal for queue in self.signals.values() for signal in queue)
        carried = [e for e in (*signals, *self.interrupts) if outlasts(e, entry)]
        self._reset(entry)
        self.message, self.signals, self.version = entry, {}, entry.options.get("version")
        self.outcomes, self.issued, self.children = {}, {}, {}
        self.earlier, self.repeatable, self.once_steps, self.elsewhere = set(), set(), {}, None
        for earlier in carried:
            self.add(earlier)

    def unread(self) -> dict[str, int]:
        """For each name with signals that the handler has not taken, the number of the first."""
        return {name: queue[0].seq for name, queue in self.signals.items() if queue}

    def _reset(self, entry: Entry) -> None:
        self.birth, self.start, self.last_own, self.aliases = entry.seq, None, 0, {}
        self.voided, self.drains, self.policy = set(), {}, "park"
        self.retries, self.interrupts, self.usage, self.parked = {}, [], [], False
        self.spare, self.claimed, self.restarted = set(), {}, {}
        self.lineage, self.twins, self.branches, self.stand_in = "", {}, [], None

    def _resume(self, entry: kinds.Resume) -> None:
        once = {key for key, record in self.issued.items() if isinstance(record, kinds.Begun)}
        # Only an end that the handler itself reached says what to forget.
        end = self._end if self._end and self._end.seen is not None else None
        listed = (end and end.void) or []
        # It stays so: a resume that is refused has still rewritten the records that show it.
        self.compensated = entry.name != "fresh" and (
            self.compensated or (not end and (self._cleaned_up() or self.outlived_a_hold([])))
        )
        if entry.name == "fresh":
            self._drop_signals(self.taken_signals(end))
            self._start_afresh(entry, once)
            return
        if entry.rewind:
            self._go_back(Rewind(**entry.rewind), entry, once, end)
            listed = []
        elif not end and (cancel := self._first_cancel()):
            stops = (e for e in self.outcomes.values() if isinstance(e, kinds.Stopped))
            listed = [stop.key for stop in stops if stop.seq > cancel.seq]
        while self.interrupts and isinstance(self.interrupts[-1], kinds.Cancel):
            self.interrupts.pop()  # the last resume has dropped those before it
        self.interrupts += [entry]
        self._decide(entry)
        # What a person has chosen for the steps before a rewind is no word on the effects after it.
        self._undecided = set(self.spare) if entry.rewind else ()
        self.retries = {}
        self._drop_signals({int(key[1:]) for key in listed if key.startswith("#")})
        for key, record in self.issued.items():
            # It was sent, and must not be sent twice. Only its acknowledgement was missed.
            if isinstance(record, kinds.Ask) and record.verb == SIGNAL and key not in self.outcomes:
                self.outcomes[key] = kinds.Reply(
                    record.run, key, "ok", b"", record.seq, record.time
                )
        void = {key for key in set(listed) - once if not self._is_inherited_call(key)}
        void |= {key for key in self.outcomes if SIDE in key}
        void |= {key for key, record in self.issued.items() if self._lapsed(key, record, void)}
        self.voided |= void
        self._drop(void)

    def _go_back(self, rewind: Rewind, entry: Entry, once: set[str], end: kinds.End | None) -> None:
        """Drop the records from a position on. Those of effects stay, for calls that recur."""
        records = (*self.issued.values(), *self.outcomes.values())
        later = {e.key for e in records if self.position(e) >= rewind.at} | set(rewind.again)
        sent = {e.key for e in records if isinstance(e, kinds.Ask) and e.verb in (SIGNAL, ORDER)}
        effects = {key for key in sent if SIDE not in key} | once
        self.spare = (later & effects) | (once - self.outcomes.keys()) | rewind.kept.keys()
        self.once_steps |= rewind.kept
        self.earlier |= (self.spare & once) | {key for key in rewind.kept if rewind.kept[key]}
        self.restarted |= dict.fromkeys(rewind.twins, entry.seq)
        self.twins = self.twins | rewind.twins
        self._note_elsewhere(entry, rewind.elsewhere)
        self._drop_signals({seq for seq in self.taken_signals(end) if seq > rewind.at})
        self.drains = {drain: seen for drain, seen in self.drains.items() if seen < rewind.at}
        self.claimed = {key: at for key, at in self.claimed.items() if key not in later}
        dropped = later - self.spare | rewind.twins.keys()
        self.children, self.stand_in, self.voided = {}, None, self.voided | dropped
        self._drop(dropped)

    def _note_elsewhere(self, entry: Entry, steps: list[str]) -> None:
        if names := sorted({*steps, *(self.elsewhere.steps if self.elsewhere else ())}):
            self.elsewhere = kinds.Elsewhere(entry.run, "", " ".join(names), b"", entry.seq)

    def _branch(self, entry: kinds.Branch) -> None:
        self.branches += [entry]
        if entry.heritage is None:  # the run was itself a fork when it was forked
            return
        heritage = Heritage(**entry.heritage)
        self._decide(entry)
        self.spare, self.earlier = set(heritage.spare), set(heritage.earlier)
        self.voided, self.repeatable = set(heritage.voided), set(heritage.repeatable)
        self.once_steps |= heritage.earlier
        self.lineage, self.twins = heritage.twin
        self.borrowed = {run: Borrowed(*about) for run, about in heritage.borrowed.items()}
        self._note_elsewhere(entry, heritage.elsewhere.split())
        for seq, time in heritage.resumes:
            self.interrupts += [kinds.Resume(entry.run, "", "", b"", seq, time)]
        self.stand_in, self.last_start = entry if entry.payload else None, 0

    def _is_inherited_call(self, key: str) -> bool:
        """Whether a fork's original made this call of a run. Made again, it would start another."""
        ask = self.issued.get(key) if self.branches else None
        if not isinstance(ask, kinds.Ask) or ask.verb != CALL:
            return False
        return ask.seq < self.branches[-1].seq or key in self.copies

    def _start_afresh(self, entry: Entry, once: set[str]) -> None:
        self._reset(entry)
        self.spare, self.version = set(once), None
        self.taken = []  # they have gone back to the mailbox
        steps = {key for key, record in self.outcomes.items() if isinstance(record, kinds.Step)}
        self.earlier, self.repeatable = once, (self.repeatable | steps) - once
        elsewhere = []
        for key, ask in self.issued.items():
            if not isinstance(ask, kinds.Ask):
                continue
            borrowed = self.borrowed.get(ask.subject)
            is_kept = borrowed and borrowed.is_kept and (ask.verb == TELL or key in self.outcomes)
            if is_kept and ask.verb in (*STARTING, WATCH):
                self.spare |= {key}
            if ask.name and ask.verb in STARTING:
                self.repeatable |= {key}
                if borrowed is None:
                    self.children |= {key: ask}
                elif not is_kept:
                    elsewhere += borrowed.once
                elif borrowed.once:
                    self.earlier |= {key}
                    self.once_steps |= {key: borrowed.once}
        self._note_elsewhere(entry, elsewhere)
        self._drop((self.outcomes.keys() | self.issued.keys()) - self.spare)

    def taken_signals(self, end: kinds.End | None) -> set[int]:
        """What was meant for one attempt, such as the approval of a draft, is not for the next."""
        if end is not None:
            return {e.seq for queue in self.signals.values() for e in queue if not outlasts(e, end)}
        waits = Counter(
            e.name for e in self.issued.values() if isinstance(e, kinds.Mark) and e.value == "wait"
        )
        return {
            e.seq
            for name, count in waits.items()
            for e in islice(self.signals.get(name, ()), count)
        }

    def _steps_since(self, entry: Entry, void: Container[str] = ()) -> bool:
        return any(
            isinstance(step, kinds.Step)
            and step.seq > entry.seq
            and step.began >= entry.time - 1
            and key not in void
            for key, step in self.outcomes.items()
        )

    def _first_cancel(self) -> Entry | None:
        return next((e for e in self.interrupts if isinstance(e, kinds.Cancel)), None)

    def _cleaned_up(self) -> bool:
        cancel = self._first_cancel()
        return cancel is not None and "cancel.1" in self.issued and self._steps_since(cancel)

    def outlived_a_hold(self, void: list[str], made: Container[str] = ()) -> bool:
        """Whether it finished a step under a lock that its end gave up to others."""
        voided = set(void)
        return any(
            self._steps_since(self.outcomes[key], voided)
            for key, record in self.issued.items()
            if isinstance(record, kinds.Ask) and record.verb == HOLD and SIDE not in key
            if key in self.outcomes and self._lapsed(key, record, voided)
            # A block that was left just before the end has its release in the same commit.
            if (release := f"{RELEASE}{key}.1") in voided or release not in made
        )

    def _lapsed(self, key: str, record: Entry, void: set[str]) -> bool:
        """Whether the end of the attempt undid this on the server, so it has to be done again."""
        if SIDE in key:
            return True
        if isinstance(record, kinds.Ask) and record.verb == HOLD:
            release = f"{RELEASE}{key}.1"
            return release in void or release not in self.issued
        awaited = isinstance(record, kinds.Timer) or (
            isinstance(record, kinds.Ask) and record.verb != TELL
        )
        return awaited and key not in self.outcomes

    def _drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.outcomes.pop(key, None)
            self.issued.pop(key, None)

    def _drop_signals(self, numbers: set[int]) -> None:
        for name, queue in self.signals.items():
            self.signals |= {name: deque(e for e in queue if e.seq not in numbers)}

    @property
    def options(self) -> dict[str, Any]:
        assert self.message is not None
        return self.message.options or {}

    def comparable(self) -> Iterable[Entry]:
        """The records that a call of the same name with other arguments diverges from."""
        for key, record in self.outcomes.items():
            if isinstance(record, kinds.Step):
                yield record
            elif isinstance(record, kinds.Fired) and SIDE not in key and key in self.issued:
                yield self.issued[key]
        for key, record in self.issued.items():
            if (isinstance(record, kinds.Begun) and key not in self.outcomes) or (
                isinstance(record, kinds.Ask)
                and record.name
                and SIDE not in key
                and (key not in self.spare or key in self.earlier)
            ):
                yield record
        if self.children:
            taken_over = {e.subject for e in self.issued.values() if isinstance(e, kinds.Ask)}
            for key, child in self.children.items():
                if key in self.earlier and child.subject not in taken_over:
                    yield child
