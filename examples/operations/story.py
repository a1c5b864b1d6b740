"""Two customers use the agent, while its worker is killed and a new prompt is deployed."""

import asyncio
import base64
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import quote

import httpx
import uvicorn
from fastapi import FastAPI, Request

from examples.operations import world
from examples.operations.agent import WORLD, Chat, app, report
from perdure import Budget, Run
from perdure.http import Caller

PNG = b"\x89PNG\r\n\x1a\n" + bytes(1000)


async def authorize(request: Request) -> Caller | None:
    name = request.headers.get("x-customer")  # stands in for a login
    return Caller(name, project=name, may_approve=True) if name else None


site = FastAPI(lifespan=world.mcp.lifespan)
site.mount("/api", app.http_api(authorize, expose=[Chat.say, report]))
site.mount("/", world.world)


class Customer(httpx.AsyncClient):
    def __init__(self, name: str) -> None:
        super().__init__(base_url=f"{WORLD}/api", headers={"x-customer": name}, timeout=None)

    async def say(self, chat: str, text: str, **more: str) -> Run[Any]:
        reply = await self.post(f"/actors/Chat/{chat}/say", json={"text": text, **more})
        return app.get_run(reply.raise_for_status().json()["id"])

    async def follow(self, run: Run[Any], texts: dict[str, str]) -> None:
        """Keep in `texts` what the run and its sub-agents have streamed, as a page would."""
        url = f"/runs/{quote(run.id, safe='')}/events?descendants=true"
        async with self.stream("GET", url) as feed:
            async for line in feed.aiter_lines():
                match json.loads(line[5:]) if line.startswith("data:") else None:
                    case {"kind": "chunk", "run_id": speaker, "data": text}:
                        texts[speaker] = texts.get(speaker, "") + text
                    case {"kind": "reset", "run_id": speaker}:
                        texts[speaker] = ""


@asynccontextmanager
async def serving() -> AsyncIterator[None]:
    port = httpx.URL(WORLD).port or 80
    server = uvicorn.Server(uvicorn.Config(site, "127.0.0.1", port, log_level="warning"))
    async with app:
        task = asyncio.create_task(server.serve())
        try:
            await until(lambda: server.started)
            yield
        finally:
            server.should_exit = True
            await task


@contextmanager
def worker(instructions: str) -> Iterator[None]:
    """A worker's process, which gets SIGKILL at the end of the block."""
    command = [sys.executable, "-m", "perdure", "worker", "examples.operations.agent:app"]
    settings = {"INSTRUCTIONS": instructions, "PERDURE_HTTP_URL": f"{WORLD}/api"}
    with subprocess.Popen(command, env=os.environ | settings) as process:
        try:
            yield
        finally:
            process.kill()


async def until(look: Callable[[], object]) -> None:
    while not look():
        await asyncio.sleep(0.02)


async def show(what: str, run: Run[Any]) -> None:
    print(f"{what}: {(await run.result()).strip()}")


async def tell(acme: Customer, globex: Customer) -> None:
    with worker("Be curt."):
        await app.projects.set("globex", budget=Budget(tokens=100), per="month")
        await show("Photo", await acme.say("main", "A dent", png=base64.b64encode(PNG).decode()))
        await show("MCP", await acme.say("main", '/look_up {"order": "A1"}'))
        asked = '/schedule_report {"topic": "returns", "cron": "0 9 * * MON"}'
        await show("Schedule", await acme.say("main", asked))
        await show("Within the cap", await globex.say("main", "Hello"))

        # Three runs that wait: for a top-up, a person and a courier.
        capped = await globex.say("main", "Hello again")
        refund = await acme.say("main", '/refund {"order": "A1", "cents": 500}')
        pickup = await acme.say("returns", '/collect {"order": "B2"}')
        async for event in refund.events():
            if event.kind == "approval":
                break
        await until(lambda: world.pickups)

        # And two sub-agents that are in mid-sentence when their worker dies.
        world.speaking.clear()
        inquiry, texts = await acme.say("stock", '/investigate {"order": "C3"}'), dict[str, str]()
        following = asyncio.create_task(acme.follow(inquiry, texts))
        await until(lambda: len(texts) == 2)
    world.speaking.set()

    with worker("Be kind."):
        await following
        print("Sub-agents:", sorted(text.strip() for id, text in texts.items() if id != inquiry.id))

        await acme.post(f"/approvals/{event.data['id']}/grant")
        await show("Refund", refund)
        (booked,) = world.pickups.values()
        await acme.post(booked["callback"], json={"parcel": "P9"})
        await show("Webhook", pickup)
        print("Over the cap:", (await capped.status()).phase)
        await app.projects.top_up("globex", tokens=1000)
        await show("Topped up", capped)
        if tick := await app.trigger_schedule("acme/returns"):
            await show("Report", tick)

        # The prompt has been mended, so the refund's turn is tried again from its first step.
        (found,) = (await acme.get("/runs", params={"tag": "order=B2"})).json()["runs"]
        print("Found by its order:", found["id"] == pickup.id)
        await show("Fork", await refund.fork(at=(await refund.steps())[0].seq))
        print("The bank has paid:", world.refunds)

        erased = await app.projects.erase("acme")
        print(f"Erased: {erased.actors} chats and {erased.schedules} schedule")
        print("Left:", [key async for key in app.actors(Chat)])


async def main() -> None:
    async with serving(), Customer("acme") as acme, Customer("globex") as globex:
        try:
            await tell(acme, globex)
        finally:  # so that the story can be told again
            for project in ("acme", "globex"):
                await app.projects.erase(project)


if __name__ == "__main__":
    asyncio.run(main())
