"""The steps that one activation has in flight."""

import asyncio
from concurrent.futures import Future
from typing import Any, Protocol

from perdure_actors.api.steps import Step
from perdure_actors.model.empties import EMPTY_DICT, EMPTY_LIST
from perdure_actors.replay.call import Call
from perdure_streams.protocol.entries import Entry


class LiveStep(Protocol):
    """A call of a step that has yet to end."""

    call: Call
    step: Step[..., Any]
    stopped: bool

    @property
    def may_have_permit(self) -> bool: ...

    def stop(self) -> None: ...

    def flush(self) -> None: ...


class InFlight:
    """Counts an actor's steps: each is starting, running, waiting durably, or without a slot."""

    __slots__ = (
        "holding", "lingering", "live", "nested", "running", "starting", "waits", "wakers",
        "without_slot",
    )  # fmt: skip

    def __init__(self) -> None:
        self.starting = self.running = 0
        #: Of those running, the threads that their handler no longer waits for.
        self.lingering = 0
        #: Permits that a thread or a nested step has, which the run's end would take from it.
        self.holding = 0
        #: By key, the answers that steps nested in others wait for. They keep their slot.
        self.nested: dict[str, Future[Entry | None]] = EMPTY_DICT
        #: What those that wait durably wait for, by key. They need no slot and can be unloaded.
        self.waits: dict[str, str] = EMPTY_DICT
        self.wakers: dict[str, asyncio.Future[Entry]] = EMPTY_DICT
        self.without_slot: list[asyncio.Future[None]] = EMPTY_LIST
        self.live: dict[str, LiveStep] = {}

    @property
    def has_permit(self) -> bool:
        """Whether a step that is about to start may have been granted a permit."""
        return any(attempt.may_have_permit for attempt in self.live.values())

    def finished(self, attempt: LiveStep) -> None:
        if self.live.get(attempt.call.key) is attempt:
            del self.live[attempt.call.key]

    def stop_all(self) -> None:
        if self.live:
            steps, self.live = self.live, {}
            for attempt in steps.values():
                if not attempt.stopped:
                    attempt.stop()

    def execution_over(self) -> None:
        """Interrupt even what is unwinding, since nothing that it asks for will be answered."""
        for attempt in self.live.values():
            if attempt.stopped:
                attempt.stop()
        self.stop_all()
        while self.nested:
            self.nested.popitem()[1].set_result(None)

    def await_outcome(self, key: str, waker: asyncio.Future[Entry]) -> None:
        self.wakers |= {key: waker}

    def wake_waiting(self, outcomes: list[Entry]) -> None:
        for entry in outcomes:
            waker = self.wakers.get(entry.key)
            if waker is not None and not waker.done():
                del self.waits[entry.key]
                self.starting += 1
                waker.set_result(entry)
            elif (answer := self.nested.pop(entry.key, None)) is not None:
                answer.set_result(entry)
        outcomes.clear()

    def await_slot(self, waiter: asyncio.Future[None]) -> None:
        self.without_slot += [waiter]

    def admitted(self) -> None:
        waiters, self.without_slot = self.without_slot, []
        for waiter in waiters:
            if not waiter.done():
                self.starting += 1
                waiter.set_result(None)
