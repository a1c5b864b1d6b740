"""Starting, reading and steering runs."""

import asyncio
import random
from dataclasses import dataclass
from urllib.parse import quote

import attrs
import pytest
from pydantic import Base64Bytes, BaseModel, ConfigDict
from starlette.applications import Starlette
from starlette.routing import Mount
from typing_extensions import TypedDict

from perdure import Actor, App, Budget, ConfigError, handler, wait_signal
from perdure.http import Signal
from tests.http_api.shop import authorize, client, declare, ended, path, pending, problem, start
from tests.support.processes import phase, until

pytestmark = pytest.mark.anyio


async def test_arguments_and_results_go_by_their_annotations(shop):
    http = shop.http()
    run = await start(http, "/tasks/order", wait=60, items=[{"name": "pen"}], due="2027-01-31")
    assert run["phase"] == "done"
    assert run["result"] == {
        "items": [{"name": "pen", "size": "small", "parts": []}],
        "due": "2027-01-31",
        "card": "**********",
    }
    assert (await http.get(path(run))).json() == run
    run = await start(http, "/tasks/starred", wait=60, first=1, rest=["2027-01-31"], more=2)
    assert run["result"] == "(1, (datetime.date(2027, 1, 31),), False, {'more': 2.0})"
    value = {"class": "os.system", "value": 2**70, "token": "exact"}
    assert (await start(http, "/tasks/echo", wait=60, value=value))["result"] == value
    run = await start(http, "/tasks/binary", wait=60)
    assert (run["phase"], run["error"], "result" in run) == ("done", "UnsendableResult", False)


@attrs.define
class Sizes:
    sizes: list[int]


async def test_a_validator_that_decodes_runs_once(app):
    @app.task
    async def measure(first: Base64Bytes) -> Sizes:
        return Sizes([len(first), len(await wait_signal("more", Base64Bytes))])

    http = client(app.http_api(authorize, [measure, Signal("more", Base64Bytes)]))
    async with app.worker():
        run = await start(http, "/tasks/measure", first="/w==")
        await http.post(path(run, "signals/more"), json="//8=")
        assert (await ended(http, run))["result"] == {"sizes": [1, 2]}


class Photo(BaseModel):
    data: bytes


class HexPhoto(Photo):
    model_config = ConfigDict(val_json_bytes="hex", ser_json_bytes="hex")


class EncodedPhoto(BaseModel):
    data: Base64Bytes


class PhotoDict(TypedDict):
    data: bytes


@dataclass
class PhotoData:
    data: bytes


@attrs.define
class PhotoAttrs:
    data: bytes


@pytest.mark.parametrize(
    ("kind", "given", "back"),
    [
        (dict[str, bytes | None], "+/8=", "-_8="),
        (Photo, "-_8", "-_8="),
        (PhotoDict, "+/8=", "-_8="),
        (PhotoData, "+/8=", "-_8="),
        (PhotoAttrs, "+/8=", "-_8="),
        (HexPhoto, "fbff", "fbff"),
        (EncodedPhoto, "+/8=", "+/8="),
    ],
)
async def test_bytes_are_base64_in_arguments_signals_and_results(app, kind, given, back):
    @app.task
    async def keep(photo: kind) -> tuple[kind, list[int]]:
        data = photo["data"] if isinstance(photo, dict) else photo.data
        return photo, list(data + await wait_signal("more", bytes))

    http = client(app.http_api(authorize, [keep, Signal("more", bytes)]))
    async with app.worker():
        run = await start(http, "/tasks/keep", photo={"data": given})
        assert problem(await http.post(path(run, "signals/more"), json="no base64!"))[0] == 422
        await http.post(path(run, "signals/more"), json="AA==")
        assert (await ended(http, run))["result"] == [{"data": back}, [251, 255, 0]]


async def test_a_caller_finds_its_own_runs_by_their_tags(shop):
    async def found(*tags):
        page = await shop.http("acme").get("/runs", params={"tag": tags})
        return [run["id"] for run in page.json()["runs"]]

    for id, project, tags in [
        ("a", "acme", {"order": "1", "shop": "x"}),
        ("b", "acme", {"order": "2", "shop": "x"}),
        ("c", "globex", {"order": "1", "shop": "x"}),
    ]:
        await shop.echo.options(id=id, project=project, tags=tags)(0)
    assert await found("shop=x") == ["b", "a"]
    assert await found("order=1", "shop=x") == ["a"]
    assert problem(await shop.http("acme").get("/runs?tag=order"))[0] == 422


