"""What a resume keeps, what it tries again, and when it is refused."""

import asyncio
from contextlib import suppress

import pytest

from perdure import (
    Actor,
    ResumeRefused,
    RunCancelled,
    emit,
    handler,
    lock,
    step,
    wait_signal,
)
from perdure_streams.store.batcher import Batcher
from tests.actors.runs import echo, outcome, until


async def resume_once_failed(run, **options):
    with pytest.raises(ConnectionError):
        await outcome(run)
    await run.resume(**options)


@pytest.fixture
def flaky():
    """A step that fails the first time that it runs."""
    faults = [ConnectionError("down")]

    @step
    async def flaky() -> None:
        if faults:
            raise faults.pop()

    return flaky


@pytest.fixture
def lagging_clock(monkeypatch):
    """A worker's idea of the server's time is behind by as long as the last reply took."""
    estimate = Batcher.now
    monkeypatch.setattr(Batcher, "now", lambda pipe: estimate(pipe) - 200)


async def test_a_message_that_queued_behind_a_change_can_be_resumed(app, flaky):
    @app.actor
    class Counter(Actor):
        count: int = 0

        @handler
        async def add(self) -> None:
            self.count += 1

        @handler
        async def report(self) -> int:
            await flaky()
            return self.count

    async with app:
        await Counter.ref("k").add.send()
        run = await Counter.ref("k").report.send()
        async with app.worker():
            await resume_once_failed(run)
            assert await outcome(run) == 1


async def test_an_event_of_the_failure_does_not_stand_for_one_after_the_resume(app, flaky):
    @app.task
    async def job() -> None:
        try:
            await flaky()
        except ConnectionError:
            emit("status", "failed")
            await asyncio.sleep(0.01)
            raise
        emit("status", "sent")

    async with app.worker():
        run = await job.spawn()
        await resume_once_failed(run)
        await outcome(run)
        assert [e.data async for e in run.events() if e.kind == "event"] == ["failed", "sent"]


async def test_a_resume_inside_a_lock_loses_no_update(app, flaky, lagging_clock):
    cell = [0]

    @step
    async def read() -> int:
        return cell[0]

    @step
    async def write(value: int) -> None:
        cell[0] = value

    @app.task
    async def increment() -> None:
        async with lock("cell"):
            value = await read()
            await flaky()
            await write(value + 1)

    async with app.worker():
        run = await increment.spawn()
        with pytest.raises(ConnectionError):
            await outcome(run)
        await increment()
        with pytest.raises(ResumeRefused):
            await run.resume()
        await run.resume(fresh=True)
        await outcome(run)
    assert cell == [2]


async def test_a_child_that_a_resume_revives_keeps_its_delay(app):
    @app.task
    async def remind() -> None: ...

    @app.task
    async def parent() -> None:
        await remind.options(id="reminder", delay=3600)()

    async with app.worker():
        run, child = await parent.spawn(), remind.get_run("reminder")
        await until(child, "its delay")
        await run.cancel()
        for each in (run, child):
            with pytest.raises(RunCancelled):
                await outcome(each)
        await run.resume()
        async with asyncio.timeout(20):
            while (status := await child.status()).phase == "cancelled":
                await asyncio.sleep(0.01)
        assert status.waiting_for == "its delay"


async def test_a_run_that_compensated_through_a_task_can_only_start_afresh(app, flaky):
    @app.task
    async def refund() -> None:
        await echo("refund")

    @app.task
    async def order() -> None:
        await echo("charge")
        try:
            await flaky()
        except ConnectionError:
            await refund()
            raise

    async with app.worker():
        with pytest.raises(ResumeRefused):
            await resume_once_failed(await order.spawn())


async def test_a_run_that_was_forced_while_compensating_can_only_start_afresh(app, lagging_clock):
    @app.task
    async def order() -> None:
        await echo("charge")
        try:
            await wait_signal("ship")
        except asyncio.CancelledError:
            await echo("refund")
            await wait_signal("receipt")
            raise

    async with app.worker():
        run = await order.spawn()
        await until(run, "ship")
        await run.cancel()
        await until(run, "receipt")
        await run.cancel(force=True)
        with pytest.raises(RunCancelled):
            await outcome(run)
        await run.resume()
        with pytest.raises(ResumeRefused):
            await outcome(run)
        await run.resume(fresh=True)
        await until(run, "ship")


async def test_a_resume_undoes_a_timeout_whose_cleanup_slept(app):
    @app.task
    async def job() -> str:
        try:
            return await wait_signal("go", str)
        finally:
            await asyncio.sleep(0.01)

    async with app:
        async with app.worker():
            run = await job.options(timeout=0.5).spawn()
            with pytest.raises(TimeoutError):
                await outcome(run)
        await run.resume()
        await run.signal("go", "went")
        async with app.worker():
            assert await outcome(run) == "went"


async def test_a_fresh_start_does_not_take_a_signal_again(app, flaky):
    @app.task
    async def job() -> str:
        verdict = await wait_signal("verdict", str)
        await flaky()
        return verdict

    async with app.worker():
        run = await job.spawn()
        await run.signal("verdict", "on the first draft")
        await resume_once_failed(run, fresh=True)
        await run.signal("verdict", "on the second draft")
        assert await outcome(run) == "on the second draft"


async def test_a_resume_tries_again_the_steps_that_the_handler_gave_up_on(app):
    down = [True]

    @step
    async def ask(provider: str) -> str:
        if down:
            raise ConnectionError(provider)
        return provider

    @app.task
    async def job() -> str:
        for provider in ("first", "second"):
            with suppress(ConnectionError):
                return await ask(provider)
        raise LookupError("no provider answered")

    async with app.worker():
        run = await job.spawn()
        with pytest.raises(LookupError):
            await outcome(run)
        down.clear()
        await run.resume()
        assert await outcome(run) in ("first", "second")


async def test_a_refused_resume_is_refused_again(app):
    @app.task
    async def job() -> None:
        async with lock("l"):
            await echo("read")
            await wait_signal("go")

    async with app.worker():
        run = await job.spawn()
        await until(run, "go")
        await run.cancel(force=True)
        for _ in range(2):
            with pytest.raises(ResumeRefused):
                await run.resume()
                await outcome(run)


async def test_a_failure_just_after_a_lock_can_be_resumed(app):
    bugs = [ConnectionError()]

    @app.task
    async def job() -> str:
        async with lock("l"):
            text = await echo("read")
        if bugs:
            raise bugs.pop()
        return text

    async with app.worker():
        run = await job.spawn()
        await resume_once_failed(run)
        assert await outcome(run) == "read"


async def test_a_result_that_is_asked_for_together_with_a_resume_arrives(app, flaky):
    @app.task
    async def job() -> str:
        await flaky()
        return "done"

    async with app.worker():
        run = await job.spawn()
        with pytest.raises(ConnectionError):
            await outcome(run)
        # Both go in one call to the server, unless the run has moved to the history store.
        waiting = asyncio.create_task(outcome(run))
        await asyncio.create_task(run.resume())
        with suppress(ConnectionError):
            assert await waiting == "done"
        assert await outcome(run) == "done"
