"""Arguments and results that cannot be stored, or that vary. Nothing repeats in silence."""

import itertools

import httpx
import pytest

from perdure import (
    Retry,
    RunParked,
    Unstorable,
    step,
    wait_signal,
)
from tests.actors.runs import until as waiting_for
from tests.support.processes import phase


class Ticket:
    pass


async def test_a_global_in_a_steps_arguments_parks_the_run_and_repeats_nothing(app, send, sent):
    turns = itertools.count()

    @app.task
    async def careless() -> None:
        await send(f"It is turn {next(turns)}")
        await wait_signal("go")

    async with app.worker():
        run = await careless.spawn()
        await phase(run, "waiting")
    async with app.worker():
        await run.signal("go")
        with pytest.raises(RunParked, match=r"(?s)recorded.*It is.*attempted.*globals in a step"):
            await run.result()
    assert len(sent) == 1


async def test_a_varying_id_is_shown_as_what_differs(app):
    ids = itertools.count(10**7)

    @app.task
    async def child() -> None: ...

    @app.task
    async def careless() -> None:
        await child.options(id=str(next(ids)))()
        await wait_signal("go")

    async with app.worker():
        run = await careless.spawn()
        await waiting_for(run, "the signal go")
    async with app.worker():
        await run.signal("go")
        with pytest.raises(
            RunParked, match=r"(?s)child\(\) as the run (\w{8}).* as the run (?!\1)"
        ):
            await run.result()


@pytest.mark.parametrize("annotation", [{}, {"client": httpx.AsyncClient}])
async def test_a_client_as_an_argument_points_to_resources(app, sent, annotation):
    async def fetch(client):
        sent.append(client)

    fetch.__annotations__ = annotation
    fetch = step(fetch)

    @app.task
    async def careless() -> None:
        await fetch(client)

    async with httpx.AsyncClient() as client, app.worker():
        with pytest.raises(Unstorable, match=r"argument client of fetch.*@app.resource"):
            await careless()
    assert sent == []


async def test_an_argument_that_is_no_data_is_refused_at_the_caller(app):
    @app.task
    async def answer(ticket): ...

    async with app:
        with pytest.raises(Unstorable, match=r"ticket of answer.*storable"):
            await answer.spawn(Ticket())
        assert [run async for run in app.runs()] == []


async def test_a_result_that_is_no_data_fails_once_and_is_not_retried(app, sent):
    @step(retry=Retry(attempts=3, backoff=0.001))
    async def fetch():
        sent.append("fetched")
        return Ticket()

    @app.task
    async def careless() -> None:
        await fetch()

    async with app.worker():
        advice = r"(?s)result of step fetch.*storable.*did run, and a resume will run it again"
        with pytest.raises(Unstorable, match=advice):
            await careless()
    assert sent == ["fetched"]
