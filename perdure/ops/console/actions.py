"""What the console can change. Each action answers with one line, which the page shows."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from perdure.approvals.client import Approvals
from perdure.approvals.types import ApprovalNotFound
from perdure.ops.console.inputs import amount, app_of, person, whole_number
from perdure.ops.console.passes import same
from perdure.ops.console.rendering import link
from perdure.ops.inspect.approvals import outcome, proof_of_revealing
from perdure.ops.strict_json import load_json
from perdure_actors.api.run import Run
from perdure_actors.model.options import Budget
from perdure_streams.protocol.limits import MIB

FORM_BYTES = MIB
APPROVER = "console"


async def _form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > FORM_BYTES:
            raise HTTPException(413, "The console takes up to 1 MiB. A program can send more.")
    return dict(parse_qsl(body.decode(errors="replace")))


def _id(request: Request) -> str:
    return request.query_params.get("id", "")


def _run(request: Request) -> Run[Any]:
    return app_of(request).get_run(_id(request))


def _decider(request: Request) -> str:
    if (header := request.app.state.user_header) is None:
        return APPROVER
    if (name := person(request)) is None:
        raise HTTPException(
            403,
            f"Nothing was decided, since the header {header} does not name one person. "
            "Open the console through its proxy.",
        )
    return name


async def cancel(request: Request) -> Response:
    await _run(request).cancel(force="force" in await _form(request))
    return PlainTextResponse("Asked the run to cancel.")


async def resume(request: Request) -> Response:
    how: Any = (await _form(request)).get("how", "park")
    at = whole_number(request.query_params, "at")
    await _run(request).resume("park" if how == "fresh" else how, fresh=how == "fresh", at=at)
    return PlainTextResponse("Resumed.") if at is None else _go_to("/transcript", _id(request))


async def fork(request: Request) -> Response:
    form, at = await _form(request), whole_number(request.query_params, "at") or 0
    given: dict[str, Any] = {"id": form.get("fork"), "key": form.get("key")}
    if text := form.get("result", "").strip():
        given["result"] = _json(text, "result")
    how: Any = form.get("how", "park")
    made = await _run(request).fork(at, on_divergence=how, **given)
    return _go_to("/compare", made.id)


async def signal(request: Request) -> Response:
    form = await _form(request)
    value = _json(form.get("value", "").strip() or "null", "value")
    await _run(request).signal(form.get("name", ""), value)
    return PlainTextResponse("Signal sent.")


def _json(text: str, what: str) -> Any:
    try:
        return load_json(text)
    except (ValueError, RecursionError) as error:
        raise HTTPException(
            400, f'The {what} is not JSON: {error}. Text needs quotes, like "yes".'
        ) from None


def _go_to(path: str, run_id: str) -> Response:
    """The script opens the page that a 201 names."""
    return PlainTextResponse(link(path, id=run_id), 201)


@asynccontextmanager
async def _deciding(request: Request) -> AsyncIterator[Approvals]:
    """Tells one who comes too late who answered first, and how."""
    app = app_of(request)
    try:
        yield app.approvals
    except ApprovalNotFound:
        how = await outcome(app, _id(request), request.query_params.get("run", ""))
        if how is None:
            how = "No request with this id is pending: it was answered, or its run has gone on"
        else:
            how = f"Your answer was not used. This request was already {how}"
        raise HTTPException(400, how.removesuffix(".") + ".") from None


async def grant(request: Request) -> Response:
    form, by, id = await _form(request), _decider(request), _id(request)
    scope: Any = form.get("scope", "once")
    lasts = None if scope == "once" else whole_number(form, "expires_in")
    async with _deciding(request) as approvals:
        is_seen = same(form.get("revealed", ""), proof_of_revealing(app_of(request), id))
        if not is_seen and (await approvals.get(id)).masked:
            raise HTTPException(400, "A mask hides part of this request. Reveal it first.")
        await approvals.grant(id, scope, lasts, by)
    return PlainTextResponse("Approved." if scope == "once" else f"Allowed for this {scope}.")


async def deny(request: Request) -> Response:
    reason, by = (await _form(request)).get("reason", ""), _decider(request)
    async with _deciding(request) as approvals:
        await approvals.deny(_id(request), reason, by)
    return PlainTextResponse("Denied.")


async def revoke(request: Request) -> Response:
    try:
        await app_of(request).approvals.revoke(_id(request), _decider(request))
    except ApprovalNotFound:
        raise HTTPException(400, "This grant has already been revoked, or has ended.") from None
    return PlainTextResponse("Revoked.")


def _more(form: dict[str, str]) -> tuple[int, float]:
    tokens, cost = whole_number(form, "tokens") or 0, amount(form, "cost") or 0
    if not (tokens or cost):
        raise HTTPException(400, "Give an amount over 0 to top up by.")
    return tokens, cost


async def top_up_run(request: Request) -> Response:
    await _run(request).top_up(*_more(await _form(request)))
    return PlainTextResponse("Topped up. If its budget has stopped the run, resume it.")


async def top_up_project(request: Request) -> Response:
    await app_of(request).projects.top_up(_id(request), *_more(await _form(request)))
    return PlainTextResponse("Topped up for this period.")


async def set_project(request: Request) -> Response:
    form = await _form(request)
    tokens, cost = whole_number(form, "tokens"), amount(form, "cost")
    weight, slots = amount(form, "weight"), whole_number(form, "concurrency")
    if slots is not None and not 0 < slots < 1e9:
        raise HTTPException(400, "Allow 1 run or more at once, or leave that empty for no cap.")
    budget = None if tokens is None and cost is None else Budget(tokens, cost)
    terms: dict[str, Any] = {name: form[name] for name in ("per", "tz", "on_spent") if name in form}
    weight = 1 if weight is None else weight
    await app_of(request).projects.set(_id(request), weight, slots, budget, **terms)
    return PlainTextResponse("Saved.")


async def prefer(request: Request) -> Response:
    await app_of(request).versions.prefer(_id(request))
    return PlainTextResponse("New runs now go to this version.")


_ACTIONS = (
    cancel,
    resume,
    fork,
    signal,
    grant,
    deny,
    revoke,
    top_up_run,
    top_up_project,
    set_project,
    prefer,
)
ROUTES = [Route(f"/{action.__name__}", action, methods=["POST"]) for action in _ACTIONS]
