"""`perdure spawn`, `fork` and `signal`."""

from contextlib import suppress
from typing import Annotated, Any, Literal

import typer

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app, find_app, named_definition
from perdure.ops.cli.errors import Refused
from perdure.ops.cli.options import parse_json
from perdure.ops.cli.output import compact, note_if_stuck, print_json
from perdure.ops.inspect.text import harmless, one_line
from perdure.ops.inspect.views import jsonable
from perdure_actors.client.stuck import why_stuck
from perdure_actors.model.definitions import Target
from perdure_actors.model.options import Options, check_when_busy, checked
from perdure_streams.codec.codec import flatten_or_describe
from perdure_streams.codec.exceptions import error_line
from perdure_streams.errors import PerdureError, Unavailable

WaitOption = Annotated[bool, typer.Option("--wait", help="Print its result, sanitized.")]


def spawn(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A task, or Type.handler.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGUMENT]...", help="Each is JSON or name=JSON; @path reads it."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(callback=options.utf8, help="The actor's key, for a handler.")
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(callback=options.utf8, help="The same id again gives the same run."),
    ] = None,
    queue: Annotated[
        str | None, typer.Option(callback=options.utf8, help="The queue to put it in.")
    ] = None,
    delay: Annotated[float | None, typer.Option(help="Seconds before it is queued.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds that it may take.")] = None,
    project: Annotated[
        str | None, typer.Option(callback=options.utf8, help="The project it belongs to.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(callback=options.utf8, help="The session it belongs to.")
    ] = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first in its project.")] = None,
    when_busy: Annotated[
        Literal["queue", "reject", "interrupt"], typer.Option(help="If the actor is at work.")
    ] = "queue",
    wait: WaitOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Start a task, or send a message to an actor, and print the run's id."""
    found = find_app(app, needs_code=True)
    given = Options(
        id=id, queue=queue, delay=delay, timeout=timeout, project=project, session=session
    )
    given |= Options(priority=priority, when_busy=when_busy)
    target = named_target(found, name, key, checked(given))
    check_when_busy(target.options, target.address)
    args, kwargs = target.definition.signature.from_json(*_parsed(arguments or []))

    async def start(app: App) -> dict[str, Any]:
        return await _started(app, await app.client.send(target, args, kwargs), wait)

    _print(connected(found, start, create=True), as_json)


def fork(
    run: options.RunArgument,
    at: Annotated[
        int, typer.Option(metavar="SEQ", help="The step to go on from, as `perdure show` has it.")
    ],
    result: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Stands in for that step's result; @path reads it."),
    ] = None,
    id: Annotated[
        str | None,
        typer.Option(callback=options.utf8, help="The same id again gives the same fork."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(callback=options.utf8, help="The key of the actor that a message forks into."),
    ] = None,
    on_divergence: options.DivergenceOption = "park",
    wait: WaitOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Start a new run that has another's records from before a step, and print its id."""
    given = {} if result is None else {"result": parse_json(result, "--result")}

    async def start(app: App) -> dict[str, Any]:
        new = await app.get_run(run).fork(at, id=id, key=key, on_divergence=on_divergence, **given)
        return await _started(app, new.id, wait)

    _print(connected(existing_app(app), start), as_json)


async def _started(app: App, run_id: str, wait: bool) -> dict[str, Any]:
    if wait:  # which gives the same advice, if it is still due in a few seconds
        return {"id": run_id, "result": await _result(app, run_id)}
    with suppress(Unavailable):  # it has been sent, so its id must be printed
        note_if_stuck(await why_stuck(app.client.store, run_id))
    return {"id": run_id}


def _print(outcome: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(outcome)
    else:
        print(harmless(compact(outcome["result"]) if "result" in outcome else outcome["id"]))


def named_target(app: App, name: str, key: str | None, given: Options) -> Target:
    definition = named_definition(app, name)
    if definition.actor is None:
        if key is not None:
            raise Refused(f"{name} is a task, so it has no key. Leave out --key, or use --id.")
        return Target(definition, None, given)
    if key is None:
        raise Refused(f"{name} is a handler. Say which {definition.actor.name} with --key.")
    return Target(definition, app.address(definition.actor.cls, key), given)


def _parsed(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = [], {}
    for number, word in enumerate(words, 1):
        name, equals, value = word.partition("=")
        if not (equals and name.isidentifier()):
            args.append(parse_json(word, f"Argument {number}"))
        elif name in kwargs:
            raise Refused(f"The argument {name} is given twice. Keep one.")
        else:
            kwargs[name] = parse_json(value, f"The argument {name}")
    return args, kwargs


async def _result(app: App, run_id: str) -> Any:
    try:
        value = await app.get_run(run_id).result()
    except Unavailable:
        raise
    except Exception as error:
        reason = app.sanitizer.text(error_line(error))
        raise PerdureError(f"The run {run_id} has no result. {reason}") from None
    return jsonable(app.sanitizer.view(flatten_or_describe(value, "the result")))


def signal(
    run: options.RunArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the signal.")],
    value: Annotated[str, typer.Argument(metavar="[JSON]", help="@path reads it.")] = "null",
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Send a signal, which is kept until the run takes it."""
    plain = parse_json(value, "The signal's value")
    connected(existing_app(app), lambda app: app.get_run(run).signal(name, plain))
    if as_json:
        print_json({"id": run, "signal": name})
    else:
        print(one_line(f"Sent {name} to {run}."))
