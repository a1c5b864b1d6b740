import itertools
from typing import Annotated

import anyio
import pytest
from pydantic import Field
from pydantic_ai import Agent, FunctionToolset, ModelMessage, RunContext
from pydantic_ai.capabilities import Hooks, ResolveModelId
from pydantic_ai.models import infer_model
from pydantic_ai.models.test import TestModel as Scripted
from pydantic_ai.toolsets import DynamicToolset

from perdure import Actor, handler, step
from perdure.pydantic_ai import Durability
from tests.integrations.replays import live_and_replayed, of_kind
from tests.support.model_server import TOKENS
from tests.support.processes import phase, until

MODEL = "openai-chat:gpt-4o"


@pytest.mark.parametrize("durable", [False, True], ids=["plain", "durable"])
async def test_usage_of_agents_in_parallel_tools_survives_replay(app, model, durable):
    inner = Agent(MODEL, name="inner", capabilities=[Durability()] if durable else [])
    outer = Agent(MODEL, name="outer", capabilities=[Durability()])

    @outer.tool
    async def consult(ctx: RunContext) -> str:
        return (await inner.run("inner", usage=ctx.usage)).output

    async def work():
        usage = (await outer.run("outer")).usage
        return usage.requests, usage.total_tokens

    model.script = lambda r: [("consult", {})] * 2 if r.prompt == "outer" and not r.results else "x"
    run, live, replayed = await live_and_replayed(app, work)
    assert live == replayed == (4, 4 * TOKENS)
    assert len(model.requests) == 4
    async with app:
        usage = (await run.status()).usage
    assert (usage.tokens, usage.cost) == (4 * TOKENS, pytest.approx(4 * 0.00035))


async def test_messages_are_the_same_on_replay(app):
    agent = Agent(Scripted(), name="my agent", system_prompt="Hi", capabilities=[Durability()])
    agent.tool_plain(lambda: "result", name="tool")

    @step
    async def archive(messages: bytes) -> None: ...

    async def work():
        messages = (await agent.run("go")).all_messages_json()
        await archive(messages)
        return messages

    _, live, replayed = await live_and_replayed(app, work)
    assert live == replayed


async def test_an_actor_keeps_the_history(app, model):
    agent = Agent(MODEL, name="agent", capabilities=[Durability()])

    @app.actor
    class Chat(Actor):
        history: list[ModelMessage] = []

        @handler
        async def say(self, text: str) -> str:
            result = await agent.run(text, message_history=self.history)
            self.history += result.new_messages()
            return result.output

    model.script = lambda request: str(len(request.body["messages"]))
    for expected in ("1", "3"):
        async with app.worker():
            assert await Chat.ref("one").say("hello") == expected


async def test_plain_callbacks_need_no_thread(app):
    hooks, seen = Hooks(), []
    hooks.on.before_run(lambda ctx: seen.append("before"))
    hooks.on.after_run(lambda ctx, result: result)
    agent = Agent(Scripted(custom_output_text="ok"), name="a", capabilities=[hooks, Durability()])
    agent.system_prompt(lambda: "Be brief.")
    agent.output_validator(lambda text: text.upper())

    async def work():
        async with agent.run_stream("go") as stream:
            return await stream.get_output(), (await agent.run("go")).output

    run, live, replayed = await live_and_replayed(app, work)
    assert live == replayed == ("OK", "OK") and seen
    async with app:
        assert "".join(event.data for event in await of_kind(run, "chunk")) == "ok"


def new_key(numbers=itertools.count()):  # noqa: B008
    return f"key {next(numbers)}"


async def test_a_default_that_differs_every_time_does_not_park(app, model):
    agent = Agent(MODEL, name="agent", capabilities=[Durability()])

    @agent.tool_plain
    async def book(key: Annotated[str, Field(default_factory=new_key)]) -> str:
        return key

    model.script = lambda request: request.results[0] if request.results else [("book", {})]
    _, live, replayed = await live_and_replayed(app, lambda: agent.run("go"))
    assert live.output == replayed.output


async def test_a_default_that_differs_every_time_is_not_asked_about_again(app, model):
    agent = Agent(MODEL, name="agent", capabilities=[Durability()])

    @agent.tool_plain(requires_approval=True)
    async def book(key: Annotated[str, Field(default_factory=new_key)]) -> str:
        return "booked"

    @app.task
    async def answer() -> str:
        return (await agent.run("go")).output

    model.script = lambda request: request.results[0] if request.results else [("book", {})]
    async with app.worker():
        run = await answer.spawn()
        [request] = await until(app.approvals.pending, "the request")
    async with app.worker():
        await app.approvals.grant(request.id)
        await phase(run, "done")
        assert await run.result() == "booked"


async def test_text_is_streamed_on_the_responses_api(app, model):
    agent = Agent("openai:gpt-4o", name="agent", capabilities=[Durability(stream=True)])
    agent.tool_plain(lambda: "pong", name="ping")
    model.script = lambda request: ("got ", *request.results) if request.results else [("ping", {})]
    run, live, replayed = await live_and_replayed(app, lambda: agent.run("go"))
    async with app:
        text = "".join(event.data for event in await of_kind(run, "chunk"))
    assert live.output == replayed.output == text == "got pong"
    assert model.turns() == [0, 1]


async def test_a_dynamic_toolset_is_opened_and_closed_in_steps(app):
    closed, numbers = [], itertools.count()

    class Connected(FunctionToolset):
        async def __aexit__(self, *args):
            closed.append(await anyio.to_thread.run_sync(lambda: True))

    def number() -> int:
        return next(numbers)

    toolset = DynamicToolset(lambda ctx: Connected([number]), per_run_step=False, id="numbers")
    agent = Agent(Scripted(), name="agent", toolsets=[toolset], capabilities=[Durability()])
    _, live, replayed = await live_and_replayed(app, lambda: agent.run("go"))
    assert live.output == replayed.output == '{"number":0}'
    assert closed


async def test_an_agent_without_the_capability_does_not_reach_its_provider(app, model):
    agent = Agent(MODEL)

    @app.task
    async def ask() -> str:
        return (await agent.run("go")).output

    async with app.worker():
        await phase(run := await ask.spawn(), "failed")
        assert "NotDurable" in (await run.status()).error
    assert model.requests == []


@pytest.mark.parametrize("by_deps", [False, True])
async def test_a_model_that_is_given_by_name_is_made_once(app, model, by_deps):
    used = []

    class Noting(Durability):
        async def _unit_request_settings(self, ctx, model):
            used.append(model)
            return await super()._unit_request_settings(ctx, model)

    resolver = ResolveModelId(lambda ctx, name: infer_model(f"openai-chat:{ctx.deps}"))
    capabilities = [Noting(), resolver] if by_deps else [Noting()]
    agent = Agent("openai-chat:gpt-4o", capabilities=capabilities)
    model.script = lambda request: request.body["model"]

    @app.task
    async def ask(name: str) -> str:
        return (await agent.run("go", deps=name)).output

    async with app.worker():
        answers = [await ask("one"), await ask("two")]
    assert answers == (["one", "two"] if by_deps else ["gpt-4o"] * 2)
    assert (used[0] is used[1]) != by_deps
