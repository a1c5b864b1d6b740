"""No credential is stored, or is part of a request's identity."""

import asyncio
import base64

import httpx
import httpx2
import pytest

from perdure import App, NotDurable, Omitted, Retry, record_http, testing, wait_signal
from perdure.lowlevel import exception_chain
from tests.integrations.http import programs as p
from tests.integrations.http.programs import KEY
from tests.support.http_endpoint import SESSION, TOKEN
from tests.support.processes import until
from tests.support.stored import readable

COOKIE, PASSWORD = "cookie-90d2c4b6a8e01f35", "hunter2-hunter2"
SHORT = "opensesame"
BASIC = base64.b64encode(f"me:{PASSWORD}".encode()).decode()


async def check(response):
    response.raise_for_status()


async def uses(how, url, client):
    match how:
        case "openai":
            await p.gpt(url).chat.completions.create(messages=p.said("denied"), **p.GPT)
        case "anthropic":
            await p.claude(url).messages.create(messages=p.said("denied"), **p.CLAUDE)
        case "dropped":
            dropping = p.gpt(url, max_retries=0, default_query={"api_key": KEY})
            await dropping.chat.completions.create(messages=p.said("dropped"), **p.GPT)
        case "good":
            await client.get(f"/echo?key={KEY}", auth=("me", PASSWORD))
            await client.get(url.replace("//", f"//me:{PASSWORD}@") + "/echo")
            await client.get("/text", headers={"x-api-key": KEY})
            await client.post("/page", json={"api_key": KEY})
            await client.get(f"/moved?access_token={KEY}", follow_redirects=True)
            await p.auth_and_cookies(client, httpx)
            await client.get("/echo")
            raise LookupError("the end")
        case "status":
            (
                await client.get(f"/echo?status=500&key={KEY}", auth=("me", PASSWORD))
            ).raise_for_status()
        case "redirect":
            (await client.get(f"/moved?apiKey={KEY}")).raise_for_status()
        case "hook":
            client.event_hooks = {"response": [check]}
            await client.get(f"/echo?status=403&token={KEY}")
        case "short":
            await check(await client.get(f"/moved?key={SHORT}"))
        case "transport":
            await client.get(f"/drop?key={KEY}")
        case "header":
            await client.get("/page", headers={"authorization": f"Bearer {KEY}\n"})


async def test_all_that_is_stored_is_decrypted_and_holds_no_credential(app, server, endpoint):
    @app.task
    async def work(how: str) -> None:
        options = {"base_url": endpoint.url, "cookies": {"sid": COOKIE}, "verify": p.TLS}
        async with httpx.AsyncClient(**options) as client:
            with record_http(stream=True, retry=Retry(attempts=2, backoff=0.001)):
                await uses(how, endpoint.url, client)

    expected = {
        "openai": "AuthenticationError",
        "anthropic": "AuthenticationError",
        "dropped": "APIConnectionError",
        "good": "LookupError",
        "status": "HTTPStatusError",
        "redirect": "HTTPStatusError",
        "hook": "HTTPStatusError",
        "short": "HTTPStatusError",
        "transport": "RemoteProtocolError",
        "header": "LocalProtocolError",
    }
    async with app, app.worker():
        errors = await asyncio.gather(*map(work, expected), return_exceptions=True)
        assert [type(error).__name__ for error in errors] == list(expected.values())
        secrets = (KEY, SHORT, COOKIE, PASSWORD, BASIC, SESSION, TOKEN)
        assert [secret for secret in secrets if await readable(server, app, secret)] == []
        assert await readable(server, app, "Not Bearer [secret]")  # the search does see replies
    sent = repr(endpoint.seen)
    assert all(secret in sent for secret in (KEY, COOKIE, BASIC, SESSION, TOKEN))


async def test_a_run_outlasts_new_credentials_but_parks_at_a_new_request(app, endpoint):
    settings = {"key": KEY, "record": "1"}

    @app.task
    async def work() -> str:
        key, record = settings["key"], settings["record"]
        options = {"headers": {"x-api-key": key}, "cookies": {"sid": key}, "verify": p.TLS}
        async with httpx2.AsyncClient(base_url=endpoint.url, **options) as client:
            with record_http():
                await client.post(f"/page?key={record}", data={"client_secret": key})
                reply = await client.get(f"/echo?key={key}")
                await wait_signal("go")
                await client.get(reply.url)
                return reply.links["next"]["url"]

    async def outcome(**changes):
        async with app.worker():
            run = await work.spawn()
            await until(lambda: waits(run))
        settings.update(changes)
        async with app.worker():
            await run.signal("go")
            return await run.result()

    async def waits(run):
        return "go" in str((await run.status()).waiting_for)

    async with app:
        assert await outcome(key="sk-new-0a1b2c3d4e5f6071") == "/echo?key=sk-new-0a1b2c3d4e5f6071"
        assert [seen.query["key"] for seen in endpoint.seen] == ["1", KEY, settings["key"]]
        with pytest.raises(Exception, match="no longer makes the calls"):
            await outcome(record="2")


