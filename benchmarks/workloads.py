"""Each workload's driver, written once for all systems. Every one checks its counts."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from statistics import median

from benchmarks.apps.work import RESULT_CHARS, prose, reply_to
from benchmarks.processes import BenchmarkError, until
from benchmarks.systems.base import System

IN_FLIGHT = 200
AT_ONCE = 500
CHAT_TURNS = 200
CHAT_BYTES = sum(len((prose(n) + reply_to(prose(n))).encode()) for n in range(CHAT_TURNS))


@dataclass(frozen=True)
class Size:
    """The sizes that no workload's title fixes."""

    seconds: float
    steps: int
    tokens: int
    """In each streamed answer."""
    pairs: int
    """Of a bare and a durable agent's runs."""
    hold: float
    """For how many seconds W11 goes on."""
    agents: int | None = None
    """How many stream at once, in place of each workload's own choice."""


FULL = Size(seconds=2.0, steps=1000, tokens=200, pairs=11, hold=600)
QUICK = Size(seconds=0.5, steps=300, tokens=100, pairs=5, hold=30)

Figures = dict[str, float]
"""Several figures from one run. A key is a workload's name, or the title of a detail."""


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise BenchmarkError(f"{what}: got {got!r:.200}, expected {wanted!r:.200}")


async def _tally(system: System, name: str) -> int:
    return int((await system.task("tally")).get(name, 0))


@asynccontextmanager
async def executing(system: System, steps: Callable[[], int]) -> AsyncIterator[None]:
    """Check how many step bodies the worker runs during the block."""
    before = await _tally(system, "steps")
    yield
    expect("step bodies executed", await _tally(system, "steps") - before, steps())


async def timed(call: Awaitable[object], wanted: object) -> float:
    start = time.perf_counter()
    got = await call
    elapsed = time.perf_counter() - start
    expect("result", got, wanted)
    return elapsed


async def _sequence(system: System, steps: int, task: str = "sequence") -> float:
    return await timed(system.task(task, steps=steps), steps * RESULT_CHARS)


async def keep_busy(call: Callable[[], Awaitable[None]], callers: int, seconds: float) -> float:
    """Repeat a call from several callers for a while; the time until the last has returned."""
    start = time.perf_counter()

    async def caller() -> None:
        while time.perf_counter() - start < seconds:
            await call()

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(caller())
    return time.perf_counter() - start


async def repeat(count: int, call: Callable[[int], Awaitable[object]]) -> None:
    """Make so many calls, AT_ONCE at a time."""
    numbers = iter(range(count))

    async def caller() -> None:
        for number in numbers:
            await call(number)

    await asyncio.gather(*(caller() for _ in range(AT_ONCE)))


async def _sequences(
    system: System, steps: int, callers: int, seconds: float, task: str = "sequence"
) -> tuple[float, float]:
    """Runs a second, and the median time of one."""
    times: list[float] = []

    async def call() -> None:
        times.append(await _sequence(system, steps, task))

    async with executing(system, lambda: len(times) * steps):
        elapsed = await keep_busy(call, callers, seconds)
    return len(times) / elapsed, median(times)


async def _counters(
    system: System, actors: int, callers: int, seconds: float
) -> tuple[float, float]:
    """Calls a second, and the median time of one."""
    keys = itertools.cycle([f"{number}-of-{actors}" for number in range(actors)])
    counts: defaultdict[str, list[int]] = defaultdict(list)
    times: list[float] = []

    async def call() -> None:
        key, start = next(keys), time.perf_counter()
        count = await system.add(key)
        times.append(time.perf_counter() - start)
        counts[key].append(count)

    elapsed = await keep_busy(call, callers, seconds)
    for key, seen in counts.items():
        expect(f"counts of actor {key}", sorted(seen), list(range(1, len(seen) + 1)))
    return len(times) / elapsed, median(times)


async def _chat(system: System, key: str, turns: int) -> list[float]:
    async with executing(system, lambda: turns):
        return [await timed(system.turn(key, prose(n)), 2 * (n + 1)) for n in range(turns)]


async def warm_up(system: System) -> None:
    """Pay for imports, connections and caches before any clock starts."""
    await asyncio.gather(*(_sequence(system, 3) for _ in range(10)))


async def step_latency(system: System, size: Size) -> float:
    async with executing(system, lambda: size.steps):
        return await _sequence(system, size.steps) / size.steps * 1000


async def step_throughput(system: System, size: Size) -> float:
    rate, _ = await _sequences(system, 10, IN_FLIGHT, size.seconds)
    return rate * 10


async def suspending_throughput(system: System, size: Size) -> float:
    rate, _ = await _sequences(system, 10, IN_FLIGHT, size.seconds, "suspending")
    return rate * 10


async def task_round_trip(system: System, size: Size) -> float:
    _, latency = await _sequences(system, 1, 1, size.seconds / 2)
    return latency * 1000


async def actor_round_trip(system: System, size: Size) -> float:
    _, latency = await _counters(system, 1, 1, size.seconds / 2)
    return latency * 1000


async def actor_throughput(system: System, size: Size) -> float:
    rate, _ = await _counters(system, 100, IN_FLIGHT, size.seconds)
    return rate


async def fan_out(system: System, size: Size) -> float:
    async with executing(system, lambda: 500):
        return await timed(system.task("fan_out", children=500), 500 * RESULT_CHARS)


async def takeover(system: System, size: Size) -> float:
    """From SIGKILL at step 47 of 100 to the first step body on a worker that was running."""
    path = system.folder / "trace"
    path.write_text("")

    def trace() -> list[tuple[int, int, float]]:
        lines = (line.split() for line in path.read_text().split("\n")[:-1])
        return [(int(pid), int(index), float(at)) for pid, index, at in lines]

    async def reached() -> bool:
        return len(trace()) >= 47 or run.done()

    await system.start_worker()
    run = asyncio.create_task(system.task("traced", path=str(path), steps=100))
    await until(reached, "step 47", every=0.002)
    if run.done():
        raise BenchmarkError(f"the run returned {run.result()} before its worker could be killed")
    victim = next(worker for worker in system.workers if worker.pid == trace()[-1][0])
    killed = time.time()
    victim.kill()
    expect("result", await run, sum(range(100)))
    steps = trace()
    expect("steps executed", {index for _, index, _ in steps}, set(range(100)))
    expect("at most the step in flight ran twice", len(steps) <= 101, True)
    return min(at for pid, _, at in steps if pid != victim.pid and at > killed) - killed


async def replay(system: System, size: Size) -> float:
    """From a signal to the result, on a worker that has never seen the run."""
    await system.start_waiter("waiter", 1000)
    system.stop_workers()
    await system.start_worker()
    await warm_up(system)
    expect("replays before the signal", await _tally(system, "entries"), 0)
    async with executing(system, lambda: 0):
        return await timed(system.wake_waiter("waiter"), 1000 * RESULT_CHARS) * 1000


async def chat_storage(system: System, size: Size) -> float:
    await _chat(system, "warm", 2)
    before = await system.stored_bytes()
    await _chat(system, "stored", CHAT_TURNS)
    return (await system.stored_bytes() - before) / 1e6


async def chat_slowdown(system: System, size: Size) -> float:
    times = await _chat(system, "long", 2000)
    return median(times[-100:]) / median(times[:100])
