"""Who gets the next free slot."""

import asyncio
import threading
from collections import Counter

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    InvalidArguments,
    current_run,
    current_step,
    handler,
    step,
    testing,
    wait_signal,
)
from perdure.ops.archive import export_app, import_app
from perdure_streams.store.operations import stats
from tests.support.history import keys
from tests.support.processes import phase, until

pytestmark = pytest.mark.usefixtures("one_partition")


class Jobs:
    """Each job notes its start, and then keeps its slot until it is let through."""

    def __init__(self, app):
        self.started, self.gate = [], asyncio.Semaphore(0)

        @step
        async def work(name: str) -> None:
            self.started.append(name)
            await self.gate.acquire()

        @app.task
        async def job(name: str) -> None:
            await work(name)

        self.work, self.job = work, job

    async def spawn(self, name, count=1, **options):
        job = self.job.options(**options)
        return await asyncio.gather(*(job.spawn(name) for _ in range(count)))

    async def let_through(self, count):
        """Returns the jobs that start in their place."""
        before = len(self.started)
        for _ in range(count):
            started = len(self.started)
            self.gate.release()
            await until(lambda: len(self.started) > started)  # noqa: B023
        return self.started[before:]


@pytest.fixture
def jobs(app):
    return Jobs(app)


@pytest.mark.parametrize("big", [None, "big"])
async def test_a_newcomer_gets_the_next_free_slot_every_time(app, jobs, big):
    async with app.worker(concurrency=2, grace=0):
        await jobs.spawn("big", 300, project=big)
        await until(lambda: len(jobs.started) == 2)
        for name in ("small", "other", "small"):
            await jobs.spawn(name, project=name)
            assert await jobs.let_through(4) == [name, "big", "big", "big"]


async def test_priority_goes_first_within_a_project_and_is_inherited(app, jobs):
    @app.task
    async def parent() -> None:
        await jobs.job("child")

    async with app:
        for priority in (0, -3, 7, 0):
            await jobs.spawn(str(priority), priority=priority)
        await parent.options(priority=5).spawn()
        async with app.worker(concurrency=1, grace=0):
            await until(lambda: jobs.started)
            await jobs.let_through(4)
    assert jobs.started == ["7", "child", "0", "0", "-3"]


async def test_woken_runs_and_children_go_before_new_roots(app, jobs, hasty):
    @app.task
    async def sleeper() -> None:
        await wait_signal("go")
        await jobs.work("woken")
        await jobs.job("child")

    async with app.worker(concurrency=1, grace=0):
        await phase(run := await sleeper.spawn(), "waiting")
        await jobs.spawn("root", 5)
        await until(lambda: jobs.started)
        await run.signal("go")
        assert await jobs.let_through(3) == ["woken", "child", "root"]


async def test_new_roots_keep_a_share_behind_a_flood_of_children(app, jobs):
    @app.task
    async def flood() -> None:
        for _ in range(100):
            await jobs.job.spawn("child")

    async with app.worker(concurrency=1, grace=0):
        await flood()
        await jobs.spawn("root", 10)
        await until(lambda: jobs.started)
        assert Counter(await jobs.let_through(32)) == {"child": 30, "root": 2}


async def test_a_run_that_its_worker_still_holds_does_not_jump_the_lines(app, jobs):
    @app.actor
    class Busy(Actor):
        @handler
        async def turn(self) -> None:
            await jobs.work("big")

    async with app.worker(concurrency=1, grace=0):
        for _ in range(50):
            await Busy.ref("a").turn.options(project="big").send()
        await until(lambda: jobs.started)
        await jobs.spawn("small", project="small")
        await asyncio.sleep(0.15)  # past the least tenure
        assert "small" in await jobs.let_through(2)


async def test_a_project_with_long_runs_does_not_end_up_with_every_slot(app, jobs):
    done = []

    @app.task
    async def short() -> None:
        done.append(1)

    async with app:
        await jobs.spawn("long", 20, project="long")
        await asyncio.gather(*(short.options(project="short").spawn() for _ in range(400)))
        async with app.worker(concurrency=8, grace=0):
            await until(lambda: len(done) >= 400)  # though no long run ever ends


async def test_slots_are_held_in_proportion_to_the_weights(app, jobs):
    async with app:
        for name, weight in {"a": 1, "b": 2, "c": 4}.items():
            await app.projects.set(name, weight=weight)
            await jobs.spawn(name, 30, project=name)
        async with app.worker(concurrency=14, grace=0):
            await until(lambda: len(jobs.started) == 14)
    assert Counter(jobs.started) == {"a": 2, "b": 4, "c": 8}


