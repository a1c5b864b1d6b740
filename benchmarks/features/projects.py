"""Projects: shares, newcomers, caps, and what many of them cost."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median

import uvloop
from redis.asyncio import Redis

from benchmarks.features import Figure
from benchmarks.processes import BenchmarkError
from benchmarks.redis_server import new_server
from benchmarks.workloads import repeat
from perdure import (
    Actor,
    App,
    Budget,
    Middleware,
    RunInfo,
    current_run,
    current_step,
    handler,
    step,
    take_messages,
)
from perdure_streams.store.operations import fleet

SLOTS = 32
WEIGHTS = {"a": 1, "b": 2, "c": 4}

#: The projects of the runs that have begun, and the microseconds that each one's steps took.
started: list[str | None] = []
used: Counter[str | None] = Counter()


class Starts(Middleware):
    def run_loading(self, run: RunInfo) -> None:
        started.append(run.project)


app = App("tenants", middleware=[Starts()])


@step
async def work(seconds: float) -> None:
    began = time.perf_counter()
    await asyncio.sleep(seconds)
    used[current_run().project] += round((time.perf_counter() - began) * 1e6)


@step
async def spend() -> None:
    current_step().usage(input_tokens=1)


@app.task
async def job(seconds: float) -> None:
    await work(seconds)


@app.task
async def spender(steps: int) -> None:
    for _ in range(steps):
        await spend()


@app.actor
class Inbox(Actor):
    @handler
    async def add(self, text: str) -> int:
        return 1 + len(await take_messages())


def measure(quick: bool) -> list[Figure]:
    async def everything() -> list[Figure]:
        seconds = 0.5 if quick else 5.0
        return [
            *await newcomer(2000 if quick else 100_000),
            *[await shares(n, [0.02] * 3, seconds) for n in (1, 4)],
            *[await shares(n, [1, 0.1, 0.3], 3 * seconds) for n in (1, 4)],
            *await many(200 if quick else 10_000, seconds),
            *await caps(200 if quick else 5000),
            await taking(500 if quick else 20_000),
        ]

    return uvloop.run(everything())


@asynccontextmanager
async def connected(partitions: int = 1) -> AsyncIterator[Redis]:
    os.environ["PERDURE_PARTITIONS"] = str(partitions)
    async with new_server() as (redis, _), app:
        yield redis


async def newcomer(backlog: int) -> list[Figure]:
    ahead, waits = [], []
    async with connected():
        await repeat(backlog, lambda _: job.options(project="big").spawn(0.2))
        async with app.worker(concurrency=SLOTS, grace=0):
            for number in range(21):
                await asyncio.sleep(0.07)
                began, name = time.perf_counter(), f"small-{number}"
                run = await job.options(project=name).spawn(0)
                before = len(started)
                await run.result()
                waits.append(1000 * (time.perf_counter() - began))
                ahead.append(max(started.index(name) - before, 0))
    what = (
        f"Behind {backlog:,} jobs of 200 ms on {SLOTS} slots, another project's job; median of 21"
    )
    return [
        Figure(f"{what}: jobs that start before it", median(ahead), "jobs", at_most=0),
        Figure("The time until its result", median(waits), "ms"),
    ]


async def shares(partitions: int, lengths: list[float], seconds: float) -> Figure:
    async with connected(partitions):
        for (name, weight), length in zip(WEIGHTS.items(), lengths, strict=True):
            await app.projects.set(name, weight=weight)
            queued = job.options(project=name)
            await repeat(round(SLOTS * (seconds + 2) / length), lambda _: queued.spawn(length))  # noqa: B023
        async with app.worker(concurrency=SLOTS, grace=0):
            await asyncio.sleep(2 * max(lengths))
            used.clear()
            await asyncio.sleep(seconds)
            taken = used.copy()
    each = taken.total() / sum(WEIGHTS.values())
    error = max(abs(taken[name] / (each * weight) - 1) for name, weight in WEIGHTS.items())
    jobs = ", ".join(f"{1000 * length:g}" for length in lengths)
    what = (
        f"Weights 1, 2 and 4, jobs of {jobs} ms, {SLOTS} slots, partitions: {partitions}; the "
        f"largest error in a share of {seconds:g} s"
    )
    return Figure(what, 100 * error, "%", at_most=10)


async def _script_microseconds(redis: Redis) -> int:
    return int((await redis.info("commandstats"))["cmdstat_evalsha"]["usec"])


async def _claim_cost(projects: int, claims: int) -> float:
    async with connected() as redis:
        await repeat(projects, lambda n: app.projects.set(str(n), weight=1 + n % 3))
        await repeat(2 * claims, lambda n: job.options(project=str(n % projects)).spawn(0))
        costs = []
        for _ in range(claims // SLOTS):
            before = await _script_microseconds(redis)
            leases = (await fleet.poll(app.client.store, 0, 1, SLOTS, ["default"], 1)).leases
            costs.append((await _script_microseconds(redis) - before) / SLOTS)
            if len(leases) != SLOTS:
                raise BenchmarkError(f"a poll claimed {len(leases)} actors")
            await asyncio.gather(*(app.get_run(each.address[1:]).cancel(True) for each in leases))
        return median(costs)


async def many(count: int, seconds: float) -> list[Figure]:
    async def idle_commands() -> float:
        await asyncio.sleep(1.5)
        before = (await redis.info("stats"))["total_commands_processed"]
        await asyncio.sleep(seconds)
        return float((await redis.info("stats"))["total_commands_processed"] - before) / seconds

    async with connected() as redis, app.worker():
        none = await idle_commands()
        await repeat(count, lambda n: app.projects.set(str(n), 2, 5, Budget(tokens=10**6)))
        await repeat(count, lambda n: spender.options(project=str(n))(1))
        idle = await idle_commands()
    few, all_ = await _claim_cost(10, 2 * count), await _claim_cost(count, 2 * count)
    return [
        Figure(
            f"Server commands of an idle worker with {count:,} projects that have caps and have "
            f"spent, over those with none ({none:.0f} a second)",
            idle / none,
            "times",
            at_most=1.1,
        ),
        Figure(f"Server time for a claim among 10 waiting projects, {SLOTS} in a poll", few, "µs"),
        Figure(f"The same among {count:,}, over that", all_ / few, "times", at_most=2),
    ]


async def caps(count: int) -> list[Figure]:
    async def rate(partitions: int, **settings: int) -> float:
        async with connected(partitions), app.worker(concurrency=SLOTS):
            await app.projects.set("a", **settings)  # type: ignore[arg-type]
            began = time.perf_counter()
            await repeat(count, lambda _: job.options(project="a")(0))
            return count / (time.perf_counter() - began)

    async def step_ms(budget: Budget | None) -> float:
        await app.projects.set("a", budget=budget)
        began = time.perf_counter()
        await spender.options(project="a")(count // 5)
        return 1000 * (time.perf_counter() - began) / (count // 5)

    async with connected(), app.worker():
        added = await step_ms(Budget(tokens=10**9)) - await step_ms(None)
    return [
        Figure(
            f"One-step runs of a project on {SLOTS} slots, with no cap", await rate(1), "runs/s"
        ),
        Figure(f"With a cap of {SLOTS // 2}", await rate(1, concurrency=SLOTS // 2), "runs/s"),
        Figure("The same on four partitions", await rate(4, concurrency=SLOTS // 2), "runs/s"),
        Figure("What a project's budget adds to each step of a run", added, "ms"),
    ]


async def taking(count: int) -> Figure:
    async with connected():
        await repeat(count - 1, lambda _: Inbox.ref("a").add.send("a line of a log"))
        last, began = await Inbox.ref("a").add.send("the last"), time.perf_counter()
        async with app.worker():
            await last.result()
            seconds = time.perf_counter() - began
    what = f"One actor drains {count:,} queued messages, taking as many as it may"
    return Figure(what, count / seconds, "a second")
