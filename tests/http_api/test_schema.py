"""The OpenAPI document, and the tools that work from it."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import anyio
import pytest
from pydantic import BaseModel, Field, create_model

from perdure import App
from tests.http_api.shop import authorize, served
from tests.support.node import PACKAGES, node

pytestmark = pytest.mark.anyio


async def test_it_has_what_is_exposed_with_its_types_and_no_defaults(shop):
    reply = await shop.http().get("/openapi.json")
    assert not any(word in reply.text for word in ("internal", "wipe", "a default"))
    operation = reply.json()["paths"]["/tasks/order"]["post"]
    arguments = operation["requestBody"]["content"]["application/json"]["schema"]
    assert (operation["description"], arguments["required"]) == ("Place an order.", ["items"])
    assert arguments["properties"]["items"]["items"]["$ref"].startswith("#/components/schemas/Item")


def test_namesakes_and_types_with_no_json_form_do_not_spoil_it():
    app = App("odd")

    class Opaque: ...

    class RunState(BaseModel):
        sent_by: str = Field(alias="from")

    Other = create_model("RunState", number=int)

    @app.task
    async def odd(a: RunState, b: Other, c: Opaque) -> Opaque: ...

    document = app.http_api(authorize, [odd, "a b", "a/b"]).openapi()
    body = document["paths"]["/tasks/odd"]["post"]["requestBody"]["content"]["application/json"]
    a, b, c = body["schema"]["properties"].values()
    schemas = document["components"]["schemas"]
    fields = [list(schemas[each["$ref"].rpartition("/")[2]]["properties"]) for each in (a, b)]
    assert (fields, c) == ([["from"], ["number"]], {})
    ids = [each["operationId"] for path in document["paths"].values() for each in path.values()]
    assert len(ids) == len(set(ids))


@pytest.mark.slow
async def test_a_generated_client_starts_a_run_follows_it_and_approves(shop, tmp_path):
    (tmp_path / "openapi.json").write_text((await shop.http().get("/openapi.json")).text)
    shutil.copy(Path(__file__).with_name("client.ts"), tmp_path / "client.mts")
    await node(tmp_path, PACKAGES / ".bin/openapi-typescript", "openapi.json", "-o", "api.d.ts")
    flags = ["--strict", "--target", "es2022", "--module", "nodenext", "--skipLibCheck"]
    await node(tmp_path, PACKAGES / ".bin/tsc", *flags, "client.mts")
    async with served(shop.api) as url:
        printed = json.loads(await node(tmp_path, "client.mjs", url))
    assert printed == {
        "size": "large",
        "refused": "invalid",
        "text": "All about owls",
        "result": "allowed by ada",
    }


def with_short_streams(site):
    """schemathesis reads a reply to its end, which a stream of events need not have."""

    async def shortened(scope, receive, send):
        with anyio.CancelScope() as limit:

            async def watch(message):
                if b"event-stream" in dict(message.get("headers", ())).get(b"content-type", b""):
                    limit.deadline = anyio.current_time() + 0.02
                await send(message)

            await site(scope, receive, watch)
        if limit.cancelled_caught:
            await send({"type": "http.response.body"})

    return shortened


@pytest.mark.slow
async def test_schemathesis_finds_no_server_error_and_no_reply_off_the_schema(shop, app, tmp_path):
    shop.api.end_waits()  # or a generated `wait` would take minutes
    await shop.whose.options(id="done", project="acme")()
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.runs]\nvalues = ["done"]\n'
        '[parameters]\n"path.id" = { dictionary = "runs", probability = 0.5 }\n'
    )
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    async with served(with_short_streams(shop.api)) as url:
        child = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json",
            "--header", "Authorization: Bearer acme", "--checks", checks, "--seed", "1",
            "--phases", "coverage,fuzzing", "--max-examples", "10",
            cwd=tmp_path, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT,
        )  # fmt: skip
        try:
            output = (await child.communicate())[0].decode()
        finally:
            if child.returncode is None:
                child.kill()
    print(output)
    assert child.returncode == 0
    assert await anext(app.runs(name="order"), None), "No request got as far as starting a run."


async def test_a_secret_in_a_result_is_not_described_as_absent(shop):
    async with shop.http("acme") as http:
        schemas = (await http.get("/openapi.json")).json()["components"]["schemas"]
    assert "writeOnly" not in schemas["Receipt"]["properties"]["card"]