async def test_a_key_whose_run_has_been_removed_does_not_run_again(app):
    app.retention = 0.05
    http = client(app.http_api(authorize, declare(app).exposed), "acme")
    async with app.worker():
        run = await start(http, "/tasks/whose", "k", wait=60)

        async def removed():
            return (await http.get(path(run))).status_code == 404

        await until(removed)
        for wait in (0, 60):
            reply = await http.post(f"/tasks/whose?wait={wait}", headers={"Idempotency-Key": "k"})
            assert problem(reply) == (410, "expired")


async def test_a_run_that_outlasts_the_wait_is_started_once_and_takes_a_typed_signal(shop, app):
    http = shop.http()
    for wait in (0, 1e-9, 0.02):
        reply = await http.post("/tasks/ask", params={"wait": wait})
        assert reply.status_code == 202
        signal = path(reply.json(), "signals/answer")
        assert problem(await http.post(signal, json={"day": "soon"})) == (422, "invalid")
        assert (await http.post(signal, json={"day": "2027-01-31"})).status_code == 204
        assert (await ended(http, reply.json()))["result"] == 2027
        assert problem(await http.post(signal, json={"day": "2027-01-31"})) == (409, "finished")
    assert len([run async for run in app.runs()]) == 3


async def test_a_failure_gives_only_its_class_whatever_that_is(shop):
    http = shop.http()
    for kind, error in [("", "ValueError"), ("timeout", "TimeoutError"), ("conflict", "Conflict")]:
        for key in (None, f"key {kind}"):
            run = await start(http, "/tasks/fail", key, wait=60, kind=kind)
            assert run == {"id": run["id"], "name": "fail", "phase": "failed", "error": error}
            assert (await http.get(path(run))).json() == run
    assert (await start(http, "/tasks/fail", wait=60, kind="exit"))["phase"] == "failed"
    assert len((await http.get("/runs")).json()["runs"]) == 7


async def test_an_idempotency_key_names_one_call(shop):
    http, route = shop.http("acme"), "/actors/Chat/main/say"
    runs = await asyncio.gather(*(start(http, route, "k", wait=60, text="hi") for _ in range(3)))
    assert [run["result"] for run in runs] == [["hi"]] * 3
    assert await start(http, route, "k", text="hi") == runs[0]
    for wait in (0, 1e-9, 60):
        headers = {"Idempotency-Key": "k"}
        reply = await http.post(f"{route}?wait={wait}", json={"text": "no"}, headers=headers)
        assert problem(reply) == (409, "conflict")
    run = await start(http, "/tasks/echo", "mine", wait=60, value=1)
    assert (await http.get("/runs/mine")).json() == run
    for key in ("", "..", "k" * 256, "é".encode()):
        reply = await http.post("/tasks/whose", headers={"Idempotency-Key": key})
        assert problem(reply) == (422, "invalid")


async def test_any_id_and_key_work_in_a_mounted_path(shop, app):
    site = Starlette(routes=[Mount("/v1/{region}/runs", shop.api)])
    http, draw = client(site, base_url="http://api/v1/e%20u/runs"), random.Random(1)
    pieces = ["/", "%", "%2F", "~", "?", "#", "é", " ", "\t", "../", "/events", "/cancel", ":"]
    for number in range(8):
        key = f"{number}" + "".join(draw.choices(pieces, k=5))
        route = f"/actors/Chat/{quote(key, safe='')}/say"
        run = await start(http, route, "a/events", wait=60, text="hi")
        assert (await app.state(shop.Chat, key)).said == ["hi"]
        assert (await http.get(path(run))).json() == run
        assert "event: end" in (await http.get(path(run, "events"))).text
    run = await start(http, "/actors/Chat/plain/say", wait=60, text="hi")
    assert (await http.get(f"/runs/{run['id']}")).json() == run


