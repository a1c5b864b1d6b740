"""Many agent runs through a small Redis."""

import asyncio

import psutil
import uvloop

from benchmarks.features import Figure, _archivist
from benchmarks.features._archivist import agent, app
from benchmarks.features.history import all_moved, new_rig
from benchmarks.processes import BenchmarkError
from perdure_streams.store.operations import reading

MEMORY = 256 * 10**6
AGENTS_AT_ONCE = 100


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(volume(200 if quick else 100_000))


async def volume(count: int) -> list[Figure]:
    chars = _archivist.ANSWERS * _archivist.ANSWER_CHARS
    numbers = iter(range(count))

    async def caller() -> None:
        for number in numbers:
            if await agent(number) != chars:
                raise BenchmarkError("an agent's text has another length")

    async with new_rig() as rig:
        await rig.redis.config_set("maxmemory", MEMORY)
        first = await agent.spawn(-1)
        await asyncio.gather(*(caller() for _ in range(AGENTS_AT_ONCE)))
        await all_moved(rig)
        cpu = sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))
        peak = (await rig.redis.info("memory"))["used_memory_peak"]
        stored = sum(file.stat().st_size for file in rig.folder.glob("history.sqlite*"))
        runs = (await reading.counts(app.client.store))["agent", "done"].runs
        streamed = "".join([event.data async for event in first.events() if event.kind == "chunk"])
    if runs != count + 1 or len(streamed) != chars:
        raise BenchmarkError(f"{runs:,} runs are stored, the first with {len(streamed):,} chars")
    load = f"{count:,} agent runs of 30 streamed answers of 4 KB, through a server of 256 MB"
    return [
        Figure(f"{load}, with `hot=1`: CPU of worker and server", 1000 * cpu / runs, "ms a run"),
        Figure("The server's memory at its peak", peak / 10**6, "MB", at_most=MEMORY / 10**6),
        Figure("The database's size over that of the text", stored / (runs * chars), "", at_most=1),
    ]
