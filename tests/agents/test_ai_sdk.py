"""The UI message stream of Vercel's AI SDK."""

import asyncio
import json
import socket
from contextlib import suppress
from pathlib import Path

import pytest
import uvicorn
from fastapi import FastAPI, Request

from perdure import (
    Actor,
    Denied,
    InvalidArguments,
    Retry,
    current_step,
    emit,
    handler,
    require_approval,
    step,
    take_messages,
    wait_signal,
)
from tests.agents.test_sse import KEY, serving
from tests.support.model_server import ModelServer
from tests.support.node import node
from tests.support.processes import phase
from tests.support.speakers import Speaker

CHAT = """
from pathlib import Path

GO, TRIED = Path(__file__).with_name("go"), Path(__file__).with_name("tried")

@step
async def say(text: str) -> None:
    current_step().stream(text)

@step
async def answer() -> None:
    current_step().stream("One clean " if TRIED.exists() else "Cut ")
    TRIED.touch()
    while not GO.exists():
        await asyncio.sleep(0.01)
    current_step().stream("answer.")

@step
async def send_email(to: str) -> str:
    return "sent"

@app.task
async def research() -> None:
    [looking] = plan(["look"])
    with looking:
        await asyncio.sleep(0.1)
        await say("Looking.")

@app.actor
class Chat(Actor):
    @handler
    async def say(self, text: str) -> None:
        await say("Let me see.")
        await asyncio.gather(answer(), research())
        await require_approval("send_email", {"to": "ada"})
        await send_email("ada")
"""


async def chunks(client, run):
    response = await client.get("/", params={"run": run.id}, headers={"Last-Event-ID": "3"})
    assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
    *lines, last = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


def of_type(found, start):
    return [chunk for chunk in found if chunk["type"].startswith(start)]


@pytest.mark.slow
async def test_the_real_sdk_ends_with_one_clean_message_after_a_death_and_a_reload(fleet, tmp_path):
    module = fleet.deploy(CHAT)
    app, Chat, api = module.app, module.Chat, FastAPI()
    doomed = await asyncio.to_thread(fleet.start)
    options = {"protocol": "ai-sdk", "descendants": True, "results": True}

    @api.post("/api/chat")
    async def send(request: Request):
        body = await request.json()
        run = await Chat.ref(body["id"]).say.send(body["messages"][-1]["parts"][0]["text"])
        return await app.event_stream(request, run, **options)

    @api.get("/api/chat/{key}/stream")
    async def resume(key: str, request: Request):
        return await app.event_stream(request, Chat, key, **options)

    @api.post("/crash")
    def crash():
        doomed.crash()
        fleet.start()

    @api.post("/go")
    def go():
        module.GO.touch()

    @api.post("/approvals/{id}")
    async def grant(id: str):
        await app.approvals.grant(id)

    (tmp_path / "page.mjs").write_text(Path(__file__).with_name("ai_sdk_page.mjs").read_text())
    server = uvicorn.Server(uvicorn.Config(api, log_config=None, lifespan="off"))
    async with app:
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        served = asyncio.create_task(server.serve([listener]))
        try:
            seen = json.loads(await node(tmp_path, "page.mjs", url))
        finally:
            server.should_exit = True
            await served

    def texts(message):
        return sorted((part["type"], part["text"]) for part in message["parts"] if "text" in part)

    before = [("reasoning", "Looking."), ("text", "Let me see.")]
    assert texts(seen["live"][1]) == [*before, ("text", "One clean ")]
    _, message = seen["last"]
    assert texts(message) == [*before, ("text", "One clean answer.")]
    assert seen["status"] == "ready"
    [run], [plan] = of_type(message["parts"], "data-run"), of_type(message["parts"], "data-plan")
    assert (run["data"]["name"], run["data"]["phase"]) == ("research", "done")
    assert plan["data"]["items"] == [{"text": "look", "state": "done"}]
    [tool] = of_type(message["parts"], "tool-send_email")
    assert (tool["input"], tool["output"]) == ({"to": "ada"}, "sent")
    assert tool["approval"]["approved"]


