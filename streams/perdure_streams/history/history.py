"""One process's access to the history store, from its event loop."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio
from anyio import to_thread

from perdure_streams.errors import ConfigError, HistoryRefused, HistoryUnavailable, MustRestart
from perdure_streams.history.rows import Mark
from perdure_streams.process import clock, greenlets
from perdure_streams.store.operations import moving
from perdure_streams.store.operations.requester import Requester
from perdure_streams.store.servers.durability import Durability
from perdure_streams.vault import Vault

if TYPE_CHECKING:
    from perdure_streams.history.database import Database

log = logging.getLogger("perdure")

T = TypeVar("T")

THREADS = 4
# A call that takes longer than this is given up, as one to a frozen server would never end.
CALL_SECONDS = 30.0
# After a failure, calls fail at once for this long. Each might otherwise wait for a lost host.
REST_SECONDS = 0.5


class Host(Requester, Protocol):
    """What this needs of the store that it belongs to."""

    app: str
    app_id: str
    label: str
    partitions: int
    vault: Vault
    durability: Durability

    def fail(self, error: BaseException) -> None: ...

    def complain(self, message: str) -> None: ...


class History:
    """Runs the database's calls in threads, having checked that the two stores belong together.

    Nothing is imported or connected until it is first used, which a short program never does.
    """

    def __init__(self, store: Host, url: str | None) -> None:
        self._store, self.url = store, url
        self._database: Database | None = None
        self._checked = False
        self._checking = asyncio.Lock()
        self._threads = anyio.CapacityLimiter(THREADS)
        self._failure: HistoryUnavailable | None = None
        self._failed_at = 0.0
        #: Told how many runs, and how many bytes of entries and snapshots, each turn has moved.
        self.on_moved: Callable[[int, int], None] = lambda runs, size: None

    @property
    def in_use(self) -> bool:
        return self.url is not None

    def distrust(self, partition: int) -> None:
        """Redis has lost data, so the two stores must be compared again."""
        self._checked = False

    async def open(self) -> None:
        """Refuse a wrong database now. One that is down is checked when it is back."""
        try:
            await self.call(lambda _: None)
        except HistoryRefused as error:
            # A process that is running waits instead, as it must while a database is restored.
            raise ConfigError(*error.args) from None
        except HistoryUnavailable as error:
            self._store.complain(str(error))

    async def close(self) -> None:
        if (database := self._database) is not None:
            self._database = None
            with anyio.move_on_after(1.0, shield=True):
                await self.in_a_thread(database.close)

    async def call(self, function: "Callable[[Database], T]") -> T:
        """Raises `HistoryUnavailable` while the database is down."""
        try:
            return await self._call(function)
        except MustRestart as error:
            self._checked = False
            self._store.fail(error)
            raise

    async def call_unchecked(self, function: "Callable[[Database], T]") -> T:
        """For a database that may not be the app's. It is checked anew before the next `call`."""
        database, self._checked = await self._connect(), False
        return await self.in_a_thread(lambda: function(database))

    async def _call(self, function: "Callable[[Database], T]") -> T:
        if self._failure is not None and clock.monotonic() - self._failed_at < REST_SECONDS:
            raise HistoryUnavailable(*self._failure.args)
        was_checked = self._checked
        try:
            return await self._attempt(function)
        except HistoryUnavailable:
            if not was_checked:
                raise
        # The pool's connections may date from before a restart of the database.
        return await self._attempt(function)

    async def _attempt(self, function: "Callable[[Database], T]") -> T:
        try:
            database = self._database if self._checked else None
            database = database or await self._check()
            result = await self.in_a_thread(lambda: function(database))
        except HistoryUnavailable as error:
            self._checked, self._failure, self._failed_at = False, error, clock.monotonic()
            raise
        self._failure = None
        return result

    async def in_a_thread(self, work: Callable[[], T]) -> T:
        async with self._threads:  # waiting for a thread is no sign of an outage
            with anyio.move_on_after(CALL_SECONDS):
                if greenlets.is_patched():  # anyio's threads would be greenlets
                    return await asyncio.to_thread(work)  # the blocking client's are real
                one = anyio.CapacityLimiter(1)
                return await to_thread.run_sync(work, abandon_on_cancel=True, limiter=one)
        raise HistoryUnavailable(f"The history store has not answered for {CALL_SECONDS:g} s.")

    async def _connect(self) -> "Database":
        store, url = self._store, self.url
        if url is None:
            raise MustRestart(
                f"The app {store.app} keeps its past in a history store, and this process has been "
                "given none. Set PERDURE_HISTORY_URL, or App(history=), as for its workers."
            )

        def connect() -> "Database":
            from perdure_streams.history.database import Database

            return Database(url, store.app, store.app_id, store.partitions, store.vault)

        if self._database is None or self._database.vault is not store.vault:
            await self.close()
            self._database = await self.in_a_thread(connect)
        return self._database

    async def _check(self) -> "Database":
        failure = self._failure
        async with self._checking:
            if self._failure is not None and self._failure is not failure:
                raise HistoryUnavailable(*self._failure.args)
            database = await self._connect()
            if not self._checked:
                await self._compare(database)
                self._checked = True
            return database

    async def _turns(self, database: "Database") -> tuple[list[moving.Backlog], dict[int, int]]:
        """Each partition as Redis has it, and then its turn as the database has it."""
        store = self._store
        before = await asyncio.gather(*(moving.backlog(store, n) for n in range(store.partitions)))
        turns = await self.in_a_thread(lambda: database.attach(before[0].paired))
        if not before[0].paired:
            paired = await moving.pair(store, database.attached.store)
            if paired != database.attached.store:
                turns = await self.in_a_thread(lambda: database.attach(paired))
        return before, turns

    async def _compare(self, database: "Database") -> None:
        store = self._store
        before, turns = await self._turns(database)
        for partition, turn in turns.items():
            if turn < before[partition].stored:
                raise database.rolled_back(turn, Mark(partition, before[partition].stored))
            # A turn may have been written since Redis was asked.
            if turn <= before[partition].issued:
                continue
            if turn <= (issued := (await moving.backlog(store, partition)).issued):
                continue
            problem = (
                f"{store.label} has been restored to an earlier point than {database.label} (turn "
                f"{issued} of partition {partition}, and not {turn})"
            )
            if not store.durability.relaxed:
                raise MustRestart(
                    f"{problem}, so runs that have finished may run again. Restore it to a later "
                    "point, or accept that with `perdure history accept`."
                )
            log.error("%s.", problem)
            await moving.accept_turn(store, Mark(partition, turn))

    async def accept(self) -> bool:
        """Go on with the two stores as they are. Returns whether one had lost anything."""
        before, turns = await self._turns(await self._connect())
        differing = [
            Mark(partition, turn)
            for partition, turn in turns.items()
            if not max(before[partition].stored, 0) <= turn <= before[partition].issued
        ]
        for mark in differing:
            await moving.accept_turn(self._store, mark)
        return bool(differing)
