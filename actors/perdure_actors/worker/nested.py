"""A step with a limit that is awaited inside another step, as its limit sees it."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from perdure_actors.api.steps import Step
from perdure_actors.api.tasks import Startable
from perdure_actors.errors import NotDurable
from perdure_actors.replay.execution import Execution
from perdure_actors.replay.journal import SIDE
from perdure_actors.worker.interfaces import Holder
from perdure_actors.worker.step_link import StepLink
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import random_id

#: In the key of what such a step asks for. Its outer step cannot be unloaded meanwhile, so unlike
#: the outer step's own requests these are never picked up again.
NESTED = SIDE + "in."


class NestedAttempt:
    """It may be used from any event loop: a plain def step awaits another in one of its own."""

    nested = under_way = True

    def __init__(
        self,
        outer: StepLink,
        activation: Holder,
        execution: Execution,
        step: Step[..., Any],
        args: Any,
        kwargs: Any,
    ) -> None:
        self.name, self.shown, self.run, self.attempt = step.name, "", outer.run, outer.attempt
        self._signature, self.cleaning_up = step.signature, outer.cleaning_up
        self.args, self.kwargs, self.started = args, kwargs, False
        self.result: Any = None
        self._outer, self._activation, self._execution = outer, activation, execution
        self._on_worker = outer.worker.loop.call_soon_threadsafe

    @property
    def arguments(self) -> dict[str, Any]:
        return self._signature.by_name(self.args, self.kwargs)

    def postpone(self, what: str, version: int, until: int) -> NoReturn:
        raise NotDurable(f"{self.name} is inside another step, so it cannot wait for {what}.")

    async def cleared(self) -> None:
        """The outer step has been."""

    async def share(self) -> tuple[float, int | None]:
        loop = self._outer.worker.loop
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._outer.share(), loop)
        )

    def tell(self, call: Startable[..., Any], *args: object) -> None:
        self._on_worker(self._outer.tell, call, *args)

    @asynccontextmanager
    async def hold(
        self, what: str, request: Startable[..., Any], release: Startable[..., Any], *args: object
    ) -> AsyncIterator[tuple[str, Any]]:
        outer, attempts, context = self._outer, self._activation.attempts, self._execution.context
        key = outer.call.key + NESTED + random_id()
        answer: Future[Entry | None] = Future()
        answer.set_running_or_notify_cancel()  # so that only the worker's thread resolves it

        def lend(count: int) -> None:
            outer.worker.slots.lend(count, outer.run.project or "")
            outer.worker.threads.lend(count)

        def ask() -> None:
            attempts.holding += 1
            lend(1)
            answer.add_done_callback(lambda _: lend(-1))
            if self._activation.execution is self._execution:
                attempts.nested |= {key: answer}
                outer.ask(key, request, release, args)
            else:
                answer.set_result(None)

        def give_up() -> None:
            attempts.holding -= 1
            if attempts.nested.pop(key, None):
                answer.set_result(None)
            outer.commit.run_finalizer(outer.run.id, key, True)

        self._on_worker(ask)
        try:
            if (reply := await asyncio.wrap_future(answer)) is None:
                raise asyncio.CancelledError("the run has ended or moved")
            yield context.scope.ticket(key), context.vault.open(reply.payload)
        finally:
            self._on_worker(give_up)
