"""What the steps do on every system, and counts that no system keeps for itself."""

import asyncio
import os
import time
import zlib
from collections import Counter
from pydoc_data.topics import topics

# Python's own manual: real prose and code, on every machine.
_PROSE = " ".join(" ".join(topics.values()).split())
MESSAGE_CHARS = 1025
RESULT_CHARS = 200

WORKLOAD = os.environ.get("BENCH_WORKLOAD", "")
"""The workload that this worker was started for."""

tally: Counter[str] = Counter()
"""What this process has executed: step bodies, and entries into the waiting run."""


def prose(seed: int, chars: int = MESSAGE_CHARS) -> str:
    start = seed * 7919 % (len(_PROSE) - chars)
    return _PROSE[start : start + chars]


async def produce(index: int) -> str:
    tally["steps"] += 1
    return prose(index, RESULT_CHARS)


async def fetch(index: int) -> str:
    """The same after a wait on the event loop, as in every step that does I/O."""
    await asyncio.sleep(0.001)
    tally["steps"] += 1
    return prose(index, RESULT_CHARS)


def reply_to(text: str) -> str:
    return prose(zlib.crc32(text.encode()))


async def answer(text: str) -> str:
    tally["steps"] += 1
    return reply_to(text)


async def leave_trace(path: str, index: int) -> int:
    """Log which worker ran this step and when, then last long enough to be killed in."""
    with open(path, "a") as log:
        print(os.getpgrp(), index, time.time(), file=log)
    await asyncio.sleep(0.005)
    return index
