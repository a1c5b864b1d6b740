"""A project's budget for a day or a month, and topping up."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import (
    App,
    Budget,
    BudgetExceeded,
    InvalidArguments,
    Limit,
    Retry,
    RunCancelled,
    RunNotFound,
    Supervisor,
    current_step,
    step,
    testing,
)
from perdure.ops.archive import export_app, import_app
from tests.ops.scraping import Samples
from tests.support.history import keys
from tests.support.processes import phase, until


@step
async def spend(tokens: int, cost: float = 0.0) -> None:
    current_step().usage(input_tokens=tokens, cost=cost)


def agent_of(app):
    @app.task
    async def agent(steps: int) -> int:
        for _ in range(steps):
            await spend(10, 0.1)
        return steps

    return agent


@pytest.fixture
def agent(app):
    return agent_of(app).options(project="a")


async def spent(app, name="a"):
    return (await app.projects.get(name)).spent.tokens


@pytest.mark.parametrize("budget", [Budget(tokens=30), Budget(cost=0.3)])
async def test_runs_wait_for_a_top_up_and_hold_no_worker(app, agent, budget, hasty, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")  # in which there is no lag to overshoot by
    more = {"tokens": 10} if budget.tokens else {"cost": 0.1}
    async with app.worker() as worker:
        await app.projects.set("a", budget=budget)
        run = await agent.spawn(5)
        assert "its project's budget, which is spent" in (await phase(run, "waiting")).waiting_for
        await until(lambda: not worker.activations)
        assert await agent.options(project="b")(5) == 5
        samples = Samples(await app.metrics())
        assert samples("fleet_spent_projects") == 1
        assert samples("fleet_postponed_steps") == 1
        assert await spent(app) == 30
        await app.projects.top_up("a", **more)
        await app.projects.top_up("a", **more)
        assert await run.result() == 5
        project = await app.projects.get("a")
        assert (project.spent.tokens, project.spent.cost) == (50, 0.5)
        assert project.budget == (Budget(tokens=50) if budget.tokens else Budget(cost=0.5))
        assert await keys(app, "J:*") == await keys(app, "awaited") == []


@pytest.mark.parametrize(
    ("per", "tz", "start", "renewal"),
    [
        ("day", "UTC", "2030-01-31T23:00Z", "2030-02-01T00:00Z"),
        ("month", "Asia/Kathmandu", "2030-12-05T12:00Z", "2030-12-31T18:15Z"),
        ("day", "America/New_York", "2030-03-10T06:00Z", "2030-03-11T04:00Z"),
        ("month", "UTC", "2032-02-29T10:00Z", "2032-03-01T00:00Z"),
    ],
)
async def test_runs_go_on_at_the_next_period(app, agent, per, tz, start, renewal):
    start, renewal = map(datetime.fromisoformat, (start, renewal))
    async with testing.env(app, start=start) as t:
        await app.projects.set("a", budget=Budget(tokens=20), per=per, tz=tz)
        await app.projects.top_up("a", tokens=10)
        run = await agent.spawn(6)
        await t.advance(renewal - start - timedelta(seconds=5))
        await t.crash()
        assert (await app.projects.get("a")).period_ends.astimezone(UTC) == renewal
        assert len(t.calls(spend)) == 3
        await t.advance(10)
        assert (len(t.calls(spend)), await spent(app)) == (5, 20)  # the top-up has lapsed
        await app.projects.set("a")
        assert await run.result() == 6


async def test_a_waiting_run_holds_no_permit_and_needs_a_new_one(app, hasty):
    running, most = [], []

    @step(limit=Limit("model", concurrency=1), retry=Retry(backoff=0.001))
    async def ask() -> None:
        running.append(1)
        most.append(len(running))
        await asyncio.sleep(0.005)
        running.pop()
        if current_step().attempt == 1:
            raise OSError("once more")

    @app.task
    async def job() -> None:
        await ask()

    async def all_postponed():
        return Samples(await app.metrics())("fleet_postponed_steps") == 4

    async with app.worker():
        await app.projects.set("a", budget=Budget(tokens=0))
        runs = [await job.options(project="a").spawn() for _ in range(4)]
        await until(all_postponed)
        await job.options(project="b")()
        await app.projects.set("a", weight=2, budget=Budget(tokens=0))  # wakes them in vain
        await until(all_postponed)
        await app.projects.top_up("a", tokens=1)
        await asyncio.gather(*(run.result() for run in runs))
    assert most == [1] * 10


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_cleanup_never_waits(app, how):
    @app.task
    async def refund() -> None:
        await spend(2)

    @app.task
    async def job() -> None:
        try:
            await spend(100)
        finally:
            await spend(1)
            await refund()

    async with testing.env(app) as t:
        await app.projects.set("a", budget=Budget(tokens=0))
        run = await job.options(project="a", timeout=60).spawn()
        await t.settle()
        await (run.cancel() if how == "cancel" else t.advance(61))
        with pytest.raises(RunCancelled if how == "cancel" else TimeoutError):
            await run.result()
        assert await spent(app) == 3


async def test_a_project_may_raise_and_be_resumed(app, agent):
    async with testing.env(app):
        await agent(1)  # before the project has a budget, and yet counted
        await app.projects.set("a", budget=Budget(tokens=20), on_spent="raise")
        run = await agent.spawn(3)
        with pytest.raises(BudgetExceeded, match="the project a has spent 20 tokens") as caught:
            await run.result()
        assert (caught.value.project, caught.value.run_id) == ("a", None)
        await app.projects.top_up("a", tokens=20)
        await run.resume()
        assert (await run.result(), await spent(app)) == (3, 40)


async def test_a_handler_sets_and_tops_up_once_whatever_crashes(app):
    @app.task
    async def billing() -> int:
        await app.projects.set("a", budget=Budget(tokens=5))
        await spend(0)
        await app.projects.top_up("a", tokens=7)
        await spend(0)
        return (await app.projects.get("a")).budget.tokens

    async with testing.env(app) as t:
        await t.crash(during=spend)
        assert await billing() == 12


@pytest.mark.parametrize("supervised", [True, False])
async def test_one_resume_revives_all_the_children_that_a_budget_failed(app, agent, supervised):
    @app.task
    async def parent() -> list[int]:
        if not supervised:
            return await asyncio.gather(*(agent(3) for _ in range(3)))
        async with Supervisor() as supervisor:
            children = [await supervisor.spawn(agent, 3) for _ in range(3)]
        return [await child.result() for child in reversed(children)]

    async with testing.env(app) as t:
        run = await parent.options(budget=Budget(tokens=10)).spawn()
        await t.settle()
        with pytest.raises(BudgetExceeded):
            await run.result()
        await run.top_up(tokens=1000)
        await run.resume()
        assert await run.result() == [3, 3, 3]
        assert (await run.status()).usage.tokens == 90


async def test_a_tree_goes_on_after_its_budget_is_topped_up(app, agent):
    @app.task
    async def parent() -> int:
        return await agent(4)

    @app.task
    async def sponsor(run_id: str) -> None:
        await app.get_run(run_id).top_up(tokens=20)
        await app.get_run(run_id).resume()

    async with testing.env(app) as t:
        run = await parent.options(budget=Budget(tokens=20)).spawn()
        with pytest.raises(BudgetExceeded):
            await run.result()
        (child,) = (await run.status()).children
        for wrong, amounts, error, words in [
            (child, {"tokens": 1}, InvalidArguments, "no budget of its own"),
            (run.id, {"cost": 1}, InvalidArguments, "limits only tokens"),
            (run.id, {"tokens": -1}, InvalidArguments, "over 0"),
            (run.id, {}, InvalidArguments, "over 0"),
            ("nobody", {"tokens": 1}, RunNotFound, "no run nobody"),
        ]:
            with pytest.raises(error, match=words):
                await app.get_run(wrong).top_up(**amounts)
        with pytest.raises(InvalidArguments, match="no budget to top up"):
            await app.projects.top_up("a", tokens=1)
        await sponsor(run.id)
        assert (await run.result(), len(t.calls(spend))) == (4, 4)


async def test_spending_is_exact_when_workers_are_killed(fleet, partitions):
    code = fleet.deploy(
        """
        @step
        async def think() -> None:
            current_step().usage(input_tokens=7)
            note("spent")
            await asyncio.sleep(0.01)

        @app.task
        async def agent() -> None:
            for _ in range(20):
                await think()
        """
    )
    app, doomed = code.app, fleet.start()
    async with app:
        runs = [await code.agent.options(project="a").spawn() for _ in range(8)]
        await until(lambda: len(fleet.notes()) > 40)
        doomed.crash()
        fleet.start()
        await asyncio.gather(*(run.result() for run in runs))
        total = sum([(await run.status()).usage.tokens for run in runs])

        async def all_counted():
            return await spent(app) == total

        await until(all_counted)
    assert total >= 8 * 20 * 7


async def test_more_runs_than_a_page_are_woken(app, agent, partitions):
    async def all_postponed():
        return Samples(await app.metrics())("fleet_postponed_steps") == 600

    async with app.worker():
        await app.projects.set("a", budget=Budget(tokens=0))
        runs = await asyncio.gather(*(agent.spawn(1) for _ in range(600)))
        await until(all_postponed)
        await app.projects.top_up("a", tokens=10**6)
        await asyncio.gather(*(run.result() for run in runs))


async def test_an_export_keeps_settings_spending_and_waiters(
    app, agent, server, tmp_path, monkeypatch
):
    async with app.worker():
        await app.projects.set("a", weight=3, concurrency=1, budget=Budget(tokens=10), per="day")
        await phase(run := await agent.spawn(30), "waiting")
    async with app:
        await export_app(app, tmp_path / "file")
        before = await app.projects.get("a")
    monkeypatch.setenv("PERDURE_PARTITIONS", "3")
    copy = App(app.name + "copy", server.url)
    agent_of(copy)
    await import_app(copy, tmp_path / "file")
    async with copy.worker():
        assert await copy.projects.get("a") == before
        await copy.projects.top_up("a", tokens=1000)
        assert await copy.get_run(run.id).result() == 30
