"""Transcripts of adapted agents, and going back to one of their steps."""

import json
import random
import re

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AnyMessage, convert_to_messages
from langchain_core.tools import StructuredTool
from langgraph.types import Command
from pydantic_ai import MCPServerTool
from pydantic_ai.capabilities import NativeTool

from perdure import Actor, ConfigError, Omitted, RunParked, handler, record_http, step
from perdure import langgraph as graphs
from perdure import pydantic_ai as durable_ai
from perdure.openai_agents import ListSession
from perdure_actors.client.records import step_records
from perdure_streams.protocol.entries import Arguments
from perdure_streams.store.operations.reading import history
from tests.integrations import kits
from tests.integrations.langgraph.graphs import line, llm
from tests.integrations.replays import until_event
from tests.support.model_server import TOKENS
from tests.support.processes import until
from tests.support.stored import readable

KEY = "k3y-7f1c09ab44d2e6b8a1"
SECRET_SETTINGS = {"extra_headers": {"x-gateway": KEY}, "extra_body": {"route": {"api_key": KEY}}}


class PydanticAI(kits.PydanticAI):
    Message = pydantic_ai.ModelMessage

    def tune(self, **settings):
        self.agent.model_settings = settings

    async def turn(self, text, history):
        return (await durable_ai.run_turn(self.agent, text, history)).output


class OpenAIAgents(kits.OpenAIAgents):
    Message = dict

    def tune(self, **settings):
        self.agent.model_settings = agents.ModelSettings(**settings)

    async def turn(self, text, history):
        options = {"session": ListSession(history), "run_config": self.config}
        return (await self.runner.run(self.agent, text, **options)).final_output

    async def run(self, prompt):
        result = await self.runner.run(self.agent, prompt, run_config=self.config, max_turns=99)
        return result.final_output


class LangGraph:
    Message = AnyMessage

    def __init__(self, *tools, instructions=lambda: None, **options):
        self.tools, self.instructions, self.options, self.llm = tools, instructions, options, llm()

    @staticmethod
    def tool(fn, approval=False, **options):
        metadata = {"approval": approval} | ({"perdure": options} if options else {})
        return StructuredTool.from_function(coroutine=fn, description="A tool", metadata=metadata)

    def tune(self, extra_headers, **settings):
        self.llm = llm(model_kwargs={"extra_headers": extra_headers}, **settings)

    def graph(self):
        asked = {tool.name: True for tool in self.tools if tool.metadata["approval"]}
        middleware = [HumanInTheLoopMiddleware(asked)] if asked else []
        agent = create_agent(
            self.llm, self.tools, system_prompt=self.instructions(), middleware=middleware
        )
        return graphs.durable(agent, name="agent", **self.options)

    async def turn(self, text, history):
        return (await graphs.run_turn(self.graph(), text, history))["messages"][-1].text

    async def run(self, prompt):
        return await self.turn(prompt, [])


class Http:
    """A loop on the plain client, whose tools are steps."""

    Message = dict

    def __init__(self, *tools, instructions=lambda: "", model_step=None):
        self.tools, self.instructions = {tool.name: tool for tool in tools}, instructions
        self.client, self.options = openai.AsyncOpenAI(max_retries=0), model_step or {}

    @staticmethod
    def tool(fn, **options):
        return step(**options)(fn)

    async def turn(self, text, history):
        history.append({"role": "user", "content": text})
        while True:
            messages = [{"role": "system", "content": self.instructions()}, *history]
            with record_http(**self.options):
                reply = await self.client.chat.completions.create(model="gpt-4o", messages=messages)
            history.append((message := reply.choices[0].message).model_dump(exclude_none=True))
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = await self.tools[call.function.name](**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})

    async def run(self, prompt):
        return await self.turn(prompt, [])


FRAMEWORKS = [PydanticAI, OpenAIAgents, LangGraph]
frameworks = pytest.mark.parametrize("kit", FRAMEWORKS)
adapters = pytest.mark.parametrize("kit", [*FRAMEWORKS, Http])


