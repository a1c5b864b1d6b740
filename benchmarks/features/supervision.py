"""Supervisors, timers and limits."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psutil
import uvloop

from benchmarks.features import Figure
from benchmarks.processes import SCRIPTS, Process, until
from benchmarks.redis_server import new_server
from benchmarks.workloads import expect
from perdure import App, Limit, Supervisor, now, step

app = App("supervision")

IDLE_SECONDS = 3.0
BATCH = 1000


@step
async def plain(n: int) -> int:
    return n


@step(limit=Limit("bench", concurrency=100, rate=1_000_000))
async def limited(n: int) -> int:
    return n


@step
async def clock(n: int) -> float:
    return time.time()


@app.task
async def child(n: int) -> int:
    return await plain(n)


@app.task
async def parent(count: int) -> int:
    async with Supervisor() as sup:
        children = [await sup.spawn(child, n) for n in range(count)]
    return sum([await each.result() for each in children])


@app.task
async def sleeper() -> None:
    await asyncio.sleep(86_400)


@app.task
async def timed(delay: float, count: int) -> list[float]:
    """How long after each deadline the step that follows it started."""
    lags = []
    for n in range(count):
        deadline = now().timestamp() + delay
        await asyncio.sleep(delay)
        lags.append(await clock(n) - deadline)
    return lags


@app.task
async def sequence(count: int, with_limit: bool) -> int:
    return sum([await (limited if with_limit else plain)(n) for n in range(count)])


@asynccontextmanager
async def worker() -> AsyncIterator[psutil.Process]:
    """A new server and a new worker, each a process of its own."""
    async with new_server() as (_, folder), app:
        process = Process(folder / "worker.log", SCRIPTS / "perdure", "worker", f"{__name__}:app")
        try:
            await process.prints("ready")
            await parent(100)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


async def fan_out(few: int) -> list[Figure]:
    async def seconds(count: int) -> float:
        began = time.perf_counter()
        expect("the sum", await parent(count), sum(range(count)))
        return time.perf_counter() - began

    times = [(await seconds(few), await seconds(10 * few)) for _ in range(3)]
    small, large = map(statistics.median, zip(*times, strict=True))
    return [
        Figure(f"A supervisor with {few:,} one-step children, median of 3", small, "s"),
        Figure(f"The same with {10 * few:,}, in turn with those", large, "s"),
        Figure("The second over the first", large / small, "times", at_most=12),
    ]


async def timers(runs: int) -> Figure:
    # Each run has its own period, so that deadlines do not come in step.
    lags = await asyncio.gather(*(timed(0.1 + n / runs / 5, 10) for n in range(runs)))
    flat = [lag * 1000 for each in lags for lag in each]
    expect("sleeps", len(flat), 10 * runs)
    what = f"From a sleep's deadline to the next step's start, {runs} runs of 10 sleeps, p99"
    return Figure(what, statistics.quantiles(flat, n=100)[98], "ms", at_most=50)


async def limit_cost(count: int) -> Figure:
    async def each(with_limit: bool) -> float:
        began = time.perf_counter()
        expect("the sum", await sequence(count, with_limit), sum(range(count)))
        return (time.perf_counter() - began) / count * 1000

    extra = statistics.median([await each(True) - await each(False) for _ in range(5)])
    what = f"What a limit of concurrency and rate adds to each of {count} steps in a row"
    return Figure(what, extra, "ms", at_most=5)


async def sleepers(process: psutil.Process, count: int) -> list[Figure]:
    async def put_to_sleep() -> None:
        runs = await asyncio.gather(*(sleeper.spawn() for _ in range(BATCH)))

        async def asleep() -> bool:
            return (await runs[-1].status()).phase == "waiting"

        await until(asleep, "a batch of runs to sleep")

    async def busy_share(seconds: float) -> float:
        process.cpu_percent()
        await asyncio.sleep(seconds)
        return process.cpu_percent()

    for _ in range(count // BATCH):
        await put_to_sleep()
    await asyncio.sleep(IDLE_SECONDS)  # the worker keeps a waiting run loaded for a moment
    busy, resident = await busy_share(IDLE_SECONDS), process.memory_info().rss / 1e6
    sleeping = app.runs(phase="waiting", name="sleeper")
    expect("sleeping runs", sum([1 async for _ in sleeping]), count)
    return [
        Figure(f"CPU of a worker that has put {count:,} runs to sleep", busy, "%", at_most=2),
        Figure("Its resident memory", resident, "MB", at_most=150),
    ]


async def measure_all(quick: bool) -> list[Figure]:
    async with worker():
        latencies = [await timers(10 if quick else 100), await limit_cost(20 if quick else 200)]
        figures = await fan_out(50 if quick else 1000)
    async with worker() as process:
        return [*figures, *await sleepers(process, 1000 if quick else 100_000), *latencies]


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
