"""Supervisors: Erlang/OTP's restart strategies, as ordinary code inside a handler.

Nothing is stored. Replay delivers the same exits in the same order, and so rebuilds the children,
their restart counts and any restart that was under way.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, ParamSpec, Self, TypeVar

import anyio

from perdure_actors.lowlevel import Startable, handler_context, seconds
from perdure_actors.public import ConfigError, InvalidArguments
from perdure_supervisor.supervision.child import Child
from perdure_supervisor.supervision.children import ChildSet
from perdure_supervisor.supervision.policy import (
    Kind,
    OnExhausted,
    Policy,
    Restart,
    Shutdown,
    Strategy,
    check_choice,
)

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Spawner:
    """What `Supervisor.options` returns."""

    supervisor: "Supervisor"
    kind: Kind
    grace: float | None

    async def spawn(self, call: Startable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Child[R]:
        return await self.supervisor._spawn(call, (args, kwargs), self.kind, self.grace)


class Supervisor:
    """Starts children, and restarts those that fail. Use it with `async with`, in a handler.

    More than `max_restarts` restarts `within` that time (or at all, if it is None) exhaust it. The
    wait before a restart doubles from `backoff` up to `max_backoff`, plus up to a quarter at
    random. A child that is stopped has `grace` to clean up.

    The wait starts again from `backoff` after a run that outlasted `max_backoff`. A group's restart
    counts as one, and starts the oldest child first.
    """

    def __init__(
        self,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 3,
        within: float | timedelta | None = None,
        backoff: float | timedelta = 0.1,
        restart: Restart = "resume",
        on_exhausted: OnExhausted = "raise",
        *,
        max_backoff: float | timedelta = 60.0,
        grace: float | timedelta | None = 30.0,
        shutdown: Shutdown = "ordered",
    ) -> None:
        self._policy = Policy(
            strategy=strategy,
            max_restarts=max_restarts,
            within=None if within is None else seconds(within, "within", positive=True),
            backoff=seconds(backoff, "A supervisor's backoff"),
            max_backoff=seconds(max_backoff, "A supervisor's max_backoff"),
            restart=restart,
            on_exhausted=on_exhausted,
            shutdown=shutdown,
        )
        self._grace = None if grace is None else seconds(grace, "A supervisor's grace")
        self._children: ChildSet | None = None
        self._leaving = self._interrupted = False

    # The block.

    async def __aenter__(self) -> Self:
        context, host = handler_context("Supervisor"), asyncio.current_task()
        if self._children is not None:
            raise ConfigError("This Supervisor has been used. Make one for each `async with`.")
        assert host is not None
        self._host, self._context = host, context
        self._children = ChildSet(self._policy, context, self._interrupt)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        children = self._entered("__aexit__()")
        if self._context.unloading:
            return  # the run is being unloaded, and its children carry on
        self._leaving = True
        try:
            while error is None and children.open and not children.closed:
                await children.change()
        finally:
            if not self._context.unloading and (stopping := children.close()):
                await _see_through(stopping)
        ours = self._interrupted and self._host.uncancel() == 0
        cancelled = isinstance(error, asyncio.CancelledError)
        if children.failure is not None and (error is None or (cancelled and ours)):
            raise children.failure

    def _interrupt(self) -> None:
        if not self._leaving:
            self._interrupted = self._host.cancel()

    def _entered(self, method: str) -> ChildSet:
        if self._children is None:
            raise _outside(method)
        return self._children

    # Children.

    async def spawn(self, call: Startable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Child[R]:
        """Start a transient child: one that is restarted if it fails."""
        return await self._spawn(call, (args, kwargs), "transient", self._grace)

    def options(
        self, *, kind: Kind = "transient", grace: float | timedelta | None = None
    ) -> Spawner:
        """Precedes `spawn`. A permanent child is always restarted, and a temporary one never."""
        check_choice("A child's kind", kind, Kind)
        return Spawner(self, kind, self._grace if grace is None else seconds(grace, "grace"))

    async def as_completed(self) -> AsyncIterator[Child[Any]]:
        """Each child once its `result()` is ready, until none is left running."""
        children = self._entered("as_completed()")
        for position in count():
            while position == len(children.settled):
                if not children.open:
                    return
                await children.change()
            yield children.settled[position]

    async def stop(self) -> None:
        """Stop every child for good, the youngest first."""
        children = self._entered("stop()")
        await children.retire(*children.open)

    async def _spawn(
        self, call: Any, arguments: Any, kind: Kind, grace: float | None
    ) -> Child[Any]:
        if not isinstance(call, Startable):
            raise InvalidArguments(
                f"A supervisor cannot spawn a {type(call).__name__}. Pass an @app.task or an "
                "actor's handler, and then its arguments: sup.spawn(research, question)."
            )
        children = self._entered("spawn()")
        if children.closed:
            raise _outside("spawn()")
        return await children.add(call, arguments, kind, grace)


def _outside(method: str) -> ConfigError:
    return ConfigError(f"{method} works only inside the supervisor's `async with` block.")


async def _see_through(task: asyncio.Task[None]) -> None:
    """Wait for it even if this is cancelled meanwhile, and only then pass that on."""
    cancel = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancel = error
    if cancel is not None:
        raise cancel
