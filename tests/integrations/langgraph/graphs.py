"""One graph of each kind. Each function gives the graph, compiled with `options`, and its input."""

import asyncio
import operator
from dataclasses import dataclass, field
from typing import Annotated, Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    LLMToolEmulator,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    dynamic_prompt,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import RemoveMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_store, get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

KINDS = {}
IN_HANDLER = {"perdure": False}


def kind(build):
    KINDS[build.__name__] = build
    return build


def llm(**options):
    return ChatOpenAI(**{"model": "gpt-4o", "max_retries": 0} | options)


def script(request):
    """The prompt `call a, b` has the tools a and b called. Any other is echoed."""
    if request.results:
        return ("From ", " | ".join(request.results))
    if request.prompt.startswith("call "):
        return [(name, {"item": "x"}) for name in request.prompt[5:].split(", ")]
    return ("About ", request.prompt[:40])


def asking(text):
    return {"messages": [("user", text)]}


class Log(TypedDict, total=False):
    topic: str
    log: Annotated[list, operator.add]


def line(*nodes, state=Log, **options):
    """A graph that runs these in turn. Each is a node, or a node and its options."""
    builder, last = StateGraph(state), START
    for each in nodes:
        node, more = each if isinstance(each, tuple) else (each, {})
        name = getattr(node, "__name__", None) or node.get_name()
        builder.add_node(name, node, **more).add_edge(last, last := name)
    return builder.compile(**options)


async def write(state):
    return {"log": [(await llm().ainvoke(f"write {state['topic']}")).content]}


def edit(state):
    return {"log": [llm().invoke(f"edit {state['log'][-1]}").content]}


def review(state):
    return {"log": [interrupt({"first": state["topic"]}), interrupt("second")]}


@tool
async def find(item: str) -> str:
    """Finds."""
    return f"found {item}"


@tool
def price(item: str) -> dict:
    """Prices."""
    return {item: 5}


@tool
def broken(item: str) -> str:
    """Fails."""
    raise LookupError(f"no {item}")


@tool
def strict(item: int) -> str:
    """Gets the wrong type."""
    raise AssertionError


class Answer(BaseModel):
    item: str


@kind
def sync_and_async_nodes(**options):
    prompt = ChatPromptTemplate.from_template("name {topic}")
    chain = (prompt | llm() | StrOutputParser() | (lambda text: {"log": [text]})).with_config(
        run_name="name"
    )
    return line(write, edit, chain, **options), {"topic": "owls"}


@kind
def tool_node(**options):
    model = llm().bind_tools(tools := [find, price, broken])
    builder = StateGraph(MessagesState)
    builder.add_node("chat", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    builder.add_edge(START, "chat").add_edge("tools", "chat")
    builder.add_conditional_edges("chat", tools_condition)
    return builder.compile(**options), asking("call find, price, broken, made_up")


@kind
def agent_with_middleware(**options):
    middleware = [
        dynamic_prompt(lambda request: f"{len(request.messages)} messages"),
        ToolRetryMiddleware(max_retries=1, initial_delay=0.001, tools=["broken"]),
    ]
    agent = create_agent(llm(), [broken, strict], middleware=middleware, **options)
    return agent, asking("call broken, strict")


@kind
def agent_on_the_responses_api(**options):
    return create_agent(llm(use_responses_api=True), [find], **options), asking("call find")


@kind
def agent_with_structured_output(**options):
    agent = create_agent(llm(), response_format=ToolStrategy(Answer), **options)
    return agent, asking("call Answer")


@kind
def agent_that_summarizes(**options):
    summarizer = SummarizationMiddleware(llm(), trigger=("messages", 3), keep=("messages", 1))
    history = [("user", "one"), ("ai", "two"), ("user", "three")]
    return create_agent(llm(), middleware=[summarizer], **options), {"messages": history}


@kind
def agent_with_a_person(**options):
    person = HumanInTheLoopMiddleware({"find": True})
    return create_agent(llm(), [find], middleware=[person], **options), asking("call find")


@kind
def agents_as_tools(**options):
    inner = create_agent(llm(), [find])

    @tool
    def whole(item: str) -> str:
        """One step."""
        return inner.invoke(asking(f"whole {item}"))["messages"][-1].content

    @tool
    async def stepwise(item: str, runtime: ToolRuntime) -> Command:
        """Steps of its own."""
        text = (await inner.ainvoke(asking("call find")))["messages"][-1].content
        reply = ToolMessage(f"{text} {interrupt('fine?')}", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [reply]})

    stepwise.metadata = IN_HANDLER
    return create_agent(llm(), [whole, stepwise], **options), asking("call whole, stepwise")


