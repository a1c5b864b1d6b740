"""The requests to MCP servers as steps, and the connections that those steps use.

A handler has no I/O, and replay skips a step that connects. So `connect` in a handler only notes
that a connection is wanted. The first step that needs it opens it, on the worker's event loop, and
it is closed when the last handler that wants it cleans up or leaves the worker.
"""

import asyncio
import logging
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

from agents.mcp import MCPServer

from perdure.integrations.common.calls import recorded
from perdure.integrations.openai_agents import results
from perdure.integrations.openai_agents.methods import for_each_subclass, wrap_method
from perdure_actors.lowlevel import handler_context, in_handler

log = logging.getLogger("perdure")

_STEP = "agent.mcp."
_CONNECTION = "_perdure_connection"
_REQUESTS = (
    "list_tools", "call_tool", "list_prompts", "get_prompt", "list_resources",
    "list_resource_templates", "read_resource",
)  # fmt: skip
#: True in the task that holds a connection, where a server's `connect` may make requests.
_holding: ContextVar[bool] = ContextVar("perdure.mcp", default=False)


def record_servers() -> None:
    for_each_subclass(MCPServer, _adapt)


def _adapt(cls: type) -> None:
    for name in _REQUESTS:
        wrap_method(cls, name, partial(_request, name))
    wrap_method(cls, "connect", _connect)
    wrap_method(cls, "cleanup", _cleanup)


class _Connection:
    """One server's connection, for the handlers that have connected to it."""

    def __init__(self, server: Any) -> None:
        self._server = server
        #: For each `connect`, a task of that handler's, which ends when the handler does.
        self.users: list[tuple[object, asyncio.Future[None]]] = []
        self._holder: asyncio.Task[None] | None = None
        self._opened: asyncio.Future[None] | None = None
        self._unwanted: asyncio.Future[None] | None = None

    def acquire(self) -> asyncio.Future[None]:
        async def until_the_handler_ends() -> None:
            try:
                await asyncio.get_running_loop().create_future()
            finally:
                self.release(user)

        user = asyncio.ensure_future(until_the_handler_ends())
        self.users.append((handler_context("An MCP server"), user))
        return user

    def release(self, user: asyncio.Future[None]) -> None:
        user.cancel()
        self.users = [each for each in self.users if each[1] is not user]
        if not self.users and self._unwanted is not None and not self._unwanted.done():
            with suppress(RuntimeError):  # the worker's loop has closed
                self._unwanted.set_result(None)

    async def open(self) -> None:
        if self._opened is None or self._unwanted is None or self._unwanted.done():
            loop = asyncio.get_running_loop()
            self._opened, self._unwanted = loop.create_future(), loop.create_future()
            holding = self._hold(self._holder, self._opened, self._unwanted)
            self._holder = loop.create_task(holding, context=Context())
        await asyncio.shield(self._opened)

    async def _hold(
        self,
        previous: asyncio.Task[None] | None,
        opened: asyncio.Future[None],
        unwanted: asyncio.Future[None],
    ) -> None:
        """The task that opens a connection has to close it too."""
        _holding.set(True)
        try:
            if previous is not None and not previous.done():
                await asyncio.wait([previous])
            await self._server.connect()
            opened.set_result(None)
            await unwanted
        except Exception as error:
            opened.set_exception(error)
        finally:
            unwanted.cancel()
            if not opened.done():
                opened.set_exception(ConnectionError("The MCP server's connection was closed."))
            opened.exception()  # the step that asked may be gone
            try:
                await self._server.cleanup()
            except Exception:
                log.warning("The connection to an MCP server did not close well.", exc_info=True)


async def _connect(method: Any, server: Any) -> None:
    if not in_handler():
        await method(server)
        return
    connection = vars(server).setdefault(_CONNECTION, _Connection(server))
    user = connection.acquire()
    try:
        await recorded(_STEP + "connect", {}, connection.open, {})
    except BaseException:
        connection.release(user)
        raise


async def _cleanup(method: Any, server: Any) -> None:
    if not in_handler():
        await method(server)
    elif (connection := vars(server).get(_CONNECTION)) is not None:
        handler = handler_context("An MCP server")
        for user in [user for owner, user in connection.users if owner is handler][-1:]:
            connection.release(user)


async def _request(name: str, method: Any, server: Any, /, *args: Any, **kwargs: Any) -> Any:
    async def send() -> Any:
        connection = vars(server).get(_CONNECTION)
        if connection is not None and connection.users and not _holding.get():
            await connection.open()
        return await method(server, *args, **kwargs)

    async def body() -> dict[str, Any]:
        return results.dump(await send())

    if not in_handler():
        return await send()
    # A server's default name holds its address or its command, which may have a key or may change.
    subject = next((each for each in (*args, *kwargs.values()) if isinstance(each, str)), None)
    return results.load(await recorded(_STEP + name, {"of": subject}, body, {}))
