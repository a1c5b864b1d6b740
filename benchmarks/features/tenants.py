"""Schedules made at run time, and erasing a project."""

import asyncio
import itertools
import os
import tempfile
import time

import uvloop

from benchmarks.features import Figure
from benchmarks.features._program import Counter, app, sequence
from benchmarks.features._rig import Rig, elapsed_ms, median_ms, new_rig
from benchmarks.redis_server import stored_bytes
from benchmarks.workloads import expect, repeat
from perdure_streams.history.mover import Mover
from perdure_streams.store.operations import stats

FEW, ROUNDS, PER_PROJECT, MOVING_SECONDS = 10, 51, 10, 600


async def set_one(number: int) -> None:
    call = sequence.options(project=f"customer-{number // PER_PROJECT}")
    await app.set_schedule(f"schedule-{number}", call, "@yearly", args=(1,))


async def idle_cost(rig: Rig, seconds: float) -> tuple[float, float]:
    """The worker's and the server's CPU time, in milliseconds a second."""

    async def used() -> tuple[float, float]:
        server = await rig.redis.info("cpu")
        return sum(rig.worker.cpu_times()[:2]), server["used_cpu_user"] + server["used_cpu_sys"]

    before = await used()
    await asyncio.sleep(seconds)
    worker, server = ((b - a) * 1000 / seconds for a, b in zip(before, await used(), strict=True))
    return worker, server


async def with_schedules(rig: Rig, count: int, seconds: float) -> list[Figure]:
    numbers = itertools.count(count)

    async def set_and_delete() -> None:
        await set_one(number := next(numbers))
        await app.delete_schedule(f"schedule-{number}")

    start = await elapsed_ms(rig.new_worker(warm=False))
    await asyncio.sleep(seconds / 5)
    worker, server = await idle_cost(rig, seconds)
    change = await median_ms(set_and_delete, ROUNDS)
    page = await median_ms(lambda: app.schedules("customer-0"), ROUNDS)
    given = f"With {count:,} schedules:"
    return [
        Figure(f"{given} an idle worker's CPU time, over {seconds:g} s", worker, "ms a second"),
        Figure(f"{given} the server's, meanwhile", server, "ms a second"),
        Figure(f"{given} stop a worker and start another", start, "ms"),
        Figure(f"{given} set one and delete it; median of {ROUNDS}", change, "ms", at_most=10),
        Figure(f"{given} list a project's ten; median of {ROUNDS}", page, "ms", at_most=10),
    ]


async def schedules(many: int, seconds: float) -> list[Figure]:
    async with new_rig() as rig:
        await repeat(FEW, set_one)
        figures = await with_schedules(rig, FEW, seconds)
        empty = await stored_bytes(rig.redis)
        await repeat(many - FEW, lambda number: set_one(FEW + number))
        each = (await stored_bytes(rig.redis) - empty) / (many - FEW)
        figures += await with_schedules(rig, many, seconds)
    return [*figures, Figure("Server memory for each schedule", each, "bytes")]


async def erase(runs: int, moved: bool) -> list[Figure]:
    """A tenth of the runs are messages, each to an actor of its own."""

    async def start(number: int) -> None:
        if number % 10:
            await sequence.options(project="acme")(1)
        else:
            await Counter.ref(f"key-{number}").add.options(project="acme")()

    async with new_rig() as rig:
        await repeat(runs, start)
        rig.stop_worker()
        if moved:
            async with app.open_client() as client:
                Mover(client.store, 0).start()
                for _ in range(MOVING_SECONDS):
                    await asyncio.sleep(1)
                    if (left := await stats.to_move(client.store)).quiet_for < 0:
                        break
                expect("whether all has moved", left.quiet_for < 0, True)
        await rig.redis.config_set("slowlog-log-slower-than", 1000)
        await rig.redis.config_set("slowlog-max-len", 100_000)
        await rig.redis.slowlog_reset()
        began = time.perf_counter()
        erased = await app.projects.erase("acme")
        took = time.perf_counter() - began
        expect("what was erased", (erased.runs, erased.actors), (runs, runs // 10))
        longest = max((call["duration"] for call in await rig.redis.slowlog_get(-1)), default=0)
    where = "in SQLite" if moved else "in Redis"
    return [
        Figure(f"Erase a project of {runs:,} runs and {runs // 10:,} actors {where}", took, "s"),
        Figure("The server's longest call meanwhile", longest / 1000, "ms", at_most=100),
    ]


async def measure_all(size: int, seconds: float) -> list[Figure]:
    figures = [*await schedules(size, seconds), *await erase(size, moved=False)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PERDURE_HISTORY_URL"] = f"sqlite:///{folder}/history.sqlite"
        return figures + await erase(size, moved=True)


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(300, 0.5) if quick else measure_all(100_000, 20))
