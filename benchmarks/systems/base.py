"""What a workload may ask of a system."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.processes import Process, cpu_seconds


class System(ABC):
    """A server, its workers and a client, which is this process."""

    ready_line: str
    """What a worker prints once it serves."""
    server_pid: int | None = None
    streaming_agents = 250
    """How many agents stream at once in W9a and W9b: a load that the system carries."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.workload = folder, ""
        self.workers: list[Process] = []
        self._numbers = itertools.count(1)

    @abstractmethod
    def serving(self) -> AbstractAsyncContextManager[None]:
        """Start the server on empty data and connect to it."""

    @abstractmethod
    async def version(self) -> str: ...

    @abstractmethod
    def launch_worker(self, log: Path) -> Process: ...

    async def start_worker(self) -> None:
        with patch.dict(os.environ, BENCH_WORKLOAD=self.workload):
            worker = self.launch_worker(self.folder / f"worker-{next(self._numbers)}.log")
        self.workers.append(worker)
        await worker.prints(self.ready_line)

    def stop_workers(self) -> None:
        while self.workers:
            self.workers.pop().stop()

    @asynccontextmanager
    async def working(self, workload: str) -> AsyncIterator[None]:
        """A fresh worker for one workload, so that an idle one takes no CPU from the others."""
        self.workload = workload
        try:
            await self.start_worker()
            yield
        finally:
            self.stop_workers()

    def cpu_seconds(self) -> tuple[float, float]:
        """What the workers have used so far, and what the server has."""
        workers = sum(cpu_seconds(worker.pid) for worker in self.workers)
        return workers, cpu_seconds(self.server_pid) if self.server_pid else 0

    @abstractmethod
    async def task(self, name: str, **arguments: Any) -> Any:
        """Start a task of the program and wait for its result."""

    async def start_waiter(self, key: str, steps: int) -> None:
        """Start the task that waits for a signal, and return once it waits."""
        raise NotImplementedError

    async def wake_waiter(self, key: str) -> int:
        """Signal that task and wait for its result."""
        raise NotImplementedError

    async def add(self, key: str) -> int:
        """Add one to a counter actor, which returns its count."""
        raise NotImplementedError

    async def turn(self, key: str, text: str) -> int:
        """Take a turn with a chat actor, which returns the length of its history."""
        raise NotImplementedError

    async def stored_bytes(self) -> int:
        """A total that grows by what a chat costs to keep."""
        raise NotImplementedError

    async def start_answers(self, agents: int, tokens: int) -> None:
        """Start so many agents, numbered from 0, each of which streams an answer."""
        raise NotImplementedError

    def read_answer(self, number: int) -> AsyncIterator[str]:
        """The text that one of those agents streams, as it arrives."""
        raise NotImplementedError

    async def answer_lengths(self) -> list[int]:
        """Wait for the results of those agents."""
        raise NotImplementedError

    def logging(self) -> AbstractAsyncContextManager[Callable[[], Awaitable[int]]]:
        """Gives a function for the size of the server's log, which only grows during the block."""
        raise NotImplementedError
