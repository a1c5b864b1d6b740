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


FULL = Size(seconds=2.0, steps=1000)
QUICK = Size(seconds=0.5, steps=300)


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise BenchmarkError(f"{what}: got {got!r:.200}, expected {wanted!r:.200}")


async def _tally(system: System, name: str) -> int:
    return int((await system.task("tally")).get(name, 0))


@asynccontextmanager
async def _executing(system: System, steps: Callable[[], int]) -> AsyncIterator[None]:
    """Check how many step bodies the worker runs during the block."""
    before = await _tally(system, "steps")
    yield
    expect("step bodies executed", await _tally(system, "steps") - before, steps())


async def _timed(call: Awaitable[object], wanted: object) -> float:
    start = time.perf_counter()
    got = await call
    elapsed = time.perf_counter() - start
    expect("result", got, wanted)
    return elapsed


async def _sequence(system: System, steps: int) -> float:
    return await _timed(system.task("sequence", steps=steps), steps * RESULT_CHARS)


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
    system: System, steps: int, callers: int, seconds: float
) -> tuple[float, float]:
    """Runs a second, and the median time of one."""
    times: list[float] = []

    async def call() -> None:
        times.append(await _sequence(system, steps))

    async with _executing(system, lambda: len(times) * steps):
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
    async with _executing(system, lambda: turns):
        return [await _timed(system.turn(key, prose(n)), 2 * (n + 1)) for n in range(turns)]


async def warm_up(system: System) -> None:
    """Pay for imports, connections and caches before any clock starts."""
    await asyncio.gather(*(_sequence(system, 3) for _ in range(10)))


async def step_latency(system: System, size: Size) -> float:
    async with _executing(system, lambda: size.steps):
        return await _sequence(system, size.steps) / size.steps * 1000


async def step_throughput(system: System, size: Size) -> float:
    rate, _ = await _sequences(system, 10, IN_FLIGHT, size.seconds)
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
    async with _executing(system, lambda: 500):
        return await _timed(system.task("fan_out", children=500), 500 * RESULT_CHARS)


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
    async with _executing(system, lambda: 0):
        return await _timed(system.wake_waiter("waiter"), 1000 * RESULT_CHARS) * 1000


async def chat_storage(system: System, size: Size) -> float:
    await _chat(system, "warm", 2)
    before = await system.stored_bytes()
    await _chat(system, "stored", CHAT_TURNS)
    return (await system.stored_bytes() - before) / 1e6


async def chat_slowdown(system: System, size: Size) -> float:
    times = await _chat(system, "long", 2000)
    return median(times[-100:]) / median(times[:100])


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    unit: str
    drive: Callable[[System, Size], Awaitable[float]]
    systems: tuple[str, ...]
    times_restate: float | None = None
    """The target, as a multiple of Restate's speed."""
    at_most: float | None = None
    """The target, in the workload's own unit."""

    def advantage(self, ours: float, theirs: float) -> float:
        """How many times better the first figure is."""
        return ours / theirs if self.unit.endswith("/s") else theirs / ours


ALL = ("perdure", "restate", "dbos")
PAIR = ("perdure", "restate")
WORKLOADS = (
    Workload("W1", "One run of sequential steps", "ms a step", step_latency, ALL, 3),
    Workload("W2", "Runs of 10 steps, 200 in flight", "steps/s", step_throughput, ALL, 5),
    Workload("W3a", "Start a one-step task and await it", "p50 ms", task_round_trip, ALL, 3),
    Workload("W3b", "Call one counter actor", "p50 ms", actor_round_trip, PAIR, 5),
    Workload("W4", "100 counter actors, 200 in flight", "calls/s", actor_throughput, PAIR, 10),
    Workload("W5", "A parent gathers 500 one-step children", "s", fan_out, ALL, 4),
    Workload("W6a", "SIGKILL a worker: another carries on", "s", takeover, PAIR, at_most=0.75),
    Workload("W6b", "Load and replay 1,000 steps", "ms", replay, ALL, 3),
    Workload(
        "W7",
        f"Stored for a {CHAT_BYTES / 1000:.0f} KB chat kept as actor state",
        "MB",
        chat_storage,
        PAIR,
        at_most=5 * CHAT_BYTES / 1e6,
    ),
    Workload(
        "W8",
        "A 2,000-turn chat: last turns over first",
        "ratio",
        chat_slowdown,
        ("perdure",),
        at_most=3,
    ),
)
