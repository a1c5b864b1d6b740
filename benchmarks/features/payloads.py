"""Payloads, growing histories and large state."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from itertools import count
from typing import Any, Literal

import uvloop

from benchmarks.apps.work import prose
from benchmarks.features import Figure
from benchmarks.features._program import (
    Chat,
    Report,
    Section,
    Source,
    agent,
    app,
    echo_report,
    echo_text,
    tally,
)
from benchmarks.features._rig import Rig, elapsed_ms, median_ms, new_rig
from benchmarks.processes import until
from benchmarks.workloads import expect

#: Each size in bytes, and how many calls its median is of.
SIZES = {
    "100 B": (100, 201),
    "10 KB": (10_000, 101),
    "1 MB": (1_000_000, 9),
    "10 MB": (10_000_000, 3),
}
SECTION_BYTES = 250
HISTORIES: dict[Literal["flat", "nested", "dicts"], str] = {
    "flat": "flat models",
    "nested": "nested models",
    "dicts": "dicts",
}


def text(size: int) -> str:
    return "".join(prose(n, min(size, 10_000)) for n in range(max(size // 10_000, 1)))


def report(size: int) -> Report:
    """About `size` bytes when packed, of which some 80 a section are not its text."""
    chars = max(min(size, SECTION_BYTES) - 80, 10)
    sections = [
        Section(text=prose(n, chars), tags=["a", "b"], source=Source(title=prose(n, 20), score=0.5))
        for n in range(max(size // SECTION_BYTES, 1))
    ]
    return Report(written=datetime(2026, 1, 1, tzinfo=UTC), sections=sections)


async def echoes(quick: bool) -> list[Figure]:
    async def echo(task: Callable[[Any], Awaitable[object]], value: object) -> None:
        expect("the echo", await task(value), value)

    figures = []
    for label, (size, rounds) in list(SIZES.items())[: 2 if quick else None]:
        for kind, task, make in (("text", echo_text, text), ("nested models", echo_report, report)):
            what = f"{label} of {kind} to a task and its step, and back; median of {rounds}"
            took = await median_ms(partial(echo, task, make(size)), rounds)
            figures.append(Figure(what, took, "ms"))
    return figures


async def history(rig: Rig, steps: int, kind: Literal["flat", "nested", "dicts"]) -> list[Figure]:
    async def until_it_waits() -> None:
        async def waits() -> bool:
            return (await run.status()).phase == "waiting"

        await until(waits, "the agent's steps", every=0.005)

    async def finish() -> None:
        await run.signal("go", True)
        expect("the length of the history", await run.result(), steps)

    before = await tally("reply")
    run = await agent.spawn(steps, kind)
    live = await elapsed_ms(until_it_waits())
    expect("steps executed", await tally("reply") - before, steps)
    await rig.new_worker()
    replay = await elapsed_ms(finish())
    expect("steps executed again", await tally("reply"), 0)
    what = f"{steps} steps, each given the whole history: 1 KB a message, as {HISTORIES[kind]}"
    return [
        Figure(what, live / steps, "ms a step"),
        Figure("Its replay by another worker", replay / steps, "ms a step"),
    ]


async def state(rig: Rig, messages: int, rounds: int) -> list[Figure]:
    key, turns = str(messages), count(1)
    chat, size = Chat.ref(key), f"{messages / 1000:g} MB"

    async def change(handler: Callable[[], Awaitable[int]]) -> None:
        expect("the turn", await handler(), next(turns))

    await chat.fill(messages)
    figures = []
    for how, handler in (("Append a message to", chat.append), ("Edit a message of", chat.edit)):
        took = await median_ms(partial(change, handler), rounds)
        what = f"{how} a state of {size}, and await the run; median of {rounds}"
        figures.append(Figure(what, took, "ms", at_most=10))
    took = await median_ms(partial(change, chat.slide), 5)
    figures.append(Figure("Drop its oldest message and append one; median of 5", took, "ms"))
    await rig.new_worker()
    took = await elapsed_ms(change(chat.append))
    expect("messages", len((await app.state(Chat, key)).history), messages + rounds + 1)
    return [*figures, Figure("Append on a worker that has yet to load that state", took, "ms")]


async def measure_all(quick: bool) -> list[Figure]:
    async with new_rig() as rig:
        figures = await echoes(quick)
        for kind in HISTORIES:
            for steps in (20,) if quick else (500, 5000):
                figures += await history(rig, steps, kind)
        for messages in (500,) if quick else (1000, 10_000):
            figures += await state(rig, messages, 11 if quick else 101)
        return figures


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
