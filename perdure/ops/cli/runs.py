"""`perdure ls`, `perdure actors` and `perdure state`."""

from contextlib import aclosing
from dataclasses import asdict
from typing import Annotated, Any

import typer

from perdure.app import App
from perdure.ops.cli import options, output
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.errors import Refused
from perdure.ops.cli.output import coloured, draw, note_if_more, print_json, table, text
from perdure.ops.inspect.text import duration, one_line
from perdure.ops.inspect.timeline import check_event
from perdure.ops.inspect.views import actor_view, sanitized
from perdure_actors.client.listing import Filter, actor_keys, statuses
from perdure_actors.errors import RunNotFound
from perdure_actors.model.status import Status
from perdure_streams.protocol.ids import actor_address, check_key
from perdure_streams.protocol.tags import parse_tags
from perdure_streams.store.operations import reading

NOTE_CHARS = 120


def ls(
    phase: options.PhaseOption = None,
    name: options.NameOption = None,
    parent: options.ParentOption = None,
    project: options.ProjectOption = None,
    session: options.SessionOption = None,
    tag: options.TagOption = None,
    since: options.SinceOption = None,
    until: options.UntilOption = None,
    limit: options.LimitOption = 50,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List runs, newest first."""
    where = Filter(
        phase, name, parent, project, session, parse_tags(tag or ()) or None, since, until
    )
    found = connected(existing_app(app), lambda app: newest(app, where, limit + 1))
    print_runs(found[:limit], "No runs." if where == Filter() else "No runs match.", as_json)
    note_if_more(len(found), limit)


def print_runs(found: list[Status], if_none: str, as_json: bool) -> None:
    if as_json:
        # A listing does not read children, and an empty list would say that there are none.
        rows = map(asdict, found)
        print_json([{k: v for k, v in row.items() if k != "children"} for row in rows])
    elif found:
        draw(_listing(found))
    else:
        typer.echo(if_none, err=True)


async def newest(app: App, where: Filter, most: int) -> list[Status]:
    found = []
    async with aclosing(statuses(app.client.store, where)) as matches:
        async for _, status in matches:
            found.append(sanitized(status, app.sanitizer))
            if len(found) == most:
                break
    return found


def _listing(found: list[Status]) -> Any:
    rows = table("RUN", "NAME", "PHASE", "CREATED", "TOOK", "NOTE", right=("CREATED", "TOOK"))
    for run in found:
        note = text(run.error or run.waiting_for, "dim")
        note.truncate(NOTE_CHARS, overflow="ellipsis")
        took = duration((run.ended - run.created).total_seconds() * 1000) if run.ended else ""
        created = output.since(run.created)
        rows.add_row(text(run.id), text(run.name), coloured(run.phase), created, took, note)
    return rows


def actors(
    type_name: Annotated[
        str, typer.Argument(metavar="TYPE", callback=options.utf8, help="The type of the actors.")
    ],
    prefix: Annotated[
        str, typer.Option(callback=options.utf8, help="Only keys that start with this.")
    ] = "",
    project: options.ProjectOption = None,
    limit: options.LimitOption = 50,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the keys of a type's actors, in order."""
    check_key("The type", type_name)

    async def read(app: App) -> list[str]:
        return [key async for key in actor_keys(app.client.store, type_name, prefix, project)]

    keys = connected(existing_app(app), read)
    if as_json:
        print_json(keys[:limit])
    elif keys:
        print("\n".join(map(one_line, keys[:limit])))
    else:
        typer.echo("No actors match.", err=True)
    note_if_more(len(keys), limit)


async def existing_actor(app: App, type_name: str, key: str, event: int | None = None) -> str:
    """The address of an actor that has a stream, which has reached this event."""
    address = actor_address(type_name, check_key("The key", key))
    found = await reading.read(app.client.store, address, 0, 1) if type_name else None
    if found is None:
        raise RunNotFound(
            f"There is no actor {type_name} with the key {key!r}. Check both, and the app's name "
            "and URL."
        )
    check_event(address, event, found.page.top)
    return address


def state(
    type_name: Annotated[str, typer.Argument(metavar="TYPE", help="The type of the actor.")],
    key: Annotated[
        str, typer.Argument(metavar="KEY", callback=options.utf8, help="The actor's key.")
    ],
    at: Annotated[int | None, typer.Option(min=0, help="As it was at this event.")] = None,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Print an actor's committed state, sanitized. It needs the app's code, and no worker."""
    target = existing_app(app, needs_code=True)
    kind = target.registry.actors.get(type_name)
    if kind is None:
        known = ", ".join(target.registry.actors) or "none"
        raise Refused(f"The app {target.name} has no actor type {type_name}. It has: {known}.")

    async def read(app: App) -> dict[str, Any]:
        await existing_actor(app, type_name, key, at)
        return actor_view(await app.state(kind.cls, key, at), app.sanitizer)

    fields = connected(target, read)
    if as_json:
        print_json(fields)
        return
    from rich.pretty import pretty_repr

    rows = table("FIELD", "VALUE")
    for name, value in fields.items():
        rows.add_row(text(name, "bold"), text(pretty_repr(value), lines=True))
    draw(rows)
