"""A call through the HTTP API, beside the Python client's and one through Restate's ingress."""

import asyncio
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import uvloop

from benchmarks.features import Figure
from benchmarks.features._rig import elapsed_ms
from benchmarks.processes import HOST, SCRIPTS, Process, cpu_seconds, free_ports
from benchmarks.systems.base import System
from benchmarks.systems.perdure import Perdure
from benchmarks.systems.restate import Restate
from benchmarks.workloads import expect

Call = Callable[[], Awaitable[object]]

CALLERS = 64
#: The ways take turns, so that a slow moment of the machine falls on all of them.
TURNS = 10


class OverHttp:
    """`perdure serve` as one more process, called with the client that Restate is called with."""

    def __init__(self, http: aiohttp.ClientSession, pid: int) -> None:
        self._http, self.pid = http, pid

    async def _post(self, path: str, arguments: dict[str, Any]) -> Any:
        async with self._http.post(f"{path}?wait=60", json=arguments) as response:
            return (await response.json())["result"]

    async def task(self, name: str, **arguments: Any) -> Any:
        return await self._post(f"/tasks/{name}", arguments)

    async def add(self, key: str) -> Any:
        return await self._post(f"/actors/Counter/{key}/add", {"amount": 1})


@asynccontextmanager
async def over_http(system: Perdure) -> AsyncIterator[OverHttp]:
    (port,), token = free_ports(1), secrets.token_hex(16)
    flags = f"{system.program}:app --expose sequence --expose Counter.add --port {port}".split()
    env = os.environ | {"PERDURE_HTTP_TOKEN": token}
    server = Process(system.folder / "serve.log", SCRIPTS / "perdure", "serve", *flags, env=env)
    try:
        await server.prints("ready")
        headers = {"Authorization": f"Bearer {token}"}
        async with aiohttp.ClientSession(f"http://{HOST}:{port}", headers=headers) as http:
            yield OverHttp(http, server.pid)
    finally:
        server.stop()


async def _started(stack: AsyncExitStack, kind: type[System]) -> Any:
    system = kind(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    await stack.enter_async_context(system.serving())
    await stack.enter_async_context(system.working("calls"))
    return system


async def _medians(calls: list[Call], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(1 + TURNS):
        for call, taken in zip(calls, times, strict=True):
            sample = [await elapsed_ms(call()) for _ in range(rounds // TURNS)]
            taken += sample if turn else ()  # the first turn warms up
    return [median(taken) for taken in times]


async def _rate(call: Call, rounds: int) -> float:
    async def caller() -> None:
        for _ in range(rounds):
            await call()

    began = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return CALLERS * rounds / (time.perf_counter() - began)


def _latencies(what: str, python: float, http: float, restate: float) -> list[Figure]:
    return [
        Figure(f"{what}, one at a time, by the Python client: median", python, "ms"),
        Figure("The same through `perdure serve`, by aiohttp", http, "ms"),
        Figure("What HTTP adds", http - python, "ms", at_most=1),
        Figure("The same through Restate's ingress, by aiohttp", restate, "ms"),
        Figure("Restate's time over that of `perdure serve`", restate / http, "times"),
    ]


async def _measure(quick: bool) -> list[Figure]:
    rounds, each = (100, 5) if quick else (2000, 100)
    async with AsyncExitStack() as stack:
        python, restate = await _started(stack, Perdure), await _started(stack, Restate)
        http = await stack.enter_async_context(over_http(python))
        ways = (python, http, restate)
        tasks = [partial(way.task, "sequence", steps=1) for way in ways]
        messages = [partial(way.add, f"key-{n}") for n, way in enumerate(ways)]
        for calls in (tasks, messages):
            first, *others = [await call() for call in calls]
            expect("the results of the other ways", others, [first, first])
        figures = _latencies("A task of one step", *await _medians([*tasks], rounds))
        figures += _latencies("A message to an actor", *await _medians([*messages], rounds))
        used = cpu_seconds(http.pid)
        ours = await _rate(tasks[1], each)
        used = (cpu_seconds(http.pid) - used) / (CALLERS * each)
        theirs = await _rate(tasks[2], each)
    return [
        *figures,
        Figure(f"Such tasks from {CALLERS} callers, through `perdure serve`", ours, "a second"),
        Figure("The CPU time of `perdure serve` for each", 1000 * used, "ms"),
        Figure("The same tasks through Restate's ingress", theirs, "a second"),
        Figure("The rate of `perdure serve` over Restate's", ours / theirs, "times"),
    ]


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(_measure(quick))
