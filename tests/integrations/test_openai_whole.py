"""The OpenAI Agents SDK's streams, sessions, servers, traces and bills, beyond one plain run."""

import asyncio
import json
from pathlib import Path

import agents
import openai
import pytest
from agents import Agent, function_tool
from agents.testing import function_call
from agents.tracing.processors import BatchTraceProcessor

from perdure import (
    Actor,
    App,
    Budget,
    BudgetExceeded,
    ConfigError,
    NoPrice,
    NotDurable,
    handler,
    testing,
)
from perdure.integrations.common.pricing import Meter
from perdure.openai_agents import DurableRunner, ListSession, not_a_step
from tests.integrations.openai_kinds import KINDS, OwnSession, counter, weather
from tests.integrations.replays import live_and_replayed, shown_text
from tests.support.processes import until
from tests.support.responses_server import ResponsesServer, call, say

runner = DurableRunner()


@pytest.fixture
def endpoint():
    with ResponsesServer(lambda body: [say("Hello there, Ann.")]) as server:
        yield server


@pytest.fixture
async def agent(endpoint):
    async with openai.AsyncOpenAI(base_url=endpoint.url, api_key="unused", max_retries=0) as client:
        yield Agent("a", model=agents.OpenAIResponsesModel("openai/gpt-5.6-luna", client))


async def answer(agent, how, **options):
    if how != "run_streamed":
        return (
            await DurableRunner(stream=how == "stream").run(agent, "go", **options)
        ).final_output
    result = runner.run_streamed(agent, "go", **options)
    async for _ in result.stream_events():
        pass
    assert isinstance(result, agents.RunResultStreaming)
    return result.final_output


@pytest.mark.parametrize("how", ["run", "stream", "run_streamed"])
async def test_a_reply_that_is_cut_off_is_charged_with_its_cache(app, endpoint, agent, how):
    @app.task
    async def ask() -> str:
        return await answer(agent, how)

    endpoint.script = lambda body: {"output": [], "status": "incomplete"}
    async with app.worker():
        run = await ask.spawn()
        with pytest.raises(agents.ModelBehaviorError):
            await run.result()
        usage = (await run.status()).usage
    counts = {"input_tokens": 100, "output_tokens": 10}
    cached = counts | {"cache_read_tokens": 20, "cache_write_tokens": 30}
    assert usage.tokens == 110 and usage.cost == pytest.approx(Meter("gpt-5.6-luna").cost(cached))


async def test_an_inner_agent_with_no_price_stops_the_run(app, endpoint, agent):
    inner = Agent("b", model=agents.OpenAIResponsesModel("unlisted", agent.model._client))
    agent.tools.append(inner.as_tool("clerk", ""))

    @app.task
    async def ask() -> str:
        return await answer(agent, "run")

    endpoint.script = lambda body: [call("clerk", input="inner")]
    async with app.worker():
        with pytest.raises(NoPrice, match="unlisted"):
            await ask.options(budget=Budget(cost=1))()
    assert len(endpoint.requests) == 1


async def test_an_agent_that_a_tool_runs_plainly_is_charged(app, endpoint, agent):
    inner = Agent("b", model=agents.OpenAIResponsesModel("gpt-4o", agent.model._client))

    @function_tool
    async def clerk(ctx: agents.RunContextWrapper) -> str:
        result = await agents.Runner.run(inner, "inner")
        ctx.usage.add(result.context_wrapper.usage)
        return result.final_output

    async def tokens():
        return (await runner.run(agent, "go")).context_wrapper.usage.total_tokens

    agent.tools.append(clerk)
    replies = iter([[call("clerk")], [say("Inner.")], [say("Outer.")]])
    endpoint.script = lambda body: next(replies)
    run, live, replayed = await live_and_replayed(app, tokens)
    async with app:
        assert live == replayed == (await run.status()).usage.tokens == 330


CHATS = {}


class GlobalSession(OwnSession):
    async def add_items(self, items):
        CHATS.setdefault(self.session_id, []).extend(items)


async def test_a_session_in_a_global_is_refused(agent):
    app = App("global")

    @app.task
    async def ask() -> str:
        return await answer(agent, "run", session=GlobalSession())

    async with testing.env(app):
        with pytest.raises(NotDurable, match="GlobalSession keeps its items in memory"):
            await ask()