def job_of(app, agent):
    @app.task
    async def job(prompt: str) -> str:
        return await agent.run(prompt)

    return job


def once_then_answer(tool, args):
    return lambda request: f"Got {request.results[0]}" if request.results else [(tool, args)]


async def double(n: int) -> dict:
    return {"twice": 2 * n}


async def ended(starting):
    await (run := await starting).result()
    return run, await run.steps()


@frameworks
async def test_a_request_is_whole_and_has_no_credential(app, server, model, kit):
    model.script = once_then_answer("double", {"n": 21})
    agent = kit(kit.tool(double), instructions=lambda: "Be brief.")
    agent.tune(temperature=0.25, **SECRET_SETTINGS)
    job = job_of(app, agent)
    async with app.worker():
        run, (first, tool, last) = await ended(job.spawn("Double it"))
        assert await readable(server, app, KEY) == []
        untyped = await step_records(app.client.store, run.id, typed=False)
    assert KEY in str(model.requests[0].body)
    asked = last.arguments
    assert asked["model"] == "gpt-4o" and asked["instructions"] == "Be brief."
    assert asked["settings"]["temperature"] == 0.25
    [offered] = asked["tools"]
    assert offered["name"] == "double" and list(offered["parameters"]["properties"]) == ["n"]
    assert first.arguments["messages"] == asked["messages"][:1] and len(asked["messages"]) == 3
    assert re.search("Double it.*21.*42", str(asked["messages"]))
    assert tool.arguments == {"n": 21}
    assert "Got" in str(untyped[2].result) and "twice" in str(untyped[1].result)
    if kit is PydanticAI:
        loaded = pydantic_ai.ModelMessagesTypeAdapter.validate_python(asked["messages"])
        assert loaded[2].parts[0].content == tool.result == {"twice": 42}
        assert last.result["parts"][0]["content"].startswith("Got")
    elif kit is OpenAIAgents:
        assert tool.result == {"twice": 42}
        assert last.result[0]["content"][0]["text"].startswith("Got")
    else:
        assert asked["input"]["messages"] == asked["messages"]
        assert convert_to_messages(asked["messages"])[2].content == tool.result.content
        assert last.result["messages"][0].text.startswith("Got")


@adapters
async def test_a_transcript_can_be_turned_off(app, model, kit):
    model.script = lambda request: "Hello"
    job = job_of(app, kit(instructions=lambda: "Be brief.", model_step={"transcript": False}))
    async with app.worker():
        _, [asked] = await ended(job.spawn("Hi"))
    assert {type(value) for value in asked.arguments.values()} == {Omitted}
    with pytest.raises(ConfigError, match="True or False"):
        durable_ai.Durability(tool_step={"transcript": "no"})


@adapters
@pytest.mark.parametrize("how", ["fork", pytest.param("resume", marks=pytest.mark.slow)])
async def test_100_steps_go_on_from_the_17th(app, model, kit, how):
    made, tone = [], ["Be curt."]

    async def count(n: int) -> int:
        made.append(n)
        return n

    def script(request):
        # Requests are the 1st, 9th, 17th step and so on, and the last round is short.
        calls = range(done := len(request.results), min(done + 7, 86))
        return [("count", {"n": n}) for n in calls] or "done"

    model.script, agent = script, kit(kit.tool(count), instructions=lambda: tone[0])

    @app.task
    async def job() -> str:
        answer = await agent.run("go")
        if how == "resume" and tone == ["Be curt."]:
            raise ValueError("too curt")
        return answer

    async with app.worker():
        run = await job.spawn()
        await until_event(run, lambda event: event.kind == "end")
        steps, tone[0] = await run.steps(), "Be kind."
        assert len(steps) == len(made) + len(model.requests) == 100
        made.clear(), model.requests.clear()
        # The instructions are part of an HTTP request's identity.
        options = {"at": steps[16].seq, "on_divergence": "keep" if kit is Http else "park"}
        if how == "fork":
            run = await run.fork(**options)
        else:
            await run.resume(**options)
        assert await run.result() == "done"
        steps, usage = await run.steps(), (await run.status()).usage
    assert len(made) + len(model.requests) == 84 and len(steps) == 100
    assert all("Be kind." in str(request.body) for request in model.requests)
    assert "Be curt." in str(steps[8].arguments) and "Be kind." in str(steps[16].arguments)
    assert usage.tokens == (12 if how == "fork" else 26) * TOKENS
    assert [each.inherited for each in steps] == [how == "fork"] * 16 + [False] * 84


