"""What is built on the kernel works in the kit as it does on a server."""

import asyncio
from datetime import UTC, date, datetime, timedelta

import pytest

from perdure import (
    Actor,
    App,
    Denied,
    Limit,
    Supervisor,
    Usage,
    current_run,
    current_step,
    handler,
    lock,
    now,
    require_approval,
    step,
    tag,
    testing,
)


@pytest.fixture
def app():
    return App("kit")


async def test_an_approval_is_granted_after_days_or_times_out(app):
    @app.task
    async def refund() -> str | None:
        return (await require_approval("refund", {}, timeout=timedelta(days=3))).by

    async with testing.env(app) as t:
        run = await refund.spawn()
        await t.advance(timedelta(days=2))
        await t.crash()
        [request] = await app.approvals.pending()
        await app.approvals.grant(request.id, by="ann")
        assert await run.result() == "ann"
        with pytest.raises(Denied):
            await refund()


async def test_tags_actors_and_usage_by_day(app):
    @step
    async def ask() -> None:
        current_step().usage(1, 2, 0.5)

    @app.actor
    class Chat(Actor):
        @handler
        async def say(self) -> None:
            await ask()
            tag(day=str(now().day))

    @app.task
    async def nightly() -> None:
        await Chat.ref(current_run().tags["chat"]).say()

    app.schedule(nightly.options(tags={"chat": "ann"}), "0 3 * * *")
    async with testing.env(app, start=datetime(2030, 5, 1, 12, tzinfo=UTC)) as t:
        await t.advance(timedelta(days=3))
        assert len([run async for run in app.runs(tags={"day": "3"}, since=date(2030, 5, 3))]) == 1
        assert [key async for key in app.actors(Chat)] == ["ann"]
        days = await app.usage("day", until=date(2030, 5, 4))
        assert days == {"2030-05-02": Usage(1, 2, 0.5), "2030-05-03": Usage(1, 2, 0.5)}


async def test_a_schedule_ticks_as_time_passes(app):
    days = []

    @step
    async def report(day: int) -> None:
        days.append(day)

    @app.task
    async def nightly() -> None:
        await report(now().day)

    app.schedule(nightly, "0 3 * * *")
    async with testing.env(app, start=datetime(2030, 5, 1, 12, tzinfo=UTC)) as t:
        await t.advance(timedelta(days=5))
        assert days == [2, 3, 4, 5, 6]


async def test_a_supervised_tree_with_locks_and_limits_survives_every_crash(app):
    @step(limit=Limit("api", concurrency=1, rate=1, per=60))
    async def fetch(n: int) -> int:
        return n * n

    @app.task
    async def leaf(n: int) -> int:
        async with lock("door"):
            await asyncio.sleep(60)
            return await fetch(n)

    @app.task
    async def root() -> list[int]:
        async with Supervisor() as sup:
            children = [await sup.spawn(leaf, n) for n in (2, 3)]
        return [await child.result() for child in children]

    async with testing.env(app) as t:
        assert await t.crash_everywhere(root) == [4, 9]


async def test_the_blocking_client_reaches_the_same_server(app):
    @app.task
    async def add(a: int, b: int) -> int:
        return a + b

    def view():
        return app.blocking().call(add, 1, 2)

    for _ in range(2):
        async with testing.env(app):
            assert await asyncio.to_thread(view) == 3
