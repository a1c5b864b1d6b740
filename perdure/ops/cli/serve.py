"""`perdure serve`."""

import hashlib
import json
import os
import secrets
import tomllib
from pathlib import Path
from typing import Annotated

import typer
from sse_starlette.sse import AppStatus
from starlette.requests import Request

from perdure.app import BODY_BYTES, App
from perdure.http import Caller
from perdure.ops.cli.apps import connected, find_app, named_definition
from perdure.ops.cli.errors import Refused
from perdure.ops.cli.options import TargetArgument
from perdure.ops.cli.serving import Stop, set_up_logging
from perdure.ops.hosting import TOKEN_CHARS, is_token, listening, serving
from perdure_streams.errors import ConfigError, PerdureError

PORT = 8643
_FIELDS = {"token", "project", "session", "may_approve"}


class BearerTokens:
    """An `authorize` for callers that are known in advance."""

    def __init__(self) -> None:
        # By digest, so that the time that a look-up takes says nothing of a token.
        self._callers: dict[bytes, Caller] = {}

    def add(self, token: object, caller: Caller) -> None:
        if not is_token(token) or " " in str(token):
            raise ConfigError(
                f"The token of the caller {caller.name!r} must be {TOKEN_CHARS} or more printable "
                "ASCII characters, with no space. Make one with `perdure keygen`."
            )
        if (other := self._callers.setdefault(_digest(str(token)), caller)) is not caller:
            raise ConfigError(
                f"The callers {other.name!r} and {caller.name!r} have one token. Give each its own."
            )

    def add_from(self, path: Path) -> None:
        try:
            tables = tomllib.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the callers in {path}: {error}.") from None
        if not tables:
            raise ConfigError(f'{path} has no callers. Add a table [name] with token = "...".')
        for name, table in tables.items():
            # A misspelt `project` would otherwise leave its caller with no limit.
            if not isinstance(table, dict) or not table.keys() <= _FIELDS:
                raise ConfigError(
                    f"{path} must have a table for each caller, with only these fields: "
                    f"{', '.join(sorted(_FIELDS))}. Correct the entry {name!r}."
                )
            token = table.pop("token", None)
            try:
                self.add(token, Caller(name, **table))
            except PerdureError as error:
                raise ConfigError(f"In {path}, at [{name}]: {error}") from None

    async def __call__(self, request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return self._callers.get(_digest(token.strip())) if scheme.lower() == "bearer" else None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def serve(
    target: TargetArgument,
    expose: Annotated[
        list[str] | None, typer.Option(help="A task, or Type.handler, that may be called.")
    ] = None,
    signal: Annotated[list[str] | None, typer.Option(help="A signal that may be sent.")] = None,
    tokens: Annotated[
        Path | None, typer.Option(help="A TOML file of callers, in place of PERDURE_HTTP_TOKEN.")
    ] = None,
    may_approve: Annotated[
        bool, typer.Option("--may-approve", help="Let the one token answer approvals.")
    ] = False,
    results: Annotated[
        bool, typer.Option("--results", help="Put results and tools' values in event streams.")
    ] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free port.")] = PORT,
    max_body: Annotated[int, typer.Option(min=1, help="The largest body, in bytes.")] = BODY_BYTES,
    openapi: Annotated[
        bool, typer.Option("--openapi", help="Print the OpenAPI document, and exit.")
    ] = False,
) -> None:
    """Serve the HTTP API to the holders of bearer tokens. It executes no runs: start a worker."""
    app, callers, drawn = find_app(target, needs_code=True), BearerTokens(), None
    exposed = [named_definition(app, name) for name in expose or ()]
    api = app.http_api(callers, [*exposed, *(signal or ())], max_body, results=results)
    if openapi:
        return print(json.dumps(api.openapi(), indent=2))
    if tokens is None:
        token = os.environ.get("PERDURE_HTTP_TOKEN") or (drawn := secrets.token_hex(24))
        callers.add(token, Caller("api", may_approve=may_approve))
    elif may_approve:
        raise Refused(f"With --tokens, set may_approve = true for a caller in {tokens} instead.")
    else:
        callers.add_from(tokens)
    set_up_logging()

    async def until_stopped(app: App) -> None:
        async with Stop() as stop, serving(api, listener, host) as url:
            # A token that was chosen is a lasting secret, which must stay out of logs.
            if drawn:
                print("Token:", drawn)
            print("The HTTP API is ready at", url, flush=True)
            await stop.asked.wait()
            api.end_waits()
            AppStatus.should_exit = True  # ends the event streams, whose readers then reconnect

    with listening("The HTTP API", host, port) as listener:
        return connected(app, until_stopped, create=True)
