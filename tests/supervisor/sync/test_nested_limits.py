"""Limited steps that are awaited inside other steps."""

import asyncio
import threading
import time
from contextlib import contextmanager

import pytest

from perdure import Deadlock, Limit, OutcomeUnknown, now, step, testing
from perdure_supervisor.sync.limit_deadlocks import FullLimit, Waiter, deadlocked
from perdure_supervisor.sync.limit_state import LimitState
from tests.supervisor.sync.test_limits import drained, heaviest_window
from tests.support.processes import until


class Gauge:
    def __init__(self):
        self.inside, self.counts = [], []

    @contextmanager
    def __call__(self):
        self.inside.append(None)
        self.counts.append(len(self.inside))
        try:
            yield
        finally:
            self.inside.pop()


def calling(body, name, plain=False, **options):
    """A step, async or plain, that awaits `body(n)`."""

    async def in_loop(n: int) -> object:
        return await body(n)

    def in_thread(n: int) -> object:
        return asyncio.run(in_loop(n))

    return step(name=name, **options)(in_thread if plain else in_loop)


def task_for(app, outer):
    async def run(n: int) -> object:
        return await outer(n)

    return app.task(name=f"run_{outer.name}")(run)


def measured(gauge, plain=False, **options):
    async def work(n):
        with gauge():
            await asyncio.sleep(0.01)

    return calling(work, "work", plain, **options)


async def in_line(app, name, count):
    async def reached():
        return len((await app.state(LimitState, name)).waiting) == count

    await until(reached, f"{count} to wait for {name}", timeout=20)


async def is_blank(app, name):
    state = await app.state(LimitState, name)
    return not (state.waiting or state.holders or state.nested or state.lent or state.paid)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("plain_inner", [False, True])
@pytest.mark.parametrize("plain_outer", [False, True])
async def test_concurrency_holds_with_more_runs_than_slots(app, plain_outer, plain_inner, shared):
    gauge, limit = Gauge(), Limit("db", concurrency=1)
    inner = measured(gauge, plain_inner, limit=limit)

    async def several(n):
        await asyncio.gather(*map(inner, range(3)))

    run = task_for(app, calling(several, "outer", plain_outer, limit=limit if shared else None))
    async with app.worker(concurrency=2):
        await asyncio.gather(*map(run, range(4)))
        await until(lambda: is_blank(app, "db"))
    assert gauge.counts == [1] * 12


@pytest.mark.parametrize("between", ["db", "other", None])
async def test_a_place_is_shared_at_any_depth(app, between):
    gauge = Gauge()
    inner = measured(gauge, limit=Limit("db", concurrency=1))
    limit = between and Limit(between, concurrency=1)
    middle = calling(lambda n: asyncio.gather(inner(0), inner(1)), "middle", limit=limit)
    both = lambda n: asyncio.gather(middle(0), middle(1))  # noqa: E731
    run = task_for(app, calling(both, "outer", limit=Limit("db", concurrency=1)))
    async with app.worker():
        await asyncio.gather(run(0), run(1))
    assert gauge.counts == [1] * 8


async def test_inner_steps_also_use_the_places_that_are_free(app):
    gauge, limit = Gauge(), Limit("db", concurrency=3)

    @step(limit=limit)
    async def inner(n: int) -> None:
        with gauge():
            await until(lambda: 3 in gauge.counts)
            await asyncio.sleep(0.01)

    outer = calling(lambda n: asyncio.gather(*map(inner, range(10))), "outer", limit=limit)
    async with app.worker():
        await task_for(app, outer)(0)
    assert len(gauge.counts) == 10 and max(gauge.counts) == 3


async def test_an_inner_step_that_outlasts_its_outer_one_keeps_the_place(app):
    limit, began, end, tasks = Limit("db", concurrency=1), asyncio.Event(), asyncio.Event(), []

    @step(limit=limit)
    async def inner() -> None:
        began.set()
        await end.wait()

    @step(limit=limit)
    async def outer() -> None:
        tasks.append(asyncio.create_task(inner()))
        await began.wait()

    @app.task
    async def agent() -> None:
        await outer()
        await inner()

    async with app.worker():
        run = await agent.spawn()
        await began.wait()
        await in_line(app, "db", 1)
        state = await app.state(LimitState, "db")
        assert len(state.holders) == 1 and not state.lent
        end.set()
        await run.result()


async def test_a_shared_rate_holds_and_passes_those_that_lack_a_place(app):
    starts, limit = [], Limit("api", concurrency=1, rate=2, per=0.1)

    @step(limit=limit)
    async def inner() -> None:
        starts.append((time.time(), 1))

    @step(limit=limit)
    async def outer(n: int) -> None:
        for _ in range(5):
            await inner()

    async with app.worker():
        await asyncio.gather(*map(task_for(app, outer), range(2)))
    assert len(starts) == 10 and heaviest_window(starts, 0.1) <= 2


