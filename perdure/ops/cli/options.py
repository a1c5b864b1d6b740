"""The arguments and options that commands share, and reading what is typed in them."""

import sys
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import Annotated, Any, Literal

import typer

from perdure.ops.cli.errors import Refused
from perdure.ops.inspect.text import one_line, parse_time
from perdure.ops.strict_json import load_json
from perdure_actors.model.status import Phase
from perdure_streams.errors import InvalidArguments, LimitExceeded
from perdure_streams.protocol.limits import MIB, PAYLOAD_BYTES, WITH_HISTORY

# Escapes and indentation make JSON larger than what is stored of it.
JSON_BYTES = 2 * WITH_HISTORY * PAYLOAD_BYTES


def utf8(value: str | list[str] | None) -> str | list[str] | None:
    """Refuses a word of the command line that no stored key, id or name could be."""
    if isinstance(value, str):
        return _decoded(value)
    return value and [_decoded(word) for word in value]


def _decoded(word: str) -> str:
    """In an ASCII locale, Python leaves the other bytes of a word as escapes."""
    try:
        return word.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise Refused(
            f"{word!a} is not UTF-8, as keys, ids and names are. Check the locale."
        ) from None


def moment(word: str) -> datetime:
    try:
        return parse_time(word)
    except InvalidArguments as error:
        raise Refused(str(error)) from None


AppOption = Annotated[
    str | None,
    typer.Option(
        "--app",
        "-a",
        envvar="PERDURE_APP",
        metavar="MODULE:APP",
        help="The app; or just its name, where its code is not needed.",
    ),
]
TargetArgument = Annotated[
    str,
    typer.Argument(
        envvar="PERDURE_APP", metavar="MODULE:APP", help="Like support:app or src/support.py:app."
    ),
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", callback=utf8, help="The id of a run.")]
SubjectArgument = Annotated[
    str,
    typer.Argument(
        metavar="RUN|TYPE", callback=utf8, help="The id of a run, or the type of an actor."
    ),
]
KeyArgument = Annotated[
    str | None, typer.Argument(metavar="[KEY]", callback=utf8, help="The actor's key.")
]
PhaseOption = Annotated[Phase | None, typer.Option(help="Only runs in this phase.")]
NameOption = Annotated[
    str | None, typer.Option(callback=utf8, help="Only runs of this task or Type.handler.")
]
ParentOption = Annotated[
    str | None, typer.Option(callback=utf8, help="Only the children of this run.")
]
ProjectOption = Annotated[
    str | None, typer.Option(callback=utf8, help="Only those of this project.")
]
SessionOption = Annotated[
    str | None, typer.Option(callback=utf8, help="Only those of this session.")
]
TagOption = Annotated[
    list[str] | None,
    typer.Option(callback=utf8, metavar="NAME=VALUE", help="Only runs with this tag. Repeatable."),
]
SinceOption = Annotated[
    datetime | None,
    typer.Option(
        parser=moment,
        metavar="TIME",
        help="Only runs created from then on: like 2027-01-31, 2027-01-31T09:00+01:00 or 7d.",
    ),
]
UntilOption = Annotated[
    datetime | None,
    typer.Option(parser=moment, metavar="TIME", help="Only runs created before then."),
]
DivergenceOption = Annotated[
    Literal["park", "keep", "rerun"],
    typer.Option(help="What to do with a recorded call whose arguments have changed."),
]
LimitOption = Annotated[int, typer.Option("--limit", "-n", min=1, help="The most to list.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def chosen_app(context: typer.Context, app: str | None) -> str | None:
    """--app may come before the subcommand, too, and then it outranks PERDURE_APP."""
    source = context.get_parameter_source("app")
    return app if source and source.name == "COMMANDLINE" else context.obj


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Refused(f"{question} Add --yes to go ahead.")
    typer.confirm(one_line(question), abort=True, err=True)


def parse_json(word: str, what: str) -> Any:
    """The JSON in a word of the command line, in the file `@path`, or with `@-` on stdin."""
    source: str | bytes = word
    if word.startswith("@"):
        with nullcontext(sys.stdin.buffer) if word == "@-" else open(word[1:], "rb") as file:
            source = file.read(JSON_BYTES + 1)
        if len(source) > JSON_BYTES:
            raise LimitExceeded(
                f"{what} is over {JSON_BYTES // MIB} MiB of JSON, and the limit of a payload is "
                f"{WITH_HISTORY * PAYLOAD_BYTES // MIB} MiB, or {PAYLOAD_BYTES // MIB} MiB with no "
                "history store. Store it elsewhere, and pass where it is."
            )
    else:
        with suppress(Refused):  # its message would quote the value
            source = _decoded(word)
    try:
        return load_json(source)
    except (ValueError, RecursionError) as error:
        raise Refused(
            f"{what} is not JSON: {error}. Text needs quotes of its own, like '\"yes\"'."
        ) from None
