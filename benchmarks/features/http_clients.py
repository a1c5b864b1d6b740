"""HTTP clients.

The openai client asks a transport in this process that answers at once. The figures are this
process's CPU time, with the worker in it, less that of the same client outside a run.
"""

import json
from contextlib import nullcontext
from typing import Any

import httpx2
import openai
import uvloop

from benchmarks.apps import work
from benchmarks.features import Figure
from benchmarks.features._stored import stored_runs
from benchmarks.features.frameworks import HISTORIES, TEXT, Ask, compare
from perdure import App, record_http

MESSAGE = {"role": "assistant", "content": TEXT}
REPLY = {
    "id": "chat",
    "object": "chat.completion",
    "created": 1,
    "model": "gpt-4o",
    "choices": [{"index": 0, "finish_reason": "stop", "message": MESSAGE}],
    "usage": {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150},
}


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(_all(1 if quick else 7))


async def _all(rounds: int) -> list[Figure]:
    figures = []
    async with stored_runs(0) as connected:
        for length in HISTORIES:
            what = f"openai, a history of {length} messages"
            app = App(connected.name)
            figures += await compare(app, what, _openai(length), rounds, "`record_http`")
    return figures


def _openai(length: int) -> Ask:
    def answer(request: httpx2.Request) -> httpx2.Response:
        work.tally["requests"] += 1
        headers = {"content-type": "application/json"}
        return httpx2.Response(200, headers=headers, content=json.dumps(REPLY))

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
    client = openai.AsyncOpenAI(base_url="http://127.0.0.1", api_key="unused", http_client=http)
    messages: Any = [MESSAGE] * length

    async def ask(durable: bool) -> object:
        with record_http() if durable else nullcontext():
            return await client.chat.completions.create(model="gpt-4o", messages=messages)

    return ask
