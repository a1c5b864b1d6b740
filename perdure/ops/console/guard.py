"""Who may reach the console: its own pages, at its own address, holding its token.

There is no cookie, because a browser sends a host's cookies to all of its ports. The page's script
keeps a pass in storage that only this origin can read, and sends it in a header. So a browser that
follows a link first gets the sign-in page, whose script then fetches the page that was asked for.
"""

from collections.abc import Iterable

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.ops.console import passes
from perdure.ops.console.rendering import link, render

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_READING = ("GET", "HEAD")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """ASGI middleware that refuses every other request."""

    def __init__(self, site: ASGIApp, token: str, hosts: Iterable[str]) -> None:
        self._site, self._token = site, token.strip()
        self._hosts = {host.lower().strip("[]") for host in (*_LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, headers = Request(scope), dict(_HEADERS)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(headers)
            await send(message)

        answer = self._refusal(request) or self._site
        if answer is self._site and not scope["path"].startswith("/static/"):
            if self._is_signed_in(request):
                headers[passes.HEADER] = passes.new_pass(self._token)
            else:
                answer = _gate(request, 401)
        await answer(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").lower()
        name, _, port = host.rpartition(":")
        if (name if port.isdecimal() else host).strip("[]") not in self._hosts:
            return PlainTextResponse(
                "The console does not answer to this host name. Add it with --allow-host.", 421
            )
        return _gate(request, 403) if _is_foreign(request, host) else None

    def _is_signed_in(self, request: Request) -> bool:
        if request.method == "GET" and "token" in request.query_params:
            return passes.same(request.query_params["token"].strip(), self._token)
        if passes.same(request.headers.get("authorization", ""), f"Bearer {self._token}"):
            return True
        return passes.is_valid(request.headers.get(passes.HEADER, ""), self._token)


def _is_foreign(request: Request, host: str) -> bool:
    """Another port of this host is foreign too."""
    if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    origin = request.headers.get("origin")
    return origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")


def _gate(request: Request, status: int) -> Response:
    if request.method not in _READING:
        reason = "Sign in again." if status == 401 else "This request came from another site."
        return PlainTextResponse(reason, status)
    kept = [(name, value) for name, value in request.query_params.multi_items() if name != "token"]
    # Two leading slashes would lead to another host.
    here = link("/" + request.scope["path"].lstrip("/"), *kept)
    wrong = "token" in request.query_params
    values = {"foreign": status == 403, "wrong": wrong, "here": here, "kept": kept}
    return render("gate", status, app=None, person=None, **values)
