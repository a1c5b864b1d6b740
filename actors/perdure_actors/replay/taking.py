"""A handler's taking of the messages that are next in its mailbox. lua/taking.lua does the taking.

What has been taken is in the run's records, in order. A call gives the handler those that came
before its answer and that no earlier call has given, so a call that is cancelled loses none.
"""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

from perdure_actors.errors import NotDurable
from perdure_actors.replay.call import Call
from perdure_actors.replay.scope import Scope
from perdure_streams.errors import Unreadable


class Take(NamedTuple):
    """A call for the worker to answer."""

    call: Call
    #: How many messages the run is to have taken in all, at most.
    total: int
    #: Whether to wait for a message.
    patient: bool


class Inbox:
    """One execution's side of its run's takes."""

    def __init__(self, scope: Scope) -> None:
        if scope.definition.actor is None:
            raise NotDurable(
                f"take_messages() is for an actor's handler, and {scope.definition.name} is a "
                "task, which has no mailbox. Use wait_signal() or drain_signals()."
            )
        self._scope = scope
        #: The calls that have no record, in order.
        self.wanted: list[Take] = []
        #: How many messages the handler has been given.
        self.given = 0

    async def take(self, limit: int, timeout: float) -> list[dict[str, Any]]:
        if timeout:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    return await self._take(limit, patient=True)
        return await self._take(limit, patient=False)

    async def _take(self, limit: int, patient: bool) -> list[dict[str, Any]]:
        replay = self._scope.replay
        call = replay.call("take")
        call.write = lambda _: self.wanted.append(Take(call, self.given + limit, patient))
        try:
            answer = await replay.expect(call, "a message" if patient else None)
        except asyncio.CancelledError:
            replay.abandon(call)
            raise
        taken = [e for e in replay.journal.taken[self.given :][:limit] if e.seq < answer.seq]
        signature, vault = self._scope.definition.signature, self._scope.vault
        try:
            messages = [signature.by_name(*signature.load(vault.open(e.payload))) for e in taken]
        except Unreadable as error:
            await self._scope.park(str(error))
        self.given += len(taken)
        return messages
