"""The test's worker: the real one, which also serves every queue and replays at every chance."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from perdure.testing.server import Server, words_of
from perdure_actors.client.client import Client
from perdure_actors.model.hooks import Middleware, RunInfo
from perdure_actors.model.side_queues import Resting
from perdure_actors.worker.activation import Activation
from perdure_actors.worker.worker import Worker
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import FORMAT, Entry
from perdure_streams.store.script import BEAT, key_prefix
from perdure_streams.store.store import Notification

# Replaying after every step takes quadratic time, so past this many it is done at each doubling.
EVERY_STEP_UP_TO = 64


class Beats:
    """A heartbeat with no helper process. It beats when it is told to."""

    def __init__(self, worker: Worker, server: Server) -> None:
        self._worker, self._server = worker, server

    def beat(self, leaving: bool = False) -> Any:
        return self._server.execute(self.command(leaving))

    def command(self, leaving: bool) -> list[bytes]:
        worker = self._worker
        prefix = key_prefix(worker.store.app, 0)
        about = {"host": "test", "pid": 0, "started": 0, "concurrency": worker.slots.size}
        about |= {"format": FORMAT, "queues": worker.queues, "version": worker.registry.version}
        description = "" if leaving else json.dumps(about)
        arguments = (prefix, worker.id, int(worker.lease * 1000), description)
        return words_of((*BEAT.command(prefix, cached=False), *arguments))

    async def start(self) -> None:
        self.beat()

    def loop_is_alive(self) -> None:
        self.beat()

    async def stop(self) -> None:
        self.beat(leaving=True)


class KitWorker(Worker):
    """A `Worker` with no helper process."""

    def __init__(self, client: Client, server: Server, replay: bool) -> None:
        store = client.store
        prefixes = [key_prefix(store.app, n) for n in range(store.partitions)]
        used = [
            n.decode() for prefix in prefixes for n in server.ask("SMEMBERS", prefix + "queues")
        ]
        super().__init__(client, queues=["default", *sorted(filter(_is_ordinary, used))])
        self.beats = Beats(self, server)
        self.started = self.crashed = False
        #: Set when it is to stop.
        self.over = asyncio.Event()
        store.notifications[b"ready"] = self._serve_queue
        if replay:
            self.hooks = self.hooks.added(_Replayer(self))

    def make_heartbeat(self, on_death: Callable[[], None]) -> Any:
        return self.beats

    def _serve_queue(self, partition: int, notification: Notification) -> None:
        queue = notification[1].decode()
        if _is_ordinary(queue) and queue not in self.queues:
            self.poller.serve(queue)
        self.poller.learn_of(queue)
        self.poller.look(partition)

    def halt(self, crashed: bool) -> None:
        """Stop at once. Whatever has not been sent to the server is lost."""
        self.draining, self.crashed = True, self.crashed or crashed
        for activation in list(self.activations.values()):
            activation.committer.abandon()
        self.over.set()

    def unload_idle(self) -> bool:
        """Let go of the actors that only wait. Returns whether there were any."""
        idle = [a for a in self.activations.values() if _can_unload(a) and a.committer.settled]
        for activation in idle:
            activation.release(again=activation.dispatcher.has_work)
        return bool(idle)


def _is_ordinary(queue: str) -> bool:
    return Resting.of(queue) is None


def _can_unload(activation: Activation) -> bool:
    committer, attempts = activation.committer, activation.attempts
    return committer.loaded and not (committer.closing or attempts.running or attempts.starting)


class _Replayer(Middleware):
    """Unloads a run when a step has been recorded, unless that would interrupt another."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._steps: Counter[str] = Counter()

    def committed(self, run: RunInfo, entry: Entry) -> None:
        if isinstance(entry, (kinds.End, kinds.Continue)):
            del self._steps[run.id]
        elif isinstance(entry, kinds.Step):
            self._steps[run.id] += 1
            count, activation = self._steps[run.id], self._worker.activations.get(run.address)
            due = count <= EVERY_STEP_UP_TO or count.bit_count() == 1
            if due and activation and activation.dispatcher.execution and _can_unload(activation):
                activation.release(again=True)
