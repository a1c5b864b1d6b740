"""What a request brings: its app, the person who sent it, and the numbers in its fields."""

import re
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request

from perdure.app import App
from perdure_streams.store.store import Store


def app_of(request: Request) -> App:
    app: App = request.app.state.app
    return app


def store_of(request: Request) -> Store:
    return app_of(request).client.store


def person(request: Request) -> str | None:
    """Whom the proxy names. Of two such headers one is the browser's own, so neither counts."""
    header = request.app.state.user_header
    names = request.headers.getlist(header) if header else []
    if len(names) != 1:
        return None
    # Starlette reads a header as Latin-1, and proxies write UTF-8.
    return names[0].encode("latin-1").decode(errors="backslashreplace").strip() or None


def whole_number(fields: Mapping[str, str], name: str) -> int | None:
    text = fields.get(name, "").strip()
    if text and not (text.isdecimal() and len(text) < 17):
        raise HTTPException(400, f"{name} must be a whole number, 0 or more.")
    return int(text) if text else None


def amount(fields: Mapping[str, str], name: str) -> float | None:
    text = fields.get(name, "").strip()
    if text and not re.fullmatch(r"(\d{1,16}\.?\d*|\.\d+)([eE](-\d+|\+?0?\d))?", text):
        raise HTTPException(400, f"{name} must be a number, 0 or more, like 12.50.")
    return float(text) if text else None
