import asyncio
import json
import random
import re
import socket
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Route

from perdure import Actor, InvalidArguments, current_step, emit, handler, step
from perdure_actors.worker import pacing
from tests.support.processes import until
from tests.support.speakers import Speaker

KEY = "sk-proj-" + "a1B2c3D4" * 6


@step
async def talk(text: str) -> str:
    current_step().stream(text)
    return "the step's result"


@pytest.fixture
def Chat(app):
    @app.actor
    class Chat(Actor):
        @handler
        async def say(self, text: str, name: str = "said", data=None) -> str:
            await talk(text)
            emit(name, data)
            if text == "fail":
                raise ValueError("in /srv/app.py")
            return f"result {KEY}"

    return Chat


@asynccontextmanager
async def serving(app, Chat, **options):
    async def events(request):
        if "run" in request.query_params:
            return await app.event_stream(
                request, app.get_run(request.query_params["run"]), **options
            )
        return await app.event_stream(request, Chat, "c", **options)

    config = uvicorn.Config(Starlette(routes=[Route("/", events)]), log_config=None, lifespan="off")
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with app.worker(), httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield client
        finally:
            server.should_exit = True
            await serving


def frames(text):
    """Each event's id, kind and body."""
    blocks = [
        dict(line.split(": ", 1) for line in block.split("\r\n"))
        for block in text.strip().split("\r\n\r\n")
    ]
    return [(b.get("id"), b["event"], json.loads(b["data"])) for b in blocks if "event" in b]


class Browser:
    """Keeps one text for each call, and comes back as an EventSource does."""

    def __init__(self, client, texts=(), **query):
        self.client, self.query, self.last_id = client, query, None
        self.texts, self.seen = dict(texts), []

    async def read(self, enough=lambda: False):
        """Returns whether the stream has closed."""
        headers, block = {"Last-Event-ID": self.last_id} if self.last_id else {}, {}
        async with self.client.stream("GET", "/", params=self.query, headers=headers) as response:
            async for line in response.aiter_lines():
                if line:
                    block.update([line.split(": ", 1)])
                elif "event" in block:
                    self.take(block)
                    if block["event"] == "close":
                        return True
                    block = {}
                    if enough():
                        return False
        return response.status_code == 204

    def take(self, block):
        body, self.last_id = json.loads(block["data"]), block.get("id", self.last_id)
        self.seen.append((block["event"], body.get("data")))
        if block["event"] == "chunk":
            self.texts[body["call"]] = self.text_of(body["call"]) + body["data"]
        elif block["event"] == "reset":
            self.texts[body["call"]] = ""

    def text_of(self, call):
        return self.texts.get(call, "")

    @property
    def text(self):
        return "".join(self.texts.values())


async def test_by_default_a_ui_gets_only_what_it_needs_with_secrets_masked(app, Chat):
    async with serving(app, Chat) as client:
        run = await Chat.ref("c").say.send(f"use {KEY} now", data={"password": "x", "to": "a@b.co"})
        response = await client.get("/", params={"run": run.id})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert [(kind, body.get("data")) for _, kind, body in frames(response.text)] == [
        ("start", None),
        ("chunk", "use [secret] now"),
        ("event", {"password": "[secret]", "to": "a@b.co"}),
        ("end", None),
        ("close", None),
    ]


async def test_more_can_be_asked_for_but_never_a_secret_or_a_traceback(app, Chat):
    async with serving(app, Chat, kinds=["step", "end"], results=True) as client:
        runs = [await Chat.ref("c").say.send(text) for text in ("hi", "fail")]
        done, failed = [frames((await client.get("/", params={"run": r.id})).text) for r in runs]
    assert done[0][2]["data"] == {"attempt": 1, "result": "the step's result"}
    assert done[1][2]["data"] == "result [secret]"
    assert failed[1][2]["data"] == {"error": "ValueError"}


