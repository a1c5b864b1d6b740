"""The results as a table, for the terminal and for docs/performance.md."""

import platform
import re
from pathlib import Path
from statistics import mode

import psutil
from rich.console import Console
from rich.table import Table

from benchmarks.catalog import MAIN_BLOCK, Workload
from benchmarks.chart import chart
from benchmarks.page import PAGE, store
from benchmarks.results import LABELS, Results, with_spread

METHODS = {
    "W2s": "each step sleeps for 1 ms, so it gives way to the event loop as one with I/O does.",
    "W6a": "Restate retries after its default interval, which can be set lower.",
    "W6b": "from the signal to the result, on a fresh worker. DBOS replays while it starts, so "
    "its run is cancelled first and timed from its resumption.",
    "W7": "for perdure, the growth of Redis's used memory, buffers aside. For Restate, the bytes "
    "of state and of the journals that it keeps for a day by default, before compression.",
    "W8": "the median of the last 100 turns over that of the first 100.",
}


def _hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{psutil.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}"
    )


def _target(results: Results, workload: Workload) -> str:
    if workload.at_most:
        goal = f"≤ {workload.at_most:,g}"
    elif workload.at_least:
        goal = f"≥ {workload.at_least:,g}"
    else:
        goal = f"≥ {workload.times_peer}x" if workload.times_peer else ""
    return goal + {True: ", met", False: ", missed", None: ""}[results.meets_target(workload)]


def _rows(results: Results) -> list[list[str]]:
    labels = map(LABELS.__getitem__, results.systems)
    rows = [["", "Workload", *labels, "Times the better peer", "Target"]]
    for workload in results.workloads:
        columns = [results.of(workload, system) for system in results.systems]
        figures = map(with_spread, [*columns, results.ratios(workload)])
        title = f"{workload.title}, {workload.unit}"
        rows.append([workload.name, title, *figures, _target(results, workload)])
        for detail in results.details[workload.name]:
            columns = [results.of(workload, system, detail) for system in results.systems]
            rows.append(["", detail, *map(with_spread, columns), "", ""])
    return rows


def _rounds(results: Results) -> str:
    usual = mode(map(results.rounds_of, results.workloads))
    others = ", ".join(
        f"{n} of {w.name}" for w in results.workloads if (n := results.rounds_of(w)) != usual
    )
    return f"{usual} ({others})" if others else str(usual)


def _notes(results: Results) -> list[str]:
    floor = "; ".join(f"{name} {with_spread(values)}" for name, values in results.floor.items())
    return [
        f"Median (lowest to highest) of interleaved rounds: {_rounds(results)}. Ratios are "
        "taken within a round, and above 1 perdure is better. A dash means not measured.",
        *([f"Floor, p50 ms: {floor}."] if floor else []),
        *(f"{w.name}: {METHODS[w.name]}" for w in results.workloads if w.name in METHODS),
        f"Versions: {'; '.join(results.versions[name] for name in results.systems)}.",
        f"Hardware: {_hardware()}.",
    ]


def show(results: Results, console: Console) -> None:
    header, *rows = _rows(results)
    table = Table(*header)
    for row in rows:
        table.add_row(*row, style="red" if row[-1].endswith("missed") else None)
    console.print(table, *_notes(results), sep="\n", highlight=False)


def write(results: Results) -> None:
    """Replace each table of the page that has a workload that was run, and the first's chart."""
    for block in dict.fromkeys(workload.block for workload in results.workloads):
        part = results.part(block)
        # The last column has the targets, which are for the terminal alone.
        header, *rows = (row[:-1] for row in _rows(part))
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        if block == MAIN_BLOCK:
            picture = PAGE.with_suffix(".svg")
            picture.write_text(chart(part))
            lines.insert(0, f"![Each workload's median on each system]({picture.name})\n")
            lines += ["", *(f"- {note}" for note in _notes(part))]
        else:  # the main table's notes serve the whole page
            lines += ["", f"Rounds: {_rounds(part)}."]
        store(PAGE, block, "\n".join(lines))
