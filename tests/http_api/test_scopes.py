"""What a caller can learn of, or do to, another's runs: nothing."""

import itertools
import os
import random

import pytest

from perdure import InvalidArguments, LimitExceeded, require_approval
from perdure.http import Caller, reach, routes
from tests.http_api.shop import (
    CALLERS,
    authorize,
    client,
    draft,
    ended,
    first_event,
    path,
    pending,
    problem,
    served,
    start,
)
from tests.support.processes import phase

pytestmark = pytest.mark.anyio

STRANGERS = ("globex", "namesake", "bob", "loner", "forger")
# With several partitions, it takes a second to be sure that an approval is not on its way.
CROSSING = bool(os.environ.get("PERDURE_PARTITIONS") or os.environ.get("PERDURE_TEST_CLUSTER"))


async def test_every_route_is_tried_by_strangers(shop, app):
    ada, tried = shop.http("ada"), set()
    waiting = await start(ada, "/actors/Chat/held/hold", "k")
    done = await start(ada, "/tasks/echo", "k", wait=60, value="private")
    await start(ada, "/actors/Chat/main/say", "k", wait=60, text="private")
    asking = await start(ada, "/tasks/publish", text="private")
    (request,) = await pending(ada)
    await phase(app.get_run(waiting["id"]), "waiting")
    stored_key = CALLERS["ada"].scoped("main")

    async def note(request):
        asked = request.url.raw_path.decode().partition("?")[0]
        tried.add(routes.match(routes.ROUTES, request.method, asked)[0])

    async def as_if_absent(http, method, theirs, absent, **options):
        replies = [await http.request(method, url, **options) for url in (theirs, absent)]
        assert problem(replies[0]) == (404, "not_found")
        assert (replies[0].headers, replies[0].text) == (replies[1].headers, replies[1].text)

    for name in STRANGERS:
        http = shop.http(name)
        http.event_hooks["request"].append(note)
        for run, (method, rest) in itertools.product(
            (waiting, done, asking),
            [
                ("GET", ""),
                ("GET", "?wait=60"),
                ("GET", "/events"),
                ("GET", "/events?after=99999&descendants=true"),
                ("GET", "/events?protocol=ai-sdk"),
                ("POST", "/signals/go"),
                ("POST", "/cancel"),
            ],
        ):
            await as_if_absent(http, method, path(run) + rest, f"/runs/none{rest}")
        await as_if_absent(http, "GET", "/runs/k", "/runs/none")
        await as_if_absent(http, "POST", f"/webhooks/{done['id']}", "/webhooks/none")
        for verb in ("grant", "deny") if name == STRANGERS[0] or not CROSSING else ():
            absent = f"/approvals/{request['id'][0]}0/{verb}"
            await as_if_absent(http, "POST", f"/approvals/{request['id']}/{verb}", absent)
        assert (await http.get("/runs")).json() == {"runs": [], "next": None}
        assert (await http.get("/approvals")).json() == {"approvals": []}
        # Neither her own words for an id or a key, nor the stored ones, collide or reach hers.
        for key in ("k", done["id"]):
            assert (await start(http, "/tasks/echo", key, wait=60, value=name))["result"] == name
        for key in ("main", stored_key):
            run = await start(http, f"/actors/Chat/{key}/say", "k", wait=60, text=name)
            assert run["result"] == [name]
        reply = await http.post("/actors/Chat/held/say?when_busy=interrupt", json={"text": name})
        assert reply.status_code == 202
    async with served(shop.api) as url:
        for name, key in itertools.product(STRANGERS, ("main", stored_key)):
            event = await first_event(url, name, f"/actors/Chat/{key}/events", "event")
            assert event["data"] == name
    assert {*tried, routes.ACTOR_EVENTS} == set(routes.ROUTES)

    assert (await app.state(shop.Chat, stored_key)).said == ["private"]
    assert await pending(ada) == [request]
    await ada.post(path(waiting, "signals/go"), json="hers")
    assert (await ended(ada, waiting))["result"] == "hers"


async def test_a_project_sees_its_sessions_and_what_python_started_for_it(shop):
    run = await start(shop.http("ada"), "/tasks/whose", wait=60)
    assert run["result"] == ["acme", "one"]
    theirs = await shop.whose.options(project="acme").spawn()
    nobodys = await shop.whose.spawn()
    seen = {"ada": {run["id"]}, "acme": {run["id"], theirs.id}}
    seen["root"] = seen["acme"] | {nobodys.id}
    for name, ids in seen.items():
        http = shop.http(name)
        assert {each["id"] for each in (await http.get("/runs")).json()["runs"]} == ids
        assert {id for id in seen["root"] if (await http.get(path({"id": id}))).is_success} == ids