async def test_last_event_id_resumes_and_outranks_after(app, Chat):
    async with serving(app, Chat) as client:
        query = {"run": (await Chat.ref("c").say.send("hi")).id}
        whole = frames((await client.get("/", params=query)).text)
        resumed = await client.get(
            "/", params=query | {"after": 1}, headers={"Last-Event-ID": whole[1][0]}
        )
        assert frames(resumed.text) == whole[2:]
        assert (
            frames((await client.get("/", params=query | {"after": whole[0][0]})).text) == whole[1:]
        )
        over = await client.get("/", params=query, headers={"Last-Event-ID": whole[-2][0]})
        assert over.status_code == 204
        assert (await client.get("/", params={"run": "none"})).status_code == 404
        for cursor in ("-1", "x", "9" * 5000):
            assert (await client.get("/", headers={"Last-Event-ID": cursor})).status_code == 400
        stale = await client.get("/", params={"after": 999})
        assert frames(stale.text) == [(None, "close", {"reason": "stale"})]


async def test_any_text_and_any_storable_value_stay_data(app, Chat):
    text = "one\n\nevent: end\r\ndata: forged\u2028\ud800"
    data = {
        (1, 2): {b"\xff"},
        "n": float("nan"),
        "d": Decimal("1.10"),
        "t": datetime(2030, 1, 2, tzinfo=UTC),
    }
    async with serving(app, Chat) as client:
        run = await Chat.ref("c").say.send(text, "a\nid: 7", data)
        _, chunk, event, _, _ = frames((await client.get("/", params={"run": run.id})).text)
    assert (chunk[2]["data"], event[2]["name"]) == (text, "a\nid: 7")
    assert event[2]["data"] == {
        "1,2": ["_w=="],
        "n": None,
        "d": "1.10",
        "t": "2030-01-02T00:00:00Z",
    }


@pytest.mark.parametrize("data", [{frozenset("a"): 1}, {"\ud800": 1}, [10**5000]])
async def test_data_with_no_json_form_does_not_stop_the_stream(app, Chat, data):
    async with serving(app, Chat) as client:
        run = await Chat.ref("c").say.send("hi", data=data)
        _, _, event, end, _ = frames((await client.get("/", params={"run": run.id})).text)
    assert (event[2]["name"], event[2]["data"], event[2]["unsendable"]) == ("said", None, True)
    assert end[1] == "end"


async def test_an_actors_stream_is_live_until_it_is_deleted_and_a_reader_leaves_no_trace(app, Chat):
    async with serving(app, Chat) as client:
        channels = app.client.store.listener._subscribers
        before = len(channels)
        async with client.stream("GET", "/"):
            await until(lambda: len(channels) > before)
        await until(lambda: len(channels) == before, "the subscription to end")
        async with client.stream("GET", "/") as response:
            await Chat.ref("c").say.send("hi")
            lines = []
            async for line in response.aiter_lines():
                lines.append(line)
                if line == "event: end":
                    await app.delete(Chat, "c")
    assert lines[-3:-1] == ["event: close", 'data: {"reason":"deleted"}']


@pytest.mark.parametrize("kinds", ["chunk", ["chunks"], ["chunk", "said"]])
async def test_a_kind_that_would_never_come_is_refused(app, Chat, kinds):
    request = Request({"type": "http", "headers": [], "query_string": b""})
    async with app:
        with pytest.raises(InvalidArguments, match="kinds is"):
            await app.event_stream(request, Chat, "c", kinds=kinds)


async def test_prose_and_signed_links_reach_a_browser_whole_in_every_kind_of_event(app, Chat):
    text = (
        "Forgot your password: choose Sign in, then Help. The file is at https://b.s3.amazonaws.com"
        f"/a.pdf?X-Amz-Credential=AKIAIOSFODNN7EXAMPLE%2F20300102&X-Amz-Signature={'5d67' * 16}"
    )
    async with serving(app, Chat) as client:
        run = await Chat.ref("c").say.send(text, data={"note": text, "api_key": "abc"})
        _, chunk, event, _, _ = frames((await client.get("/", params={"run": run.id})).text)
    assert chunk[2]["data"] == text
    assert event[2]["data"] == {"note": text, "api_key": "[secret]"}


