"""An idle worker is handed the next ready actor, with no claim of its own."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from perdure import step, wait_signal
from perdure_actors.worker import handoffs
from perdure_actors.worker.activation import Activation
from perdure_streams.store.operations.fleet import Lease, consumers
from tests.actors.runs import outcome
from tests.support.processes import phase, until
from tests.support.stored import noise, readable


@pytest.fixture
def server(own_server):
    """Never the Cluster: with replicas no offer is made."""
    return own_server


@pytest.fixture(autouse=True)
def lasting_offers(monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    monkeypatch.setattr(handoffs, "OFFER_MS", 600_000)
    monkeypatch.setattr("perdure_actors.worker.activation.LINGER_SECONDS", 300)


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
    while not worker.poller.handoffs._made:
        await job("first")
    await until(lambda: not worker.activations)


def intercept(worker):
    """Take the hints that bring leases, so that the worker misses them."""
    hear, missed = worker.store.notifications[b"lease"], []
    worker.store.notifications[b"lease"] = lambda partition, hint: missed.append(hint)
    return hear, missed


async def test_a_task_is_handed_to_an_idle_worker(app, job, effects):
    async with app.worker() as worker:
        await offering(worker, job)
        number = worker.poller.handoffs.numbers[0]
        await job("second")
        assert worker.poller.handoffs.numbers[0] == number + 1
    assert effects.count("second") == 1


async def test_a_hand_off_keeps_nothing_of_a_run_that_is_deleted(app, job, server):
    async with app.worker() as worker:
        await offering(worker, job)
        number = worker.poller.handoffs.numbers[0]
        await (run := await job.options(id="rita-example").spawn("second")).result()
        assert worker.poller.handoffs.numbers[0] == number + 1
        await run.delete()
        assert not await readable(server, app, "rita-example")


async def test_a_large_message_is_left_out_of_its_lease(app, job):
    async with app.worker() as worker:
        await offering(worker, job)
        _, missed = intercept(worker)
        await outcome(await job.spawn(noise(50_000)))
        await until(lambda: missed)
    lease = Lease.of(missed[0][2])
    assert (lease.seen, lease.loaded) == (0, [])


async def test_a_missed_lease_comes_with_a_poll_and_its_late_hint_is_ignored(app, job, effects):
    async with app.worker() as worker:
        await offering(worker, job)
        hear, missed = intercept(worker)
        await outcome(await job.spawn("second"))
        await until(lambda: missed and not worker.activations and worker.poller.idle)
        hear(0, missed[0])
        assert not worker.activations
    assert effects.count("second") == 1


@pytest.fixture
def filled(app, job):
    """Leave an offer, and then have both the worker's slots taken for the length of a block."""
    finish = asyncio.Event()

    @step
    async def occupy() -> None:
        await finish.wait()

    @app.task
    async def sleeper() -> None:
        await wait_signal("go")
        await occupy()

    @asynccontextmanager
    async def filled(worker):
        both = [await sleeper.spawn() for _ in range(2)]
        for run in both:
            await phase(run, "waiting")
        await job("first")
        while not worker.poller.handoffs._made:
            await job("first")
        for run in both:
            await run.signal("go")
        await until(lambda: len(worker.steps) == 2)
        try:
            yield
        finally:
            finish.set()

    return filled


async def test_a_worker_that_has_filled_up_gives_the_lease_back(app, job, filled):
    async with app.worker(concurrency=2) as worker, filled(worker):
        number = worker.poller.handoffs.numbers[0]
        run = await job.spawn("second")
        await until(lambda: worker.poller.handoffs.numbers[0] > number)
        async with app.worker():
            await outcome(run)


async def test_what_is_given_back_keeps_its_place(app, job, filled, effects):
    names = [f"run {n}" for n in range(10)]
    async with app.worker(concurrency=2) as worker:
        async with filled(worker):
            number = worker.poller.handoffs.numbers[0]
            runs = await asyncio.gather(*map(job.spawn, names))
            await until(lambda: worker.poller.handoffs.numbers[0] > number)
            await until(lambda: len(worker.activations) == 2)
        await asyncio.gather(*map(outcome, runs))
    assert [name for name in effects if name in names] == names


