"""The options of a graph's steps, what they are charged, and what is refused."""

import asyncio
import importlib
import itertools
import sys
from dataclasses import dataclass
from importlib import metadata
from unittest.mock import MagicMock

import langsmith
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeTimeoutError
from langgraph.func import entrypoint, task
from langgraph.types import Command, RetryPolicy, interrupt

from perdure import (
    Budget,
    ConfigError,
    Limit,
    NotDurable,
    OutcomeUnknown,
    Retry,
    RunParked,
    current_step,
    step,
    wait_signal,
)
from perdure.langgraph import as_step, durable, not_a_step
from perdure_actors.api.steps import declared_steps
from tests.integrations.langgraph.graphs import (
    IN_HANDLER,
    Answer,
    Notes,
    asking,
    edit,
    find,
    line,
    llm,
    write,
)
from tests.integrations.replays import shown_text
from tests.support import model_server
from tests.support.model_server import TOKENS

TOPIC = {"topic": "owls"}


def refund_tool(made, **options):
    @tool
    async def refund(item: str) -> str:
        """Refunds."""
        made.append(item)
        if "retry" in options and current_step().attempt == 1:
            raise ConnectionError
        return "refunded"

    refund.metadata = {"perdure": options}
    return refund


async def test_steps_are_named_streamed_and_charged(handler):
    agent = durable(create_agent(llm(), [find]), "shop", stream=True).with_config(tags=["copy"])
    await handler(lambda: agent.ainvoke(asking("call find")))
    assert await handler.steps() == ["shop.model", "shop.tool.find", "shop.model"]
    assert await shown_text(handler.run) == "From found x"
    usage = (await handler.run.status()).usage
    assert usage.tokens == 2 * TOKENS and usage.cost == pytest.approx(2 * 0.00035)


async def test_outside_a_handler_it_is_the_plain_graph():
    graph = durable(line(write, edit), "post")
    assert (await graph.ainvoke(TOPIC))["log"][-1] == "About edit About write owls"
    assert durable(line(edit), "post").invoke({"log": ["it"]})["log"] == ["it", "About edit it"]


async def test_steps_are_mocked_by_name(handler, model):
    call = {"name": "find", "args": {"item": "y"}, "id": "1"}

    def fake(messages):
        return messages[-1].content if messages[1:] else AIMessage("", tool_calls=[call])

    handler.kit.mock("shop.model", fake)
    handler.kit.mock("shop.tool.find", lambda item: {"mocked": item})
    handler.kit.mock("post.write", lambda state: {"log": [state["topic"]]})
    agent, post = durable(create_agent(llm(), [find]), "shop"), durable(line(write), "post")
    result = await handler(lambda: agent.ainvoke(asking("hi")))
    assert result["messages"][-1].content == '{"mocked": "y"}'
    assert (await handler(lambda: post.ainvoke(TOPIC)))["log"] == ["owls"]
    assert handler.kit.calls("shop.tool.find") == [("y",)] and model.requests == []


async def test_no_middleware_repeats_or_hides_an_unknown_outcome(handler, model):
    tools, middleware = [refund_tool(made := [], at_most_once=True)], [ToolRetryMiddleware()]
    agent = durable(create_agent(llm(), tools, middleware=middleware), "shop")
    await handler.kit.crash(during="shop.tool.refund")
    with pytest.raises(OutcomeUnknown):
        await handler(lambda: agent.ainvoke(asking("call refund")))
    assert made == ["x"] and len(model.requests) == 1


async def test_no_retry_policy_starts_an_at_most_once_task_again(handler):
    made = []

    @as_step(at_most_once=True)
    @task(retry_policy=RetryPolicy())
    def pay():
        made.append("paid")
        raise ConnectionError

    @entrypoint()
    async def flow(_):
        await pay()

    with pytest.raises(ConnectionError):
        await handler(lambda: durable(flow, "flow").ainvoke(1))
    assert made == ["paid"]


async def test_after_a_fresh_start_an_at_most_once_result_answers_the_new_call(handler, model):
    agent = durable(create_agent(llm(), [refund_tool(made := [], at_most_once=True)]), "shop")
    script, model.script = model.script, lambda request: 400 if request.results else script(request)
    with pytest.raises(Exception, match="scripted"):
        await handler(lambda: agent.ainvoke(asking("call refund")))
    model.script = script
    await handler.run.resume(fresh=True)
    _, call, result, _ = (await handler.result())["messages"]
    assert made == ["x"] and result.tool_call_id == call.tool_calls[0]["id"] == "call_1"


async def test_a_tools_step_retries_before_the_model_is_told(handler):
    agent = durable(create_agent(llm(), [refund_tool(made := [], retry=Retry(2))]), "shop")
    result = await handler(lambda: agent.ainvoke(asking("call refund")))
    assert result["messages"][-1].content == "From refunded" and made == ["x", "x"]


