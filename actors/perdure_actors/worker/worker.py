"""A worker: it holds the activations, and starts and stops what serves them."""

import asyncio
import json
import logging
import os
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import Context
from functools import partial
from typing import Any

import anyio

from perdure_actors.api.steps import Step
from perdure_actors.api.system_actors import SYSTEM_QUEUE
from perdure_actors.client.client import Client
from perdure_actors.durations import Duration, seconds
from perdure_actors.model.context import current
from perdure_actors.model.hooks import Hooks
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_actors.replay.sandbox.selftest import check_interpreter
from perdure_actors.worker.activation import Activation
from perdure_actors.worker.committer import Committer
from perdure_actors.worker.failure_log import masked
from perdure_actors.worker.pacing import Pacer
from perdure_actors.worker.poller import Poller
from perdure_actors.worker.reaper import Reaper
from perdure_actors.worker.slots import Slots
from perdure_actors.worker.threads import Threads
from perdure_actors.worker.trials import Trials
from perdure_actors.worker.versions import code_of, following_versions
from perdure_streams.errors import ConfigError, PerdureError, Unavailable
from perdure_streams.process import clock, forks
from perdure_streams.process.tasks import start_task
from perdure_streams.protocol.entries import FORMAT, decode
from perdure_streams.protocol.ids import check_key
from perdure_streams.store.heartbeat.heartbeat import Heartbeat
from perdure_streams.store.operations import fleet
from perdure_streams.store.operations.fleet import Lease
from perdure_streams.store.store import Notification

log = logging.getLogger("perdure")

CONCURRENCY = 256
LEASE_SECONDS = 10.0
GRACE_SECONDS = 30.0
SHORTEST_LEASE = 0.2
TICKING_SECONDS = 0.0005
LEAVING_SECONDS = 5.0


