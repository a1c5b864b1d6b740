"""The changes to httpx's and httpx2's `AsyncClient`. They act only in a handler."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import wrapt

from perdure.integrations.common.unadapted import http_recording
from perdure.integrations.http.logins import Logins
from perdure_actors.lowlevel import in_handler

_closing: set[asyncio.Task[None]] = set()


@dataclass
class ClientState:
    """What is known of a client that has made a recorded request."""

    #: The loop on which steps have opened its connections.
    loop: asyncio.AbstractEventLoop | None = None
    closed: bool = False
    logins: Logins = field(default_factory=Logins)


def state_of(client: Any) -> ClientState:
    state: ClientState = vars(client).setdefault("_perdure", ClientState())
    return state


async def send_in_step(client: Any, send: Callable[..., Awaitable[Any]], request: Any) -> Any:
    state = state_of(client)
    state.loop = asyncio.get_running_loop()
    return await send(request, stream=True)


@cache
def install() -> None:
    for name in ("httpx", "httpx2"):
        wrapt.register_post_import_hook(_patch, name)


def _patch(library: Any) -> None:
    kind = library.AsyncClient
    if hasattr(kind.send, "perdure_records"):  # httpx2 can stand in for httpx
        return
    real, is_closed = kind.send, kind.is_closed.fget

    @wraps(real)
    async def send(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        recording = http_recording.get()
        if recording is None or not in_handler():
            return await real(client, request, stream=stream, **options)
        if client.is_closed:
            raise RuntimeError("Cannot send a request, as the client has been closed.")
        in_step = partial(send_in_step, client, partial(real, client, **options))
        auth = options.get("auth", library.USE_CLIENT_DEFAULT)
        has_auth = (client.auth if auth is library.USE_CLIENT_DEFAULT else auth) is not None
        return await recording.send(library, client, request, in_step, stream, has_auth)

    send.perdure_records = True  # type: ignore[attr-defined]
    kind.send = send
    kind.aclose, kind.__aexit__ = _closer(kind.aclose), _closer(kind.__aexit__)
    kind.is_closed = property(
        lambda client: is_closed(client) or ("_perdure" in vars(client) and client._perdure.closed)
    )


def _closer(real: Callable[..., Any]) -> Callable[..., Any]:
    """Connections belong to the loop of the steps, and a replay has none to wait for."""

    @wraps(real)
    async def close(client: Any, *args: Any, **kwargs: Any) -> None:
        state = vars(client).get("_perdure")
        if state is None or not in_handler():
            await real(client, *args, **kwargs)
        elif not state.closed:
            state.closed = True
            if state.loop is not None and not state.loop.is_closed():
                state.loop.call_soon(_start, partial(real, client), context=Context())

    return close


def _start(close: Callable[[], Any]) -> None:
    _closing.add(task := asyncio.create_task(close()))
    task.add_done_callback(_closing.discard)
