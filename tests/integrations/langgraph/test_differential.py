"""Each kind of graph, plainly and durably: the same requests and the same answer."""

import json
import re
from collections import Counter
from copy import deepcopy

import pytest
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from perdure.langgraph import durable
from tests.integrations.langgraph.graphs import KINDS
from tests.support.model_server import TOKENS

#: How many requests may be in flight at a crash, where that is more than one.
IN_FLIGHT = {"send_to_subgraphs": 3, "functional": 2, "agents_as_tools": 2}
PAUSING = {"agent_with_a_person", "agents_as_tools", "interrupts_in_a_subgraph", "functional"}


def answer_to(value):
    if isinstance(value, dict) and "action_requests" in value:
        edited = {"name": "find", "args": {"item": "edited"}}
        return {"decisions": [{"type": "edit", "edited_action": edited}]}
    return f"yes to {value}"


async def ask(question):
    return answer_to(question.value)


def without_ids(text):
    return re.sub(r"call_\d+|(lc_run--)?[0-9a-f]{8}-[0-9a-f-]{27}", "ID", text)


def shown(value):
    def plain(item):
        return {"class": type(item).__name__, **vars(item)}

    return without_ids(json.dumps(value, default=plain, sort_keys=True))


def taken(model):
    requests = Counter(shown(request.body) for request in model.requests)
    model.requests.clear()
    return requests


async def plainly(name):
    graph, input = KINDS[name](**({"checkpointer": InMemorySaver()} if name in PAUSING else {}))
    config = {"configurable": {"thread_id": "plain"}}
    while (output := await graph.ainvoke(input, config, version="v2")).interrupts:
        input = Command(resume={each.id: answer_to(each.value) for each in output.interrupts})
    return output.value if name != "state_changed_in_place" else dict(output.value)


def durably(name):
    graph, input = KINDS[name]()
    graph = durable(graph, "graph", interrupts=ask)
    return lambda: graph.ainvoke(deepcopy(input))


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
async def test_with_a_crash_at_every_step(handler, model, name):
    expected, sent = shown(await plainly(name)), taken(model)
    repeats = []

    async def scenario():
        answer = shown(await handler(durably(name)))
        made = taken(model)
        assert made.keys() == sent.keys() and made >= sent
        repeats.append((made - sent).total())
        if not repeats[-1]:
            assert (await handler.run.status()).usage.tokens == sent.total() * TOKENS
        return answer

    assert await handler.kit.crash_everywhere(scenario) == expected
    assert repeats[0] == 0 and 1 <= max(repeats) <= IN_FLIGHT.get(name, 1)


@pytest.mark.parametrize("name", ["tool_node", "send_to_subgraphs", "store_and_cache"])
async def test_the_streams_of_a_replay_equal_the_plain_runs(handler, model, name):
    async def chunks(graph, input):
        modes = ["values", "updates", "custom", "messages", "tools"]
        found, texts = Counter(), {}
        async for namespace, mode, data in graph.astream(input, stream_mode=modes, subgraphs=True):
            if mode == "messages":
                message, about = data
                assert isinstance(message, BaseMessage)
                key = message.id, namespace, about["langgraph_node"], about.get("ls_model_name")
                texts[key] = texts.get(key, "") + message.text
            else:
                found[shown([namespace, mode, data])] += 1
        return found, sorted(shown([*key[1:], text]) for key, text in texts.items())

    with pytest.MonkeyPatch.context() as patch:  # as the adapter does, to count the tokens
        patch.setattr("langchain_openai.ChatOpenAI._should_stream_usage", lambda *a, **k: True)
        expected, sent = await chunks(*KINDS[name]()), taken(model)
    graph, input = KINDS[name]()
    graph = durable(graph, "graph")
    found, texts = await handler(lambda: chunks(graph, input))
    assert found == expected[0]
    assert texts == expected[1]
    assert taken(model) == sent