async def test_a_tools_options_are_not_dropped_inside_a_step(handler):
    inner = create_agent(llm(), [refund_tool(made := [], at_most_once=True)])

    def outer(state):
        inner.invoke(asking("call refund"))

    with pytest.raises(NotDurable, match="refund was not called"):
        await handler(lambda: durable(line(outer), "post").ainvoke({}))
    assert made == []


async def test_a_clients_own_retries_do_not_beat_a_limit(handler, model):
    model.script = lambda request: 500
    limited = {"limit": Limit("model", concurrency=1)}
    agent = durable(create_agent(llm(max_retries=2)), "shop", model_step=limited)
    with pytest.raises(Exception, match="scripted"):
        await handler(lambda: agent.ainvoke(asking("hi")))
    assert len(model.requests) == 1


async def test_a_model_with_no_price_is_refused_under_a_cost_budget(handler, model):
    swallow = ModelRetryMiddleware(max_retries=0)
    agent = durable(create_agent(llm(model="unlisted"), middleware=[swallow]), "shop")
    with pytest.raises(ConfigError, match="set_price"):
        await handler(lambda: agent.ainvoke(asking("hi")), budget=Budget(cost=1))
    assert model.requests == []


async def test_a_structured_reply_that_is_cut_off_is_charged(handler, monkeypatch):
    def cut_off(*args):
        for reply in chat(*args):
            yield reply | {"choices": [reply["choices"][0] | {"finish_reason": "length"}]}

    chat = model_server._chat
    monkeypatch.setattr(model_server, "_chat", cut_off)
    agent = durable(create_agent(llm(), response_format=Answer), "shop")
    with pytest.raises(Exception, match="length limit"):
        await handler(lambda: agent.ainvoke(asking("hi")))
    assert (await handler.run.status()).usage.tokens == TOKENS


async def test_cached_tokens_are_priced_whatever_callbacks_the_node_gives(handler):
    details = {"cache_read": 1000, "cache_creation": 2000}
    usage = {"input_tokens": 3000, "output_tokens": 0, "total_tokens": 3000}
    reply = AIMessage(
        "",
        usage_metadata=usage | {"input_token_details": details},
        response_metadata={"model_name": "anthropic/claude-sonnet-4-5"},
    )

    def ask(state):
        GenericFakeChatModel(messages=itertools.repeat(reply)).invoke("hi", {"callbacks": []})

    await handler(lambda: durable(line(ask), "post").ainvoke({}))
    assert (await handler.run.status()).usage.cost == pytest.approx(0.0003 + 0.0075)


async def test_callbacks_are_called_once_and_usage_survives_replay(handler):
    class Recorder(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, name=None, **more):
            seen.append(name)

        def on_llm_end(self, response, **more):
            seen.append("reply")

    async def work():
        with get_usage_metadata_callback() as usage:
            await graph.ainvoke(TOPIC, {"callbacks": [Recorder()]})
        return usage.usage_metadata["gpt-4o"]["total_tokens"]

    seen, graph = [], durable(line(write, edit), "post")
    assert await handler(work) == 2 * TOKENS
    assert seen == ["write", "reply", "edit", "reply"]


async def test_langsmith_hears_of_each_step_once(handler):
    client = MagicMock(spec=langsmith.Client, otel_exporter=None)
    agent = durable(create_agent(llm(), [find], middleware=[ToolRetryMiddleware()]), "shop")

    async def work():
        with langsmith.tracing_context(enabled=True, client=client):
            await agent.ainvoke(asking("call find"))

    await handler(work)
    names = [call.kwargs["name"] for call in client.create_run.call_args_list]
    assert names == ["model", "ChatOpenAI", "find", "model", "ChatOpenAI"]


async def test_a_models_text_and_its_parsed_reply_can_be_returned(handler, model):
    def ask(state):
        reply = llm().with_structured_output(Answer, include_raw=True).invoke("hi")
        text = reply["raw"].text
        return {"log": [reply["raw"].additional_kwargs["parsed"], text, Notes([text]), reply]}

    model.script, graph = lambda request: '{"item": "x"}', durable(line(ask), "post")
    log = (await handler(lambda: graph.ainvoke({})))["log"]
    assert log[:3] == [Answer(item="x"), '{"item": "x"}', Notes(['{"item": "x"}'])]
    assert log[3]["raw"].additional_kwargs["parsed"] == log[0]


async def test_a_nodes_timeout_does_not_count_the_wait_for_an_answer(handler):
    async def ask(state):
        if interrupt("hang?"):
            await asyncio.Event().wait()
        return {"log": ["done"]}

    async def late(question):
        await asyncio.sleep(3600)
        return hangs

    hangs, graph = False, durable(line((ask, {"timeout": 5})), "post", interrupts=late)
    assert (await handler(lambda: graph.ainvoke({})))["log"] == ["done"]
    hangs, graph = True, durable(line((ask, {"timeout": 0.01})), "post", interrupts=late)
    with pytest.raises(NodeTimeoutError):
        await handler(lambda: graph.ainvoke({}))


