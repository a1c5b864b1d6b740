"""W11: W2 for minutes on end, while the worker moves finished runs to a history store."""

import asyncio
import os
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from benchmarks.processes import BenchmarkError
from benchmarks.systems.base import System
from benchmarks.systems.perdure import Perdure
from benchmarks.workloads import Figures, Size, step_throughput, warm_up

PARTS = 10


async def _part(system: Perdure, size: Size) -> tuple[float, float]:
    """Steps a second, and the most megabytes that Redis held meanwhile."""
    load = asyncio.create_task(step_throughput(system, size))
    peak = 0
    while not load.done():
        await asyncio.wait([load], timeout=1)
        peak = max(peak, await system.stored_bytes())
    return load.result(), peak / 1e6


async def _with_history(beside: System, size: Size, database: Path) -> list[tuple[float, float]]:
    """On a server of its own, since a history store cannot be taken away again."""
    system = Perdure(beside.folder / "with-history")
    system.folder.mkdir()
    parts, start = [], time.monotonic()
    with patch.dict(os.environ, PERDURE_HISTORY_URL=f"sqlite:///{database}"):
        async with system.serving(), system.working(beside.workload):
            await warm_up(system)
            for _ in range(PARTS):
                rate, memory = await _part(system, replace(size, seconds=size.hold / PARTS))
                parts.append((rate, memory))
                elapsed = time.monotonic() - start
                print(f"  {elapsed:4.0f} s: {rate:,.0f} steps/s, {memory:,.0f} MB", flush=True)
    return parts


async def held(system: System, size: Size) -> Figures:
    plain = replace(size, seconds=min(10, size.hold / PARTS))
    before = await step_throughput(system, plain)
    database = system.folder / "history.sqlite"
    rates, memory = zip(*await _with_history(system, size, database), strict=True)
    with closing(sqlite3.connect(database)) as history:
        (moved,) = history.execute("SELECT count(*) FROM perdure_runs").fetchone()
    if not moved:
        raise BenchmarkError("no run reached the history store: hold the load for longer")
    usual = mean([before, await step_throughput(system, plain)])
    return {
        "W11": mean(rates) / usual,
        "Held for, s": size.hold,
        "W2 before and after, with no history store, steps/s": usual,
        "With it, steps/s": mean(rates),
        "With it, in the last tenth of the time": rates[-1],
        "Runs in the history store at the end": moved,
        "Redis's memory at its highest in the first half, MB": max(memory[: PARTS // 2]),
        "In the second half": max(memory[PARTS // 2 :]),
    }