async def test_a_feed_has_only_the_descendants_that_are_the_callers(app):
    @app.task
    async def child(text: str) -> None:
        await draft(text)

    @app.task
    async def parent() -> None:
        await child("hers")
        await child.options(session="two")("another session's")
        await child.options(project="globex")("another project's")

    api = app.http_api(authorize, [parent])
    texts = ["hers", "another session's", "another project's"]
    async with app.worker():
        run = await start(client(api, "ada"), "/tasks/parent", wait=60)
        for name, count in {"ada": 1, "acme": 2, "root": 3}.items():
            for protocol in ("perdure", "ai-sdk"):
                query = {"descendants": True, "protocol": protocol}
                reply = await client(api, name).get(path(run, "events"), params=query)
                assert [text for text in texts if text in reply.text] == texts[:count]
                assert ("[DONE]" in reply.text) == (protocol == "ai-sdk")


async def test_an_id_that_python_gave_to_anothers_run_does_not_hand_out_its_result(shop):
    await shop.whose.options(id=CALLERS["acme"].scoped("k"), project="globex")()
    for wait in (0, 60):
        headers = {"Idempotency-Key": "k"}
        reply = await shop.http("acme").post(f"/tasks/whose?wait={wait}", headers=headers)
        assert problem(reply) == (404, "not_found")


async def test_no_route_but_a_webhooks_answers_without_a_caller(shop, app):
    for name, route in itertools.product((None, "wrong"), shop.api._routes):
        if route is not routes.WEBHOOK:
            url = route.path.format(name="echo", type="Chat", key="a", handler="say", id="a")
            reply = await shop.http(name).request(route.method, url)
            assert problem(reply) == (401, "unauthorized")
            assert reply.headers["www-authenticate"] == "Bearer"
    assert [run async for run in app.runs()] == []


def test_no_two_scopes_share_a_key_or_a_home():
    draw, owners = random.Random(1), {}

    def word():
        return "".join(draw.choices(["a", ":", "%3A", "%", "~", "/"], k=draw.randint(1, 2)))

    for _ in range(20_000):
        scope = draw.choice([(word(), None), (None, word()), (word(), word())])
        key = Caller("anyone", *scope).scoped(word())
        assert owners.setdefault(key, scope) == owners.setdefault(key.split("~")[0], scope) == scope


@pytest.mark.parametrize(
    "wrong", [{"project": ""}, {"session": 7}, {"project": "p" * 257}, {"may_approve": "false"}]
)
def test_a_scope_that_could_be_mistaken_for_none_is_refused(wrong):
    with pytest.raises((InvalidArguments, LimitExceeded)):
        Caller("ada", **wrong)


async def test_of_its_own_runs_a_caller_reads_only_what_is_exposed_or_below_that(shop, app):
    @app.task
    async def audit(depth: int) -> None:
        await (audit(depth - 1) if depth else require_approval("report"))

    @app.task
    async def buy() -> None:
        await audit(1)

    api = app.http_api(authorize, [buy])
    reader, hidden = client(api, "reader"), await audit.options(project="acme").spawn(1)
    await start(reader, "/tasks/buy")
    asking = await pending(client(api, "acme"), 2)
    listed = (await reader.get("/runs")).json()["runs"]
    assert [run["name"] for run in listed] == ["audit", "audit", "buy"]
    [own] = (await reader.get("/approvals")).json()["approvals"]
    assert own["run_id"] == listed[0]["id"] and (await reader.get(path(listed[0]))).is_success
    assert problem(await reader.post(path(listed[0], "cancel"))) == (403, "forbidden")
    [below] = (request["run_id"] for request in asking if request != own)
    for id, rest in itertools.product((hidden.id, below), ([], ["events"])):
        assert problem(await reader.get(path({"id": id}, *rest))) == (404, "not_found")


async def test_a_fork_is_its_originals_callers_and_results_are_sent_if_asked_for(shop, app):
    @app.task
    async def write() -> str:
        return await draft("one") + await draft("two")

    api = app.http_api(authorize, [write], results=True)
    ada = client(api, "ada")
    run = app.get_run((await start(ada, "/tasks/write", wait=60))["id"])
    fork = {"id": (await run.fork(at=(await run.steps())[1].seq, result="2")).id}
    assert (await ended(ada, fork))["result"] == "one2"
    assert '"data":"one2"' in (await ada.get(path(fork, "events?descendants=true"))).text
    assert '"data":"one2"' not in (await shop.http("ada").get(path(fork, "events"))).text
    assert problem(await client(api, "bob").get(path(fork))) == (404, "not_found")


@pytest.mark.parametrize("protocol", ["perdure", "ai-sdk"])
async def test_a_stream_stops_when_its_caller_is_refused(shop, app, monkeypatch, protocol):
    monkeypatch.setattr(reach, "AUTHORIZED_SECONDS", 0)
    run = await start(shop.http("ada"), "/tasks/publish", text="private")
    answers = [None, CALLERS["ada"], CALLERS["ada"]]
    api = app.http_api(lambda request: answers.pop(), shop.exposed)
    text = (await client(api).get(path(run, f"events?protocol={protocol}"))).text
    assert "unauthorized" in text.lower() and "private" not in text and not answers
