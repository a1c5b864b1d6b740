"""`export`, `import` and `rotate-key`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from rich.console import Console
from rich.progress import Progress

from perdure.ops.archive import Summary, export_app, import_app, rotate_seal_key
from perdure.ops.cli.apps import existing_app, find_app
from perdure.ops.cli.options import AppOption, JsonOption
from perdure.ops.cli.output import print_json

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The archive.")]


def export_(
    file: FileArgument,
    app: AppOption = None,
    pause: Annotated[
        bool, typer.Option("--pause", help="Hold up running workers while Redis is read.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write all of an app's data to an archive."""
    source = existing_app(app)
    with _bar("Exporting") as progress:
        work = export_app(source, file, pause=pause, overwrite=overwrite, progress=progress)
        summary = uvloop.run(work)
    _report("Exported", summary, as_json)


def import_(file: FileArgument, app: AppOption = None, as_json: JsonOption = False) -> None:
    """Fill an app that has no data from an archive."""
    target = find_app(app)
    with _bar("Importing") as progress:
        summary = uvloop.run(import_app(target, file, progress=progress))
    _report("Imported", summary, as_json)


def rotate_key(app: AppOption = None) -> None:
    """Move an app from PERDURE_OLD_SEAL_KEY to PERDURE_SEAL_KEY, while it runs."""
    target = existing_app(app)
    if uvloop.run(rotate_seal_key(target)):
        print(f"{target.name} now needs PERDURE_SEAL_KEY. Keep the old key for older archives.")
    else:
        print(f"{target.name} already uses PERDURE_SEAL_KEY. Nothing was changed.")


@contextmanager
def _bar(title: str) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _report(verb: str, summary: Summary, as_json: bool) -> None:
    counts = f"{summary.runs:,} runs, {summary.actors:,} streams and {summary.entries:,} entries"
    if as_json:
        print_json(asdict(summary))
    else:
        print(f"{verb} {counts}.")
