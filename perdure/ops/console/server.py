"""Serving the console, on the event loop of whoever asks for it."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from perdure.app import App
from perdure.ops.console import actions, pages
from perdure.ops.console.guard import Guard
from perdure.ops.console.rendering import problem
from perdure.ops.hosting import TOKEN_CHARS, is_token, listening, serving
from perdure_streams.errors import ConfigError, PerdureError

PORT = 8642


@asynccontextmanager
async def running_console(
    app: App,
    host: str = "127.0.0.1",
    port: int = PORT,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    user_header: str | None = None,
) -> AsyncIterator[str]:
    """Serve for the length of the block, and give the URL that signs a browser in.

    Port 0 is any free one. Without a `token`, a random one is made. `allowed_hosts` are the names
    that the console is reached by, besides `host` and those of loopback. `user_header` is the
    header in which a proxy names the person, who is then recorded with each decision.
    """
    if token is None:
        token = secrets.token_urlsafe(24)
    elif not is_token(token.strip()):
        raise ConfigError(
            f"The console's token must be {TOKEN_CHARS} or more printable ASCII characters. "
            "Make one with `perdure keygen`, or leave it out to get a random one."
        )
    if user_header is not None and not re.fullmatch(r"[A-Za-z0-9_-]+", user_header):
        raise ConfigError(
            f"{user_header!r} is not the name of a header. Give one like X-Forwarded-User."
        )
    site = Starlette(
        routes=[
            *pages.ROUTES,
            *actions.ROUTES,
            Mount("/static", StaticFiles(packages=[("perdure.ops.console", "static")])),
        ],
        exception_handlers={PerdureError: problem, HTTPException: problem},
    )
    site.state.app, site.state.user_header = app, user_header
    with listening("The console", host, port) as listener:
        guard = Guard(site, token, [host, *allowed_hosts])
        async with app, serving(guard, listener, host) as url:
            yield f"{url}/?{urlencode({'token': token})}"


async def serve_console(
    app: App,
    host: str = "127.0.0.1",
    port: int = PORT,
    token: str | None = None,
    allowed_hosts: Sequence[str] = (),
    user_header: str | None = None,
) -> None:
    """Print the console's URL, and serve until cancelled."""
    async with running_console(app, host, port, token, allowed_hosts, user_header) as url:
        # A token that was chosen is a lasting secret, which must stay out of logs.
        print("Console:", url if token is None else url.partition("?")[0], flush=True)
        await asyncio.Event().wait()
