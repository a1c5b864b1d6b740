"""Pinned runs stay on their version's workers, and new runs go to the newest."""

import asyncio

import pytest

from perdure import (
    Actor,
    App,
    ConfigError,
    InvalidArguments,
    MoveRefused,
    continue_as_new,
    handler,
    step,
    wait_signal,
)
from perdure_actors.client.stuck import why_stuck
from perdure_streams.store.operations import versions
from tests.actors.runs import outcome, until
from tests.support.processes import until as eventually

pytestmark = pytest.mark.anyio


@step
async def ask(prompt: str) -> str:
    return prompt


def deploy(base, version, prompt=None):
    """Each version's prompt differs, which parks a run that is not pinned."""
    app = App(base.name, base.url, version=version)

    @app.task
    async def child() -> str:
        return version

    @app.task(pinned=True)
    async def job(generations: int = 0) -> list[str]:
        first = await ask(prompt or version)
        await wait_signal("go")
        if generations:
            continue_as_new(generations - 1)
        return [first, await ask(version), await child()]

    @app.actor
    class Chat(Actor):
        @handler(pinned=True)
        async def say(self) -> str:
            await ask(version)
            await wait_signal("go")
            return version

    app.job, app.child, app.Chat = job, child, Chat
    return app


async def outdated(worker, wanted=True):
    await eventually(lambda: bool(worker.outdated) == wanted)


async def needed(app):
    return [(each.name, each.workers, each.runs, each.newest) for each in await app.versions.list()]


async def test_a_pinned_run_finishes_on_old_workers_through_an_incompatible_deploy(app, hasty):
    old, new = deploy(app, "v1"), deploy(app, "v2")
    async with old.worker() as worker:
        runs = [await old.job.spawn(), await old.job.spawn(1), await old.Chat.ref("c").say.send()]
        for run in runs:
            await until(run, "go")
        async with new.worker():
            await outdated(worker)
            runs += [await old.job.spawn(), await old.Chat.ref("c").say.send()]
            await until(runs[3], "go")
            assert await needed(new) == [("v2", 1, 1, True), ("v1", 1, 3, False)]
            assert {each.id async for each in new.versions.runs("v1")} == {r.id for r in runs[:3]}
            assert {await old.child() for _ in range(10)} == {"v2"}
            for run in (runs[1], *runs):
                await run.signal("go")
            results = [await outcome(run) for run in runs]
            assert results == [["v1"] * 3, ["v1"] * 3, "v1", ["v2"] * 3, "v2"]
            assert await needed(new) == [("v2", 1, 0, True), ("v1", 1, 0, False)]


async def test_rolling_back_by_preferring_a_version_or_by_stopping_the_new_one(app):
    old, new = deploy(app, "v1"), deploy(app, "v2")
    async with old.worker() as first:
        async with new.worker() as second:
            await outdated(first)
            await new.versions.prefer("v1")
            await outdated(first, False)
            await outdated(second)
            assert {await new.child() for _ in range(10)} == {"v1"}
            with pytest.raises(InvalidArguments, match="v1, v2"):
                await new.versions.prefer("v3")
            await new.versions.prefer("v2")
            await outdated(first)
        async with asyncio.timeout(20):
            assert await old.child() == "v1"


async def test_a_run_whose_version_has_no_worker_says_so_and_can_be_moved_after_a_check(app):
    old, unfit, fit = deploy(app, "v1"), deploy(app, "v2"), deploy(app, "v3", prompt="v1")
    async with old.worker():
        await until(run := await old.job.spawn(), "go")
    async with unfit, fit.worker():
        run = fit.get_run(run.id)
        await run.signal("go")
        await until(run, "the version v1")
        assert "pinned to the version v1" in await why_stuck(fit.client.store, run.id)
        assert await needed(fit) == [("v3", 1, 0, True), ("v1", 0, 1, False)]
        with pytest.raises(MoveRefused, match="ask"):
            await unfit.versions.move(run)
        await fit.versions.move(run)
        assert await outcome(run) == ["v1", "v3", "v3"]
        assert await needed(fit) == [("v3", 1, 0, True)]


async def test_a_run_that_is_moved_in_a_step_finishes_that_step_once(app):
    entered, go_on, calls = asyncio.Event(), asyncio.Event(), []

    @step(at_most_once=True)
    async def slow() -> None:
        calls.append(1)
        entered.set()
        await go_on.wait()

    def version(name):
        own = App(app.name, app.url, version=name)

        @own.task(pinned=True)
        async def job() -> str:
            await slow()
            return name

        return own, job

    (old, job), (new, _) = version("v1"), version("v2")
    async with old.worker():
        run = await job.spawn()
        await entered.wait()
        async with new.worker():
            await new.versions.move(run)
            go_on.set()
            assert (await outcome(run), calls) == ("v2", [1])


async def test_a_resume_stays_pinned_and_a_fresh_start_or_a_fork_does_not(app):
    old, new = deploy(app, "v1"), deploy(app, "v2", prompt="v1")
    async with old.worker() as worker:
        runs = [await old.job.spawn() for _ in range(3)]
        for run in runs:
            await until(run, "go")
            await run.cancel(force=True)
        async with new.worker():
            await outdated(worker)
            await new.versions.move(runs[2])
            fork = await runs[0].fork(at=(await runs[0].steps())[0].seq)
            await runs[0].resume()
            await runs[1].resume(fresh=True)
            await runs[2].resume()
            for run, version in zip((*runs, fork), ("v1", "v2", "v2", "v2"), strict=True):
                await until(run, "go")
                assert (await run.status()).version == version
                await run.signal("go")
                assert (await outcome(run))[1:] == [version] * 2


async def test_a_deleted_run_needs_no_version(app):
    old = deploy(app, "v1")
    async with old.worker():
        await until(run := await old.job.spawn(), "go")
        await run.delete()
        assert await needed(old) == [("v1", 1, 0, True)]


async def test_pinning_needs_a_version(app, monkeypatch):
    with pytest.raises(ConfigError, match=r"job is pinned.*PERDURE_VERSION"):
        async with deploy(app, None).worker():
            pass
    for bad in ("", "a b", 2):
        with pytest.raises(ConfigError, match="version"):
            App("a", version=bad)
    monkeypatch.setenv("PERDURE_VERSION", "1.2.3+abc")
    assert App("a").registry.version == "1.2.3+abc"


async def test_an_old_worker_that_is_starting_takes_no_new_run(app, hasty, monkeypatch):
    old, new = deploy(app, "v1"), deploy(app, "v2")
    begun, finish, runs = asyncio.Event(), asyncio.Event(), []

    @step
    async def hold() -> None:
        begun.set()
        await finish.wait()

    @new.task
    async def busy() -> None:
        await hold()

    async def slow_to_list(store, version):
        runs.append(await new.child.spawn())
        for _ in range(20):
            await store.request(0, "versions")

    async with old.worker():
        pass
    async with new.worker(concurrency=1):
        await busy.spawn()
        await begun.wait()
        monkeypatch.setattr(versions, "list_version", slow_to_list)
        async with old.worker():
            finish.set()
            assert await outcome(runs[0]) == "v2"
