"""A streamed answer: its tokens, and how an agent receives them on every system."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator

from benchmarks.apps import work

TOKENS_A_SECOND = 50
# As a tokenizer cuts English: a short word with its space, a piece of a long one, or punctuation.
_TOKEN = re.compile(r" ?(?:[A-Za-z]{1,7}|\d{1,3}|[^A-Za-z\d ]{1,3})| ")


def tokens_of(seed: int, count: int) -> list[str]:
    return _TOKEN.findall(work.prose(seed, 8 * count))[:count]


def endpoint_address() -> tuple[str, int]:
    host, port = os.environ["BENCH_ENDPOINT"].split(":")
    return host, int(port)


async def receive(seed: int, count: int) -> AsyncIterator[str]:
    """The least that a client of server-sent events does. A provider's SDK does far more."""
    work.tally["steps"] += 1
    reader, writer = await asyncio.open_connection(*endpoint_address())
    try:
        writer.write(f"GET /tokens/{seed}/{count} HTTP/1.1\r\nhost: bench\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        while (event := await reader.readuntil(b"\n\n")) != b"data: [DONE]\n\n":
            yield json.loads(event[6:].decode())["choices"][0]["delta"]["content"]
    finally:
        writer.close()
