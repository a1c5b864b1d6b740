"""Stand-ins for all that the agent talks to: a model, an MCP server, a bank and a courier."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastmcp import FastMCP

orders = FastMCP("orders")
mcp = orders.http_app(path="/mcp", stateless_http=True)
world = FastAPI(lifespan=mcp.lifespan)
refunds: list[dict[str, Any]] = []
pickups: dict[str, dict[str, Any]] = {}
#: While this is clear, the model stops after its first word.
speaking = asyncio.Event()
speaking.set()


@orders.tool
def look_up(order: str) -> str:
    """Say what became of an order."""
    return f"{order} was shipped"


@world.post("/refunds")
async def pay_back(refund: dict[str, Any]) -> str:
    refunds.append(refund)  # this bank takes no idempotency key
    return "refunded"


@world.post("/pickups")
async def book(pickup: dict[str, Any]) -> None:
    pickups[pickup["key"]] = pickup


@world.post("/v1/chat/completions")
async def complete(request: dict[str, Any]) -> StreamingResponse:
    return StreamingResponse(stream(request["messages"]), media_type="text/event-stream")


def script(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Call a tool if the user writes `/tool {arguments}`, and otherwise repeat what came last."""
    last = messages[-1]["content"]
    if isinstance(last, list):
        last = last[0]["text"]
    if last.startswith("/"):
        name, _, arguments = last[1:].partition(" ")
        call = {"name": name, "arguments": arguments}
        return [{"tool_calls": [{"index": 0, "id": secrets.token_hex(4), "function": call}]}]
    images = json.dumps(messages).count("data:image/png;base64,iVBOR")
    opening = "Gladly:" if "kind" in str(messages[0]["content"]) else "Noted:"
    return [{"content": f"{word} "} for word in f"{opening} {last} ({images} images)".split()]


async def stream(messages: list[dict[str, Any]]) -> AsyncIterator[str]:
    def chunk(**fields: Any) -> str:
        head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
        return f"data: {json.dumps(head | fields)}\n\n"

    for delta in script(messages):
        yield chunk(choices=[{"index": 0, "delta": delta}])
        if "content" in delta:
            await speaking.wait()
    usage = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
    yield chunk(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}], usage=usage)
    yield "data: [DONE]\n\n"


world.mount("/", mcp)
