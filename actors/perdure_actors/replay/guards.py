"""Catches the mistakes that a private loop cannot see: calls that block.

This is a safety net for common slips, and no sandbox. What it does in a handler depends only on
the handler's code, so replay agrees with it.
"""

import logging
import sys
import time
from asyncio import events
from functools import cache, partial
from itertools import takewhile
from traceback import walk_stack
from typing import Any
from weakref import ref

from perdure_actors.context import current
from perdure_actors.errors import NotDurable

log = logging.getLogger("perdure")

STALL_SECONDS = 2.0
#: Where a handler's frames end.
LOOP_MODULE = "perdure_actors.replay.loop"

#: Audit events. Those that send catch a pooled connection, which was opened elsewhere.
_BLOCKING = {
    "time.sleep": "call time.sleep()",
    "socket.connect": "open a connection",
    "socket.getaddrinfo": "open a connection",
    "socket.gethostbyname": "look up a host",
    "http.client.send": "make an HTTP request",
    "smtplib.send": "send mail",
    "subprocess.Popen": "start a process",
    "os.system": "start a process",
    "os.posix_spawn": "start a process",
}
#: What logging, imports and debuggers do is no effect of the handler's.
_SPARED = {"logging", "importlib", "bdb", "pydevd", "_pydevd_bundle"}


class Guarded:
    """The base of the loop that runs handlers."""

    closed: bool
    fault: BaseException | None
    #: Calls that have to be awaited before the handler starts anything else.
    prerequisites: "list[ref[Any]] | None" = None


def refusal(what: str) -> NotDurable:
    return _logged(
        f"A handler tried to {what}, which replay could not repeat. Move that code into a "
        "function marked @step, and await it. An agent framework needs perdure's adapter for it."
    )


def _logged(message: str) -> NotDurable:
    """The handler, or a library that it uses, may well catch the error and carry on."""
    log.warning("%s", message)
    return NotDurable(message)


def handler_name() -> str:
    context: Any = current.get()
    if context is None or not context.in_handler:
        return "A handler"
    return f"The handler {context.definition.name}"


@cache
def refuse_blocking_calls() -> None:
    """An audit hook cannot be removed, so only a process that runs handlers gets one."""
    sys.addaudithook(_audit)
    if sys.version_info < (3, 13):
        # A partial, like the built-in, does not turn into a method when a class holds it.
        time.sleep = partial(_audited_sleep, time.sleep)


def _audited_sleep(sleep: Any, seconds: float, /) -> None:
    _audit("time.sleep", (seconds,))
    sleep(seconds)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _BLOCKING:
        _refuse(event, args)


def _refuse(event: str, args: tuple[Any, ...]) -> None:
    if not isinstance(events._get_running_loop(), Guarded) or args == (0,) or _is_spared():
        return
    if event == "time.sleep":
        raise _logged(
            f"{handler_name()} called time.sleep(), which would stall every run on its worker. "
            "Use `await asyncio.sleep(...)`, which outlasts restarts too."
        )
    raise _logged(
        f"{handler_name()} tried to {_BLOCKING[event]}, which would happen again on every replay. "
        "Move that code into a function marked @step, and await it. A plain def step may block."
    )


def _is_spared() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    in_handler = takewhile(lambda module: module != LOOP_MODULE, modules)
    return any(module.partition(".")[0] in _SPARED for module in in_handler)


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
