"""Which runs a tree's feed follows.

A run joins when the reader passes the `ask` that started it, and leaves when the reader has had its
end. One that has failed or was cancelled stays while its parent may soon resume it. If it is
resumed after it has left, it joins again where it had ended.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

from perdure_actors.client.queries import status_of
from perdure_actors.client.tree_cursors import ROOT, Cursors, Row, plain_number, rows_at
from perdure_actors.model.status import Status
from perdure_actors.replay.journal import STARTING, WATCH
from perdure_streams.errors import HistoryTrimmed
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import PHASE_DONE, TASK_PREFIX
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

RECORDS_AT_ONCE = 500
# A search for earlier asks goes this far past its own, so that it serves the next ones too.
LOOK_AHEAD = 1024

#: Says whether a child joins the tree. One that does not takes the runs below it along.
Include = Callable[[Status], bool]

_TURNS = (kinds.Resume, kinds.End)


@dataclass
class _AskedBy:
    """The number of one run's first ask for each of its children, up to the number `through`."""

    run: str
    through: int
    firsts: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False)
class Member:
    """A run of the tree or, with no `run`, all the runs of the actor at its root."""

    number: int
    row: Row
    address: str
    run: str = ""
    parent: "Member | None" = None
    #: The id of the run that started it.
    starter: str = ""
    depth: int = 0
    #: Its entries come after this number. If it was known to have succeeded, they end at `last`.
    first: int = 0
    last: int = 0
    #: The phase that it had ended in at its position, if any.
    outcome: str = ""
    #: Whether it is read no more. It stays in the cursor while any run below it does.
    closed: bool = False
    #: Whether it had been deleted when its reader came back.
    is_gone: bool = False
    children: dict[int, "Member"] = field(default_factory=dict)
    #: Kept only once it has named a run that is older than the ask.
    asked: _AskedBy | None = None


def starts_run(entry: Entry) -> TypeGuard[kinds.Ask]:
    """A message to a system actor has no name, and is no child."""
    return type(entry) is kinds.Ask and entry.verb in STARTING and bool(entry.name)


def names_run(entry: Entry) -> TypeGuard[kinds.Ask]:
    """To await a child that has failed may revive it, as to call it again may."""
    return starts_run(entry) or (type(entry) is kinds.Ask and entry.verb == WATCH)


