"""The chat's web side. It keeps nothing, so any number can run and any can be restarted."""

import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, Cookie, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse

from examples.chat.agent import Chat, app
from perdure import ApprovalNotFound, RunNotFound


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app:
        yield


api = FastAPI(lifespan=lifespan, openapi_url=None)


async def own_chat(visitor: Annotated[str, Cookie()]) -> str:
    """Who may reach which chat. A real application checks its login here.

    Actor keys are public in logs and the console, so the key is a hash of the cookie.
    """
    return hashlib.sha256(visitor.encode()).hexdigest()[:32]


Key = Annotated[str, Depends(own_chat)]


@api.get("/")
async def page(request: Request) -> Response:
    response = FileResponse(Path(__file__).with_name("index.html"))
    response.headers["Cache-Control"] = "no-store"
    if "visitor" not in request.cookies:
        response.set_cookie("visitor", secrets.token_hex(16), httponly=True, samesite="strict")
    return response


@api.get("/chat")
async def chat(key: Key) -> dict[str, Any]:
    view = await app.inspect(Chat, key)
    return {
        "history": app.sanitizer.for_browser([m.model_dump() for m in view.state.history]),
        "answer": "".join(streamed.text for streamed in view.streamed if not streamed.finished),
        "busy": bool(view.active or view.queued),
        "approvals": view.approvals,
        "cursor": view.cursor,
    }


@api.get("/chat/events")
async def events(key: Key, request: Request) -> Response:
    kinds = ["message", "chunk", "reset", "state", "approval", "end"]
    return await app.event_stream(request, Chat, key, kinds=kinds)


@api.post("/chat/messages", status_code=202)
async def say(
    key: Key, text: Annotated[str, Body(embed=True, min_length=1, max_length=10_000)]
) -> None:
    await Chat.ref(key).say.options(session=key).send(text)


@api.post("/chat/stop", status_code=202)
async def stop(key: Key) -> None:
    view = await app.inspect(Chat, key)
    for run in filter(None, [*view.queued, view.active]):
        with suppress(RunNotFound):  # the chat has been deleted meanwhile
            await run.cancel()


@api.post("/chat/approvals/{id}", status_code=204)
async def decide(
    key: Key, id: str, answer: Annotated[Literal["once", "session", "deny"], Body(embed=True)]
) -> None:
    if all(request.id != id for request in (await app.inspect(Chat, key)).approvals):
        raise HTTPException(404, "This chat is not waiting for that approval.")
    try:
        if answer == "deny":
            await app.approvals.deny(id, by="the visitor")
        else:
            await app.approvals.grant(id, answer, expires_in=3600, by="the visitor")
    except ApprovalNotFound as error:
        raise HTTPException(409, "It has been answered already.") from error


@api.delete("/chat", status_code=204)
async def delete(key: Key) -> None:
    await app.delete(Chat, key)
    # The next chat has the same session, and must not inherit what this one was allowed.
    for grant in await app.approvals.grants(session=key):
        with suppress(ApprovalNotFound):
            await app.approvals.revoke(grant.id)
