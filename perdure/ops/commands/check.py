"""`perdure check`."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace

import typer

from perdure.ops.advice import for_operators
from perdure.ops.commands import options
from perdure.ops.commands.apps import connected, existing_app
from perdure.ops.commands.errors import FAILED
from perdure.ops.commands.output import draw, print_json, table, text
from perdure.ops.commands.rehearsal import STAYS_PARKED, rehearse
from perdure_actors.listing import Filter


def check(
    target: options.TargetArgument,
    name: options.NameOption = None,
    project: options.ProjectOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Replay unfinished runs against this code, and list those that it would not carry on.

    No step is executed and nothing is written. It exits with 1 if the code would harm a run.
    """
    app = existing_app(target, needs_code=True)
    where = Filter(name=name, project=project)
    # What handlers log or print here would tell of things that are not happening.
    logging.disable()
    with redirect_stdout(sys.stderr):
        checked, troubles = connected(app, lambda app: rehearse(app, where))
    troubles = [replace(run, reason=for_operators(run.reason)) for run in troubles]
    harmed = sum(trouble.verdict != STAYS_PARKED for trouble in troubles)
    if as_json:
        print_json({"checked": checked, "harmed": harmed, "runs": list(map(asdict, troubles))})
    else:
        rows = table("RUN", "NAME", "VERDICT", "WHY")
        for run in troubles:
            verdict = text(run.verdict, "magenta" if run.verdict == STAYS_PARKED else "red")
            rows.add_row(text(run.id), text(run.name), verdict, text(run.reason, lines=True))
        if troubles:
            draw(rows, "")
        print(f"Unfinished runs checked: {checked:,}. Harmed by this code: {harmed:,}.")
    if harmed:
        raise typer.Exit(FAILED)
