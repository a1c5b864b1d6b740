"""The command line of the benchmarks."""

import shutil
import signal
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console

from benchmarks import report
from benchmarks.processes import BenchmarkError
from benchmarks.results import Results
from benchmarks.runner import ADAPTERS, Runner
from benchmarks.workloads import FULL, QUICK, WORKLOADS

cli = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _choose(wanted: str, names: Collection[str]) -> list[str]:
    """The names in a comma-separated list, where W3 stands for W3a and W3b."""
    chosen = set()
    for word in wanted.split(","):
        found = {name for name in names if name.lower().startswith(word.strip().lower())}
        if not found:
            raise typer.BadParameter(f"{word!r} is not one of {', '.join(names)}")
        chosen |= found
    return [name for name in names if name in chosen]


def _plan(only: str, systems: str, rounds: int) -> Results:
    names, chosen = _choose(only, [w.name for w in WORKLOADS]), _choose(systems, ADAPTERS)
    workloads = [w for w in WORKLOADS if w.name in names and set(w.systems) & set(chosen)]
    if not workloads:
        raise typer.BadParameter(f"{only} is not measured on {systems}")
    used = [name for name in chosen if any(name in w.systems for w in workloads)]
    return Results(workloads, used, rounds)


@cli.command()
def main(
    only: Annotated[str, typer.Option(help="Workloads, such as W1,W4.", show_default="all")] = "",
    systems: Annotated[str, typer.Option(help="Systems to measure.")] = ",".join(ADAPTERS),
    rounds: Annotated[int | None, typer.Option(min=1, show_default="5, or 1 if quick")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Shorter, rougher runs.")] = False,
    profile: Annotated[Path | None, typer.Option(help="Folder for perdure's profiles.")] = None,
    write: Annotated[bool, typer.Option("--write", help="Update docs/performance.md.")] = False,
) -> None:
    """Measure perdure beside Restate and DBOS. Data goes under TMPDIR, which must be on a disk."""
    if write and (quick or profile):
        raise typer.BadParameter("--write publishes full runs only: drop --quick and --profile")
    results = _plan(only, systems, rounds or (1 if quick else 5))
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
        uvloop.run(Runner(results, QUICK if quick else FULL, scratch, profile, console).run())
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
