"""A URL delivers one signal to one run, until it expires."""

import asyncio
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from perdure import App, ConfigError, NotDurable, drain_signals, step, wait_signal
from perdure.http import webhook_url
from tests.http_api.shop import authorize, client, problem
from tests.support.processes import phase

pytestmark = pytest.mark.anyio


@pytest.fixture
async def hooked(app, monkeypatch):
    """Starts a run that hands out URLs, and gives it with them. It returns what they deliver."""
    monkeypatch.setenv("PERDURE_HTTP_URL", "http://api/")
    handed = asyncio.Queue()

    @step
    async def hand_out(given: str, more: int) -> None:
        handed.put_nowait([given, *[await webhook_url("paid", 60) for _ in range(more)]])

    @app.task
    async def checkout(more: int) -> list:
        await hand_out(await webhook_url("paid", 60), more)
        await wait_signal("close")
        return drain_signals("paid")

    async def start(more=0):
        run = await checkout.options(id="ada@example.com").spawn(more)
        return run, await handed.get()

    async with app:
        yield start


@pytest.fixture
def sender(app):
    return client(app.http_api(authorize), None)


async def test_each_url_delivers_its_first_body_across_a_replay(app, hooked, sender):
    async with app.worker():
        run, urls = await hooked(4)
        await phase(run, "waiting")
    replies = await asyncio.gather(*(sender.post(urls[0], json={"n": 1}) for _ in range(4)))
    assert [reply.status_code for reply in replies] == [204] * 4
    bodies = [{"data": {"a": "b c"}}, {"content": "<é/>"}, {"content": b"\xff"}, {}]
    for url, body in zip(urls[1:], bodies, strict=True):
        assert (await sender.post(url, **body)).status_code == 204
        assert (await sender.post(url, json="again")).status_code == 204
    await run.signal("close")
    async with app.worker():
        assert await run.result() == [{"n": 1}, {"a": "b c"}, "<é/>", b"\xff", None]
    assert (await sender.post(urls[0])).status_code == 204


async def test_a_url_that_is_altered_late_or_anothers_delivers_nothing(app, hooked, sender):
    async with app.worker():
        run, (url,) = await hooked()
        start = url.rindex("/") + 1
        changed = [url[:n] + "AB"[url[n] == "A"] + url[n + 1 :] for n in range(start, len(url))]
        for wrong in [*changed, url[:-1], url + "A", url + ".", url + "é", url[: start + 4]]:
            assert problem(await sender.post(wrong)) == (404, "not_found")
        assert problem(await sender.get(url))[0] == 405
        async with App(f"{app.name}-other", app.url) as other:
            assert problem(await client(other.http_api(authorize)).post(url))[0] == 404
        with patch("perdure.http.delivery.time", SimpleNamespace(time=lambda: time.time() + 62)):
            assert problem(await sender.post(url)) == (410, "expired")
        await run.signal("close")
        assert await run.result() == []
        assert problem(await sender.post(url)) == (409, "finished")

        await run.delete()
        successor, _ = await hooked()
        assert problem(await sender.post(url)) == (404, "not_found")
        await successor.signal("close")
        assert await successor.result() == []


async def test_it_needs_a_run_and_an_address(app, hooked, monkeypatch):
    with pytest.raises(NotDurable, match="webhook_url"):
        await webhook_url("paid")

    @app.task
    async def link(base: str | None) -> str:
        return await webhook_url("paid", base_url=base)

    monkeypatch.delenv("PERDURE_HTTP_URL")
    async with app.worker():
        assert (await link("https://example.com/v1")).startswith("https://example.com/v1/webhooks/")
        for wrong in (None, "example.com"):
            with pytest.raises(ConfigError, match="PERDURE_HTTP_URL"):
                await link(wrong)
