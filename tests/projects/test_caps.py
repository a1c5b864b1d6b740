"""A cap on a project's running slots."""

import asyncio
import random
from collections import Counter

import pytest

from perdure import Actor, App, InvalidArguments, Limit, current_run, handler, step, wait_signal
from perdure_streams.protocol.limits import CRASHES_TO_THIN
from tests.ops.scraping import Samples
from tests.support.history import keys
from tests.support.processes import phase, until
from tests.support.records import edit_record


class Gauge:
    def __init__(self):
        self.now, self.most, self.open = Counter(), Counter(), asyncio.Event()

        @step
        async def work(seconds: float = 0.002) -> None:
            project = current_run().project
            self.now[project] += 1
            self.most[project] = max(self.most[project], self.now[project])
            try:
                await self.open.wait()
                await asyncio.sleep(seconds)
            finally:
                self.now[project] -= 1

        self.work = work


@pytest.fixture
def gauge():
    return Gauge()


async def no_seat_is_left_out(app):
    async def clear():
        return not await keys(app, "caps")

    await until(clear, "every seat to come home")


async def test_a_cap_holds_for_mixed_work_and_leaves_the_slots_to_others(app, gauge, partitions):
    rng = random.Random(1)

    @app.task
    async def leaf() -> None:
        await gauge.work(rng.random() / 200)

    @app.task(queue="other")
    async def tree(n: int) -> None:
        await gauge.work()
        await asyncio.gather(leaf(), leaf.options(id=f"leaf {n}")(), asyncio.sleep(0.01))
        await gauge.work()

    @app.actor
    class Desk(Actor):
        @handler
        async def turn(self) -> None:
            await gauge.work()

    queues = ["default", "other"]
    async with app.worker(concurrency=8, queues=queues), app.worker(concurrency=8, queues=queues):
        await app.projects.set("capped", concurrency=3)
        calls = [tree.options(project="capped")(n) for n in range(12)]
        calls += [Desk.ref(f"{n % 5}").turn.options(project="capped")() for n in range(25)]
        everything = asyncio.gather(*calls)
        await until(lambda: gauge.now["capped"] == 3)
        free = asyncio.gather(*(leaf.options(project="free")() for _ in range(13)))
        await until(lambda: gauge.now["free"] == 13)
        gauge.open.set()
        await asyncio.gather(everything, free)
        assert gauge.most["capped"] == 3
        await no_seat_is_left_out(app)


async def test_a_cap_can_be_raised_and_removed_while_runs_wait(app, gauge, partitions):
    @app.task
    async def job() -> None:
        await gauge.work()

    async def capped():
        return Samples(await app.metrics())("fleet_capped_backlog")

    async def one_at_the_cap():
        return await capped() == 8

    async with app.worker():
        await app.projects.set("a", concurrency=1)
        runs = [await job.options(project="a").spawn() for _ in range(9)]
        await until(one_at_the_cap)
        await app.projects.set("a", concurrency=4)
        await until(lambda: gauge.now["a"] == 4)
        assert gauge.most["a"] == 4
        await app.projects.set("a")
        await until(lambda: gauge.now["a"] == 9)
        gauge.open.set()
        await asyncio.gather(*(run.result() for run in runs))
        await no_seat_is_left_out(app)


async def test_a_warm_actor_waits_for_a_seat_and_says_so(app, gauge, partitions):
    @app.actor
    class Desk(Actor):
        @handler
        async def ping(self) -> None: ...

        @handler
        async def turn(self) -> None:
            await gauge.work()

    async with app.worker():
        await app.projects.set("a", concurrency=1)
        await Desk.ref("warm").ping()
        first = await Desk.ref("first").turn.options(project="a").send()
        await until(lambda: gauge.now["a"])
        second = await Desk.ref("warm").turn.options(project="a").send()
        assert "its project, which is at its cap" in (await phase(second, "waiting")).waiting_for
        await first.cancel(force=True)
        await phase(second, "running")
        gauge.open.set()
        await second.result()
        await no_seat_is_left_out(app)


async def test_a_seat_comes_home_if_the_run_that_it_was_granted_for_is_cancelled(app, gauge):
    @app.task
    async def job() -> None:
        await gauge.work()

    async def at_the_cap():
        return Samples(await app.metrics())("fleet_capped_backlog") == 1

    async with app.worker():
        await app.projects.set("a", concurrency=1)
        first = await job.options(project="a").spawn()
        await until(lambda: gauge.now["a"])
        async with app.worker(queues=["other"]):
            second = await job.options(project="a", queue="other").spawn()
            await until(at_the_cap)
        gauge.open.set()
        await first.result()
        await second.cancel()
        await no_seat_is_left_out(app)


async def test_suspects_of_a_workers_death_have_their_turns_under_a_cap(
    own_server, seal_key, partitions
):
    app = App("suspects", own_server.url)

    @step
    async def work() -> None: ...

    @app.task
    async def job() -> None:
        await wait_signal("go")
        await work()

    async with app.worker():
        await app.projects.set("a", concurrency=1)
        runs = [await job.options(project="a", id=f"job {n}").spawn() for n in range(6)]
        for run in runs:
            await phase(run, "waiting")
    async with app:
        with own_server.client() as client:
            for run in runs:
                [key] = client.keys(f"{app.name}:*:a:/{run.id}")
                edit_record(client, key, crashes=CRASHES_TO_THIN)
                await run.signal("go")
    async with app.worker():
        assert await asyncio.gather(*(run.result() for run in runs)) == [None] * 6


async def test_a_nested_limit_does_not_deadlock_under_a_cap(app, partitions):
    @step(limit=Limit("model", concurrency=1))
    async def inner() -> None:
        await asyncio.sleep(0.01)

    @step
    async def outer() -> None:
        await inner()

    @app.task
    async def job(nested: bool) -> None:
        await (outer() if nested else inner())

    async with app.worker():
        await app.projects.set("a", concurrency=1)
        await asyncio.gather(*(job.options(project="a")(n % 2 == 1) for n in range(8)))
        await no_seat_is_left_out(app)


async def test_a_killed_workers_seats_go_to_the_survivor(fleet, partitions):
    code = fleet.deploy(
        """
        @step
        async def work() -> None:
            note(f"start {os.getpid()}")
            await asyncio.sleep(float(os.environ["SECONDS_EACH"]))
            note(f"end {os.getpid()}")

        @app.task
        async def job() -> None:
            await work()
        """
    )
    doomed = fleet.start(SECONDS_EACH="600")
    async with code.app:
        await code.app.projects.set("a", concurrency=2)
        runs = [await code.job.options(project="a").spawn() for _ in range(8)]
        await until(lambda: len(fleet.notes()) == 2)
        fleet.start(SECONDS_EACH="0.02")
        assert fleet.notes() == [f"start {doomed.pid}"] * 2
        doomed.crash()
        await asyncio.gather(*(run.result() for run in runs))
        await no_seat_is_left_out(code.app)
    running = 0
    for line in fleet.notes()[2:]:
        running += 1 if line.startswith("start") else -1
        assert running <= 2


@pytest.mark.parametrize(
    "settings",
    [
        {"weight": 0},
        {"weight": float("nan")},
        {"weight": "2"},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"budget": 100},
        {"per": "week"},
        {"tz": "Mars/Olympus"},
        {"tz": "../etc"},
        {"on_spent": "stop"},
    ],
)
async def test_wrong_settings_are_refused_by_name(app, settings):
    with pytest.raises(InvalidArguments, match=f"^{next(iter(settings))} is"):
        await app.projects.set("a", **settings)
