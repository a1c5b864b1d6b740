"""The history store, on SQLite."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from statistics import median

import uvloop

from benchmarks.features import Figure, _archivist
from benchmarks.features._archivist import Chat, app, mirror, nothing, parent, peak_memory
from benchmarks.features._rig import Rig, elapsed_ms
from benchmarks.processes import SCRIPTS, BenchmarkError, until
from benchmarks.redis_server import new_server, stored_bytes
from benchmarks.workloads import repeat
from perdure_streams.protocol.limits import MIB


def measure(quick: bool) -> list[Figure]:
    async def everything() -> list[Figure]:
        return [
            *await stubs(1000 if quick else 20_000),
            *await cold_actor(5 if quick else 31),
            *await large_values(4 if quick else 127),
        ]

    return uvloop.run(everything())


@asynccontextmanager
async def new_rig() -> AsyncIterator[Rig]:
    async with new_server() as (redis, folder):
        os.environ["PERDURE_HISTORY_URL"] = f"sqlite:///{folder}/history.sqlite"
        with ExitStack() as processes:
            rig = Rig(redis, folder, processes)
            async with app:
                await rig.start(SCRIPTS / "perdure", "worker", f"{_archivist.__name__}:app")
                yield rig


async def all_moved(rig: Rig) -> None:
    async def has_no_streams() -> bool:
        async for _ in rig.redis.scan_iter(f"{app.name}:*:s:[^p]*", count=10_000):
            return False
        return True

    await until(has_no_streams, "everything to move", every=0.2)


async def stubs(count: int) -> list[Figure]:
    async def cost(call: Callable[[int], Awaitable[object]]) -> float:
        async with new_rig() as rig:
            # The server keeps scripts and statistics for good.
            await repeat(500, lambda _: parent())
            await all_moved(rig)
            before = await stored_bytes(rig.redis)
            await repeat(count, call)
            await all_moved(rig)
            await asyncio.sleep(3)  # it shrinks its buffers and tables when it is idle
            return (await stored_bytes(rig.redis) - before) / count

    actor = await cost(lambda n: Chat.ref(f"customer-{n:06}").say("hello"))
    given = await cost(lambda n: nothing.options(id=f"order-{n:06}")())
    tree = await cost(lambda _: parent())
    return [
        Figure(f"Server memory for each of {count:,} cold actors", actor, "bytes", at_most=250),
        Figure("The same for a task whose id was given", given, "bytes", at_most=250),
        Figure("The same for a task and its child, with no ids given", tree, "bytes", at_most=10),
    ]


async def cold_actor(rounds: int) -> list[Figure]:
    async with new_rig() as rig:
        for number in range(rounds + 1):
            await Chat.ref(str(number)).fill(1000)
        await all_moved(rig)
        times = [await elapsed_ms(Chat.ref(str(n)).say("hello")) for n in range(rounds + 1)]
    what = f"Call a cold actor with 1 MB of state; median of {rounds}"
    return [Figure(what, median(times[1:]), "ms", at_most=30)]


async def large_values(size: int) -> list[Figure]:
    data = random.Random(1).randbytes(size * MIB)
    async with new_rig() as rig:
        began = time.monotonic()
        if await mirror(data) != data:
            raise BenchmarkError("the value came back changed")
        mirrored, for_value = time.monotonic(), await peak_memory()
        for _ in range(4):
            await Chat.ref("files").attach(data)
        await all_moved(rig)
        moved = time.monotonic()
        if await Chat.ref("files").attach(b"") != 4 * len(data):
            raise BenchmarkError("the state has another size")
        loaded, for_state = time.monotonic(), await peak_memory()
        received = (await rig.redis.info("stats"))["total_net_input_bytes"]
    return [
        Figure(f"Call a task that returns its argument, of {size} MiB", mirrored - began, "s"),
        Figure("Its worker's peak memory", for_value / MIB, "MiB"),
        Figure(f"Call a cold actor with {4 * size} MiB of state", loaded - moved, "s"),
        Figure("Its worker's peak memory, from when that state was built", for_state / MIB, "MiB"),
        Figure("All that the server was sent for those and for that state", received / MIB, "MiB"),
    ]
