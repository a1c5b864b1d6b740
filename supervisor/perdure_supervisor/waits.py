"""What a suspended run is waiting for, as the records of the calls that it waits in.

Records show that a wait began, but not that the handler gave it up or took its signal. Replay
knows, so the run is replayed here, into a commit that is never sent.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

from perdure_actors.client import Client
from perdure_actors.queries import read_ledger
from perdure_actors.replay.journal import FAREWELL, TELL, Journal
from perdure_actors.replay.keeper import Keeper
from perdure_actors.replay.ledger import Ledger
from perdure_actors.replay.turn import Turn
from perdure_streams import entries as kinds
from perdure_streams.commits import Commit
from perdure_streams.entries import Entry
from perdure_streams.errors import Unreadable
from perdure_streams.ids import split_address
from perdure_streams.store import reading

T = TypeVar("T")


@dataclass
class Suspended:
    """The run whose turn it is in an actor, as of one entry."""

    client: Client
    address: str
    incarnation: str
    ledger: Ledger
    mail: Entry
    journal: Journal

    @classmethod
    async def read(cls, client: Client, address: str, run_id: str) -> Self | None:
        store = client.store
        ledger = await read_ledger(store, address)
        if ledger is None or (mail := ledger.next_mail()) is None or mail.run != run_id:
            return None
        entries = {entry.seq: entry for entry in (mail, *ledger.records.get(run_id, ()))}
        if mail.kind == kinds.RESUME:
            earlier = reading.history(store, address, int(mail.key) - 1, mail.seq - 1)
            entries |= {entry.seq: entry async for entry in earlier if entry.run == run_id}
        journal = Journal(entries[seq] for seq in sorted(entries))
        found = await reading.read(store, address, ledger.seen, ledger.seen)
        if found is None or journal.message is None or journal.start is None:
            return None
        return cls(client, address, found.incarnation, ledger, mail, journal)

    def gave_up(self, key: str) -> bool:
        """Whether it has left the block of this hold, or the wait for it."""
        return f"{FAREWELL}{key}.1" in self.journal.issued

    def unanswered(self) -> list[Entry]:
        """All that it may be waiting for."""
        return [
            entry
            for key, entry in self.journal.issued.items()
            if _can_wake(entry) and key not in self.journal.outcomes and not self.gave_up(key)
        ]

    async def waits(self) -> list[Entry]:
        """Every call that can wake it. Empty if it may have something to get on with."""
        with suppress(Unreadable):  # by this worker's code
            if (waits := await _in_callback(self._replayed_waits)) is not None:
                return waits
        # Without its code, an answer is known to have been taken only if it has written since.
        unread = any(entry.seq > self.journal.last_own for entry in self.journal.outcomes.values())
        return [] if unread else self.unanswered()

    def _replayed_waits(self) -> list[Entry] | None:
        """None if this worker lacks the code that made the records."""
        if (turn := self._turn()) is None:
            return None
        replay = turn.replay
        try:
            turn.advance(commit := Commit())
            if replay.divergence is not None or replay.has_gone_further():
                return None
            if turn.done or replay.working or commit.entries:
                return []
            return [self.journal.issued[key] for key in replay.waits]
        finally:
            turn.unload()

    def _turn(self) -> Turn | None:
        assert self.journal.message is not None
        registry, vault, seen = self.client.registry, self.client.store.vault, self.ledger.seen
        definition, keeper = registry.find(self.journal.message.name), None
        if definition is None:
            return None
        if definition.actor is not None:
            key = split_address(self.address)[1]
            keeper = Keeper(definition.actor, key, vault, *self.ledger.take_state())
        return Turn(
            registry, vault, definition, self.address, self.incarnation, self.mail, self.journal,
            keeper, self.mail.time, seen, seen,
        )  # fmt: skip


def _can_wake(entry: Entry) -> bool:
    if entry.kind == kinds.ASK:
        return bool(entry.info[0] != TELL)
    return entry.kind == kinds.TIMER or (entry.kind == kinds.MARK and entry.info == "wait")


async def _in_callback(function: Callable[[], T]) -> T:
    """From Python 3.14, a run's private loop cannot be driven from inside a task."""
    outcome: asyncio.Future[T] = asyncio.Future()

    def call() -> None:
        if not outcome.cancelled():
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

    asyncio.get_running_loop().call_soon(call)
    return await outcome
