"""Streaming, approvals, and tokens spent under kills."""

import asyncio
import os
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path

import psutil
import uvloop

from benchmarks.features import Figure
from benchmarks.features._rig import median_ms
from benchmarks.processes import SCRIPTS, Process, until
from benchmarks.redis_server import new_server
from benchmarks.workloads import expect
from perdure import Actor, App, current_step, handler, require_approval, step, wait_signal

MODULE = "benchmarks.features.agents"
STEPS, CALL_SECONDS, CALL_TOKENS = 100, 0.03, 1000
TOKEN_SECONDS = 0.01

app = App("agents")


@step
async def talk(tokens: int) -> None:
    """Each token is the time at which it was streamed, on a clock that all processes share."""
    for _ in range(tokens):
        current_step().stream(f"{time.monotonic():.6f};")
        await asyncio.sleep(TOKEN_SECONDS)


@app.actor
class Chat(Actor):
    @handler
    async def say(self, tokens: int) -> None:
        await talk(tokens)


@app.task
async def branch() -> None:
    await talk(await wait_signal("tokens"))


@app.task
async def trunk(width: int) -> None:
    await asyncio.gather(*(branch.options(id=f"branch-{n}")() for n in range(width)))


@app.task
async def ask(number: int) -> None:
    await require_approval(
        "send_email", {"to": f"user{number}@example.com", "body": "Hello. " * 30}
    )


@step
async def call_model(turn: int) -> int:
    """A provider bills a call from its start, so the bill is kept outside the worker."""
    with open(os.environ["BILL"], "ab") as bill:
        bill.write(b".")
    await asyncio.sleep(CALL_SECONDS)
    current_step().usage(input_tokens=CALL_TOKENS)
    return turn


async def loop() -> int:
    return sum([await call_model(turn) for turn in range(STEPS)])


agent = app.task(name="agent")(loop)


def worker(folder: Path) -> Process:
    return Process(folder / "worker.log", SCRIPTS / "perdure", "worker", f"{MODULE}:app")


async def subscribe(key: str, tokens: int, delays: list[float], ready: asyncio.Queue[None]) -> None:
    """Follows a chat that has had one empty run, through its next."""
    count, rest, ends = 0, "", 0
    async with aclosing(app.events(Chat, key)) as events:  # type: ignore[type-var]
        async for event in events:
            if event.kind == "chunk":
                now = time.monotonic()
                *times, rest = (rest + event.data).split(";")
                delays += (now - float(sent) for sent in times)
                count += len(times)
            elif event.kind == "end":
                ready.put_nowait(None)
                if (ends := ends + 1) == 2:
                    break
    expect("tokens received", count, tokens)


async def streaming(keys: list[str], talking: int, tokens: int) -> tuple[float, int]:
    """A subscriber for each key. Gives the p99 in ms, and this process's connections."""
    chats, delays, ready = list(dict.fromkeys(keys)), list[float](), asyncio.Queue[None]()
    await asyncio.gather(*(Chat.ref(key).say(0) for key in chats))
    busy = set(chats[:talking])
    async with asyncio.TaskGroup() as group:
        for key in keys:
            group.create_task(subscribe(key, tokens * (key in busy), delays, ready))
        for _ in keys:
            await ready.get()
        await asyncio.gather(*(Chat.ref(key).say(tokens) for key in busy))
        connections = len(psutil.Process().net_connections())
        await asyncio.gather(*(Chat.ref(key).say(0) for key in chats if key not in busy))
    return statistics.quantiles(delays, n=100)[98] * 1000, connections


async def subscribers(quick: bool) -> list[Figure]:
    count, tokens = (100, 50) if quick else (1000, 500)
    alone, _ = await streaming(["alone"], 1, tokens)
    spread, connections = await streaming([f"c{n}" for n in range(count)], 20, tokens)
    crowd, _ = await streaming(["crowd"] * count, 1, tokens)
    what = "From `stream()` in a worker to a subscriber in another process, p99, 100 tokens/s"
    return [
        Figure(what, alone, "ms", at_most=50),
        Figure(f"The same with {count:,} chats followed, 20 streaming", spread, "ms", at_most=50),
        Figure(f"The same with {count:,} subscribers of one chat", crowd, "ms"),
        Figure(
            f"Connections of the process with {count:,} subscribers", connections, "", at_most=4
        ),
    ]


