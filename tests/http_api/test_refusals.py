"""Bad requests, and faults of the app, as problem details."""

import asyncio

import httpx
import pytest
from starlette.exceptions import HTTPException

from perdure import App, InvalidArguments, Unavailable
from perdure.http import Caller
from tests.http_api.shop import authorize, client, declare, problem, served, start
from tests.support.processes import until

pytestmark = pytest.mark.anyio

JSON = {"Content-Type": "application/json"}


async def test_a_bad_request_names_its_fault_but_no_value_and_starts_nothing(shop, app):
    http = shop.http("acme")
    for route, body, status, words in [
        ("/tasks/echo", b"{", 400, "not valid JSON"),
        ("/tasks/echo", b'{"value": "hunter2\xff"}', 400, "not valid JSON"),
        ("/tasks/echo", b'{"value": NaN}', 400, "finite"),
        ("/tasks/echo", b'{"value": 1e999}', 400, "finite"),
        ("/tasks/echo", b'{"value": %s}' % (b"9" * 5000), 400, "digits"),
        ("/tasks/echo", b"[" * 500_000, 400, "too deeply"),
        ("/tasks/echo", b'{"value": %s}' % (b"[" * 400 + b"]" * 400), 422, "argument value"),
        ("/tasks/echo", b'{"value": "\\ud800"}', 422, "argument value"),
        ("/tasks/echo", b'["hunter2"]', 422, "JSON object"),
        ("/tasks/echo", b"", 422, "needs the argument value"),
        ("/tasks/echo", b'{"value": 1, "project": "hunter2"}', 422, "no parameter 'project'"),
        ("/tasks/order", b'{"items": [{"name": "a", "size": "hunter2"}]}', 422, "0.size"),
        ("/tasks/starred", b'{"first": 1, "rest": "hunter2"}', 422, "as a list"),
        ("/tasks/whose?wait=301", b"", 422, "wait"),
        ("/tasks/whose?wait=nan", b"", 422, "wait"),
        (f"/actors/Chat/{'k' * 1024}/hold", b"", 422, "limit of 1,024"),
        ("/approvals/a/grant", b'{"expires_in": -1}', 422, "expires_in"),
        ("/runs", b"", 405, "takes GET"),
        ("/nowhere", b"", 404, "no such path"),
    ]:
        reply = await http.post(route, content=body, headers=JSON)
        assert (problem(reply)[0], words in reply.text) == (status, True), reply.text
        assert "hunter2" not in reply.text
    assert problem(await http.post("/tasks/echo", data={"value": 1})) == (415, "not_json")
    assert problem(await http.get("/actors/Chat/a/events?after=soon")) == (422, "invalid")
    assert [run async for run in app.runs()] == []


async def test_a_large_body_is_refused_unread_even_if_authorize_reads_it(shop, app):
    sent = []

    async def endless():
        while True:
            sent.append(1)
            yield b" " * 40

    async def signed(request):
        return Caller("hook") if await request.body() else None

    for check in (authorize, signed):
        http = client(app.http_api(check, shop.exposed, max_body=100))
        for length, chunks in [({"Content-Length": "101"}, 0), ({}, 3)]:
            sent.clear()
            reply = await http.post("/tasks/whose", content=endless(), headers=JSON | length)
            assert (problem(reply), len(sent)) == ((413, "too_large"), chunks)
        assert (await http.post("/tasks/whose", content=b"{}".ljust(100), headers=JSON)).is_success


async def test_a_client_that_is_still_sending_gets_the_refusal(shop):
    async with served(shop.api) as url, httpx.AsyncClient(verify=False, trust_env=False) as http:
        headers = JSON | {"Authorization": "Bearer ada"}
        reply = await http.post(f"{url}/tasks/echo", content=bytes(30 * 2**20), headers=headers)
    assert problem(reply) == (413, "too_large")


@pytest.mark.redis_only("a history store raises the limit of a payload")
async def test_a_body_that_could_not_be_stored_is_too_large(shop, app):
    http = client(app.http_api(authorize, shop.exposed, max_body=2**30))
    reply = await http.post("/tasks/echo", json={"value": "x" * 17 * 2**20})
    assert problem(reply) == (413, "too_large")


async def test_another_site_cannot_post_with_a_users_cookie(shop, app):
    async def by_cookie(request):
        return Caller("ada")

    http = client(app.http_api(by_cookie, shop.exposed), None)
    for headers, status in [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Authorization": "Basic YTpi"}, 403),
        ({"Origin": "http://api:81"}, 403),
        ({"Origin": "null", "Content-Type": "text/plain; application/json"}, 403),
        ({"Origin": "http://api"}, 202),
        ({"Origin": "https://proxy", "Sec-Fetch-Site": "same-origin"}, 202),
        ({"Sec-Fetch-Site": "cross-site", **JSON}, 202),  # which CORS has let through
    ]:
        assert (await http.post("/tasks/whose", headers=headers)).status_code == status, headers


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        (KeyError("password=hunter2"), 500),
        (InvalidArguments("password=hunter2"), 500),
        (True, 500),
        (Unavailable("redis://:hunter2@host"), 503),
        (HTTPException(402, "Pay first."), 402),
    ],
)
async def test_a_fault_goes_to_the_log_and_not_to_the_caller(outcome, status, caplog):
    async def faulty(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    reply = await client(App("faulty").http_api(faulty)).get("/runs")
    assert problem(reply)[0] == status
    assert "hunter2" not in reply.text + caplog.text
    assert bool(caplog.records) == (status >= 500)


async def test_as_the_outermost_app_it_connects_itself(app, caplog):
    api = app.http_api(authorize, declare(app).exposed)
    assert problem(await client(api).get("/runs")) == (500, "internal")
    assert "async with app" in caplog.text
    inbox, outbox = asyncio.Queue(), asyncio.Queue()
    life = asyncio.create_task(api({"type": "lifespan"}, inbox.get, outbox.put))
    inbox.put_nowait({"type": "lifespan.startup"})
    assert await outbox.get() == {"type": "lifespan.startup.complete"}

    call = asyncio.create_task(start(client(api), "/tasks/whose", wait=300))
    listed = await until(lambda: anext(app.runs(), None))
    api.end_waits()
    assert await call == {"id": listed.id, "name": "whose", "phase": "queued"}

    inbox.put_nowait({"type": "lifespan.shutdown"})
    await life
    assert not app.registry.connected
