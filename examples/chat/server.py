"""The chat's web side. It keeps nothing, so any number can run and any can be restarted."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from examples.chat.agent import Chat, app
from perdure import ApprovalNotFound, Run, RunNotFound
from perdure.http import Caller

STATIC = Path(__file__).with_name("static")
COOKIE_SECONDS = 400 * 86400  # the longest that browsers allow


async def authorize(request: Request) -> Caller | None:
    """Who may reach which chat. A real application checks its login here.

    Sessions and actors' keys are public in logs and the console, so they get a hash of the cookie.
    """
    if not (cookie := request.cookies.get("visitor")):
        return None
    visitor = hashlib.sha256(cookie.encode()).hexdigest()[:32]
    return Caller("the visitor", project="chat", session=visitor, may_approve=True)


async def known(request: Request) -> Caller:
    if caller := await authorize(request):
        return caller
    raise HTTPException(401, "Open the page first.")


Visitor = Annotated[Caller, Depends(known)]


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app:
        yield


api = FastAPI(lifespan=lifespan, openapi_url=None)
# Sending, stopping, approving and the feed. Each visitor's Chat/main is an actor of their own.
api.mount("/api", app.http_api(authorize, expose=[Chat.say]))
api.mount("/static", StaticFiles(directory=STATIC))


@api.get("/")
async def page(request: Request) -> Response:
    response = FileResponse(STATIC / "index.html", headers={"Cache-Control": "no-store"})
    # No other site may frame the page, and lead a click onto Allow.
    policy = "default-src 'self'; img-src data:; frame-ancestors 'none'"
    response.headers["Content-Security-Policy"] = policy
    # A strict cookie is not sent with a link from another site, so this would then replace it.
    response.set_cookie(
        "visitor",
        request.cookies.get("visitor") or secrets.token_hex(16),
        max_age=COOKIE_SECONDS,
        secure=request.url.scheme == "https",
        httponly=True,
        samesite="lax",
    )
    return response


@api.get("/chat")
async def chat(visitor: Visitor) -> dict[str, Any]:
    view, masked = await app.inspect(Chat, visitor.scoped("main")), app.sanitizer.for_browser
    return {
        "history": masked([message.model_dump() for message in view.state.history]),
        "answer": "".join(streamed.text for streamed in view.streamed if not streamed.finished),
        "active": view.active and view.active.id,
        "waiting": masked(await asyncio.gather(*map(text_of, view.queued))),
        "approvals": view.approvals,
        "cursor": view.cursor,
    }


async def text_of(message: Run[object]) -> str:
    """A run's first event has its arguments."""
    with suppress(RunNotFound, StopAsyncIteration):  # the chat has been deleted meanwhile
        return str((await anext(message.events())).data["text"])
    return ""


@api.get("/chat/served", dependencies=[Depends(known)])
async def is_served() -> bool:
    return bool(await app.workers())


@api.delete("/chat", status_code=204)
async def delete(visitor: Visitor) -> None:
    await app.delete(Chat, visitor.scoped("main"))
    # The next chat has the same session, and must not inherit what this one was allowed.
    for grant in await app.approvals.grants(project=visitor.project, session=visitor.session):
        with suppress(ApprovalNotFound):
            await app.approvals.revoke(grant.id)
