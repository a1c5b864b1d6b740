"""`settle()` returns only once what has happened is on record."""

import asyncio

from perdure import App, step, testing
from perdure.testing.stage import QUIET_PASSES


@step
async def dawdle(passes: int) -> None:
    for _ in range(passes):
        await asyncio.sleep(0)


async def test_a_step_that_ends_just_as_all_seems_quiet_is_waited_for():
    app = App("settling")

    @app.task
    async def job(passes: int) -> None:
        await dawdle(passes)

    # The step starts in one watch for quiet, and ends near the close of the next.
    for passes in range(2 * QUIET_PASSES - 6, 2 * QUIET_PASSES + 2):
        async with testing.env(app) as t:
            run = await job.spawn(passes)
            await t.settle()
            assert (await run.status()).phase == "done", passes
