"""Attempts, timeouts and outcomes of steps."""

import asyncio
import threading
from random import Random

import pytest

from perdure import (
    ConfigError,
    LimitExceeded,
    OutcomeUnknown,
    Retry,
    RetryAfter,
    current_step,
    step,
    wait_signal,
)
from tests.support.processes import PAYLOAD_MIB, phase, until


class Declined(Exception):
    def __init__(self, *, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code, self.reason = code, reason


async def test_an_exception_is_the_same_on_replay_and_for_the_caller(app):
    caught, calls = [], []

    @step
    async def charge() -> None:
        calls.append(1)
        raise Declined(code=402, reason="funds")

    @app.task
    async def job() -> None:
        try:
            await charge()
        except Declined as error:
            caught.append((type(error), error.code, error.reason, error.args))
            await wait_signal("go")
            raise

    async with app.worker():
        run = await job.spawn()
        await phase(run, "waiting")
    async with app.worker():
        await run.signal("go")
        with pytest.raises(Declined) as raised:
            await run.result()
    assert caught == [(Declined, 402, "funds", ("402: funds",))] * 2
    assert calls == [1]
    assert "in charge" in "".join(raised.value.__notes__)


async def test_retries_are_durable_and_keep_their_key_and_arguments(app, hasty):
    attempts = []

    @step(retry=Retry(attempts=4, backoff=0.03, on=ValueError))
    def flaky(items: list[int]) -> int:
        info = current_step()
        attempts.append((info.attempt, info.idempotency_key, list(items)))
        items.append(0)
        if info.attempt == 1:
            raise RetryAfter(0.02)
        if info.attempt == 2:
            raise ValueError
        return len(items)

    @app.task
    async def job() -> list[int]:
        items = [1]
        return [await flaky(items), await flaky(items), len(items)]

    async with app.worker():
        assert await job() == [2, 2, 1]
    assert [(n, items) for n, _, items in attempts] == [(n, [1]) for n in (1, 2, 3)] * 2
    assert [len({key for _, key, _ in some}) for some in (attempts[:3], attempts)] == [1, 2]


@pytest.mark.parametrize(("error", "expected"), [(ValueError, 3), (KeyError, 1)])
async def test_retries_end(app, error, expected):
    calls = []

    @step(retry=Retry(attempts=3, backoff=0, on=ValueError))
    async def broken() -> None:
        calls.append(1)
        raise error

    @app.task
    async def job() -> None:
        await broken()

    async with app.worker():
        with pytest.raises(error):
            await job()
    assert len(calls) == expected


@pytest.mark.parametrize(("once", "error"), [(False, TimeoutError), (True, OutcomeUnknown)])
async def test_a_timeout(app, once, error):
    @step(timeout=0.02, at_most_once=once)
    async def hang() -> None:
        await asyncio.Event().wait()

    @app.task
    async def job() -> None:
        await hang()

    async with app.worker():
        with pytest.raises(error, match="hang"):
            await job()


async def test_a_thread_that_timed_out_holds_back_its_retry_and_keeps_its_slot(app):
    release, log = threading.Event(), []

    @step(timeout=0.05, retry=Retry(attempts=2, backoff=0))
    def slow() -> None:
        log.append("begin")
        release.wait(60)
        log.append("end")

    @app.task
    async def job() -> None:
        await slow()

    @app.task
    async def other() -> None:
        log.append("other")

    async with app.worker(concurrency=1):
        run = await job.spawn()
        await until(lambda: log)
        queued = await other.spawn()
        await asyncio.sleep(0.3)  # what must not happen has had time to
        release.set()
        await asyncio.gather(run.result(), queued.result())
    assert log[:2] == ["begin", "end"] and log.count("begin") == 2


async def test_an_at_most_once_step_is_not_started_by_the_next_worker(app):
    calls = []

    @step(at_most_once=True)
    async def send() -> None:
        calls.append(1)
        await asyncio.Event().wait()

    @app.task
    async def job() -> None:
        await send()

    async with app.worker(grace=0):
        run = await job.spawn()
        await until(lambda: calls)
    async with app.worker():
        for again in (run.resume, lambda: run.resume(fresh=True), run.status):
            with pytest.raises(OutcomeUnknown):
                await run.result()
            await again()
    assert calls == [1]


async def test_a_large_result_works_and_one_past_the_limit_fails_once(app):
    calls, too_large = [], (PAYLOAD_MIB + 1) * 2**20

    @step(retry=Retry(backoff=0))
    async def fetch(size: int) -> bytes:
        calls.append(size)
        return Random(0).randbytes(size)

    @app.task
    async def job(size: int) -> bytes:
        return await fetch(size)

    async with app.worker():
        assert await job(5_000_000) == Random(0).randbytes(5_000_000)
        with pytest.raises(LimitExceeded, match=f"fetch.*{PAYLOAD_MIB} MiB"):
            await job(too_large)
    assert calls == [5_000_000, too_large]


async def test_identity_stands_in_for_arguments(app, hasty):
    calls = []

    @step(identity=lambda client, n: n)
    async def ask(client, n: int) -> int:
        calls.append(n)
        return n

    @app.task
    async def job() -> int:
        first = await ask(threading.Lock(), 1)
        await asyncio.sleep(0.05)
        return first + await ask(threading.Lock(), 2)

    async with app.worker():
        assert await job() == 3
    assert calls == [1, 2]


async def test_outside_a_handler_a_step_just_runs():
    @step
    def inner(n: int) -> int:
        return n + current_step().attempt

    @step
    async def outer(n: int) -> int:
        return await inner(n)

    assert await outer(1) == 2


@pytest.mark.parametrize("kind", [SystemExit, asyncio.CancelledError])
async def test_no_exception_of_a_step_or_handler_stops_the_worker(app, kind):
    @step
    async def leave() -> None:
        raise kind

    @app.task
    async def job(in_step: bool) -> None:
        if in_step:
            await leave()
        raise kind

    async with app.worker():
        for in_step in (True, False):
            with pytest.raises(RuntimeError):
                await job(in_step)


def test_options_that_contradict_are_refused():
    with pytest.raises(ConfigError, match="Keep one"):
        step(retry=Retry(), at_most_once=True)(len)
    with pytest.raises(ConfigError, match="timedelta"):
        step(timeout="5s")(len)
