"""One supervised child: starting, watching, stopping and restarting its run."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from perdure_actors.lowlevel import Startable, handler_context
from perdure_actors.public import Deadlock, ResumeRefused, Run, RunCancelled, RunNotFound, Status
from perdure_supervisor.supervision.policy import (
    Exit,
    Kind,
    RestartIntensity,
    is_non_retryable,
    is_refusal,
)

T_co = TypeVar("T_co", covariant=True)


class Child(Generic[T_co]):
    """What `Supervisor.spawn` returns. It stands for the child through all its restarts."""

    def __init__(
        self, state: "ChildState", retire: Callable[["ChildState"], Awaitable[None]]
    ) -> None:
        self._state, self._retire = state, retire

    def __repr__(self) -> str:
        return f"Child({self.id!r})"

    def __hash__(self) -> int:
        # An address would order a set of children anew on each replay.
        return self._state.number

    @property
    def run(self) -> Run[T_co]:
        """Its current run. A restart keeps the run, unless that has returned or been deleted."""
        return self._state.run

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def restarts(self) -> int:
        return self._state.restarts

    async def result(self) -> T_co:
        """Its value, or the error after which it was not restarted."""
        await self._state.settled.wait()
        if self._state.error is not None:
            raise self._state.error
        value: T_co = self._state.value
        return value

    async def status(self) -> Status:
        return await self.run.status()

    async def signal(self, name: str, value: object = None) -> None:
        await self.run.signal(name, value)

    async def cancel(self) -> None:
        """Stop it for good, and wait until it has ended."""
        await self._retire(self._state)


class ChildState:
    """The supervisor's side of a child. Each method may be cancelled at any await."""

    run: Run[Any]

    def __init__(
        self,
        number: int,
        call: Startable[..., Any],
        arguments: tuple[Any, Any],
        kind: Kind,
        grace: float | None,
        intensity: RestartIntensity,
    ) -> None:
        self.number, self.kind, self.grace, self.intensity = number, kind, grace, intensity
        self._context = handler_context("A supervisor")
        self._call = self._context.prepare(call, *arguments)
        self.name = self._call.name
        self._sending: asyncio.Task[None] | None = None
        self._runs = 0
        #: The supervisor's task that is watching, stopping or restarting it.
        self.owner: asyncio.Task[None] | None = None
        #: How its run ended. None while the run may be under way.
        self.exit: Exit | None = None
        self.value: Any = None
        self.error: BaseException | None = None
        self.settled = asyncio.Event()
        #: Whether it is being stopped for good.
        self.retiring = False
        self.restarts = self.streak = 0
        self.since = 0.0

    async def start(self) -> None:
        if not self._call.waits:
            await self._send()  # which waits for nothing
        else:
            # Whoever stops it must learn of the run, even if the caller is cancelled meanwhile.
            self._sending = asyncio.create_task(self._send())
            await asyncio.shield(self._sending)

    async def _send(self) -> None:
        numbered = f"{self._call.id}@{self._runs + 1}" if self._runs and self._call.id else None
        self.run = await self._call.start(numbered)
        self._runs += 1
        self._under_way()

    def _under_way(self) -> None:
        self.exit, self.error, self.since = None, None, self._context.now() / 1000

    async def restart(self, fresh: bool) -> None:
        self.restarts += 1
        await self._run_again(fresh)

    async def _run_again(self, fresh: bool) -> None:
        if (self.exit is Exit.RETURNED or not await self._resume(fresh)) and not self.retiring:
            await self.start()

    async def _resume(self, fresh: bool) -> bool:
        """Returns False if the run has been deleted."""
        self._under_way()
        # The first is refused if the run has undone its steps; both are if it is running again.
        for anew in (True,) if fresh else (False, True):
            try:
                await self.run.resume(fresh=anew)
            except RunNotFound:
                return False
            except ResumeRefused:
                if not self.retiring:
                    continue
            break
        return True

    async def watch(self) -> None:
        """Wait for the run to end, through any park, and note how it did."""
        resumes = len(self._context.resumes)
        await self._await_end(Exit.CANCELLED)
        if is_refusal(self.error, self.run.id):  # still the same restart, so it is not counted
            await self._run_again(fresh=True)
            await self._await_end(Exit.CANCELLED)
        if self.exit is Exit.CANCELLED and await self._ended_before_resume(resumes):
            self.exit = Exit.STOPPED

    async def _await_end(self, cancelled: Exit) -> None:
        try:
            value, failure = await self._context.outcome(self.run)
        except (RunCancelled, RunNotFound) as error:
            self.error, self.exit = error, cancelled
        except Deadlock as error:
            self.error = error
            await self.run.cancel()
            self.exit = Exit.NON_RETRYABLE
        except Exception as error:
            self.error = error
            raise
        else:
            if failure is None:
                self.value, self.exit = value, Exit.RETURNED
            else:
                self.error = failure
                self.exit = Exit.NON_RETRYABLE if is_non_retryable(failure) else Exit.FAILED

    async def _ended_before_resume(self, resumes: int) -> bool:
        """Whether it went down with its supervisor, and was not revived because it cleaned up."""
        times = self._context.resumes
        if len(times) == resumes:
            return False
        try:
            ended = (await self.run.status()).ended
        except RunNotFound:
            return False
        return ended is None or ended <= datetime.fromtimestamp(times[-1] / 1000, UTC)

    async def stop(self) -> None:
        """Cancel the run, by force once its grace is over, and wait until it has ended."""
        if self._sending is not None:
            await asyncio.wait([self._sending])
        if self.exit is not None or not self._runs:
            return
        # The watch goes first: in a resumed supervisor, one that follows a cancel would undo it.
        ending = asyncio.create_task(self._await_end(Exit.STOPPED))
        try:
            await asyncio.sleep(0)
            with suppress(RunNotFound):
                await self.run.cancel()
                if not ending.done() and not (await asyncio.wait([ending], timeout=self.grace))[0]:
                    await self.run.cancel(force=True)
            await ending
        finally:
            ending.cancel()