@pytest.mark.parametrize("reported", [False, True])
async def test_the_first_inner_step_uses_the_permit_of_the_outer(app, reported):
    limit = Limit("daily", rate=10, per=86_400, weight=lambda n: n)
    inner = measured(Gauge(), limit=limit)

    async def spent():
        return sum((await app.state(LimitState, "daily")).spent.values())

    @step(limit=limit)
    async def outer(n: int) -> None:
        if reported:
            await until(spent)
        await inner(4)
        await inner(6)

    async with app.worker():
        await task_for(app, outer)(7)
        await until(lambda: is_blank(app, "daily"))
        assert await spent() == 10


async def test_inner_steps_cannot_bunch_up_on_permits_that_have_lapsed(app):
    starts, outers, limit = [], [], Limit("api", rate=1, per=0.1)

    @step(limit=limit)
    async def inner() -> None:
        starts.append((time.time(), 1))

    @step(limit=limit)
    async def outer(n: int) -> None:
        outers.append(n)
        await until(lambda: len(outers) == 3)
        await inner()

    async with app.worker():
        await asyncio.gather(*map(task_for(app, outer), range(3)))
    assert len(starts) == 3 and heaviest_window(starts, 0.1) == 1


def ring(app, names, concurrency, plain=False):
    """Tasks whose steps fill each limit, and then await a step with the next."""
    limits = [Limit(name, concurrency=concurrency) for name in names]
    arrived, spare = [], threading.Event()

    def link(held, wanted):
        inner = calling(lambda n: asyncio.sleep(0), f"in_{wanted.name}", limit=wanted)

        async def body(n):
            arrived.append(n)
            await until(lambda: len(arrived) >= len(names) * concurrency)
            await (until(spare.is_set) if n < 0 else inner(n))

        return task_for(app, calling(body, f"hold_{held.name}", plain, limit=held))

    return [link(*pair) for pair in zip(limits, limits[1:] + limits[:1], strict=True)], spare


@pytest.mark.parametrize(
    ("length", "concurrency", "plain"), [(2, 1, False), (2, 1, True), (4, 1, False), (3, 2, False)]
)
async def test_a_cycle_fails_one_of_its_steps(app, length, concurrency, plain):
    names = ["north", "east", "south", "west"][:length]
    tasks, _ = ring(app, names, concurrency, plain)
    async with app.worker():
        calls = [task(n) for task in tasks for n in range(concurrency)]
        [error] = filter(None, await asyncio.gather(*calls, return_exceptions=True))
        for name in names:
            await until(lambda name=name: is_blank(app, name))
    assert isinstance(error, Deadlock) and "one order" in str(error)
    assert all(f"waits for {name}" in str(error) for name in names)


async def test_a_cycle_with_a_holder_that_will_finish_is_no_deadlock(app):
    (left, right), spare = ring(app, ["left", "right"], 2)

    async def probed():
        return not any([(await app.state(LimitState, name)).probe_at for name in ("left", "right")])

    async with app.worker():
        runs = [await task.spawn(n) for task, n in [(left, -1), (left, 0), (right, 0), (right, 1)]]
        await in_line(app, "left", 2)
        await in_line(app, "right", 1)
        await until(probed)
        await asyncio.sleep(0.2)  # time for a wrong verdict to arrive
        spare.set()
        assert [await run.result() for run in runs] == [None] * 4


async def test_a_cycle_through_a_borrowed_place_is_found(app):
    a, b, arrived = Limit("a", concurrency=1), Limit("b", concurrency=1), []

    def branch(held, wanted):
        inner = calling(lambda n: asyncio.sleep(0), f"in_{wanted.name}", limit=wanted)

        async def body(n):
            arrived.append(n)
            await until(lambda: len(arrived) == 2)
            await inner(n)

        return calling(body, f"hold_{held.name}", limit=held)

    branches = branch(a, b), branch(b, a)

    @step(limit=a)
    async def outer(n: int) -> list[str]:
        ends = await asyncio.gather(*(each(n) for each in branches), return_exceptions=True)
        return sorted(type(end).__name__ for end in ends)

    async with app.worker():
        assert await task_for(app, outer)(0) == ["Deadlock", "NoneType"]


def test_a_step_that_only_waits_behind_a_deadlock_is_spared():
    a_waiters = [Waiter("bystander", 1, [("c", "c1")], ""), Waiter("ba", 3, [("b", "b1")], "")]
    limits = {
        "a": FullLimit(1, ["a1"], a_waiters),
        "b": FullLimit(1, ["b1"], [Waiter("ab", 2, [("a", "a1")], "")]),
        "c": FullLimit(1, ["c1"], [Waiter("further back", 0, [("d", "d1")], "")]),
    }
    assert [waiter.ticket for _, waiter in deadlocked(limits)] == ["ab", "ba"]


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_an_outer_step_that_is_stopped_frees_what_it_holds_and_awaits(app, how):
    began, limit = [], Limit("db", concurrency=1)

    @step(limit=limit)
    async def inner(n: int) -> None:
        began.append(n)
        await asyncio.Event().wait()

    both = lambda n: asyncio.gather(inner(0), inner(1))  # noqa: E731
    outer = calling(both, "outer", limit=limit, timeout=60 if how == "timeout" else None)
    agent = task_for(app, outer)
    async with testing.env(app) as t:
        run = await agent.spawn(0)
        await until(lambda: began)
        await in_line(app, "db", 1)
        await (run.cancel() if how == "cancel" else t.advance(61))
        await until(lambda: is_blank(app, "db"))
        with pytest.raises(Exception, match="cancelled" if how == "cancel" else "its timeout"):
            await run.result()
    assert began == [0]


