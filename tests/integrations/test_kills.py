"""Agents in real processes that are killed, against an endpoint that counts requests."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations.replays import of_kind, shown_text, until_event
from tests.support.model_server import HANG, TOKENS
from tests.support.processes import until

TOOLS = """
async def quick(item: int) -> str:
    note(f"quick {item}")
    return f"quick {item}"

def slow(item: int) -> str:
    note(f"slow {item}")
    if os.environ.get("STUCK"):
        time.sleep(600)
    return f"slow {item}"
"""

PYDANTIC_AI = """
from pydantic_ai import Agent
from perdure.pydantic_ai import Durability

agent = Agent(
    "openai-chat:gpt-4o", name="agent", tools=[quick, slow], capabilities=[Durability(stream=True)]
)

@app.task
async def answer(prompt: str) -> str:
    return (await agent.run(prompt)).output
"""

OPENAI_AGENTS = """
from agents import Agent, function_tool
from perdure.openai_agents import DurableRunner

agent = Agent(name="agent", model="gpt-4o", tools=[function_tool(quick), function_tool(slow)])

@app.task
async def answer(prompt: str) -> str:
    return (await DurableRunner(stream=True).run(agent, prompt)).final_output
"""

LANGGRAPH = """
from langchain.agents import create_agent
from perdure.langgraph import durable

quick.__doc__ = slow.__doc__ = "A tool."
agent = durable(create_agent("openai:gpt-4o", [quick, slow]), "agent", stream=True)

@app.task
async def answer(prompt: str) -> str:
    return (await agent.ainvoke({"messages": [("user", prompt)]}))["messages"][-1].content
"""


def hanging_once(model, calls):
    """Calls tools in parallel, and then answers; the first time, only halfway."""

    def script(request):
        if not request.results:
            return calls
        if len(model.requests) == 2:
            return ("Half an answer, ", "and then ", HANG)
        return ("From ", ", ".join(request.results))

    return script


@pytest.mark.parametrize(
    "source",
    [PYDANTIC_AI, OPENAI_AGENTS, pytest.param(LANGGRAPH, marks=pytest.mark.slow)],
    ids=["pydantic-ai", "openai", "langgraph"],
)
async def test_killed_among_parallel_tools_and_again_in_mid_answer(fleet, model, source):
    calls = [("quick", {"item": 1}), ("slow", {"item": 2}), ("quick", {"item": 3})]
    model.script = hanging_once(model, calls)
    code = fleet.deploy(TOOLS + source)
    async with code.app:
        worker = fleet.start(STUCK="1", PYTHONHASHSEED="1")
        run = await code.answer.spawn("go")
        for item in ("quick 1", "quick 3"):
            await until_event(
                run, lambda e, item=item: e.name == "agent.tool.quick" and item in str(e.data)
            )
        await until(lambda: "slow 2" in fleet.notes())
        worker.crash()

        worker = fleet.start(PYTHONHASHSEED="2")
        await until_event(run, lambda event: event.kind == "chunk")
        worker.crash()

        fleet.start(PYTHONHASHSEED="3")
        assert await run.result() == "From quick 1, slow 2, quick 3"
        assert await shown_text(run) == "From quick 1, slow 2, quick 3"
        assert len(await of_kind(run, "reset")) == 1
        assert (await run.status()).usage.tokens == 2 * TOKENS
    # Only what was in flight at a kill happened twice.
    assert model.turns() == [0, 3, 3]
    assert sorted(fleet.notes()) == ["quick 1", "quick 3", "slow 2", "slow 2"]


@pytest.mark.slow
def test_the_tool_loop_carries_on_after_a_kill(server, seal_key, model, tmp_path):
    model.script = hanging_once(model, [("get_weather", {"city": c}) for c in ("Oslo", "Quito")])
    command = [sys.executable, Path(__file__).parents[2] / "examples" / "tool_loop.py"]
    options = {"env": os.environ | {"PERDURE_URL": server.url}, "cwd": tmp_path, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as first:
        try:
            shown = ""
            while "Half" not in shown:
                shown += (letter := first.stdout.read(1))
                assert letter, shown
        finally:
            first.send_signal(signal.SIGKILL)
    shown = subprocess.check_output(command, timeout=60, **options)
    answer = "From It is 14 degrees in Oslo., It is 15 degrees in Quito."
    assert shown.endswith(f"asking again]\n{answer}\n({2 * TOKENS} tokens)\n")
    assert model.turns() == [0, 2, 2]


STREAMED_WITH_A_SESSION = """
import openai
from agents import Agent, OpenAIChatCompletionsModel, SQLiteSession, function_tool
from perdure.openai_agents import DurableRunner

model = OpenAIChatCompletionsModel("gpt-4o", openai.AsyncOpenAI())
agent = Agent(name="agent", model=model, tools=[function_tool(quick)])

@app.task
async def answer(path: str) -> list[str]:
    session = SQLiteSession("ann", path)
    result = DurableRunner().run_streamed(agent, "go", session=session)
    events = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
    text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    return [text, *[item.get("role") or item["type"] for item in await session.get_items()]]
"""


@pytest.mark.slow
async def test_a_streamed_run_with_a_session_is_killed_in_mid_answer(fleet, model, tmp_path):
    model.script = hanging_once(model, [("quick", {"item": 1})])
    code = fleet.deploy(TOOLS + STREAMED_WITH_A_SESSION)
    async with code.app:
        worker = fleet.start()
        run = await code.answer.spawn(str(tmp_path / "chat.db"))
        await until_event(run, lambda event: event.kind == "chunk")
        worker.crash()
        fleet.start()
        history = ["user", "function_call", "function_call_output", "assistant"]
        assert await run.result() == ["From quick 1", *history]
        assert (await run.status()).usage.tokens == 2 * TOKENS
    assert model.turns() == [0, 1, 1] and fleet.notes() == ["quick 1"]
    assert model.requests[1].body == model.requests[2].body
