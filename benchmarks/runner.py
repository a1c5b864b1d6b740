"""Rounds: fresh servers, then each workload on each system in turn."""

import asyncio
import pkgutil
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from benchmarks import endpoint
from benchmarks.catalog import Workload
from benchmarks.floor import measure_floor
from benchmarks.processes import BenchmarkError
from benchmarks.profiling import profiled
from benchmarks.results import Results, number
from benchmarks.systems.base import System
from benchmarks.systems.perdure import Perdure
from benchmarks.workloads import Figures, Size, warm_up

# By name, so that a run pays for importing only the systems that it measures.
ADAPTERS = {
    "perdure": "benchmarks.systems.perdure:Perdure",
    "restate": "benchmarks.systems.restate:Restate",
    "dbos": "benchmarks.systems.dbos:Dbos",
}
TIME_LIMIT = 120


@dataclass
class Runner:
    results: Results
    size: Size
    scratch: Path
    profiles: Path | None
    console: Console

    async def run(self) -> None:
        async with endpoint.running(self.scratch):
            for index in range(max(map(self.results.rounds_of, self.results.workloads))):
                await self._round(index)
                for name, figure in (await measure_floor(self._folder("floor", index))).items():
                    self.results.floor[name].append(figure)

    def _folder(self, name: str, index: int) -> Path:
        folder = self.scratch / f"{name}-{index + 1}"
        folder.mkdir()
        return folder

    async def _round(self, index: int) -> None:
        # No system always goes first, or always follows the same other.
        names = self.results.systems[:: -1 if index % 2 else 1]
        async with AsyncExitStack() as servers:
            systems: dict[str, System] = {}
            for name in names:
                systems[name] = pkgutil.resolve_name(ADAPTERS[name])(self._folder(name, index))
                await servers.enter_async_context(systems[name].serving())
                self.results.versions[name] = await systems[name].version()
            for workload in (
                w for w in self.results.workloads if index < self.results.rounds_of(w)
            ):
                for name in (name for name in names if name in workload.systems):
                    # One run may have given the figures of several workloads.
                    if len(self.results.of(workload, name)) == index:
                        self.results.add(
                            workload, name, await self._measure(systems[name], workload)
                        )
                    figure = self.results.of(workload, name)[index]
                    line = f"{workload.name:3} {name:7} {number(figure):>7} {workload.unit}"
                    self.console.print(f"round {index + 1} {line}", style="dim", highlight=False)

    async def _measure(self, system: System, workload: Workload) -> Figures:
        where = f"{workload.name} on {type(system).__name__}"
        seconds = TIME_LIMIT + (2 * self.size.hold if workload.name == "W11" else 0)
        try:
            async with system.working(workload.name), AsyncExitStack() as stack:
                limit = await stack.enter_async_context(asyncio.timeout(seconds))
                await warm_up(system)
                if self.profiles and isinstance(system, Perdure):
                    stem = self.profiles / workload.name
                    await stack.enter_async_context(profiled(system, stem, self.console))
                figures = await workload.drive(system, self.size)
                return figures if isinstance(figures, dict) else {workload.name: figures}
        except BenchmarkError as error:
            raise BenchmarkError(f"{where}: {error}") from error
        except TimeoutError:
            if not limit.expired():
                raise
            raise BenchmarkError(f"{where} took over {seconds:.0f} s") from None