class Worker:
    """Executes an app's runs in this process."""

    def __init__(
        self,
        client: Client,
        concurrency: int = CONCURRENCY,
        lease: Duration = LEASE_SECONDS,
        queues: Sequence[str] = (DEFAULT_QUEUE,),
        grace: Duration = GRACE_SECONDS,
    ) -> None:
        if type(concurrency) is not int or concurrency < 1:
            raise ConfigError(f"The worker's concurrency is {concurrency!r}. It must be 1 or more.")
        self.lease = seconds(lease, "The worker's lease")
        if self.lease < SHORTEST_LEASE:
            raise ConfigError(
                f"The worker's lease is {lease!r}. It must be {SHORTEST_LEASE} s or more."
            )
        if isinstance(queues, str) or not queues:
            raise ConfigError(
                f'The worker\'s queues are {queues!r}. Give a list, like ["default"].'
            )
        self.queues = list(
            dict.fromkeys([SYSTEM_QUEUE, *(check_key("A queue", q) for q in queues)])
        )
        self.grace = seconds(grace, "The worker's grace")
        check_interpreter()
        self.client, self.store, self.registry = client, client.store, client.registry
        self.id, self.pid = self.store.session, os.getpid()
        self.loop = asyncio.get_running_loop()
        self.hooks: Hooks = self.registry.hooks
        #: Functions that run in place of steps' own, in tests.
        self.stand_ins: dict[Step[..., Any], Callable[..., Any]] = {}
        self.code = code_of(self.registry)
        #: Those of its queues that workers of a newer version serve.
        self.outdated: set[str] = set()
        self.draining = False
        self.poller, self.pacer = Poller(self), Pacer(self.loop)
        self.slots = Slots(concurrency, self.poller.consider)
        self.trials = Trials(concurrency)
        #: The size of a snapshot that the server has refused, if it has.
        self.refused_snapshot = sys.maxsize
        self.threads = Threads(max(concurrency, 32))
        self.activations: dict[str, Activation] = {}
        self._woken: deque[Activation] = deque()
        self._ticking = False
        self.steps: set[Any] = set()  # the tasks of the steps in flight
        self._variables = Context()
        self._variables.run(current.set, client)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Worker"]:
        """Execute runs. Leaving normally lets steps in flight finish, for up to `grace`."""
        store, reaper = self.store, Reaper(self, self.poller)
        heartbeat = self.make_heartbeat(reaper.alert)
        store.notifications |= {
            b"entry": self._hear,
            b"check": self._hear,
            b"followed": self._followed,
            b"evicted": self._evicted,
        }
        store.gap_callbacks.append(self._gap)
        store.loss_callbacks.append(self._lose)
        if self.hooks.called:
            store.on_call = partial(self.call_hooks, self.hooks.called)
        async with AsyncExitStack() as stack:
            stack.enter_context(forks.default_signals_in_children())
            for resource in self.registry.resources:
                await stack.enter_async_context(resource.opened(self.client))
            stack.push_async_callback(self._leave, heartbeat)
            await heartbeat.start()
            # Before it hears of any work, it must know whether new runs are for a newer version.
            if self.registry.version is not None:
                await stack.enter_async_context(following_versions(self, self.poller))
            await store.listen("work")
            self.client.project_settings.follow()
            # Not a task group, which would wrap the exceptions of the user's block.
            for service in (self.poller.run, reaper.run):
                store.keep_running(service)
            store.keep_running(self._pulse, heartbeat)
            with self._stopping_on_failure(stack):
                yield self
                await self.drain()

    @contextmanager
    def _stopping_on_failure(self, stack: AsyncExitStack) -> Iterator[None]:
        """A worker that cannot go on must not keep its leases: interrupt the block, and raise."""
        host, failures = asyncio.current_task(), list[BaseException]()
        assert host is not None

        def stop(error: BaseException) -> None:
            # However the block ends, it claims nothing more and has no steps to wait for.
            self.draining, self.grace = True, 0.0
            if not failures and not host.cancelling():
                failures.append(error)
                log.critical("This worker stops, as it cannot go on: %s", error)
                if not host.cancel():  # the block was entered by a task that has ended since
                    self._closing = start_task(stack.aclose())

        self.store.on_failure = stop
        try:
            yield
        except asyncio.CancelledError:
            if not failures or host.uncancel():
                raise
            if isinstance(failures[0], PerdureError):
                raise failures[0] from None
            raise Unavailable(
                f"The worker has stopped: {failures[0]!r}. Start it again."
            ) from failures[0]
        finally:
            self.store.on_failure = None

    def make_heartbeat(self, on_death: Callable[[], None]) -> Heartbeat:
        about = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "format": FORMAT,
            "queues": self.queues,
            **self.code,
            "concurrency": self.slots.size,
            "started": round(time.time() * 1000),
        }
        store = self.store
        return Heartbeat(
            store.topology, store.app, self.id, self.lease, json.dumps(about), on_death
        )

    async def drain(self) -> None:
        """Stop claiming, let the steps in flight finish, and release every actor."""
        self.draining = True
        if running := sum(activation.attempts.running for activation in self.activations.values()):
            log.info("Waiting up to %g s for %d steps to finish.", self.grace, running)
        for activation in self.activations.values():
            activation.wake()
        with anyio.move_on_after(self.grace + 0.5):
            while self.activations or not self.poller.idle:
                await anyio.sleep(0.005)

    async def _leave(self, heartbeat: Heartbeat) -> None:
        self.draining = True
        with anyio.CancelScope(shield=True):
            await self._commit_outcomes()
            for activation in list(self.activations.values()):
                activation.committer.abandon()
            for task in self.steps:
                task.cancel()
            if self.steps:
                await asyncio.wait(self.steps, timeout=1.0)
            with anyio.move_on_after(LEAVING_SECONDS):
                async with anyio.create_task_group() as group:
                    for partition in range(self.store.partitions):
                        group.start_soon(self._give_back, partition)
            await heartbeat.stop()

    async def _commit_outcomes(self) -> None:
        """Even in a hurry, a step that has finished should not have to run again."""
        with anyio.move_on_after(1.0):
            while any(
                a.committer.loaded and not a.committer.settled for a in self.activations.values()
            ):
                await anyio.sleep(0.005)

    async def _pulse(self, heartbeat: Heartbeat) -> None:
        while True:
            heartbeat.loop_is_alive()
            await anyio.sleep(1.0)

    # Activations.

    def activate(
        self, partition: int, lease: Lease, confirmed: float, doubtful: bool
    ) -> Activation:
        if (stale := self.activations.get(lease.address)) is not None:
            stale.committer.abandon()
        activation = self.activations[lease.address] = Activation(self, partition, lease)
        activation.take_slot()
        activation.committer.confirmed = confirmed
        # At once and not in its turn: a cancel or a lost lease must be heard before the run begins.
        loaded, lease.loaded = lease.loaded, []
        activation.committer.start(loaded)
        if doubtful:
            activation.committer.check()
        return activation

    def forget(self, activation: Activation, fenced: bool) -> None:
        if self.activations.get(activation.committer.address) is activation:
            del self.activations[activation.committer.address]
        if fenced and not self.draining:
            self.call_hooks(self.hooks.fenced)

    def schedule(self, activation: Activation) -> None:
        self._woken.append(activation)
        if not self._ticking:
            self._ticking = True
            self._tick_soon()

    def _tick_soon(self) -> None:
        self.loop.call_soon(self._tick, context=self._variables)

    def _tick(self) -> None:
        # A few at a time, so that the server works on their commits while the rest are ticked.
        woken, deadline = self._woken, clock.monotonic() + TICKING_SECONDS
        try:
            for _ in range(len(woken)):
                woken.popleft().tick()
                if clock.monotonic() > deadline:
                    break
        finally:
            if not woken:
                self._ticking = False
            elif woken[0].committer.batcher.has_a_backlog:
                # One pass later, so that a reply which has come is followed by the next call first.
                self.loop.call_soon(self._tick_soon)
            else:
                self._tick_soon()

    def offer(self, committer: Committer, freed: int) -> None:
        self.poller.offer(committer, freed)

    def claim_children(self, committer: Committer) -> None:
        self.poller.claim_children(committer)

    def has_rival(self, project: str, priority: int) -> bool:
        return self.poller.backlogs.has_rival(project, priority)

    # What the store reports.

    def _hear(self, partition: int, notification: Notification) -> None:
        address = notification[1].decode()
        activation = self.activations.get(address)
        if activation is None or activation.committer.closing:
            self.poller.missed(partition, address)
        elif notification[0] == b"entry":
            activation.committer.notified(notification[2].decode(), decode(*notification[3:]))
        else:
            self.poller.missed(partition, address)  # it may be about a newer lease than this one
            activation.committer.check()

    def _followed(self, partition: int, notification: Notification) -> None:
        if (activation := self.activations.get(notification[1].decode())) is not None:
            activation.followed()

    def _evicted(self, partition: int, notification: Notification) -> None:
        if not self.draining:
            self.complain("This worker was taken for dead, and its actors have moved to others.")
            self._gap(partition)

    def _in(self, partition: int) -> list[Activation]:
        return [a for a in self.activations.values() if a.committer.batcher.partition == partition]

    def _gap(self, partition: int) -> None:
        self.poller.missed(partition, None)
        self.poller.look(partition)
        for activation in self._in(partition):
            activation.committer.check()

    def _lose(self, partition: int) -> None:
        """The server has gone back in time, so nothing that is cached can be trusted."""
        for activation in self._in(partition):
            activation.committer.abandon()
        self.poller.handoffs.close(partition)
        self.store.spawn(self._give_back, partition)

    async def _give_back(self, partition: int) -> None:
        # asyncio lets sys.exit() in any task end the loop, and `asyncio.run` then cleans up while
        # it handles that. It counts as a death, so that a run which keeps causing it is parked.
        crashed = isinstance(sys.exception(), SystemExit)
        try:
            await fleet.evict(self.store, partition, self.id, crashed)
        except PerdureError as error:
            self.complain(f"Cannot give actors back: {error}")

    def call_hooks(self, hooks: tuple[Callable[..., None], ...], *args: object) -> None:
        for hook in hooks:
            try:
                hook(*args)
            except Exception as error:
                self.hook_failed(hook, error)

    def hook_failed(self, hook: Callable[..., None], error: Exception) -> None:
        name = getattr(hook, "__qualname__", "A hook")
        sanitizer = self.store.vault.sanitizer
        message = f"{name} failed: {sanitizer.text(repr(error))}"
        self.store.complain(message, masked(error, sanitizer))

    # Logging.

    def complain(self, message: str) -> None:
        self.store.complain(message)
