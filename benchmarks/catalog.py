"""The workloads: what each is called, which systems run it, and its target."""

import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

import typer

from benchmarks import adapters, streaming, sustained
from benchmarks import workloads as core
from benchmarks.systems.base import System
from benchmarks.workloads import Figures, Size

MAIN_BLOCK = "benchmarks"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    unit: str
    drive: Callable[[System, Size], Awaitable[float | Figures]]
    systems: tuple[str, ...]
    times_peer: float | None = None
    """The target, as a multiple of the better peer's speed."""
    at_most: float | None = None
    """The target, in the workload's own unit."""
    at_least: float | None = None
    """The same, where more is better."""
    rounds: int = 5
    block: str = MAIN_BLOCK
    """The marked block of docs/performance.md that has its table."""
    by_default: bool = True

    def advantage(self, ours: float, theirs: float) -> float:
        """How many times better the first figure is."""
        more, less = (ours, theirs) if self.at_least or self.unit.endswith("/s") else (theirs, ours)
        return more / less if less > 0 else math.inf


ALL = ("perdure", "restate", "dbos")
PAIR = ("perdure", "restate")
STREAMS = ("perdure", "dbos")
ALONE = ("perdure",)
WORKLOADS = (
    Workload("W1", "One run of sequential steps", "ms a step", core.step_latency, ALL, 3),
    Workload("W2", "Runs of 10 steps, 200 in flight", "steps/s", core.step_throughput, ALL, 5),
    Workload(
        "W2s",
        "The same, with steps that suspend",
        "steps/s",
        core.suspending_throughput,
        ALL,
        rounds=3,
    ),
    Workload("W3a", "Start a one-step task and await it", "p50 ms", core.task_round_trip, ALL, 4),
    Workload("W3b", "Call one counter actor", "p50 ms", core.actor_round_trip, PAIR, 5),
    Workload("W4", "100 counter actors, 200 in flight", "calls/s", core.actor_throughput, PAIR, 10),
    Workload("W5", "A parent gathers 500 one-step children", "s", core.fan_out, ALL, 4),
    Workload("W6a", "SIGKILL a worker: another carries on", "s", core.takeover, PAIR, at_most=0.3),
    Workload("W6b", "Load and replay 1,000 steps", "ms", core.replay, ALL, 8),
    Workload(
        "W7",
        f"Stored for a {core.CHAT_BYTES / 1000:.0f} KB chat kept as actor state",
        "MB",
        core.chat_storage,
        PAIR,
        at_most=0.8,
        rounds=3,
    ),
    Workload(
        "W8",
        "A 2,000-turn chat: last turns over first",
        "ratio",
        core.chat_slowdown,
        ALONE,
        at_most=3,
        rounds=3,
    ),
    Workload(
        "W9a",
        "Streaming: CPU of worker and server, over that of only receiving the tokens",
        "ratio",
        streaming.cost,
        STREAMS,
        at_most=2,
        rounds=3,
        block="streaming",
    ),
    Workload(
        "W9b",
        "Bytes written to the server's log, over the text",
        "ratio",
        streaming.cost,
        STREAMS,
        at_most=8,
        rounds=3,
        block="streaming",
    ),
    Workload(
        "W9c",
        "On one worker, each with a reader, within 150 ms at p99",
        "agents",
        streaming.capacity,
        STREAMS,
        at_least=1000,
        rounds=1,
        block="streaming",
    ),
    Workload(
        "W10",
        "Added to a pydantic-ai agent of 10 turns",
        "ms",
        adapters.added_time,
        ALL,
        3,
        rounds=3,
        block="adapters",
    ),
    Workload(
        "W11",
        "W2 held with a history store: its rate over W2's",
        "ratio",
        sustained.held,
        ALONE,
        at_least=0.8,
        rounds=1,
        block="sustained",
        by_default=False,
    ),
)
NAMES = frozenset(workload.name for workload in WORKLOADS)


def choose(wanted: str, names: Collection[str]) -> list[str]:
    """The names in a comma-separated list, where W3 stands for W3a and W3b."""
    chosen = set()
    for word in wanted.lower().replace(" ", "").split(","):
        found = {name for name in names if name.lower() == word}
        found = found or {name for name in names if name.lower().rstrip("abc") == word}
        if not found:
            raise typer.BadParameter(f"{word!r} is not one of {', '.join(names)}")
        chosen |= found
    return [name for name in names if name in chosen]