async def test_a_browser_that_reconnects_inside_a_secret_gets_none_of_it(app):
    speaker = Speaker(app)
    async with serving(app, speaker.Chat) as client:
        browser = Browser(client, run=(await speaker.start()).id)
        await speaker.say(f"Use {KEY[:12]}")
        await browser.read(lambda: browser.text)
        assert browser.text == "Use "
        await speaker.say(KEY[12:30], f"{KEY[30:]} for these")
        await browser.read(lambda: "for" in browser.text)
        assert browser.text == "Use [secret] for thes"
        reading = asyncio.create_task(browser.read())
        await speaker.say(" files")
        await until(lambda: "fil" in browser.text)
        speaker.end()
        await reading
    assert "".join(data for kind, data in browser.seen if kind == "chunk") == browser.text
    assert browser.text == "Use [secret] for these files"


@pytest.mark.parametrize(
    ("said", "rest", "viewed", "whole"),
    [
        ("Once upon a time", " it was", "Once upon a time", "Once upon a time it was"),
        (f"Use {KEY[:20]}", f"{KEY[20:]} now", "Use ", "Use [secret] now"),
    ],
)
async def test_a_view_is_masked_and_its_events_complete_it(app, said, rest, viewed, whole):
    speaker = Speaker(app)
    async with serving(app, speaker.Chat) as client:
        run = await speaker.start()
        await speaker.say(said)
        view = await app.inspect(speaker.Chat, "c")
        [streamed] = view.streamed
        assert (streamed.text, streamed.exact) == (viewed, said)
        await speaker.say(rest)
        browser = Browser(client, {streamed.call: streamed.text}, run=run.id, after=view.cursor)
        await browser.read(lambda: browser.text.count(" ") == whole.count(" "))
        assert whole.startswith(browser.text)
        speaker.end()
        await browser.read()
    assert browser.text == whole


@pytest.mark.parametrize("drops_at", ["never", "Hello ther", "Hello there"])
async def test_the_ending_of_a_text_that_is_cut_off_is_not_held_back(app, drops_at):
    speaker = Speaker(app)
    async with serving(app, speaker.Chat) as client:
        run = await speaker.start()
        await speaker.say("Hello there")
        await run.cancel(force=True)
        browser = Browser(client, run=run.id)
        await browser.read(lambda: browser.text == drops_at)
        await browser.read()
    assert browser.text == "Hello there"


async def test_browsers_that_drop_at_random_end_with_one_masked_answer(app, monkeypatch):
    for window in ("SHORTEST_SECONDS", "LONGEST_SECONDS", "UNREAD_SECONDS"):
        monkeypatch.setattr(pacing, window, 0)
    text = f"Reset your password: open Settings. Then export {KEY} and see the page. " * 4
    speaker, rng = Speaker(app), random.Random(3)

    async def flaky(browser, rng):
        while not await browser.read(lambda: rng.random() < 0.2):
            pass

    async with serving(app, speaker.Chat) as client:
        run = await speaker.start()
        browsers = [Browser(client, run=run.id) for _ in range(3)]
        reading = asyncio.gather(*(flaky(b, random.Random(n)) for n, b in enumerate(browsers)))
        cuts = [0, *sorted(rng.sample(range(1, len(text)), 70)), len(text)]
        await speaker.say(*(text[start:stop] for start, stop in pairwise(cuts)))
        speaker.end(text)
        await reading
    for browser in browsers:
        assert browser.text == text.replace(KEY, "[secret]")
        assert not re.search("sk-|a1|B2|c3|D4", repr(browser.seen))
