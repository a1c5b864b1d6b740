"""Write the dashboards: python deploy/grafana/generate.py"""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import BigValueGraphMode, TooltipDisplayMode

FOLDER = Path(__file__).with_name("dashboards")
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")


def series(metric: str, *matchers: str) -> str:
    return "perdure_" + metric + "{" + ", ".join(['app="$app"', *matchers]) + "}"


def grouped(operator: str, by: str, expression: str) -> str:
    return f"{operator} by ({by}) ({expression})" if by else f"{operator}({expression})"


def rate(metric: str, by: str = "", *matchers: str) -> str:
    return grouped("sum", by, f"rate({series(metric, *matchers)}[$__rate_interval])")


def increase(metric: str, by: str = "", window: str = "$__range") -> str:
    return grouped("sum", by, f"increase({series(metric)}[{window}])")


def quantile(fraction: float, metric: str, by: str = "") -> str:
    buckets = rate(f"{metric}_bucket", f"le, {by}" if by else "le")
    return f"histogram_quantile({fraction}, {buckets})"


def spread(metric: str) -> dict[str, str]:
    return {f"p{percent}": quantile(percent / 100, metric) for percent in (50, 95, 99)}


def fleet(metric: str, by: str = "", *matchers: str) -> str:
    """The maximum, because for one scrape a new reporter may overlap with the old."""
    return grouped("max", by, series(f"fleet_{metric}", *matchers))


def in_phase(phase: str) -> str:
    return grouped("sum", "", fleet("runs", "name", f'phase="{phase}"'))


