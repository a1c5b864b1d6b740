"""`perdure projects` and `perdure top-up`."""

from dataclasses import asdict
from typing import Annotated, Literal

import typer

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app, find_app
from perdure.ops.cli.output import draw, print_json, table, text
from perdure.ops.inspect.text import one_line
from perdure.projects import Project
from perdure_actors.model.options import Budget
from perdure_actors.model.status import Phase

projects = typer.Typer(no_args_is_help=True, help="Show, set, top up or erase a project.")

NameArgument = Annotated[
    str, typer.Argument(metavar="PROJECT", callback=options.utf8, help="The project's name.")
]
MoreTokens = Annotated[int, typer.Option("--tokens", help="How many more tokens.")]
MoreCost = Annotated[float, typer.Option("--cost", help="How much more cost.")]


@projects.command()
def show(
    name: NameArgument, app: options.AppOption = None, as_json: options.JsonOption = False
) -> None:
    """Show a project's settings, and what it has spent in this period."""
    _print(connected(existing_app(app), lambda app: app.projects.get(name)), as_json)


@projects.command("set")
def set_(
    name: NameArgument,
    weight: Annotated[float, typer.Option(help="Its share of slots and permits.")] = 1,
    concurrency: Annotated[int | None, typer.Option(help="The most slots it may take.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Its budget of tokens.")] = None,
    cost: Annotated[float | None, typer.Option(help="Its budget of cost.")] = None,
    per: Annotated[Literal["month", "day"], typer.Option(help="The budget's period.")] = "month",
    tz: Annotated[str, typer.Option(help="The time zone in which periods begin.")] = "UTC",
    on_spent: Annotated[
        Literal["wait", "raise"], typer.Option(help="What steps do once the budget is spent.")
    ] = "wait",
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Replace all of a project's settings. Those that are left out go back to their defaults."""
    budget = None if tokens is None and cost is None else Budget(tokens, cost)

    async def act(app: App) -> Project:
        await app.projects.set(name, weight, concurrency, budget, per, tz, on_spent)
        return await app.projects.get(name)

    _print(connected(find_app(app), act, create=True), as_json)


@projects.command("top-up")
def top_up(
    name: NameArgument,
    tokens: MoreTokens = 0,
    cost: MoreCost = 0.0,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Raise a project's budget for this period. The runs that wait for it go on."""

    async def act(app: App) -> Project:
        await app.projects.top_up(name, tokens, cost)
        return await app.projects.get(name)

    _print(connected(existing_app(app), act), as_json)


@projects.command()
def erase(
    name: NameArgument,
    yes: options.YesOption = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Remove a project's runs, actors, approvals and schedules. This cannot be undone."""
    found = existing_app(app)
    options.confirm(f"This would erase all of the project {name}, unfinished runs too.", yes)
    report = asdict(connected(found, lambda app: app.projects.erase(name)))
    if as_json:
        print_json(report)
        return
    shared = report.pop("shared")
    counts = ", ".join(f"{what} {count:,}" for what, count in report.items())
    print(one_line(f"Erased the project {name}: {counts}."))
    if shared:
        print("Others have used these actors too, so their state stays:")
        for kind, key in shared:
            print(one_line(f"{kind} {key}"))


def top_up_run(
    run: options.RunArgument,
    tokens: MoreTokens = 0,
    cost: MoreCost = 0.0,
    resume: Annotated[bool, typer.Option("--resume", help="Resume it, if it has failed.")] = False,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Raise the budget that a run was started with."""

    async def act(app: App) -> bool:
        found = app.get_run(run)
        await found.top_up(tokens, cost)
        if resumes := resume and (await found.status()).phase == Phase.FAILED:
            await found.resume()
        return resumes

    resumed = connected(existing_app(app), act)
    if as_json:
        print_json({"id": run, "resumed": resumed})
    else:
        print("Topped up and resumed" if resumed else "Topped up", one_line(run))


def _print(project: Project, as_json: bool) -> None:
    if as_json:
        print_json(asdict(project) | {"period_ends": project.period_ends.isoformat()})
        return
    budget, spent = project.budget, project.spent
    tokens, cost = f"{spent.tokens:,}", f"{spent.cost:,.4f}"
    if budget and budget.tokens is not None:
        tokens += f" of {budget.tokens:,}"
    if budget and budget.cost is not None:
        cost += f" of {budget.cost:,.4f}"
    rows = table("PROJECT", "WEIGHT", "CONCURRENCY", "TOKENS", "COST", "UNTIL", "ON SPENT")
    shares = f"{project.weight:g}", str(project.concurrency or "any")
    until = text(f"{project.period_ends:%Y-%m-%d} {project.tz}")
    rows.add_row(
        text(project.name), *shares, tokens, cost, until, project.on_spent if budget else ""
    )
    draw(rows)
