"""The counts and the health of this process's workers, and of those that it has spawned.

Each child process rewrites a small file of its own, and the parent adds the files up. The counts
of a child that has died stay in the totals, so no counter goes back.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import msgpack

from perdure.ops.metrics.meter import Meter, Table, merge
from perdure_actors.worker.worker import Worker
from perdure_streams.protocol.ids import random_id

FOLDER_VARIABLE = "PERDURE_METRICS_FOLDER"
PULSE_SECONDS = 0.5


def prepare_multiprocess(folder: Path) -> None:
    """Have the workers in processes spawned from now on report to this one, through `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ[FOLDER_VARIABLE] = f"{os.getpid()}:{folder.resolve()}"


class Pulse(NamedTuple):
    """A worker, when its event loop last came round."""

    time: float  # on `time.monotonic`, which the processes of a machine share
    draining: bool
    slots: int
    busy: int


class Reading(NamedTuple):
    """The counts and pulses at one moment."""

    tables: dict[str, Table]
    pulses: list[Pulse]


class Processes:
    """Gathers them from this process and its children."""

    def __init__(self, app: str) -> None:
        self.meter = Meter()
        self._app, self._id = app, random_id()
        self._pulses: dict[str, Pulse] = {}
        self._departed: dict[str, Table] = {}
        self._lock = threading.Lock()

    @asynccontextmanager
    async def watch(self, worker: Worker) -> AsyncIterator[None]:
        self.meter.expect(worker.registry.definitions)
        if worker.store.history.in_use:
            worker.store.history.on_moved = self.meter.moved
            self.meter.moved(0, 0)
        self._note(worker)
        # The store outlasts this block, so what is committed during the drain is reported too.
        worker.store.keep_running(self._keep_noting, worker)
        await asyncio.sleep(0)  # a task that is cancelled before it starts runs no `finally`
        yield

    async def _keep_noting(self, worker: Worker) -> None:
        try:
            while True:
                await asyncio.sleep(PULSE_SECONDS)
                self._note(worker)
        finally:
            del self._pulses[worker.id]
            self._write(worker)

    def _note(self, worker: Worker) -> None:
        slots = worker.slots
        busy = slots.size - slots.free
        self._pulses[worker.id] = Pulse(time.monotonic(), worker.draining, slots.size, busy)
        self._write(worker)

    def _folder(self, as_parent: bool) -> Path | None:
        parent, _, folder = os.environ.get(FOLDER_VARIABLE, "").partition(":")
        return Path(folder) if folder and (parent == str(os.getpid())) == as_parent else None

    def _write(self, worker: Worker) -> None:
        if (folder := self._folder(as_parent=False)) is None:
            return
        path = folder / f"{os.getpid()}-{self._id}-{self._app}.counts"
        draft = path.with_suffix(".draft")
        try:
            draft.write_bytes(msgpack.packb(self._own()))
            draft.replace(path)
        except OSError as error:
            worker.complain(f"Cannot pass metrics on to the parent process: {error}")

    def _own(self) -> Reading:
        return Reading(self.meter.tables(), list(self._pulses.values()))

    def read(self) -> Reading:
        """Any thread may call this."""
        total = self._own()
        with self._lock:
            for child in self._children():
                merge(total.tables, child.tables)
                total.pulses.extend(child.pulses)
            merge(total.tables, self._departed)
        return total

    def _children(self) -> Iterator[Reading]:
        folder = self._folder(as_parent=True)
        for path in folder.glob("*.counts") if folder else ():
            pid, _, app = path.stem.split("-", 2)
            if app != self._app:
                continue
            # Asked first: a file that is read after its writer's death is final.
            alive = _exists(int(pid))
            tables, pulses = msgpack.unpackb(
                path.read_bytes(), use_list=False, strict_map_key=False
            )
            if alive:
                yield Reading(tables, [Pulse(*pulse) for pulse in pulses])
            else:
                merge(self._departed, tables)
                path.unlink()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
