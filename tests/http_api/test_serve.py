"""`perdure serve`."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from perdure import ConfigError
from perdure.ops.cli.serve import BearerTokens
from tests.http_api.shop import problem, start
from tests.ops.programs import running
from tests.support.processes import until

pytestmark = pytest.mark.anyio

TOKEN = "a-token-of-enough-characters"
SOURCE = """
@app.task
async def ask(text: str) -> str:
    return text + await wait_signal("go")
"""


def command(fleet, *options):
    program = Path(sys.executable).with_name("perdure")
    return [program, "serve", f"{fleet.module.__name__}:app", "--expose", "ask", *options]


@pytest.mark.slow
@pytest.mark.parametrize("from_file", [True, False])
async def test_it_serves_a_token_on_loopback_and_answers_before_it_stops(fleet, from_file):
    app, log = fleet.deploy(SOURCE).app, fleet.folder / "serve.log"
    (fleet.folder / "tokens.toml").write_text(f'[ada]\ntoken = "{TOKEN}"\nproject = "acme"')
    options = ["--signal", "go", "--port", "0", *(["--tokens", "tokens.toml"] * from_file)]
    with (
        log.open("w") as file,
        running(*command(fleet, *options), cwd=fleet.folder, stdout=file, stderr=file) as server,
    ):
        url = (await until(lambda: re.search(r"http://127\.0\.0\.1:\d+\n", log.read_text())))[0]
        token = TOKEN if from_file else re.search(r"Token: (\w+)", log.read_text())[1]
        async with httpx.AsyncClient(base_url=url.strip(), trust_env=False, timeout=60) as http:
            for wrong in ("", f"Bearer {token}x", f"Basic {token}"):
                assert problem(await http.get("/runs", headers={"Authorization": wrong}))[0] == 401
            http.headers["Authorization"] = f"bearer {token}"
            assert problem(await http.post("/approvals/a/grant"))[0] == 403
            async with app.worker():
                call = asyncio.create_task(start(http, "/tasks/ask", "k", wait=300, text="a"))
                run = await until(lambda: anext(app.runs(), None))
                async with http.stream("GET", "/runs/k/events"):
                    server.terminate()
                    assert (await call)["id"] == run.id == ("acme::k" if from_file else "k")
                    await until(lambda: server.poll() is not None)
    assert server.returncode == 0
    assert TOKEN not in log.read_text() and "Traceback" not in log.read_text()


@pytest.mark.slow
def test_it_prints_the_schema_with_no_server(fleet):
    fleet.url = "redis://127.0.0.1:1"
    fleet.deploy(SOURCE)
    printed = subprocess.check_output(command(fleet, "--openapi"), cwd=fleet.folder)
    assert "/tasks/ask" in json.loads(printed)["paths"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no callers"),
        (f"token = {TOKEN}", "Cannot read"),
        (f'token = "{TOKEN}"', "a table for each caller"),
        (f'[ada]\ntoken = "{TOKEN}"\nprojcet = "acme"', "only these fields"),
        (f'[ada]\ntoken = "{TOKEN}"\nproject = ""', "is empty"),
        ('[ada]\ntoken = "short"', "16 or more"),
        ("[ada]", "16 or more"),
        (f'[ada]\ntoken = "{TOKEN}"\n[bob]\ntoken = "{TOKEN}"', "have one token"),
    ],
)
def test_a_wrong_file_of_callers_is_refused_without_showing_a_token(tmp_path, text, message):
    (tmp_path / "tokens.toml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        BearerTokens().add_from(tmp_path / "tokens.toml")
    assert TOKEN not in str(caught.value)
