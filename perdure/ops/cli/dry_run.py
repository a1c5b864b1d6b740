"""Trying an app's unfinished runs and its actors' state against this code, a batch at a time."""

import asyncio
import logging
import sys
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager, redirect_stdout
from dataclasses import replace
from typing import TypeVar

from perdure.ops.cli.findings import EXAMPLES, Findings, Verdict
from perdure.ops.inspect.views import failure_line
from perdure.versions import why_unmovable
from perdure_actors.client.client import Client
from perdure_actors.client.dry_run import DryRun, NoCode, code_for, load_actor
from perdure_actors.client.listing import Filter, statuses
from perdure_actors.client.queries import read_actor_log
from perdure_actors.model.definitions import BUILT_IN
from perdure_actors.model.status import Phase, Status
from perdure_actors.replay.actor_log import ActorLog
from perdure_actors.replay.live_state import NewerState
from perdure_streams.errors import PerdureError, Unavailable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.ids import split_address
from perdure_streams.store.admin.scanning import actor_addresses
from perdure_streams.store.operations import reading

T = TypeVar("T")
Fate = tuple[Verdict, str] | None

# The runs of a batch that share an actor share one reading of its stream.
BATCH = 8192
ACTORS_AT_ONCE = 32


@contextmanager
def muted() -> Iterator[None]:
    """What handlers log or print in a replay would tell of things that are not happening."""
    logging.disable()
    with redirect_stdout(sys.stderr):
        yield