@frameworks
@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_forks_result_stands_in(app, model, kit, stream):
    model.script = once_then_answer("double", {"n": 21})
    job = job_of(app, kit(kit.tool(double), stream=stream))
    async with app.worker():
        run, steps = await ended(job.spawn("go"))

        async def forked(at, result):
            fork = await run.fork(at=steps[at].seq, result=result)
            return await fork.result(), (await fork.status()).usage.tokens

        assert await forked(0, "No need") == ("No need", 0)
        assert await forked(1, "a lot") == ("Got a lot", TOKENS)
        for at, paid in enumerate([TOKENS, TOKENS, 0]):
            assert await forked(at, steps[at].result) == (await run.result(), paid)
        if kit is not LangGraph:
            with pytest.raises(TypeError, match="cannot be a int"):
                await forked(0, 7)


def chat_of(app, agent):
    @app.actor
    class Chat(Actor):
        history: list[agent.Message] = []

        @handler
        async def say(self, text: str) -> str:
            return await agent.turn(text, self.history)

    return Chat


@adapters
async def test_a_turn_forks_into_a_new_actor(app, model, kit):
    def said(request):
        return re.findall(r"word-\w+", json.dumps(request.body))

    model.script = lambda request: f"{len(said(request))} so far"
    chat = chat_of(app, kit(instructions=lambda: "Count."))
    async with app.worker():
        await chat.ref("ann").say("word-a")
        run, [asked] = await ended(chat.ref("ann").say.send("word-b"))
        await chat.ref("ann").say("word-c")
        fork = await run.fork(at=asked.seq, key="other")
        assert await fork.result() == "2 so far"
        await chat.ref("other").say("word-d")
        await chat.ref("ann").say("word-e")
    assert ["".join(w[-1] for w in said(r)) for r in model.requests[3:]] == ["ab", "abd", "abce"]


@adapters
@pytest.mark.parametrize("turns", [12, pytest.param(60, marks=pytest.mark.slow)])
async def test_a_chats_transcript_is_at_most_twice_its_text(app, model, kit, turns):
    rng, texts = random.Random(turns), []

    def text(size):
        """It hardly compresses."""
        texts.append("".join(rng.choices("abcdefghijklmnopqrstuvwxyz     ", k=size)).strip())
        return texts[-1]

    model.script, instructions = lambda request: text(500), text(1500)
    chat = chat_of(app, kit(kit.tool(double), instructions=lambda: instructions))
    async with app.worker():
        for _ in range(turns):
            run = await chat.ref("ann").say.send(text(120))
            await run.result()
        [asked] = await run.steps()
        stored = [e async for e in history(app.client.store, run.id.rpartition("~")[0], 0)]
    whole = str(asked.arguments)
    assert all(each in whole for each in texts[:-1])
    kept = [e for e in stored if isinstance(e, Arguments)]
    size = sum(len(e.payload) + len(e.digests) + len(repr(e.sequences)) + 60 for e in kept)
    assert len(kept) == turns and size <= 2 * sum(map(len, texts))


@adapters
async def test_a_later_at_most_once_tool_is_not_run_twice(app, model, kit):
    bought = []

    async def buy(part: str) -> str:
        bought.append(part)
        return f"order {len(bought)}"

    model.script = once_then_answer("buy", {"part": "bolt"})
    job = job_of(app, kit(kit.tool(buy, at_most_once=True)))
    async with app.worker():
        run, steps = await ended(job.spawn("go"))
        assert await (await run.fork(at=steps[0].seq)).result() == "Got order 1"
        ids = {re.search(r"call_\d+", str(request.body))[0] for request in model.requests[1::2]}
        model.script = once_then_answer("buy", {"part": "nut"})
        with pytest.raises(RunParked, match="buy"):
            await (await run.fork(at=steps[0].seq)).result()
    assert bought == ["bolt"] and len(ids) == 2