class Tree:
    """The members of one reader's feed, which it keeps in step with the reader's cursor."""

    def __init__(
        self, store: Store, address: str, record: RunRecord | None, include: Include | None
    ) -> None:
        """Its root is the run with this record, or else the actor."""
        self._store, self._address, self._record, self._include = store, address, record, include
        self.cursors = Cursors(store)
        self.members: dict[str, Member] = {}
        #: How many of them have not ended.
        self.unfinished = 0
        #: Those that have been closed since the feed last emptied this list.
        self.closed: list[Member] = []
        self._last_number = ROOT

    async def restore(self, cursor: str) -> None:
        number = plain_number(cursor)
        rows = await rows_at(self._store, cursor) if number is None else {ROOT: Row(0, 0, number)}
        level = [self._add(ROOT, rows[ROOT], None, self._record)]
        if number:
            await self._add_earlier(level[0])
        below: dict[int, list[int]] = {}
        for child, row in rows.items():
            below.setdefault(row.parent, []).extend([child] if child else [])
        while wanted := [(parent, n) for parent in level for n in below.get(parent.number, ())]:
            asks = await asyncio.gather(*(self._ask_at(p, rows[n].ask) for p, n in wanted))
            records, level = await self._records(ask.subject for ask in asks), []
            for (parent, n), ask in zip(wanted, asks, strict=True):
                record = records.get(ask.subject)
                if record and self._may_join(record, ask) and record.id not in self.members:
                    level.append(self._add(n, rows[n], parent, record))
                elif n in below:
                    raise _out_of_reach(ask.subject)
                elif record is None and ask.subject not in self.members:
                    gone = Member(n, rows[n], "", ask.subject, parent, ask.run, is_gone=True)
                    self._enter(gone)

    async def named_by(self, member: Member, asks: Sequence[kinds.Ask]) -> dict[int, RunRecord]:
        """The children that these asks of a member's name, by the number of the ask."""
        records = await self._records(ask.subject for ask in asks)
        if missing := [a.subject for a in asks if starts_run(a) and a.subject not in records]:
            # A message may still be on its way. If it is not, it was refused or has been removed.
            await self._store.relay.flush(reading.partition_at(self._store, member.address))
            records |= await self._records(missing)
        named = ((ask, records.get(ask.subject)) for ask in asks)
        return {ask.seq: record for ask, record in named if record and self._may_join(record, ask)}

    async def adopt(self, parent: Member, ask: kinds.Ask, record: RunRecord) -> Member | None:
        """Returns the child that the ask names, if it joins now."""
        if record.id in self.members:
            return None
        # An ask with an id may name an older child. Servers' clocks differ, so check.
        is_older = record.created // 1000 < ask.time
        if starts_run(ask) and not (is_older and await self._first_ask(parent, ask) < ask.seq):
            return self._join(parent, ask.seq, record, 0)
        if not _may_be_revived(record, ask):
            return None
        first = await self._first_ask(parent, ask)
        position = await self._before_revival(record, ask) if first < ask.seq else 0
        return self._join(parent, first, record, position) if position else None

    def _join(self, parent: Member, ask: int, record: RunRecord, position: int) -> Member:
        return self._add(self._last_number + 1, Row(parent.number, ask, position), parent, record)

    async def _before_revival(self, record: RunRecord, ask: kinds.Ask) -> int:
        """Where a child that has left the tree goes on from, or 0 if it has nothing more."""
        entries = await self._retained(record.actor, record.origin - 2, record.mail)
        resumes = [e for e in entries if type(e) is kinds.Resume and e.run == record.id]
        if later := [resume for resume in resumes if resume.time >= ask.time]:
            return later[0].seq - 1
        if record.finished:
            return 0 if record.phase == PHASE_DONE else record.ended
        return resumes[-1].seq - 1 if resumes else 0

    def advance(self, member: Member, entry: Entry) -> None:
        """The reader has had this entry."""
        member.row = Row(member.row.parent, member.row.ask, entry.seq)
        self.cursors.put(member.number, member.row)
        if not member.run:
            if type(entry) is kinds.Start:
                ended = [child for child in member.children.values() if child.outcome]
                self.close(*(child for child in ended if child.starter != entry.run))
        elif type(entry) is kinds.End:
            self._set_outcome(member, entry.name)
            if entry.name == PHASE_DONE or (member.parent and member.parent.closed):
                self.close(member)
        elif type(entry) is kinds.Resume:
            self._set_outcome(member, "")

    def close(self, *members: Member) -> None:
        """Nothing will resume their children either, so those that have ended go with them."""
        closing = list(members)
        while closing:
            if (member := closing.pop()).closed:
                continue
            self._set_outcome(member, member.outcome or PHASE_DONE)
            member.closed = True
            self.closed.append(member)
            closing += (child for child in member.children.values() if child.outcome)
            self._prune(member)

    def _prune(self, member: Member, kept: Member | None = None) -> None:
        while member.closed and not member.children and member.parent and member is not kept:
            del member.parent.children[member.number], self.members[member.run]
            self.cursors.drop(member.number)
            member = member.parent

    def _set_outcome(self, member: Member, outcome: str) -> None:
        self.unfinished += bool(member.outcome) - bool(outcome)
        member.outcome = outcome

    def _add(self, number: int, row: Row, parent: Member | None, run: RunRecord | None) -> Member:
        member = Member(number, row, self._address, parent=parent)
        if run is not None:
            member.address, member.run, member.first = run.actor, run.id, run.origin - 1
            member.last = run.ended if run.phase == PHASE_DONE else 0
            if 0 < run.ended <= row.position <= run.cursor:
                member.outcome, member.closed = run.phase, run.phase == PHASE_DONE
            if parent is not None:
                member.starter, member.depth = run.parent or "", parent.depth + 1
                if run.actor.startswith(TASK_PREFIX):
                    member.first = 0  # it may have continued as new before the reader came
        return self._enter(member)

    def _enter(self, member: Member) -> Member:
        self.unfinished += not member.outcome
        if member.parent is not None:
            member.parent.children[member.number] = member
        self.members[member.run], self._last_number = member, max(member.number, self._last_number)
        self.cursors.put(member.number, member.row)
        return member

    def _may_join(self, record: RunRecord, ask: kinds.Ask) -> bool:
        """An id can name another tree's run. And an actor at the root has all its own already."""
        is_covered = self._record is None and record.actor == self._address
        is_child = record.parent == ask.run and not record.is_tombstone
        is_wanted = self._include is None or self._include(status_of(record, self._store.vault))
        return is_child and is_wanted and not is_covered

    async def _records(self, ids: Iterable[str], children: int = 0) -> dict[str, RunRecord]:
        wanted, found = list(dict.fromkeys(ids)), dict[str, RunRecord]()
        for at in range(0, len(wanted), RECORDS_AT_ONCE):
            some = wanted[at : at + RECORDS_AT_ONCE]
            found |= await reading.run_records(self._store, some, children=children)
        return found

    async def _ask_at(self, parent: Member, seq: int) -> kinds.Ask:
        found = await reading.read(self._store, parent.address, seq - 1, seq) if seq else None
        for entry in found.page.entries if found else ():
            if starts_run(entry) and parent.run in ("", entry.run):
                return entry
        raise _out_of_reach(parent.run or parent.address)

    async def _retained(self, address: str, after: int, through: int) -> list[Entry]:
        """What retention has left of a stretch: the entries that tell of children, and the last."""
        kept: list[Entry] = []
        store = self._store
        while after < through and (found := await reading.read(store, address, after, through)):
            page = found.page
            kept += (e for e in page.entries if starts_run(e) or type(e) in _TURNS)
            kept += page.entries[-1:]
            after, through = page.through, min(through, page.top)
        return kept

    async def _first_ask(self, member: Member, ask: kinds.Ask) -> int:
        """The number of the first ask of the same run for the same child."""
        if member.asked is None or member.asked.run != ask.run:
            turn = None if member.run else await reading.run_record(self._store, ask.run)
            member.asked = _AskedBy(ask.run, turn.origin - 1 if turn else member.first)
        asked = member.asked
        if ask.seq > asked.through:
            entries = await self._retained(member.address, asked.through, ask.seq + LOOK_AHEAD)
            for entry in entries:
                if entry.run == ask.run and starts_run(entry):
                    asked.firsts.setdefault(entry.subject, entry.seq)
            asked.through = entries[-1].seq if entries else ask.seq
        return asked.firsts.get(ask.subject, ask.seq)

    async def _add_earlier(self, member: Member, then: int = 0) -> None:
        """A plain number says nothing of the children before it, so they are read from the start.

        Left out are those that had ended by `then`, if their starter had too. One of those that had
        a run at work below it joins at its end, so that the cursor has a way to that run.
        """
        entries = await self._retained(member.address, member.first, member.row.position)
        own = [entry for entry in entries if member.run in ("", entry.run)]
        over = {e.run: type(e) is kinds.End for e in own if type(e) in _TURNS}
        asks = [entry for entry in own if starts_run(entry)]
        records = await self.named_by(member, asks)
        then = then or (entries[-1].time if entries else 0)
        ended = [record.id for record in records.values() if _had_ended(record, then)]
        leading = await self._with_work_below(ended, then)
        for ask in asks:
            if not (record := records.get(ask.seq)) or record.id in self.members:
                continue
            if not (_had_ended(record, then) and over.get(ask.run)):
                self._join(member, ask.seq, record, 0)
            elif record.id in leading:
                await self._add_earlier(self._join(member, ask.seq, record, record.ended), then)
        for child in list(member.children.values()):
            self._prune(child, member)  # `include` may have refused all that was at work below it

    async def _with_work_below(self, runs: list[str], then: int) -> set[str]:
        """Those of these runs that have a descendant which had not ended by then."""
        found, seen, tops = set[str](), set[str](), {run: run for run in runs}
        while level := {run: top for run, top in tops.items() if run not in seen}:
            seen, tops = seen | level.keys(), {}
            for record in (await self._records(level, children=-1)).values():
                if _had_ended(record, then):
                    tops |= dict.fromkeys(record.children, level[record.id])
                else:
                    found.add(level[record.id])
        return found


def _had_ended(record: RunRecord, time: int) -> bool:
    return record.finished and (record.ended_at or 0) <= time


def _may_be_revived(record: RunRecord, ask: kinds.Ask) -> bool:
    """One that has moved to the history store is revived some time after the ask."""
    was_resumed = record.mail > record.origin and (record.ended_at or 0) > ask.time
    return was_resumed or record.phase != PHASE_DONE


def _out_of_reach(subject: str) -> HistoryTrimmed:
    return HistoryTrimmed(
        f"The cursor rests on events of {subject} that have been removed, or is another tree's. "
        "Follow the tree from its start, or from a view's cursor."
    )