async def test_a_stored_session_keeps_the_turn_that_a_budget_stops(endpoint, agent, tmp_path):
    app, session = App("spent"), agents.SQLiteSession("ann", tmp_path / "chat.db")

    @app.task
    async def chat() -> None:
        for _ in range(2):
            await answer(agent, "run", session=session)

    async with testing.env(app):
        with pytest.raises(BudgetExceeded, match=r"agent\.model"):
            await chat.options(budget=Budget(tokens=1))()
    assert [item["role"] for item in await session.get_items()] == ["user", "assistant", "user"]
    session.close()


@pytest.mark.parametrize("meanwhile", ["cleared", "added to"])
async def test_a_compaction_loses_no_history(endpoint, agent, tmp_path, meanwhile):
    app, file = App("compaction"), tmp_path / "chat.json"
    first, later = ({"role": "user", "content": text} for text in ("first", "later"))
    summary = {"type": "compaction", "encrypted_content": "All that was said."}

    class InAFile(OwnSession):
        async def get_items(self, limit=None):
            return json.loads(file.read_text())

        async def add_items(self, items):
            file.write_text(json.dumps(await self.get_items() + items))

    def compact(body):
        """Leaves the file as a worker that died while replacing it would, or another writer."""
        file.write_text(json.dumps([] if meanwhile == "cleared" else [first, later]))
        return [summary]

    @app.task
    async def shorten() -> None:
        session = agents.OpenAIResponsesCompactionSession("ann", InAFile(), client=client)
        await session.run_compaction({"force": True, "compaction_mode": "input"})

    client, endpoint.script = agent.model._client, compact
    file.write_text(json.dumps([first]))
    async with testing.env(app):
        await shorten()
    kept = [item.get("content", item.get("type")) for item in json.loads(file.read_text())]
    assert kept == (["compaction"] if meanwhile == "cleared" else ["first", "later"])


async def test_a_stream_that_the_handler_cancels_keeps_its_calls(app, endpoint, agent):
    async def turn():
        async def slow() -> str:
            result.cancel()
            await asyncio.Future()

        stopping = agent.clone(tools=[not_a_step(function_tool(slow))])
        result = runner.run_streamed(stopping, "go", session=(session := ListSession([])))
        async for _ in result.stream_events():
            pass
        return [item.get("type") for item in session.items]

    endpoint.script = lambda body: [call("slow")]
    _, live, replayed = await live_and_replayed(app, turn)
    assert live == replayed == [None, "function_call", "function_call_output"]


@pytest.mark.parametrize("how", ["stream", "run_streamed"])
async def test_a_progress_message_does_not_end_a_streamed_run(app, endpoint, agent, how):
    persistent = {"experimental": {"persistent": {"deadline": "24h"}}}
    agent.model_settings = agents.ModelSettings(reasoning=persistent)
    replies = iter([{"output": [say("Working. ")], "end_turn": False}, [say("42")]])
    endpoint.script = lambda body: next(replies)
    run, live, replayed = await live_and_replayed(app, lambda: answer(agent, how))
    async with app:
        assert (live, replayed, await shown_text(run)) == ("42", "42", "Working. 42")


@pytest.mark.parametrize("order", [("run", "run_streamed"), ("run_streamed", "run")])
async def test_a_deploy_may_start_or_stop_streaming(app, endpoint, agent, order):
    ways = iter(order)
    _, live, replayed = await live_and_replayed(app, lambda: answer(agent, next(ways, order[1])))
    assert live == replayed == "Hello there, Ann." and len(endpoint.requests) == 1


@pytest.mark.parametrize("how", ["run", "run_streamed"])
@pytest.mark.parametrize("ending", ["model fails", "cancel"])
async def test_a_chat_keeps_what_a_broken_turn_did(app, endpoint, agent, ending, how):
    waiting = asyncio.Event()

    @function_tool
    async def slow() -> str:
        waiting.set()
        await asyncio.Future()

    @app.actor
    class Chat(Actor):
        history: list[dict] = []

        @handler(on_failure="keep")
        async def say(self) -> str:
            return await answer(agent, how, session=ListSession(self.history))

    async def weather_is_recorded():
        async for event in run.events():
            if event.kind == "step" and event.name == "agent.tool.weather":
                return

    agent.tools += [weather, slow]
    first = [call("weather", city="Oslo")] + [call("slow")] * (ending == "cancel")
    broken = [{"output": [], "status": "failed"}] * (ending != "cancel")
    replies = iter([first, *broken, [say("Done.")]])
    endpoint.script = lambda body: next(replies)
    async with app.worker():
        run = await Chat.ref("ann").say.send()
        if ending == "cancel":
            await waiting.wait()
            await weather_is_recorded()
            await run.cancel()
        assert await Chat.ref("ann").say() == "Done."
    told = [
        i.get("output") or i.get("name") or i["content"] for i in endpoint.requests[-1]["input"]
    ]
    if ending == "cancel":
        assert told.pop(3) == "slow" and "may or may not have taken effect" in told.pop(3)
    assert told == ["go", "weather", "degrees=4", "go"]


