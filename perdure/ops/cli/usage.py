"""`perdure usage`."""

from dataclasses import asdict
from typing import Annotated

import typer

from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.output import draw, print_json, table, text
from perdure_actors.client.usage import Grouping

_AMOUNTS = ("TOKENS IN", "TOKENS OUT", "COST")


def usage(
    by: Annotated[Grouping, typer.Option(help="What to have a row for.")] = "project",
    project: options.ProjectOption = None,
    since: options.SinceOption = None,
    until: options.UntilOption = None,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Add up the tokens and cost that steps have reported. Days are in UTC."""
    totals = connected(existing_app(app), lambda app: app.usage(by, project, since, until))
    if as_json:
        print_json([{by: key, **asdict(spent)} for key, spent in totals.items()])
    elif totals:
        rows = table(by.upper(), *_AMOUNTS, right=_AMOUNTS)
        for key, spent in totals.items():
            amounts = f"{spent.input_tokens:,}", f"{spent.output_tokens:,}", f"{spent.cost:,.4f}"
            rows.add_row(text(key) if key else text("(none)", "dim"), *amounts)
        draw(rows)
    else:
        typer.echo("No usage.", err=True)
