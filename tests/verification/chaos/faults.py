"""A server, workers that each reach it through a proxy, and the things that go wrong for them."""

import asyncio
import math
import multiprocessing
import os
import signal
from contextlib import ExitStack

from tests.support.processes import until
from tests.support.servers import PostgresServer, Proxy, RedisServer
from tests.verification.chaos import workload
from tests.verification.chaos.judge import require
from tests.verification.chaos.probes import PROBES
from tests.verification.chaos.workload import LEASE, note

WORKERS = 3
# A new worker is a fork of a process that has done the imports, so that kills can be frequent.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([workload.__name__])


class Host:
    def __init__(self, proxy, log):
        self.proxy, self._log = proxy, log
        self.start()

    def start(self):
        environment = {**os.environ, "PERDURE_URL": self.proxy.url}
        self.process = PROCESSES.Process(target=workload.serve, args=(environment, self._log))
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()


class Site(ExitStack):
    def __init__(self, log, rng):
        self.has_history = False
        super().__init__()
        self._log, self.rng = log, rng
        self.hosts, self.database = [], None
        self._free = asyncio.Queue()
        self._server_turn, self._database_turn = asyncio.Lock(), asyncio.Lock()

    def open_history(self, kind):
        """Returns its URL."""
        self.has_history = True
        if kind == "sqlite":
            return f"sqlite:///{self._log.with_name('history.sqlite')}"
        self.database = self.enter_context(PostgresServer())
        return self.database.create_database()

    def open(self):
        # Frequent rewrites keep restarts short, and get killed halfway too.
        self.server = self.enter_context(RedisServer(auto_aof_rewrite_min_size="8mb"))
        self.client_proxy = self.enter_context(Proxy(self.server))
        for _ in range(WORKERS):
            host = Host(self.enter_context(Proxy(self.server)), self._log)
            self.callback(host.kill)
            self.hosts.append(host)
            self._free.put_nowait(host)

    def plan(self, count):
        """So many faults in a random order. One deck and the probes have every kind."""
        deck = (
            [self.kill_worker] * 5
            + [self.freeze_worker] * 3
            + [self.isolate_worker] * 2
            + [self.cut_worker, self.drop_reply] * 3
            + [self.cut_client] * 3
            + [self.kill_server]
            + [self.kill_database] * (2 if self.database else 0)
        )
        probes = list(PROBES) * math.ceil(count / 100)  # they are slow, and so rare
        faults = (probes + deck * count)[:count]
        self.rng.shuffle(faults)
        return faults

    async def inflict(self, fault, group):
        """Start a fault once there is a host that is not in the middle of one.

        A probe waits for every host, and is over when this returns.
        """

        async def suffer(host):
            await fault(host)
            self._free.put_nowait(host)

        if fault in PROBES:
            hosts = [await self._take_host() for _ in self.hosts]
            await fault(self)
            for host in hosts:
                self._free.put_nowait(host)
        else:
            group.create_task(suffer(await self._take_host()))

    async def _take_host(self):
        host = await self._free.get()
        require(host.process.is_alive(), f"the worker {host.process.pid} died by itself")
        return host

    def restart_the_dead(self):
        for host in self.hosts:
            if not host.process.is_alive():
                host.start()

    async def kill_worker(self, host):
        note("fault", fault="kill a worker", pid=host.process.pid)
        host.kill()
        host.start()

    async def freeze_worker(self, host):
        os.kill(host.process.pid, signal.SIGSTOP)
        note("fault", fault="freeze a worker", pid=host.process.pid)
        await asyncio.sleep(self.rng.uniform(0.5, 2.5) * LEASE)
        os.kill(host.process.pid, signal.SIGCONT)

    async def isolate_worker(self, host):
        note("fault", fault="cut a worker off for a while", pid=host.process.pid)
        host.proxy.refusing = True
        host.proxy.cut()
        await asyncio.sleep(self.rng.uniform(0.2, 2) * LEASE)
        host.proxy.refusing = False

    async def cut_worker(self, host):
        note("fault", fault="cut a worker's connections", pid=host.process.pid)
        host.proxy.cut()

    async def drop_reply(self, host):
        # A worker that has no work commits nothing, but it always polls.
        dropped = [host.proxy.drop_reply(word) for word in (b"\ncommit\r", b"\npoll\r")]
        await until(lambda: any(event.is_set() for event in dropped), "a reply to drop")
        note("fault", fault="drop a worker's reply", pid=host.process.pid)

    async def cut_client(self, _):
        note("fault", fault="cut the client's connections")
        self.client_proxy.cut()
        self.client_proxy.drop_reply(b"\nsignal\r")

    async def kill_server(self, _):
        async with self._server_turn:
            note("fault", fault="kill Redis")
            self.server.kill()
            await asyncio.to_thread(self.server.start)

    async def kill_database(self, _):
        async with self._database_turn:
            note("fault", fault="kill PostgreSQL")
            await asyncio.to_thread(self.database.kill)
            await asyncio.sleep(self.rng.uniform(0, 1.5))
            await asyncio.to_thread(self.database.start)