async def test_a_node_or_a_task_in_the_handler_calls_steps(handler):
    @step
    async def lookup() -> str:
        return (await line(write).ainvoke(TOPIC))["log"][0]

    @not_a_step
    @task
    async def inner():
        return await lookup()

    async def node(state):
        return {"log": [await inner()]}

    graph = durable(line((node, {"metadata": IN_HANDLER})), "post")
    assert (await handler(lambda: graph.ainvoke({})))["log"] == ["About write owls"]
    assert await handler.steps() == ["lookup"]


async def test_a_change_to_the_context_is_refused(handler):
    @dataclass
    class Context:
        count: int = 0

    def bump(state, runtime):
        runtime.context.count += 1

    with pytest.raises(NotDurable, match=r"runtime\.context"):
        await handler(lambda: durable(line(bump), "post").ainvoke({}, context=Context()))


async def test_a_deploy_may_add_a_node_but_parks_what_it_would_repeat(handler, model):
    def deployed(graph, input):
        graph = durable(graph, "deployed")

        async def work():
            result = await graph.ainvoke(input)
            await wait_signal("end")
            return result

        return work

    async def across(before, after, gone=None):
        run = await handler.spawn(deployed(*before))
        await handler.kit.settle()
        declared_steps.discard(gone)  # as in a new process
        handler.work = deployed(*after)
        await run.signal("end", None)
        return await handler.result()

    def first(state):
        return {"log": ["new"]}

    def calling(name):
        async def flow(input):
            return await task(name=name)(lambda input: None)(input)

        return entrypoint()(flow)

    result = await across((line(write), TOPIC), (line(first, write), TOPIC))
    assert result["log"] == ["new", "About write owls"] and len(model.requests) == 1
    with pytest.raises(RunParked):
        await across((line(write), TOPIC), (line(write), {"topic": "bats"}))
    with pytest.raises(RunParked, match=r"deployed\.write"):
        await across((line(write), TOPIC), (line(first), TOPIC), "deployed.write")
    with pytest.raises(RunParked, match=r"deployed\.old"):
        await across((calling("old"), TOPIC), (calling("new"), TOPIC), "deployed.old")
    old, new = create_agent(llm(), [find]), create_agent(llm(), [refund_tool([])])
    with pytest.raises(RunParked, match="the tool find"):
        await across((old, asking("call find")), (new, asking("call find")))


def saved():
    return durable(line(edit, checkpointer=InMemorySaver()), "post")


async def first_of(iterator):
    return await anext(iterator)


async def called(function, *args):
    return function(*args)


THREAD = {"configurable": {"thread_id": "1"}}
REFUSED = {
    r"without perdure's adapter.*durable\(graph, name\)": lambda: line(edit).ainvoke({}),
    "Await ainvoke": lambda: called(saved().invoke, {}, THREAD),
    "Call astream": lambda: first_of(saved().astream_events({}, THREAD)),
    "waits at interrupt": lambda: saved().ainvoke(Command(resume=1), THREAD),
    "get_state or update_state inside": lambda: saved().aupdate_state(THREAD, {}),
    "thread_id": lambda: saved().ainvoke({}),
}


@pytest.mark.parametrize("fix", REFUSED)
async def test_what_cannot_be_durable_is_refused_with_the_fix(handler, model, fix):
    with pytest.raises((NotDurable, ConfigError), match=fix):
        await handler(REFUSED[fix])
    assert model.requests == []


def test_mistakes_are_found_when_the_graph_is_wrapped():
    for fix, make in {
        "compile": lambda: durable(line(edit).builder, "post"),
        "Make it async": lambda: durable(entrypoint()(lambda _: None), "post"),
        "the node edit": lambda: durable(line((edit, {"metadata": {"perdure": {"x": 1}}})), "a"),
        "the tool refund": lambda: durable(create_agent(llm(), [refund_tool([], x=1)]), "a"),
        "use node_step": lambda: durable(line(edit), "post", model_step={"timeout": 1}),
        "an async function": lambda: durable(line(edit), "post", interrupts="email"),
        "above LangGraph's @task": lambda: not_a_step(edit),
    }.items():
        with pytest.raises(ConfigError, match=fix):
            make()


@pytest.mark.parametrize("package", ["langgraph", "langgraph-prebuilt", "langchain-core"])
def test_an_untested_version_is_refused_at_import(monkeypatch, package):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "9.0" if name == package else real(name))
    monkeypatch.delitem(sys.modules, "perdure.integrations.langgraph")
    with pytest.raises(ImportError, match=f"{package}>="):
        importlib.import_module("perdure.integrations.langgraph")
