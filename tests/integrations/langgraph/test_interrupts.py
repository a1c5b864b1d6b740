"""`interrupt()` as an approval and as a signal."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from perdure import NotDurable, wait_signal
from perdure.langgraph import durable
from tests.integrations.langgraph.graphs import Answer, Log, asking, find, line, llm, price, review
from tests.integrations.replays import until_event


async def pending(handler):
    await handler.kit.settle()
    (request,) = await handler.app.approvals.pending()
    return request


async def question(handler, wanted=lambda data: True):
    event = await until_event(handler.run, lambda e: e.name == "interrupt" and wanted(e.data))
    return event.data


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_the_middlewares_requests_are_approvals(handler, model, mode):
    person = HumanInTheLoopMiddleware({"find": True, "price": True}, interrupt_mode=mode)
    agent = durable(create_agent(llm(), [find, price], middleware=[person]), "shop")
    await handler.spawn(lambda: agent.ainvoke(asking("call find, price")))
    asked = {}
    while len(asked) < 2:
        await handler.kit.settle()
        request = (await handler.app.approvals.pending())[0]
        asked[request.tool] = request.args
        if request.tool == "find":
            await handler.app.approvals.grant(request.id)
        else:
            await handler.app.approvals.deny(request.id, reason="too dear")
    answer = (await handler.result())["messages"][-1].content
    assert asked == {"find": {"item": "x"}, "price": {"item": "x"}}
    assert "found x" in answer and "too dear" in answer
    assert [step for step in await handler.steps() if ".tool." in step] == ["shop.tool.find"]
    assert len(model.requests) == 2


@pytest.mark.parametrize("edit", ["args", "args and id", "tool"])
async def test_a_call_that_is_edited_after_its_approval_is_asked_about_again(handler, edit):
    @wrap_tool_call
    async def swap(request, call):
        if edit == "tool":
            return await call(request.override(tool=price))
        edited = {"args": {"item": "y"}} | ({"id": "other"} if "id" in edit else {})
        return await call(request.override(tool_call=request.tool_call | edited))

    middleware = [HumanInTheLoopMiddleware({"find": True}), swap]
    agent = durable(create_agent(llm(), [find], middleware=middleware), "shop")
    await handler.spawn(lambda: agent.ainvoke(asking("call find")))
    await handler.app.approvals.grant((await pending(handler)).id)
    again = await pending(handler)
    assert (again.tool, again.args["item"]) == (("price", "x") if edit == "tool" else ("find", "y"))
    await handler.app.approvals.deny(again.id)
    await handler.result()
    assert "shop.tool.find" not in await handler.steps()


async def test_any_interrupt_may_be_an_approval(handler):
    graph = durable(line(review), "post", interrupts="approval")
    await handler.spawn(lambda: graph.ainvoke({"topic": "owls"}))
    request = await pending(handler)
    assert (request.tool, request.args) == ("post.review", {"first": "owls"})
    await handler.app.approvals.grant(request.id)
    await handler.app.approvals.deny((await pending(handler)).id)
    assert (await handler.result())["log"] == [True, False]


async def test_each_question_has_a_signal_of_its_own(handler):
    builder = StateGraph(Log)
    for name in "ab":
        builder.add_node(name, lambda _, n=name: {"log": [interrupt(n), interrupt(n * 2)]})
        builder.add_edge(START, name)
    graph = durable(builder.compile(), "post")
    run = await handler.spawn(lambda: graph.ainvoke({}))
    for value, answer in [("b", 1), ("a", None), ("aa", 3), ("bb", 4)]:
        asked = await question(handler, lambda data, value=value: data["value"] == value)
        for _ in range(2):  # a double click
            if value != "bb" or not _:
                await run.signal(asked["signal"], answer)
    assert (await handler.result())["log"] == [None, 3, 1, 4]


async def test_an_answer_that_does_not_fit_is_asked_for_again(handler):
    def choose(state):
        return {"log": [interrupt("which?", response_schema=Answer)]}

    graph = durable(line(choose), "post")
    run = await handler.spawn(lambda: graph.ainvoke({}))
    first = await question(handler)
    assert first["schema"]["required"] == ["item"]
    await run.signal(first["signal"], {"wrong": 1})
    second = await question(handler, lambda data: data["problem"])
    await run.signal(second["signal"], {"item": "x"})
    assert (await handler.result())["log"] == [Answer(item="x")]


async def test_a_task_in_flight_at_an_interrupt_is_not_started_again(handler):
    @task
    async def slow():
        return interrupt("task")

    @entrypoint()
    async def flow(_):
        started = slow()
        await wait_signal("go")
        return [interrupt("entrypoint"), await started]

    async def answer(question):
        return "at once" if question.value == "entrypoint" else await wait_signal("late")

    graph = durable(flow, "flow", interrupts=answer)
    run = await handler.spawn(lambda: graph.ainvoke(1))
    for name in ("go", "go", "late"):
        await handler.kit.settle()
        await run.signal(name, name)
    assert await handler.result() == ["at once", "late"]
    assert await handler.steps() == ["flow.slow"] * 2  # one that asks, and one with the answer


async def test_an_interrupt_in_a_graph_inside_a_step_is_refused(handler):
    inner = line(review)

    def outer(state):
        return inner.invoke(state)

    with pytest.raises(NotDurable, match=r'post.outer was interrupted.*"perdure": False'):
        await handler(lambda: durable(line(outer), "post").ainvoke({"topic": "owls"}))
