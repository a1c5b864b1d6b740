"""Templates, and how values are written in them. Whatever a template is given comes out as text."""

import json
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from perdure.app import App
from perdure.ops.inspect.advice import for_operators
from perdure.ops.inspect.text import ago, duration, harmless
from perdure.ops.inspect.views import jsonable
from perdure_actors.errors import RunNotFound
from perdure_actors.model.status import Phase, moment
from perdure_streams.errors import HistoryUnavailable, Unavailable
from perdure_streams.protocol.ids import split_address

_CODES: dict[type[Exception], int] = {RunNotFound: 404, Unavailable: 503}
_TITLES = {404: "Not found", 503: "The server cannot be reached"}


def app_of(request: Request) -> App:
    app: App = request.app.state.app
    return app


def link(path: str, /, **query: object) -> str:
    """Ids go in the query: a browser would resolve the slashes and dots of one in a path."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return quote(path) + ("?" + urlencode(given) if given else "")


def milliseconds(time: datetime | float) -> int:
    return round(time.timestamp() * 1000 if isinstance(time, datetime) else time)


def stamp(time: datetime | float) -> str:
    return f"{moment(milliseconds(time)):%Y-%m-%d %H:%M:%S} UTC"


def money(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 or not cost else f"${cost:.4f}"


def pretty(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(jsonable(value), indent=2, ensure_ascii=False)


def _as_text(value: Any) -> Any:
    """Marks that reorder text could make an approver read one thing and allow another."""
    return harmless(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


_templates = Environment(
    loader=PackageLoader("perdure.ops.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_as_text,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, split_address=split_address, PHASES=list(Phase))
_templates.filters.update(
    ms=milliseconds,
    duration=duration,
    ago=ago,
    stamp=stamp,
    money=money,
    pretty=pretty,
    count="{:,}".format,
)


def render(template: str, code: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(template + ".html").render(values), code)


def page(request: Request, template: str, code: int = 200, /, **values: Any) -> Response:
    app = app_of(request)
    now = app.client.store.batcher(0).now()
    return render(template, code, app=app.name, now=now, **values)


async def problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code, message = error.status_code, error.detail
    else:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 400)
        message = for_operators(app_of(request).sanitizer.text(str(error)))
    if request.method == "POST":
        return PlainTextResponse(harmless(message), code)
    history = isinstance(error, HistoryUnavailable)
    title = "The history store is down" if history else _TITLES.get(code, "This cannot be shown")
    return page(request, "problem", code, title=title, message=message)
