"""Finding the app that a command names, and connecting to it."""

import importlib
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import uvloop

from perdure.app import App
from perdure.ops.cli.errors import Refused
from perdure_actors.model.definitions import Definition
from perdure_streams.codec.exceptions import error_line
from perdure_streams.errors import ConfigError
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.admin.pause import existing_settings

T = TypeVar("T")


def find_app(target: str | None, needs_code: bool = False) -> App:
    """The app at MODULE:APP, or for a bare name one that has no code but reaches the same data."""
    if not target:
        raise Refused("Say which app: add --app MODULE:APP, or set PERDURE_APP.")
    if needs_code or ":" in target or target.endswith(".py"):
        with redirect_stdout(sys.stderr):  # What it prints would spoil the command's JSON.
            return load_app(target)
    return App(target)


def existing_app(target: str | None, needs_code: bool = False) -> App:
    """Like `find_app`, but in the wrong folder it says so and does not start an empty server."""
    app = find_app(target, needs_code)
    folder = Path(os.environ.get("PERDURE_DATA") or ".perdure")
    if not (app.url or os.environ.get("PERDURE_URL") or folder.exists()):
        raise ConfigError(
            f"There is no data in {folder.absolute()}. Run this in the workers' folder, "
            "or set PERDURE_DATA or PERDURE_URL as they have it."
        )
    return app


def load_app(target: str | None) -> App:
    """Import the app at MODULE:APP or path/file.py:APP."""
    place, _, attribute = (target or "").rpartition(":")
    if not place or not attribute:
        raise Refused(
            "This needs the app's code. Name it as MODULE:APP, like support:app"
            + (f", not {target!r}." if target else ", with --app or in PERDURE_APP.")
        )
    module = _import(place)
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [f"{place}:{name}" for name, value in vars(module).items() if isinstance(value, App)]
        fix = f"Use {' or '.join(apps)}." if apps else f'Add `{attribute} = App("name")` to it.'
        raise ConfigError(f"{place} has no App called {attribute!r}. {fix}")
    return app


def named_definition(app: App, name: str) -> Definition:
    if name not in app.registry.definitions:
        known = ", ".join(app.registry.definitions) or "none"
        raise Refused(f"The app {app.name} has no task or handler {name}. It has: {known}.")
    return app.registry.definitions[name]


def _import(place: str) -> Any:
    folder, name = Path.cwd(), place
    path = Path(place).absolute() if place.endswith(".py") or os.sep in place else None
    if path is not None:
        if not path.is_file():
            raise ConfigError(f"There is no file {path}. Give the path of the app's .py file.")
        folder, name = path.parent, path.stem
        while (folder / "__init__.py").exists():
            folder, name = folder.parent, f"{folder.name}.{name}"
    sys.path[:0] = dict.fromkeys([str(folder), str(Path.cwd())])
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(_import_failure(name, error)) from error
    if path is not None and Path(getattr(module, "__file__", None) or "") != path:
        raise ConfigError(f"Another module is called {name}, so {place} is hidden. Rename it.")
    return module


def _import_failure(name: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return (
            f"There is no module {name!r} in {Path.cwd()} or on Python's path. Run this from the "
            "folder that holds it, or give its path, like src/support.py:app."
        )
    ours = ("perdure", "importlib")
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(ours)
    ]
    reason = Sanitizer().text(error_line(error))
    return (
        f"Cannot import {name}: {reason}{places[-1] if places else ''}. "
        f"Fix that; `python -c 'import {name}'` shows the traceback."
    )


def connected(app: App, work: Callable[[App], Awaitable[T]], create: bool = False) -> T:
    """Connect, do the work and disconnect. The server must have the app, unless `create`."""

    async def session() -> T:
        async with AsyncExitStack() as stack:
            if not create:
                # The name or the URL may be wrong. Connecting would make an empty app there, bind
                # it to this seal key, and report that all is well with it.
                topology = await stack.enter_async_context(app.open_topology())
                await existing_settings(topology, app.name)
            return await work(await stack.enter_async_context(app))

    return uvloop.run(session())
