"""W9: agents that each receive an answer token by token, and stream it on."""

import asyncio
import time
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from statistics import quantiles

from benchmarks import endpoint
from benchmarks.apps.tokens import TOKENS_A_SECOND, tokens_of
from benchmarks.processes import until
from benchmarks.systems.bare import bare_beside
from benchmarks.systems.base import System
from benchmarks.workloads import Figures, Size, executing, expect

CROWDS = (10, 25, 50, 75, 100, 150, 250, 375, 500, 750, 1000, 1250, 1500, 2000)
LIMIT_MS = 150
#: The answers start over this part of the time that one lasts.
SPREAD = 0.25


def _text(seed: int, tokens: int) -> str:
    return "".join(tokens_of(seed, tokens))


async def _start(system: System, agents: int, tokens: int) -> None:
    async def all_wait() -> bool:
        return bool(await endpoint.ask("waiting") == agents)

    await system.start_answers(agents, tokens)
    await until(all_wait, "every agent to reach the endpoint", every=0.05)


async def _send(tokens: int) -> None:
    await endpoint.ask(f"go/{SPREAD * tokens / TOKENS_A_SECOND}")


async def stream_unread(system: System, agents: int, tokens: int) -> None:
    """Nothing waits for an agent, even for its result, until the last token has been sent."""
    wanted = [len(_text(seed, tokens)) for seed in range(agents)]
    async with executing(system, lambda: agents):
        await _start(system, agents, tokens)
        await _send(tokens)
        expect("lengths of the answers", await system.answer_lengths(), wanted)


async def _cpu_of_a_token(system: System, agents: int, tokens: int) -> list[float]:
    """Microseconds, in the worker and in the server."""
    before = system.cpu_seconds()
    await stream_unread(system, agents, tokens)
    used = zip(before, system.cpu_seconds(), strict=True)
    return [(end - start) / (agents * tokens) * 1e6 for start, end in used]


async def cost(system: System, size: Size) -> Figures:
    agents = size.agents or system.streaming_agents
    async with bare_beside(system) as bare:
        await stream_unread(bare, 5, 3)
        receiving, _ = await _cpu_of_a_token(bare, agents, size.tokens)
    await stream_unread(system, 5, 3)
    async with system.logging() as log_size:
        before = await log_size()
        worker, server = await _cpu_of_a_token(system, agents, size.tokens)
        logged = await log_size() - before
    texts = [_text(seed, size.tokens) for seed in range(agents)]
    for seed in range(0, agents, 10):
        read = "".join([text async for text in system.read_answer(seed)])
        expect(f"the text that agent {seed} streamed", read, texts[seed])
    return {
        "W9a": (worker + server) / receiving,
        "W9b": logged / len("".join(texts).encode()),
        "Agents at once": agents,
        "CPU for each token in the worker, receiving included, µs": worker,
        "In the server, µs": server,
        "In a process that only receives, µs": receiving,
    }


@dataclass(frozen=True)
class Trial:
    """So many agents, each with a reader in this process."""

    agents: int
    p99_ms: float
    pace: float
    """The rate at which the endpoint sent tokens, as a part of the rate that it should have."""
    shares: list[float]
    """Percent of a core: worker, server, readers."""

    @property
    def holds(self) -> bool:
        return self.p99_ms <= LIMIT_MS and self.pace >= 0.95

    def __str__(self) -> str:
        worker, server, readers = self.shares
        return (
            f"{self.agents} agents: p99 {self.p99_ms:.0f} ms at {self.pace:.0%} of the pace; "
            f"CPU of worker {worker:.0f}%, server {server:.0f}%, readers {readers:.0f}%"
        )


async def _read(system: System, seed: int) -> tuple[list[str], list[float]]:
    chunks, times = [], []
    async for chunk in system.read_answer(seed):
        chunks.append(chunk)
        times.append(time.monotonic())
    return chunks, times


async def _shares(system: System, tokens: int) -> list[float]:
    """Taken while every agent streams."""
    lasts = tokens / TOKENS_A_SECOND
    await asyncio.sleep(SPREAD * lasts)
    before, start = (*system.cpu_seconds(), time.process_time()), time.monotonic()
    await asyncio.sleep((1 - SPREAD) * lasts)
    after, elapsed = (*system.cpu_seconds(), time.process_time()), time.monotonic() - start
    return [100 * (end - begin) / elapsed for begin, end in zip(before, after, strict=True)]


async def stream_read(system: System, agents: int, tokens: int) -> Trial:
    async with executing(system, lambda: agents), asyncio.TaskGroup() as group:
        await _start(system, agents, tokens)
        readers = [group.create_task(_read(system, seed)) for seed in range(agents)]
        await asyncio.sleep(0.1 + agents / 2000)  # no system says when a reader has subscribed
        shares = group.create_task(_shares(system, tokens))
        await _send(tokens)
    lengths, sent = await system.answer_lengths(), await endpoint.ask("sent")
    # Answers end closer together here than they would in a steady load, so their ends are left out.
    first_end = min(times[-1] for times in sent)
    delays = []
    for seed, reader in enumerate(readers):
        (chunks, arrivals), parts = reader.result(), tokens_of(seed, tokens)
        expect(f"the text that agent {seed} streamed", "".join(chunks), "".join(parts))
        expect(f"the length of agent {seed}'s answer", lengths[seed], len("".join(parts)))
        read = list(accumulate(map(len, chunks)))
        for end, at in zip(accumulate(map(len, parts)), sent[seed], strict=True):
            if at <= first_end:
                delays.append(arrivals[bisect_left(read, end)] - at)
    pace = agents * (tokens - 1) / TOKENS_A_SECOND / sum(times[-1] - times[0] for times in sent)
    return Trial(agents, 1000 * quantiles(delays, n=100)[-1], pace, shares.result())


async def capacity(system: System, size: Size) -> Figures:
    """Try larger crowds while they hold the limit, or smaller ones until one does."""
    await stream_read(system, 2, 3)
    crowds = (size.agents,) if size.agents else CROWDS
    index = 0 if size.agents else crowds.index(2 * system.streaming_agents)
    trials: dict[int, Trial] = {}
    while 0 <= index < len(crowds) and index not in trials:
        trial = trials[index] = await stream_read(system, crowds[index], size.tokens)
        print(f"  {trial}", flush=True)
        index += 1 if trial.holds else -1
    best = trials[max((at for at in trials if trials[at].holds), default=min(trials))]
    worker, server, readers = best.shares
    return {
        "W9c": best.agents if best.holds else 0,
        "From token to reader at that load, p99 ms": best.p99_ms,
        "CPU of the worker, % of a core": worker,
        "Of the server": server,
        "Of the readers' process": readers,
    }