@pytest.mark.parametrize(
    ("make", "error"),
    [(lambda: agents.SQLiteSession("ann"), ConfigError), (OwnSession, NotDurable)],
)
async def test_a_session_that_a_crash_would_empty_is_refused(app, agent, make, error):
    session = make()

    @app.task
    async def ask() -> str:
        return await answer(agent, "run", session=session)

    async with app.worker():
        with pytest.raises(error, match="ListSession"):
            await ask()


async def test_a_conversation_on_the_server_is_made_once(app, monkeypatch):
    made = []

    async def start(client):
        made.append(f"conv_{len(made)}")
        return made[-1]

    class Client:
        conversations = items = property(lambda self: self)

        async def list(self, **options):
            return
            yield

    async def work():
        session = agents.OpenAIConversationsSession(openai_client=Client())
        await session.get_items()
        return session.session_id

    module = agents.memory.openai_conversations_session
    monkeypatch.setattr(module, "start_openai_conversations_session", start)
    _, live, replayed = await live_and_replayed(app, work)
    assert [live] == [replayed] == made


@pytest.mark.parametrize("connected_by", ["handler", "careless handler", "program"])
async def test_an_mcp_server_is_started_once_and_ended(
    app, endpoint, agent, tmp_path, connected_by
):
    server = counter(tmp_path)
    agent.mcp_servers.append(server)
    endpoint.script = KINDS["mcp_server"][1]

    async def work():
        if connected_by != "program":
            await server.connect()
        text = await answer(agent, "run")
        if connected_by == "handler":
            await server.cleanup()
        return text

    async def has_ended():
        return "end" in Path(tmp_path, "mcp.log").read_text().split()

    if connected_by == "program":
        async with server:
            await live_and_replayed(app, work)
    else:
        await live_and_replayed(app, work)
    await until(has_ended)
    log = Path(tmp_path, "mcp.log").read_text().split()
    assert (log.count("start"), log.count("tools/call")) == (1, 1)
    assert endpoint.requests[-1]["input"][-1]["output"] == [{"type": "input_text", "text": "5"}]


async def test_a_trace_is_sent_once_and_whole(endpoint, agent):
    app, sent = App("traced"), []

    class Exporter:
        def export(self, items):
            sent.extend(item.export() for item in items)

    async def work():
        with agents.trace("story"):
            await answer(agent, "run")

    def shape():
        processor.force_flush()
        names = {each["id"]: each.get("span_data", {"type": "trace"})["type"] for each in sent}
        assert len(names) == len(sent)
        found = [
            (names[s["id"]], names[s.get("parent_id") or s.get("trace_id", s["id"])]) for s in sent
        ]
        sent.clear()
        return sorted(found)

    agent.tools.append(weather)
    endpoint.script = lambda body: [
        say("ok") if body["input"][1:] else call("weather", city="Oslo")
    ]
    durable = app.task(work)
    agents.set_trace_processors([processor := BatchTraceProcessor(Exporter())])
    agents.set_tracing_disabled(False)
    try:
        async with testing.env(app) as t:
            await t.crash(during="agent.tool.weather")
            await durable()
        replayed = shape()
        await work()
        assert replayed == shape() and ("response", "custom") in replayed
    finally:
        agents.set_tracing_disabled(True)
        agents.set_trace_processors([])
        processor.shutdown()


@pytest.mark.parametrize("how", ["run", "run_streamed"])
async def test_the_model_and_a_tool_are_mocked_by_name(endpoint, agent, how):
    app = App("mocked")
    agent.tools.append(weather)

    @app.task
    async def ask() -> str:
        return await answer(agent, how)

    def model(input):
        return input[-1].get("output") or [function_call("weather", {"city": "Oslo"}, call_id="1")]

    async with testing.env(app) as t:
        t.mock("agent.model", model)
        t.mock("agent.tool.weather", lambda city: f"Snow in {city}")
        assert await ask() == "Snow in Oslo"
    assert not endpoint.requests
