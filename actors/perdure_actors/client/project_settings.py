"""Projects' settings, which a worker keeps for as long as it hears of no change."""

import asyncio
from functools import partial

from perdure_streams.process.tasks import start_task
from perdure_streams.store.operations.projects import UNSET, ProjectRecord, project_record
from perdure_streams.store.store import Notification, Store

MOST_KEPT = 100_000


class ProjectSettings:
    """The spending in the records that it gives may be old."""

    def __init__(self, store: Store) -> None:
        self._store, self._follows = store, False
        self._last: dict[str, ProjectRecord] = {}
        self._current: set[str] = set()
        self._reads: dict[str, asyncio.Task[ProjectRecord]] = {}

    def follow(self) -> None:
        """Keep settings from now on. The process must be listening to the workers' channel."""
        self._follows = True
        self._store.notifications[b"project"] = self._changed
        self._store.gap_callbacks.append(self._missed)

    def known(self, name: str) -> ProjectRecord | None:
        return self._last[name] if name in self._current else None

    def last_known(self, name: str) -> ProjectRecord:
        return self._last.get(name, UNSET)

    async def get(self, name: str) -> ProjectRecord:
        if not self._follows:
            return await project_record(self._store, name)
        if name in self._current:
            return self._last[name]
        if name not in self._reads:
            self._reads[name] = start_task(project_record(self._store, name, patient=True))
            self._reads[name].add_done_callback(partial(self._keep, name))
        return await asyncio.shield(self._reads[name])

    def _keep(self, name: str, read: asyncio.Task[ProjectRecord]) -> None:
        succeeded = not read.cancelled() and read.exception() is None
        if self._reads.get(name) is read:  # or else there has been a change since it was asked
            del self._reads[name]
            if succeeded:
                self._current.add(name)
        if succeeded:
            self._last.pop(name, None)
            self._last[name] = read.result()
        if len(self._last) > MOST_KEPT:
            self._last = dict([*self._last.items()][MOST_KEPT // 2 :])
            self._current &= self._last.keys()

    def _changed(self, partition: int, notification: Notification) -> None:
        name = notification[1].decode()
        self._current.discard(name)
        self._reads.pop(name, None)

    def _missed(self, partition: int) -> None:
        self._current.clear()
        self._reads.clear()
