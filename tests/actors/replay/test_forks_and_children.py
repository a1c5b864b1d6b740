"""A fork and the runs that its original started: it changes none, and doubles no effect."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Actor, RunCancelled, current_step, handler, plan, step
from tests.actors.replay.test_going_back import back, check, failed  # noqa: F401
from tests.actors.runs import echo, outcome
from tests.support.processes import phase, until

pytestmark = pytest.mark.anyio


def refunding(app, world, refunds):
    @step(at_most_once=True)
    async def refund() -> None:
        refunds.append(1)

    @app.task
    async def child(fails: bool) -> str:
        await refund()
        check(world if fails else {"mended": True})
        return "refunded"

    return child


async def fork_of(run):
    return await run.fork(at=(await run.steps())[0].seq)


@pytest.mark.parametrize("how", ["called", "spawned", "with an id"])
async def test_a_fork_never_revives_a_child_that_failed(app, how):
    world, refunds = {}, []
    child = refunding(app, world, refunds)

    @step
    async def judge() -> None:
        check(world)

    @app.task
    async def job() -> None:
        if how == "spawned":
            spawned = await child.spawn(True)
            with suppress(ValueError):
                await spawned.result()
            await echo("first")
            await spawned.result()
        for call in (child.options(id="own" if how == "with an id" else None)(True), judge()):
            with suppress(ValueError):
                await call
        raise ValueError("wrong")

    async def parked():
        return [each async for each in app.runs(phase="parked")]

    async with app.worker():
        run = await failed(job)
        first = app.get_run((await run.status()).children[0])
        before = await first.status()
        fork = await fork_of(run)
        await phase(fork, "failed")
        world["mended"] = True
        await fork.resume()
        await phase(fork, "failed")
        await fork.resume(fresh=True)
        await (phase(fork, "failed") if how == "with an id" else until(parked))
        await fork.delete()
        assert (await first.status(), refunds) == (before, [1])


@pytest.mark.parametrize("is_later", [False, True])
async def test_a_child_that_succeeded_stands_through_a_deletion_and_fresh_starts(app, is_later):
    world, refunds = {}, []
    child = refunding(app, world, refunds)

    @app.task
    async def job() -> list[str]:
        if is_later:
            await echo("first")
        results = [await child(False), await (await child.spawn(False)).result()]
        await echo("last")
        check(world)
        return results

    async with app.worker():
        run = await failed(job)
    async with app:
        fork = await fork_of(run)
        await run.delete()
    async with app.worker():
        await phase(fork, "failed")
        await fork.resume(fresh=True)
        await phase(fork, "failed")
        fork = await fork_of(fork)
        with pytest.raises(ValueError, match="wrong"):
            await outcome(fork)
        world["mended"] = True
        await fork.resume(fresh=True)
        assert (await outcome(fork), refunds) == (["refunded"] * 2, [1, 1])


async def test_an_inherited_child_keeps_its_idempotency_keys_once_it_has_been_deleted(app):
    @step
    async def key() -> str:
        return current_step().idempotency_key

    @app.task
    async def child() -> str:
        return await key()

    @app.task
    async def job() -> list[str]:
        return [await echo("first"), await child(), await echo("last")]

    async with app.worker():
        expected = await outcome(run := await job.spawn())
        await outcome(fork := await run.fork(at=(await run.steps())[1].seq))
        await run.delete()
        assert await outcome(await fork_of(fork)) == expected


async def test_a_message_whose_answer_came_too_late_is_not_sent_again(app, back):  # noqa: F811
    began, release = asyncio.Event(), asyncio.Event()

    @step
    async def wait() -> None:
        began.set()
        await release.wait()

    @app.actor
    class Account(Actor):
        total: int = 0

        @handler
        async def add(self, amount: int) -> int:
            await wait()
            self.total += amount
            return self.total

    @app.task
    async def job() -> int:
        await echo("first")
        return await Account.ref("a").add(5)

    async with app.worker():
        run = await job.spawn()
        await began.wait()
        await run.cancel()
        with pytest.raises(RunCancelled):
            await outcome(run)
        release.set()
        assert await Account.ref("a").add(0) == 5
        assert await outcome(await back(run, 0)) == 5


@pytest.mark.parametrize("how", ["discard", "keep", "commit"])
async def test_a_message_that_failed_is_sent_again_only_if_it_changed_nothing(app, back, how):  # noqa: F811
    world = {}

    @app.actor
    class Account(Actor):
        total: int = 0

        @handler(on_failure="keep" if how == "keep" else "discard")
        async def add(self, amount: int) -> None:
            self.total += amount
            if how == "commit":
                await self.commit()
            check(world)

    @app.task
    async def job() -> None:
        await echo("first")
        with suppress(ValueError):
            await Account.ref("a").add(5)
        check(world)

    async with app.worker():
        run = await failed(job)
        world["mended"] = True
        await outcome(await back(run, 0))
        assert (await app.state(Account, "a")).total == 5


async def test_a_message_whose_run_has_gone_is_not_sent_again(app, back):  # noqa: F811
    world = {}

    @app.actor
    class Account(Actor):
        total: int = 0

        @handler
        async def add(self, amount: int) -> int:
            self.total += amount
            return self.total

    @app.task
    async def job() -> int:
        await echo("first")
        total = await Account.ref("a").add(5)
        check(world)
        return total

    async with app.worker():
        run = await failed(job)
        await app.get_run((await run.status()).children[0]).delete()
        world["mended"] = True
        assert await outcome(await back(run, 0)) == 5


async def test_a_fork_has_the_plan_as_it_stood_at_the_step(app):
    @app.task
    async def job() -> None:
        for todo in plan(["read", "write"]):
            with todo:
                await echo(todo.text)

    async with app.worker():
        await outcome(run := await job.spawn())
    async with app:
        fork = await run.fork(at=(await run.steps())[1].seq)
        assert [item.state for item in (await fork.status()).plan] == ["done", "running"]
