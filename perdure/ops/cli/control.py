"""`perdure cancel`, `resume` and `delete`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.errors import FAILED, Refused
from perdure.ops.cli.options import confirm
from perdure.ops.cli.output import print_json
from perdure.ops.cli.runs import existing_actor
from perdure.ops.inspect.advice import for_operators
from perdure.ops.inspect.text import one_line
from perdure_actors.api.run import Run
from perdure_actors.client.listing import Filter, statuses
from perdure_actors.errors import RunFinished
from perdure_actors.model.status import Phase
from perdure_streams.errors import PerdureError, Unavailable

AT_ONCE = 256

RunsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN]...", callback=options.utf8, help="Ids, in place of filters."),
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only list the runs.")]


@dataclass
class Order:
    """What to do to each of some runs."""

    verb: str
    past: str
    #: What a filter with no phase means.
    phases: list[Phase]
    act: Callable[[Run[Any]], Awaitable[None]]
    #: Is entered while it acts.
    around: Callable[[], AbstractContextManager[object]] = nullcontext

    def carry_out(
        self, app: str | None, ids: list[str], where: Filter, yes: bool, dry: bool, as_json: bool
    ) -> None:
        filtered = where != Filter()
        if filtered == bool(ids):
            raise Refused(
                f"Say which runs to {self.verb}: either ids, or filters such as --name and --phase."
            )
        found = existing_app(app)
        if filtered:
            ids = connected(found, lambda app: self._matching(app, where))
        self.give(found, ids, yes or not filtered, dry, as_json)

    def give(self, app: App, ids: list[str], yes: bool, dry: bool, as_json: bool) -> None:
        if ids and not dry:
            confirm(f"This would {self.verb} {len(ids):,} run{'s' * (len(ids) > 1)}.", yes)
        with self.around():
            errors = connected(app, lambda app: self._apply(app, list(dict.fromkeys(ids)), dry))
        _report(errors, f"Would {self.verb}" if dry else self.past, as_json)

    async def _matching(self, app: App, where: Filter) -> list[str]:
        filters = [where] if where.phase else [replace(where, phase=p) for p in self.phases]
        return [run.id for each in filters async for _, run in statuses(app.client.store, each)]

    async def _apply(self, app: App, ids: list[str], dry: bool) -> dict[str, str | None]:
        async def one(run_id: str) -> str | None:
            try:
                run = app.get_run(run_id)
                await (run.status() if dry else self.act(run))
            except Unavailable:
                raise
            except PerdureError as error:
                return for_operators(str(error))
            return None

        errors: list[str | None] = []
        for first in range(0, len(ids), AT_ONCE):
            errors += await asyncio.gather(*map(one, ids[first : first + AT_ONCE]))
        return dict(zip(ids, errors, strict=True))


def _report(errors: dict[str, str | None], past: str, as_json: bool) -> None:
    if as_json:
        print_json([{"id": run_id, "error": error} for run_id, error in errors.items()])
    elif not errors:
        typer.echo("No runs match.", err=True)
    for run_id, error in errors.items():
        if error is not None:
            typer.echo(f"perdure: {one_line(error)}", err=True)
        elif not as_json:
            print(past, one_line(run_id))
    if any(errors.values()):
        raise typer.Exit(FAILED)


def cancel(
    runs: RunsArgument = None,
    phase: options.PhaseOption = None,
    name: options.NameOption = None,
    parent: options.ParentOption = None,
    project: options.ProjectOption = None,
    session: options.SessionOption = None,
    force: Annotated[bool, typer.Option("--force", help="Run none of their cleanup.")] = False,
    dry_run: DryRunOption = False,
    yes: options.YesOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Cancel runs and their child tasks. Filters choose among the unfinished."""
    if phase is not None and phase.finished:
        raise Refused(f"Runs that are {phase} have ended, so there is nothing to cancel.")

    async def act(run: Run[Any]) -> None:
        # One that a filter matched may have ended since, perhaps with its parent, which is fine.
        if runs and (now := (await run.status()).phase) in (Phase.DONE, Phase.FAILED):
            raise RunFinished(f"The run {run.id} is {now}, so there is nothing to cancel.")
        await run.cancel(force)

    order = Order("cancel", "Asked to cancel", [p for p in Phase if not p.finished], act)
    where = Filter(phase, name, parent, project, session)
    order.carry_out(app, runs or [], where, yes, dry_run, as_json)


def resume(
    runs: RunsArgument = None,
    phase: options.PhaseOption = None,
    name: options.NameOption = None,
    parent: options.ParentOption = None,
    project: options.ProjectOption = None,
    session: options.SessionOption = None,
    on_divergence: options.DivergenceOption = "park",
    at: Annotated[
        int | None, typer.Option(metavar="SEQ", help="Go back to before this step of the run.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Keep no finished step.")] = False,
    dry_run: DryRunOption = False,
    yes: options.YesOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run them again, keeping finished steps. Filters choose among the parked and the failed."""
    if at is not None and fresh:
        raise Refused("--fresh goes back to the start, and --at to a step. Keep one.")
    if at is not None and len(runs or ()) != 1:
        raise Refused("--at is a step of one run. Give that run's id, and no other.")
    phases = [Phase.PARKED, Phase.FAILED]
    order = Order("resume", "Resumed", phases, lambda run: run.resume(on_divergence, fresh, at=at))
    where = Filter(phase, name, parent, project, session)
    order.carry_out(app, runs or [], where, yes, dry_run, as_json)


def delete(
    subject: options.SubjectArgument,
    key: options.KeyArgument = None,
    yes: options.YesOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Cancel and erase a run or an actor, with its child tasks. This cannot be undone."""
    found = existing_app(app)
    if key is None:
        name = connected(found, lambda app: app.get_run(subject).status()).id
        confirm(f"This would erase the run {name} and its child tasks.", yes)
        connected(found, lambda app: app.get_run(subject).delete())
    else:
        name = connected(found, lambda app: existing_actor(app, subject, key))
        confirm(f"This would erase the actor {name}, its state and its runs.", yes)
        connected(found, lambda app: app.client.delete_actor(name))
    if as_json:
        print_json({"deleted": name})
    else:
        print("Deleted", one_line(name))
