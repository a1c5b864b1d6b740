"""The app that these tests serve, and a client for each kind of caller."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import date
from enum import Enum
from types import SimpleNamespace
from urllib.parse import quote

import httpx
from pydantic import BaseModel, Field, SecretStr

from perdure import (
    Actor,
    Conflict,
    current_run,
    current_step,
    emit,
    handler,
    require_approval,
    step,
    wait_signal,
)
from perdure.http import Caller, Signal
from perdure.ops.hosting import listening, serving
from tests.support.processes import until

CALLERS = {
    caller.name: caller
    for caller in (
        Caller("root", may_approve=True),
        Caller("acme", "acme", may_approve=True),
        Caller("reader", "acme"),
        Caller("ada", "acme", "one", may_approve=True),
        Caller("bob", "acme", "two", may_approve=True),
        Caller("globex", "globex", may_approve=True),
        Caller("namesake", "globex", "one", may_approve=True),
        Caller("loner", None, "one", may_approve=True),
        Caller("forger", "acme:one", may_approve=True),
    )
}


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Item(BaseModel):
    name: str = Field(min_length=1)
    size: Size = Size.SMALL
    parts: list["Item"] = []


class Receipt(BaseModel):
    items: list[Item]
    due: date | None
    card: SecretStr


class Answer(BaseModel):
    day: date


async def authorize(request):
    return CALLERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


@step
async def draft(text: str) -> str:
    current_step().stream(text)
    return text


def declare(app):
    @app.task
    async def order(items: list[Item], due: date | None = None, key: str = "a default") -> Receipt:
        """Place an order."""
        return Receipt(items=items, due=due, card=SecretStr("4242"))

    @app.task
    async def echo(value):
        return value

    @app.task
    async def starred(first: int, /, *rest: date, flag: bool = False, **named: float) -> str:
        return repr((first, rest, flag, named))

    @app.task
    async def whose() -> list[str | None]:
        return [current_run().project, current_run().session]

    @app.task
    async def fail(kind: str) -> None:
        errors = {"timeout": TimeoutError, "conflict": Conflict, "exit": SystemExit}
        raise errors.get(kind, ValueError)("the password is hunter2")

    @app.task
    async def binary() -> str:
        return "\udcff"  # a lone surrogate, which has no UTF-8

    @app.task
    async def ask() -> int:
        return (await wait_signal("answer", Answer)).day.year

    @app.task
    async def publish(text: str) -> str:
        await draft(text)
        approval = await require_approval("publish", {"text": text}, scopes=("session", "project"))
        return f"allowed by {approval.by}"

    @app.task
    async def internal() -> str:
        return await wait_signal("go")

    @app.actor
    class Chat(Actor):
        said: list[str] = []

        @handler
        async def say(self, text: str) -> list[str]:
            self.said.append(text)
            emit("said", text)
            return self.said

        @handler
        async def hold(self) -> str:
            return await wait_signal("go")

        @handler
        async def wipe(self) -> None:
            self.said = []

    exposed = [order, echo, starred, whose, fail, binary, ask, publish, Chat.say, Chat.hold]
    exposed += ["go", Signal("answer", Answer)]
    return SimpleNamespace(**locals())


def client(site, name="root", base_url="http://api"):
    """Calls the ASGI app in this process."""
    headers = {"Authorization": f"Bearer {name}"} if name else {}
    transport = httpx.ASGITransport(site)
    return httpx.AsyncClient(transport=transport, base_url=base_url, headers=headers)


@asynccontextmanager
async def served(site):
    with listening("The API", "127.0.0.1", 0) as listener:
        async with serving(site, listener, "127.0.0.1") as url:
            yield url


def path(run, *rest):
    return "/".join(["/runs", quote(run["id"], safe=""), *rest])


async def start(http, route, key=None, wait=0, **arguments):
    headers = {} if key is None else {"Idempotency-Key": key}
    reply = await http.post(route, params={"wait": wait}, json=arguments, headers=headers)
    assert reply.status_code in (200, 202), reply.text
    return reply.json()


async def ended(http, run):
    return (await http.get(path(run), params={"wait": 60})).json()


async def pending(http, count=1):
    async def enough():
        found = (await http.get("/approvals")).json()["approvals"]
        return found if len(found) == count else None

    return await until(enough, "requests for approval")


def problem(reply):
    assert reply.headers["content-type"] == "application/problem+json", reply.text
    assert reply.json()["status"] == reply.status_code
    return reply.status_code, reply.json()["code"]


async def first_event(url, name, route, kind):
    """Over a socket, since httpx's ASGI transport waits for the end of a reply."""
    headers = {"Authorization": f"Bearer {name}"}
    async with (
        asyncio.timeout(60),
        httpx.AsyncClient(headers=headers, verify=False, trust_env=False, timeout=None) as http,
        http.stream("GET", url + route) as reply,
    ):
        async for line in reply.aiter_lines():
            if line.startswith("data:") and (event := json.loads(line[5:])).get("kind") == kind:
                return event
    raise AssertionError(f"The stream ended with no {kind}.")
