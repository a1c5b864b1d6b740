"""What a run and its steps know of their caller, and of the run itself."""

import asyncio
from contextvars import ContextVar

import pytest

from perdure import (
    Actor,
    App,
    ConfigError,
    LimitExceeded,
    NotDurable,
    Retry,
    Unstorable,
    continue_as_new,
    current_run,
    handler,
    step,
    wait_signal,
)
from tests.actors.runs import outcome, until
from tests.support.stored import in_history, in_redis, readable

tenant = ContextVar("tenant", default="public")
request = ContextVar("request", default=None)


@step
async def in_a_task() -> list:
    return [tenant.get(), request.get()]


@step
def in_a_thread() -> list:
    return [tenant.get(), request.get()]


@pytest.fixture
def app(app):
    return App(app.name, app.url, propagate=[request])


async def test_the_current_run_is_known_in_a_handler_and_its_steps(app):
    replaying = []

    @step
    def describe() -> list:
        run = current_run()
        return [run.id, run.name, run.parent, run.project, run.session, run.replaying]

    @app.task
    async def child() -> list:
        run = current_run()
        replaying.append(run.replaying)
        await wait_signal("go")
        replaying.append(run.replaying)
        return await describe()

    @app.task
    async def parent() -> list:
        return await child.options(id="c")()

    async with app.worker():
        run = await parent.options(id="p", project="acme").spawn()
        await until(run, "the run c")
        await until(app.get_run("c"), "the signal go")
    async with app.worker():
        await app.get_run("c").signal("go")
        assert await outcome(run) == ["c", "child", "p", "acme", None, False]
    assert replaying == [False, True, False]
    for outside in (current_run, describe.fn):
        with pytest.raises(NotDurable, match="only in a handler"):
            outside()


async def test_steps_see_variables_as_they_would_under_plain_asyncio(app):
    tries = []

    @step(retry=Retry(backoff=0.01))
    async def flaky() -> str:
        tries.append(tenant.get())
        if len(tries) % 2:
            tenant.set("left by a failed attempt")
            raise ConnectionError
        return tenant.get()

    async def branch(name):
        tenant.set(name)
        return [await in_a_task(), await in_a_thread()]

    async def body() -> list:
        tenant.set("acme")
        return [*await asyncio.gather(branch("a"), branch("b")), await in_a_task()]

    @app.task
    async def retried() -> str:
        tenant.set("acme")
        return await flaky()

    plain, job = await asyncio.create_task(body()), app.task(body)
    async with app.worker():
        assert await job() == plain
        assert await retried() == "acme"
    assert tries == ["acme", "acme"]


async def test_a_listed_variable_reaches_children_and_outlasts_restarts(app, server):
    @app.actor
    class Desk(Actor):
        @handler
        async def look(self) -> list:
            return await in_a_thread()

    @app.task
    async def job(first: bool) -> list:
        if first:
            continue_as_new(False)
        await wait_signal("go")
        inherited = await Desk.ref("a").look()
        request.set("changed")
        return [inherited, await Desk.ref("a").look()]

    async def call():
        tenant.set("not listed")
        request.set({"id": "req-confidential"})
        return await job.spawn(True)

    async with app.worker():
        await until(run := await asyncio.create_task(call()), "the signal go")
    async with app.worker():
        await run.signal("go")
        assert await outcome(run) == [["public", {"id": "req-confidential"}], ["public", "changed"]]
        assert await Desk.ref("a").look() == ["public", None]
        stored = repr(in_redis(server, app) | await in_history(app))
        assert "context" in stored and "confidential" not in stored
        assert await readable(server, app, "confidential")


async def test_the_log_of_a_failed_run_sees_it_too(app, caplog):
    seen = []
    caplog.handler.addFilter(lambda record: seen.append(request.get()) or True)

    @app.task
    async def job() -> None:
        error = None
        for _ in range(1500):  # a chain too long for recursion
            error, error.__cause__ = ValueError("link"), error
        raise error

    async def call():
        request.set("req-3")
        await job()

    async with app.worker():
        with pytest.raises(ValueError, match="link"):
            await asyncio.create_task(call())
    caplog.handler.filters.clear()
    assert seen == ["req-3"]


async def test_the_blocking_client_propagates_too(app):
    @app.task
    async def job() -> list:
        return await in_a_task()

    def view():
        request.set("req-9")
        with app.blocking() as client:
            return client.call(job)

    async with app.worker():
        assert await asyncio.to_thread(view) == ["public", "req-9"]


@pytest.mark.parametrize(
    ("value", "error"), [(object(), Unstorable), (Retry(), Unstorable), (10**6, LimitExceeded)]
)
async def test_a_value_that_cannot_travel_is_refused_at_the_call(app, value, error):
    @app.task
    async def job() -> None: ...

    async def call():
        request.set(list(range(value)) if type(value) is int else value)
        await job.spawn()

    async with app:
        with pytest.raises(error, match=r"context variable|KiB, over the limit of 64 KiB"):
            await asyncio.create_task(call())
        assert not [run async for run in app.runs()]


@pytest.mark.parametrize("propagate", [request, ["request"], [request, ContextVar("request")]])
def test_propagate_takes_variables_with_names_of_their_own(propagate):
    with pytest.raises(ConfigError, match="propagate"):
        App("a", propagate=propagate)
