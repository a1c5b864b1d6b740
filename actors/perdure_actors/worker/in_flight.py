"""The steps that one activation has in flight."""

import asyncio
from typing import TYPE_CHECKING

from perdure_actors.replay.turn import Turn
from perdure_actors.worker.attempts import Attempt
from perdure_streams.entries import Entry

if TYPE_CHECKING:
    from perdure_actors.worker.activation import Activation


class InFlight:
    """Each step is starting, running, waiting or unseated."""

    def __init__(self) -> None:
        self.starting = self.running = 0
        #: Threads that are running under a gate.
        self.holding = 0
        #: What those that wait durably wait for, by key. They need no seat and can be unloaded.
        self.waits: dict[str, str] = {}
        self.wakers: dict[str, asyncio.Future[Entry]] = {}
        self.unseated: list[asyncio.Future[None]] = []
        self._live: dict[str, Attempt] = {}

    def follow(self, activation: "Activation", turn: Turn) -> None:
        """Carry out the replay's commands."""
        replay = turn.replay
        for call in replay.to_stop:
            if (attempt := self._live.pop(call.key, None)) is not None:
                attempt.stop()
            else:
                # It was in line at a gate when the run was unloaded, and is now cancelled.
                for key in replay.journal.side_holds.get(call.key, ()):
                    activation.feed.commit.pay(turn.info.id, key, True)
        for call in replay.to_start:
            self._live[call.key] = Attempt(activation, turn, call)
        replay.to_stop.clear()
        replay.to_start.clear()

    def finished(self, attempt: "Attempt") -> None:
        if self._live.get(attempt.call.key) is attempt:
            del self._live[attempt.call.key]

    def stop_all(self) -> None:
        if self._live:
            live, self._live = self._live, {}
            for attempt in live.values():
                attempt.stop()

    def wake_waiting(self, outcomes: list[Entry]) -> None:
        for entry in outcomes:
            waker = self.wakers.get(entry.key)
            if waker is not None and not waker.done():
                del self.waits[entry.key]
                self.starting += 1
                waker.set_result(entry)
        outcomes.clear()

    def seated(self) -> None:
        waiters, self.unseated = self.unseated, []
        for waiter in waiters:
            if not waiter.done():
                self.starting += 1
                waiter.set_result(None)
