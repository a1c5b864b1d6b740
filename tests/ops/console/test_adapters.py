"""The same conversation is drawn the same, whichever framework had it."""

import json
import re

import openai
import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from perdure import record_http
from perdure.langgraph import durable
from tests.integrations.conftest import model, no_uploads  # noqa: F401 - fixtures
from tests.integrations.kits import MODEL, OpenAIAgents, PydanticAI

TOLD = "Be brief."


async def find(order: int) -> str:
    """Look up an order."""
    return "shipped"


def with_kit(kit):
    return lambda: kit(kit.tool(find), instructions=lambda: TOLD).run


def with_langgraph():
    agent = create_agent(ChatOpenAI(model=MODEL), [find], system_prompt=TOLD)
    graph = durable(agent, "agent")
    return lambda prompt: graph.ainvoke({"messages": [("user", prompt)]})


def with_http():
    client = openai.AsyncOpenAI()

    async def run(prompt):
        messages = [{"role": "system", "content": TOLD}, {"role": "user", "content": prompt}]
        with record_http():
            reply = await client.chat.completions.create(model=MODEL, messages=messages)
            (call,) = (said := reply.choices[0].message).tool_calls
            found = await find(**json.loads(call.function.arguments))
            messages += [said, {"role": "tool", "tool_call_id": call.id, "content": found}]
            await client.chat.completions.create(model=MODEL, messages=messages)

    return run


@pytest.mark.parametrize(
    "make", [with_kit(PydanticAI), with_kit(OpenAIAgents), with_langgraph, with_http]
)
async def test_a_transcript_has_each_message_once(app, web, model, make):  # noqa: F811
    model.script = lambda request: (
        "It is on its way." if request.results else [("find", {"order": 7})]
    )
    agent = make()

    @app.task
    async def answer() -> None:
        await agent("Where is it?")

    async with app.worker():
        await answer.options(id="a")()
    page = (await web.get("/transcript?id=a")).text
    roles = re.findall(r'class="message from-(\w+)"', page)
    assert roles == ["system", "user", "assistant", "tool", "assistant"]
    assert re.findall(r'class="said">(.*?)<', page) == [TOLD, "Where is it?", "It is on its way."]
    assert page.count("Calls find") == 1
