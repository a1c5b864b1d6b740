import asyncio
import random
import time
from contextlib import asynccontextmanager

import pytest

from perdure import (
    Budget,
    BudgetExceeded,
    ConfigError,
    InvalidArguments,
    Limit,
    LimitExceeded,
    RetryAfter,
    now,
    step,
    testing,
    wait_signal,
)
from perdure_supervisor import alarms
from perdure_supervisor.sync import limit_state
from perdure_supervisor.sync.limit_state import LimitState
from tests.support.processes import until


def heaviest_window(starts, per):
    return max(sum(w for t, w in starts if first <= t < first + per) for first, _ in starts)


async def test_concurrency_and_waiting_without_a_slot(app):
    inside, release = [], asyncio.Event()

    @step(limit=Limit("db", concurrency=2))
    async def query(n: int) -> int:
        inside.append(n)
        await release.wait()
        await asyncio.sleep(0.002)
        count = len(inside)
        inside.remove(n)
        return count

    @app.task
    async def limited(n: int) -> int:
        return await query(n)

    @app.task
    async def free() -> str:
        return "ran"

    async def all_in_line():
        return len((await app.state(LimitState, "db")).waiting) == 18

    async with app.worker(concurrency=3):
        runs = [await limited.spawn(n) for n in range(20)]
        await until(all_in_line)
        assert await free() == "ran"
        assert "the limit db" in [(await run.status()).waiting_for for run in runs]
        await until(lambda: len(inside) == 2)
        cancelled = [run for n, run in enumerate(runs) if n not in inside][:5]
        for run in cancelled:
            await run.cancel()
        release.set()
        assert max([await run.result() for run in runs if run not in cancelled]) == 2
        await until(lambda: drained(app, "db"))


async def drained(app, name):
    state = await app.state(LimitState, name)
    return not state.waiting and not state.holders


async def test_a_weighted_rate_holds_for_real_starts(app):
    starts, numbers = [], random.Random(3)

    @step(limit=Limit("tokens", rate=100, per=0.15, weight=lambda tokens, pause: tokens))
    async def ask(tokens: int, pause: float) -> None:
        starts.append((time.time(), tokens))
        await asyncio.sleep(pause)

    @app.task
    async def agent(tokens: int, pause: float) -> None:
        await ask(tokens, pause)

    calls = [(numbers.randint(0, 40), numbers.choice([0, 0, 0.05])) for _ in range(30)]
    async with app.worker(concurrency=2):
        await asyncio.gather(*(agent(*call) for call in calls))
    assert len(starts) == 30 and heaviest_window(starts, 0.15) <= 100


async def test_grants_that_wait_for_a_thread_do_not_start_in_a_burst(app):
    starts = []

    @step
    def hog(n: int) -> None:
        time.sleep(0.5)

    @step(limit=Limit("calls", rate=2, per=0.1))
    def call(n: int) -> None:
        starts.append((time.time(), 1))

    @app.task
    async def agent() -> None:
        await asyncio.gather(*map(hog, range(32)), *map(call, range(6)))

    async with app.worker(concurrency=2):
        await agent()
    assert len(starts) == 6 and heaviest_window(starts, 0.1) <= 2


async def test_a_long_step_frees_the_rate_before_it_ends(app):
    inside = []

    @step(limit=Limit("calls", rate=1, per=0.02))
    async def call(n: int) -> None:
        inside.append(n)
        await until(lambda: len(inside) == 3)

    @app.task
    async def agent() -> None:
        await asyncio.gather(*map(call, range(3)))

    async with app.worker():
        await agent()
    assert inside == [0, 1, 2]


async def test_retry_after_gives_the_permit_up(app):
    log = []

    @step(limit=Limit("one", concurrency=1))
    async def call(name: str) -> None:
        log.append(name)
        if log == ["a"]:
            raise RetryAfter(0.05)

    @app.task
    async def agent() -> None:
        await asyncio.gather(call("a"), call("b"))

    async with app.worker():
        await agent()
    assert log == ["a", "b", "a"]