async def test_nothing_of_the_lines_is_left_once_the_work_is_done_or_cancelled(app, jobs):
    odd = ["a", "1:default", "=a", "#a", "é {x} ~/\0"]
    async with app:
        runs = [run for name in odd for run in await jobs.spawn(name, 4, project=name)]
        assert (await stats.pending(app.client.store)).queues["default"].actors == 20
        for run in runs[:6]:
            await run.cancel()
        for _ in range(14):
            jobs.gate.release()
        async with app.worker(concurrency=2):
            await asyncio.gather(*(run.result() for run in runs[6:]))
        assert await keys(app, "w*:*") == []


async def test_an_export_keeps_the_order(app, jobs, server, tmp_path):
    async with app:
        for priority in (1, 3, 2):
            await jobs.spawn(str(priority), priority=priority, project="a")
    await export_app(app, tmp_path / "file")
    copy = App(app.name + "copy", server.url)
    copied = Jobs(copy)
    await import_app(copy, tmp_path / "file")
    async with copy.worker(concurrency=1, grace=0):
        await until(lambda: copied.started)
        await copied.let_through(2)
    assert copied.started == ["3", "2", "1"]


async def test_one_runs_gathered_threads_do_not_hold_up_another_run(app):
    started, gate = [], threading.Semaphore(0)

    @step
    def blocking(name: str) -> None:
        started.append(name)
        gate.acquire()

    @app.task
    async def fan(name: str, count: int) -> None:
        await asyncio.gather(*(blocking(name) for _ in range(count)))

    async with app.worker(concurrency=4) as worker:
        await fan.spawn("fan", 100)
        await until(lambda: len(started) == 32)
        await fan.spawn("one", 1)
        await until(lambda: len(worker.steps) == 101 and worker.threads._spare == -69)
        gate.release(2)
        await until(lambda: len(started) == 34)
        gate.release(200)
    assert "one" in started[32:34]


async def test_a_root_is_outside_its_starters_tree_but_in_its_project(app):
    @step
    async def spend() -> None:
        current_step().usage(input_tokens=10)

    @app.task
    async def independent() -> tuple[str | None, str | None]:
        await spend()
        await wait_signal("go")
        return current_run().parent, current_run().project

    @app.task
    async def starter() -> None:
        await independent.options(root=True, id="free")()

    async with testing.env(app) as t:
        run = await starter.options(budget=Budget(tokens=0), project="a").spawn()
        await t.settle()
        await run.cancel()
        await t.settle()
        status = await run.status()
        assert (status.phase, status.children, status.usage.tokens) == ("cancelled", [], 0)
        await run.delete()
        await app.get_run("free").signal("go")
        assert await independent.get_run("free").result() == (None, "a")
        assert (await app.projects.get("a")).spent.tokens == 10


async def test_a_resumed_starter_does_not_start_its_root_again(app):
    ran, outages = [], [OSError("down")]

    @step
    async def note() -> None:
        ran.append(1)

    @step
    async def flaky() -> None:
        await until(lambda: ran)
        if outages:
            raise outages.pop()

    @app.task
    async def independent() -> None:
        await note()
        await wait_signal("go")

    @app.task
    async def starter() -> None:
        await asyncio.gather(independent.options(root=True)(), flaky())

    async with app.worker():
        await phase(run := await starter.spawn(), "failed")
        (root,) = [each async for each in app.runs(name="independent")]
        await root.signal("go")
        await root.result()
        await run.resume()
        await run.result()
    assert ran == [1]


@pytest.mark.parametrize("priority", [1.5, "high", True, 10**7])
async def test_a_wrong_priority_is_refused(jobs, priority):
    with pytest.raises(InvalidArguments, match="Give a whole number"):
        jobs.job.options(priority=priority)


async def test_a_tree_in_one_partition_gets_its_share_of_all(app, jobs, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "8")

    @app.task
    async def tree() -> None:
        for _ in range(150):
            await jobs.job.spawn("tree")

    async with app:
        async with app.worker(concurrency=1, grace=0):
            await tree.options(project="tree")()
        await jobs.spawn("spread", 300, project="spread")
        jobs.started.clear()
        async with app.worker(concurrency=16, grace=0):
            await until(lambda: len(jobs.started) == 16)
            assert Counter(await jobs.let_through(96))["tree"] >= 32  # and not 6


async def test_resumed_runs_of_rival_projects_do_not_give_way_to_each_other_for_ever(app):
    outage = [OSError("down")]

    @step
    async def work() -> None:
        if outage:
            raise outage[0]

    @app.task
    async def job() -> None:
        await work()

    async with app.worker():
        runs = [await job.options(project=project).spawn() for project in "abcabc"]
        for run in runs:
            await phase(run, "failed")
    outage.clear()
    async with app:
        for run in runs:
            await run.resume()
    async with app.worker(concurrency=1):
        assert await asyncio.gather(*(run.result() for run in runs)) == [None] * 6
