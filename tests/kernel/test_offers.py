"""An idle worker is handed the next ready actor, with no claim of its own."""

import asyncio

import pytest

from perdure import step, wait_signal
from perdure_actors.worker import offers
from tests.kernel.runs import outcome
from tests.support.processes import phase, until


@pytest.fixture(autouse=True)
def lasting_offers(monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    monkeypatch.setattr(offers, "OFFER_MS", 600_000)


@pytest.fixture
def effects():
    return []


@pytest.fixture
def job(app, effects):
    @step
    async def act(name: str) -> None:
        effects.append(name)

    @app.task
    async def job(name: str) -> None:
        await act(name)

    return job


async def offering(worker, job):
    """Run tasks until one's release has left an offer."""
    while not worker.claims.offers._made:
        await job("first")
    await until(lambda: not worker.activations)


def intercept(worker):
    """Take the hints that bring leases, so that the worker misses them."""
    hear, missed = worker.store.hints[b"lease"], []
    worker.store.hints[b"lease"] = lambda partition, hint: missed.append(hint)
    return hear, missed


async def test_a_task_is_handed_to_an_idle_worker(app, job, effects):
    async with app.worker() as worker:
        await offering(worker, job)
        number = worker.claims.offers.numbers[0]
        await job("second")
        assert worker.claims.offers.numbers[0] == number + 1
    assert effects.count("second") == 1


async def test_a_missed_lease_comes_with_a_poll_and_its_late_hint_is_ignored(app, job, effects):
    async with app.worker() as worker:
        await offering(worker, job)
        hear, missed = intercept(worker)
        await outcome(await job.spawn("second"))
        await until(lambda: missed and not worker.activations and worker.claims.idle)
        hear(0, missed[0])
        assert not worker.activations
    assert effects.count("second") == 1


async def test_a_worker_that_has_filled_up_gives_the_lease_back(app, job, effects):
    busy, finish = asyncio.Event(), asyncio.Event()

    @step
    async def occupy() -> None:
        busy.set()
        await finish.wait()

    @app.task
    async def sleeper() -> None:
        await wait_signal("go")
        await occupy()

    async with app.worker(concurrency=1) as worker:
        run = await sleeper.spawn()
        await phase(run, "waiting")
        await job("first")
        await run.signal("go")
        await busy.wait()
        waiting = await job.spawn("second")
        async with app.worker():
            await outcome(waiting)
        assert list(worker.activations) == ["/" + run.id]
        finish.set()


async def test_a_worker_that_has_left_is_handed_nothing(app, job):
    async with app:
        async with app.worker() as worker:
            await offering(worker, job)
        run = await job.spawn("second")
        async with app.worker() as worker:
            await outcome(run)
            assert worker.claims.offers.numbers[0] == 1
            assert "takeover" not in [event.kind async for event in run.events()]
        assert await app.client.store.request(0, "consumers") == []


async def test_what_is_handed_to_a_killed_worker_is_taken_over(fleet):
    code = fleet.deploy("""
    from perdure_actors.worker import offers
    offers.OFFER_MS = 600_000

    @step
    async def act(name: str) -> None:
        note(name)

    @app.task
    async def job(name: str) -> None:
        await act(name)
    """)
    first = fleet.start()
    async with code.app:
        await code.job("first")
        first.crash()
        run = await code.job.spawn("second")
        second = fleet.start()
        await outcome(run)
    assert fleet.notes() == ["first", "second"]
    assert "Taking over its 1 actors" in second.output
