"""Catches the mistakes that a private loop cannot see: calls that block, or have an effect.

This is a safety net for common slips, and no defence against code that means harm. What it does in
a handler depends only on the handler's code, so replay agrees with it.
"""

import asyncio
import logging
from asyncio import events
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any
from weakref import ref

from perdure_actors.errors import NotDurable
from perdure_actors.model.context import current
from perdure_actors.replay.sandbox import files
from perdure_actors.replay.sandbox.callers import LOOP_MODULE as LOOP_MODULE
from perdure_actors.replay.sandbox.callers import find_caller, in_finalizer

log = logging.getLogger("perdure")

STALL_SECONDS = 2.0

#: Audit events. Those that send catch a pooled connection, which was opened elsewhere.
_REFUSED = {
    "time.sleep": "call time.sleep()",
    "socket.connect": "open a connection",
    "socket.getaddrinfo": "open a connection",
    "socket.gethostbyname": "look up a host",
    **dict.fromkeys(["socket.send", "socket.sendto", "socket.sendmsg"], "send on a socket"),
    "http.client.send": "make an HTTP request",
    "smtplib.send": "send mail",
    **dict.fromkeys(
        ["subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty", "os.exec"],
        "start a process",
    ),
    "thread.start": "start a thread",
    "pool.submit": "hand work to a pool of threads or processes",
    **dict.fromkeys(["os.kill", "os.killpg"], "signal a process"),
    **{event: what for event, (what, _) in files.EVENTS.items()},
}

_HTTP = " An async httpx client, such as openai's or anthropic's, works in `with record_http():`."

#: An item for each handler's loop that is running now, in any thread. It is far cheaper to test
#: than asking for the running loop, which before Python 3.12 makes a system call.
running: list[None] = []
#: The task that is in an `unguarded` block. The tasks that it starts inherit the variable.
_unguarded: ContextVar[object] = ContextVar("perdure.unguarded", default=False)
_noted: ContextVar[list[NotDurable] | None] = ContextVar("perdure.refusals", default=None)


class Guarded:
    """The base of the loop that runs handlers."""

    closed: bool
    fault: BaseException | None
    clock: float
    #: The run's `HandlerContext`, whatever context variables the running code has.
    context: Any = None
    #: Calls that have to be awaited before the handler starts anything else.
    prerequisites: "list[ref[Any]] | None" = None
    #: The time that the handler last read, and how often it has.
    readings = (0, 0)

    @cached_property
    def home(self) -> str:
        """The package of the run's handler."""
        module = self.context.definition.fn.__module__ if self.context else ""
        return str(module).partition(".")[0]

    @cached_property
    def sequences(self) -> dict[str, Any]:
        """The run's random sequences, by who draws from them."""
        return {}


@contextmanager
def unguarded() -> Iterator[None]:
    """Let this block of a handler use files, processes and blocking sockets.

    It runs again on every replay, so it must be safe to repeat. Other asyncio tasks stay guarded,
    even those that the block starts. Outside a handler this does nothing.
    """
    in_handler = isinstance(events._get_running_loop(), Guarded)
    token = _unguarded.set(in_handler and asyncio.current_task())
    try:
        yield
    finally:
        _unguarded.reset(token)


@contextmanager
def noting_refusals() -> Iterator[list[NotDurable]]:
    """Gives a list of what the guards refuse in this block and its tasks, caught or not."""
    noted: list[NotDurable] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def refusal(what: str) -> NotDurable:
    return _logged(
        f"A handler tried to {what}, which replay could not repeat. Move that code into a "
        "function marked @step, and await it. An agent framework needs perdure's adapter for it."
        + _HTTP
    )


def _logged(message: str) -> NotDurable:
    """The handler, or a library that it uses, may well catch the error and carry on."""
    log.warning("%s", message)
    error = NotDurable(message)
    if (noted := _noted.get()) is not None:
        noted.append(error)
    return error


def handler_name() -> str:
    context: Any = current.get()
    if context is None or not context.in_handler:
        return "A handler"
    return f"The handler {context.definition.name}"


def audit(event: str, args: tuple[Any, ...]) -> None:
    if running and event in _REFUSED:
        loop: object = events._get_running_loop()
        if isinstance(loop, Guarded) and not _is_allowed(loop, event, args):
            raise _logged(_advice(event, args))


def _is_allowed(loop: Guarded, event: str, args: tuple[Any, ...]) -> bool:
    if (event, args) == ("time.sleep", (0,)) or files.changes_nothing(event, args):
        return True
    if _unguarded.get() is asyncio.current_task():
        return True
    caller = find_caller(loop.home)
    if caller is None or in_finalizer():
        return True
    if event in files.EVENTS:
        return files.is_housekeeping(event, args, caller)
    # An event loop is woken by a byte on a socket of its own.
    return any(frame.f_code.co_name == "_write_to_self" for frame in caller.through)


def _advice(event: str, args: tuple[Any, ...]) -> str:
    if event == "time.sleep":
        return (
            f"{handler_name()} called time.sleep(), which would stall every run on its worker. "
            "Use `await asyncio.sleep(...)`, which outlasts restarts too."
        )
    where = f" ({args[0]})" if event in files.EVENTS else ""
    return (
        f"{handler_name()} tried to {_REFUSED[event]}{where}, which would happen again on every "
        "replay. Move that code into a function marked @step, and await it. A plain def step may "
        "block. If the code is safe to repeat, put it in `with unguarded():`."
        + (_HTTP if event.startswith("socket.") else "")
    )


def report_stall(seconds: float) -> None:
    """Call this in the context of the handler that held the thread."""
    name, token = handler_name(), current.set(None)  # or replay would mute it
    log.warning(
        "%s blocked its worker for %.1f s, and will again on replay. Wait with "
        "`await asyncio.sleep(...)`, and move blocking or long work into a plain def @step.",
        name,
        seconds,
    )
    current.reset(token)