async def test_a_bad_weight_fails_its_call_only(app):
    @step(limit=Limit("tokens", rate=10, weight=lambda weight: weight))
    async def call(weight: float) -> float:
        return weight

    @app.task
    async def agent(weight: float) -> float:
        return await call(weight)

    async with app.worker():
        with pytest.raises(LimitExceeded, match="never pass"):
            await agent(11)
        for weight in -1, float("nan"):
            with pytest.raises(InvalidArguments, match="weight"):
                await agent(weight)
        assert await agent(10) == 10


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"rate": 0},
        {"rate": float("inf")},
        {"rate": 1, "per": 0},
        {"rate": 1, "weight": 2},
        {"concurrency": 1, "weight": 2},
    ],
)
def test_a_bad_limit_is_refused(options):
    with pytest.raises(ConfigError):
        Limit("bad", **options)


async def test_an_alarm_that_seems_to_ring_early_is_set_again(app, monkeypatch):
    clock, readings = alarms.clock, []

    def slow_clock():
        readings.append(clock())
        return (readings[0] + readings[-1]) // 2

    for module in alarms, limit_state:
        monkeypatch.setattr(module, "clock", slow_clock)

    @step(limit=Limit("calls", rate=1, per=0.05))
    async def call(n: int) -> int:
        return n

    @app.task
    async def agent() -> list[int]:
        return await asyncio.gather(*map(call, range(3)))

    async with app.worker():
        assert await agent() == [0, 1, 2]


async def test_an_alarm_outlasts_the_trimming_of_its_actors_history(app):
    @step(limit=Limit("calls", rate=1, per=0.5, weight=lambda n: int(n < 2)))
    async def call(n: int) -> int:
        return n

    @app.task
    async def agent() -> int:
        first = [asyncio.create_task(call(n)) for n in range(2)]
        await first[0]
        await asyncio.sleep(0.02)
        return sum(await asyncio.gather(first[1], *map(call, range(2, 200))))

    async with app.worker():
        assert await agent() == sum(range(200))


async def test_a_shortened_period_applies_at_once(app):
    @step(limit=Limit("api", rate=2, per=86_400))
    async def old() -> None: ...

    @step(limit=Limit("api", rate=2, per=1))
    async def new() -> None: ...

    @app.task
    async def deployed() -> float:
        await old()
        await old()
        began = now()
        for _ in range(4):
            await new()
        return (now() - began).total_seconds()

    async with testing.env(app):
        assert 2 <= await deployed() < 3


async def test_a_weight_function_with_too_few_parameters_says_so(app):
    @step(limit=Limit("api", rate=10, weight=lambda prompt: len(prompt)))
    async def ask(prompt: str, model: str) -> None: ...

    @app.task
    async def agent() -> None:
        await ask("Hi", "small")

    async with app.worker():
        with pytest.raises(InvalidArguments, match="all of the step's arguments"):
            await agent()


async def test_a_step_that_its_budget_refuses_costs_no_rate(app):
    @step(limit=Limit("hourly", rate=2, per=3600))
    async def call() -> None: ...

    @app.task
    async def agent() -> None:
        await call()

    async with app.worker():
        broke = agent.options(budget=Budget(tokens=0))
        refusals = await asyncio.gather(*(broke() for _ in range(10)), return_exceptions=True)
        assert {type(refusal) for refusal in refusals} == {BudgetExceeded}
        await agent()
        await until(lambda: drained(app, "hourly"))
        assert sum((await app.state(LimitState, "hourly")).spent.values()) == 1


async def test_a_step_that_is_given_up_with_its_permit_unused_costs_no_rate(app):
    class Shut:
        reached = False

        @asynccontextmanager
        async def wait(self):
            self.reached = True
            await asyncio.Event().wait()
            yield

        def around_step(self, attempt):
            return self.wait() if attempt.step is call else None

    @step(limit=Limit("hourly", rate=1, per=3600))
    async def call() -> None: ...

    @app.task
    async def agent() -> None:
        calling = asyncio.create_task(call())
        await wait_signal("give up")
        calling.cancel()
        await wait_signal("end")

    app.registry.use(gate := Shut())
    async with app.worker():
        run = await agent.spawn()
        await until(lambda: gate.reached)
        await run.signal("give up")
        await until(lambda: drained(app, "hourly"))
        assert (await app.state(LimitState, "hourly")).spent == {}