async def test_a_draining_worker_gives_back_a_lease_whose_hint_it_missed(app, job, filled):
    async with app.worker(concurrency=2) as worker:
        async with filled(worker):
            _, missed = intercept(worker)
            draining = asyncio.create_task(worker.drain())
            run = await job.spawn("second")
            await until(lambda: missed)
            async with app.worker():
                await outcome(run)
        await draining


async def test_a_worker_that_has_left_is_handed_nothing(app, job):
    async with app:
        async with app.worker() as worker:
            await offering(worker, job)
        run = await job.spawn("second")
        async with app.worker() as worker:
            await outcome(run)
            assert worker.poller.handoffs.numbers[0] == 1
            assert "takeover" not in [event.kind async for event in run.events()]
        assert await consumers(app.client.store, 0) == set()


async def test_what_is_handed_to_a_killed_worker_is_taken_over(fleet):
    code = fleet.deploy("""
    from perdure_actors.worker import handoffs
    handoffs.OFFER_MS = 600_000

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


async def test_a_parents_worker_claims_its_children_without_being_told_of_them(app, job, effects):
    @app.task
    async def parent() -> None:
        for name in "abc":
            await job(name)
        await asyncio.gather(*(job(name) for name in "def"))

    async with app.worker() as worker:
        await offering(worker, job)
        heard, hear = [], worker.store.notifications[b"ready"]
        worker.store.notifications[b"ready"] = lambda *news: (heard.append(news), hear(*news))
        await parent()
    assert sorted(effects[-6:]) == [*"abcdef"]
    assert len(heard) <= 1  # a routine poll may have been in the way of one


@pytest.mark.parametrize("ending", ["released", "declined", "evicted"])
async def test_a_child_that_was_claimed_at_once_and_never_begun_is_queued_again(
    app, job, effects, monkeypatch, ending
):
    @app.task
    async def parent(name: str) -> None:
        await job.options(id=name)(name)

    async def listings():
        found = [(p, run.id) for p in ("queued", "running") async for run in app.runs(phase=p)]
        return [listed_as for listed_as, run_id in found if run_id == child.id]

    tick = Activation.tick
    with monkeypatch.context() as patch:
        patch.setattr(Activation, "tick", lambda a: a.lease.address[:6] == "/child" or tick(a))
        async with app.worker(grace=0.01) as worker:
            for number in range(20):  # another call may come between the commit and its poll
                child = app.get_run(f"child {number}")
                run = await parent.spawn(child.id)
                activation = await until(partial(worker.activations.get, "/" + child.id))
                if (await child.status()).phase == "running":
                    break
            assert await listings() == ["running"]
            worker.draining = True
            if ending == "declined":
                activation.committer.commit.decline()
            if ending != "evicted":
                activation.release(again=True)
                await phase(child, "queued")
    async with app:
        assert (await child.status()).phase == "queued"
        assert await listings() == ["queued"]
    async with app.worker():
        await outcome(run)
    assert effects.count(child.id) == 1


@pytest.mark.parametrize("force", [False, True])
async def test_a_run_that_is_cancelled_between_its_claim_and_its_turn_does_not_begin(
    app, job, effects, monkeypatch, force
):
    async with app.worker() as worker:
        with monkeypatch.context() as patch:
            patch.setattr(Activation, "tick", lambda a: setattr(a, "scheduled", False))
            run = await job.spawn("unwanted")
            activation = await until(lambda: worker.activations.get("/" + run.id))
            committer = activation.committer
            await run.cancel(force=force)
            await until(lambda: committer.over or committer.actor_log.cancels)
        activation.wake()
        await phase(run, "cancelled")
    assert effects == []
