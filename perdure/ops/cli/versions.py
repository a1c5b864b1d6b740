"""`perdure versions` and `perdure move`."""

import asyncio
from dataclasses import asdict
from typing import Annotated

import typer

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.control import DryRunOption, Order, RunsArgument
from perdure.ops.cli.dry_run import muted
from perdure.ops.cli.errors import Refused
from perdure.ops.cli.output import draw, note_if_more, print_json, since, table, text
from perdure.ops.cli.runs import print_runs
from perdure.ops.inspect.text import one_line
from perdure.ops.inspect.views import sanitized
from perdure.versions import Version
from perdure_actors.model.status import Status

versions = typer.Typer()

VersionArgument = Annotated[
    str, typer.Argument(metavar="VERSION", callback=options.utf8, help="A version of the app.")
]


@versions.callback(invoke_without_command=True)
def list_(
    context: typer.Context, app: options.AppOption = None, as_json: options.JsonOption = False
) -> None:
    """List the versions that have workers or unfinished pinned runs, newest first."""
    context.obj = app
    if context.invoked_subcommand is not None:
        return
    found = connected(existing_app(app), lambda app: app.versions.list())
    if as_json:
        print_json(list(map(asdict, found)))
    elif found:
        rows = table("VERSION", "WORKERS", "RUNS", "SINCE", "NOTE", right=("WORKERS", "RUNS"))
        for each in found:
            age = since(each.since) if each.since else ""
            note = text(_note(each), "dim" if each.workers else "red")
            rows.add_row(text(each.name), f"{each.workers:,}", f"{each.runs:,}", age, note)
        draw(rows)
    else:
        typer.echo("No version has a worker or a pinned run.", err=True)


def _note(version: Version) -> str:
    if not version.workers:
        return "its runs wait for a worker"
    if version.newest:
        return "the newest"
    return "still needed" if version.runs else "no run needs it"


@versions.command()
def runs(
    context: typer.Context,
    version: VersionArgument,
    limit: options.LimitOption = 50,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the unfinished runs that are pinned to a version."""

    async def read(app: App) -> list[Status]:
        ids = await _pinned(app, version, limit + 1)
        found = await asyncio.gather(*(app.get_run(run_id).status() for run_id in ids))
        return [sanitized(status, app.sanitizer) for status in found]

    found = connected(existing_app(options.chosen_app(context, app)), read)
    print_runs(found[:limit], "No unfinished run is pinned to that version.", as_json)
    note_if_more(len(found), limit)


@versions.command()
def prefer(
    context: typer.Context,
    version: VersionArgument,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Roll back: give new runs to this version's workers, until the next deploy."""

    async def act(app: App) -> None:
        await app.versions.prefer(version)
        await _note_if_unserved(app, version)

    connected(existing_app(options.chosen_app(context, app)), act)
    if as_json:
        print_json({"preferred": version})
    else:
        print(one_line(f"The version {version} now counts as the newest."))


def move(
    runs: RunsArgument = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="VERSION", callback=options.utf8, help="All this version's runs."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Do not replay them first.")] = False,
    dry_run: DryRunOption = False,
    yes: options.YesOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Pin runs to this code's version. Each is replayed first, and stays if that fails."""
    if bool(runs) == (source is not None):
        raise Refused("Say which runs to move: either ids, or --from VERSION.")
    found = existing_app(app, needs_code=True)
    found.registry.check_version()
    own = found.registry.version
    if source is not None and source == own:
        raise Refused(f"This code is the version {own}. Run this from the code to move them to.")

    async def choose(app: App) -> list[str]:
        if own is not None:
            await _note_if_unserved(app, own)
        return runs or await _pinned(app, source or "")

    order = Order("move", "Moved", [], lambda run: found.versions.move(run, force), muted)
    order.give(found, connected(found, choose), yes or bool(runs), dry_run, as_json)


async def _pinned(app: App, version: str, most: int | None = None) -> list[str]:
    ids = []
    async for run in app.versions.runs(version):
        ids.append(run.id)
        if len(ids) == most:
            break
    return ids


async def _note_if_unserved(app: App, version: str) -> None:
    if not any(each.name == version and each.workers for each in await app.versions.list()):
        typer.echo(one_line(f"The version {version} has no worker. Start one."), err=True)
