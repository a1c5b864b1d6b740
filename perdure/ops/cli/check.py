"""`perdure check`."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.dry_run import Check, muted
from perdure.ops.cli.errors import FAILED
from perdure.ops.cli.findings import EXAMPLES, Findings, Trouble
from perdure.ops.cli.output import draw, print_json, table, text
from perdure.ops.inspect.advice import for_operators
from perdure_actors.client.listing import Filter
from perdure_actors.model.definitions import Registry


def check(
    target: options.TargetArgument,
    name: options.NameOption = None,
    project: options.ProjectOption = None,
    runs_only: Annotated[
        bool, typer.Option("--runs-only", help="Load only the actors that have an unfinished run.")
    ] = False,
    examples: Annotated[
        int, typer.Option(min=1, help="The most ids or keys to give for each finding.")
    ] = EXAMPLES,
    as_json: options.JsonOption = False,
) -> None:
    """Replay unfinished runs and load actors' state with this code, and list what it would harm.

    No step is executed and nothing is written. It exits with 1 if it finds any harm.
    Actors belong to no project, so --project leaves the idle ones out.
    """
    app = existing_app(target, needs_code=True)
    with_actors = not runs_only and project is None  # an actor is of no project

    async def work(app: App) -> Check:
        found = Check(app.client, examples)
        await found.unfinished_runs(Filter(name=name, project=project))
        if with_actors:
            await _load_states(found, app.registry, name)
        return found

    with muted():
        found = connected(app, work)
    runs, actors = found.runs, found.actors
    pinned = sorted(found.pinned.items())
    harmed = runs.harmed + actors.harmed
    if as_json:
        print_json(
            {
                "checked": runs.checked,
                "actors_checked": actors.checked if with_actors else None,
                "harmed": harmed,
                "runs": list(map(asdict, _advised(runs))),
                "actors": list(map(asdict, _advised(actors))),
                "pinned": {
                    version: list(map(asdict, _advised(findings))) for version, findings in pinned
                },
            }
        )
    else:
        for version, findings in pinned:
            draw(text(f"Pinned to the version {version}, so this code does not get them:"))
            _draw(findings, "RUNS", "NAME", "IDS")
        if pinned and (any(runs) or any(actors)):
            print("This code does get these:")
        _draw(runs, "RUNS", "NAME", "IDS")
        _draw(actors, "ACTORS", "TYPE", "KEYS")
        loaded = f"{actors.checked:,}" if with_actors else "left out"
        print(
            f"Unfinished runs checked: {runs.checked:,}. Actors' states checked: {loaded}. "
            f"Harmed by this code: {harmed:,}."
        )
    if harmed:
        raise typer.Exit(FAILED)


async def _load_states(found: Check, registry: Registry, name: str | None) -> None:
    """Those of the type that `name` is, or is a handler of."""
    if name is not None and (definition := registry.find(name)):
        if definition.actor is None:
            return
        name = definition.actor.name
    await found.states(name)


def _advised(findings: Findings) -> list[Trouble]:
    return [replace(trouble, reason=for_operators(trouble.reason)) for trouble in findings]


def _draw(findings: Findings, count: str, name: str, examples: str) -> None:
    rows = table(count, name, "VERDICT", examples, "WHY", right=(count,))
    for trouble in _advised(findings):
        more = ["…"] if trouble.count > len(trouble.examples) else []
        rows.add_row(
            text(f"{trouble.count:,}"),
            text(trouble.name),
            text(trouble.verdict, "red" if trouble.verdict.is_harm else "magenta"),
            text(", ".join(trouble.examples + more)),
            text(trouble.reason, lines=True),
        )
    if rows.row_count:
        draw(rows, "")
