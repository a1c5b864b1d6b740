"""Which runs a caller may read, and for how long."""

import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, Protocol

from perdure.http.caller import Caller, Owned
from perdure.http.exchange import Exchange
from perdure_streams.store.operations import reading

#: An event stream sends nothing on the strength of an answer of `authorize` that is older.
AUTHORIZED_SECONDS = 30.0


class Listed(Owned, Protocol):
    """A run's record or its status."""

    @property
    def name(self) -> str: ...
    @property
    def parent(self) -> str | None: ...


class Readable:
    """A caller reads its own runs of what is exposed, and its own runs below those.

    The app may give any other run the caller's project only to charge it there.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._known: dict[str, bool] = {}

    async def has(self, run: Listed) -> bool:
        verdict = self._verdict(run)
        return await self.has_id(run.parent or "") if verdict is None else verdict

    async def has_id(self, run_id: str) -> bool:
        below = []
        while (verdict := self._known.get(run_id)) is None:
            self._known[run_id] = False  # for now, since ids that are used again can form a ring
            below.append(run_id)
            record = await reading.run_record(self._exchange.app.client.store, run_id)
            if record is None or (verdict := self._verdict(record)) is not None:
                break
            run_id = record.parent or ""
        self._known |= dict.fromkeys(below, bool(verdict))
        return bool(verdict)

    def _verdict(self, run: Listed) -> bool | None:
        """None if it is the same as for the parent."""
        if not self._exchange.caller.owns(run):
            return False
        return run.name in self._exchange.exposure.calls or (None if run.parent else False)


async def while_authorized(
    frames: AsyncIterable[Any], caller: Caller, ask: Callable[[], Awaitable[Caller]], last: bytes
) -> AsyncGenerator[Any]:
    """The frames for as long as `ask` gives the caller's scope, and if it stops, `last`."""

    async def still_holds() -> bool:
        with suppress(Exception):  # the reader learns the reason when it comes back
            now = await ask()
            return (now.project, now.session) == (caller.project, caller.session)
        return False

    asked = time.monotonic()
    async with aclosing(frames) as source:  # type: ignore[type-var]
        async for frame in source:
            if time.monotonic() - asked >= AUTHORIZED_SECONDS:
                if not await still_holds():
                    yield last
                    return
                asked = time.monotonic()
            yield frame
