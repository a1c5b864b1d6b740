"""Count the worker's function calls for each unit of work: `python -m benchmarks.calls`.

Times are noisy, and these counts hardly are, so they show whether a change has removed work. They
are cProfile's, for which a coroutine is called again each time that it is resumed.
"""

import asyncio
import pstats
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from benchmarks import adapters, endpoint, streaming
from benchmarks.apps.work import RESULT_CHARS
from benchmarks.catalog import choose
from benchmarks.processes import ROOT, BenchmarkError
from benchmarks.systems.perdure import Perdure
from benchmarks.workloads import IN_FLIGHT, expect

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Counted(Perdure):
    program = "benchmarks.apps.counted"


async def _steps(system: Counted, task: str) -> int:
    async def caller() -> None:
        for _ in range(2):
            expect("result", await system.task(task, steps=10), 10 * RESULT_CHARS)

    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
    return IN_FLIGHT * 2 * 10


async def _actor_calls(system: Counted) -> int:
    async def caller(key: str) -> list[int]:
        return [await system.add(key) for _ in range(10)]

    counts = await asyncio.gather(*(caller(f"counter-{n % 100}") for n in range(IN_FLIGHT)))
    seen = [count for each in counts for count in each]
    expect("calls of each actor", max(seen) - min(seen) + 1, len(seen) // 100)
    return len(seen)


async def _children(system: Counted) -> int:
    expect("result", await system.task("fan_out", children=500), 500 * RESULT_CHARS)
    return 500


async def _tokens(system: Counted, stream: Callable[[Counted, int, int], Awaitable[object]]) -> int:
    await stream(system, 100, 100)
    return 100 * 100


async def _turns(system: Counted) -> int:
    await adapters.research(system)
    return endpoint.TURNS


#: The unit of each load, and a function that runs it and gives the number of units.
LOADS: dict[str, tuple[str, Callable[[Counted], Awaitable[int]]]] = {
    "W2": ("step", lambda system: _steps(system, "sequence")),
    "W2s": ("step", lambda system: _steps(system, "suspending")),
    "W4": ("call", _actor_calls),
    "W5": ("child", _children),
    "W9a": ("token", lambda system: _tokens(system, streaming.stream_unread)),
    "W9c": ("token", lambda system: _tokens(system, streaming.stream_read)),
    "W10": ("turn", _turns),
}


def _show(name: str, unit: str, path: Path, units: int, top: int) -> None:
    stats = pstats.Stats(str(path)).stats  # type: ignore[attr-defined]
    calls = {function: row[1] / units for function, row in stats.items()}
    python = {function: count for function, count in calls.items() if function[0] != "~"}
    packages = tuple(str(ROOT / each) for each in ("perdure", "streams", "actors", "supervisor"))
    own = sum(count for (file, *_), count in python.items() if file.startswith(packages))
    total = sum(python.values())
    built_in = sum(calls.values()) - total
    print(f"{name:4} {unit:8} {total:9.1f} {own:11.1f} {built_in:9.1f}", flush=True)
    for (file, line, function), count in sorted(python.items(), key=lambda item: -item[1])[:top]:
        print(f"{count:23.2f}  {function}  {'/'.join(Path(file).parts[-2:])}:{line}")


async def _count(names: list[str], scratch: Path, profiles: Path, top: int) -> None:
    system = Counted(scratch)
    print(f"{'':4} {'for each':8} {'Python':>9} {'in perdure':>11} {'built-in':>9}")
    async with endpoint.running(scratch), system.serving():
        for name in names:
            (unit, load), path = LOADS[name], profiles / f"{name}.prof"
            async with system.working(name), asyncio.timeout(120):
                await load(system)  # so that imports and caches are not counted
                await system.task("start_counting")
                units = await load(system)
                await system.task("stop_counting", path=str(path))
            _show(name, unit, path, units, top)


@cli.command()
def main(
    only: Annotated[str, typer.Option(help="Workloads.")] = ",".join(LOADS),
    top: Annotated[int, typer.Option(min=0, help="List so many of the most called.")] = 0,
    profile: Annotated[Path | None, typer.Option(help="Folder for the pstats files.")] = None,
) -> None:
    """Count the function calls in perdure's worker."""
    names = choose(only, LOADS)
    if profile:
        profile.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="perdure-calls-") as folder:
        try:
            uvloop.run(_count(names, Path(folder), (profile or Path(folder)).resolve(), top))
        except BenchmarkError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    cli()
