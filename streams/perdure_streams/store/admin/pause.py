"""Having an app to oneself: other processes' calls wait, as they do through a failover."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Self

from perdure_streams.errors import ConfigError, PerdureError, Unavailable
from perdure_streams.protocol.constants import PAUSE_MS
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.admin.scanning import command, direct, scan
from perdure_streams.store.operations import fleet, transfer
from perdure_streams.store.outbox import OutboxRelay
from perdure_streams.store.script import key_prefix
from perdure_streams.store.servers.durability import check_durability
from perdure_streams.store.servers.topology import Topology
from perdure_streams.store.settings import Settings, agree
from perdure_streams.store.store import Store

PAUSE_SECONDS = PAUSE_MS / 1000


class NoSuchApp(ConfigError):
    """The server has no app of that name."""


class _NoRelay(OutboxRelay):
    """The relay of a paused app, which carries nothing."""

    def wake(self, partition: int) -> None:
        """Commands stay where they are: moving one would change what is being copied."""


class Exclusive(Store):
    """A store that can pause its app, to export it, import it or change its key."""

    _paused: set[int]
    _doubt: str | None = None

    @classmethod
    @asynccontextmanager
    async def on(
        cls,
        app: str,
        topology: Topology,
        settings: Settings,
        session: str | None = None,
        history: str | None = None,
    ) -> AsyncIterator[Self]:
        """`history` is as for `Store.open`, but the stores are compared only when it is used."""
        durability, history = await check_durability(topology, app), history or topology.history_url
        store = cls(app, topology, durability, settings, Sanitizer(), history)
        store.session, store.relay, store._paused = session or store.session, _NoRelay(store), set()
        try:
            store.spawn(store._watch_batchers)
            store.spawn(store._prolong)
            yield store
        except BaseException:
            with suppress(PerdureError, TimeoutError):
                async with asyncio.timeout(3):
                    await store.unpause()
            raise
        finally:
            await store._close()

    async def reopen(self, partition: int) -> None:
        for each in sorted({0, partition}):
            settings = await agree(self.topology, self.app, each, self._settings, importing=True)
            if settings.id != self.app_id:
                raise ConfigError(f"The app {self.app} has been replaced meanwhile")

    def on_loss(self, partition: int) -> None:
        if partition == 0 or self.batcher(partition).time:
            self._doubt = "the server lost data"

    async def live_workers(self) -> int:
        return len(await fleet.live_workers(self, test="leased"))

    async def pause(self, partitions: Iterable[int]) -> bool:
        """Returns whether an import was left unfinished. Waits if another process has the app."""
        return b"importing" in await asyncio.gather(*map(self._pause, partitions))

    async def unpause(self, imported: bool = False) -> None:
        """Raises `Unavailable` unless nobody else can have written since the pause began."""
        paused, self._paused = self._paused, set()
        complete = imported and self._doubt is None
        if b"lapsed" in await asyncio.gather(
            *(transfer.unpause(self, n, complete) for n in paused)
        ):
            self._doubt = f"this process was out of touch for over {PAUSE_SECONDS:g} s"
        if self._doubt is not None:
            raise Unavailable(f"The copy of {self.app} is void: {self._doubt}. Start it again.")

    async def _pause(self, partition: int, again: bool = False) -> bytes:
        milliseconds = round(PAUSE_SECONDS * 1000)
        reply = await transfer.pause(self, partition, milliseconds, again)
        if not again:
            self._paused.add(partition)
        return reply

    async def _prolong(self) -> None:
        while True:
            await asyncio.sleep(PAUSE_SECONDS / 8)
            # One that fails lets the pause lapse, which `unpause` finds.
            renewals = (self._pause(partition, again=True) for partition in self._paused)
            await asyncio.gather(*renewals, return_exceptions=True)

    def key_pages(self) -> AsyncGenerator[list[tuple[int, str]]]:
        """Pages of the app's keys, as `scan` gives them."""
        return scan(self, "*")


async def existing_settings(topology: Topology, app: str) -> Settings:
    """Unlike opening an app, this does not create it."""
    prefix = key_prefix(app, 0)
    async with direct(topology, topology.node(prefix)) as connection:
        if not await command(connection, "EXISTS", prefix + "meta"):
            raise NoSuchApp(f"There is no app {app} on {topology.label}. Check its name and URL.")
    return await agree(topology, app, 0, Settings.new(topology, None))
