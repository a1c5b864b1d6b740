import asyncio

import pytest

from perdure import Budget, BudgetExceeded, Retry, Usage, current_step, step, wait_signal
from tests.support.processes import phase, until


@step
async def spend(tokens: int, cost: float = 0.0) -> None:
    current_step().usage(input_tokens=tokens - 1, output_tokens=1, cost=cost)


async def spend_it_all(tokens=10, cost=0.0):
    """How many steps were let through, and whose budget stopped the next."""
    for count in range(100):
        try:
            await spend(tokens, cost)
        except BudgetExceeded as error:
            return count, error.run_id
    return 100, ""


async def usage_reaches(run, tokens):
    async def reached():
        usage = (await run.status()).usage
        return usage if usage.tokens >= tokens else None

    return await until(reached, f"{tokens} tokens to be charged")


@pytest.mark.parametrize(
    ("budget", "steps"),
    [
        (Budget(tokens=30), 3),
        (Budget(tokens=31), 4),
        (Budget(tokens=0), 0),
        (Budget(cost=0.8), 8),  # as floats, eight times 0.1 add up to less
        (Budget(tokens=1000, cost=0.2), 2),
        (None, 100),
    ],
)
async def test_a_budget_stops_the_next_step(app, budget, steps):
    @app.task
    async def agent() -> int:
        return (await spend_it_all(10, 0.1))[0]

    async with app.worker():
        run = await agent.options(budget=budget).spawn()
        assert await run.result() == steps
        assert (await run.status()).usage == Usage(9 * steps, steps, steps / 10)


async def test_budgets_nest_and_a_child_charges_its_parent(app):
    @app.task
    async def child() -> tuple[int, str]:
        return await spend_it_all()

    @app.task
    async def parent() -> list:
        small = await child.options(budget=Budget(tokens=20)).spawn()
        first = await small.result()
        second = await child.options(budget=Budget(tokens=1000))()
        own = await spend_it_all()
        return [first == (2, small.id), second, own, (await small.status()).usage.tokens]

    async with app.worker():
        run = await parent.options(id="root", budget=Budget(tokens=50)).spawn()
        assert await run.result() == [True, (3, "root"), (0, "root"), 20]
        status = await run.status()
        assert (status.usage.tokens, status.own_usage.tokens) == (50, 0)


async def test_failed_attempts_count_and_the_budget_ends_their_retries(app):
    @step(retry=Retry(attempts=50, backoff=0.001))
    async def flaky() -> None:
        current_step().usage(output_tokens=10)
        raise ValueError("bad answer")

    @app.task
    async def agent() -> None:
        await flaky()

    async with app.worker():
        run = await agent.options(budget=Budget(tokens=25)).spawn()
        with pytest.raises(BudgetExceeded, match=r"flaky .* 30 tokens of a budget of 25") as caught:
            await run.result()
    error = caught.value
    assert (error.run_id, error.budget, error.spent) == (run.id, Budget(25), Usage(0, 30))


async def test_concurrent_steps_overshoot_by_one_step_each_at_most(app):
    @app.task
    async def agent() -> None:
        await asyncio.gather(*(spend_it_all(10 + n) for n in range(4)))

    async with app.worker():
        run = await agent.options(budget=Budget(tokens=100)).spawn()
        await run.result()
        assert 100 <= (await run.status()).usage.tokens < 100 + 10 + 11 + 12 + 13


async def test_a_detached_child_stays_bound_when_the_budgets_run_is_deleted(app):
    @app.task
    async def child() -> int:
        await wait_signal("go")
        return (await spend_it_all())[0]

    @app.task
    async def parent() -> str:
        return (await child.options(id="far", detach=True).spawn()).id

    async with app.worker():
        run = await parent.options(budget=Budget(tokens=30)).spawn()
        orphan = child.get_run(await run.result())
        await run.delete()
        await orphan.signal("go")
        assert await orphan.result() == 3


async def test_a_resume_does_not_charge_finished_steps_again(app):
    @app.task
    async def agent() -> None:
        await spend(10)
        await wait_signal("go")
        await spend(5)

    async with app.worker():
        run = await agent.options(budget=Budget(tokens=15)).spawn()
        await phase(run, "waiting")
        await run.cancel()
        await phase(run, "cancelled")
        await run.resume()
        await run.signal("go")
        await run.result()
        assert (await run.status()).usage.tokens == 15


async def test_totals_are_exact_and_the_budget_holds_across_crashes(fleet):
    code = fleet.deploy("""
        @step
        async def think(who: int, n: int) -> None:
            note(f"{who} {n}")
            if n == int(os.environ["HANG_AT"]):
                if who == 0:  # it has been billed, and dies before it can return
                    current_step().usage(input_tokens=1000)
                await asyncio.Event().wait()
            current_step().usage(input_tokens=7, output_tokens=3, cost=0.001)

        @app.task
        async def child(who: int) -> None:
            for n in range(6):
                await think(who, n)

        @app.task
        async def parent() -> int:
            await think(9, 0)
            await asyncio.gather(*(child(who) for who in range(3)))
            for n in range(10, 100):
                try:
                    await think(9, n)
                except BudgetExceeded:
                    return n - 10
    """)
    async with code.app:
        run = await code.parent.options(budget=Budget(tokens=2240)).spawn()
        for crashes, n in enumerate((2, 4), 1):
            worker = fleet.start(HANG_AT=str(n))
            await until(lambda n=n: {f"{who} {n}" for who in range(3)} <= set(fleet.notes()))
            await usage_reaches(run, 10 + 30 * n + 1000 * crashes)
            worker.crash()
        fleet.start(HANG_AT="-1")
        assert await run.result() == 5
        status = await run.status()
        children = [(await code.app.get_run(id).status()).usage.tokens for id in status.children]
    assert status.usage == Usage(2000 + 24 * 7, 24 * 3, 0.024)
    assert (status.own_usage.tokens, sorted(children)) == (60, [60, 60, 2060])
    assert len(fleet.notes()) == 24 + 2 * 3


async def test_the_advice_for_a_spent_budget_works(app):
    @app.task
    async def agent() -> None:
        await spend(10)

    async with app.worker():
        for tokens in (0, 100):
            with pytest.raises(BudgetExceeded, match="top up that run and resume it") as caught:
                await agent.options(id="old", budget=Budget(tokens=tokens))()
        run = app.get_run(caught.value.run_id)
        await run.top_up(tokens=100)
        await run.resume()
        await run.result()
        assert (await run.status()).usage.tokens == 10
