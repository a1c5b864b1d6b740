"""Replaying a stored run as a worker would, into a commit that is never sent.

No step is executed and nothing is written, so any process that has the code may do it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from perdure_actors.client.client import Client
from perdure_actors.client.queries import read_actor_log
from perdure_actors.model.definitions import ActorType, Definition, Registry
from perdure_actors.replay.actor_log import ActorLog
from perdure_actors.replay.call import Call
from perdure_actors.replay.execution import Execution
from perdure_actors.replay.journal import Journal
from perdure_actors.replay.live_state import LiveState
from perdure_streams.errors import Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.constants import PHASE_FAILED
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import split_address
from perdure_streams.store.operations import reading
from perdure_streams.vault import Vault

T = TypeVar("T")

MOST_ADDED = 100


class NoCode(Unreadable):
    """This code lacks the task, handler or actor type that something was stored for."""


@dataclass(frozen=True)
class Outcome:
    """Where a run's records take this code."""

    #: Why the run would park.
    divergence: str | None = None
    #: The sealed exception with which it would fail.
    failure: bytes | None = None
    #: The records of the calls that it waits in: empty if it has something to get on with, and
    #: None if this is not the code that made the records.
    waits: list[Entry] | None = None
    #: The calls that this code would make at a point that the run has already passed: the
    #: arguments of the first, by the name of what is called.
    added: dict[str, str] = field(default_factory=dict)


@dataclass
class DryRun:
    """A run at its turn. Playing it uses up its journal, but not the actor log."""

    client: Client
    address: str
    incarnation: str
    actor_log: ActorLog
    mail: Entry
    journal: Journal

    @classmethod
    async def of_current(cls, client: Client, address: str) -> Self | None:
        """The run whose turn it is in an actor, if there is one."""
        actor_log = await read_actor_log(client.store, address)
        if actor_log is None or (mail := actor_log.next_mail()) is None:
            return None
        return await cls.of(client, address, actor_log, mail)

    @classmethod
    async def of(
        cls, client: Client, address: str, actor_log: ActorLog, mail: Entry
    ) -> Self | None:
        """The run of this mail, as far as the actor log has read. None if it has been removed."""
        store, earlier = client.store, []
        if stretch := actor_log.lacking(mail):
            entries = reading.history(store, address, *stretch)
            earlier = [entry async for entry in entries if entry.run == mail.run]
        journal = actor_log.journal(mail, earlier)
        found = await reading.read(store, address, actor_log.seen, actor_log.seen)
        if found is None or journal.message is None:
            return None
        return cls(client, address, found.incarnation, actor_log, mail, journal)

    @property
    def name(self) -> str:
        assert self.journal.message is not None
        return self.journal.message.name

    async def play(self) -> Outcome:
        """Raises `NoCode`, or the `PerdureError` for which a worker would not begin the turn."""
        return await _in_callback(self._play)

    def _play(self) -> Outcome:
        execution = self._execution()
        try:
            # One that has not begun has no records to diverge from, and one that is forced no code.
            if self.journal.start is None or execution.forced:
                return Outcome(waits=[])
            execution.advance(commit := Commit())
            added = self._calls_in_the_past(execution, commit)
            return replace(self._outcome(execution, commit, bool(added)), added=added)
        finally:
            execution.unload()

    def _execution(self) -> Execution:
        registry, vault, seen = self.client.registry, self.client.store.vault, self.actor_log.seen
        definition, live_state = code_for(registry, self.name, self.address), None
        if definition.actor is not None:
            live_state = load_actor(
                definition.actor, self.address, vault, self.actor_log, self.journal
            )
        return Execution(
            registry, vault, definition, self.address, self.incarnation, self.mail, self.journal,
            live_state, self.mail.time, seen, seen,
        )  # fmt: skip

    def _calls_in_the_past(self, execution: Execution, commit: Commit) -> dict[str, str]:
        """The result of a step is not known here, so this goes on only past one that has none."""
        replay, looked_at = execution.replay, 0
        found: dict[str, str] = {}
        vault = self.client.store.vault
        nothing = vault.seal(None, "A result")
        for _ in range(MOST_ADDED):
            if replay.divergence is not None or not replay.has_gone_further():
                break
            calls = replay.calls()
            new = [call for call in calls[looked_at:] if call.acts and self._has_no_record(call)]
            found = {call.name: vault.sanitizer.preview(call.excerpt) for call in new} | found
            void = [call for call in new if call.step and call.step.signature.returns_nothing]
            if not void:
                break
            looked_at = len(calls)
            for seq, call in enumerate(void, -len(void)):  # before every real entry
                replay.accept(kinds.Step(replay.run, call.key, call.name, nothing, seq, ok=True))
            execution.advance(commit)
        return found

    def _has_no_record(self, call: Call) -> bool:
        known = call.key in self.journal.issued or call.key in self.journal.voided
        return not (call.recorded or call.adopted or call.cancelled or known)

    def _outcome(self, execution: Execution, commit: Commit, added: bool) -> Outcome:
        replay = execution.replay
        if replay.divergence is not None:
            return Outcome(divergence=replay.divergence)
        waits: list[Entry] | None
        if added or replay.has_gone_further():
            waits = None
        elif execution.done or replay.working or commit.entries:
            waits = []
        elif not replay.waits.keys() <= self.journal.issued.keys():
            waits = []  # it waits to take a message, which anybody may send
        else:
            waits = [self.journal.issued[key] for key in replay.waits]
        if execution.done:
            execution.end(commit, self.actor_log.seen)
            if isinstance(end := commit.entries[-1], kinds.End) and end.name == PHASE_FAILED:
                return Outcome(failure=end.payload, waits=waits)
        return Outcome(waits=waits)


def code_for(registry: Registry, name: str, address: str) -> Definition:
    """The task or handler for a run of this name at this address."""
    definition = registry.find(name)
    if definition is None or (definition.actor is None) != address.startswith("/"):
        raise NoCode(f"This code has no {name}, so the run would wait for one that does.")
    return definition


def load_actor(
    kind: ActorType, address: str, vault: Vault, actor_log: ActorLog, journal: Journal | None = None
) -> LiveState:
    """Do with the stored state what a worker does before a turn, and raise what it would."""
    live_state = LiveState(kind, split_address(address)[1], vault, *actor_log.copy_state())
    # New defaults and migrations are stored first, unless the run has built on the old state.
    if journal is None or "commit.1" not in journal.outcomes:
        live_state.patch()
    if journal is not None and journal.undo is not None and journal.undo.version == kind.version:
        with suppress(Unreadable):  # the state has changed since, and the worker will not undo it
            live_state.undo(journal.undo.payload)
    return live_state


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
