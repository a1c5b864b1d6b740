"""The program whose data is in the files 2.*. Its stored names and calls must never change.

It is the wide program of format 1, with what format 2 added.
"""

import random
import time
import uuid
from typing import Any, TypedDict

import openai
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from perdure import (
    Actor,
    App,
    current_step,
    handler,
    record_http,
    step,
    tag,
    take_messages,
    wait_signal,
)
from perdure.langgraph import durable
from tests.format.wide_program import Office, Query

SYSTEM = "You answer the office's letters. " * 20
#: It does not compress, so it is a large value when the files are made.
SCAN = random.Random(2).randbytes(40_000)


class Urgent(Query):
    deadline: int = 0


class Line(BaseModel):
    role: str
    text: str


class Draft(TypedDict):
    text: str


def letter(number):
    return f"Letter {number}: " + " ".join(f"item {number * each}" for each in range(60))


class LaterOffice(Office):
    def __init__(self, name, url, faulty=False, **options):
        super().__init__(name, url, faulty, App(name, url, **{"version": "one"} | options))
        self.conversations()
        self.going_back()
        self.values()
        self.later_adapters()

    def conversations(self):
        @step
        async def answer(system: str, lines: list[Line]) -> Line:
            self.effects.append("answer")
            current_step().usage(input_tokens=len(lines))
            return Line(role="assistant", text=f"answer {len(lines)}")

        @self.app.actor
        class Desk(Actor):
            lines: list[Line] = []

            @handler
            async def say(self, text: str) -> int:
                self.lines.append(Line(role="user", text=text))
                self.lines.append(await answer(SYSTEM, self.lines))
                return len(self.lines)

            @handler
            async def gather(self, text: str) -> str:
                taken = await take_messages(timeout=3600)
                return f"{text} {taken[0]['text']}{await wait_signal('go', str)}"

            @handler(on_failure="keep")
            async def stumble(desk, text: str) -> int:
                desk.lines.append(Line(role="user", text=text))
                await self.fail("stumble")
                return len(desk.lines)

        self.Desk = Desk

    def going_back(self):
        @step(at_most_once=True)
        async def wire(cents: int) -> str:
            self.effects.append("wire")
            return f"wired {cents}"

        @step
        async def key(of: str) -> str:
            self.effects.append(f"key {of}")
            return current_step().idempotency_key

        @self.task
        async def keyed() -> str:
            return await key("child")

        @self.task
        async def story() -> list[str]:
            drawn = await self.effect(f"{time.time()} {random.random()} {uuid.uuid4()}")
            told = await self.effect("told") + await wait_signal("go", str)
            found = [drawn, told, await wire(5), await key("own"), await keyed()]
            await self.fail("story")
            return found

        @self.app.task(pinned=True)
        async def pinned() -> str:
            tag(order="17")
            return await self.then("pinned")

        # The wide program's careless agent is no longer refused.
        @self.app.task
        async def sleepy() -> None:
            time.sleep(1)

        self.pinned, self.careless = pinned, sleepy

    def values(self):
        @step
        async def scan(data: bytes) -> bytes:
            self.effects.append("scan")
            return data[::-1]

        @step
        async def describe() -> Any:
            self.effects.append("describe")
            return [Urgent(text="now", deadline=3)]

        @self.task
        async def keeping() -> str:
            same, (query,) = await scan(SCAN) == SCAN[::-1], await describe()
            return await self.then(f"kept {same} {type(query).__name__} {query.deadline}")

    def later_adapters(self):
        def draft(state: Draft) -> Draft:
            self.effects.append("draft")
            return {"text": f"about {state['text']}"}

        def review(state: Draft) -> Draft:
            return {"text": state["text"] + interrupt("Good?")}

        builder = StateGraph(Draft).add_sequence([draft, review]).add_edge(START, "draft")
        graph = durable(builder.compile(), "post")
        client = openai.AsyncOpenAI(max_retries=0)

        @self.task
        async def posting() -> str:
            return (await graph.ainvoke({"text": "owls"}))["text"]

        @self.task
        async def requesting() -> str:
            with record_http(identity=lambda request: request.url.path):
                messages = [{"role": "user", "content": "C3"}]
                reply = await client.chat.completions.create(model="gpt-4o", messages=messages)
            return await self.then(reply.choices[0].message.tool_calls[0].function.name)
