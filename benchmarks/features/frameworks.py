"""Agent frameworks.

Each agent makes one request to a model in this process that answers at once. The figures are this
process's CPU time, with the worker in it, less that of the same agent with no adapter. The
LangGraph agent is a graph of one node, so a request is also a node.
"""

import itertools
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import agents
import pydantic_ai
import uvloop
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from openai.types.responses import ResponseOutputMessage, ResponseOutputText
from pydantic_ai.models.function import FunctionModel

from benchmarks.apps import work
from benchmarks.features import Figure
from benchmarks.features._stored import stored_runs
from benchmarks.workloads import expect
from perdure import App
from perdure.langgraph import durable as durable_graph
from perdure.openai_agents import DurableRunner
from perdure.pydantic_ai import Durability
from perdure_actors.client.events import follow
from perdure_streams.protocol import entries

TEXT = "Forty words or so, as in a chat. " * 6
HISTORIES = (2, 500)
REQUESTS = 20

#: Asks the model once, through the adapter or not.
Ask = Callable[[bool], Awaitable[object]]


def measure(quick: bool) -> list[Figure]:
    pydantic_ai.BANNER_ENABLED = False
    agents.set_tracing_disabled(True)
    return uvloop.run(_all(1 if quick else 7))


async def _all(rounds: int) -> list[Figure]:
    figures = []
    makers = {
        "pydantic-ai": _pydantic_ai,
        "OpenAI Agents SDK": _openai_agents,
        "LangGraph": _langgraph,
    }
    async with stored_runs(0) as connected:
        for name, make in makers.items():
            for length in HISTORIES:
                what = f"{name}, a history of {length} messages"
                figures += await compare(App(connected.name), what, make(length), rounds)
    return figures


async def compare(
    app: App, what: str, ask: Ask, rounds: int, how: str = "the adapter"
) -> list[Figure]:
    async def converse(durable: bool) -> None:
        for _ in range(REQUESTS):
            await ask(durable)

    task = app.task(converse)
    async with app.worker():
        run = await task.spawn(True)  # both ways once, to warm them up
        await run.result()
        await converse(False)
        stored = await _bytes(app, (await run.status()).address)
        pairs = [(await _cpu(converse(False)), await _cpu(task(True))) for _ in range(rounds)]
    bare = statistics.median(bare for bare, _ in pairs)
    added = statistics.median(durable - bare for bare, durable in pairs)
    return [
        Figure(f"{what}: CPU a request, with no adapter", bare, "ms"),
        Figure(f"{what}: CPU that {how} and its step add (median of {rounds})", added, "ms"),
        Figure(f"{what}: stored for a {len(TEXT)}-byte answer", stored / REQUESTS, "bytes"),
    ]


async def _cpu(conversation: Awaitable[None]) -> float:
    work.tally["requests"] = 0
    began = time.process_time()
    await conversation
    took = time.process_time() - began
    expect("the model's requests", work.tally["requests"], REQUESTS)
    return took / REQUESTS * 1000


async def _bytes(app: App, address: str) -> int:
    size = steps = 0
    async with aclosing(follow(app.client.store, address, 0)) as stream:
        async for entry in stream:
            size += len(entry.head()) + len(entry.payload)
            steps += isinstance(entry, entries.Step)
            if isinstance(entry, entries.End):
                break
    expect("recorded steps", steps, REQUESTS)
    return size


def _pydantic_ai(length: int) -> Ask:
    def response() -> pydantic_ai.ModelResponse:
        usage = pydantic_ai.RequestUsage(input_tokens=100, output_tokens=50)
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(TEXT)], usage=usage)

    async def answer(messages: object, info: object) -> pydantic_ai.ModelResponse:
        work.tally["requests"] += 1
        return response()

    bare = pydantic_ai.Agent(FunctionModel(answer))
    adapted = pydantic_ai.Agent(FunctionModel(answer), name="agent", capabilities=[Durability()])
    history: list[pydantic_ai.ModelMessage] = []
    for _ in range(length // 2):
        history += [pydantic_ai.ModelRequest([pydantic_ai.UserPromptPart(TEXT)]), response()]
    return lambda durable: (adapted if durable else bare).run(TEXT, message_history=history)


class _Instant(agents.Model):
    async def get_response(self, *args: Any, **kwargs: Any) -> agents.ModelResponse:
        work.tally["requests"] += 1
        text = ResponseOutputText(type="output_text", text=TEXT, annotations=[])
        message = ResponseOutputMessage(
            id="msg", type="message", role="assistant", status="completed", content=[text]
        )
        usage = agents.Usage(requests=1, input_tokens=100, output_tokens=50, total_tokens=150)
        return agents.ModelResponse([message], usage, None)

    def stream_response(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _openai_agents(length: int) -> Ask:
    bare, adapted = (agents.Agent(name="agent", model=_Instant()) for _ in range(2))
    roles = ["user", "assistant"] * (length // 2) + ["user"]
    items: list[Any] = [{"role": role, "content": TEXT} for role in roles]
    runner = DurableRunner()
    return lambda durable: runner.run(adapted, items) if durable else agents.Runner.run(bare, items)


def _langgraph(length: int) -> Ask:
    usage: Any = {"input_tokens": 100, "output_tokens": 50, "total_tokens": 150}
    replies = (AIMessage(TEXT, usage_metadata=usage) for _ in itertools.count())
    model = GenericFakeChatModel(messages=replies)

    async def chat(state: MessagesState) -> dict[str, Any]:
        work.tally["requests"] += 1
        return {"messages": [await model.ainvoke(state["messages"])]}

    bare = StateGraph(MessagesState).add_node(chat).add_edge(START, "chat").compile()
    adapted = durable_graph(bare, "agent")
    kinds = [HumanMessage, AIMessage] * (length // 2) + [HumanMessage]
    history: Any = {"messages": [kind(TEXT, id=str(at)) for at, kind in enumerate(kinds)]}
    return lambda durable: (adapted if durable else bare).ainvoke(history)
