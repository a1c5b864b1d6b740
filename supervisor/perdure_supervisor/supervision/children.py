"""A supervisor's children, and the tasks that watch, restart and stop them.

Each unsettled child has one *owner*: the task that is watching, restarting or stopping it. To
take children over is to become their owner, which cancels any owner left with none. A
cancelled watch is also what lets a supervisor be resumed: the kernel forgets it, and asking again
revives the child.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from itertools import count
from random import Random
from typing import Any

from perdure_actors.lowlevel import HandlerContext, Startable
from perdure_actors.public import RunCancelled
from perdure_supervisor.supervision.child import Child, ChildState
from perdure_supervisor.supervision.policy import (
    RESTARTED,
    Exit,
    Kind,
    Policy,
    SupervisorGaveUp,
    doubled,
)


class ChildSet:
    """The children of one `async with Supervisor()` block, restarted as its policy says."""

    def __init__(
        self, policy: Policy, context: HandlerContext, on_failure: Callable[[], None]
    ) -> None:
        self.policy, self._context, self._on_failure = policy, context, on_failure
        #: Those not yet settled, in the order of their starts, and the others as they settled.
        self.open: dict[ChildState, Child[Any]] = {}
        self.settled: list[Child[Any]] = []
        #: Whether it has stopped taking and restarting children, and the error that made it stop.
        self.closed = False
        self.failure: Exception | None = None
        self._intensity = policy.intensity()
        self._numbers = count()
        self._charges: dict[asyncio.Task[None], int] = {}
        self._changed = asyncio.Event()

    async def add(
        self, call: Startable[..., Any], arguments: Any, kind: Kind, grace: float | None
    ) -> Child[Any]:
        own = self.policy.on_exhausted == "skip"
        intensity = self.policy.intensity() if own else self._intensity
        child = ChildState(next(self._numbers), call, arguments, kind, grace, intensity)
        handle = self.open[child] = Child[Any](child, self.retire)
        try:
            await child.start()
        except asyncio.CancelledError:
            if not self.closed:
                self._dismiss([child])
            raise
        except Exception:
            self.open.pop(child, None)
            self._changed.set()
            raise
        if child.owner is None and child in self.open and not self.closed:
            self._take_over([child], self._watch, child)
        return handle

    async def change(self) -> None:
        """Wait until a child has left `open`, or there is a failure."""
        self._changed.clear()
        await self._changed.wait()

    def close(self) -> asyncio.Task[None] | None:
        """Returns the task that is stopping the children, if any are left."""
        self.closed = True
        if not (children := list(self.open)):
            return None
        # Made by the host, this call also tells a resume where the unwinding began.
        self._emit("shutdown", "supervisor", {"children": len(children)})
        return self._take_over(children, self._retire_all, children)

    def _fail(self, failure: Exception) -> None:
        if not self.closed:
            self.failure, self.closed = failure, True
            self._release(self.open)
            self._changed.set()
            self._on_failure()

    # Owners.

    def _take_over(
        self,
        children: list[ChildState],
        work: Callable[..., Coroutine[Any, Any, None]],
        *args: object,
    ) -> asyncio.Task[None]:
        async def keep() -> None:
            try:
                await work(*args)
            except Exception as error:
                self._fail(error)

        self._release(children)
        owner = asyncio.create_task(keep())
        self._charges[owner] = len(children)
        for child in children:
            child.owner = owner
        return owner

    def _release(self, children: Iterable[ChildState]) -> None:
        """An owner that is left with no child is cancelled."""
        for child in children:
            owner, child.owner = child.owner, None
            if owner is not None:
                self._charges[owner] -= 1
                if not self._charges[owner]:
                    del self._charges[owner]
                    if owner is not asyncio.current_task():
                        owner.cancel()

    def _settle(self, child: ChildState) -> None:
        if child in self.open:
            self.settled.append(self.open.pop(child))
            self._release([child])
            child.settled.set()
            self._changed.set()

    # Restarting.

    async def _watch(self, child: ChildState) -> None:
        await child.watch()
        if child.exit not in RESTARTED[child.kind]:
            self._settle(child)
        elif child.exit is Exit.STOPPED:
            self._take_over([child], self._restart_all, [child])
        elif child.intensity.spend(self._context.now() / 1000, len(self._context.resumes)):
            group = self._affected(child)
            self._take_over(group, self._recover, group, self._announce_restart(child))
        elif self.policy.on_exhausted == "skip":
            child.error = self._gave_up(child)
            self._settle(child)
        else:
            self._fail(self._gave_up(child))

    def _affected(self, child: ChildState) -> list[ChildState]:
        if self.policy.strategy == "one_for_one":
            return [child]
        first = child.number if self.policy.strategy == "rest_for_one" else 0
        return [other for other in self.open if other.number >= first and not other.retiring]

    def _announce_restart(self, child: ChildState) -> float:
        """Returns the backoff. It starts over after a run that outlasted the longest one."""
        lasted = self._context.now() / 1000 - child.since
        child.streak = 1 if lasted > self.policy.max_backoff else child.streak + 1
        jitter = Random(self._context.seed(f"{child.run.id} {child.restarts}")).uniform(1, 1.25)
        delay = doubled(self.policy.backoff, self.policy.max_backoff, child.streak) * jitter
        data = {"child": child.run.id, "reason": self._reason(child), "delay": delay}
        self._emit("restart", child.name, data)
        return delay

    async def _recover(self, group: list[ChildState], delay: float) -> None:
        await self._each_in_reverse(group, self._pause)
        await asyncio.sleep(delay)
        await self._restart_all(group)

    async def _pause(self, child: ChildState) -> None:
        if not child.retiring:
            await child.stop()
            if child.exit not in RESTARTED[child.kind]:
                self._settle(child)

    async def _restart_all(self, group: list[ChildState]) -> None:
        for child in group:
            if child in self.open and not child.retiring:
                await child.restart(self.policy.restart == "fresh")
                if not child.retiring:
                    self._take_over([child], self._watch, child)

    def _gave_up(self, child: ChildState) -> SupervisorGaveUp:
        window = "" if self.policy.within is None else f" within {self.policy.within:g} s"
        error = SupervisorGaveUp(
            f"The supervisor has used its {self.policy.max_restarts} restarts{window}, and the run "
            f"{child.run.id} of {child.name} {self._reason(child)}"
        )
        # The very exception, so that a resume of this run tries that child again.
        error.__cause__ = child.error
        return error

    # Stopping.

    async def retire(self, *children: ChildState) -> None:
        chosen = [child for child in children if child in self.open and not child.retiring]
        if chosen and not self.closed:
            self._dismiss(chosen)
        for child in children:
            await child.settled.wait()

    def _dismiss(self, children: list[ChildState]) -> None:
        for child in children:
            child.retiring = True
        self._take_over(children, self._retire_all, children)

    async def _retire_all(self, children: list[ChildState]) -> None:
        await self._each_in_reverse(children, self._end)

    async def _end(self, child: ChildState) -> None:
        await child.stop()
        if child in self.open and child.exit in RESTARTED[child.kind] and self.failure is not None:
            child.error = child.error if child.exit is Exit.STOPPED else self.failure
        elif child.exit is None:
            child.error = RunCancelled(f"The child {child.name} was cancelled before it started.")
        self._settle(child)

    async def _each_in_reverse(
        self, children: list[ChildState], act: Callable[[ChildState], Coroutine[Any, Any, None]]
    ) -> None:
        if self.policy.shutdown == "together":
            await asyncio.gather(*map(act, reversed(children)))
        else:
            for child in reversed(children):
                await act(child)

    def _emit(self, kind: str, name: str, data: dict[str, Any]) -> None:
        self._context.emit(name, lambda: data, kind)

    def _reason(self, child: ChildState) -> str:
        if child.exit is Exit.FAILED and child.error is not None:
            return f"failed with {self._context.error_line(child.error)[:500]}"
        return child.exit.value if child.exit else ""
