"""Steps see their handler's context variables, but not those that make an agent durable."""

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic_ai import _durable_replay

from perdure.openai_agents import DurableRunner
from perdure.pydantic_ai import Durability
from tests.integrations.replays import live_and_replayed, shown_text


@pytest.fixture
def traced():
    """The names of the SDK's traces and agent spans. This replaces its exporter."""
    names = []

    class Noter(agents.TracingProcessor):
        def on_trace_start(self, trace):
            names.append(trace.name)

        def on_span_end(self, span):
            if span.span_data.type in ("agent", "custom"):
                names.append(span.span_data.name)

        on_trace_end = on_span_start = shutdown = force_flush = lambda self, *_: None

    agents.set_trace_processors([Noter()])
    agents.set_tracing_disabled(False)
    yield names
    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])


def with_an_agent_in_a_tool(inner):
    @agents.function_tool
    async def consult() -> str:
        config = agents.RunConfig(workflow_name="consulting")
        return (await agents.Runner.run(inner, "go", run_config=config)).final_output

    turns = [[function_call("consult", {}, call_id="1")], [assistant_message("done")]]
    return agents.Agent(name="outer", model=ScriptedModel(turns), tools=[consult])


@pytest.mark.parametrize(("disabled", "expected"), [(False, ["inner", "outer"]), (True, [])])
async def test_an_agent_in_a_tool_joins_the_handlers_trace_unless_that_is_disabled(
    app, traced, disabled, expected
):
    inner = agents.Agent(name="inner", model=ScriptedModel([[assistant_message("advice")]]))
    outer = with_an_agent_in_a_tool(inner)

    async def work():
        with agents.trace("handler"), agents.custom_span("part"):
            await DurableRunner().run(outer, "go", run_config={"tracing_disabled": disabled})

    await live_and_replayed(app, work)
    assert traced == ["handler", *expected, "part"]


async def test_the_plain_runner_in_a_tool_is_not_under_the_durable_one(app):
    inner = agents.Agent(name="inner", model=ScriptedModel([[assistant_message("advice")]] * 2))
    await DurableRunner().run(inner, "go")  # which leaves its wrapper around the model
    outer = with_an_agent_in_a_tool(inner)
    run, _, _ = await live_and_replayed(app, lambda: DurableRunner(stream=True).run(outer, "go"))
    async with app:
        assert await shown_text(run) == "done"


async def test_a_pydantic_agent_in_a_tool_inherits_a_deadline_and_no_replay_scope(app):
    inner = pydantic_ai.Agent("test")
    outer = pydantic_ai.Agent("test", name="outer", capabilities=[Durability()])
    seen = []

    @outer.tool_plain
    async def consult() -> str:
        seen.append(_durable_replay.in_replay_scope())
        return (await inner.run("go")).output

    async def work():
        return (await outer.run("go", timeout=600)).all_messages()

    _, live, replayed = await live_and_replayed(app, work)
    assert live == replayed and seen == [False]
