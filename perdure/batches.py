"""Taking from an async iterator all that it has ready, for readers that pay by the handover."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_ITEMS = 256


async def batches(items: AsyncIterator[T]) -> AsyncGenerator[list[T]]:
    """The items in order, in lists that end wherever the source has to wait. It closes the source.

    So no item waits for a later one. Between two lists the source advances by one item at most,
    which keeps a slow reader from piling up more than the page that the source has read.
    """
    pump = _Pump(items)
    try:
        while batch := await pump.take():
            yield batch
        pump.task.result()
    finally:
        pump.task.cancel()
        await asyncio.wait([pump.task])


class _Pump(Generic[T]):
    """Advances the source in a task of its own, so that a taker runs only when the source waits."""

    def __init__(self, items: AsyncIterator[T]) -> None:
        self._ready: list[T] = []
        self._wanted, self._news = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._run(items))
        self.task.add_done_callback(self._ended)

    async def take(self) -> list[T]:
        """Empty once the source has ended or failed."""
        if not self.task.done():
            self._wanted.set()
            await (asyncio.sleep(0) if self._ready else self._news.wait())
            self._wanted.clear()
            self._news.clear()
        batch, self._ready = self._ready, []
        return batch

    async def _run(self, items: AsyncIterator[T]) -> None:
        try:
            async for item in items:
                self._ready.append(item)
                self._news.set()
                if len(self._ready) >= MOST_ITEMS:
                    self._wanted.clear()
                await self._wanted.wait()
        finally:
            if isinstance(items, AsyncGenerator):
                await items.aclose()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._news.set()
        if not task.cancelled():
            task.exception()  # if its reader has left, a failure is nobody's to log