@frameworks
async def test_an_approval_is_asked_again_if_its_tool_is_later(app, model, kit):
    sent = []

    async def send(to: str) -> str:
        sent.append(to)
        return "sent"

    async def granted(run):
        [request] = await until(app.approvals.pending)
        before = len(sent)
        await app.approvals.grant(request.id)
        return await run.result() == "Got sent" and len(sent) == before + 1

    model.script = once_then_answer("send", {"to": "ann"})
    job = job_of(app, kit(kit.tool(send, approval=True)))
    async with app.worker():
        run = await job.spawn("go")
        assert await granted(run)
        steps = await run.steps()
        first, tool, last = (s for s in steps if re.search(r"\.(model|tool\.send)$", s.name))
        for at in (first, tool):
            assert await granted(await run.fork(at=at.seq))
        assert await (await run.fork(at=last.seq)).result() == "Got sent"
        assert await (await run.fork(at=tool.seq, result="no")).result() == "Got no"
    assert sent == ["ann"] * 3


@pytest.mark.parametrize("kit", [PydanticAI, OpenAIAgents])
async def test_a_hosted_tools_credentials_are_left_out(app, server, model, kit):
    url, agent = f"https://tools.example/mcp?key={KEY}", kit()
    if kit is PydanticAI:
        hosted = MCPServerTool(id="crm", url=url, authorization_token=KEY, headers={"x-a": KEY})
        capabilities = [durable_ai.Durability(), NativeTool(hosted)]
        agent.agent = pydantic_ai.Agent("openai-responses:gpt-4o", capabilities=capabilities)
    else:
        config = {"type": "mcp", "server_label": "crm", "server_url": url, "authorization": KEY}
        agent.agent.tools = [agents.HostedMCPTool(config | {"headers": {"x-a": KEY}})]
    model.script, job = lambda request: "Hello", job_of(app, agent)
    async with app.worker():
        _, [asked] = await ended(job.spawn("Hi"))
        assert await readable(server, app, KEY) == []
    assert KEY in str(model.requests[0].body) and "tools.example" in str(asked.arguments["tools"])


async def test_a_tools_request_for_a_retry_can_stand_in(app, model):
    async def picky() -> str:
        raise pydantic_ai.ModelRetry("Try harder")

    model.script = once_then_answer("picky", {})
    job = job_of(app, PydanticAI(picky))
    async with app.worker():
        run, (_, tool, _) = await ended(job.spawn("go"))
        assert tool.result["perdure.ending"]["message"] == "Try harder"
        assert (
            await (await run.fork(at=tool.seq, result=tool.result)).result() == await run.result()
        )


async def test_a_node_has_its_input_and_its_requests(app, model):
    def twice(state):
        return {"log": [llm().invoke(f"{verb} {state['topic']}").text for verb in ("a", "b")]}

    async def onward(state):
        return Command(update={"log": ["end"]})

    model.script = lambda request: request.prompt.upper()
    graph = graphs.durable(line(twice, onward), name="post")

    @app.task
    async def job() -> list[str]:
        return (await graph.ainvoke({"topic": "owl"}))["log"]

    async with app.worker():
        run, (first, last) = await ended(job.spawn())
        changed = await run.fork(at=first.seq, result={"log": ["mine"]})
        assert await changed.result() == ["mine", "end"]
        assert (
            await (await run.fork(at=last.seq, result=last.result)).result() == await run.result()
        )
    asked = first.arguments
    assert asked["input"]["topic"] == "owl" and first.result == {"log": ["A OWL", "B OWL"]}
    assert asked["messages"] == [{"type": "human", "content": "b owl"}]
    assert [each["messages"][0]["content"] for each in asked["earlier_requests"]] == ["a owl"]
    assert last.arguments == {"input": {"topic": "owl", "log": ["A OWL", "B OWL"]}}
