"""No system at all: a plain process that runs the same agents, as the baseline of W9a and W10."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks.processes import HOST, BenchmarkError, Process, free_ports
from benchmarks.systems.base import System


class Bare(System):
    ready_line = "ready"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        (self._port,) = free_ports(1)
        yield

    async def version(self) -> str:
        return "none"

    def launch_worker(self, log: Path) -> Process:
        return Process(log, sys.executable, "-m", "benchmarks.apps.bare", str(self._port))

    async def task(self, name: str, **arguments: Any) -> Any:
        reader, writer = await asyncio.open_connection(HOST, self._port)
        writer.write(json.dumps([name, arguments]).encode() + b"\n")
        result = await reader.read()
        writer.close()
        if not result:
            raise BenchmarkError(f"the bare {name} failed:\n{self.workers[0].log.read_text()}")
        return json.loads(result)

    async def start_answers(self, agents: int, tokens: int) -> None:
        self._answers = asyncio.create_task(self.task("answers", agents=agents, count=tokens))

    async def answer_lengths(self) -> list[int]:
        return list(await self._answers)


@asynccontextmanager
async def bare_beside(system: System) -> AsyncIterator[Bare]:
    bare = Bare(system.folder / f"bare-{system.workload}")
    bare.folder.mkdir()
    async with bare.serving(), bare.working(system.workload):
        yield bare
