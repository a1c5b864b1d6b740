"""`perdure approvals`."""

import getpass
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Annotated, TypeVar

import typer

from perdure.app import App
from perdure.approvals.types import ApprovalNotFound, ApprovalRequest, Scope
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.errors import Refused
from perdure.ops.cli.output import compact, draw, note_if_more, print_json, since, table, text
from perdure.ops.inspect.text import one_line
from perdure.ops.inspect.views import jsonable

T = TypeVar("T")
MOST_SUGGESTED = 5

approvals = typer.Typer()

RequestArgument = Annotated[
    str, typer.Argument(metavar="REQUEST", help="The id of a request, or of a run that has one.")
]
ByOption = Annotated[str | None, typer.Option(help="Who decides. By default, your login name.")]


@approvals.callback(invoke_without_command=True)
def pending(
    context: typer.Context,
    project: options.ProjectOption = None,
    session: options.SessionOption = None,
    limit: options.LimitOption = 50,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the requests that wait for a decision, oldest first, or answer one."""
    context.obj = app
    if command := context.invoked_subcommand:
        if (project, session, as_json) != (None, None, False):
            raise Refused(f"Put the options after `{command}`. Only --app may come before it.")
        return
    found = connected(existing_app(app), lambda a: a.approvals.pending(project, session, limit + 1))
    requests = [replace(request, args=jsonable(request.args)) for request in found[:limit]]
    if as_json:
        print_json(list(map(asdict, requests)))
    elif not requests:
        typer.echo("No requests are waiting.", err=True)
    else:
        _draw_requests(requests)
    note_if_more(len(found), limit)


def _draw_requests(requests: list[ApprovalRequest]) -> None:
    rows = table("REQUEST", "TOOL", "RUN", "ASKED", "SCOPES", "ARGUMENTS")
    for request in requests:
        arguments = text(compact(request.args))
        if request.masked:
            arguments.append("\nA mask hides part of what this allows: `reveal` it.", "yellow")
        rows.add_row(
            *map(text, (request.id, request.tool, request.run_id, since(request.created))),
            text(", ".join(request.scopes)),
            arguments,
        )
    draw(rows)


async def _decide(app: App, word: str, decide: Callable[[str], Awaitable[T]]) -> tuple[str, T]:
    """Decide the request that a word names. Gives the request's id, and the outcome."""
    try:
        return word, await decide(word)
    except ApprovalNotFound:
        waiting = await app.approvals.pending()
        own = [request for request in waiting if request.run_id == word]
        if len(own) > 1:
            raise Refused(f"The run {word} has {len(own)} requests. {_offer(own)}") from None
        if not own:
            # A mistyped beginning could be that of another request, so none is taken for whole.
            if begun := [request for request in waiting if request.id.startswith(word)]:
                raise Refused(f"{word} is only the beginning of an id. {_offer(begun)}") from None
            raise
    (request,) = own
    # The run may have moved on to another request than the one that the approver has read.
    asked = f"{request.id}: {request.tool} {compact(jsonable(request.args))}"
    typer.echo(one_line(f"The run's request is {asked}"), err=True)
    return request.id, await decide(request.id)


def _offer(requests: list[ApprovalRequest]) -> str:
    ids = " or ".join(f"{request.id} ({request.tool})" for request in requests[:MOST_SUGGESTED])
    return f"Give {ids}. `perdure approvals` lists them all, with their arguments."


@approvals.command()
def reveal(context: typer.Context, request: RequestArgument, app: options.AppOption = None) -> None:
    """Print a request's arguments as JSON, with nothing masked."""
    found = existing_app(options.chosen_app(context, app))
    _, exact = connected(found, lambda a: _decide(a, request, a.approvals.reveal))
    print_json(jsonable(exact, secrets=True))


@approvals.command()
def grant(
    context: typer.Context,
    request: RequestArgument,
    scope: Annotated[Scope, typer.Option(help="Also allow the tool's other calls in it.")] = "once",
    expires_in: Annotated[float | None, typer.Option(help="Seconds that the grant lasts.")] = None,
    by: ByOption = None,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Allow a request."""
    who, found = by or getpass.getuser(), existing_app(options.chosen_app(context, app))
    _, given = connected(
        found,
        lambda a: _decide(a, request, lambda id: a.approvals.grant(id, scope, expires_in, who)),
    )
    if as_json:
        print_json(asdict(given))
    else:
        standing = "once" if scope == "once" else f"for the {scope}, as the grant {given.id}"
        print(one_line(f"Allowed {given.tool} {standing}."))


@approvals.command()
def deny(
    context: typer.Context,
    request: RequestArgument,
    reason: Annotated[str, typer.Option(help="What the run is told.")] = "",
    by: ByOption = None,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Refuse a request."""
    who, found = by or getpass.getuser(), existing_app(options.chosen_app(context, app))
    denied, _ = connected(
        found, lambda a: _decide(a, request, lambda id: a.approvals.deny(id, reason, who))
    )
    _done("denied", denied, as_json)


@approvals.command()
def grants(
    context: typer.Context,
    project: options.ProjectOption = None,
    session: options.SessionOption = None,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List the standing grants."""
    found = existing_app(options.chosen_app(context, app))
    standing = connected(found, lambda app: app.approvals.grants(project, session))
    if as_json:
        print_json(list(map(asdict, standing)))
    elif not standing:
        typer.echo("No grants stand.", err=True)
    else:
        rows = table("GRANT", "TOOL", "SCOPE", "PROJECT", "BY", "EXPIRES")
        for given in standing:
            within = getattr(given, given.scope, given.run_id)
            expires = f"{given.expires:%Y-%m-%d %H:%M} UTC" if given.expires else "never"
            cells = (
                given.id,
                given.tool,
                f"{given.scope} {within}",
                given.project,
                given.by,
                expires,
            )
            rows.add_row(*map(text, cells))
        draw(rows)


@approvals.command()
def revoke(
    context: typer.Context,
    id: Annotated[str, typer.Argument(metavar="GRANT", help="The id of a standing grant.")],
    by: ByOption = None,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """End a standing grant."""
    who, found = by or getpass.getuser(), existing_app(options.chosen_app(context, app))
    connected(found, lambda app: app.approvals.revoke(id, who))
    _done("revoked", id, as_json)


def _done(past: str, id: str, as_json: bool) -> None:
    if as_json:
        print_json({past: id})
    else:
        print(past.capitalize(), one_line(id))
