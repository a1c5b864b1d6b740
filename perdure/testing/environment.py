"""The environment of one test."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import ExitStack, asynccontextmanager
from datetime import datetime
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

from perdure.app import App
from perdure.testing.clock import Clock
from perdure.testing.crashes import crash_everywhere
from perdure.testing.names import StepOrName, means, misspelt, name_of, require_step
from perdure.testing.overrides import Overrides
from perdure.testing.skipping import Skipper
from perdure.testing.stage import Stage
from perdure.testing.steps import StepCall
from perdure_actors.api.resources import Resource
from perdure_actors.api.steps import Step
from perdure_actors.durations import Duration, milliseconds, seconds
from perdure_actors.model.status import moment
from perdure_streams.errors import ConfigError

R = TypeVar("R")


class Env:
    """What `testing.env` gives: the clock, mocks and crashes of one test."""

    def __init__(self, stage: Stage, skipper: Skipper, patches: ExitStack) -> None:
        self._stage, self._skipper, self._patches = stage, skipper, patches
        self._names: set[str] = set()

    @property
    def now(self) -> datetime:
        """The time on the test's clock."""
        return moment(self._stage.clock.milliseconds)

    def mock(self, step: StepOrName, fn: Callable[..., Any]) -> None:
        """Run `fn`, plain or async, in place of the step. Its retries and timeout still apply."""
        self._note(step, "mock")
        if not callable(fn):
            raise ConfigError(
                f"The mock of {name_of(step)} is not a function. Use lambda *_, **__: value."
            )
        steps, just_run = self._stage.steps, Step.just_run
        if not steps:

            def mocked(step: Any, args: Any, kwargs: Any) -> Any:
                return just_run(steps.directly(step), args, kwargs)

            self._patches.enter_context(patch.object(Step, "just_run", mocked))
        steps.mock(step, fn)

    def override(self, resource: Resource[R], value: R) -> None:
        """Have `resource.get()` give this value. Do it first, and the real one is never opened."""
        if not isinstance(resource, Resource):
            raise ConfigError(f"override() got {resource!r}. Give it an @app.resource.")
        self._patches.enter_context(resource.overridden(value))

    def calls(self, step: StepOrName) -> list[StepCall]:
        """Each time the step, or its mock, has been started. Replay starts nothing."""
        self._note(step, "calls")
        return [call for call in self._stage.steps.calls if means(step, call.step)]

    async def settle(self) -> None:
        """Wait until every run has ended or is waiting. No time passes."""
        async with self._in_charge():
            await self._stage.settle()

    async def advance(self, duration: Duration) -> None:
        """Let this much time pass: each timer fires in its turn, and what it wakes runs."""
        span = milliseconds(seconds(duration, "The time to advance"))
        async with self._in_charge():
            await self._stage.advance(span)

    async def crash(self, during: StepOrName | None = None) -> None:
        """Kill the worker, and let a new one take over.

        With `during`, it dies while that step is in flight: now, if it is, or else when the step
        has next had its effect and is not yet recorded. The test fails if that never happens.
        """
        stage = self._stage
        if during is not None:
            self._note(during, "crash")
        if during is None or any(means(during, flight.step) for flight in stage.steps.flights):
            (await stage.running()).halt(crashed=True)
            await self.settle()
            return
        trap = _During(during)
        stage.traps.append(trap)
        await self.settle()
        if trap in stage.traps and any(
            means(during, flight.step) for flight in stage.steps.flights
        ):
            stage.traps.remove(trap)
            await self.crash()

    async def crash_everywhere(
        self, call: Callable[..., Awaitable[R]], /, *args: Any, spare: Collection[StepOrName] = ()
    ) -> R:
        """Run `call(*args)` once for each step it takes, with a crash there, and compare results.

        `call` is a task, a handler, or any async function that plays a scenario. Each time starts
        from the data and the clock as they are now. The steps in `spare` get no crash.
        """
        if isinstance(spare, str):
            raise ConfigError(f"spare is {spare!r}. Give a list, such as [{spare!r}].")
        for step in spare:
            self._note(step, "crash_everywhere")
        return await crash_everywhere(self._stage, self._in_charge, partial(call, *args), spare)

    def _note(self, step: StepOrName, method: str) -> None:
        require_step(step, method)
        if isinstance(step, str):
            self._names.add(step)

    @asynccontextmanager
    async def _in_charge(self) -> AsyncIterator[None]:
        self._skipper.interrupt()
        async with self._skipper.lock:
            yield
            self._skipper.interrupt()

    async def _verify(self, allow_parked: bool) -> None:
        stage = self._stage
        if self._skipper.used:
            async with self._in_charge():
                await stage.quiet()
        problems = [f"There was no crash {trap}: it did not run again." for trap in stage.traps]
        problems += misspelt(self._names, {call.step.name for call in stage.steps.calls})
        if not allow_parked:
            async for run in stage.app.runs(phase="parked"):
                status = await run.status()
                problems.append(f"The run {run.id} of {status.name} is parked. {status.error}")
        if problems:
            raise AssertionError("\n".join(problems))


class _During:
    """Crashes the worker during a chosen call of a step."""

    def __init__(self, step: StepOrName) -> None:
        self._step = step

    def __call__(self, call: StepCall) -> bool:
        return means(self._step, call.step)

    def __str__(self) -> str:
        return f"during the step {name_of(self._step)}"


@asynccontextmanager
async def env(
    app: App,
    *,
    start: datetime | None = None,
    skip_time: bool = True,
    replay: bool = True,
    allow_parked: bool = False,
    partitions: int = 1,
    patience: Duration = 1.0,
) -> AsyncIterator[Env]:
    """Run the app on an empty server inside this process. docs/testing.md explains the options."""
    if start is not None and start.utcoffset() is None:
        raise ConfigError("The clock's start has no time zone. Give it one, such as tzinfo=UTC.")
    if type(partitions) is not int or partitions < 1:
        raise ConfigError(f"partitions is {partitions!r}. It must be 1 or more.")
    clock = Clock(start.timestamp() if start else None)
    stage = Stage(app, clock, partitions, replay, seconds(patience, "patience"))
    with stage.in_place_of_the_server(), ExitStack() as patches:
        patches.enter_context(Overrides().installed(app.registry))
        patches.callback(setattr, app.registry, "version", app.registry.version)  # see Stage
        async with app:
            skipper = Skipper(stage, app.client, skip_time)
            environment = Env(stage, skipper, patches)
            skipping = asyncio.create_task(skipper.run())
            try:
                yield environment
                await environment._verify(allow_parked)
            finally:
                skipping.cancel()
                await asyncio.wait([skipping])
                await stage.stop()
                if len(app.registry.clients) > 1:  # it would outlive the server that it is on
                    await asyncio.to_thread(app.blocking().close)
