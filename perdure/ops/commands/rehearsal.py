"""Replays unfinished runs as a worker would, into commits that are never sent."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from perdure.app import App
from perdure.ops.views import failure_line
from perdure_actors.client import Client
from perdure_actors.definitions import Definition
from perdure_actors.listing import Filter, statuses
from perdure_actors.queries import read_ledger
from perdure_actors.replay.journal import Journal
from perdure_actors.replay.keeper import Keeper, NewerState
from perdure_actors.replay.ledger import Ledger
from perdure_actors.replay.turn import Turn
from perdure_actors.status import Phase, Status
from perdure_streams import entries as kinds
from perdure_streams.commits import Commit
from perdure_streams.entries import Entry
from perdure_streams.errors import PerdureError, Unavailable
from perdure_streams.ids import split_address
from perdure_streams.store import reading

T = TypeVar("T")
Verdict = tuple[str, str] | None

PARKS, FAILS, STRANDED, STAYS_PARKED = "would park", "would fail", "has no code", "stays parked"
ACTORS_AT_ONCE = 16


@dataclass(frozen=True)
class Trouble:
    id: str
    name: str
    verdict: str
    reason: str


async def rehearse(app: App, where: Filter) -> tuple[int, list[Trouble]]:
    """How many runs were looked at, and those that this code would not carry on."""
    client = app.client
    actors: dict[str, dict[str, Status]] = {}
    for phase in (phase for phase in Phase if not phase.finished):
        async for _, status in statuses(client.store, replace(where, phase=phase)):
            actors.setdefault(status.address, {})[status.id] = status
    troubles: list[Trouble] = []
    left = iter(actors.items())

    async def work() -> None:
        for address, runs in left:
            troubles.extend(await _Actor(client, address).troubles(list(runs.values())))

    await asyncio.gather(*(work() for _ in range(ACTORS_AT_ONCE)))
    return sum(map(len, actors.values())), sorted(troubles, key=lambda run: (run.name, run.id))


class _Actor:
    def __init__(self, client: Client, address: str) -> None:
        self._registry, self._store, self._address = client.registry, client.store, address
        self._ledger: Ledger | None = None

    async def troubles(self, runs: list[Status]) -> list[Trouble]:
        found = []
        for run in runs:
            try:
                verdict = await self._verdict(run)
            except Unavailable:
                raise
            except PerdureError as error:
                verdict = (STRANDED if isinstance(error, NewerState) else PARKS, str(error))
            if verdict is not None:
                word = STAYS_PARKED if run.phase is Phase.PARKED else verdict[0]
                reason = self._store.vault.sanitizer.text(verdict[1])
                found.append(Trouble(run.id, run.name, word, reason))
        return found

    async def _verdict(self, run: Status) -> Verdict:
        definition = self._registry.find(run.name)
        if definition is None or (definition.actor is None) != self._address.startswith("/"):
            return (
                STRANDED,
                f"This code has no {run.name}, so the run would wait for one that does.",
            )
        ledger = self._ledger = self._ledger or await read_ledger(self._store, self._address)
        mail = ledger.next_mail() if ledger else None
        if ledger is None or mail is None or mail.run != run.id:
            await self._check_arguments(run, definition)
            return None
        journal = await self._journal(ledger, mail)
        found = await reading.read(self._store, self._address, ledger.seen, ledger.seen)
        if found is None or journal.message is None:
            return None  # deleted meanwhile
        return await _in_callback(
            lambda: self._replay(definition, ledger, found.incarnation, mail, journal)
        )

    async def _check_arguments(self, run: Status, definition: Definition) -> None:
        """A run whose turn has not come has only its message to be at odds with."""
        record = await reading.run_record(self._store, run.id)
        if record is not None and not Phase(record.fields["phase"]).finished:
            origin = int(record.fields["origin"])
            async for entry in reading.history(self._store, self._address, origin - 1, origin):
                if entry.run == run.id and entry.kind in (kinds.MESSAGE, kinds.DELAYED):
                    definition.signature.load(self._store.vault.open(entry.payload))

    async def _journal(self, ledger: Ledger, mail: Entry) -> Journal:
        entries = {entry.seq: entry for entry in (mail, *ledger.records.get(mail.run, ()))}
        if mail.kind == kinds.RESUME:
            earlier = reading.history(self._store, self._address, int(mail.key) - 1, mail.seq - 1)
            entries |= {entry.seq: entry async for entry in earlier if entry.run == mail.run}
        return Journal(entries[seq] for seq in sorted(entries))

    def _replay(
        self,
        definition: Definition,
        ledger: Ledger,
        incarnation: str,
        mail: Entry,
        journal: Journal,
    ) -> Verdict:
        store, address, keeper = self._store, self._address, None
        if definition.actor is not None:
            key = split_address(address)[1]
            keeper = Keeper(definition.actor, key, store.vault, *ledger.take_state())
        now = store.pipe(reading.partition_at(store, address)).now()
        turn = Turn(
            self._registry, store.vault, definition, address, incarnation, mail, journal, keeper,
            now, ledger.seen, ledger.seen,
        )  # fmt: skip
        try:
            # One that has not begun has no records to diverge from, and one that is forced no code.
            if journal.start is None or turn.forced:
                return None
            turn.advance(commit := Commit())
            if turn.replay.divergence is not None:
                return PARKS, turn.replay.divergence
            if turn.done:
                turn.end(commit, ledger.seen)
                if (end := commit.entries[-1]).kind == kinds.END and end.name == "failed":
                    return FAILS, failure_line(end.payload)
            return None
        finally:
            turn.unload()


async def _in_callback(function: Callable[[], T]) -> T:
    """From Python 3.14, a run's private loop cannot be driven from inside a task."""
    outcome: asyncio.Future[T] = asyncio.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    asyncio.get_running_loop().call_soon(call)
    return await outcome