async def test_a_retry_takes_back_its_text_and_secrets_and_errors_stay_behind(app):
    @step(retry=Retry(attempts=2, backoff=0.001))
    async def answer() -> None:
        current_step().stream(f"Attempt {current_step().attempt}: {KEY}")
        raise ValueError("in /srv/app.py")

    @app.task
    async def turn() -> None:
        emit("odd", {frozenset(): 1})
        await answer()

    async with serving(app, None, protocol="ai-sdk") as client:
        found = await chunks(client, await turn.spawn())
    *_, reset = (at for at, chunk in enumerate(found) if chunk["type"] == "reset-step")
    assert [c["delta"] for c in of_type(found[reset:], "text-delta")] == ["Attempt 2: [secret]"]
    assert of_type(found[reset:], "data-event")[0]["unsendable"]
    assert found[-1] == {"type": "error", "errorText": "ValueError"}
    assert KEY not in str(found) and "/srv" not in str(found)


async def test_a_denial_and_a_forced_cancel_close_their_tool_calls(app):
    @app.task
    async def turn() -> None:
        with suppress(Denied):
            await require_approval("first")
        await require_approval("second")

    async with serving(app, None, protocol="ai-sdk") as client:
        run = await turn.spawn()
        reading = asyncio.create_task(chunks(client, run))
        async for event in run.events():
            if event.name == "requested" and event.data["tool"] == "first":
                await app.approvals.deny(event.data["id"], "Not now")
            elif event.name == "requested":
                await run.cancel(force=True)
        found = await reading
    assert [c["reason"] for c in of_type(found, "tool-approval-res")] == ["Not now", "withdrawn"]
    assert len(of_type(found, "tool-output-denied")) == 2 and found[-1] == {"type": "abort"}


@pytest.mark.parametrize("results", [False, True])
async def test_a_tools_values_are_sent_only_with_results(app, results):
    @step(name="agent.tool.look_up")
    async def look_up(query: str) -> dict:
        return {"api_key": "hunter2", "found": 1}

    @app.task
    async def turn() -> None:
        await look_up("owls")
        await look_up("x" * 230 + " " + KEY * 3)

    async with serving(app, None, protocol="ai-sdk", results=results) as client:
        found = await chunks(client, await turn.spawn())
    short, long = of_type(found, "tool-input")
    output = of_type(found, "tool-output")[0]["output"]
    assert short["toolName"] == "look_up" and "sk-proj" not in str(long)
    assert (short["input"], output) == (
        ({"query": "owls"}, {"api_key": "[secret]", "found": 1}) if results else ({}, None)
    )


async def test_an_actor_gives_its_current_run_and_a_message_ends_before_its_children(app):
    speaker = Speaker(app)

    @app.task
    async def endless() -> None:
        await wait_signal("never")

    @app.task
    async def turn() -> None:
        await endless.options(id="endless").spawn()

    async with serving(app, speaker.Chat, protocol="ai-sdk", descendants=True) as client:
        assert (await client.get("/")).status_code == 204
        run = await speaker.start()
        async with client.stream("GET", "/") as response:
            speaker.end("result", "Hello.")
            text = (await response.aread()).decode()
        assert run.id in text and "Hello." in text
        assert (await client.get("/")).status_code == 204
        assert (await chunks(client, await turn.spawn()))[-1]["type"] == "finish"
        await phase(app.get_run("endless"), "waiting")
        for options in {"protocol": "vercel"}, {"protocol": "ai-sdk", "kinds": ["chunk"]}:
            with pytest.raises(InvalidArguments, match="protocol"):
                await app.event_stream(None, run, **options)


def pydantic_agent(url, refund, note):
    from pydantic_ai import Agent, Tool
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from perdure.pydantic_ai import Durability

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="unused"))
    tools = [Tool(refund, requires_approval=True), note]
    return Agent(model, name="shop", tools=tools, capabilities=[Durability()]).run


def openai_agent(url, refund, note):
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, function_tool
    from openai import AsyncOpenAI

    from perdure.openai_agents import DurableRunner

    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url, api_key="unused"))
    tools = [function_tool(refund, needs_approval=True), function_tool(note)]
    agent = Agent(name="shop", model=model, tools=tools)
    return lambda text: DurableRunner().run(
        agent, text, run_config=RunConfig(tracing_disabled=True)
    )


def langchain_agent(url, refund, note):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_openai import ChatOpenAI

    from perdure.langgraph import durable

    model = ChatOpenAI(model="m", base_url=url, api_key="unused")
    asking = HumanInTheLoopMiddleware({"refund": True})
    graph = durable(create_agent(model, [refund, note], middleware=[asking]), "shop")
    return lambda text: graph.ainvoke({"messages": [("user", text)]})


