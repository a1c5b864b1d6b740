"""An operations agent that serves many customers. Each customer is a project."""

import asyncio
import os

import httpx
from pydantic_ai import Agent, BinaryContent, ModelRetry
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from perdure import (
    Actor,
    App,
    ConfigError,
    Retry,
    current_run,
    current_step,
    handler,
    set_price,
    step,
    tag,
    wait_signal,
)
from perdure.http import webhook_url
from perdure.pydantic_ai import Durability, run_turn

WORLD = f"http://127.0.0.1:{os.environ.get('PORT', 8700)}"
#: A deploy may change this: instructions are no part of a recorded request's identity.
INSTRUCTIONS = os.environ.get("INSTRUCTIONS", "Be curt.")

app = App("operations", hot=0.2)  # so short that the story's data reaches the history store
set_price("scripted", input=2, output=8)
model = OpenAIChatModel("scripted", provider=OpenAIProvider(f"{WORLD}/v1", api_key="unused"))
operator = Agent(
    model,
    name="operator",
    instructions=INSTRUCTIONS,
    toolsets=[MCPToolset(f"{WORLD}/mcp", id="orders")],
    capabilities=[Durability(stream=True)],
)
analyst = Agent(model, name="analyst", capabilities=[Durability(stream=True)])


async def post(path: str, **body: str | int) -> str:
    async with httpx.AsyncClient(base_url=WORLD) as http:
        return (await http.post(path, json=body)).raise_for_status().text


@operator.tool_plain(requires_approval=True, metadata={"perdure": {"at_most_once": True}})
async def refund(order: str, cents: int) -> str:
    """Pay an order back."""
    return await post("/refunds", order=order, cents=cents)


@app.task
async def analyse(question: str) -> str:
    return (await analyst.run(question)).output


@operator.tool_plain(durable=False)
async def investigate(order: str) -> list[str]:
    """Have one analyst look at the stock, and another at the shipping."""
    tag(order=order)
    return await asyncio.gather(analyse(f"Stock of {order}?"), analyse(f"Shipping of {order}?"))


@step(retry=Retry(attempts=5))
async def book_courier(order: str, callback: str) -> None:
    await post("/pickups", order=order, callback=callback, key=current_step().idempotency_key)


@operator.tool_plain(durable=False)
async def collect(order: str) -> str:
    """Have a courier collect an order, and wait until it has."""
    tag(order=order)
    await book_courier(order, await webhook_url("collected"))
    return (await wait_signal("collected"))["parcel"]


@app.task
async def report(topic: str) -> str:
    return await analyse(f"Report on {topic}")


@operator.tool_plain
async def schedule_report(topic: str, cron: str) -> str:
    """Have a report on a topic written at the times of a cron expression."""
    try:
        await app.set_schedule(f"{current_run().project}/{topic}", report, cron, args=(topic,))
    except ConfigError as error:
        raise ModelRetry(str(error)) from error
    return "scheduled"


@app.actor
class Chat(Actor):
    history: list[ModelMessage] = []

    @handler(on_failure="keep")
    async def say(self, text: str, png: bytes | None = None) -> str:
        prompt = [text, BinaryContent(png, media_type="image/png")] if png else text
        return (await run_turn(operator, prompt, self.history)).output
