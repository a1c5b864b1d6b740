import agents
import pytest
from agents import Agent, function_tool
from pydantic import BaseModel

from perdure import ConfigError
from perdure.openai_agents import as_step
from tests.integrations.kits import OpenAIAgents, OpenAIAgentsChat
from tests.integrations.replays import live_and_replayed, of_kind
from tests.support.model_server import TOKENS
from tests.support.processes import until


class Forecast(BaseModel):
    degrees: int


class Opaque:
    def __str__(self):
        return "opaque"


@pytest.mark.parametrize("wrap", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
async def test_handoffs_are_followed_in_a_cycle(app, model, wrap):
    calls = []

    @function_tool
    async def refund() -> str:
        calls.append(1)
        return "refunded"

    kit = OpenAIAgentsChat()
    billing = Agent(name="billing", model=kit.model(), tools=[refund], handoffs=[kit.agent])
    kit.agent.handoffs.append(wrap(billing))
    turns = [[("transfer_to_billing", {})], [("refund", {})], "done"]
    model.script = lambda request: turns[len(request.results)]
    _, live, replayed = await live_and_replayed(app, lambda: kit.run("go"))
    assert live == replayed == "done"
    assert model.turns() == [0, 1, 2] and calls == [1]


async def test_an_agent_as_a_tool_has_steps_and_approvals_of_its_own(app, model):
    @function_tool(needs_approval=True)
    async def pay() -> str:
        return "paid"

    inner = Agent(name="inner", model="gpt-4o", tools=[pay])
    kit = OpenAIAgents(inner.as_tool("clerk", "Pays."), stream=True)

    @app.task
    async def answer() -> str:
        return await kit.run("outer")

    def script(request):
        if request.results:
            return f"{request.prompt}: {request.results[0]}"
        return [("clerk", {"input": "inner"})] if request.prompt == "outer" else [("pay", {})]

    model.script = script
    async with app.worker():
        run = await answer.spawn()
        (request,) = await until(app.approvals.pending)
    async with app.worker():
        await app.approvals.grant(request.id)
        assert await run.result() == "outer: inner: paid"
        assert "".join(e.data for e in await of_kind(run, "chunk")) == "outer: inner: paid"
        assert (await run.status()).usage.tokens == 4 * TOKENS
    assert len(model.requests) == 4


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": (1, 2)}, {"a": (1, 2)}),
        ([Forecast(degrees=3)], [Forecast(degrees=3)]),
        (agents.ToolOutputText(text="hi"), agents.ToolOutputText(text="hi")),
        (Opaque(), "opaque"),
    ],
)
async def test_what_a_tool_returns_is_the_same_on_replay(app, model, value, expected):
    kit = OpenAIAgents(function_tool(lambda: value, name_override="get"))

    async def work():
        result = await kit.runner.run(kit.agent, "go", run_config=kit.config)
        return [item.output for item in result.new_items if item.type == "tool_call_output_item"]

    model.script = lambda request: "done" if request.results else [("get", {})]
    _, live, replayed = await live_and_replayed(app, work)
    assert live == replayed == [expected]


async def test_a_tools_own_error_goes_to_the_model_as_usual(app, model):
    @function_tool(failure_error_function=lambda ctx, error: f"Sorry: {error!r}")
    async def broken() -> str:
        raise KeyError("gone")

    kit = OpenAIAgents(broken)
    model.script = lambda request: request.results[0] if request.results else [("broken", {})]
    _, live, replayed = await live_and_replayed(app, lambda: kit.run("go"))
    assert live == replayed == "Sorry: KeyError('gone')"


async def test_the_agent_still_works_with_the_plain_runner(model):
    kit = OpenAIAgentsChat(function_tool(lambda: "pong", name_override="ping"))
    model.script = lambda request: request.results[0] if request.results else [("ping", {})]
    assert await kit.run("go") == "pong"
    assert (await agents.Runner.run(kit.agent, "go", run_config=kit.config)).final_output == "pong"


def test_as_step_goes_above_function_tool():
    with pytest.raises(ConfigError, match="above @function_tool"):
        as_step(timeout=1)(print)


async def test_the_context_and_the_turn_limit_outlast_an_approval(app, model):
    async def add(ctx: agents.RunContextWrapper) -> str:
        ctx.context["added"] += 1
        return "added"

    kit = OpenAIAgents(
        OpenAIAgents.tool(add, approval=True, in_handler=True), approval_scopes=["run"]
    )

    @app.task
    async def answer() -> int:
        context = {"added": 0}
        with pytest.raises(agents.MaxTurnsExceeded):
            await kit.runner.run(
                kit.agent, "go", context=context, max_turns=3, run_config=kit.config
            )
        return context["added"]

    model.script = lambda request: [("add", {})]
    async with app.worker():
        run = await answer.spawn()
        (request,) = await until(app.approvals.pending)
        await app.approvals.grant(request.id, scope="run")
        assert await run.result() == 3


async def test_the_sdks_own_retries_replay(app, model):
    retry = agents.ModelRetrySettings(
        max_retries=2,
        backoff={"initial_delay": 0.05, "jitter": True},
        policy=lambda context: True,
    )
    kit = OpenAIAgents()
    kit.agent.model_settings = agents.ModelSettings(retry=retry)
    model.script = lambda request: 500 if len(model.requests) < 3 else "at last"
    _, live, replayed = await live_and_replayed(app, lambda: kit.run("go"))
    assert live == replayed == "at last" and len(model.requests) == 3
