"""perdure with default settings, on a Redis that syncs every write."""

import importlib
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.processes import SCRIPTS, Process, until
from benchmarks.redis_server import perdure_server, stored_bytes
from benchmarks.systems.base import System

PROGRAM = "benchmarks.apps.on_perdure"


class Perdure(System):
    ready_line = "ready"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with perdure_server(self.folder) as self.redis:
            # Each server gets an App of its own, which reads the environment anew.
            sys.modules.pop(PROGRAM, None)
            self._program = importlib.import_module(PROGRAM)
            async with self._program.app:
                yield

    async def version(self) -> str:
        server = await self.redis.info("server")
        return f"perdure {version('perdure')} on Redis {server['redis_version']}"

    def launch_worker(self, log: Path) -> Process:
        return Process(log, SCRIPTS / "perdure", "worker", f"{PROGRAM}:app")

    async def task(self, name: str, **arguments: Any) -> Any:
        return await getattr(self._program, name)(*arguments.values())

    async def start_waiter(self, key: str, steps: int) -> None:
        before = (await self.task("tally")).get("steps", 0)
        run = await self._program.waiter.options(id=key).spawn(steps)

        async def waits() -> bool:
            executed = (await self.task("tally")).get("steps", 0) - before
            return bool(executed >= steps and (await run.status()).phase == "waiting")

        await until(waits, "the run's phase to be 'waiting'", every=0.05)

    async def wake_waiter(self, key: str) -> int:
        run = self._program.app.get_run(key)
        await run.signal("go", True)
        return int(await run.result())

    async def add(self, key: str) -> int:
        return int(await self._program.Counter.ref(key).add(1))

    async def turn(self, key: str, text: str) -> int:
        return int(await self._program.Chat.ref(key).turn(text))

    async def stored_bytes(self) -> int:
        return await stored_bytes(self.redis)
