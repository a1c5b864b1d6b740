"""Usage, streams, retries, resumes and refusals under `record_http`."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import httpx
import openai
import pytest

from perdure import (
    App,
    Budget,
    ConfigError,
    Limit,
    LimitExceeded,
    NoPrice,
    NotDurable,
    OutcomeUnknown,
    Retry,
    record_http,
    step,
    testing,
)
from tests.integrations.http import programs as p
from tests.integrations.replays import shown_text, until_event
from tests.support.http_endpoint import INPUT, OUTPUT, WORDS
from tests.support.processes import until

TEXT = "".join(WORDS)
COUNTED = {"stream": True, "stream_options": {"include_usage": True}}


def site(endpoint):
    return httpx.AsyncClient(base_url=endpoint.url, verify=p.TLS)


async def ask(url, how, prompt="hi", **options):
    if how == "anthropic":
        return await p.claude(url).messages.create(messages=p.said(prompt), **p.CLAUDE | options)
    if how == "responses":
        return await p.gpt(url).responses.create(input=prompt, **p.GPT | options)
    return await p.gpt(url).chat.completions.create(messages=p.said(prompt), **p.GPT | options)


async def test_each_api_is_charged_and_its_text_is_published(app, endpoint):
    @app.task
    async def work(how: str, options: dict[str, object], prompt: str = "hi") -> None:
        with record_http(stream=True):
            await ask(endpoint.url, how, prompt, **options)

    async with app, app.worker():
        for how, cost in {"chat": 0.0035, "responses": 0.0035, "anthropic": 0.0045}.items():
            for options in ({}, COUNTED if how == "chat" else {"stream": True}):
                run = await work.spawn(how, options)
                await run.result()
                usage = (await run.status()).usage
                assert (usage.tokens, usage.cost) == (INPUT + OUTPUT, pytest.approx(cost))
                assert await shown_text(run) == TEXT
        run = await work.spawn("anthropic", {"stream": True}, "broken")
        await run.result()
        assert (await run.status()).usage.tokens == INPUT + 1


async def test_other_streams_are_published_in_whatever_pieces_they_come(app):
    gemini = b'data: {"candidates": [{"content": {"parts": [{"text": "%s"}]}}]}\r\n\r\n'
    bodies = {
        "text/event-stream": gemini % "é".encode() + b": ping\r\n\r\n" + gemini % b"!",
        "application/x-ndjson": '{"message": {"content": "é"}}\n{"response": "!"}'.encode(),
        "text/plain": "é!".encode(),
    }

    async def byte_by_byte(kind):
        for byte in bodies[kind]:
            yield bytes([byte])

    def answer(request):
        kind = request.url.params["kind"]
        return httpx.Response(200, headers={"content-type": kind}, content=byte_by_byte(kind))

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer), base_url="http://127.0.0.1")

    @app.task
    async def work(kind: str) -> list[bytes]:
        with record_http(stream=True):
            async with client.stream("GET", "/", params={"kind": kind}) as response:
                return [piece async for piece in response.aiter_bytes()]

    async with app, app.worker():
        for kind, body in bodies.items():
            run = await work.spawn(kind)
            assert await run.result() == [bytes([byte]) for byte in body]
            assert await shown_text(run) == "é!"


async def test_what_a_budget_could_not_count_is_not_sent(app, endpoint, caplog):
    @app.task
    async def work(how: str, options: dict[str, object]) -> None:
        with record_http():
            await ask(endpoint.url, how, **options)

    async with app, app.worker():
        for how in ("chat", "anthropic"):
            with pytest.raises(NoPrice):
                await work.options(budget=Budget(cost=1))(how, {"model": "home-made"})
        with pytest.raises(ConfigError, match="include_usage"):
            await work.options(budget=Budget(cost=1))("chat", {"stream": True})
        await app.projects.set("capped", budget=Budget(tokens=10))
        with pytest.raises(ConfigError, match="include_usage"):
            await work.options(project="capped")("chat", {"stream": True})
        assert endpoint.seen == []
        await work("chat", {"stream": True, "model": "uncounted"})
    assert "streams from uncounted may not be counted" in caplog.text


async def test_a_refusal_that_a_tool_loop_swallows_still_fails_the_block(endpoint, tmp_path):
    app = App("swallowed")

    @app.task
    async def work(in_thread: bool, asks_again: bool) -> None:
        with record_http():
            tool = (tmp_path / "refund").touch
            with suppress(Exception):  # as the OpenAI Agents SDK and anthropic's tool runner do
                await asyncio.to_thread(tool) if in_thread else tool()
            if asks_again:
                await ask(endpoint.url, "chat")

    async with testing.env(app):
        with pytest.raises(NotDurable, match="in a thread"):
            await work(True, True)
        with pytest.raises(NotDurable, match="refund"):
            await work(False, False)
    assert endpoint.seen == []


async def test_a_client_does_not_repeat_an_at_most_once_request_that_broke_off(endpoint):
    app = App("broke")

    @app.task
    async def work() -> None:
        with record_http(at_most_once=True):
            await ask(endpoint.url, "chat", "dropped")

    async with testing.env(app):
        with pytest.raises(openai.APIConnectionError):
            await work()
    assert len(endpoint.seen) == 1


@pytest.mark.parametrize("how", ["chat", "anthropic", "httpx", "gather", "gathered model"])
async def test_a_resume_sends_a_failed_request_again_and_no_other(app, endpoint, how):
    @app.task
    async def work() -> None:
        async with site(endpoint) as client:
            with record_http():
                await client.get("/page")
                if how == "httpx":
                    assert (await client.get("/flaky")).status_code == 200
                elif how == "gather":
                    for each in await asyncio.gather(client.get("/flaky"), client.get("/echo")):
                        each.raise_for_status()
                elif how == "gathered model":
                    both = ask(endpoint.url, "anthropic"), client.get("/echo")
                    first, _ = await asyncio.gather(*both, return_exceptions=True)
                    if isinstance(first, Exception):
                        raise first
                else:
                    await ask(endpoint.url, how)

    endpoint.outage = 400 if how == "gathered model" else 503
    async with app, app.worker():
        run = await work.spawn()
        with pytest.raises(Exception, match=str(endpoint.outage)):
            await run.result()
        endpoint.outage, endpoint.seen = None, []
        await run.resume()
        await run.result()
        await until(lambda: how not in ("httpx", "gather") or endpoint.connections == 0)
    assert len(endpoint.seen) == 1


async def test_waits_between_attempts_are_durable_timers(endpoint):
    app, asked = App("waits"), []

    def is_unavailable(error):
        asked.append(error.response.status_code)
        return False

    @app.task
    async def own() -> None:
        with record_http():
            await ask(endpoint.url, "chat", "busy", extra_headers={"x-wait": "50000"})

    @app.task
    async def by_policy(path: str, with_test: bool = False) -> int:
        retry = Retry(on=is_unavailable) if with_test else Retry(attempts=2)
        with record_http(retry=retry, limit=Limit("site", concurrency=1)):
            return (await site(endpoint).get(path)).status_code

    async with testing.env(app) as t:
        began = t.now
        await own()
        assert t.now - began >= timedelta(seconds=50)
        endpoint.outage = 503
        assert await by_policy("/flaky?wait=3600") == 503
        assert t.now - began >= timedelta(hours=1)
        assert await by_policy("/echo?status=404") == 404
        assert await by_policy("/flaky", True) == 503
    assert endpoint.paths() == ["/chat/completions"] * 2 + ["/flaky"] * 2 + ["/echo", "/flaky"]
    assert set(asked) == {503}


@pytest.mark.parametrize("how", ["chat", "anthropic"])
async def test_a_clients_retries_do_not_repeat_an_at_most_once_request(endpoint, how):
    app = App("once")

    @app.task
    async def work() -> None:
        with record_http(at_most_once=True):
            await ask(endpoint.url, how)

    async with testing.env(app) as t:
        run = await work.spawn()
        await t.crash(during="http")
        with pytest.raises(OutcomeUnknown):
            await run.result()
    assert len(endpoint.seen) == 1


async def test_a_reply_past_the_limit_is_refused_and_a_long_failure_is_cut(
    app, endpoint, monkeypatch
):
    monkeypatch.setattr("perdure_streams.vault.PAYLOAD_BYTES", 1 << 20)

    @app.task
    async def work(query: str) -> int:
        with record_http(retry=Retry()):
            return len((await site(endpoint).get(f"/packed?as=gzip&{query}")).content)

    async with app, app.worker():
        assert await work("times=100000&status=404") == 160 * 1024
        with pytest.raises(LimitExceeded, match="cannot be recorded"):
            await work("times=2000000")
    assert len(endpoint.seen) == 2


async def test_an_identity_of_the_users_leaves_out_what_varies(endpoint):
    app, count = App("identity"), iter(range(99))

    @app.task
    async def work() -> str:
        with record_http(identity=lambda request: request.url.path):
            reply = await site(endpoint).get(f"/page?nonce={next(count)}")
        await asyncio.sleep(60)
        return reply.json()["query"]["nonce"]

    async with testing.env(app):
        assert await work() == "0"
    assert len(endpoint.seen) == 1 and next(count) > 1


async def test_outside_the_block_a_handler_is_told_of_it_and_a_step_is_left_alone(app, endpoint):
    @step
    async def inner() -> int:
        with record_http():
            return (await site(endpoint).get("/page")).status_code

    @app.task
    async def work(recorded: bool) -> int:
        with record_http():
            status = await inner()
        return status if recorded else await ask(endpoint.url, "chat")

    async with app, app.worker():
        run = await work.spawn(True)
        assert [event.name async for event in run.events() if event.kind == "step"] == ["inner"]
        with pytest.raises(NotDurable, match="record_http"):
            await work(False)


@pytest.mark.parametrize("library", ["openai", "anthropic"])
async def test_a_client_that_is_in_use_is_refused_outside_the_block(app, endpoint, library):
    client = p.gpt(endpoint.url) if library == "openai" else p.claude(endpoint.url)

    async def request():
        if library == "openai":
            return await client.chat.completions.create(messages=p.said("hi"), **p.GPT)
        return await client.messages.create(messages=p.said("hi"), **p.CLAUDE)

    @app.task
    async def work() -> None:
        with record_http():
            await request()
        await request()

    async with app, app.worker(), client:
        with pytest.raises(NotDurable, match="record_http"):
            await work()
    assert len(endpoint.seen) == 1


@pytest.mark.parametrize("options", [{"retry": 3}, {"identity": "url"}, {"timeout": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match="record_http"), record_http(**options):
        pass


@pytest.mark.slow
async def test_frameworks_need_no_adapter_and_one_that_has_it_is_charged_once(app, endpoint):
    import agents
    from langchain_core.output_parsers import StrOutputParser
    from langchain_openai import ChatOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from perdure.pydantic_ai import Durability

    client = openai.AsyncOpenAI(base_url=endpoint.url, api_key=p.KEY)
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))
    plain, adapted = Agent(model), Agent(model, name="adapted", capabilities=[Durability()])
    chat = ChatOpenAI(model="gpt-4o", base_url=endpoint.url, api_key=p.KEY)
    agent = agents.Agent(name="a", model=agents.OpenAIChatCompletionsModel("gpt-4o", client))

    @app.task
    async def work() -> list[object]:
        with record_http():
            return [
                (await plain.run("hi")).output,
                (await adapted.run("hi")).output,
                await (chat | StrOutputParser()).ainvoke("hi"),
                (await agents.Runner.run(agent, "hi")).final_output,
            ]

    async with app, app.worker():
        run = await work.spawn()
        assert await run.result() == [TEXT] * 4
        names = [event.name async for event in run.events() if event.kind == "step"]
        assert [name == "http" for name in names] == [True, False, True, True]
        assert (await run.status()).usage.tokens == 4 * (INPUT + OUTPUT)


KILLED = """
import openai
from perdure import record_http

