"""Dormant actors."""

import uvloop

from benchmarks.features import Figure
from benchmarks.features._program import Counter, app, objects
from benchmarks.features._rig import Rig, median_ms, new_rig
from benchmarks.processes import until
from benchmarks.redis_server import stored_bytes
from benchmarks.workloads import expect, repeat

WAKINGS = 101


async def populate(rig: Rig, first: int, end: int) -> None:
    """Give each actor one message, and wait until the worker has let them all go."""

    async def create(number: int) -> None:
        expect("a new actor's count", await Counter.ref(f"key-{first + number}").add(), 1)

    async def released() -> bool:
        return not any([await rig.redis.xlen(key) for key in queues])

    queues = [key async for key in rig.redis.scan_iter("*q:default", count=100_000)]
    expect("whether there is a queue", bool(queues), True)
    await repeat(end - first, create)
    await until(released, "the actors to be released", every=0.1)


async def waking_ms(first: int) -> float:
    numbers = iter(range(first, first + WAKINGS))

    async def wake() -> None:
        expect("a woken actor's count", await Counter.ref(f"key-{next(numbers)}").add(), 2)

    return await median_ms(wake, WAKINGS)


async def measure_all(few: int) -> list[Figure]:
    many, figures = 10 * few, []
    async with new_rig() as rig:
        empty, held = await stored_bytes(rig.redis), []
        for first, end in ((0, few), (few, many)):
            await populate(rig, first, end)
            held.append((await objects(), rig.worker.memory_info().rss))
            each = (await stored_bytes(rig.redis) - empty) / end
            what = f"Server memory for each of {end:,} actors, with the finished run that made it"
            figures.append(Figure(what, each, "bytes", at_most=2048))
            what = f"Call one of them; median of {WAKINGS}"
            figures.append(Figure(what, await waking_ms(first), "ms", at_most=10))
        expect("the last actor's count", (await app.state(Counter, f"key-{many - 1}")).count, 1)
    blocks, resident = ((late - early) / (many - few) for early, late in zip(*held, strict=True))
    what = f"Blocks of Python's heap that the worker keeps for each actor after the first {few:,}"
    return [
        *figures,
        Figure(what, blocks, "blocks", at_most=0.1),
        Figure("Change in its resident memory for each of those", resident, "bytes"),
    ]


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(500 if quick else 100_000))
