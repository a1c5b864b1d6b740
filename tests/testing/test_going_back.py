"""Pinned runs, transcripts and forks work in the kit."""

import pytest

from perdure import App, Retry, step, testing, wait_signal


@step(retry=Retry(attempts=1))
async def ask(prompt: str) -> str:
    return prompt + "!"


@pytest.mark.parametrize(("version", "partitions"), [(None, 1), ("v1", 4)])
async def test_a_pinned_run_crashes_goes_back_and_forks(version, partitions):
    app = App("kit", version=version)

    @app.task(pinned=True)
    async def job() -> str:
        first = await ask("a")
        await wait_signal("go")
        return await ask(first)

    def fail(prompt):
        raise ValueError(prompt)

    async with testing.env(app, partitions=partitions) as env:
        run = await job.spawn()
        await env.settle()
        await env.crash()
        (only,) = await app.versions.list()
        assert (only.name, only.workers, only.runs) == (version or "test", 1, 1)
        env.mock(ask, fail)
        await run.signal("go")
        await env.settle()
        first, second = await run.steps()
        assert (second.arguments, second.ok) == ({"prompt": "a!"}, False)

        env.mock(ask, lambda prompt: prompt.upper())
        fork = await run.fork(at=first.seq, result="b")
        await fork.signal("go")
        await run.resume(at=second.seq)
        assert (await run.result(), await fork.result()) == ("A!", "B")
    assert app.registry.version == version
