"""A new server, a worker of the shared program and a connected client, each its own process."""

import os
import secrets
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from statistics import median

import psutil
from redis.asyncio import Redis

from benchmarks.features import _program
from benchmarks.processes import HOST, SCRIPTS, Process, free_ports
from benchmarks.redis_server import new_server

APP = f"{_program.__name__}:app"


class Rig:
    def __init__(self, redis: Redis, folder: Path, processes: ExitStack) -> None:
        self.redis, self.folder, self._processes = redis, folder, processes
        self._worker: Process | None = None

    async def start(self, *command: str | Path) -> Process:
        """Start a program that says when it is ready. It ends with the rig."""
        process = Process(self.folder / f"{secrets.token_hex(4)}.log", *command)
        self._processes.callback(process.stop)
        await process.prints("ready")
        return process

    async def serve(self, module: str, *args: str) -> int:
        """Start a module that listens on the port that it is given, and return that port."""
        (port,) = free_ports(1)
        await self.start(sys.executable, "-m", f"{__package__}.{module}", str(port), *args)
        return port

    async def new_worker(self, *flags: str, warm: bool = True) -> None:
        """Replace the worker. If `warm`, the new one has run a task and another actor's handler."""
        self.stop_worker()
        self._worker = await self.start(SCRIPTS / "perdure", "worker", APP, "--grace=0", *flags)
        if warm:
            await _program.sequence(3)
            await _program.Counter.ref("warm-up").add()

    def stop_worker(self) -> None:
        if self._worker is not None:
            self._worker.stop()

    @property
    def worker(self) -> psutil.Process:
        assert self._worker is not None
        return psutil.Process(self._worker.pid)


@asynccontextmanager
async def new_rig(*flags: str, delay_ms: float = 0) -> AsyncIterator[Rig]:
    """`flags` are the worker's. `delay_ms` is added to every round trip to the server."""
    async with new_server() as (redis, folder):
        with ExitStack() as processes:
            rig = Rig(redis, folder, processes)
            if delay_ms:
                server = str((await redis.info("server"))["tcp_port"])
                port = await rig.serve("_delay", server, str(delay_ms))
                os.environ["PERDURE_URL"] = f"redis://{HOST}:{port}"
            async with _program.app:
                await rig.new_worker(*flags)
                yield rig
            rig.stop_worker()  # before any proxy


async def elapsed_ms(job: Awaitable[object]) -> float:
    began = time.perf_counter()
    await job
    return 1000 * (time.perf_counter() - began)


async def median_ms(job: Callable[[], Awaitable[object]], rounds: int) -> float:
    return median([await elapsed_ms(job()) for _ in range(rounds)])
