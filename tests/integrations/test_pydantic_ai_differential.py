"""Each kind of pydantic-ai agent, run plainly and then durably with a crash at every step."""

import json
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from fastmcp import FastMCP
from pydantic import BaseModel, Field
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    ModelHTTPError,
    ModelRetry,
    NativeOutput,
    RunContext,
    ToolReturn,
)
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel

from perdure import App, testing
from perdure.pydantic_ai import Durability

MODEL = "openai-chat:gpt-4o"
IMAGE = BinaryContent(b"\x89PNG\xff", media_type="image/png")


class City(BaseModel):
    name: str
    founded: date = Field(date(1040, 1, 1), serialization_alias="since")


@dataclass
class Price:
    amount: Decimal


def calls_then(answer, *calls):
    return lambda request: answer if len(request.body["messages"]) > 2 else list(calls)


def tools(durable):
    def city() -> City:
        return City(name="Oslo")

    def prices() -> tuple[Price, bytes]:
        return Price(Decimal("1.10")), b"\xff"

    def chart() -> ToolReturn:
        return ToolReturn("a chart", content=["See:", IMAGE], metadata=City(name="Bergen"))

    def fussy() -> str:
        raise ModelRetry("Not now.")

    every = [city, prices, chart, fussy]
    agent = Agent(MODEL, tools=every, capabilities=durable())

    async def work():
        result = await agent.run("go")
        parts = [part for message in result.all_messages() for part in message.parts]
        return result.output, [(p.content, p.metadata) for p in parts if hasattr(p, "outcome")]

    return work, calls_then("done", *[(tool.__name__, {}) for tool in every])


def structured(durable):
    agent = Agent(MODEL, output_type=City, capabilities=durable(output_step={}))

    @agent.output_validator
    def known(city: City) -> City:
        if city.name != "Oslo":
            raise ModelRetry("No such city.")
        return City(name="OSLO")

    return lambda: output(agent.run("go")), lambda request: [
        ("final_result", {"name": "Oslo" if request.results else "Olso"})
    ]


def native_output(durable):
    agent = Agent(MODEL, output_type=NativeOutput(City), capabilities=durable())
    return lambda: output(agent.run(["What is this?", IMAGE])), lambda request: '{"name": "Oslo"}'


def streamed(durable):
    agent = Agent("openai:gpt-4o", instructions="Be brief.", capabilities=durable(stream=True))
    agent.tool_plain(lambda: "pong", name="ping")

    async def work():
        async with agent.run_stream("go") as stream:
            return await stream.get_output(), stream.usage.total_tokens

    return work, lambda request: ("got ", "it") if request.results else [("ping", {})]


def conversation(durable):
    agent = Agent(MODEL, system_prompt="Be brief.", capabilities=durable())

    async def work():
        first = await agent.run("one")
        return await output(agent.run("two", message_history=first.all_messages()))

    return work, lambda request: request.prompt.upper()


def delegation(durable):
    inner, outer = Agent(MODEL), Agent(MODEL, capabilities=durable())

    @outer.tool
    async def consult(ctx: RunContext) -> str:
        return await output(inner.run("inner", usage=ctx.usage))

    async def work():
        result = await outer.run("outer")
        return result.output, result.usage.requests, result.usage.cost

    return work, lambda r: [("consult", {})] if r.prompt == "outer" and not r.results else r.prompt


def given_to_the_run(durable):
    agent = Agent(capabilities=durable())
    agent.toolset(lambda ctx: FunctionToolset([late]))

    def late() -> int:
        return 1

    def extra() -> int:
        return 2

    model, toolsets = OpenAIChatModel("gpt-4o"), [FunctionToolset([extra]).prefixed("my")]
    script = calls_then("done", ("late", {}), ("my_extra", {}))
    return lambda: output(agent.run("go", model=model, toolsets=toolsets)), script


def mcp(durable):
    server = FastMCP("sums")

    @server.tool
    def add(a: int, b: int) -> int:
        return a + b

    agent = Agent(MODEL, toolsets=[MCPToolset(server)], capabilities=durable())
    return lambda: output(agent.run("go")), calls_then("done", ("add", {"a": 1, "b": 2}))


def failing(durable):
    agent = Agent(FallbackModel("openai-chat:gpt-4o-mini", MODEL), capabilities=durable())

    async def work():
        try:
            await agent.run("go", model="openai-chat:gpt-4o-mini")
        except ModelHTTPError as error:
            return error.status_code, error.body, await output(agent.run("again"))

    return work, lambda request: 400 if request.body["model"].endswith("mini") else "done"


async def output(run):
    return (await run).output


def sent(model):
    """The requests since the last call, without the ids that the model makes anew each time."""
    bodies = [json.dumps(request.body, sort_keys=True) for request in model.requests]
    model.requests.clear()
    return [re.sub(r"call_\d+", "call", body) for body in bodies]


SLOW = [tools, native_output, streamed, conversation, delegation, given_to_the_run, mcp]


@pytest.mark.parametrize(
    "kind", [structured, failing, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)]
)
async def test_a_durable_run_is_the_plain_run(kind, model):
    plain, model.script = kind(lambda **options: [])
    answer, requests = repr(await plain()), sent(model)
    work, _ = kind(lambda **options: [Durability(**options)])
    app, repeats = App("differential"), []

    @app.task
    async def job() -> str:
        return repr(await work())

    async def scenario():
        result, bodies = await job(), sent(model)
        assert list(dict.fromkeys(bodies)) == requests
        repeats.append(len(bodies) - len(requests))
        return result

    async with testing.env(app) as t:
        assert await t.crash_everywhere(scenario) == answer
    # Each request is sent again only after the one crash that came before its record.
    assert repeats[0] == repeats[-1] == 0 and sum(repeats) == len(requests)
