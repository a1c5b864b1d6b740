"""Each kind of agent, under the plain Runner and with a crash at every step of a durable run."""

import asyncio
import json
import tempfile

import agents
import openai
import pytest

from perdure import App, testing
from perdure.openai_agents import DurableRunner
from tests.integrations.openai_kinds import KINDS
from tests.support.responses_server import ResponsesServer

SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in KINDS if name != "guardrail"]


async def result_with_approvals(app, t, run):
    while (await run.status()).phase not in ("done", "failed", "parked"):
        await t.settle()
        for request in await app.approvals.pending():
            assert request.args, "an approver has to see what the call would do"
            await app.approvals.grant(request.id)
        await asyncio.sleep(0)
    return await run.result()


@pytest.mark.parametrize("name", ["guardrail", *SLOW])
async def test_a_durable_run_equals_the_plain_one(name, tmp_path):
    program, script = KINDS[name]
    app, repeats = App("differential"), []

    @app.task
    async def durable(folder: str) -> str:
        return repr(await program(DurableRunner(), model, folder))

    async def scenario():
        server.requests.clear()
        run = await durable.spawn(tempfile.mkdtemp(dir=tmp_path))
        answer = await result_with_approvals(app, t, run)
        sent = [json.dumps(body) for body in server.requests]
        repeats.append(len(sent) - len(set(sent)))
        return answer, [json.loads(body) for body in dict.fromkeys(sent)]

    with ResponsesServer(script) as server:
        async with openai.AsyncOpenAI(base_url=server.url, api_key="unused") as client:
            model = agents.OpenAIResponsesModel("gpt-4o", client)
            plain = repr(await program(agents.Runner, model, tmp_path)), list(server.requests)
            async with testing.env(app) as t:
                assert await t.crash_everywhere(scenario) == plain
    # Only the request that was in flight at a crash is sent again.
    assert max(repeats) == 1 and sum(repeats) == len(plain[1])
