"""`perdure console`."""

import asyncio
import signal
from contextlib import suppress
from typing import Annotated

import typer

from perdure.app import App
from perdure.ops.cli.apps import connected, load_app
from perdure.ops.cli.options import AppOption
from perdure.ops.console import PORT, serve_console


def console(
    target: Annotated[
        str | None, typer.Argument(metavar="[MODULE:APP]", help="The same as --app.")
    ] = None,
    app: AppOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free port.")] = PORT,
    token: Annotated[
        str | None,
        typer.Option(envvar="PERDURE_CONSOLE_TOKEN", help="A random one, unless given."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name that the console is reached by.")
    ] = None,
    user_header: Annotated[
        str | None,
        typer.Option(
            envvar="PERDURE_CONSOLE_USER_HEADER",
            help="The header in which a proxy names the person, like X-Forwarded-User.",
        ),
    ] = None,
) -> None:
    """Serve the web console."""

    async def serve(app: App) -> None:
        settings = (host, port, token, allow_host or (), user_header)
        serving = asyncio.create_task(serve_console(app, *settings))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving

    # Only the app's code knows its own secret names and shapes, which state is masked by.
    connected(load_app(target or app), serve, create=True)
