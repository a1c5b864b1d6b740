"""The command line of the benchmarks."""

import shutil
import signal
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console

from benchmarks import report
from benchmarks.catalog import WORKLOADS, choose
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.runner import ADAPTERS, Runner
from benchmarks.workloads import FULL, QUICK

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _plan(only: str, systems: str, rounds: int | None) -> Results:
    usual = [w.name for w in WORKLOADS if w.by_default]
    names = choose(only, [w.name for w in WORKLOADS]) if only else usual
    chosen = choose(systems, ADAPTERS)
    workloads = [w for w in WORKLOADS if w.name in names and set(w.systems) & set(chosen)]
    if not workloads:
        raise typer.BadParameter(f"{only} is not measured on {systems}")
    used = [name for name in chosen if any(name in w.systems for w in workloads)]
    return Results(workloads, used, rounds)


@cli.command()
def main(
    only: Annotated[str, typer.Option(help="Such as W1,W4.", show_default="all but W11")] = "",
    systems: Annotated[str, typer.Option(help="Systems to measure.")] = ",".join(ADAPTERS),
    rounds: Annotated[int | None, typer.Option(min=1, show_default="up to 5")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Shorter, rougher runs.")] = False,
    agents: Annotated[int | None, typer.Option(min=1, help="How many stream in W9.")] = None,
    hold: Annotated[
        float | None, typer.Option(min=15, help="Seconds of W11.", show_default="600")
    ] = None,
    profile: Annotated[Path | None, typer.Option(help="Folder for perdure's profiles.")] = None,
    write: Annotated[bool, typer.Option("--write", help="Update docs/performance.md.")] = False,
) -> None:
    """Measure perdure beside Restate and DBOS. Data goes under TMPDIR, which must be on a disk."""
    if write and (quick or profile or agents or hold):
        flags = "--quick, --profile, --agents and --hold"
        raise typer.BadParameter(f"--write publishes full runs only: drop {flags}")
    results = _plan(only, systems, rounds or (1 if quick else None))
    if profile and any(workload.name == "W11" for workload in results.workloads):
        raise typer.BadParameter("--profile cannot follow W11, which starts a server of its own")
    size = QUICK if quick else FULL
    size = replace(size, agents=agents, hold=hold or size.hold)
    console = Console()
    if not console.is_terminal:
        console.width = 170
    if profile:
        profile = profile.resolve()
        profile.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="perdure-bench-"))
    scratch.chmod(0o711)  # under root, PostgreSQL runs as another user
    # Servers are in process groups of their own, so SIGTERM must unwind as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        uvloop.run(Runner(results, size, scratch, profile, console).run())
    except BenchmarkError as error:
        raise SystemExit(f"{error}\nLogs are in {scratch}") from None
    except BaseException as error:
        error.add_note(f"Logs are in {scratch}")
        raise
    shutil.rmtree(scratch)
    report.show(results, console)
    if write:
        report.write(results)


if __name__ == "__main__":
    cli()
