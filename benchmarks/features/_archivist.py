"""The program of the history store's benchmarks."""

import random
import resource
import sys
from functools import cache
from pydoc_data.topics import topics

from perdure import Actor, App, current_step, handler, step

app = App("history", hot=1)

ANSWERS, ANSWER_CHARS, CHUNK_CHARS = 30, 4000, 500


@cache
def _prose() -> str:
    return " ".join("".join(topics.values()).encode("ascii", "ignore").decode().split())


def text(seed: object, size: int) -> str:
    """Passages of Python's reference, so that it compresses as prose does."""
    rng, prose = random.Random(str(seed)), _prose()
    starts = (rng.randrange(len(prose) - CHUNK_CHARS) for _ in range(-(-size // CHUNK_CHARS)))
    return "".join(prose[start : start + CHUNK_CHARS] for start in starts)[:size]


@step
async def answer(run: int, turn: int) -> str:
    said = text((run, turn), ANSWER_CHARS)
    for at in range(0, len(said), CHUNK_CHARS):
        current_step().stream(said[at : at + CHUNK_CHARS])
    current_step().usage(1000, 1000)
    return said


@app.task
async def agent(run: int) -> int:
    return sum([len(await answer(run, turn)) for turn in range(ANSWERS)])


@app.task
async def nothing() -> None:
    pass


@app.task
async def parent() -> None:
    await nothing()


@app.task
async def mirror(data: bytes) -> bytes:
    return data


@step
async def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@app.task
async def peak_memory() -> int:
    return await _peak()


@app.actor
class Chat(Actor):
    messages: list[str] = []
    files: list[bytes] = []

    @handler
    async def fill(self, count: int) -> None:
        self.messages += [text((self.key, n), 1000) for n in range(count)]

    @handler
    async def say(self, message: str) -> int:
        self.messages.append(message)
        return len(self.messages)

    @handler
    async def attach(self, file: bytes) -> int:
        self.files.append(file)
        return sum(map(len, self.files))
