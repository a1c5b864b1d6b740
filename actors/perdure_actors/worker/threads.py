"""The threads that plain def steps run in."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from perdure_actors.model.fair_line import FairLine, Place
from perdure_streams.process import forks

IDLE_SECONDS = 10.0

Outcome = tuple[Any, BaseException | None]


class Threads:
    """A pool that grows on demand.

    The standard executor's threads hold up the interpreter's exit, and so do anyio's waits. A
    worker whose grace period is over must be able to leave a stuck step behind.
    """

    def __init__(self, most: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._most, self._pid = most, os.getpid()
        self._jobs: FairLine[Any] = FairLine()
        #: Has an item for each job, and the thread that gets one takes whichever job is next.
        self._calls: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._count = self._spare = 0
        self._resolved: deque[tuple[asyncio.Future[Any], Any]] = deque()
        self._loop_called = False

    def submit(
        self, work: Callable[[], Any], announce: bool, place: Place
    ) -> tuple[asyncio.Future[None] | None, asyncio.Future[Outcome]]:
        """Futures for its start, if it is to `announce` that, and for its value or exception."""
        started = self._loop.create_future() if announce else None
        outcome = self._loop.create_future()
        with self._lock:
            self._jobs.add(place, (work, started, outcome))
            self._calls.put(None)
            self._spare -= 1
            self._grow()
        return started, outcome

    def lend(self, count: int) -> None:
        """Allow more threads while so many steps wait for a permit, which a queued job may hold."""
        with self._lock:
            self._most += count
            self._grow()

    def _grow(self) -> None:
        if self._spare < 0 and self._count < self._most:
            self._count += 1
            self._spare += 1
            threading.Thread(target=self._serve, name="perdure-step", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=IDLE_SECONDS)
                self._do_next()
            except Empty:
                with self._lock:
                    if self._spare > 0:
                        self._count -= 1
                        self._spare -= 1
                        return

    def _do_next(self) -> None:
        with self._lock:
            project, (work, started, outcome) = self._jobs.take()
        if started is not None:
            self._resolve(started, None)
        try:
            result: Outcome = (work(), None)
        except StopIteration:
            result = (None, RuntimeError("The step raised StopIteration."))
        except BaseException as error:
            result = (None, error)
            forks.end_if_child(self._pid, error)
        with self._lock:
            self._spare += 1
            self._jobs.give_back(project)
        self._resolve(outcome, result)

    def _resolve(self, future: asyncio.Future[Any], value: Any) -> None:
        # Waking the loop is a system call that hands over the GIL, so one serves for many.
        self._resolved.append((future, value))
        if not self._loop_called:
            self._loop_called = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._settle)

    def _settle(self) -> None:
        # First, so that whatever is added too late for this call makes another.
        self._loop_called = False
        for _ in range(len(self._resolved)):
            future, value = self._resolved.popleft()
            if not future.done():
                future.set_result(value)