def colours(*steps: tuple[str, float | None]) -> dashboard.ThresholdsConfig:
    thresholds = [model.Threshold(color=colour, value=value) for colour, value in steps]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def number(
    title: str, meaning: str, query: str, unit: str = "short", *steps: tuple[str, float | None]
) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .unit(unit)
        .span(4)
        .height(4)
        .graph_mode(BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(colours(*steps or [("text", None)]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
    )


def graph(title: str, meaning: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` are by their legends."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(meaning)
        .datasource(SOURCE)
        .unit(unit)
        .span(8)
        .height(8)
        .min(0)
        .fill_opacity(10)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    )
    for letter, (legend, query) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(
            prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend).range()
        )
    return panel


def board(
    uid: str, title: str, rows: dict[str, list[stat.Panel | timeseries.Panel]]
) -> dashboard.Dashboard:
    built = (
        dashboard.Dashboard(f"perdure: {title}")
        .uid(f"perdure-{uid}")
        .tags(["perdure"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("perdure")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags(["perdure"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        .with_variable(
            dashboard.QueryVariable("app")
            .label("App")
            .datasource(SOURCE)
            .query("label_values(perdure_slots, app)")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        )
    )
    ids = iter(range(1, 1000))
    for heading, panels in rows.items():
        built.with_row(dashboard.Row(heading).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)))
    return built


def fleet_health() -> dashboard.Dashboard:
    fine = ("green", None)
    backlog, age = fleet("backlog", "queue"), fleet("backlog_age_seconds", "queue")
    unfinished = 'phase=~"queued|running|waiting|parked"'
    recently = "$__rate_interval"
    now = [
        number("Workers", "Live workers.", fleet("workers"), "short", ("red", None), ("green", 1)),
        number("Backlog", "Actors with work and no worker.", f"sum({backlog})"),
        number("Oldest in backlog", "Its wait so far.", f"max({age})", "s", fine, ("red", 60)),
        number("Running", "Runs with a step in flight.", in_phase("running")),
        number("Waiting", "For a signal, a timer, a child or a person.", in_phase("waiting")),
        number("Parked", "These need an operator.", in_phase("parked"), "short", fine, ("red", 1)),
    ]
    keeping_up = [
        graph("Runs", "Runs that end.", "ops", {"{{outcome}}": rate("runs_total", "outcome")}),
        graph(
            "Steps", "Attempts recorded.", "ops", {"{{outcome}}": rate("steps_total", "outcome")}
        ),
        graph("Queue wait", "From queued to started.", "s", spread("queue_wait_seconds")),
        graph("Backlog", "If it grows, add workers.", "short", {"{{queue}}": backlog}),
        graph("Backlog age", "How long the oldest has waited.", "s", {"{{queue}}": age}),
        graph(
            "Slots",
            "Runs at work, and the room for them.",
            "short",
            {"busy": f"sum({series('slots_busy')})", "all": f"sum({series('slots')})"},
        ),
    ]
    stuck = [
        graph(
            "Unfinished runs",
            "By phase.",
            "short",
            {"{{phase}}": grouped("sum", "phase", fleet("runs", "name, phase", unfinished))},
        ),
        graph(
            "Oldest unfinished run",
            "Time since it was created.",
            "s",
            {"{{phase}}": fleet("oldest_run_seconds", "phase")},
        ),
        graph(
            "Timer lag",
            "How late timers fired, and how late the next is now.",
            "s",
            {"p99": quantile(0.99, "timer_lag_seconds"), "next": fleet("timer_overdue_seconds")},
        ),
    ]
    failures = [
        graph("Workers", "Live workers.", "short", {"workers": fleet("workers")}),
        graph(
            "Takeovers and restarts",
            "Actors taken from dead workers, actors that a worker lost, and runs started again.",
            "short",
            {
                "reclaimed": increase("reclaims_total", window=recently),
                "fenced": increase("fenced_writes_total", window=recently),
                "restarted": increase("restarts_total", window=recently),
            },
        ),
        graph(
            "Steps replayed",
            "Answered by their records, after a failure or on waking.",
            "ops",
            {"{{cause}}": rate("steps_replayed_total", "cause")},
        ),
    ]
    server = [
        graph("Commit latency", "With the disk sync.", "s", spread("commit_duration_seconds")),
        graph(
            "Batch size",
            "Operations that share one round trip.",
            "short",
            {"mean": f"{rate('commit_batch_size_sum')} / {rate('commit_batch_size_count')}"},
        ),
        graph(
            "Memory",
            "Each primary's, and its maxmemory, where 0 is none.",
            "bytes",
            {
                "{{server}}": fleet("memory_bytes", "server"),
                "{{server}} limit": fleet("memory_limit_bytes", "server"),
            },
        ),
    ]
    rows = {"Now": now, "Is it keeping up?": keeping_up, "What is stuck?": stuck}
    rows |= {"Projects, conversations and schedules": projects()}
    rows |= {"Failures": failures, "Redis": server, "History store": history_store()}
    return board("fleet", "fleet health", rows)


def projects() -> list[stat.Panel | timeseries.Panel]:
    capped = {"{{queue}}": fleet("capped_backlog", "queue")}
    spent = {"projects": fleet("spent_projects"), "steps": fleet("postponed_steps")}
    counted = f"rate({series('fleet_follow_ups_total')}[$__rate_interval])"
    follow_ups = {"{{outcome}}": grouped("max", "outcome", counted)}
    schedules = {"{{state}}": fleet("schedules", "state")}
    return [
        graph("Capped backlog", "Held by projects' caps. Workers do not help.", "short", capped),
        graph("Spent budgets", "Projects and steps that wait for a top-up.", "short", spent),
        graph("Follow-ups", "Messages to actors that were at work.", "ops", follow_ups),
        graph("Schedules", "Declared, or made at run time.", "short", schedules),
    ]


def history_store() -> list[stat.Panel | timeseries.Panel]:
    pending = {kind: fleet(f"pending_{kind}") for kind in ("deletes", "restores")}
    late = {"oldest": fleet("move_overdue_seconds")}
    return [
        graph("History store up", "1 if it answered.", "short", {"up": fleet("history_up")}),
        graph("Moving lag", "How long the next thing to move has been due.", "s", late),
        graph("Pending", "What waits for the history store.", "short", pending),
        graph("Runs moved", "Finished runs.", "ops", {"runs": rate("moved_runs_total")}),
        graph("Bytes moved", "Entries and snapshots.", "Bps", {"bytes": rate("moved_bytes_total")}),
    ]


def agents_and_cost() -> dashboard.Dashboard:
    name, money = "{{name}}", "currencyUSD"
    spared = "Reused from records after a crash or a restart."
    failed = rate("runs_total", "name", 'outcome="failed"')
    totals = [
        number("Cost", "As steps reported it.", increase("cost_total"), money),
        number("Cost spared", spared, increase("spared_cost_total"), money),
        number("Tokens", "Input and output.", increase("tokens_total")),
        number("Tokens spared", spared, increase("spared_tokens_total")),
        number("Runs", "Runs that ended.", increase("runs_total")),
        number(
            "Pending approvals",
            "Now.",
            fleet("pending_approvals"),
            "short",
            ("green", None),
            ("orange", 1),
        ),
    ]
    cost = [
        graph("Cost an hour", "By run.", money, {name: f"3600 * {rate('cost_total', 'name')}"}),
        graph(
            "Tokens a minute",
            "By run.",
            "short",
            {"{{name}} {{direction}}": f"60 * {rate('tokens_total', 'name, direction')}"},
        ),
        graph(
            "Cost of a run",
            "Its own steps', without its children's.",
            money,
            {name: f"{rate('cost_total', 'name')} / ({rate('runs_total', 'name')} > 0)"},
        ),
    ]
    runs = [
        graph("Runs", "Runs that end.", "ops", {name: rate("runs_total", "name")}),
        graph(
            "Failed runs",
            "As a share of those that end.",
            "percentunit",
            {name: f"{failed} / ({rate('runs_total', 'name')} > 0)"},
        ),
        graph(
            "Run duration, p95",
            "Waits included.",
            "s",
            {name: quantile(0.95, "run_duration_seconds", "name")},
        ),
    ]
    steps = [
        graph("Steps", "Attempts recorded.", "ops", {name: rate("steps_total", "name")}),
        graph(
            "Failed attempts",
            "Those that will be retried, and those that will not.",
            "ops",
            {"{{name}} {{outcome}}": rate("steps_total", "name, outcome", 'outcome!="done"')},
        ),
        graph(
            "Step duration, p95",
            "Of one attempt.",
            "s",
            {name: quantile(0.95, "step_duration_seconds", "name")},
        ),
    ]
    rows = {"In this time range": totals, "Cost": cost, "Runs": runs, "Steps": steps}
    return board("agents", "agents and cost", rows)


def dashboards() -> dict[str, str]:
    """Each file's name and text."""
    encoder = JSONEncoder(sort_keys=True, indent=2)
    boards = {"fleet.json": fleet_health(), "agents.json": agents_and_cost()}
    return {name: encoder.encode(built.build()) + "\n" for name, built in boards.items()}


if __name__ == "__main__":
    for file_name, text in dashboards().items():
        (FOLDER / file_name).write_text(text)
