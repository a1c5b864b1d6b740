"""Each program runs plainly, and then durably with a crash at each of its steps."""

import httpx
import httpx2
import pytest

from perdure import App, record_http, testing
from tests.integrations.http import programs as p

OF_MODELS = [
    p.openai_plain_and_parsed,
    p.openai_streamed,
    p.openai_tools,
    p.openai_errors_and_retries,
    p.anthropic_plain_parsed_and_tools,
    p.anthropic_streams_whole_and_not,
    p.anthropic_errors_and_retries,
]
OF_SITES = [p.redirects, p.auth_and_cookies, p.uploads, p.encodings, p.errors, p.echoes]
# The two libraries take the same path, and the clients of models all use httpx2.
ALL = [*OF_MODELS, *(p.with_a_client(program, httpx) for program in OF_SITES)]
ALL += [p.with_a_client(program, httpx2) for program in (p.redirects, p.uploads, p.errors)]
QUICK = ("openai_tools", "anthropic_streams_whole_and_not", "httpx_auth_and_cookies")
PROGRAMS = [
    pytest.param(program, marks=() if program.__name__ in QUICK else pytest.mark.slow)
    for program in ALL
]


def gists(endpoint):
    seen, endpoint.seen = endpoint.seen, []
    return [each.gist for each in seen]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
async def test_the_same_requests_and_answer_with_a_crash_at_every_step(endpoint, program):
    expected, plain = await program(endpoint.url), gists(endpoint)
    app, trials = App("differential"), []

    @app.task
    async def durable() -> object:
        with record_http():
            return await program(endpoint.url)

    async def scenario():
        answer = await durable()
        trials.append(gists(endpoint))
        return answer

    async with testing.env(app) as t:
        assert await t.crash_everywhere(scenario) == expected
        steps = len(t.calls("http"))
    first, *crashed, last = trials
    assert len(crashed) == steps
    if program is p.openai_plain_and_parsed:  # all three are in flight at once, in any order
        assert sorted(map(repr, first)) == sorted(map(repr, last)) == sorted(map(repr, plain))
        for sent in crashed:
            assert set(map(repr, sent)) == set(map(repr, plain)) and len(sent) <= 2 * steps
        return
    assert first == last == plain
    # Crash by crash, the requests of one step are sent twice, and those of the others once.
    start = 0
    for sent in crashed:
        end = start + len(sent) - len(plain)
        assert end > start and sent == plain[:end] + plain[start:]
        start = end
    assert start == len(plain)
