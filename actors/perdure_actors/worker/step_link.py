"""The link of a step's attempt to its run: its commits, and its own durable waits."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from perdure_actors.api.tasks import Startable
from perdure_actors.model.fair_line import Place
from perdure_actors.replay.call import Call
from perdure_actors.replay.execution import Execution
from perdure_actors.replay.journal import HOLD, ORDER, SIDE
from perdure_actors.worker.interfaces import Holder
from perdure_streams.protocol import commands
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations.projects import UNSET

POSTPONED = "postponed."
# With retention, arguments share only what was stored within this part of its time.
SHARED_FOR = 0.25


class Postponed(BaseException):
    """Unwinds an attempt's middleware. Its arguments are those of `Attempt.postpone`."""


class StepLink:
    """The handler and its replay know nothing of these waits, for a retry or a permit."""

    __slots__ = ("_activation", "_attempts", "_execution", "attempt", "call", "run", "worker")

    def __init__(self, activation: Holder, execution: Execution, call: Call, attempt: int) -> None:
        self._activation, self._execution = activation, execution
        self._attempts = activation.attempts
        self.call, self.run, self.worker = call, execution.info, activation.worker
        self.attempt = attempt

    @property
    def place(self) -> tuple[str, str, str]:
        """The run, key and name of the step's entries."""
        return self.run.id, self.call.key, self.call.name

    @property
    def commit(self) -> Commit:
        """The next commit, which this wakes. Once the turn is over, one that goes nowhere."""
        activation = self._activation
        activation.wake()
        return activation.committer.commit if activation.execution is self._execution else Commit()

    @property
    def is_read(self) -> bool:
        """Whether somebody follows the actor's events."""
        return self._activation.committer.followed

    def stream(self, chunk: kinds.Chunk) -> int:
        """Like appending it to `commit`, but it wakes nothing, since no handler is to see it."""
        activation = self._activation
        return activation.committer.stream(chunk) if activation.execution is self._execution else 0

    def transcribe(self, arguments: dict[str, Any]) -> None:
        """Record what the step was asked, unless the turn is over."""
        activation, worker = self._activation, self.worker
        if activation.execution is not self._execution or self.run.system:
            return
        actor_log, now = activation.committer.actor_log, activation.committer.batcher.now()
        transcript = actor_log.transcript
        # Nothing may refer to what has been removed, or to what retention is about to remove.
        if transcript.base < activation.lease.removed or (
            now - transcript.since > worker.registry.retention * 1000 * SHARED_FOR
        ):
            transcript.restart(actor_log.seen, now)
        transcript.write(worker.store.vault, entry := kinds.Arguments(*self.place), arguments)
        activation.committer.commit.append(entry)

    async def step_aside(self, register: Any) -> Any:
        """Stop counting as starting until woken. Whoever wakes it counts it again."""
        waiter = self.worker.loop.create_future()
        register(waiter)
        self._attempts.starting -= 1
        self._activation.wake()
        try:
            return await waiter
        finally:
            if waiter.cancelled():
                self._attempts.starting += 1

    @property
    def place_in_line(self) -> Place:
        run, project = self.run, self.run.project or ""
        weight = self.worker.client.project_settings.last_known(project).weight
        return Place(run.id, project, weight, run.priority, self.under_way)

    @property
    def under_way(self) -> bool:
        return "parent" in self.run.options or bool(self._execution.replay.journal.outcomes)

    async def share(self) -> tuple[float, int | None]:
        project, kept = self.run.project, self.worker.client.project_settings
        settings = UNSET if project is None else await kept.get(project)
        return float(settings.weight), settings.concurrency

    @property
    def cleaning_up(self) -> bool:
        replay = self._execution.replay
        return replay.cancelled or replay.timed_out() or "cleanup" in self.run.options

    def side_key(self, purpose: str) -> str:
        return f"{self.call.key}{SIDE}{self.attempt}.{purpose}"

    def _postponements(self) -> list[str]:
        keys = self._execution.replay.journal.side_holds.get(self.call.key, ())
        issued, start = self._execution.replay.journal.issued, self.side_key(POSTPONED)
        return [key for key in dict.fromkeys(keys) if key.startswith(start) and key in issued]

    async def postpone(self, postponed: "Postponed") -> None:
        """Wait for the record of the run's project to change."""
        what, version, until = postponed.args
        key, project = self.side_key(f"{POSTPONED}{len(self._postponements())}"), self.run.project
        assert project is not None
        ticket, commit = self._execution.context.scope.ticket(key), self.commit
        commit.append(kinds.Ask(self.run.id, key, verb=ORDER, shown=what, subject=project))
        stop = commands.stop_awaiting_project(project, ticket)
        commit.add_finalizer(self.run.id, key, stop, False)
        commit.post(commands.await_project(project, ticket, version, until))
        await self._sit_out(key, what)

    async def go_on_waiting(self) -> None:
        """If an earlier owner has postponed this attempt, wait for the rest of that."""
        journal = self._execution.replay.journal
        for key in self._postponements()[-1:]:
            if isinstance(asked := journal.issued[key], kinds.Ask):
                await self._sit_out(key, str(asked.shown))

    async def _sit_out(self, key: str, what: str) -> None:
        try:
            await self.wait(key, what)
        finally:
            self.commit.run_finalizer(self.run.id, key, False)

    async def wait(self, key: str, what: str) -> Entry:
        attempts = self._attempts
        if (outcome := self._execution.replay.journal.outcomes.get(key)) is not None:
            return outcome
        attempts.waits |= {key: what}
        try:
            entry: Entry = await self.step_aside(partial(attempts.await_outcome, key))
            return entry
        finally:
            attempts.waits.pop(key, None)
            attempts.wakers.pop(key, None)

    @asynccontextmanager
    async def hold(
        self, what: str, request: Startable[..., Any], release: Startable[..., Any], *args: object
    ) -> AsyncIterator[tuple[str, Any]]:
        """For a limit, what `lowlevel.hold` is for a handler. It gives the ticket and the answer.

        The release is also sent if this worker dies; its successor then asks anew.
        """
        context = self._execution.context
        subject = context.unique(request.target.address or "")[:8]
        again = f".{count}" if (count := len(self._postponements())) else ""
        key = self.side_key(f"{subject}.{self._activation.lease.deaths}{again}")
        if key not in self._execution.replay.journal.issued:
            self.ask(key, request, release, args)
        try:
            yield (
                context.scope.ticket(key),
                context.vault.open((await self.wait(key, what)).payload),
            )
        finally:
            self.commit.run_finalizer(self.run.id, key, True)

    def ask(
        self, key: str, request: Startable[..., Any], release: Startable[..., Any], args: Any
    ) -> None:
        context, me = self._execution.context, self.run.id
        ticket = context.scope.ticket(key)
        command = context.runs.system_command(request.target, key, ticket, *args)
        self.commit.append(kinds.Ask(me, key, verb=HOLD, subject=request.target.address or ""))
        self.commit.add_finalizer(
            me, key, context.runs.system_command(release.target, key, ticket), True
        )
        self.commit.post(command)

    def tell(self, call: Startable[..., Any], *args: object) -> None:
        """Send a system actor a message with the next commit."""
        key = self.side_key(f"{time.monotonic_ns()}")
        self.commit.post(self._execution.context.runs.system_command(call.target, key, *args))
