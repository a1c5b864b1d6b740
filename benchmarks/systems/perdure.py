"""perdure with default settings, on a Redis that syncs every write."""

import asyncio
import importlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.processes import SCRIPTS, Process, until
from benchmarks.redis_server import perdure_server, stored_bytes
from benchmarks.systems.base import System


class Perdure(System):
    ready_line = "ready"
    program = "benchmarks.apps.on_perdure"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with perdure_server(self.folder) as self.redis:
            self.server_pid = (await self.redis.info("server"))["process_id"]
            # Each server gets an App of its own, which reads the environment anew.
            sys.modules.pop(self.program, None)
            self._program = importlib.import_module(self.program)
            async with self._program.app:
                yield

    async def version(self) -> str:
        server = await self.redis.info("server")
        return f"perdure {version('perdure')} on Redis {server['redis_version']}"

    def launch_worker(self, log: Path) -> Process:
        # A streaming agent holds one of the worker's places, of which there are 256 by default.
        flags = ["--concurrency=10000"] if self.workload.startswith("W9") else []
        return Process(log, SCRIPTS / "perdure", "worker", f"{self.program}:app", *flags)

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

    async def start_answers(self, agents: int, tokens: int) -> None:
        spawn = self._program.streamed.spawn
        self._answers = await asyncio.gather(*(spawn(seed, tokens) for seed in range(agents)))

    async def read_answer(self, number: int) -> AsyncIterator[str]:
        async for event in self._answers[number].events():
            if event.kind == "chunk":
                yield event.data

    async def answer_lengths(self) -> list[int]:
        return list(await asyncio.gather(*(run.result() for run in self._answers)))

    @asynccontextmanager
    async def logging(self) -> AsyncIterator[Callable[[], Awaitable[int]]]:
        async def size() -> int:
            return int((await self.redis.info("persistence"))["aof_current_size"])

        async def rewritten() -> bool:
            return not (await self.redis.info("persistence"))["aof_rewrite_in_progress"]

        setting = "auto-aof-rewrite-percentage"
        usual = (await self.redis.config_get(setting))[setting]
        await self.redis.config_set(setting, 0)
        await until(rewritten, "Redis to finish rewriting its log")
        yield size
        await self.redis.config_set(setting, str(usual))
