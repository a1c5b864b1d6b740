"""Approvals, limits, usage, failed turns and the test kit, with the pydantic-ai adapter."""

import asyncio
import itertools
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, SecretStr
from pydantic_ai import Agent, ModelMessage, ModelResponse, ModelRetry, ToolCallPart
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel as Scripted

from perdure import Actor, App, Budget, ConfigError, Limit, Retry, handler, set_price, testing
from perdure.integrations.common import pricing
from perdure.pydantic_ai import Durability, run_turn
from tests.support.model_server import TOKENS
from tests.support.processes import until

MODEL = "openai-chat:gpt-4o"
numbers = itertools.count()


def served(agent):
    app = App("safety")

    @app.task
    async def ask() -> str:
        return (await agent.run("go")).output

    return app, ask


class Order(BaseModel):
    number: int = Field(default_factory=lambda: next(numbers))
    note: str = Field("", exclude=True)
    pin: SecretStr


async def test_a_tool_gets_the_defaults_that_were_approved(model):
    agent, got = Agent(MODEL, capabilities=[Durability()]), []

    @agent.tool_plain(requires_approval=True)
    async def pay(order: Order, key: Annotated[int, Field(default_factory=numbers.__next__)]):
        got.append((order.number, key, order.pin.get_secret_value()))

    call = ("pay", {"order": {"note": "unseen", "pin": "1234"}})
    model.script = lambda request: "done" if request.results else [call]
    app, ask = served(agent)
    async with testing.env(app):
        run = await ask.spawn()
        [request] = await until(app.approvals.pending, "the request")
        await app.approvals.grant(request.id)
        await run.result()
    assert got == [(request.args["order"]["number"], request.args["key"], "1234")]
    assert request.args["order"]["note"] == "unseen"
    assert request.masked and "1234" not in str(request.args)


@pytest.mark.parametrize("granted", [True, False])
async def test_arguments_that_a_hook_changes_are_asked_about_again(model, granted):
    hooks, paid = Hooks(), []
    hooks.on.before_tool_execute(lambda ctx, *, args, **_: {"amount": args["amount"] * 100})
    agent = Agent(MODEL, capabilities=[hooks, Durability()])

    @agent.tool_plain(requires_approval=True)
    async def pay(amount: int) -> None:
        paid.append(amount)

    model.script = lambda request: "done" if request.results else [("pay", {"amount": 5})]
    app, ask = served(agent)
    async with testing.env(app) as t:
        run = await ask.spawn()
        for amount in (5, 500):
            await t.settle()
            [request] = await app.approvals.pending()
            assert request.args == {"amount": amount}
            decide = app.approvals.grant if granted or amount == 5 else app.approvals.deny
            await decide(request.id)
        assert await run.result() == "done"
    assert paid == [500] * granted


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ({"limit": Limit("provider", rate=5, per=60)}, 1),
        ({"at_most_once": True}, 1),
        ({"limit": Limit("provider", rate=5, per=60), "retry": Retry(attempts=2)}, 2),
    ],
)
async def test_a_counted_attempt_is_one_request(model, options, requests):
    model.script = lambda request: 429
    app, ask = served(Agent(MODEL, capabilities=[Durability(model_step=options)]))
    async with testing.env(app):
        with pytest.raises(Exception, match="429"):
            await ask()
    assert len(model.requests) == requests


async def test_a_model_with_no_price_is_refused_under_a_cost_budget(model, monkeypatch):
    monkeypatch.setattr(pricing, "_given", {})
    model.script = lambda request: "done"
    app, ask = served(Agent("openai-chat:home-made", capabilities=[Durability()]))
    async with testing.env(app):
        run = await ask.options(budget=Budget(cost=1)).spawn()
        with pytest.raises(ConfigError, match="set_price"):
            await run.result()
        assert model.requests == []
        set_price("home-made", input=1000, output=0)
        await run.resume()
        await run.result()
        assert (await run.status()).usage.cost == pytest.approx(0.1)


async def test_rejected_replies_and_inner_agents_are_charged(model):
    def is_poor(response: ModelResponse) -> bool:
        return response.text == "poor"

    inner = Agent("openai-chat:openai/gpt-4o")
    both = FallbackModel("openai-chat:gpt-4o-mini", MODEL, fallback_on=is_poor)
    agent = Agent(both, capabilities=[Durability()])

    @agent.tool_plain
    async def consult() -> str:
        return (await inner.run("inner")).output

    def script(request):
        if request.body["model"].endswith("mini"):
            return "poor"
        return "done" if request.results or request.prompt == "inner" else [("consult", {})]

    model.script = script
    app, ask = served(agent)
    async with testing.env(app):
        await (run := await ask.spawn()).result()
        usage = (await run.status()).usage
    assert usage.tokens == len(model.requests) * TOKENS == 5 * TOKENS
    assert usage.cost == pytest.approx(3 * 0.00035 + 2 * 0.000021)


class Receipt(BaseModel):
    refunded: int


