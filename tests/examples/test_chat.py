"""The chat example through its routes. test_chat_in_browser.py has its page."""

import json
import secrets
from urllib.parse import quote

import httpx
import pytest

from examples.chat import model
from examples.chat.server import api, app
from tests.support.model_server import ModelServer
from tests.support.processes import until


@pytest.fixture(autouse=True)
def environment(server, seal_key, monkeypatch):
    monkeypatch.setenv("PERDURE_URL", server.url)
    monkeypatch.setattr(app, "name", "chat" + secrets.token_hex(4))
    monkeypatch.delenv("MODEL", raising=False)
    monkeypatch.setattr(model, "WORD_SECONDS", 0)


async def visitor():
    client = httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://chat.test")
    await client.get("/")
    return client


async def say(client, text, wait=0):
    return await client.post(f"/api/actors/Chat/main/say?wait={wait}", json={"text": text})


async def chat_with(client, holds):
    async def look():
        chat = (await client.get("/chat")).json()
        return chat if holds(chat) else None

    return await until(look, "the chat")


async def test_a_chat_and_its_approvals_are_its_visitors_own():
    async with app.worker():
        ada, bob = await visitor(), await visitor()
        await say(ada, "email the team")
        chat = await chat_with(ada, lambda chat: chat["approvals"])
        assert (await bob.get("/chat")).json()["history"] == []
        grant = f"/api/approvals/{chat['approvals'][0]['id']}/grant"
        for path in grant, f"/api/runs/{quote(chat['active'], safe='')}/cancel":
            assert (await bob.post(path, json={})).status_code == 404
        assert (await ada.post(grant, json={"scope": "session"})).status_code == 200
        await say(ada, "another email", wait=60)
        history = (await ada.get("/chat")).json()["history"]
        assert [m["text"] for m in history].count("The email to team@example.com was sent.") == 2
        await ada.delete("/chat")
        await say(ada, "a third email")
        assert len((await chat_with(ada, lambda chat: chat["approvals"]))["history"]) == 2
        await ada.delete("/chat")
        for text in "", "x" * 10_001:
            assert (await say(ada, text)).status_code == 422
        ada.cookies.clear()
        assert (await ada.get("/chat")).status_code == (await say(ada, "hi")).status_code == 401


def streaming(*deltas, reason):
    def answer(handler):
        handler._start(200, "text/event-stream")
        for delta, why in [*((delta, None) for delta in deltas), ({}, reason)]:
            chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": why}]}
            handler.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    return answer


def calling(name, arguments):
    return {"tool_calls": [{"index": 0, "function": {"name": name, "arguments": arguments}}]}


async def test_an_answer_that_is_not_whole_is_shown_for_what_it_is(monkeypatch):
    half = calling("send_email", '{"to": "ad')
    answers = [
        streaming({"refusal": "I will "}, {"refusal": "not."}, reason="stop"),
        streaming({"content": "Broken o"}, reason=None),
        "Whole.",
        streaming({"content": "So far"}, half, reason="length"),
        streaming(reason="content_filter"),
        streaming(calling("rm", "{}"), reason="tool_calls"),
        streaming(reason="stop"),
    ]
    with ModelServer(lambda _: answers.pop(0)) as endpoint:
        for name, value in {"MODEL": "m", "OPENAI_BASE_URL": endpoint.url}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        async with app.worker():
            ada = await visitor()
            while answers:
                await say(ada, "Hello", wait=60)
            history = (await ada.get("/chat")).json()["history"]
    assert [message["text"] for message in history if message["role"] != "user"] == [
        "I will not.",
        "Whole.",
        "So far",
        "The answer was cut off at the model's length limit.",
        "The provider's filter stopped the answer.",
        "The model called a tool wrongly, so nothing was done.",
        "The model gave no answer.",
    ]
