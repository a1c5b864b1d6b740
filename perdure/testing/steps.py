"""What runs in place of each step in a test: it notes the call, and runs the mock or the step."""

import asyncio
import copy
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from perdure.integrations.common.mocking import Mockable
from perdure.testing.clock import Clock
from perdure.testing.names import AnyStep, StepOrName, means
from perdure_actors.api.steps import current_step
from perdure_actors.durations import milliseconds
from perdure_actors.worker.attempts import StepRunner
from perdure_actors.worker.nested import NESTED

# A step's sleep that is longer than this follows the test's clock.
REAL_SLEEP_SECONDS = 1.0

_inner_call: ContextVar[object] = ContextVar("perdure.testing.inner_call", default=None)


class StepCall(tuple[Any, ...]):
    """One execution of a step. It is the tuple of its arguments, in the order of the parameters."""

    step: AnyStep
    #: The same values, by name.
    arguments: dict[str, Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attempt: int
    idempotency_key: str
    #: None for a step that was called outside any run.
    run_id: str | None

    @classmethod
    def of(cls, step: AnyStep, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "StepCall":
        if (body := _adapted(args)) is not None:
            args, kwargs = (), body.arguments
        arguments = kwargs if body else inspect.signature(step.fn).bind(*args, **kwargs).arguments
        call, info = cls(arguments.values()), current_step()
        call.step, call.arguments, call.args, call.kwargs = step, arguments, args, kwargs
        call.attempt, call.idempotency_key = info.attempt, info.idempotency_key
        call.run_id = info.run.id if isinstance(info, StepRunner) else None
        return call


def _adapted(args: tuple[Any, ...]) -> Mockable | None:
    return args[-1] if args and isinstance(args[-1], Mockable) else None


def _calling(mock: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """The mock as an async function of the step's own arguments."""

    async def answer(*args: Any, **kwargs: Any) -> Any:
        value = mock(*args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    async def call(*args: Any, **kwargs: Any) -> Any:
        if (body := _adapted(args)) is None:
            return await answer(*args, **kwargs)
        return await body.mocked(partial(answer, **body.arguments))

    return call


@dataclass(eq=False)
class Flight:
    """A step that has started and not returned."""

    step: AnyStep
    body: Any = None
    #: Its timeout, and when that falls due on the test's clock.
    scope: asyncio.Timeout | None = None
    deadline: int | None = None
    #: The long sleep that it is in, and when that ends.
    nap: asyncio.Future[None] | None = None
    waking: int = 0
    #: When it started, on the real clock.
    began: float = 0.0
    attempt: StepRunner | None = None
    #: The calls of limited steps inside it, each with the one that it is nested in.
    inner: dict[object, object] = field(default_factory=dict)

    def watch(self, attempt: StepRunner) -> None:
        self.attempt = attempt
        vars(attempt)["limited"] = partial(self._limited, attempt)

    @asynccontextmanager
    async def _limited(self, attempt: StepRunner, *args: Any) -> AsyncIterator[None]:
        call = object()
        outer = self.inner[call] = _inner_call.get()
        _inner_call.set(call)
        try:
            async with StepRunner.limited(attempt, *args):
                yield
        finally:
            _inner_call.set(outer)
            del self.inner[call]

    @property
    def in_line(self) -> bool:
        """Whether it awaits limited steps, and all the innermost ones wait for their permits."""
        inner, attempt = self.inner.copy(), self.attempt
        if not inner or attempt is None:
            return False
        activation = attempt.worker.activations.get(attempt.run.address)
        asked = activation.attempts.nested if activation else ()
        waiting = sum(key.startswith(attempt.call.key + NESTED) for key in asked)
        return waiting == len(inner.keys() - inner.values())


class Steps(dict[Any, Callable[..., Any]]):
    """A worker's `stand_ins`, with one for every step. What it holds are the mocks."""

    def __init__(self, clock: Clock, on_effect: Callable[[StepCall], None]) -> None:
        """`on_effect` is called in the event loop when a step has run, before that is recorded."""
        super().__init__()
        self.calls: list[StepCall] = []
        self.flights: list[Flight] = []
        self._clock, self._on_effect = clock, on_effect
        self._loop = asyncio.get_running_loop()

    def mock(self, wanted: StepOrName, fn: Callable[..., Any]) -> None:
        self.pop(wanted, None)  # the latest wins
        self[wanted] = fn

    def mock_of(self, step: AnyStep) -> Callable[..., Any] | None:
        return next((fn for wanted, fn in reversed(self.items()) if means(wanted, step)), None)

    def directly(self, step: AnyStep) -> AnyStep:
        """For a step that another step calls, or the test, and so goes through no worker."""
        if (mock := self.mock_of(step)) is None:
            return step

        async def direct(*args: Any, **kwargs: Any) -> Any:
            self.note(step, args, kwargs)
            return await _calling(mock)(*args, **kwargs)

        twin = copy.copy(step)
        twin.fn, twin.is_async = direct, True
        return twin

    def get(self, step: AnyStep, default: Any = None, /) -> Any:
        mock = self.mock_of(step)
        fn = step.fn if mock is None else mock

        async def in_loop(*args: Any, **kwargs: Any) -> Any:
            call = self.note(step, args, kwargs)
            run = _calling(mock) if mock is not None and _adapted(args) else fn
            return await self._fly(call, lambda: run(*args, **kwargs))

        def in_thread(*args: Any, **kwargs: Any) -> Any:
            call, flight, value = self.note(step, args, kwargs), self._take_off(step), None
            try:
                value = fn(*args, **kwargs)
            finally:
                self.flights.remove(flight)
                if not inspect.isawaitable(value):
                    self._loop.call_soon_threadsafe(self._on_effect, call)
            return self._fly(call, lambda: value) if inspect.isawaitable(value) else value

        return in_loop if step.is_async or inspect.iscoroutinefunction(fn) else in_thread

    def note(self, step: AnyStep, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepCall:
        call = StepCall.of(step, args, kwargs)
        self.calls.append(call)
        return call

    def _take_off(self, step: AnyStep) -> Flight:
        flight = Flight(step, began=time.monotonic())
        if isinstance(attempt := current_step(), StepRunner):
            flight.watch(attempt)
        self.flights.append(flight)
        return flight

    async def _fly(self, call: StepCall, start: Callable[[], Any]) -> Any:
        flight = self._take_off(call.step)
        try:
            value = start()
            return await self._timed(flight, value) if inspect.isawaitable(value) else value
        finally:
            self.flights.remove(flight)
            self._on_effect(call)

    async def _timed(self, flight: Flight, body: Awaitable[Any]) -> Any:
        flight.body, flight.scope = body, asyncio.timeout(None)
        if flight.step.timeout is not None:
            flight.deadline = self._clock.milliseconds + milliseconds(flight.step.timeout)
        try:
            async with flight.scope:
                return await body
        except TimeoutError:
            attempt = current_step()
            if flight.scope.expired() and isinstance(attempt, StepRunner):
                raise attempt.timeout_error() from None
            raise

    def asleep(self, flight: Flight) -> bool:
        """Whether it is in a long `asyncio.sleep`, which the test's clock is to end."""
        frame, awaited = None, flight.body
        while inspect.iscoroutine(awaited):
            frame, awaited = awaited.cr_frame, awaited.cr_await
        if frame is None or frame.f_code is not asyncio.sleep.__code__:
            return False
        delay, future = frame.f_locals["delay"], frame.f_locals.get("future")
        if delay <= REAL_SLEEP_SECONDS or future is None or future.done():
            return False
        if future is not flight.nap:
            flight.nap, flight.waking = future, self._clock.milliseconds + milliseconds(delay)
        return True

    def deadlines(self) -> list[int]:
        flights = list(self.flights)
        naps = [flight.waking for flight in flights if self.asleep(flight)]
        return naps + [flight.deadline for flight in flights if flight.deadline is not None]

    def wake(self) -> None:
        """End the sleeps and the timeouts that are due."""
        now = self._clock.milliseconds
        for flight in list(self.flights):
            if flight.scope and flight.deadline is not None and flight.deadline <= now:
                flight.deadline = None
                flight.scope.reschedule(0)
            elif self.asleep(flight) and flight.nap and flight.waking <= now:
                flight.nap.set_result(None)
