"""One worker process: its start, its signals, and its tie to a parent if it has one."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any, NamedTuple, Self

import uvloop

from perdure.app import App
from perdure.ops.cli.apps import load_app
from perdure.ops.cli.errors import give_up

# A batch of runs allocates thousands of objects that reference counts alone free. At Python's own
# threshold they are scanned, and promoted, several times before that.
YOUNG_OBJECTS = 50_000
# A full scan costs as much as the largest values in hand, so only one collection in many is full.
PARTIAL_COLLECTIONS = 10
#: How long a process that is stopping at once has to give its actors back.
HURRY_SECONDS = 2.0
HURRIED = 130

Beside = Sequence[AbstractAsyncContextManager[Any]]


class Plan(NamedTuple):
    """The settings that a worker process is started with."""

    target: str
    concurrency: int
    lease: float
    queues: list[str]
    grace: float
    #: For an app that has pinned runs and gives no version.
    version: str | None = None


class Stop:
    """The first SIGTERM or SIGINT sets `asked`. The second cancels the block and exits."""

    def __init__(self, impatient: bool = True) -> None:
        self.asked = asyncio.Event()
        self._impatient = impatient
        self._signalled = self._hurried = False
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()

    async def __aenter__(self) -> Self:
        # Not the loop's handlers, which a step that blocks the loop would keep from running.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._hurried:
            sys.exit(HURRIED)

    def _on_signal(self, *_: object) -> None:
        if self._signalled and self._impatient:
            self.hurry()
        self._signalled = True
        self._soon(self.asked.set)

    def hurry(self) -> None:
        """Stop without waiting for steps. Any thread may call this."""
        if self._task is not None and not self._hurried:
            self._hurried = True
            self._soon(self._task.cancel)
            deadline = threading.Timer(HURRY_SECONDS, os._exit, [HURRIED])
            deadline.daemon = True
            deadline.start()

    def _soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed, so the process is ending anyway.
            self._loop.call_soon_threadsafe(callback)


def set_up_logging() -> None:
    """Log at INFO to stderr. This changes nothing if the app has set logging up itself."""
    if logging.root.handlers:
        return
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s")
    # At INFO these log each request's URL, which may hold a key.
    for client in map(logging.getLogger, ("httpx", "httpx2")):
        client.setLevel(client.level or logging.WARNING)


def prepare(target: str) -> App:
    """Import the app, and set the process up to execute it."""
    gc.set_threshold(YOUNG_OBJECTS, 1, PARTIAL_COLLECTIONS)
    app = load_app(target)
    set_up_logging()
    gc.freeze()
    return app


def warn_if_empty(app: App, target: str) -> None:
    if not app.registry.definitions:
        logging.getLogger("perdure").warning(
            "The app %s declares no task and no handler, so this worker has nothing of yours to "
            "run. If they are in other modules, import those at the end of %s, or name a module "
            "that imports them and the app.",
            app.name, target.rpartition(":")[0],
        )  # fmt: skip


async def serve(
    app: App, plan: Plan, stop: Stop, announce: Callable[[], object], beside: Beside = ()
) -> None:
    if app.registry.lacks_version:
        app.registry.version = plan.version
    async with app, AsyncExitStack() as stack:
        for service in beside:
            await stack.enter_async_context(service)
        async with app.worker(plan.concurrency, plan.lease, plan.queues, plan.grace):
            announce()
            await stop.asked.wait()


async def _serve_parent(app: App, plan: Plan, link: socket.socket) -> None:
    # A terminal or a service manager signals parent and child alike, and the parent passes it on.
    # So a child does not count signals: it stops at once when the link closes.
    async with Stop(impatient=False) as stop:

        def watch() -> None:
            with suppress(OSError):
                link.recv(1)
            stop.hurry()

        threading.Thread(target=watch, daemon=True).start()
        await serve(app, plan, stop, lambda: link.send(b"!"))


def child_main() -> None:
    """The program of a process that `pool.Child` starts."""
    link, plan = socket.socket(fileno=int(sys.argv[1])), Plan(*json.loads(sys.argv[2]))
    link.set_inheritable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        uvloop.run(_serve_parent(prepare(plan.target), plan, link))
    except Exception as error:
        give_up(error)


if __name__ == "__main__":
    child_main()
