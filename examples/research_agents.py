"""200 supervised pydantic-ai sub-agents, under one budget and one rate limit.

    python examples/research_agents.py tides          # kill it midway, and give the command again
    python examples/research_agents.py moons 10000    # with a budget of tokens that runs out

It needs perdure's extra `pydantic-ai`, and no key. The model and its tool are stand-ins that add a
line to calls.log for each call, so that you can count them.
"""

import argparse
import asyncio
import logging
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai.usage import RequestUsage

from perdure import App, Budget, BudgetExceeded, Limit, Supervisor
from perdure.pydantic_ai import Durability

app = App("research-agents")

CALLS = Path("calls.log")
# If all began at once, a small budget would go on their first turns and buy no answer.
UNDER_WAY = 10


def log_call(line: str) -> None:
    with CALLS.open("a") as log:
        print(line, file=log)


async def stand_in(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Searches once, and then answers with what it found. Each request costs 100 tokens."""
    text = str(getattr(messages[-1].parts[-1], "content", ""))
    log_call(f"model {text}")
    await asyncio.sleep(0.1)
    part = ToolCallPart("search", {"query": text}) if len(messages) == 1 else TextPart(text)
    return ModelResponse([part], usage=RequestUsage(input_tokens=80, output_tokens=20))


provider = Limit("model", concurrency=10, rate=40, per=1)  # across all runs and workers
agent = Agent(
    FunctionModel(stand_in),  # or "openai:gpt-4o"
    name="researcher",
    instructions="Search, and answer in one sentence.",
    capabilities=[Durability(model_step={"limit": provider, "timeout": 60})],
)


@agent.tool_plain
async def search(query: str) -> str:
    """Look something up."""
    first_try = f"search {query}\n" not in CALLS.read_text()
    log_call(f"search {query}")
    if first_try and query.endswith("7"):  # one sub-agent in ten fails once
        raise ConnectionError("The search service is down")
    return f"Facts about {query}"


class Report(BaseModel):
    findings: list[str] = []
    over_budget: int = 0
    restarts: int = 0


@app.task
async def investigate(question: str) -> str:
    """A sub-agent. A restart keeps its model calls, and tries only the failed search again."""
    return (await agent.run(question)).output


@app.task
async def research(topic: str, width: int) -> Report:
    report, under_way = Report(), asyncio.Semaphore(UNDER_WAY)

    async def look_into(question: str) -> None:
        async with under_way:
            child = await sup.spawn(investigate, question)
            try:
                report.findings.append(await child.result())
            except BudgetExceeded:
                report.over_budget += 1
            report.restarts += child.restarts

    # With "skip", each child has its own allowance of restarts.
    async with Supervisor(max_restarts=3, on_exhausted="skip", shutdown="together") as sup:
        await asyncio.gather(*(look_into(f"{topic}, part {n}") for n in range(width)))
    return report


async def main(topic: str, tokens: int, width: int) -> None:
    # The same command joins the same run. A run keeps its budget, so another takes another id.
    call = research.options(id=f"{topic}-{tokens}-{width}", budget=Budget(tokens=tokens))
    async with app.worker():
        run = await call.spawn(topic, width)
        report = await run.result()
        print(f"{len(report.findings)} findings, {report.over_budget} stopped by the budget")
        print(f"{report.restarts} restarts, {(await run.status()).usage.tokens} tokens")


if __name__ == "__main__":
    logging.getLogger("perdure").setLevel(logging.ERROR)  # these failures are expected
    parser = argparse.ArgumentParser()
    parser.add_argument("topic", nargs="?", default="tides")
    parser.add_argument("tokens", nargs="?", type=int, default=100_000)
    parser.add_argument("--width", type=int, default=200, help="how many sub-agents")
    asyncio.run(main(**vars(parser.parse_args())))
