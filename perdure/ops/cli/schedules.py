"""`perdure schedules`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app, find_app
from perdure.ops.cli.errors import Refused
from perdure.ops.cli.options import chosen_app, confirm, parse_json
from perdure.ops.cli.output import draw, print_json, table, text
from perdure.ops.cli.sending import named_target
from perdure.ops.inspect.text import local_time, one_line
from perdure_actors.api.tasks import Startable
from perdure_actors.model.options import Options, checked
from perdure_supervisor.scheduling.manifest import CatchUp, Overlap
from perdure_supervisor.scheduling.runtime import not_found
from perdure_supervisor.scheduling.schedules import ScheduleInfo

schedules = typer.Typer()

IdArgument = Annotated[
    str, typer.Argument(metavar="SCHEDULE", callback=options.utf8, help="The id of a schedule.")
]


@schedules.callback(invoke_without_command=True)
def listing(
    context: typer.Context,
    project: options.ProjectOption = None,
    after: Annotated[
        str, typer.Option(callback=options.utf8, help="Only those whose ids follow this one.")
    ] = "",
    limit: options.LimitOption = 50,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the schedules in force by id, or change one that is made at run time."""
    context.obj = app
    if command := context.invoked_subcommand:
        if (project, after, as_json) != (None, "", False):
            raise Refused(f"Put the options after `{command}`. Only --app may come before it.")
        return
    found = connected(
        existing_app(app), lambda app: app.schedules(project, after=after, limit=limit + 1)
    )
    if as_json:
        print_json(list(map(asdict, found[:limit])))
    elif found:
        _draw(found[:limit])
    else:
        typer.echo("No schedules.", err=True)
    if len(found) > limit:
        typer.echo("There are more. Give the last id as --after, or raise --limit.", err=True)


def _draw(found: list[ScheduleInfo]) -> None:
    rows = table("SCHEDULE", "CALL", "PROJECT", "CRON", "MADE", "NEXT TICK", "LAST RUN")
    for each in found:
        call = each.call if each.key is None else f"{each.call} {each.key}"
        made = "in code" if each.declared else "at run time"
        cells = each.id, call, each.project, f"{each.cron} {each.tz}", made
        rows.add_row(*map(text, (*cells, _tick(each), each.last_run)))
    draw(rows)


def _tick(schedule: ScheduleInfo) -> str:
    return "paused" if schedule.next_tick is None else local_time(schedule.next_tick, schedule.tz)


def _say(as_json: bool, line: str, **fields: object) -> None:
    if as_json:
        print_json(fields)
    else:
        print(one_line(line))


@schedules.command("set")
def set_(
    context: typer.Context,
    id: IdArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A task, or Type.handler.")],
    cron: Annotated[str, typer.Argument(metavar="CRON", help='Like "30 9 * * MON-FRI".')],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGUMENT]...", help="Each is JSON; @path reads it."),
    ] = None,
    key: Annotated[str | None, typer.Option(help="The actor's key, for a handler.")] = None,
    project: Annotated[str | None, typer.Option(help="The project it belongs to.")] = None,
    tz: Annotated[str, typer.Option(help="The time zone of its cron expression.")] = "UTC",
    overlap: Annotated[Overlap, typer.Option(help="If its last run has not ended.")] = "skip",
    catch_up: Annotated[CatchUp, typer.Option(help="Which missed ticks start.")] = "latest",
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Make or change a schedule that deploys leave alone."""
    found, call = find_app(chosen_app(context, app), needs_code=True), Startable[..., Any]()
    call.target = named_target(found, name, key, checked(Options(project=project)))
    given = [parse_json(word, f"Argument {n}") for n, word in enumerate(arguments or (), 1)]
    args, _ = call.target.definition.signature.from_json(given, {})
    connected(
        found, lambda app: app.set_schedule(id, call, cron, args, tz, overlap, catch_up), True
    )
    _say(as_json, f"Set {id}", id=id)


@schedules.command()
def pause(
    context: typer.Context,
    id: IdArgument,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Drop a schedule's ticks from now on."""
    connected(existing_app(chosen_app(context, app)), lambda app: app.pause_schedule(id))
    _say(as_json, f"Paused {id}", id=id, paused=True)


@schedules.command()
def resume(
    context: typer.Context,
    id: IdArgument,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Have a paused schedule tick again."""
    connected(existing_app(chosen_app(context, app)), lambda app: app.resume_schedule(id))
    _say(as_json, f"Resumed {id}", id=id, paused=False)


@schedules.command()
def trigger(
    context: typer.Context,
    id: IdArgument,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Have a schedule tick now, and print the run's id."""
    run = connected(existing_app(chosen_app(context, app)), lambda app: app.trigger_schedule(id))
    held = f"No run has started: an earlier one of {id} has not ended, so its overlap applies."
    _say(as_json, run.id if run else held, id=id, run=run and run.id)


@schedules.command()
def delete(
    context: typer.Context,
    id: IdArgument,
    yes: options.YesOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Erase a schedule with its arguments. Its runs stay."""
    found = existing_app(chosen_app(context, app))
    confirm(f"This would erase the schedule {id}.", yes)
    if not connected(found, lambda app: app.delete_schedule(id)):
        raise not_found(id)
    _say(as_json, f"Deleted {id}", deleted=id)