@kind
def send_to_subgraphs(**options):
    class Output(TypedDict):
        log: list

    inner = StateGraph(Log, output_schema=Output).add_node(write).add_edge(START, "write")
    builder = StateGraph(Log).add_node("each", inner.compile()).add_node(edit)
    builder.add_conditional_edges(START, lambda _: [Send("each", {"topic": t}) for t in "aab"])
    return builder.add_edge("each", "edit").compile(**options), {"topic": "all"}


@kind
def commands(**options):
    def leave(state):
        return Command(graph=Command.PARENT, goto="last", update={"log": ["left"]})

    inner = line(leave)

    def go_on(state):
        return Command(graph=Command.PARENT, goto="edit")

    def first(state):
        return Command(update={"log": ["first"]}, goto=Send("inside", {"topic": "sent"}))

    def inside(state):
        return inner.invoke(state)

    def last(state):
        return Command(update={"log": Overwrite(["only", *state["log"][-1:]])}, goto="beside")

    builder = StateGraph(Log).add_node(first).add_node(inside).add_node(last)
    builder.add_node("beside", line(go_on))
    return builder.add_node(edit).add_edge(START, "first").compile(**options), {"topic": "owls"}


@kind
def interrupts_in_a_subgraph(**options):
    return line(write, line(review, name="inner"), **options), {"topic": "owls"}


@kind
def functional(**options):
    @task
    def draft(topic):
        return llm().invoke(topic).content

    @task
    async def check(text):
        return interrupt(text)

    @entrypoint(store=InMemoryStore(), **options)
    async def essay(topics):
        drafts = await asyncio.gather(*map(draft, topics))
        await get_store().aput(("essays",), "last", {"drafts": drafts})
        verdicts = [interrupt("go on?"), await check(drafts[0])]
        return [(await get_store().aget(("essays",), "last")).value, verdicts]

    return essay, ["owls", "bats"]


@kind
def tasks_in_a_node(**options):
    @task
    def draft(topic):
        return llm().invoke(topic).content

    def plain(state):
        return {"log": [draft("owls").result()]}

    async def awaiting(state):
        return {"log": [await draft("bats")]}

    return line(plain, awaiting, **options), {"topic": ""}


@kind
def retries_and_an_error_handler(**options):
    async def flaky(state, runtime):
        await llm().ainvoke(f"try {runtime.execution_info.node_attempt}")
        raise ConnectionError("down")

    def recover(state, error):
        return {"log": [repr(error.error)]}

    recover.__annotations__["error"] = "NodeError"
    policy = RetryPolicy(initial_interval=0.001, max_attempts=2, jitter=False)
    node = flaky, {"retry_policy": policy, "error_handler": recover}
    return line(node, **options), {"topic": ""}


@dataclass
class Notes:
    items: list[str] = field(default_factory=list)


class Draft(BaseModel):
    notes: Notes
    extra: dict[str, Any] = {}
    answer: Answer | None = None


@kind
def state_changed_in_place(**options):
    def jot(state):
        state.notes.items.append("not returned")
        state.extra.pop("old")
        state.extra["new"] = Answer(item="nor this")

    def answer(state):
        state.answer = Answer(item=llm().invoke(state.notes.items[-1]).content)
        return state

    graph = line(jot, answer, state=Draft, **options)
    return graph, {"notes": Notes(), "extra": {"old": 1}}


@kind
def models_asked_in_the_handler(**options):
    async def route(state):
        await llm().ainvoke("which way?")
        return "agent"

    agent = create_agent(llm(), [find], middleware=[LLMToolEmulator(model=llm())])
    builder = StateGraph(MessagesState).add_node("agent", agent)
    return builder.add_conditional_edges(START, route).compile(**options), asking("call find")


@kind
def messages_removed_by_id(**options):
    def greet(state):
        return {"messages": [("ai", "hello"), ("user", "bye")]}

    def trim(state):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][:2]]}

    async def chat(state):
        return {"messages": await llm().ainvoke(state["messages"])}

    return line(greet, trim, chat, state=MessagesState, **options), asking("hi")


@kind
def store_and_cache(**options):
    def remember(state, store):
        store.put(("topics",), "last", {"topic": state["topic"]})
        get_stream_writer()({"remembered": state["topic"]})

    async def route(state, store):
        if len(state["log"]) == 2:
            return "__end__"
        return Send("write", (await store.asearch(("topics",)))[0].value)

    builder = StateGraph(Log).add_node(remember).add_node(write, cache_policy=CachePolicy())
    builder.add_edge(START, "remember").add_edge("write", "remember")
    builder.add_conditional_edges("remember", route)
    graph = builder.compile(store=InMemoryStore(), cache=InMemoryCache(), **options)
    return graph, {"topic": "owls"}