class Check:
    """One run of `perdure check`, and what it has found."""

    def __init__(self, client: Client, examples: int = EXAMPLES) -> None:
        self._client, self._store, self._registry = client, client.store, client.registry
        self.runs, self.actors = Findings(examples), Findings(examples)
        #: By version, the runs that are pinned to another. This code does not get them.
        self.pinned: defaultdict[str, Findings] = defaultdict(lambda: Findings(examples))

    # Runs.

    async def unfinished_runs(self, where: Filter) -> None:
        async for batch in _batches(self._unfinished(where)):
            # By id, because a run that moves on meanwhile is listed under two phases.
            by_actor: dict[str, dict[str, Status]] = {}
            for run in batch:
                by_actor.setdefault(run.address, {})[run.id] = run
            await _each(self._runs_of_one_actor, ([*runs.values()] for runs in by_actor.values()))

    async def _unfinished(self, where: Filter) -> AsyncGenerator[Status]:
        for phase in Phase:
            if not phase.finished:
                async for _, status in statuses(self._store, replace(where, phase=phase)):
                    yield status

    async def _runs_of_one_actor(self, runs: list[Status]) -> None:
        # A task, so that if the stream cannot be read, each of the runs gets the error.
        current = asyncio.create_task(DryRun.of_current(self._client, runs[0].address))
        for run in runs:
            fate = await _judged(self._try_run(run, current))
            if version := self._other_version(run):
                fate = (Verdict.UNMOVABLE, fate[1]) if fate else (Verdict.MOVABLE, "")
                self._note(self.pinned[version], run.id, run.name, fate)
            else:
                self._note(self.runs, run.id, run.name, fate, run.phase is Phase.PARKED)

    def _other_version(self, run: Status) -> str | None:
        return None if run.version == self._registry.version else run.version

    async def _try_run(self, run: Status, current: Awaitable[DryRun | None]) -> Fate:
        dry_run = await current
        if dry_run is None or dry_run.mail.run != run.id:
            await self._try_arguments(run)
        elif not self._other_version(run):
            return await self._played(dry_run)
        elif reason := await why_unmovable(dry_run):
            return Verdict.UNMOVABLE, reason
        return None

    async def _played(self, dry_run: DryRun) -> Fate:
        outcome = await dry_run.play()
        for name, arguments in outcome.added.items():
            reason = (
                f"{name}({arguments}) is new at a point that the run has passed. To keep it from "
                "such runs, put it under `if patched(...)`."
            )
            self.runs.add(dry_run.mail.run, dry_run.name, Verdict.CALLS, reason)
        if outcome.divergence is not None:
            return Verdict.PARKS, outcome.divergence
        return (
            None
            if outcome.failure is None
            else (Verdict.FAILS, failure_line(self._store.vault, outcome.failure))
        )

    async def _try_arguments(self, run: Status) -> None:
        """A run whose turn has not come has only its message to be at odds with."""
        store, definition = self._store, code_for(self._registry, run.name, run.address)
        record = await reading.run_record(store, run.id)
        if record is not None and not record.finished:
            origin = record.origin
            async for entry in reading.history(store, run.address, origin - 1, origin):
                if entry.run == run.id and isinstance(entry, (kinds.Message, kinds.Delayed)):
                    definition.signature.load(store.vault.open(entry.payload))

    async def run(self, dry_run: DryRun) -> None:
        """Try one that the caller has found."""
        fate = await _judged(self._played(dry_run))
        self._note(self.runs, dry_run.mail.run, dry_run.name, fate)

    # Actors.

    async def states(self, type_name: str | None = None) -> None:
        """Load the state of every actor, or of one type's. perdure's own are left out."""
        own = {definition.actor.name for definition in BUILT_IN.values() if definition.actor}

        def wanted(address: str) -> bool:
            name = split_address(address)[0]
            return name not in own and type_name in (None, name)

        # Busy ones too: their runs may have ended, untried, while the listing went on.
        async for batch in _batches(actor_addresses(self._store)):
            await _each(self._state, filter(wanted, batch))

    async def _state(self, address: str) -> None:
        name, key = split_address(address)
        actor_log = None
        try:
            if (actor_log := await read_actor_log(self._store, address)) is None:
                return  # deleted meanwhile
            fate = self._try_state(name, address, actor_log)
        except PerdureError as error:
            fate = _fate_of(error)
        self._note(self.actors, key, name, fate, fate is not None and _is_parked(actor_log))

    def _try_state(self, name: str, address: str, actor_log: ActorLog) -> Fate:
        if (kind := self._registry.actors.get(name)) is not None:
            load_actor(kind, address, self._store.vault, actor_log)
        elif actor_log.copy_state()[0]:
            return Verdict.STRANDED, (
                f"This code has no actor type {name}, so their state would be out of reach. If it "
                f'was renamed, use @app.actor(name="{name}"). If it is retired, delete them.'
            )
        return None

    def _note(
        self, findings: Findings, subject: str, name: str, fate: Fate, parked: bool = False
    ) -> None:
        findings.checked += 1
        if fate is not None:
            verdict = Verdict.STAYS_PARKED if parked else fate[0]
            findings.add(subject, name, verdict, self._store.vault.sanitizer.text(fate[1]))


async def _judged(trial: Awaitable[Fate]) -> Fate:
    try:
        return await trial
    except PerdureError as error:
        return _fate_of(error)


def _fate_of(error: PerdureError) -> Fate:
    if isinstance(error, Unavailable):  # which says nothing about the code
        raise error
    return Verdict.STRANDED if isinstance(error, NoCode | NewerState) else Verdict.PARKS, str(error)


def _is_parked(actor_log: ActorLog | None) -> bool:
    return bool(actor_log and (mail := actor_log.next_mail()) and actor_log.journal(mail).parked)


async def _batches(items: AsyncGenerator[T]) -> AsyncGenerator[list[T]]:
    batch: list[T] = []
    async with aclosing(items):
        async for item in items:
            batch.append(item)
            if len(batch) == BATCH:
                yield batch
                batch = []
    yield batch


async def _each(function: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    left = iter(items)

    async def work() -> None:
        for item in left:
            await function(item)

    await asyncio.gather(*(work() for _ in range(ACTORS_AT_ONCE)))
