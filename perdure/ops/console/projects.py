"""The pages of projects: what each has spent, and its caps."""

import asyncio
from datetime import date, timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from perdure.ops.console.inputs import app_of, store_of, whole_number
from perdure.ops.console.rendering import link, page
from perdure_actors.client.usage import usage_by
from perdure_actors.model.status import Usage, moment
from perdure_streams.store.operations.projects import project_names, project_record

ROWS = 50
#: The stretches that spending is shown for, in days.
STRETCHES = (7, 30, 90)


def _days(request: Request) -> list[date]:
    """Up to today, in UTC."""
    count = whole_number(request.query_params, "days") or 30
    if count not in STRETCHES:
        raise HTTPException(400, f"days must be one of {', '.join(map(str, STRETCHES))}.")
    today = moment(store_of(request).batcher(0).now()).date()
    return [today - timedelta(days=back) for back in reversed(range(count))]


async def _spent(
    request: Request, by: str, project: str | None, days: list[date]
) -> tuple[dict[str | None, Usage], dict[date, Usage]]:
    """By this grouping, and on each of the days."""
    grouped, daily = await usage_by(
        store_of(request), by, "day", project=project, since=days[0], until=None
    )
    return grouped, {day: daily.get(day.isoformat(), Usage()) for day in days}


def _dearest_first(name: str | None, usage: Usage) -> tuple[float, int, str]:
    return -usage.cost, -usage.tokens, name or ""


async def projects(request: Request) -> Response:
    app, days = app_of(request), _days(request)
    (spent, daily), with_settings = await asyncio.gather(
        _spent(request, "project", None, days),
        project_names(store_of(request)),
    )
    usage = dict.fromkeys(with_settings, Usage()) | {k: v for k, v in spent.items() if k}
    names = sorted(usage, key=lambda name: _dearest_first(name, usage[name]))
    first = whole_number(request.query_params, "skip") or 0
    found = await asyncio.gather(*map(app.projects.get, names[first : first + ROWS]))
    more = names[first + ROWS :] and link("/projects", days=len(days), skip=first + ROWS)
    values = {"usage": usage, "unassigned": spent.get(None), "more": more, "stretches": STRETCHES}
    return page(request, "projects", projects=found, daily=daily, **values)


async def project(request: Request) -> Response:
    app, days = app_of(request), _days(request)
    found = await app.projects.get(request.query_params.get("name", ""))
    (by_name, daily), record = await asyncio.gather(
        _spent(request, "name", found.name, days),
        project_record(store_of(request), found.name),
    )
    # The form has the budget without its top-ups, or saving it would make them permanent.
    cost = None if record.cost is None else Usage.of((0, 0, record.cost)).cost
    names = sorted(by_name.items(), key=lambda item: _dearest_first(*item))[:ROWS]
    values = {"caps": {"tokens": record.tokens, "cost": cost}, "stretches": STRETCHES}
    return page(request, "project", project=found, daily=daily, names=names, **values)
