"""A chat in an actor remembers what a turn did before it broke."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.messages import AnyMessage

from perdure import Actor, handler
from perdure.integrations.common.tool_calls import UNFINISHED
from perdure.langgraph import durable, run_turn
from tests.integrations.langgraph.graphs import find, llm


@pytest.mark.parametrize("ending", ["failure", "cancel"])
async def test_a_broken_turn_keeps_its_finished_calls(app, model, ending):
    go_on = asyncio.Event()

    @tool
    async def slow(item: str) -> str:
        """Never gives a result."""
        await go_on.wait()
        raise LookupError(item)

    agent = durable(create_agent(llm(), [find, slow]), "chat")

    @app.actor
    class Chat(Actor):
        history: list[AnyMessage] = []

        @handler(on_failure="keep")
        async def say(self, text: str) -> int:
            await run_turn(agent, text, self.history)
            return len(self.history)

    async with app.worker():
        run = await Chat.ref("ann").say.send("call find, slow")
        async for event in run.events():
            if (event.kind, event.name) == ("step", "chat.tool.find"):
                break
        await run.cancel() if ending == "cancel" else go_on.set()
        assert await Chat.ref("ann").say("well?") == 6
    told = [message["content"] for message in model.requests[-1].body["messages"]]
    assert told == ["call find, slow", None, "found x", UNFINISHED, "well?"]