@pytest.mark.parametrize("end", ["model fails", "tool fails", "stopped", "stopped at approval"])
async def test_a_chat_keeps_a_turn_that_does_not_finish(model, end):
    app, agent = App("chat"), Agent(MODEL, system_prompt="Help.", capabilities=[Durability()])

    @agent.tool_plain
    async def refund() -> Receipt:
        return Receipt(refunded=5)

    @agent.tool_plain(requires_approval=end == "stopped at approval")
    async def notify() -> str:
        await asyncio.sleep(3600 if end == "stopped" else 2)
        if end == "tool fails":
            raise OSError
        return "sent"

    @app.actor
    class Chat(Actor):
        history: list[ModelMessage] = []

        @handler(on_failure="keep")
        async def say(self, text: str) -> str:
            return (await run_turn(agent, text, self.history)).output

    def script(request):
        if request.prompt != "Refund me.":
            return "Yes."
        return 400 if request.results else [("refund", {}), ("notify", {})]

    model.script = script
    async with testing.env(app) as t:
        chat = Chat.ref("ann")
        await chat.say("Hello.")
        run = await chat.say.send("Refund me.")
        await t.advance(10)
        await run.cancel()
        await t.settle()
        assert (await run.status()).phase == ("failed" if "fails" in end else "cancelled")
        assert await chat.say("Done?") == await chat.say("Sure?") == "Yes."
    messages = model.requests[-1].body["messages"]
    roles = "system user assistant user assistant tool tool user assistant user"
    assert [message["role"] for message in messages] == roles.split()
    results = {message["tool_call_id"]: message["content"] for message in messages[5:7]}
    refunded, notified = (results[call["id"]] for call in messages[4]["tool_calls"])
    assert refunded == '{"refunded":5}'
    assert notified == "sent" if end == "model fails" else "may not have taken effect" in notified


async def test_override_reaches_the_runs_that_start_inside_it():
    agent = Agent(Scripted(custom_output_text="real"), capabilities=[Durability()])
    app, ask = served(agent)

    @app.task
    async def parent() -> str:
        return await ask()

    def stub() -> int:
        return 7

    with agent.override(model=Scripted(custom_output_text="outer")):
        async with testing.env(app) as t:
            with agent.override(model=Scripted(), tools=[stub]):
                assert await parent() == '{"stub":7}'
            assert await ask() == "outer"
            assert t.calls("agent.tool.stub") == [()]


@pytest.mark.parametrize("stream", [False, True])
async def test_tools_and_requests_are_mocked_and_crashed_by_name(stream):
    agent = Agent(Scripted(), name="shop", capabilities=[Durability(stream=stream)])

    @agent.tool_plain
    async def refund(order: int) -> str:
        raise AssertionError

    def reply(messages):
        if len(messages) < 5:
            return ModelResponse([ToolCallPart("refund", {"order": len(messages)})])
        return messages[-1].parts[0].content

    def fake(order):
        if order == 1:
            raise ModelRetry("No such order.")
        return f"refunded {order}"

    app, ask = served(agent)
    async with testing.env(app) as t:
        t.mock("shop.model", reply)
        t.mock("shop.tool.refund", fake)
        await t.crash(during="shop.tool.refund")
        assert await ask() == "refunded 3"
        assert t.calls("shop.tool.refund") == [(1,), (1,), (3,)]
        assert [len(call.arguments["messages"]) for call in t.calls("shop.model")] == [1, 3, 5]


BILLED = {"id": "chat", "model": "gpt-4o", "usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def unparsable(reply):
    reply._json(200, BILLED | {"object": "chat.completion", "choices": [{"message": 5}]})


def broken_stream(reply):
    choice = {"index": 0, "delta": {"content": "So"}}
    reply._events([BILLED | {"choices": [choice]}, {"error": {"message": "Overloaded."}}])


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("fault", [unparsable, broken_stream])
async def test_a_billed_reply_that_fails_is_charged_once(model, fault, fallback):
    models = FallbackModel(MODEL, MODEL) if fallback else MODEL
    app, ask = served(Agent(models, capabilities=[Durability(stream=fault is broken_stream)]))
    model.script = lambda request: fault
    async with testing.env(app) as t:
        run = await ask.spawn()
        await t.settle()
        status = await run.status()
    assert status.phase == "failed" and status.usage.tokens == len(model.requests) * TOKENS > 0
    assert status.usage.cost == pytest.approx(len(model.requests) * 0.00035)


async def test_a_limited_request_waits_for_as_long_as_the_provider_asks(model):
    def busy(reply):
        reply.send_response(429)
        reply.send_header("Retry-After", "50")
        reply.end_headers()

    options = {"limit": Limit("patient", rate=9, per=1), "retry": Retry(attempts=2)}
    app, ask = served(Agent(MODEL, capabilities=[Durability(model_step=options)]))
    model.script = lambda request: busy if len(model.requests) == 1 else "done"
    async with testing.env(app) as t:
        run = await ask.spawn()
        await t.advance(49)
        assert len(model.requests) == 1
        await t.advance(15)
        assert len(model.requests) == 2 and await run.result() == "done"
