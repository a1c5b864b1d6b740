"""`continue_as_new` with task groups, signals, locks and resumes."""

import asyncio

import anyio
import pytest
import redis

from perdure import (
    App,
    continue_as_new,
    lock,
    step,
    wait_signal,
)
from tests.actors.runs import outcome
from tests.support.stored import noise


@pytest.mark.parametrize("group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_continue_as_new_inside_a_task_group(app, group):
    @app.task
    async def count(n: int) -> int:
        async with group():
            if n < 2:
                continue_as_new(n + 1)
        return n

    async with app.worker():
        assert await outcome(await count.spawn(0)) == 2


@pytest.mark.redis_only
async def test_a_backlog_of_signals_is_not_copied_by_every_generation(own_server, seal_key):
    app = App("backlog", own_server.url)

    @app.task
    async def consume(left: int) -> None:
        await wait_signal("item")
        if left > 1:
            continue_as_new(left - 1)

    sizes = []
    for count in (100, 400):
        async with app:
            run = await consume.spawn(count)
            await asyncio.gather(*(run.signal("item", "a few words " * 8) for _ in range(count)))
            async with app.worker():
                await outcome(run)
        with redis.Redis.from_url(own_server.url) as client:
            [stream] = client.keys(f"backlog:*:s:/{run.id}")
            sizes.append(client.memory_usage(stream, samples=0))
    assert sizes[1] < 6 * sizes[0], sizes


async def test_a_later_generation_is_resumed_with_its_signals_and_its_lock(app, hasty):
    bad = [ValueError()]

    @step
    async def f(n: int) -> int:
        if n == 3 and bad:
            raise bad.pop()
        return n

    @app.task
    async def loop(got: list[int], pad: str) -> list[int]:
        async with lock("l"):
            got = [*got, await f(await wait_signal("s", int))]
            if len(got) < 6:
                continue_as_new(got, pad)
        return got

    async with app.worker():
        run = await loop.spawn([], noise(12_000))
        for n in range(4):
            await run.signal("s", n)
        with pytest.raises(ValueError):
            await outcome(run)
        await run.resume()
        for n in (4, 5):
            await run.signal("s", n)
        assert await outcome(run) == list(range(6))
