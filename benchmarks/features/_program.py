"""The program that the benchmarks of payloads, sizes and interfaces run on a worker."""

import asyncio
import gc
import os
import sys
import time
from collections import Counter as Tally
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from benchmarks.apps.work import RESULT_CHARS, prose
from perdure import Actor, App, emit, handler, require_approval, step, wait_signal

app = App("wide")

_executed: Tally[str] = Tally()


class Source(BaseModel):
    title: str
    score: float


class Section(BaseModel):
    text: str
    tags: list[str]
    source: Source


class Report(BaseModel):
    written: datetime
    sections: list[Section]


class Message(BaseModel):
    role: str
    text: str


class ToolCall(BaseModel):
    name: str
    arguments: dict[str, str]


class RichMessage(BaseModel):
    """As model providers have them: with optional fields, and models inside."""

    role: Literal["user", "assistant"]
    text: str
    calls: list[ToolCall] = []
    name: str | None = None


def message(number: int) -> Message:
    return Message(role="user", text=prose(number))


@step
async def executed(name: str) -> int:
    return _executed[name]


@step
async def live_objects() -> int:
    gc.collect()
    return sys.getallocatedblocks()


@app.task
async def tally(name: str) -> int:
    """How many step bodies of this kind the worker has entered."""
    return await executed(name)


@app.task
async def objects() -> int:
    return await live_objects()


# Payloads. Each is an argument of the run and of a step, and the result of both.


@step
async def same_text(text: str) -> str:
    return text


@step
async def same_report(report: Report) -> Report:
    return report


@app.task
async def echo_text(text: str) -> str:
    return await same_text(text)


@app.task
async def echo_report(report: Report) -> Report:
    return await same_report(report)


# Agent loops.


@step
async def reply(history: list[Message]) -> Message:
    _executed["reply"] += 1
    return message(len(history))


@step
async def rich_reply(history: list[RichMessage]) -> RichMessage:
    _executed["reply"] += 1
    call = ToolCall(name="search", arguments={"query": prose(len(history), 40)})
    return RichMessage(role="assistant", text=prose(len(history)), calls=[call])


@step
async def dict_reply(history: list[dict[str, str]]) -> dict[str, str]:
    _executed["reply"] += 1
    return {"role": "user", "text": prose(len(history))}


@app.task
async def agent(steps: int, kind: Literal["flat", "nested", "dicts"]) -> int:
    ask = {"flat": reply, "nested": rich_reply, "dicts": dict_reply}[kind]
    history: list[object] = []
    for _ in range(steps):
        history.append(await ask(history))  # type: ignore[operator]
    await wait_signal("go", bool)
    return len(history)


# State.


@app.actor
class Chat(Actor):
    history: list[Message] = []
    turns: int = 0

    @handler
    async def fill(self, count: int) -> int:
        self.history += map(message, range(count))
        return len(self.history)

    @handler
    async def append(self) -> int:
        self.history.append(message(self.turns))
        return self._turn()

    @handler
    async def edit(self) -> int:
        self.history[self.turns * 37 % len(self.history)].text = prose(self.turns + 1)
        return self._turn()

    @handler
    async def slide(self) -> int:
        del self.history[0]
        self.history.append(message(self.turns))
        return self._turn()

    @handler
    async def say(self, text: str) -> None:
        self.history.append(Message(role="user", text=text))
        self.history.append(await reply(self.history))

    def _turn(self) -> int:
        self.turns += 1
        return self.turns


@app.actor
class Counter(Actor):
    count: int = 0

    @handler
    async def add(self) -> int:
        self.count += 1
        return self.count


# Steps.


@step
async def slow() -> None:
    _executed["slow"] += 1
    await asyncio.sleep(3600)


@step
async def produce(index: int) -> str:
    return prose(index, RESULT_CHARS)


@step
def produce_in_thread(index: int) -> str:
    return prose(index, RESULT_CHARS)


@step
def block(index: int) -> str:
    time.sleep(0.01)
    return prose(index, RESULT_CHARS)


@app.task
async def busy() -> None:
    await slow()


@app.task
async def sequence(steps: int, kind: Literal["async", "plain", "blocking"] = "async") -> int:
    each = {"async": produce, "plain": produce_in_thread, "blocking": block}[kind]
    return sum([len(await each(index)) for index in range(steps)])


# What is forked, resumed and pinned.


@app.task
async def stumble(steps: int) -> None:
    for index in range(steps):
        await produce(index)
    raise ValueError("as planned")


@app.task
async def brood(children: int) -> int:
    await produce(0)
    return sum(await asyncio.gather(*(sequence(1) for _ in range(children))))


@step
async def own_version() -> str:
    return os.environ["PERDURE_VERSION"]


@app.task(pinned="PERDURE_VERSION" in os.environ)  # the other benchmarks have no version
async def pinned_wait() -> str:
    await wait_signal("go", bool)
    return await own_version()


# What the interfaces act on.


@app.task
async def announce(events: int) -> None:
    for number in range(events):
        emit("progress", {"number": number, "text": prose(number, RESULT_CHARS)})


@app.task
async def listen() -> None:
    while True:
        await wait_signal("note", str)


@app.task
async def ask(number: int) -> None:
    await require_approval("publish", {"text": prose(number, RESULT_CHARS)})
