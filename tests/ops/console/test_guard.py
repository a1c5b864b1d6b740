import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from perdure import ConfigError, wait_signal
from perdure.ops.console import actions, pages, passes, running_console, serve_console
from tests.support.processes import until


async def test_every_route_needs_the_token(web):
    for authorization in ("", "Bearer", "Bearer wrong", web.token):
        web.headers["Authorization"] = authorization
        for method, routes in (("GET", pages.ROUTES), ("POST", actions.ROUTES)):
            for route in routes:
                assert (await web.request(method, route.path)).status_code == 401
    for token in ("", "wrong", "é"):
        assert (await web.get("/", params={"token": token})).status_code == 401
    assert not web.cookies


async def test_the_token_is_traded_for_a_pass_that_expires(web, monkeypatch):
    del web.headers["Authorization"]
    response = await web.get("/runs", params={"token": f" {web.token} "})
    given = response.headers[passes.HEADER]
    assert response.is_success and web.token not in given and not web.cookies
    assert (await web.get("/runs", headers={passes.HEADER: given})).status_code == 200
    assert passes.HEADER not in (await web.get("/static/icon.svg")).headers
    monkeypatch.setattr(passes, "LIFETIME_SECONDS", -1)
    for bad in (passes.new_pass(web.token), "9" + given, "x.y", "."):
        response = await web.get("/runs", headers={passes.HEADER: bad})
        assert response.status_code == 401 and passes.HEADER not in response.headers


async def test_the_gate_leads_to_no_other_host(web):
    url = f"{web.base_url}//example.test/?tag=a&token=x&tag=b"
    response = await web.get(url, headers={"Sec-Fetch-Site": "cross-site"})
    assert 'href="/example.test/?tag=a&amp;tag=b"' in response.text


async def test_a_foreign_host_is_refused_even_with_the_token(web):
    for host in ("example.test", "localhost.example.test:80", "127.0.0.1@example.test", ""):
        assert (await web.get("/", headers={"Host": host})).status_code == 421
    for host in ("localhost:9", "LOCALHOST", "[::1]:9", "[::1]"):
        assert (await web.get("/", headers={"Host": host})).status_code == 200


async def test_an_allowed_host_is_served(app):
    async with (
        running_console(app, port=0, allowed_hosts=["ops.test"]) as url,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        assert url.startswith("http://127.0.0.1:")
        assert (await client.get(url, headers={"Host": "ops.test"})).status_code == 200


async def test_only_its_own_pages_can_change_anything(app, web):
    @app.task
    async def patient() -> None:
        await wait_signal("go", bool)

    run = await patient.spawn()
    own, cancel = str(web.base_url), f"/cancel?id={run.id}"
    for headers in (
        {"Origin": "null"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:9"},
        {"Origin": own, "Sec-Fetch-Site": "same-site"},
    ):
        assert (await web.post(cancel, headers=headers)).status_code == 403
    assert (await web.get("/", headers={"Sec-Fetch-Site": "cross-site"})).status_code == 403
    assert (await web.get(cancel)).status_code == 405
    assert (await run.status()).phase == "queued"
    assert (await web.post(cancel, headers={"Origin": own})).status_code == 200
    assert (await run.status()).phase == "cancelled"


async def test_bad_settings_say_what_to_do(app, web):
    with pytest.raises(ConfigError, match="Choose another port"):
        await serve_console(app, port=web.base_url.port)
    with pytest.raises(ConfigError, match="host is empty"):
        await serve_console(app, host="")
    with pytest.raises(ConfigError, match="not the name of a header"):
        await serve_console(app, port=0, user_header="X-User: ann")
    for token in ("", "short", " " * 20):
        with pytest.raises(ConfigError, match="16 or more"):
            await serve_console(app, port=0, token=token)


async def test_a_chosen_token_is_not_printed_and_cancelling_frees_the_port(app, capsys):
    serving = asyncio.create_task(serve_console(app, port=0, token="chosen-" * 3))
    said = await until(lambda: capsys.readouterr().out)
    assert "chosen" not in said
    serving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await serving
    async with running_console(app, port=httpx.URL(said.split()[1]).port):
        pass


def test_the_command_serves_until_it_is_stopped(fleet):
    module = fleet.deploy("")
    perdure = Path(sys.executable).with_name("perdure")
    command = [perdure, "console", f"{module.__name__}:app", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=fleet.folder, env=os.environ, **pipes) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert fleet.name in httpx.get(url, follow_redirects=True, trust_env=False).text
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.stderr.read(), process.wait()) == ("", 0)
