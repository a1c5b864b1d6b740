"""The ASGI app: who is calling, which route they ask for, and what they are told of an error."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import cached_property
from typing import Any

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from perdure.http import routes
from perdure.http.caller import Caller
from perdure.http.exchange import Exchange, Host, Waits, is_json, limited, reply
from perdure.http.exposure import Exposure
from perdure.http.openapi import document
from perdure.http.problems import Problem, internal, problem_of
from perdure_streams.errors import ConfigError, Unavailable

Authorize = Callable[[Request], Awaitable[Caller | None]]

# A webhook's endpoint goes by its token, and not by this. It has a project so that it owns no run.
_WEBHOOK_SENDER = Caller("webhook", project="perdure.webhook")


class HttpApi:
    """What `app.http_api()` returns."""

    def __init__(
        self,
        app: Host,
        authorize: Authorize,
        expose: Sequence[object],
        max_body: int,
        results: bool,
    ) -> None:
        if not callable(authorize):
            raise ConfigError(
                f"authorize is {authorize!r}. Give an async function that takes a request, and "
                "returns a Caller or None."
            )
        if type(max_body) is not int or max_body < 1:
            raise ConfigError(f"max_body is {max_body!r}. Give a number of bytes.")
        self._app, self._authorize, self._max_body = app, authorize, max_body
        self._exposure, self._waits = Exposure(app.registry, expose, results), Waits()
        schema = routes.Route("GET", "/openapi.json", self._send_schema, "Read this schema")
        self._routes = (*routes.ROUTES, schema)

    def openapi(self) -> dict[str, Any]:
        """The OpenAPI document. It needs no connection."""
        return document(self._app.name, self._exposure)

    def end_waits(self) -> None:
        """Before a shutdown: answer each request that waits, so that its caller has a run's id."""
        self._waits.end()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        declared = Headers(scope=scope).get("content-length", "")
        try:
            request = Request(scope, limited(receive, declared, self._max_body))
            response = await self._answer(request)
        except ClientDisconnect:
            return None
        except Exception as error:
            response = problem_of(error, self._app.sanitizer).response()
        return await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        path = routes.escaped_path(request.scope)
        route, parameters = routes.match(self._routes, request.method, path)
        caller = _WEBHOOK_SENDER if route is routes.WEBHOOK else await self._caller(request)
        exchange = Exchange(self._app, self._exposure, self._waits, request, caller, self._caller)
        return await route.endpoint(exchange, **parameters)

    async def _caller(self, request: Request) -> Caller:
        if request.method == "POST" and _may_be_forged(request):
            detail = "A request from another site needs Content-Type: application/json."
            raise Problem(403, "forbidden", detail)
        try:
            found: object = self._authorize(request)
            caller = await found if inspect.isawaitable(found) else found
            if not isinstance(caller, Caller | None):
                raise ConfigError(
                    f"authorize returned a {type(caller).__name__}. Return a Caller, or None."
                )
        except (Problem, HTTPException, ClientDisconnect, Unavailable):
            raise
        except Exception as error:  # the app's fault, whatever its class says of a request
            raise internal(error, self._app.sanitizer) from None
        if caller is None:
            detail = "The request has no valid credentials."
            raise Problem(401, "unauthorized", detail, {"WWW-Authenticate": "Bearer"})
        return caller

    @cached_property
    def _schema(self) -> dict[str, Any]:
        return self.openapi()

    async def _send_schema(self, exchange: Exchange) -> Response:
        root = exchange.request.scope.get("root_path") or "/"
        return reply(to_json(self._schema | {"servers": [{"url": root}]}, inf_nan_mode="null"))

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        """A server sends this only to the outermost app, so a mount relies on its host's."""
        await receive()
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._app)
            except Exception as error:
                return await send({"type": "lifespan.startup.failed", "message": str(error)})
            await send({"type": "lifespan.startup.complete"})
            await receive()
        return await send({"type": "lifespan.shutdown.complete"})


def _may_be_forged(request: Request) -> bool:
    """Whether another site could have had a browser send this, with the user's cookies.

    A browser asks the server first before it sends JSON or a bearer token to another origin.
    """
    headers = request.headers
    if is_json(request) or headers.get("authorization", "").lower().startswith("bearer "):
        return False
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")
