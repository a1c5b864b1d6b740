"""DBOS on PostgreSQL, polling far more often than its default of once a second."""

import os
import pwd
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psycopg
from dbos import DBOSClient

from benchmarks import tools
from benchmarks.apps.on_dbos import NAME, POOL, STREAM
from benchmarks.processes import HOST, Process, free_ports, output_of
from benchmarks.systems.base import System

QUEUE = "bench"
POLLING = 0.005
# With many runs in flight, faster polling crowds out the work.
CROWDED_POLLING = dict.fromkeys(("W2", "W2s", "W9a", "W9b", "W9c"), 0.1)


def _unprivileged(folder: Path) -> dict[str, Any]:
    """Options for running PostgreSQL in `folder`: it refuses to run as root."""
    if os.geteuid() != 0:
        return {"cwd": folder}
    nobody = pwd.getpwnam("nobody")
    shutil.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": folder, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Dbos(System):
    ready_line = "worker ready"
    streaming_agents = 50

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        programs, (port,) = tools.postgres_programs(), free_ports(1)
        data, options = self.folder / "data", _unprivileged(self.folder)
        init = ["-U", "bench", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        output_of(programs / "initdb", "-D", data, *init, **options)
        # fsync and synchronous_commit are on by default.
        command = (programs / "postgres", "-D", data, "-h", HOST, "-p", str(port), "-k", "")
        server = Process(self.folder / "postgres.log", *command, **options)
        self.server_pid = server.pid
        self._url = f"postgresql://bench@{HOST}:{port}/postgres"
        try:
            await server.prints("ready to accept connections")
            async with super().working("creating the tables"):
                pass
            self._client = DBOSClient(
                system_database_url=self._url,
                system_database_pool_size=POOL,
                application_name=NAME,
                use_listen_notify=True,
            )
            try:
                yield
            finally:
                self._client.destroy()
        finally:
            server.stop(signal.SIGQUIT)

    async def version(self) -> str:
        server = output_of(tools.postgres_programs() / "postgres", "--version").split()[2]
        return f"DBOS {version('dbos')} on PostgreSQL {server}"

    @asynccontextmanager
    async def working(self, workload: str) -> AsyncIterator[None]:
        self._polling = CROWDED_POLLING.get(workload, POLLING)
        # Before the worker starts, or it would begin at the last workload's interval.
        await self._client.register_queue_async(QUEUE, polling_interval_sec=self._polling)
        async with super().working(workload):
            yield

    def launch_worker(self, log: Path) -> Process:
        program = "benchmarks.apps.on_dbos"
        return Process(log, sys.executable, "-m", program, self._url)

    async def task(self, name: str, **arguments: Any) -> Any:
        handle: Any = await self._client.enqueue_async(
            {"queue_name": QUEUE, "workflow_name": name}, **arguments
        )
        return await handle.get_result(polling_interval_sec=self._polling)

    async def start_waiter(self, key: str, steps: int) -> None:
        await self._client.enqueue_async(
            {"queue_name": QUEUE, "workflow_name": "waiter", "workflow_id": key}, steps
        )
        await self._client.get_event_async(key, "waiting")
        # Otherwise the next worker would replay it while starting, before the clock does.
        await self._client.cancel_workflow_async(key)

    async def wake_waiter(self, key: str) -> int:
        await self._client.send_async(key, True, "go")
        handle = await self._client.resume_workflow_async(key, queue_name=QUEUE)
        return int(await handle.get_result(polling_interval_sec=self._polling))

    async def start_answers(self, agents: int, tokens: int) -> None:
        self._answers: list[Any] = [
            await self._client.enqueue_async(
                {"queue_name": QUEUE, "workflow_name": "streamed"}, seed, tokens
            )
            for seed in range(agents)
        ]

    def read_answer(self, number: int) -> AsyncIterator[str]:
        return self._client.read_stream_async(self._answers[number].workflow_id, STREAM)

    async def answer_lengths(self) -> list[int]:
        return [await each.get_result(polling_interval_sec=POLLING) for each in self._answers]

    @asynccontextmanager
    async def logging(self) -> AsyncIterator[Callable[[], Awaitable[int]]]:
        async with await psycopg.AsyncConnection.connect(self._url, autocommit=True) as connection:

            async def size() -> int:
                rows = await connection.execute("SELECT pg_current_wal_lsn() - '0/0'")
                return int((await rows.fetchall())[0][0])

            yield size