async def test_a_busy_actor_rejects_or_is_interrupted_and_a_run_is_cancelled(shop, app):
    http = shop.http()
    held = await start(http, "/actors/Chat/a/hold")
    await phase(app.get_run(held["id"]), "waiting")
    for wait in (0, 60):
        route = f"/actors/Chat/a/say?when_busy=reject&wait={wait}"
        assert problem(await http.post(route, json={"text": "no"})) == (409, "busy")
    reply = await http.post("/actors/Chat/a/say?when_busy=interrupt&wait=60", json={"text": "hi"})
    assert (reply.json()["result"], (await ended(http, held))["phase"]) == (["hi"], "cancelled")
    run = await start(http, "/tasks/ask")
    assert (await http.post(path(run, "cancel"))).status_code == 204
    assert (await ended(http, run))["phase"] == "cancelled"


async def test_only_what_is_exposed_can_be_called(shop):
    http, run = shop.http(), await shop.internal.spawn()
    for route in (
        "/tasks/internal",
        "/tasks/Chat.say",
        "/tasks/perdure.revocation",
        "/actors/Chat/a/wipe",
        f"/runs/{run.id}/signals/other",
    ):
        assert problem(await http.post(route)) == (404, "not_found")
    assert problem(await http.get("/actors/ApprovalShard/0/events")) == (404, "not_found")
    assert problem(await http.post(f"/runs/{run.id}/cancel")) == (404, "not_found")
    await http.post(f"/runs/{run.id}/signals/go", json="private")
    assert await run.result() == "private"


async def test_pages_list_each_run_once(shop):
    http, listed, query = shop.http("acme"), [], {"limit": 2, "name": "echo"}
    await start(http, "/tasks/whose")
    ids = [(await start(http, "/tasks/echo", value=n))["id"] for n in range(5)]
    while query.get("cursor", True):
        page = (await http.get("/runs", params=query)).json()
        listed.append([run["id"] for run in page["runs"]])
        query["cursor"] = page["next"]
    assert listed == [ids[:2:-1], ids[2:0:-1], ids[:1]]


async def test_an_approval_is_answered_once_in_the_callers_name(shop):
    http = shop.http("ada")
    runs = [await start(http, "/tasks/publish", text=text) for text in "ab"]
    asked = {each["args"]["text"]: f"/approvals/{each['id']}" for each in await pending(http, 2)}
    for verb in ("grant", "deny"):
        assert problem(await shop.http("reader").post(f"{asked['a']}/{verb}"))[0] == 403
    assert problem(await http.post(f"{asked['a']}/grant", json={"scope": "project"}))[0] == 403
    assert problem(await http.post(f"{asked['a']}/grant", json={"scope": "run"}))[0] == 422
    assert (await http.post(f"{asked['a']}/grant")).json()["scope"] == "once"
    assert (await http.post(f"{asked['b']}/deny", json={"reason": "no"})).status_code == 204
    assert problem(await http.post(f"{asked['a']}/deny")) == (404, "not_found")
    assert (await ended(http, runs[0]))["result"] == "allowed by ada"
    assert (await ended(http, runs[1]))["error"] == "Denied"


async def test_an_exposed_task_keeps_its_options_but_not_its_project(shop, app):
    task = shop.whose.options(project="house", tags={"via": "http"}, budget=Budget(tokens=1))
    api = app.http_api(authorize, [task])
    found = {"root": ["house", None], "ada": ["acme", "one"], "loner": [None, "one"]}
    for name, scope in found.items():
        assert (await start(client(api, name), "/tasks/whose", wait=60))["result"] == scope
    assert len([run async for run in app.runs(tags={"via": "http"})]) == 3


def test_a_wrong_list_is_refused_at_once():
    app = App("exposing")
    shop = declare(app)

    class Base(Actor):
        @handler
        async def ping(self) -> None: ...

    with pytest.raises(ConfigError, match="Declare its class"):
        app.http_api(authorize, [Base.ping])
    public, _ = (app.actor(type(name, (Base,), {})) for name in ("Public", "Private"))
    for wrong, message in [
        (shop.echo, "Give a list"),
        ([shop.Chat], "Cannot expose"),
        ([shop.Chat.ref("a").say], "Cannot expose"),
        ([shop.echo.options(id="one")], "would share"),
        ([declare(App("other")).echo], "does not belong"),
        ([public.ping], "Public.ping or Private.ping"),
    ]:
        with pytest.raises(ConfigError, match=message):
            app.http_api(authorize, wrong)
    paths = app.http_api(authorize, [(public, "ping")]).openapi()["paths"]
    assert [path for path in paths if "ping" in path] == ["/actors/Public/{key}/ping"]