@pytest.mark.parametrize("once", [False, True])
async def test_a_killed_worker_frees_a_nested_permit(fleet, once):
    module = fleet.deploy(f"""
        @step(limit=Limit("db", concurrency=1), at_most_once={once})
        async def inner(n: int) -> int:
            note(n)
            await asyncio.sleep(float(os.environ["PAUSE"]))
            return n

        @step
        async def outer(n: int) -> int:
            return await inner(n)

        @app.task
        async def agent(n: int) -> int:
            return await outer(n)
    """)
    first = fleet.start("--lease", 1, PAUSE="600")
    async with module.app:
        holder = await module.agent.spawn(1)
        await until(fleet.notes)
        waiter = await module.agent.spawn(2)
        await in_line(module.app, "db", 1)
        first.crash()
        fleet.start(PAUSE="0")
        assert await waiter.result() == 2  # it had not started, so it is not in doubt
        if once:
            with pytest.raises(OutcomeUnknown):
                await holder.result()
        else:
            assert await holder.result() == 1
        await until(lambda: drained(module.app, "db"))
    assert sorted(fleet.notes()) == (["1", "2"] if once else ["1", "1", "2"])


async def test_a_draining_worker_finishes_a_step_that_waits_for_a_permit(fleet):
    module = fleet.deploy("""
        @step(limit=Limit("db", concurrency=1))
        async def inner(n: int) -> int:
            while not os.path.exists("go"):
                await asyncio.sleep(0.01)
            return os.getpid()

        @step
        async def outer(n: int) -> int:
            return await inner(n)

        @app.task
        async def agent(n: int) -> int:
            return await outer(n)
    """)
    first = fleet.start()
    async with module.app:
        runs = [await module.agent.spawn(n) for n in range(3)]
        await in_line(module.app, "db", 2)
        fleet.start()
        first.terminate()
        await until(lambda: "Waiting up to" in first.output)
        (fleet.folder / "go").touch()
        assert [await run.result() for run in runs] == [first.pid] * 3
    assert first.wait(20) == 0


@pytest.mark.parametrize("plain", [False, True])
async def test_a_nested_rate_follows_the_clock_of_the_test_kit(app, plain):
    inner = measured(Gauge(), limit=Limit("hourly", rate=1, per=3600))
    middle = calling(inner, "middle", limit=Limit("db", concurrency=2))
    outer = calling(lambda n: asyncio.gather(*map(middle, range(3))), "outer", plain)

    @app.task
    async def agent() -> float:
        began = now()
        await outer(0)
        return (now() - began).total_seconds() / 3600

    async with testing.env(app), asyncio.timeout(20):
        assert 2 <= await agent() < 2.1


async def test_the_clock_of_the_test_kit_waits_for_an_inner_step_that_works(app):
    inner = calling(lambda n: asyncio.sleep(0.2), "inner", limit=Limit("db", concurrency=1))
    outer = calling(lambda n: asyncio.gather(inner(0), inner(1)), "outer", timeout=60)
    agent = task_for(app, outer)
    async with testing.env(app):
        assert await agent(0) == [None, None]


@pytest.mark.parametrize("shared", [False, True])
async def test_a_permit_is_used_though_steps_that_wait_behind_it_fill_the_slots(app, shared):
    gauge, limit = Gauge(), Limit("api", rate=1, per=0.2)
    inner = measured(gauge, limit=limit)

    async def twice(n):
        await inner(0)
        await inner(1)

    direct = task_for(app, inner)
    indirect = task_for(app, calling(twice, "outer", limit=limit if shared else None))
    async with app.worker(concurrency=1, grace=0), asyncio.timeout(60):
        runs = [await task.spawn(0) for task in (direct, direct, indirect, indirect)]
        for run in runs:
            await run.result()
    assert len(gauge.counts) == 6


async def test_a_permit_is_used_though_steps_that_wait_behind_it_fill_the_threads(app):
    inner = measured(Gauge(), plain=True, limit=Limit("db", concurrency=1))
    outer = calling(inner, "outer", plain=True)

    @app.task
    async def agent() -> None:
        await asyncio.gather(*map(outer, range(70)), inner(0))

    async with app.worker(concurrency=2, grace=0), asyncio.timeout(60):
        await agent()
