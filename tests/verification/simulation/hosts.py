"""A simulated process: the real worker or client, with virtual stand-ins for its threads."""

import asyncio
from contextlib import asynccontextmanager

from perdure.testing.worker import Beats
from perdure_actors.client.client import Client
from perdure_actors.worker.worker import Worker
from perdure_streams.errors import PerdureError
from perdure_streams.store.heartbeat.heartbeat import Heartbeat
from perdure_streams.store.servers.durability import Durability
from perdure_streams.store.store import Store
from tests.verification.simulation.network import Network
from tests.verification.simulation.program import app
from tests.verification.simulation.scheduler import Process

# As seldom as beat.lua allows: after 0.45 s with no beat it suspects an outage.
BEAT_SECONDS = 0.4


class Host:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.process = Process(world.scheduler, name)
        self.network = Network(world, self.process)
        self.worker = None
        self.leaving = asyncio.Event()

    @asynccontextmanager
    async def connected(self):
        network, relaxed = self.network, Durability(self.network, relaxed=True)
        history = self.world.history and "the simulation's database"
        async with Store.open(
            app.name, network, app.sanitizer, self.world.partitions, relaxed, history
        ) as store:
            yield Client(app.registry, store)

    async def serve(self):
        rng = self.world.rng
        while self.worker is None:
            try:
                async with self.connected() as client:
                    self.worker = _Worker(
                        client, rng.choice((1, 2, 8)), rng.choice((1, 2)), grace=1
                    )
                    self.worker.threads = _Threads(self)
                    async with self.worker.running():
                        if self.world.history:
                            self.world.history.start_mover(client.store)
                        await self.leaving.wait()
            except (PerdureError, ConnectionError):
                if self.worker is not None:
                    raise
                await asyncio.sleep(0.3)  # it could not start, and is started again
        self.kill()

    def kill(self):
        self.process.kill()
        self.world.died(self.process)
        self.network.cut()


class _Worker(Worker):
    def make_heartbeat(self, on_death):
        return _Heartbeat(self, on_death)


class _Heartbeat(Heartbeat):
    def __init__(self, worker, on_death):
        store = worker.store
        super().__init__(store.topology, store.app, worker.id, worker.lease, "beat", on_death)
        self._beats = Beats(worker, store.topology.server)

    async def start(self):
        self._again()
        await self._registered.wait()

    def _again(self):
        self._next = self._loop.call_later(BEAT_SECONDS, self._again)
        if reply := self._send(leaving=False):
            self._beaten(*reply)

    async def stop(self):
        self._next.cancel()
        self._send(leaving=True)

    def _send(self, leaving):
        network = self._topology
        if not network.reachable:
            return None
        return network.world.execute(network.process, self._beats.command(leaving))


class _Threads:
    """The work is done at once, and its outcome comes later. Nothing can interrupt it."""

    def __init__(self, host):
        self._host = host

    def submit(self, work, announce, place):
        assert not announce, "the simulation has no timeout on a plain def step"
        process = self._host.process
        future = process.create_future()
        try:
            outcome = (work(), None)
        except Exception as error:
            outcome = (None, error)
        delay = self._host.world.step_seconds()
        process.call_later(delay, lambda: future.done() or future.set_result(outcome))
        return None, future