async def tree(quick: bool) -> list[Figure]:
    width, talking, tokens = (50, 5, 50) if quick else (500, 20, 500)
    run, started, delays = await trunk.spawn(width), 0, list[float]()
    branches = [app.get_run(f"branch-{n}") for n in range(width)]
    async for event in run.events(descendants=True):
        if event.kind == "start" and (started := started + 1) > width:
            await asyncio.gather(*(each.signal("tokens", tokens) for each in branches[:talking]))
        elif event.kind == "chunk":
            now = time.monotonic()
            delays += (now - float(sent) for sent in event.data.split(";")[:-1])
            if len(delays) == talking * tokens:
                await asyncio.gather(*(each.signal("tokens", 0) for each in branches[talking:]))
    expect("tokens received", len(delays), talking * tokens)
    what = f"From `stream()` to the feed of a tree of {width} open children, {talking} streaming"
    return [Figure(f"{what}, p99", statistics.quantiles(delays, n=100)[98] * 1000, "ms")]


async def approvals(quick: bool) -> list[Figure]:
    count, began = 500 if quick else 10_000, time.perf_counter()
    runs = await asyncio.gather(*(ask.options(project="one").spawn(n) for n in range(count)))

    async def all_pending() -> bool:
        return len(await app.approvals.pending()) == count

    await until(all_pending, "the requests", every=0.5)
    # A decision is answered once the desk has worked through the requests that are ahead of it.
    requests = await app.approvals.pending()
    by_id = {run.id: run for run in runs}

    async def decide() -> None:
        request = requests.pop()
        await app.approvals.grant(request.id)
        await by_id[request.run_id].result()

    await decide()
    rate = count / (time.perf_counter() - began)
    figures = [
        Figure(f"Runs that start and ask for approval, {count:,} in one project", rate, "runs/s"),
        Figure("`pending()` of them all, median", await median_ms(app.approvals.pending, 5), "ms"),
        Figure("Grant one of them and await its run, median", await median_ms(decide, 5), "ms"),
    ]
    expect("requests left", len(await app.approvals.pending()), count - 6)
    return figures


async def calls_under_kills(
    bill: Path,
    start: Callable[[], Process],
    lives: list[float],
    done: Callable[[Process], Awaitable[object]],
) -> int:
    """Kills a process each time that it has made so many calls, and lets the last one finish."""
    bill.write_bytes(b"")

    async def has_billed(calls: int) -> bool:
        return bill.stat().st_size >= calls

    for life in lives:
        goal, process = bill.stat().st_size + int(life), start()
        try:
            await until(partial(has_billed, goal), "the model's calls", every=0.001)
            await asyncio.sleep(life % 1 * CALL_SECONDS)
        finally:
            process.kill()
    process = start()
    try:
        await done(process)
    finally:
        process.kill()
    return bill.stat().st_size


async def kills(folder: Path, quick: bool) -> list[Figure]:
    rng, count = random.Random(1), 2 if quick else 10
    lives = [rng.uniform(3, 14) for _ in range(count)]
    bill, run = Path(os.environ["BILL"]), await agent.spawn()
    durable = await calls_under_kills(bill, partial(worker, folder), lives, lambda _: run.result())
    expect("the agent's result", await run.result(), sum(range(STEPS)))
    script = f"import asyncio, {MODULE} as m; print('sum', asyncio.run(m.loop()))"
    start = partial(Process, folder / "plain.log", sys.executable, "-c", script)
    plain = await calls_under_kills(
        bill, start, lives, lambda p: p.prints(f"sum {sum(range(STEPS))}")
    )
    what = f"Tokens billed for {STEPS} calls of {CALL_TOKENS:,}, with {count} SIGKILLs at random"
    return [
        Figure(what, durable * CALL_TOKENS, "tokens", at_most=(STEPS + count) * CALL_TOKENS),
        Figure("The same kills of a plain loop, which starts over", plain * CALL_TOKENS, "tokens"),
    ]


async def measure_all(quick: bool) -> list[Figure]:
    async with new_server() as (_, folder), app:
        os.environ["BILL"] = str(folder / "bill")
        process = worker(folder)
        try:
            await process.prints("ready")
            figures = await subscribers(quick) + await tree(quick) + await approvals(quick)
        finally:
            process.stop()
        return figures + await kills(folder, quick)


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
