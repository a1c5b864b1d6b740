"""`perdure dev`."""

import logging
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import typer
import uvloop
from watchfiles import PythonFilter, awatch

from perdure.app import App
from perdure.ops.cli.apps import load_app
from perdure.ops.cli.options import TargetArgument
from perdure.ops.cli.pool import Child
from perdure.ops.cli.serving import Plan, Stop, set_up_logging, warn_if_empty
from perdure.ops.console import PORT, serve_console
from perdure.ops.inspect.text import one_line
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_actors.worker.worker import CONCURRENCY
from perdure_streams.errors import PerdureError
from perdure_streams.protocol import commands
from perdure_streams.store.operations import fleet

# Long enough to sit at a breakpoint.
LEASE_SECONDS = 3600.0


def dev(
    target: TargetArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The console's port.")] = PORT,
    watch: Annotated[
        list[Path] | None,
        typer.Option(exists=True, help="A folder to watch, in place of this one and the app's."),
    ] = None,
    queue: Annotated[
        list[str] | None, typer.Option(help="A queue to serve, beside those the app declares.")
    ] = None,
    grace: Annotated[
        float, typer.Option(min=0, help="Seconds that steps in flight get before a reload.")
    ] = 5.0,
) -> None:
    """Start the embedded server, a worker that reloads on edits, and the console."""
    # Cached bytecode hides an edit that keeps a file's size and is made within the same second.
    sys.dont_write_bytecode = True
    app = load_app(target)
    set_up_logging()
    warn_if_empty(app, target)
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    declared = (definition.queue for definition in app.registry.definitions.values())
    queues = list(dict.fromkeys([*(queue or ()), DEFAULT_QUEUE, *declared]))
    plan = Plan(target, CONCURRENCY, LEASE_SECONDS, queues, grace, version="dev")
    folders = watch or list({Path.cwd(), Path(sys.path[0])})
    uvloop.run(_develop(app, plan, folders, port))


async def _develop(app: App, plan: Plan, folders: list[Path], port: int) -> None:
    restart, served = anyio.Event(), set[str]()

    async def watch() -> None:
        edits = awatch(*folders, watch_filter=PythonFilter(), ignore_permission_denied=True)
        async for changes in edits:
            _say(f"{min(path for _, path in changes)} changed.")
            restart.set()

    async def stop_when_asked() -> None:
        await stop.asked.wait()
        restart.set()

    async def report(child: Child) -> None:
        if await child.started():
            try:
                await _take_over_pinned(app, child, served)
            except PerdureError as error:
                _say(f"pinned runs were not moved. {error}")
            _say(f"worker ready: app {app.name} on {app.client.store.label}")
        await child.ended()
        if not restart.is_set():
            _say("the worker has ended. The next edit starts another.")

    async with Stop() as stop, app, anyio.create_task_group() as group:
        group.start_soon(serve_console, app, "127.0.0.1", port)
        group.start_soon(watch)
        group.start_soon(stop_when_asked)
        while not stop.asked.is_set():
            restart = anyio.Event()
            child = Child(plan, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
            async with child, anyio.create_task_group() as reporting:
                reporting.start_soon(report, child)
                await restart.wait()
                with anyio.move_on_after(plan.grace + 5):
                    await child.drain()
                reporting.cancel_scope.cancel()
        group.cancel_scope.cancel()


async def _take_over_pinned(app: App, child: Child, served: set[str]) -> None:
    """The code before an edit is gone, so its pinned runs go on with the new, as other runs do.

    On a server that others may use, only the versions that this command has `served` are its own.
    """
    store = app.client.store
    live = (await fleet.live_workers(store)).values()
    place = socket.gethostname(), child.process.pid
    own = next((each for each in live if (each["host"], each["pid"]) == place), None)
    if own is None:  # it has ended already
        return
    served.add(version := own.get("version") or "")
    is_embedded = not (app.url or os.environ.get("PERDURE_URL"))
    for old in await app.versions.list():
        if not old.workers and (is_embedded or old.name in served):
            async for run in app.versions.runs(old.name):
                await app.client.order(commands.move, run.id, version)
            _say(f"the runs that were pinned to {old.name} go on with this code.")


def _say(news: str) -> None:
    print("perdure dev:", one_line(news), file=sys.stderr, flush=True)
