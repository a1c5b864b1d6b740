"""Serving an ASGI app with uvicorn, as a guest on the event loop of whoever asks for it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
import uvicorn
from starlette.types import ASGIApp

from perdure_streams.errors import ConfigError

TOKEN_CHARS = 16
SHUTDOWN_SECONDS = 2


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that the server is a part of."""
        yield


def is_token(token: object) -> bool:
    """Whether it can go in a header, and is too long to guess."""
    fits = isinstance(token, str) and token.isascii() and token.isprintable()
    return fits and len(str(token)) >= TOKEN_CHARS


def listening(what: str, host: str, port: int) -> socket.socket:
    if not host:
        raise ConfigError(f"{what}'s host is empty. Give an address, such as 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"{what} cannot listen on {host}, port {port}: {error}. Choose another port or "
            "host; port 0 is any that is free."
        ) from None
    # Its connections inherit this. Without it a reply's body waits for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def serving(site: ASGIApp, listener: socket.socket, host: str) -> AsyncIterator[str]:
    """Serve for the length of the block, and give the URL by which this machine reaches it."""
    config = uvicorn.Config(
        site,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,  # a request's line may hold a token
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    address, port = listener.getsockname()[:2]
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, host)
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
    finally:
        server.should_exit = True
        with anyio.CancelScope(shield=True):
            await task
