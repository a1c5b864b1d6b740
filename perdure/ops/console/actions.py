"""What the console can change. Each action answers with one line, which the page shows."""

from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from perdure.ops.console.rendering import app_of
from perdure.ops.strict_json import load_json
from perdure_actors.api.run import Run
from perdure_streams.protocol.limits import MIB

FORM_BYTES = MIB
APPROVER = "console"


async def _form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > FORM_BYTES:
            raise HTTPException(413, "The console takes up to 1 MiB. Send this from Python.")
    return dict(parse_qsl(body.decode(errors="replace")))


def _id(request: Request) -> str:
    return request.query_params.get("id", "")


def _run(request: Request) -> Run[Any]:
    return app_of(request).get_run(_id(request))


async def cancel(request: Request) -> Response:
    await _run(request).cancel(force="force" in await _form(request))
    return PlainTextResponse("Asked the run to cancel.")


async def resume(request: Request) -> Response:
    how: Any = (await _form(request)).get("how", "park")
    await _run(request).resume("park" if how == "fresh" else how, fresh=how == "fresh")
    return PlainTextResponse("Resumed.")


async def signal(request: Request) -> Response:
    form = await _form(request)
    try:
        value = load_json(form.get("value", "").strip() or "null")
    except (ValueError, RecursionError) as error:
        raise HTTPException(
            400, f'The value is not JSON: {error}. Text needs quotes, like "yes".'
        ) from None
    await _run(request).signal(form.get("name", ""), value)
    return PlainTextResponse("Signal sent.")


async def grant(request: Request) -> Response:
    scope: Any = (await _form(request)).get("scope", "once")
    await app_of(request).approvals.grant(_id(request), scope=scope, by=APPROVER)
    return PlainTextResponse("Approved.")


async def deny(request: Request) -> Response:
    reason = (await _form(request)).get("reason", "")
    await app_of(request).approvals.deny(_id(request), reason, by=APPROVER)
    return PlainTextResponse("Denied.")


async def revoke(request: Request) -> Response:
    await app_of(request).approvals.revoke(_id(request), by=APPROVER)
    return PlainTextResponse("Revoked.")


ROUTES = [
    Route(f"/{action.__name__}", action, methods=["POST"])
    for action in (cancel, resume, signal, grant, deny, revoke)
]
