"""The figures of all rounds, and how they compare."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import median

from benchmarks.catalog import NAMES, Workload
from benchmarks.workloads import Figures

LABELS = {"perdure": "perdure", "restate": "Restate", "dbos": "DBOS"}


def number(value: float) -> str:
    return (
        f"{value:,.0f}"
        if abs(value) >= 99.95 or value == round(value)
        else f"{value:#.3g}".rstrip(".")
    )


def with_spread(values: list[float]) -> str:
    if not values:
        return "-"
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(median(values)) + spread


@dataclass
class Results:
    workloads: list[Workload]
    systems: list[str]
    rounds: int | None
    """None for each workload's own number."""
    figures: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    """By workload and system, one figure a round."""
    details: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """By workload, the titles of its other figures, in order."""
    floor: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    versions: dict[str, str] = field(default_factory=dict)

    def rounds_of(self, workload: Workload) -> int:
        return self.rounds or workload.rounds

    def add(self, workload: Workload, system: str, figures: Figures) -> None:
        for key, figure in figures.items():
            if key not in NAMES:
                self.details[workload.name][key] = None
            self.figures[key if key in NAMES else f"{workload.name} {key}", system].append(figure)

    def of(self, workload: Workload, system: str, detail: str = "") -> list[float]:
        return self.figures[f"{workload.name} {detail}".strip(), system]

    def part(self, block: str) -> "Results":
        """The results that belong in one table."""
        workloads = [w for w in self.workloads if w.block == block]
        systems = [name for name in self.systems if any(name in w.systems for w in workloads)]
        return replace(self, workloads=workloads, systems=systems)

    def ratios(self, workload: Workload) -> list[float]:
        """perdure's advantage over the better peer in each round, where both share their noise."""
        ours = self.of(workload, "perdure")
        peers = [each for name in ("restate", "dbos") if (each := self.of(workload, name))]
        if not ours or not peers:
            return []
        return [
            min(workload.advantage(figure, other) for other in others)
            for figure, *others in zip(ours, *peers, strict=True)
        ]

    def meets_target(self, workload: Workload) -> bool | None:
        """None where the systems that were run cannot tell."""
        ours = self.of(workload, "perdure")
        if workload.at_most and ours:
            return median(ours) <= workload.at_most
        if workload.at_least and ours:
            return median(ours) >= workload.at_least
        if workload.times_peer and ours and self.of(workload, "restate"):
            return median(self.ratios(workload)) >= workload.times_peer
        return None
