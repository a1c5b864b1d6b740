"""Backlogs, long pasts, many runs at once, and a slower path to each step."""

import asyncio
from statistics import median
from typing import Literal

import uvloop

from benchmarks.apps.work import RESULT_CHARS
from benchmarks.features import Figure
from benchmarks.features._program import Counter, app, busy, sequence, tally
from benchmarks.features._rig import Rig, elapsed_ms, median_ms, new_rig
from benchmarks.processes import until
from benchmarks.workloads import IN_FLIGHT, expect, keep_busy, repeat

DELAY_MS = 2
STEPS = 10


async def draining(rig: Rig, messages: int) -> float:
    """Messages a second. The clock starts when the first of them has ended."""
    key = str(messages)
    add = Counter.ref(key).add
    rig.stop_worker()
    first = await add.send()
    await repeat(messages - 2, lambda _: add.send())
    last = await add.send()
    await rig.new_worker(warm=False)
    expect("the last message's count", await last.result(), messages)
    began, ended = (await first.status()).ended, (await last.status()).ended
    assert began is not None and ended is not None
    return messages / (ended - began).total_seconds()


async def live_through(messages: int) -> None:
    """Give an actor a past that is longer than its mailbox could hold."""
    add = Counter.ref(str(messages)).add
    await repeat(messages, lambda _: add())


async def cold_call(rig: Rig, messages: int, rounds: int) -> Figure:
    times = []
    for _ in range(rounds):
        await rig.new_worker()
        times.append(await elapsed_ms(Counter.ref(str(messages)).add()))
    expect("the count", (await app.state(Counter, str(messages))).count, messages + rounds)
    what = f"Call an actor with {messages:,} past messages on a new worker; median of {rounds}"
    return Figure(what, median(times), "ms", at_most=10)


async def backlogs(few: int, rounds: int) -> list[Figure]:
    """The larger backlog is the mailbox's limit, so only the past goes on to ten times that."""
    async with new_rig() as rig:
        rates = {messages: await draining(rig, messages) for messages in (few, 10 * few)}
        figures = [
            Figure(f"One actor drains {messages:,} queued messages", rate, "a second", None, 10_000)
            for messages, rate in rates.items()
        ]
        growth = 10 * rates[few] / rates[10 * few]
        figures.append(Figure("The second's time over the first's", growth, "times", at_most=12))
        await live_through(100 * few)
        return figures + [await cold_call(rig, past, rounds) for past in (*rates, 100 * few)]


async def in_mid_step(runs: int) -> Figure:
    async def all_entered() -> bool:
        return await tally("slow") >= runs

    async with new_rig(f"--concurrency={runs + 1}") as rig:
        before = rig.worker.memory_info().rss
        await repeat(runs, lambda _: busy.spawn())
        await until(all_entered, "the steps to start", every=0.1)
        expect("steps started", await tally("slow"), runs)
        each = (rig.worker.memory_info().rss - before) / runs / 1000
    what = f"A worker's resident memory for each of {runs:,} runs in the middle of a step"
    return Figure(what, each, "KB", at_most=30)


async def throughput(
    kind: Literal["async", "plain", "blocking"], callers: int, seconds: float
) -> float:
    runs = 0

    async def call() -> None:
        nonlocal runs
        expect("characters produced", await sequence(STEPS, kind), STEPS * RESULT_CHARS)
        runs += 1

    await asyncio.gather(*(sequence(1, kind) for _ in range(callers)))
    took = await keep_busy(call, callers, seconds)
    return STEPS * runs / took


async def slower_paths(seconds: float) -> list[Figure]:
    figures, crowd = [], 10 * IN_FLIGHT
    async with new_rig():
        for what, kind in (
            (f"W2 (runs of {STEPS} steps, {IN_FLIGHT} in flight)", "async"),
            ("W2 through plain `def` steps", "plain"),
            ("W2 through plain `def` steps that block for 10 ms, so 20,000 at best", "blocking"),
        ):
            figures.append(Figure(what, await throughput(kind, IN_FLIGHT, seconds), "steps/s"))  # type: ignore[arg-type]
    async with new_rig(delay_ms=DELAY_MS) as rig:
        what = f"W2 with {DELAY_MS} ms added to each round trip, by a proxy on the same cores"
        figures.append(Figure(what, await throughput("async", IN_FLIGHT, seconds), "steps/s"))
        step = await median_ms(lambda: sequence(100), 3) / 100
        await rig.new_worker(f"--concurrency={crowd}")
        what = f"The same with {crowd:,} in flight, and as much concurrency"
        figures.append(Figure(what, await throughput("async", crowd, seconds), "steps/s"))
    return [*figures, Figure("One run's steps in a row, with that delay", step, "ms a step")]


async def measure_all(quick: bool) -> list[Figure]:
    figures = await backlogs(*((1000, 1) if quick else (10_000, 5)))
    for runs in (1000, 10_000) if quick else (1000, 10_000, 100_000):
        figures.append(await in_mid_step(runs))
    return figures + await slower_paths(0.3 if quick else 3.0)


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