@pytest.mark.slow
@pytest.mark.parametrize("make", [pydantic_agent, openai_agent, langchain_agent])
async def test_a_frameworks_approved_call_is_one_tool_part(app, make):
    async def refund(order: str) -> str:
        """Refund an order."""
        return f"{order} refunded"

    async def note(text: str) -> None:
        """Take a note."""

    long = {"text": "A long note. " * 100}
    calls = [[("refund", {"order": "A"})], [("note", long)], "Done."]
    with ModelServer(lambda r: calls.pop(0)) as model:
        ask = make(model.url, refund, note)

        @app.task
        async def turn() -> None:
            await ask("Refund A")

        async with serving(app, None, protocol="ai-sdk", results=True) as client:
            run = await turn.spawn()
            async for event in run.events():
                if event.name == "requested":
                    await app.approvals.grant(event.data["id"])
            await run.result()
            found = await chunks(client, run)
    call, _, _, outcome, noted, _ = of_type(found, "tool-")
    assert noted["input"] == long
    assert (call["toolName"], call["input"]) == ("refund", {"order": "A"})
    assert (outcome["toolCallId"], outcome["output"]) == (call["toolCallId"], "A refunded")


def story(found):
    """The texts and the tools' outcomes, in order."""
    tools = {c["toolCallId"]: c["toolName"] for c in of_type(found, "tool-input")}
    told = [c for c in found if c["type"] in ("text-delta", "tool-output-available")]
    return [c.get("delta") or tools[c["toolCallId"]] for c in told]


@step
async def say(text: str) -> None:
    current_step().stream(text)


async def test_a_follow_up_that_is_taken_gets_the_rest_of_the_turn_and_long_inputs_are_whole(app):
    long = "A line of a letter.\n" * 200

    @step(name="agent.tool.post")
    async def post(letter: str) -> None: ...

    @app.actor
    class Chat(Actor):
        @handler
        async def turn(self, takes: bool) -> None:
            await say("First.")
            if takes:
                await take_messages(timeout=60)
                await say("Second.")
            await post(long + str(takes))

    async with serving(app, Chat, protocol="ai-sdk", results=True, descendants=True) as client:
        await Chat.ref("c").turn(False)
        first, second = await Chat.ref("c").turn.send(True), await Chat.ref("c").turn.send(False)
        found = await chunks(client, second)
        assert story(await chunks(client, first)) == ["First.", "Second.", "post"]
    assert story(found) == ["Second.", "post"]
    assert (found[0]["messageId"], found[-1]["type"]) == (second.id, "finish")
    assert of_type(found, "tool-input")[0]["input"] == {"letter": long + "True"}


@pytest.mark.parametrize("way", ["fork", "resume"])
@pytest.mark.parametrize("mails_again", [False, True])
async def test_a_run_that_goes_back_shows_only_what_it_stands_on(app, way, mails_again):
    answers = ["Right.", "Wrong."]

    @step
    async def answer() -> str:
        current_step().stream(answers[-1])
        return answers.pop()

    @step(name="agent.tool.refund")
    async def refund() -> None: ...

    @step(name="agent.tool.mail", at_most_once=True)
    async def mail() -> None: ...

    @app.task
    async def child() -> None:
        await say("Looking.")

    @app.task
    async def turn() -> None:
        await child()
        await require_approval("refund")
        await refund()
        is_wrong = await answer() == "Wrong."
        if is_wrong or mails_again:
            await mail()
        assert not is_wrong

    async with serving(app, None, protocol="ai-sdk", descendants=True) as client:
        run = await turn.spawn()
        async for event in run.events():
            if event.name == "requested":
                await app.approvals.grant(event.data["id"])
        run = await getattr(run, way)(at=(await run.steps())[1].seq) or run
        found = await chunks(client, run)
    assert story(found) == ["refund", "Right.", "mail"][: 2 + mails_again]
    assert len(of_type(found, "tool-input")) == 1 + mails_again and found[-1]["type"] == "finish"
    assert len(of_type(found, "reasoning-delta")) == (way == "resume")


async def test_a_fresh_start_replaces_the_message(app):
    answers = ["Right.", "Wrong."]

    @step
    async def answer() -> str:
        current_step().stream(answers[-1])
        return answers.pop()

    @app.task
    async def turn() -> None:
        assert await answer() == "Right."

    async with serving(app, None, protocol="ai-sdk") as client:
        run = await turn.spawn()
        assert story(await chunks(client, run)) == ["Wrong."]
        await run.resume(fresh=True)
        assert story(await chunks(client, run)) == ["Right."]
