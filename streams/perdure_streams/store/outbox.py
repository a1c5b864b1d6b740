"""Carries commands from a partition's outbox to the partitions that they are for."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from perdure_streams.errors import LimitExceeded, PerdureError
from perdure_streams.protocol import commands
from perdure_streams.store.batcher import LARGE_BYTES
from perdure_streams.store.operations import relaying
from perdure_streams.store.operations.requester import Requester

log = logging.getLogger("perdure")


class Host(Requester, Protocol):
    """What a relay needs of the store that it belongs to."""

    label: str

    def spawn(self, function: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None: ...

    def complain(self, message: str) -> None: ...


class OutboxRelay:
    """Empties an outbox in the background whenever a call reports commands in it."""

    def __init__(self, store: Host) -> None:
        self._store = store
        # The partitions being emptied, and whether each has been written to meanwhile.
        self._again: dict[int, bool] = {}

    async def emptied(self, seconds: float = 30.0) -> None:
        """Wait, for a while, until what this process has posted has arrived."""
        give_up = time.monotonic() + seconds
        while self._again and time.monotonic() < give_up:
            await asyncio.sleep(0.005)

    async def flush(self, partition: int, seconds: float = 30.0) -> None:
        """The same for all that is in an outbox now, whose sender may have died."""
        give_up = time.monotonic() + seconds
        ends = at_first = await relaying.outbox_ends(self._store, partition)
        while ends and ends[0] <= at_first[1] and time.monotonic() < give_up:
            self.wake(partition)
            await asyncio.sleep(0.005)
            ends = await relaying.outbox_ends(self._store, partition)

    def wake(self, partition: int) -> None:
        if partition not in self._again:
            self._store.spawn(self._empty, partition)
        self._again[partition] = True

    async def _empty(self, source: int) -> None:
        delivered = b""
        try:
            while self._again[source] or delivered:
                self._again[source] = False
                delivered = await self._carry(source, delivered)
        except PerdureError as error:  # the next poll of this partition tries again
            self._store.complain(f"Messages between partitions are held up: {error}")
        finally:  # whatever went wrong, or no later wake would start another
            del self._again[source]

    async def _carry(self, source: int, delivered: bytes) -> bytes:
        """Deliver a page. Returns its last id, which the next request removes from the outbox."""
        store = self._store
        page = await relaying.outbox(store, source, delivered)
        # A large command goes last in its round. If the server refuses it, none has overtaken it.
        accepted = []
        for posted in page:
            accepted.append(relaying.accept(store, source, posted))
            if len(posted.command) > LARGE_BYTES // 2:
                try:
                    await accepted[-1]
                except LimitExceeded as error:
                    log.error("A message between runs was refused. %s", error)
                    refusal = commands.encode(commands.oversized(posted.command))
                    accepted[-1] = relaying.accept(store, source, posted._replace(command=refusal))
        if b"gap" in await asyncio.gather(*accepted):
            log.error("%s has lost messages that it had acknowledged.", store.label)
        return page[-1].id if page else b""
