"""The command line. Each command is a plain function with Typer's annotations, in a module here.

One that raises `PerdureError` or `Refused` ends with one line on stderr and a non-zero exit.

Only the command that is asked for is imported, so that `perdure --help` loads none of the library.
"""

import codecs
import gc
import io
import os
import sys
from collections.abc import Collection
from importlib import import_module
from typing import Annotated, Any

import typer

IMPORTED_OBJECTS = 200_000
# What the commands draw with, for a terminal that cannot show it.
_IN_ASCII = str.maketrans({"█": "#", "░": "-", "◆": "*", "→": ">", "…": "~"})

# Panel -> command -> ("module:function" in perdure.ops.cli, summary). In place of a function
# there may be a Typer, for a command with subcommands.
COMMANDS = {
    "Run": {
        "demo": ("demo:demo", "Watch agents survive the death of their worker."),
        "dev": ("dev:dev", "Start a server, a worker that reloads on edits, and the console."),
        "worker": ("worker:worker", "Execute an app's runs."),
        "serve": ("serve:serve", "Serve the HTTP API."),
    },
    "Look": {
        "ls": ("runs:ls", "List runs, newest first."),
        "show": ("show:show", "Draw a run's timeline and its tree, or one step."),
        "tail": ("tail:tail", "Follow the events of a run or an actor."),
        "actors": ("runs:actors", "List the keys of a type's actors."),
        "state": ("runs:state", "Print an actor's state."),
        "usage": ("usage:usage", "Add up tokens and cost by project, name or day."),
        "console": ("console:console", "Serve the web console."),
    },
    "Act": {
        "spawn": ("sending:spawn", "Start a task, or send a message to an actor."),
        "signal": ("sending:signal", "Send a signal to a run."),
        "cancel": ("control:cancel", "Cancel runs, by id or by filter."),
        "resume": ("control:resume", "Resume failed or parked runs, by id or by filter."),
        "fork": ("sending:fork", "Start a new run from before a step of another."),
        "top-up": ("projects:top_up_run", "Raise a run's own budget."),
        "delete": ("control:delete", "Erase a run or an actor."),
        "approvals": ("approvals:approvals", "List and answer requests for approval."),
        "projects": ("projects:projects", "Show, set, top up or erase a project."),
        "schedules": ("schedules:schedules", "List schedules; set, pause, trigger or delete one."),
    },
    "Operate": {
        "check": ("check:check", "Try new code on stored runs and actors, read-only."),
        "versions": ("versions:versions", "List the app's versions, or roll back to one."),
        "move": ("versions:move", "Move pinned runs to this code's version."),
        "doctor": ("doctor:doctor", "Check both stores, the seal key and the workers."),
        "history": ("history:history", "Go on after one store has been restored from a backup."),
        "export": ("archive:export_", "Write all of an app's data to an archive."),
        "import": ("archive:import_", "Fill an app that has no data from an archive."),
        "rotate-key": ("archive:rotate_key", "Move an app to a new seal key."),
        "reset-masks": ("masks:reset_masks", "Forget secret patterns that the code has dropped."),
        "keygen": ("keygen:keygen", "Print a new seal key."),
    },
}


def _version(wanted: bool) -> None:
    if wanted:
        print("perdure", import_module("importlib.metadata").version("perdure"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Durable actors for AI agents, on Redis Streams."""


def build(wanted: Collection[str]) -> typer.Typer:
    """The program, in which the commands that are not `wanted` are only names."""
    # Typer's tracebacks would show local variables, which may hold secrets.
    cli = typer.Typer(callback=_root, no_args_is_help=True, pretty_exceptions_enable=False)
    for panel, commands in COMMANDS.items():
        for name, (place, summary) in commands.items():
            module, attribute = place.split(":")
            command = _root
            if name in wanted:
                command = getattr(import_module(f"perdure.ops.cli.{module}"), attribute)
            if isinstance(command, typer.Typer):
                cli.add_typer(command, name=name, short_help=summary, rich_help_panel=panel)
            else:
                cli.command(name, short_help=summary, rich_help_panel=panel)(command)
    return cli


def _tidy_flags(command: Any) -> None:
    """Typer's help would show `--json <bool>`, as if a flag took a value."""
    for parameter in command.get_params(typer.Context(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _tidy_flags(subcommand)


def run() -> None:
    # While completing, the shell passes the words in one of these variables.
    typed = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS") or ""
    cli = typer.main.get_command(build([*sys.argv[1:2], *typed.split()[1:2]]))
    _tidy_flags(cli)
    try:
        cli(prog_name="perdure")
    except Exception as error:
        from perdure.ops.cli.errors import give_up

        give_up(error)


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_IN_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main() -> None:
    codecs.register_error("perdure", _spell_out)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="perdure")
    # Imports make many objects that last. The collector would scan them as they are made,
    # and again at exit.
    gc.set_threshold(IMPORTED_OBJECTS)
    try:
        run()
    finally:
        gc.freeze()