client = openai.AsyncOpenAI(api_key="unused")
asked = {"model": "gpt-4o", "messages": [{"role": "user", "content": "hi"}]}

@app.task
async def answer() -> str:
    with record_http():
        await client.chat.completions.create(**asked)
    with record_http(stream=True):
        chunks = await client.chat.completions.create(stream=True, **asked)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
"""


@pytest.mark.slow
async def test_a_worker_is_killed_while_its_text_is_arriving(fleet, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
    code = fleet.deploy(KILLED)
    endpoint.flowing.clear()
    async with code.app:
        worker = fleet.start()
        run = await code.answer.spawn()
        await until_event(run, lambda event: event.kind == "chunk")
        worker.crash()
        endpoint.flowing.set()
        fleet.start()
        assert await run.result() == await shown_text(run) == TEXT
    assert [seen.json.get("stream") for seen in endpoint.seen] == [None, True, True]


@pytest.mark.slow
async def test_langchains_structured_output_is_parsed_in_place_and_no_lambda_of_the_users():
    from langchain_core.runnables import RunnableLambda
    from langchain_openai import ChatOpenAI
    from pydantic import BaseModel

    class Answer(BaseModel):
        n: int

    app, message = App("parsed"), {"role": "assistant", "content": '{"n": 7}'}
    transport = httpx.MockTransport(
        lambda request: httpx.Response(200, json={"choices": [{"message": message}]})
    )
    client = httpx.AsyncClient(transport=transport)
    chat = ChatOpenAI(
        model="gpt-4o", base_url="http://127.0.0.1:9", api_key=p.KEY, http_async_client=client
    )
    chain = chat.with_structured_output(Answer, method="json_schema")

    @app.task
    async def work(own: bool) -> int:
        with record_http():
            return (await (RunnableLambda(lambda x: x) if own else chain).ainvoke("hi")).n

    async with testing.env(app):
        assert await work(False) == 7
        with pytest.raises(NotDurable, match=r"in a thread .*<lambda>"):
            await work(True)
