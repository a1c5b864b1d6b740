"""Where perdure's time goes: py-spy for Python, and Redis's own statistics."""

import os
import signal
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.processes import SCRIPTS, Process, cpu_seconds
from benchmarks.systems.perdure import Perdure


def _cpu_seconds(pid: int) -> float:
    try:
        return cpu_seconds(pid) if pid != os.getpid() else time.process_time()
    except psutil.NoSuchProcess:  # some workloads end their worker
        return float("nan")


def _commands_table(stats: dict[str, dict[str, float]]) -> Table:
    table = Table("command", "calls", "ms", "µs a call", caption="A script includes its commands.")
    for name, row in sorted(stats.items(), key=lambda item: -item[1]["usec"])[:20]:
        figures = (f"{row['calls']:,}", f"{row['usec'] / 1000:,.1f}", str(row["usec_per_call"]))
        table.add_row(name.removeprefix("cmdstat_"), *figures)
    return table


@asynccontextmanager
async def profiled(system: Perdure, stem: Path, console: Console) -> AsyncIterator[None]:
    """Write STEM-worker.folded and STEM-client.folded, and print what Redis did."""
    pids = {"worker": system.workers[0].pid, "client": os.getpid()}
    with ExitStack() as spies:
        for role, pid in pids.items():
            flags = f"record --format raw --rate 250 --nonblocking --pid {pid}".split()
            output = f"{stem}-{role}.folded"
            log = system.folder / f"py-spy-{role}.log"
            spy = Process(log, SCRIPTS / "py-spy", *flags, "--output", output)
            spies.callback(spy.stop, signal.SIGINT)
            await spy.prints("Sampling process")
        pids["Redis"] = (await system.redis.info("server"))["process_id"]
        await system.redis.config_resetstat()
        before, start = {role: _cpu_seconds(pid) for role, pid in pids.items()}, time.monotonic()
        yield
        elapsed = time.monotonic() - start
        used = [f"{role} {_cpu_seconds(pid) - before[role]:.2f}" for role, pid in pids.items()]
        stats = await system.redis.info("commandstats")
    console.print(f"{stem.name}: CPU seconds in {elapsed:.2f} s: {', '.join(used)}")
    console.print(_commands_table(stats))
