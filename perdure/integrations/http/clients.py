"""The changes to httpx's and httpx2's `AsyncClient`. They act only in a handler."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import wrapt

from perdure.integrations.common.unadapted import http_recording
from perdure_actors.lowlevel import in_handler

log = logging.getLogger("perdure")

_closing: set[asyncio.Task[None]] = set()


@dataclass
class ClientState:
    """What is known of a client that has made a recorded request."""

    #: The loop on which steps have opened its connections.
    loop: asyncio.AbstractEventLoop | None = None
    closed: bool = False
    #: The names of the cookies that recorded replies have set. Their values were not stored.
    cookies: set[str] = field(default_factory=set)


def usage_of(client: Any) -> ClientState:
    usage: ClientState = vars(client).setdefault("_perdure", ClientState())
    return usage


async def send_in_step(client: Any, send: Callable[..., Awaitable[Any]], request: Any) -> Any:
    usage = usage_of(client)
    usage.loop = asyncio.get_running_loop()
    response = await send(request, stream=True)
    if response.status_code in (401, 403) and (lost := usage.cookies - set(client.cookies)):
        log.warning(
            "A request to %s got %d, and its client lacks the cookies %s, which were set by a "
            "reply that has since been replayed. Cookies are not stored. Log in from the client's "
            "auth flow, which runs again when it is needed.",
            request.url.host,
            response.status_code,
            ", ".join(sorted(lost)),
        )
    return response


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
        return await recording.send(library, client, request, in_step, stream)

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
        usage = vars(client).get("_perdure")
        if usage is None or not in_handler():
            await real(client, *args, **kwargs)
        elif not usage.closed:
            usage.closed = True
            if usage.loop is not None and not usage.loop.is_closed():
                usage.loop.call_soon(_start, partial(real, client), context=Context())

    return close


def _start(close: Callable[[], Any]) -> None:
    _closing.add(task := asyncio.create_task(close()))
    task.add_done_callback(_closing.discard)
