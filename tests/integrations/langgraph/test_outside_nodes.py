"""Work that a graph does beside its nodes' results: in routers, in threads and in place."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.language_models import FakeListChatModel
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from perdure import NotDurable
from perdure.langgraph import durable
from tests.integrations.langgraph.graphs import Log, line, llm
from tests.support.model_server import TOKENS


async def test_a_model_that_an_entrypoint_awaits_is_a_step(handler, model):
    @entrypoint()
    async def twice(topic):
        return [(await llm().ainvoke(topic)).content for _ in range(2)]

    assert await handler(lambda: durable(twice, "graph").ainvoke("owls")) == ["About owls"] * 2
    assert await handler.steps() == ["graph.llm"] * 2 and len(model.requests) == 2
    assert (await handler.run.status()).usage.tokens == 2 * TOKENS


async def test_a_plain_router_may_not_ask_even_a_local_model(handler):
    local = FakeListChatModel(responses=["__end__"])
    builder = StateGraph(Log).add_conditional_edges(START, lambda _: local.invoke("where?").content)
    with pytest.raises(NotDurable, match="await a chat model's ainvoke"):
        await handler(lambda: durable(builder.compile(), "graph").ainvoke({"topic": ""}))


async def test_models_in_a_nodes_own_threads_are_charged(handler):
    def both(state):
        with ThreadPoolExecutor() as pool:
            return {"log": [reply.content for reply in pool.map(llm().invoke, "ab")]}

    await handler(lambda: durable(line(both), "graph").ainvoke({"topic": ""}))
    assert (await handler.run.status()).usage.tokens == 2 * TOKENS


async def test_a_change_to_a_sends_argument_reaches_the_state(handler):
    builder = StateGraph(Log).add_node("fill", lambda section: section.update(done=True))
    builder.add_conditional_edges(START, lambda state: [Send("fill", s) for s in state["log"]])
    graph = durable(builder.compile(), "graph")
    expected = await graph.ainvoke({"log": [{"n": 1}]})
    assert expected == {"log": [{"n": 1, "done": True}]}
    assert await handler(lambda: graph.ainvoke({"log": [{"n": 1}]})) == expected
