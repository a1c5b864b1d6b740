"""Templates, and how values are written in them. Whatever a template is given comes out as text."""

import json
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from perdure.ops.console.inputs import app_of, person
from perdure.ops.inspect.advice import for_page
from perdure.ops.inspect.text import ago, duration, harmless, local_time
from perdure.ops.inspect.views import jsonable
from perdure_actors.errors import RunNotFound
from perdure_actors.model.status import Phase, moment
from perdure_streams.errors import HistoryUnavailable, Unavailable
from perdure_streams.protocol.ids import split_address

_CODES: dict[type[Exception], int] = {RunNotFound: 404, Unavailable: 503}
_TITLES = {404: "Not found", 503: "The server cannot be reached"}


def link(path: str, /, *pairs: tuple[str, str], **query: object) -> str:
    """Ids go in the query: a browser would resolve the slashes and dots of one in a path."""
    given = [pair for pair in (*pairs, *query.items()) if pair[1] not in (None, "", [])]
    return quote(path) + ("?" + urlencode(given, doseq=True) if given else "")


def milliseconds(time: datetime | float) -> int:
    return round(time.timestamp() * 1000 if isinstance(time, datetime) else time)


def stamp(time: datetime | float, zone: str = "UTC") -> str:
    return local_time(moment(milliseconds(time)), zone)


def money(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 or cost == round(cost, 2) else f"${cost:.4f}"


def pretty(value: Any) -> str:
    """Text as it is, unless it could be taken for another value. Anything else as JSON."""
    if isinstance(value, str) and not _is_ambiguous(value):
        return value
    return json.dumps(jsonable(value), indent=2, ensure_ascii=False)


def _is_ambiguous(text: str) -> bool:
    if not text or text != text.strip(" \t"):
        return True
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return text.isspace()
    return True


def prose(message: str) -> Markup:
    """A message of perdure's own, with its fix in the page's terms and its commands set as code."""
    parts = map(escape, harmless(for_page(message)).split("`"))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if n % 2 else part for n, part in enumerate(parts))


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
    prose=prose,
    advised=for_page,
    # What a form sends back must not have its invisible characters spelled out.
    exact=escape,
    count="{:,}".format,
)


def render(template: str, code: int = 200, /, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(template + ".html").render(values), code)


def page(request: Request, template: str, code: int = 200, /, **values: Any) -> Response:
    app = app_of(request)
    now = app.client.store.batcher(0).now()
    return render(template, code, app=app.name, person=person(request), now=now, **values)


async def problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code, message = error.status_code, error.detail
    else:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), 400)
        message = for_page(app_of(request).sanitizer.text(str(error)))
    if request.method == "POST":
        return PlainTextResponse(harmless(message), code)
    history = isinstance(error, HistoryUnavailable)
    title = "The history store is down" if history else _TITLES.get(code, "This cannot be shown")
    return page(request, "problem", code, title=title, message=message)
