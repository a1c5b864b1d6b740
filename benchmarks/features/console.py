"""The console's pages, with many runs stored."""

import asyncio
import time
from statistics import median
from urllib.request import ProxyHandler, build_opener

from benchmarks.features import Figure
from benchmarks.features._stored import stored_runs
from benchmarks.processes import BenchmarkError
from perdure import Actor, App, handler, require_approval, step
from perdure.ops.console import running_console

REQUESTS = 9
STEPS, CHILDREN, TURNS, APPROVALS = 20_000, 1000, 2000, 200

# Each page's address, and something that it must say.
PAGES = {
    "the overview": ("/", "stored runs"),
    "the newest runs": ("/runs", "Older"),
    "the failed runs of one project": ("/runs?phase=failed&project=project-1", "no such order"),
    "a filter that two large indexes share": ("/runs?name=answer&project=project-1", "Older"),
    "a filter that nothing matches": ("/runs?phase=parked&project=project-1", "No run matches"),
    "a small run": ("/run?id=run-1", "no such order"),
    f"a run of {STEPS:,} steps": ("/run?id=long", f"number={STEPS - 1}"),
    f"a run with {CHILDREN:,} children": ("/run?id=wide", "More children"),
    "the actors": ("/actors", "Chat"),
    f"an actor after {TURNS:,} messages": ("/actor?type=Chat&key=k", f"turn {TURNS - 1}"),
    "that actor halfway through": (f"/actor?type=Chat&key=k&at={TURNS}", "turn "),
    f"the inbox, with {APPROVALS} requests": ("/approvals", "Approve once"),
    "the projects": ("/projects", "Cost by day"),
    "the schedules": ("/schedules", "Schedules"),
    "the workers": ("/workers", "Workers"),
}


async def _add_large_runs(app: App) -> None:
    @step
    async def count(number: int) -> int:
        return number

    @app.task
    async def long() -> None:
        for first in range(0, STEPS, 100):
            await asyncio.gather(*map(count, range(first, first + 100)))

    @app.task
    async def leaf(number: int) -> None:
        pass

    @app.task
    async def wide() -> None:
        await asyncio.gather(*map(leaf, range(CHILDREN)))

    @app.task
    async def ask(number: int) -> None:
        await require_approval("refund", {"order": number})

    @app.actor
    class Chat(Actor):
        turns: list[str] = []

        @handler
        async def say(self, text: str) -> None:
            self.turns.append(text)

    async with app.worker():
        await asyncio.gather(*map(ask.spawn, range(APPROVALS)))
        await long.options(id="long")()
        await wide.options(id="wide")()
        for turn in range(TURNS):
            await Chat.ref("k").say(f"turn {turn}")


def _time_pages(url: str) -> dict[str, float]:
    browser = build_opener(ProxyHandler({}))
    browser.addheaders = [("Authorization", "Bearer " + url.partition("?token=")[2])]

    def fetch(path: str, says: str) -> float:
        began = time.perf_counter()
        with browser.open(url.partition("/?")[0] + path) as response:
            if says not in response.read().decode():
                raise BenchmarkError(f"{path} does not say {says!r}")
        return (time.perf_counter() - began) * 1000

    return {what: median(fetch(*page) for _ in range(REQUESTS)) for what, page in PAGES.items()}


async def _measure(runs: int) -> list[Figure]:
    async with stored_runs(runs) as app:
        await _add_large_runs(app)
        async with running_console(app, port=0) as url:
            times = await asyncio.to_thread(_time_pages, url)
    how = f"over HTTP with {runs:,} runs stored, median of {REQUESTS}"
    return [Figure(f"{what.capitalize()}, {how}", ms, "ms", 200) for what, ms in times.items()]


def measure(quick: bool) -> list[Figure]:
    return asyncio.run(_measure(4000 if quick else 200_000))