async def test_a_masked_credential_is_not_sent_and_a_short_key_alters_no_answer(app, endpoint):
    @app.task
    async def work() -> None:
        async with httpx.AsyncClient(base_url=endpoint.url, verify=p.TLS) as client:
            with record_http():
                reply = await client.get("/page?q=not-needed", headers={"api-key": "not-needed"})
                assert reply.json()["query"] == {"q": "not-needed"}
                token = (await client.post("/token")).headers["x-auth-token"]
                await client.get("/private", headers={"authorization": f"Bearer {token}"})

    async with app, app.worker():
        with pytest.raises(NotDurable, match="auth flow"):
            await work()
    assert "/private" not in endpoint.paths()


async def test_a_replayed_login_is_refused_and_an_auth_flow_logs_in_again(endpoint, caplog):
    app = App("login")

    @app.task
    async def work(how: str) -> int:
        async with httpx.AsyncClient(base_url=endpoint.url, verify=p.TLS) as client:
            with record_http():
                await client.request("GET" if how == "visit" else "POST", "/login")
                await asyncio.sleep(60)  # after which the test kit replays the run
                auth = p.bearer(httpx) if how == "flow" else None
                return (await client.get("/private", auth=auth)).status_code

    async with testing.env(app):
        with pytest.raises(NotDurable, match="lack the cookie session from POST"):
            await work("cookie")
        assert "/private" not in endpoint.paths()
        assert [await work("flow"), await work("visit")] == [200, 401]
    assert "lacks the cookies session" in caplog.text


async def test_a_key_under_an_unknown_name_is_kept_out_of_errors():
    app, key = App("names"), "9f8e7d6c5b4a39281706"

    def quote(request):
        return httpx.Response(403, text=f"{request.headers['x-acme']} is wrong")

    @app.task
    async def work() -> None:
        client = httpx.AsyncClient(transport=httpx.MockTransport(quote), headers={"x-acme": key})
        with record_http():
            (await client.get(f"http://127.0.0.1/bot1:{key}/me?k={key}&n=1")).raise_for_status()

    async with testing.env(app):
        with pytest.raises(httpx.HTTPStatusError) as raised:
            await work()
    assert "http://127.0.0.1/[secret]/me?k=[secret]&n=1" in str(raised.value)
    assert raised.value.response.text == "[secret] is wrong"
    assert raised.value.request.url.path == "/[secret]/me"
    assert not any(key in f"{error} {vars(error)}" for error in exception_chain(raised.value))


async def test_a_transcript_has_the_body_without_its_credentials(app, server, endpoint):
    hidden = [f"hidden-{word}-value" for word in ("mcp", "gate", "list", "link", "pin", "form")]
    schema = {"type": "object", "properties": {"user": {"type": "string"}}}
    body = {
        "messages": [{"role": "user", "content": f"My key is {KEY}, my cookie {COOKIE}."}],
        "tools": [
            {"authorization": hidden[0], "headers": {"x-gate": hidden[1]}},
            {"parameters": schema},
        ],
        "credentials": [hidden[2]],
        "callback": f"https://example.com/done?token={hidden[3]}",
        "account": {"login": {"passphrase": hidden[4]}},
        "max_tokens": 5,
    }

    @app.task
    async def job() -> int:
        headers = {"x-unusual": KEY, "cookie": f"theme={COOKIE}"}
        async with httpx.AsyncClient(base_url=endpoint.url, headers=headers) as client:
            with record_http():
                await client.post("/page", data={"word": hidden[5]})
                reply = await client.post(f"/page?n=2&api_key={PASSWORD}", json=body)
                return reply.status_code

    async with app.worker():
        await (run := await job.spawn()).result()
        assert await readable(server, app, KEY, COOKIE, PASSWORD, *hidden) == []
        form, asked = await run.steps()
        fork = await run.fork(at=asked.seq, result={"status": 202, "body": {"ok": True}})
        assert await fork.result() == 202
        assert (await fork.steps())[1].result["body"] == {"ok": True}
        assert await (await run.fork(at=asked.seq, result=asked.result)).result() == 200
    assert isinstance(form.arguments["body"], Omitted)
    assert asked.arguments["method"] == "POST"
    assert asked.arguments["url"] == f"{endpoint.url}/page?n=2&api_key=[secret]"
    kept = asked.arguments["body"]
    assert kept["messages"][0]["content"] == "My key is [secret], my cookie [secret]."
    assert kept["tools"][1] == {"parameters": schema} and kept["max_tokens"] == 5
