"""One limit: its speed, and how projects share it."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import uvloop

from benchmarks.features import Figure
from benchmarks.processes import SCRIPTS, Process, until
from benchmarks.redis_server import new_server
from benchmarks.workloads import expect
from perdure import App, Limit, Run, step
from perdure.lowlevel import Reader
from perdure_supervisor.sync.limit_state import LimitState

app = App("limits")

RUNS, BATCH, STEPS_EACH = 500, 1000, 20
WEIGHTS = {"one": 1, "two": 2, "four": 4}

# These benchmarks have one worker, so this numbers the starts of all their steps.
starts = count()


@step(limit=Limit("wide", concurrency=RUNS, rate=1_000_000))
async def quick_call(n: int) -> int:
    return n


@step(limit=Limit("narrow", concurrency=1))
async def narrow_call(gate: str) -> int:
    while gate and not Path(gate).exists():
        await asyncio.sleep(0.01)
    return next(starts)


async def pause(n: int) -> int:
    number = next(starts)
    await asyncio.sleep(0.01)
    return number


SHARED = {
    "a concurrency of 2": step(pause, name="two", limit=Limit("two", concurrency=2)),
    "a concurrency of 10": step(pause, name="ten", limit=Limit("ten", concurrency=10)),
    "a rate of 500": step(pause, name="rate", limit=Limit("rate", rate=50, per=0.1)),
}


@app.task
async def sequence(steps: int) -> int:
    return sum([await quick_call(n) for n in range(steps)])


@app.task
async def job(gate: str = "") -> int:
    return await narrow_call(gate)


@app.task
async def shared_job(limit: str) -> list[int]:
    return await asyncio.gather(*map(SHARED[limit], range(STEPS_EACH)))


@asynccontextmanager
async def worker() -> AsyncIterator[Path]:
    """A new server and a new worker, each a process of its own."""
    async with new_server() as (_, folder), app:
        command = (SCRIPTS / "perdure", "worker", f"{__name__}:app", "--concurrency", str(RUNS))
        process = Process(folder / "worker.log", *command)
        try:
            await process.prints("ready")
            await sequence(100)
            yield folder
        finally:
            process.kill()


async def speed(steps: int) -> Figure:
    async def a_second() -> float:
        began = time.perf_counter()
        sums = await asyncio.gather(*(sequence(steps) for _ in range(RUNS)))
        expect("the sums", set(sums), {sum(range(steps))})
        return RUNS * steps / (time.perf_counter() - began)

    rate = statistics.median([await a_second() for _ in range(3)])
    what = f"Permits of one limit, for {RUNS} runs of {steps} steps in a row, median of 3"
    return Figure(what, rate, "a second", at_least=5000)


async def in_line(waiters: int) -> None:
    async def reached() -> bool:
        state = await app.state(LimitState, "narrow")
        found = len(state.waiting)
        await asyncio.sleep(found / 100_000)  # reading a long line takes a while
        return found == waiters and len(state.holders) == 1

    await until(reached, f"{waiters:,} runs to wait at the limit")


async def round_trip() -> float:
    """Milliseconds from sending the limit a release to its answer, median of 200."""
    times = []
    for _ in range(200):
        began = time.perf_counter()
        await Reader.of(app.registry).call(LimitState.ref("narrow").release.target, "no ticket")
        times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


async def newcomer(gate: Path, waiters: int) -> list[Figure]:
    big = job.options(project="big")
    holder = await big.spawn(str(gate))
    await in_line(0)
    await asyncio.gather(*(big.spawn() for _ in range(10)))
    await in_line(10)
    with_few = await round_trip()
    for sent in range(10, waiters, BATCH):
        runs = await asyncio.gather(*(big.spawn() for _ in range(min(BATCH, waiters - sent))))

        async def asked(last: Run[int] = runs[-1]) -> bool:
            return (await last.status()).phase == "waiting"

        await until(asked, "a batch of runs to ask")
    small = await job.options(project="small").spawn()
    await in_line(waiters + 1)
    with_many = await round_trip()
    gate.touch()
    began = time.perf_counter()
    ahead = await small.result() - await holder.result() - 1
    waited = (time.perf_counter() - began) * 1000
    behind = f"a project that arrives behind another's {waiters:,} waiters"
    return [
        Figure(f"Permits that go ahead of {behind}", ahead, "permits", at_most=0),
        Figure("From ending the holder's step to that project's result", waited, "ms"),
        Figure("A message to the limit with 10 waiters, median of 200", with_few, "ms"),
        Figure(f"The same with {waiters:,}, over that", with_many / with_few, "times", at_most=2),
    ]


async def shares(limit: str, runs: int) -> Figure:
    """Each project has steps in line from when the first 20% have started until the first 50%."""
    projects = [project for _ in range(runs) for project in WEIGHTS]
    numbers = await asyncio.gather(*(shared_job.options(project=p)(limit) for p in projects))
    project_of = {n: p for run, p in zip(numbers, projects, strict=True) for n in run}
    order = [project_of[n] for n in sorted(project_of)]
    served = Counter(order[len(order) // 5 : len(order) // 2])
    due = served.total() / sum(WEIGHTS.values())
    miss = max(abs(served[project] / (weight * due) - 1) for project, weight in WEIGHTS.items())
    what = f"Projects weighted 1, 2 and 4 at {limit}: the furthest from its share of permits"
    return Figure(what, 100 * miss, "%", at_most=10)


async def measure_all(quick: bool) -> list[Figure]:
    async with worker() as folder:
        figures = [await speed(5 if quick else 50)]
        for project, weight in WEIGHTS.items():
            await app.projects.set(project, weight=weight)
        figures += [await shares(limit, 15 if quick else 100) for limit in SHARED]
        return figures + await newcomer(folder / "gate", 1000 if quick else 100_000)


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
