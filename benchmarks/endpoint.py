"""A model provider on loopback, in a process of its own: `python -m benchmarks.endpoint PORT`.

It shares the machine with what is measured, so it speaks just enough HTTP, and makes an answer's
events before any is due. Streams wait for `/go`, so that all agents and readers are there first.
"""

import asyncio
import json
import os
import re
import resource
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.apps.tokens import TOKENS_A_SECOND, endpoint_address, tokens_of
from benchmarks.apps.work import RESULT_CHARS, prose
from benchmarks.processes import HOST, Process, free_ports

TURNS = 10
FINAL_ANSWER = prose(TURNS)
# Real agents are not in step, so each token's period is cut into ticks, and a stream has its own.
TICKS = 20
TICK_SECONDS = 1 / TOKENS_A_SECOND / TICKS
_ENVELOPE = {"id": "chatcmpl-bench", "created": 1700000000, "model": "gpt-4o"}


def _completion(turn: int) -> dict[str, Any]:
    """Each turn but the last says a sentence or two and calls a tool."""
    message: dict[str, Any] = {"role": "assistant", "content": FINAL_ANSWER}
    if calls_tool := turn < TURNS - 1:
        name, arguments = ("read", {"page": turn}) if turn % 2 else ("search", {"query": "loops"})
        function = {"name": name, "arguments": json.dumps(arguments)}
        message["content"] = prose(turn, RESULT_CHARS)
        message["tool_calls"] = [{"id": f"call_{turn}", "type": "function", "function": function}]
    reason, read = "tool_calls" if calls_tool else "stop", 300 * (turn + 1)
    return _ENVELOPE | {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": read, "completion_tokens": 60, "total_tokens": read + 60},
    }


class _Stream:
    def __init__(self, transport: asyncio.Transport, seed: int, count: int) -> None:
        self.transport, self.seed = transport, seed
        self.events = [_event(token) for token in reversed(tokens_of(seed, count))]
        self.sent: list[float] = []


@cache
def _event(token: str) -> bytes:
    choice = {"index": 0, "delta": {"content": token}, "finish_reason": None}
    chunk = _ENVELOPE | {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


class _Provider:
    def __init__(self) -> None:
        self.waiting: list[_Stream] = []
        self.sent: dict[int, list[float]] = {}
        """For each stream of the last `/go`, when each of its tokens was sent."""
        self.completions = 0

    async def stream_all(self, spread: float) -> None:
        """Start the waiting streams over `spread` seconds, and send all their tokens."""
        streams, self.waiting = self.waiting, []
        self.sent = {stream.seed: stream.sent for stream in streams}
        periods = round(spread * TOKENS_A_SECOND)
        due: dict[int, list[_Stream]] = {}
        for index, stream in enumerate(streams):
            tick = index * periods // len(streams) * TICKS + index * 7 % TICKS
            due.setdefault(tick, []).append(stream)
        start, tick = time.monotonic(), 0
        while due:
            if tick in due:
                await asyncio.sleep(start + tick * TICK_SECONDS - time.monotonic())
                if unfinished := _send_tokens(due.pop(tick)):
                    due.setdefault(tick + TICKS, []).extend(unfinished)
            tick += 1

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                writer.write(await self._respond(head.split()[1], body, writer.transport))
        writer.close()

    async def _respond(self, path: str, body: bytes, transport: Any) -> bytes:
        value: object
        match path.split("/")[1:]:
            case ["tokens", seed, count]:
                self.waiting.append(_Stream(transport, int(seed), int(count)))
                return _head("text/event-stream", "connection: close")
            case ["v1", "chat", "completions"]:
                self.completions += 1
                value = _completion(body.count(b'"tool_call_id"'))
            case ["go", spread]:
                await self.stream_all(float(spread))
                value = None
            case ["sent"]:
                value = [self.sent[seed] for seed in sorted(self.sent)]
            case ["waiting"]:
                value = len(self.waiting)
            case ["completions"]:
                value = self.completions
            case _:
                raise ValueError(f"the endpoint has no {path}")
        content = json.dumps(value).encode()
        return _head("application/json", f"content-length: {len(content)}") + content


def _head(kind: str, framing: str) -> bytes:
    return f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\n{framing}\r\n\r\n".encode()


def _send_tokens(streams: list[_Stream]) -> list[_Stream]:
    """Send the next token of each stream, and return the streams that have more."""
    now = time.monotonic()
    for stream in streams:
        stream.sent.append(now)
        stream.transport.write(stream.events.pop())
        if not stream.events:
            stream.transport.write(b"data: [DONE]\n\n")
    return [stream for stream in streams if stream.events]


async def _main(port: int) -> None:
    server = await asyncio.start_server(_Provider().serve, HOST, port, backlog=4096)
    print("ready", flush=True)
    await server.serve_forever()


@asynccontextmanager
async def running(folder: Path) -> AsyncIterator[None]:
    """Start the endpoint. This process, and those started from it, find it in the environment."""
    # Each streaming agent has a socket here and one in the worker.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    (port,) = free_ports(1)
    process = Process(folder / "endpoint.log", sys.executable, "-m", __name__, str(port))
    try:
        await process.prints("ready")
        os.environ.update(BENCH_ENDPOINT=f"{HOST}:{port}", NO_PROXY=HOST, no_proxy=HOST)
        yield
    finally:
        process.kill()


async def ask(path: str) -> Any:
    reader, writer = await asyncio.open_connection(*endpoint_address())
    try:
        writer.write(f"GET /{path} HTTP/1.1\r\nhost: bench\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        return json.loads(await reader.readexactly(int(head.split()[-1])))
    finally:
        writer.close()


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
