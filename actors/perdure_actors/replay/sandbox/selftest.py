"""Tries each patch of CPython on a handler's loop, since a new release may have undone one."""

import asyncio
import logging
import os
import platform
import random
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC
from functools import cache
from io import FileIO
from types import SimpleNamespace
from typing import Any

from perdure_actors.errors import NotDurable
from perdure_actors.model.context import current
from perdure_actors.replay.sandbox.install import diverted, install
from perdure_actors.replay.sandbox.loop import Loop
from perdure_streams.errors import ConfigError

log = logging.getLogger("perdure")

_SECONDS = 1_000_000_000
#: No file can be made here, so a guard that fails does no harm.
_NOWHERE = os.path.join(os.devnull, "file")


@cache
def check_interpreter() -> None:
    # From Python 3.14, a run's private loop cannot be driven from inside a task.
    with ThreadPoolExecutor(1) as pool:
        failed = pool.submit(_failures).result()
    if failed:
        raise ConfigError(
            f"On {platform.python_implementation()} {platform.python_version()}, perdure cannot "
            f"control these in a handler, so a replay could go wrong: {', '.join(failed)}. "
            "Upgrade perdure, or run the worker on a release of CPython that it supports."
        )


def _failures() -> list[str]:
    try:
        install()
    except Exception as error:
        return [f"the standard library's functions ({error!r})"]
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(from_elsewhere)  # the guards log what they refuse
    try:
        return [what for what, check in CHECKS.items() if not _passes(check)]
    finally:
        log.removeFilter(from_elsewhere)


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:
        return False


def _in_handler(function: Callable[[], Any]) -> Any:
    """The result of a function or coroutine function, called by the user's code in a run."""
    names: dict[str, Any] = {"__name__": "handler", "asyncio": asyncio}
    exec(_HANDLER, names)
    context: Any = SimpleNamespace(
        in_handler=True,
        muted=False,
        definition=SimpleNamespace(name="handler", fn=names["handler"]),
        now=lambda: _SECONDS * 1000,
        seed=str,
    )
    loop = Loop(context, "self-test")
    loop.variables.run(current.set, context)
    task = loop.create_task(names["handler"](function), context=loop.variables)
    loop.run_until_idle()
    loop.shut()
    return task.result()


# It is compiled apart from this module, because perdure's own code gets real values.
_HANDLER = """
async def handler(function):
    result = function()
    return await result if asyncio.iscoroutine(result) else result
"""


def _clock() -> bool:
    now, today = diverted["datetime"].now, diverted["datetime"].today
    return bool(
        _in_handler(diverted["time"]) == _SECONDS
        and _in_handler(diverted["monotonic"]) == 0
        and _in_handler(diverted["gmtime"]).tm_year == 2001
        and _in_handler(lambda: now(UTC)).timestamp() == _SECONDS
        and _in_handler(today).year == 2001
    )


def _randomness() -> bool:
    sources = [
        diverted["random"],
        diverted["uuid1"],
        lambda: diverted["randrange"](2**64),
        lambda: diverted["urandom"](16),
        lambda: random.Random().getrandbits(64),
        lambda: random.SystemRandom().getrandbits(64),
    ]
    return all(_in_handler(draw) == _in_handler(draw) for draw in sources)


def _is_refused(effect: Callable[[], object]) -> bool:
    try:
        _in_handler(effect)
    except NotDurable:
        return True
    return False


def _sockets() -> bool:
    one, other = socket.socketpair()
    with closing(one), closing(other):
        return _is_refused(lambda: one.send(b".")) and _is_refused(lambda: one.connect(_NOWHERE))


async def _order() -> bool:
    started: list[int] = []

    async def note(number: int) -> None:
        started.append(number)

    for each in asyncio.as_completed([note(number) for number in range(32)]):
        await each
    gathered = asyncio.gather(note(32))
    numbered = hash(gathered) + 1 == hash(asyncio.get_running_loop().create_future())
    await gathered
    return numbered and started == list(range(33))


_made_elsewhere = asyncio.Event()


CHECKS: dict[str, Callable[[], bool]] = {
    "the clock": _clock,
    "random values": _randomness,
    "time.sleep": lambda: _is_refused(lambda: diverted["sleep"](1e-9)),
    "files": lambda: _is_refused(lambda: FileIO(_NOWHERE, "w")),
    "sockets": _sockets,
    "pools": lambda: _is_refused(lambda: ThreadPoolExecutor(1).submit(int)),
    "shared locks and events": lambda: _is_refused(_made_elsewhere.wait),
    "the order of tasks": lambda: _in_handler(_order),
}
