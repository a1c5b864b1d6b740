"""A graph's own checkpointer keeps its threads, as in a plain run."""

import asyncio
import operator
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from perdure import NotDurable, step
from perdure.langgraph import durable
from tests.integrations.langgraph.graphs import IN_HANDLER, Log, asking, edit, line, llm, write

THREAD = {"configurable": {"thread_id": "ann"}}


def note(state):
    return {"log": [f"{state['topic']} after {len(state['log'])}"]}


class Deltas(TypedDict):
    topic: str
    log: Annotated[list, DeltaChannel(lambda log, writes: sum(writes, log))]


def with_a_subgraph(saver):
    inner = line(note, checkpointer=True)

    async def outer(state):
        return {"log": (await inner.ainvoke({"topic": state["topic"]}))["log"][-1:]}

    return line((outer, {"metadata": {"perdure": False}}), checkpointer=saver)


def with_previous(saver):
    @entrypoint(checkpointer=saver)
    async def total(input, *, previous=None):
        return operator.add(previous or "", input["topic"])

    return total


GRAPHS = {
    "state": lambda saver: line(note, checkpointer=saver),
    "deltas": lambda saver: line(note, state=Deltas, checkpointer=saver),
    "subgraph": with_a_subgraph,
    "previous": with_previous,
}


@pytest.mark.parametrize(
    ("name", "crashes"),
    [*((name, False) for name in GRAPHS), pytest.param("deltas", True, marks=pytest.mark.slow)],
)
async def test_a_durable_turn_between_two_plain_ones(handler, name, crashes):
    async def scenario(run):
        graph = durable(GRAPHS[name](InMemorySaver()), "chat")
        await graph.ainvoke({"topic": "one"}, THREAD)
        second = await run(lambda: graph.ainvoke({"topic": "two"}, THREAD))
        return second, await graph.ainvoke({"topic": "three"}, THREAD)

    expected = await scenario(lambda work: work())
    found = await (
        handler.kit.crash_everywhere(scenario, handler) if crashes else scenario(handler)
    )
    assert found == expected


async def test_a_failed_turn_is_saved_and_so_is_its_end_after_a_resume(handler, model):
    script, model.script = model.script, lambda request: 400
    agent = durable(create_agent(llm(), checkpointer=InMemorySaver()), "chat")

    def kept():
        return [message.content for message in agent.get_state(THREAD).values["messages"]]

    with pytest.raises(Exception, match="scripted"):
        await handler(lambda: agent.ainvoke(asking("hi"), THREAD))
    assert kept() == ["hi"]
    model.script = script
    await handler.run.resume()
    await handler.result()
    assert kept() == ["hi", "About hi"]


async def test_a_breakpoint_ends_the_call_and_the_next_carries_on(handler):
    graph = line(write, edit, checkpointer=InMemorySaver(), interrupt_before=["edit"])
    graph = durable(graph, "post")

    async def work():
        first = await graph.ainvoke({"topic": "owls"}, THREAD)
        return len(first["log"]), len((await graph.ainvoke(None, THREAD))["log"])

    assert await handler(work) == (1, 2)


async def test_a_subgraph_with_a_memory_is_refused_inside_a_step(handler):
    inner = line(note, checkpointer=True)

    def outer(state):
        return inner.invoke(state)

    graph = durable(line(outer, checkpointer=InMemorySaver()), "post")
    with pytest.raises(NotDurable, match="checkpointer=True"):
        await handler(lambda: graph.ainvoke({"topic": "owls"}, THREAD))


async def test_carrying_on_after_a_failure_repeats_no_finished_node(handler):
    made = []

    async def steady(state):
        made.append("steady")
        return {"log": ["steady"]}

    async def shaky(state):
        await asyncio.sleep(1)
        return {"log": [await attempt()]}

    @step
    async def attempt() -> str:
        made.append("shaky")
        if made.count("shaky") == 1:
            raise ConnectionError
        return "shaky"

    builder = StateGraph(Log).add_node(steady).add_node(shaky, metadata=IN_HANDLER)
    builder.add_edge(START, "steady").add_edge(START, "shaky")
    graph = durable(builder.compile(checkpointer=InMemorySaver()), "post")
    with pytest.raises(ConnectionError):
        await handler(lambda: graph.ainvoke({"topic": "owls"}, THREAD))
    assert (await handler(lambda: graph.ainvoke(None, THREAD)))["log"] == ["shaky", "steady"]
    assert made == ["steady", "shaky", "shaky"]
