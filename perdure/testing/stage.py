"""What is behind a test's environment: its server, its worker, and the passing of its time."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import Context
from typing import Any
from unittest.mock import patch

from perdure.app import App
from perdure.testing.client import KitClient
from perdure.testing.clock import Clock
from perdure.testing.server import InProcess, Server, fake_engine
from perdure.testing.steps import StepCall, Steps
from perdure.testing.worker import KitWorker
from perdure_streams.errors import ConfigError
from perdure_streams.store.operations import fleet
from perdure_streams.store.script import key_prefix
from perdure_streams.store.servers.durability import Durability
from perdure_streams.store.store import Store

# Whatever is under way reaches the server within fewer passes of the event loop than this.
QUIET_PASSES = 40
POLL_SECONDS = 0.002


class Stage:
    """Starts, crashes and replaces the test's worker, and moves its clock."""

    def __init__(
        self, app: App, clock: Clock, partitions: int, replay: bool, patience: float
    ) -> None:
        self.app, self.clock, self.partitions = app, clock, partitions
        self.server = Server(fake_engine(), clock.tick)
        self.topology = InProcess(self.server)
        self.steps = Steps(clock, self._took_effect)
        self.worker: KitWorker | None = None
        self.clients: list[KitClient] = []
        #: The crashes to come. Each says whether a step that has just run is the one.
        self.traps: list[Callable[[StepCall], bool]] = []
        self._replay, self._patience = replay, patience
        self._task: asyncio.Task[None] | None = None

    def in_place_of_the_server(self) -> AbstractContextManager[object]:
        """Meanwhile nothing that the app does can reach its real server."""
        if self.app.registry.clients:
            raise ConfigError(
                f"The app {self.app.name} is connected already. Enter the test kit first, and once."
            )
        ways: dict[str, Any] = {
            "open_topology": lambda: nullcontext(self.topology),
            "open_client": self.open_client,
            "worker": self._same_worker,
        }
        patches: AbstractContextManager[object] = patch.multiple(self.app, **ways)
        return patches

    @asynccontextmanager
    async def _same_worker(self, *args: Any, **kwargs: Any) -> AsyncIterator[KitWorker]:
        yield await self.running()

    @asynccontextmanager
    async def open_client(self) -> AsyncIterator[KitClient]:
        app, topology = self.app, self.topology
        relaxed = Durability(topology, relaxed=True)
        async with Store.open(app.name, topology, app.sanitizer, self.partitions, relaxed) as store:
            # A batcher would add the real time since its last reply, and so run ahead of the
            # server.
            for partition in range(store.partitions):
                batcher: Any = store.batcher(partition)
                batcher.now = lambda: self.clock.milliseconds
            client = KitClient(app.registry, store)
            self.clients.append(client)
            try:
                yield client
            finally:
                self.clients.remove(client)

    # The worker.

    async def running(self) -> KitWorker:
        """The worker, started if need be. Raises whatever kept it from starting."""
        if self._task is None:
            self._task = asyncio.create_task(self._serve(), context=Context())
        while self.worker is None or not self.worker.started or self.worker.over.is_set():
            if self._task.done():
                self._task.result()
            await asyncio.sleep(0)
        return self.worker

    async def _serve(self) -> None:
        if self.app.registry.lacks_version:
            self.app.registry.version = "test"
        while True:
            async with self.open_client() as client, AsyncExitStack() as stack:
                worker = KitWorker(client, self.server, self._replay)
                worker.stand_ins = self.steps
                self.worker = worker  # first, since steps may run before it has finished starting
                await stack.enter_async_context(worker.running())
                for hook in self.app.worker_hooks:
                    await stack.enter_async_context(hook(worker))
                worker.started = True
                await worker.over.wait()
                for partition in range(self.partitions):
                    await fleet.evict(client.store, partition, worker.id, worker.crashed)
            if self._task is None:
                return

    async def stop(self) -> None:
        if self._task is not None:
            try:
                worker = await self.running()
            finally:
                task, self._task = self._task, None
            worker.halt(crashed=False)
            await task

    def _took_effect(self, call: StepCall) -> None:
        if self.worker is None or self.worker.over.is_set():
            return
        for trap in self.traps:
            if trap(call):
                self.traps.remove(trap)
                self.worker.halt(crashed=True)
                return

    # Time.

    async def quiet(self) -> KitWorker:
        """Wait until nothing is under way but the bodies of steps."""
        while True:
            worker, commands = await self.running(), self.server.commands
            for _ in range(QUIET_PASSES):
                await asyncio.sleep(0)
            if commands != self.server.commands or worker.over.is_set():
                continue
            # A step that has ended in the last few passes has yet to reach the server.
            if any(a.scheduled or a.committer.is_under_way for a in worker.activations.values()):
                continue
            if not (self._replay and worker.unload_idle()):
                return worker

    def busy(self, worker: KitWorker, patience: float) -> bool:
        """Whether a step is at work, and has been for no longer than `patience`."""
        steps, now = self.steps, time.monotonic()
        resting = sum(
            steps.asleep(f) or f.in_line or now - f.began > patience for f in list(steps.flights)
        )
        return sum(a.attempts.running for a in worker.activations.values()) > resting

    async def settle(self) -> None:
        while True:
            if self.busy(await self.quiet(), self._patience):
                await asyncio.sleep(POLL_SECONDS)
            elif (due := self.next_due()) is not None and due <= self.clock.milliseconds:
                await self.move_to(due)
            else:
                return

    def next_due(self) -> int | None:
        dues = self.steps.deadlines()
        for partition in range(self.partitions):
            timers = key_prefix(self.app.name, partition) + "timers"
            first = self.server.ask("ZRANGE", timers, 0, 0, "WITHSCORES")
            dues += [int(float(score)) for score in first[1:]]
        return min(dues, default=None)

    async def move_to(self, milliseconds: int) -> None:
        worker = await self.running()
        self.clock.move_to(milliseconds)
        worker.beats.beat()  # else it would seem to have been silent for all that time
        self.steps.wake()
        for partition in range(self.partitions):
            worker.poller.look(partition)

    async def advance(self, milliseconds: int) -> None:
        await self.settle()
        while (due := self.next_due()) is not None:
            # The server adds a millisecond to each timer, lest it fire early. That one is free.
            gap = max(due - self.clock.milliseconds - 1, 0)
            if gap > milliseconds:
                break
            milliseconds -= gap
            await self.move_to(due)
            await self.settle()
        await self.move_to(self.clock.milliseconds + milliseconds)
        await self.settle()

    # The data.

    def _keys(self) -> list[bytes]:
        # Clients stay connected, so the numbers of their calls must not go back.
        return [key for key in self.server.ask("KEYS", "*") if not key.endswith(b"}:calls")]

    async def save(self) -> tuple[int, dict[bytes, bytes]]:
        await self.stop()
        return self.clock.microseconds, {key: self.server.ask("DUMP", key) for key in self._keys()}

    async def restore(self, saved: tuple[int, dict[bytes, bytes]]) -> None:
        await self.stop()
        self.clock.microseconds, dumps = saved
        for key in self._keys():
            if key in dumps or not key.endswith(b"}:meta"):
                self.server.ask("DEL", key)
        for key, dump in dumps.items():
            self.server.ask("RESTORE", key, 0, dump)
