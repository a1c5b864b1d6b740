import pytest

from perdure import ConfigError, Supervisor, Unavailable, step, wait_signal
from perdure.testing import env
from perdure_actors.errors import NonRetryable
from perdure_streams.store.operations import reading
from perdure_supervisor.scheduling import scheduler
from tests.supervisor.deployments import Deployment, has_declared, ticks
from tests.support.processes import phase, until


async def test_a_service_is_kept_running(app, log):
    @step
    async def note(line: str) -> None:
        log.append(line)
        if log == ["paid", "try"]:
            raise ValueError

    @app.task
    async def root() -> None:
        await note("paid")
        await note("try")
        if await wait_signal("end", bool):
            raise NonRetryable

    async def current(expected):
        async def reached():
            return [(info.run_id, info.restarts) for info in await app.services()] == [expected]

        await until(reached, str(expected))
        run = app.get_run(expected[0])
        await phase(run, "waiting")
        return run

    async def given_up():
        return (await app.state(scheduler.Scheduler, scheduler.KEY)).services["main"].incurable

    app.service(root, id="main")
    async with app.worker(), app.worker():
        await (await current(("main", 1))).cancel()
        await (await current(("main", 2))).signal("end", False)
        assert log == ["paid", "try", "try"]
        await (await current(("main@2", 3))).delete()
        await (await current(("main@3", 4))).signal("end", True)
        await until(given_up)
        with pytest.raises(ConfigError, match="before the worker starts"):
            app.service(root, id="late")


async def test_a_service_follows_the_code(app, log):
    def version(*names):
        code = Deployment(app, log)

        @code.app.task
        async def root(names: list[str]) -> None:
            async with Supervisor() as sup:
                for name in names:
                    await sup.options(kind="permanent").spawn(code.job, name, True)

        if names:
            code.app.service(root, list(names))
        return code.app

    async def none_is_listed():
        return not await app.services()

    async with app:
        for _ in range(2):
            async with version("a").worker() as worker:
                await until(lambda: has_declared(app, worker))
                await until(lambda: log)
        async with version("b").worker():
            await until(lambda: ticks(log, "b"))
            (child,) = (await app.get_run("root").status()).children
            assert (await app.get_run(child).status()).phase == "cancelled"
        async with version().worker():
            await phase(app.get_run("root@2"), "cancelled")
            await until(none_is_listed)
        async with version("b").worker():
            await phase(app.get_run("root@2"), "waiting")
    assert [name for name, _ in log] == ["a", "b"]


async def test_a_service_outlasts_the_loss_of_its_watcher(app, log):
    code = Deployment(app, log)
    code.app.service(code.job, "a", True)

    async def watchers():
        return [run async for run in code.app.runs(name="perdure.watch", phase="waiting")]

    async with code.app.worker():
        (watcher,) = await until(watchers)
        await watcher.delete()
        await code.app.get_run("job").signal("go")
        async with code.app.worker():
            await until(lambda: len(log) == 2)


async def test_a_service_is_restarted_though_the_server_was_away_as_it_ended(app, monkeypatch):
    read = reading.run_record

    async def after_an_outage(*args, patient=False):
        if not patient:
            raise Unavailable("The server is away.")
        return await read(*args)

    @app.task
    async def brief() -> None: ...

    monkeypatch.setattr(reading, "run_record", after_an_outage)
    app.service(brief)
    async with env(app) as t:
        await t.advance(1)
        assert (await app.services())[0].restarts > 0
