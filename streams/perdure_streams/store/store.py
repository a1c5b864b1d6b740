"""One process's access to one app's data."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

import msgpack

from perdure_streams.errors import ConfigError, MustRestart, Unavailable, Unreadable
from perdure_streams.history.history import History
from perdure_streams.process.tasks import start_task
from perdure_streams.protocol.commands import Arg
from perdure_streams.protocol.constants import CHANNEL_PROCESS
from perdure_streams.protocol.ids import partition_of, random_id
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store import masks
from perdure_streams.store.batcher import Batcher, Goodbye, Operation, Request
from perdure_streams.store.listener import Listener, Subscription
from perdure_streams.store.outbox import OutboxRelay
from perdure_streams.store.script import key_prefix
from perdure_streams.store.servers.durability import Durability, check_durability
from perdure_streams.store.servers.topology import Topology
from perdure_streams.store.settings import Settings, agree
from perdure_streams.vault import Vault

log = logging.getLogger("perdure")

CLOSING_SECONDS = 3.0
SUBSCRIBING_SECONDS = 30.0
WATCH_SECONDS = RESTART_SECONDS = 1.0
COMPLAINT_SECONDS = 60.0
_CANCELLED = "something cancelled one of its tasks"

Notification = list[Any]


class Store:
    """One process's connection to one app: its batchers, subscriptions and background tasks."""

    def __init__(
        self,
        app: str,
        topology: Topology,
        durability: Durability,
        settings: Settings,
        sanitizer: Sanitizer,
        history: str | None = None,
    ) -> None:
        self.app, self.topology, self.durability = app, topology, durability
        self.label = topology.label
        #: This process's name on the server: new at each start.
        self.session = random_id()
        self.partitions = settings.partitions
        self.app_id = settings.id
        self.vault = Vault(settings.data_key(topology), sanitizer, history is not None)
        self.listener = Listener(topology, self.keep_running)
        self.relay = OutboxRelay(self)
        self.history = History(self, history)
        #: What to do with each kind of notification. It is given the partition and the
        #: notification.
        self.notifications: dict[bytes, Callable[[int, Notification], None]] = {}
        #: Called with a partition whose notifications may have been missed, or whose data was lost.
        self.gap_callbacks: list[Callable[[int], None]] = []
        self.loss_callbacks: list[Callable[[int], None]] = [self.history.distrust]
        self.on_failure: Callable[[BaseException], None] | None = None
        #: Told the size and the seconds of each call.
        self.on_call: Callable[[int, float], None] | None = None
        self._settings = settings
        self._batchers: dict[tuple[int, bool], Batcher] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._outage = self._closed = False
        self._complaints: dict[str, float] = {}
        #: Whether it has asked the server to forget its calls.
        self.leaving = False

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        app: str,
        topology: Topology,
        sanitizer: Sanitizer,
        partitions: int | None = None,
        durability: Durability | None = None,
        history: str | None = None,
        check_history: bool = True,
    ) -> AsyncIterator["Store"]:
        """Check the server and the key. `partitions` matters only for an app that is new.

        `history` is the URL of the history store, unless that is the server's own. Without
        `check_history`, a wrong one is refused only when it is used.
        """
        proposal = Settings.new(topology, partitions)
        durability = durability or await check_durability(topology, app)
        settings = await agree(topology, app, 0, proposal)
        store = cls(app, topology, durability, settings, sanitizer, history or topology.history_url)
        try:
            store.keep_running(store._watch_batchers)
            await store.listen(CHANNEL_PROCESS + store.session)
            shared = await masks.share(store, store.vault, settings.masks)
            store._settings = replace(store._settings, masks=shared)
            if check_history and (history or settings.has_history or topology.has_history):
                await store.history.open()
            yield store
        finally:
            await store._close()

    def spawn(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Run something in the background until the store closes. If it dies, the store fails."""
        if self._closed:
            return
        task = start_task(function(*args), Context())
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def keep_running(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """The same for something that can simply be started again if it raises."""

        async def restarting() -> None:
            while True:
                try:
                    return await function(*args)
                except Exception:
                    log.exception("A background task of perdure failed, and is started again.")
                await asyncio.sleep(RESTART_SECONDS)

        self.spawn(restarting)

    def fail(self, error: BaseException) -> None:
        """Something that this process relies on has stopped for good."""
        if self.on_failure is not None:
            self.on_failure(error)

    def partition_of(self, run_id: str) -> int:
        return partition_of(run_id, self.partitions)

    def batcher(self, partition: int, bulk: bool = False) -> Batcher:
        """The `bulk` one is for large commits, which on a slow link would hold up all others."""
        batcher = self._batchers.get((partition, bulk))
        if batcher is None:
            batcher = self._batchers[partition, bulk] = Batcher(self, partition, bulk)
            self.spawn(self._run_batcher, batcher)
        return batcher

    def submit(self, partition: int, operation: Operation, bulk: bool = False) -> None:
        if self._closed:
            operation.failed(Unavailable("The app has been closed. Call it inside `async with`."))
        else:
            self.batcher(partition, bulk).submit(operation)

    def request(
        self,
        partition: int,
        name: str,
        *args: Arg,
        patient: bool = False,
        size: int = 0,
        bulk: bool = False,
    ) -> Request:
        """Queue an operation of the batch script. Operations are carried out in this order.

        This is for the typed stubs in `operations`. Other code calls those.
        """
        words = [str(arg) if isinstance(arg, int) else arg for arg in args]
        request = Request(name, words, patient, size)
        self.submit(partition, request, bulk)
        return request

    async def listen(self, channel: str) -> list[Subscription]:
        """Pass every partition's notifications on this channel to `notifications`."""
        waiting = set(range(self.partitions))
        subscribed = asyncio.Event()

        def gap(partition: int) -> None:
            waiting.discard(partition)
            if not waiting:
                subscribed.set()
            self._gap(partition)

        subscriptions = [
            Subscription(key_prefix(self.app, n) + channel, partial(self._hear, n), partial(gap, n))
            for n in range(self.partitions)
        ]
        for subscription in subscriptions:
            self.listener.subscribe(subscription)
        try:
            async with asyncio.timeout(SUBSCRIBING_SECONDS):
                await subscribed.wait()
        except TimeoutError:
            raise Unavailable(
                f"Cannot subscribe to {self.app}:* on {self.label}. Check that every primary is "
                "up, and the user's channel permissions against docs/servers.md."
            ) from None
        return subscriptions

    async def reopen(self, partition: int) -> None:
        """Give a partition the app's settings: it is new, or it has been emptied."""
        settings = await agree(self.topology, self.app, 0, self._settings)
        if settings.partitions != self.partitions:
            raise MustRestart(f"The app {self.app} was made anew with other partitions. Restart.")
        if settings.id != self.app_id:
            data_key = settings.data_key(self.topology)
            self.vault = Vault(data_key, self.vault.sanitizer, self.history.in_use)
            self.app_id = settings.id
            self.vault.sanitizer.use_stored(masks.rules_in(self.vault, settings.masks))
        self._settings = settings
        if (
            partition
            and (await agree(self.topology, self.app, partition, settings)).id != settings.id
        ):
            raise ConfigError(
                f"Only part of the app {self.app} is left on {self.label}. Restore it from a "
                f"backup, or delete the rest of its keys, {self.app}:*."
            )

    def on_loss(self, partition: int) -> None:
        # Partitions other than the first get their settings when they are first used.
        if partition and not self.batcher(partition).time:
            return
        log.error("%s has lost data of the app %s. Runs in it are gone.", self.label, self.app)
        self.distrust(partition)

    def on_posted(self, partition: int) -> None:
        """The partition's outbox has commands to carry."""
        self.relay.wake(partition)

    def distrust(self, partition: int) -> None:
        """Have everything that is cached of this partition dropped."""
        for callback in (*self.loss_callbacks, *self.gap_callbacks):
            callback(partition)

    def report_outage(self, error: BaseException | None) -> None:
        if error is not None and not self._outage:
            log.warning("Waiting for %s: %s", self.label, error)
        elif error is None and self._outage:
            log.warning("%s is back.", self.label)
        self._outage = error is not None

    def report_full_memory(self) -> None:
        cure = "run `perdure doctor`" if self.history.in_use else "give the app a history store"
        self.complain(
            f"The memory of {self.label} is full, so no step starts and new runs are refused. "
            f"Raise maxmemory, {cure}, or delete finished runs."
        )

    def report_no_notifications(self, reason: str) -> None:
        self.complain(
            f"{self.label} refuses to publish notifications, so runs may be noticed late or not at "
            f"all: {reason}. Check the user's permissions against docs/servers.md."
        )

    def complain(self, message: str, error: BaseException | None = None) -> None:
        """Log a warning that may recur, at most once a minute."""
        now = time.monotonic()
        if now - self._complaints.get(message, -COMPLAINT_SECONDS) >= COMPLAINT_SECONDS:
            recent = {m: t for m, t in self._complaints.items() if now - t < COMPLAINT_SECONDS}
            self._complaints = recent | {message: now}
            log.warning("%s", message, exc_info=error)

    def _hear(self, partition: int, message: bytes) -> None:
        # An empty message only tests whether anybody is listening.
        for notification in msgpack.unpackb(message, raw=True) if message else ():
            try:
                if (handle := self.notifications.get(notification[0])) is not None:
                    handle(partition, notification)
            except Unreadable:
                self._gap(partition)

    def _gap(self, partition: int) -> None:
        for callback in self.gap_callbacks:
            callback(partition)

    async def _run_batcher(self, batcher: Batcher) -> None:
        """`asyncio.run` ends by cancelling every task, yet leaving takes calls to the server."""
        try:
            await batcher.run()
        except asyncio.CancelledError:
            if not self._closed:
                batcher.suspend(partial(self.spawn, self._run_batcher, batcher))
                self.fail(RuntimeError(_CANCELLED))
                # Steps were cancelled too, which must not be committed as their failure.
                self.distrust(batcher.partition)
            raise

    async def _watch_batchers(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for batcher in list(self._batchers.values()):
                await batcher.check(WATCH_SECONDS)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            if not self._closed:
                self.fail(RuntimeError(_CANCELLED))
        elif (error := task.exception()) is not None:
            log.error("A background task of perdure failed.", exc_info=error)
            self.fail(error)

    async def _close(self) -> None:
        give_up = time.monotonic() + (0 if self._outage else CLOSING_SECONDS)
        try:
            await self.relay.emptied(give_up - time.monotonic())
            self.leaving = True
            goodbyes = [Goodbye(batcher) for batcher in self._batchers.values()]
            for batcher, goodbye in zip(self._batchers.values(), goodbyes, strict=True):
                batcher.submit(goodbye)
            with suppress(TimeoutError):
                async with asyncio.timeout(give_up - time.monotonic()):
                    await asyncio.gather(*goodbyes, return_exceptions=True)
        finally:
            self._closed = True
            tasks = list(self._tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self.history.close()
