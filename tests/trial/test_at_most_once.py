"""An at-most-once step keeps its promise inside another step, and across a resume."""

import asyncio

import pytest

from perdure import (
    OutcomeUnknown,
    Retry,
    step,
)


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_step_that_calls_an_at_most_once_step_is_not_repeated(app, sent, in_thread):
    @step(at_most_once=True)
    async def email() -> None:
        sent.append("email")

    async def notify() -> None:
        sent.append("attempt")
        if len(sent) > 1:
            await email()
        raise ConnectionError

    def notify_blocking() -> None:
        asyncio.run(notify())

    outer = step(notify_blocking if in_thread else notify, retry=Retry(attempts=5, backoff=0.001))

    @app.task
    async def careless() -> None:
        await outer()

    async with app.worker():
        run = await careless.spawn()
        for _ in range(2):
            with pytest.raises(ConnectionError):
                await run.result()
            await run.resume()
    assert sent == ["attempt", "attempt", "email"]


async def test_nor_is_it_repeated_after_a_crash(fleet):
    code = fleet.deploy("""
    @step(at_most_once=True)
    async def email() -> None:
        note("email")
        os._exit(1)

    @step
    async def notify() -> None:
        await email()

    @app.task
    async def careless() -> None:
        await notify()
    """)
    fleet.start(), fleet.start()
    async with code.app:
        with pytest.raises(OutcomeUnknown, match="step notify"):
            await code.careless()
    assert fleet.notes() == ["email"]


async def test_a_resume_says_that_the_error_is_the_recorded_one(app):
    @step(at_most_once=True)
    async def email() -> None:
        raise ConnectionRefusedError

    @app.task
    async def job() -> None:
        await email()

    async with app.worker():
        run = await job.spawn()
        with pytest.raises(ConnectionRefusedError) as first:
            await run.result()
        assert not any(note.startswith("perdure") for note in first.value.__notes__)
        await run.resume()
        with pytest.raises(ConnectionRefusedError, match="recorded outcome of email"):
            await run.result()
