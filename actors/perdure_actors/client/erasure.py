"""The kernel's part in erasing a project. The caller removes what extensions keep of it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from perdure_actors.client.client import Client
from perdure_actors.client.reader import client_of
from perdure_actors.model.definitions import Registry, Target
from perdure_streams.errors import LimitExceeded, PerdureError
from perdure_streams.protocol.ids import split_address, user_of
from perdure_streams.store.admin.erasing import ProjectSweep
from perdure_streams.store.operations import erasing, reading

BEAT_SECONDS = 1.0


class Erasure:
    """One process's work on an erase, from a client or a step. Several may work on the same one."""

    #: What its methods raise once another process has ended the erase.
    Ended = erasing.ErasureEnded

    def __init__(self, client: Client, project: str) -> None:
        self._client, self._store = client, client.store
        self.registry, self.project = client.registry, project
        self._standing_by: list[str] = []

    @classmethod
    def of(cls, registry: Registry | None, project: str) -> "Erasure":
        """For the app of `app.registry`, or in a step for that of its worker."""
        return cls(client_of(registry), project)

    @classmethod
    async def under_way(cls, digest: str) -> "tuple[Erasure, float] | None":
        """In a step: an unfinished erase, and for how many seconds nobody has been at it."""
        client = client_of(None)
        progress = await erasing.progress(client.store, digest)
        return (cls(client, progress.project), progress.silent_for / 1000) if progress else None

    async def begin(self, stand_by: Target | None = None) -> None:
        """Refuse the project's new work from now on.

        `stand_by` is a task with a delay. It is started first, with the digest for `under_way`, and
        `end` deletes its run.
        """
        store = self._store
        if store.history.in_use:
            await store.history.call(lambda _: None)  # nothing is begun that cannot be finished now
        while True:
            run_id = await self._start(stand_by) if stand_by else None
            await erasing.begin(store, self.project)
            # After an outage just now, the task may have looked too early, and found nothing to do.
            record = await reading.run_record(store, run_id) if run_id else None
            if not record or not record.mail:
                return

    async def _start(self, stand_by: Target) -> str | None:
        try:
            self._standing_by.append(await self._client.send(stand_by, [user_of(self.project)], {}))
        except LimitExceeded:  # with the server's memory full, a delete must still work
            return None
        return self._standing_by[-1]

    async def beat(self) -> None:
        """Say that this process is at work, and make sure that the erase has not ended."""
        await erasing.beat(self._store, self.project)

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        """Keep calling `beat` for the length of an `async with`."""

        async def repeat() -> None:
            while True:
                await asyncio.sleep(BEAT_SECONDS)
                with suppress(PerdureError, self.Ended):  # the work itself meets these too
                    await self.beat()

        task = asyncio.create_task(repeat())
        try:
            yield
        finally:
            task.cancel()

    async def sweep(self) -> list[tuple[str, str]]:
        """Remove all that the kernel has. Gives the type and key of each shared actor."""
        shared = await ProjectSweep(self._store, self.project).run()
        for tidy in self.registry.after_delete:
            await tidy()
        return [split_address(address) for address in shared]

    async def tally(self, what: str, count: int) -> None:
        """Add to the counts of what has been removed."""
        await erasing.tally(self._store, self.project, what, count)

    async def end(self) -> Counter[str]:
        """Accept the project's work again. Gives the counts, unless another process got them."""
        await self._store.relay.emptied()
        counts = await erasing.end(self._store, self.project)
        for run_id in self._standing_by:
            await self._client.delete_run(run_id)
        return counts
