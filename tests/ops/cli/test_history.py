"""What an operator sees of the history store, and does about it."""

import json
import secrets
import shutil
from asyncio import to_thread
from contextlib import closing
from sqlite3 import connect

import httpx
import pytest

from perdure import App, ConfigError, wait_signal
from perdure.ops.console import running_console
from perdure_actors.worker import activation
from perdure_streams.errors import Unavailable
from tests.ops.scraping import Samples, status
from tests.support.history import all_moved
from tests.support.processes import phase, until
from tests.support.servers import RedisServer
from tests.support.servers.postgres import PostgresServer


@pytest.fixture
def app(server, seal_key, perdure, tmp_path, monkeypatch):
    app = App("t" + secrets.token_hex(4), hot=0)
    monkeypatch.setattr(activation, "LINGER_SECONDS", 0.01)
    monkeypatch.setattr(activation, "LINGER_FACTOR", 0)
    monkeypatch.setenv("PERDURE_APP", app.name)
    monkeypatch.setenv("PERDURE_URL", server.url)
    monkeypatch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{tmp_path}/history.sqlite")
    return app


@pytest.fixture
def job(app):
    @app.task
    async def job(wait: bool = False) -> str:
        return await wait_signal("go", str) if wait else "done"

    return job


async def finish_and_move(app, job, id):
    async with app.worker():
        await job.options(id=id)()
        await all_moved(app)


async def finding(perdure, topic="history"):
    report = json.loads((await perdure("doctor", "--json")).out)
    (check,) = (check for check in report if check["topic"] == topic)
    return f"{check['level']}: {check['text']}"


async def test_doctor_tells_whose_the_store_is_and_binds_the_app_to_none(
    perdure, app, job, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.delenv("PERDURE_HISTORY_URL")
        async with app:
            assert (await finding(perdure)).startswith("warning: There is no history store")
        patch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{tmp_path}/mistyped.sqlite")
        assert "has yet to use it" in await finding(perdure)
    await finish_and_move(app, job, "first")
    assert f"history.sqlite, which is that of {app.name}" in await finding(perdure)
    assert (await finding(perdure, "moving")).startswith("ok: It is up to date")
    with RedisServer() as emptied, monkeypatch.context() as patch:
        patch.setenv("PERDURE_URL", emptied.url)
        assert "that this Redis does not have" in await finding(perdure)
    monkeypatch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{tmp_path}/mistyped.sqlite")
    assert (await finding(perdure)).startswith(f"problem: The app {app.name} has moved data")
    monkeypatch.delenv("PERDURE_HISTORY_URL")
    assert "has been given none" in await finding(perdure)
    assert (await finding(perdure, "seal key")).startswith("ok")


async def test_an_app_whose_history_was_rolled_back_goes_on_once_that_is_accepted(
    perdure, app, job, tmp_path
):
    await finish_and_move(app, job, "kept")
    assert "Nothing was changed" in (await perdure("history", "accept", "--yes")).out
    file, backup = tmp_path / "history.sqlite", tmp_path / "backup"
    with closing(connect(file)) as source, closing(connect(backup)) as copy:
        source.backup(copy)
    await finish_and_move(app, job, "lost")
    shutil.copy(backup, file)
    assert "perdure history accept" in await finding(perdure)
    (await perdure("history", "accept")).refused(2, "--yes")
    with pytest.raises(ConfigError, match="earlier point"):
        await app.__aenter__()
    assert "goes on" in (await perdure("history", "accept", "--yes")).out
    await finish_and_move(app, job, "later")
    assert {run["id"] for run in (await perdure("ls", "--json")).json} == {"kept", "later"}


async def test_what_moves_is_counted(app, job):
    async with app.worker():
        assert Samples(await app.metrics())("moved_runs_total") == 0
        await job()
        await all_moved(app)
        samples = Samples(await app.metrics())
    assert samples("moved_runs_total") == samples("fleet_history_up") == 1
    assert samples("moved_bytes_total") > 0 == samples("fleet_move_overdue_seconds")


@pytest.mark.slow
async def test_an_outage_is_reported_and_hides_no_hot_work(perdure, app, job, monkeypatch):
    async def metric(name):
        return Samples(await app.metrics())(name)

    async def is_late():
        return await metric("fleet_move_overdue_seconds") > 0

    with PostgresServer() as postgres:
        monkeypatch.setenv("PERDURE_HISTORY_URL", postgres.url())
        await finish_and_move(app, job, "cold")
        await finish_and_move(app, job, "doomed")
        app.hot = 600
        async with app.worker(), app.serve_metrics(0) as port, running_console(app, port=0) as url:
            await app.get_run("doomed").cancel()  # which brings it back
            well = await finding(perdure)
            postgres.kill()
            await phase(await job.options(id="hot").spawn(True), "waiting")
            with pytest.raises(Unavailable):
                await app.get_run("doomed").delete()
            app.hot = 0
            await until(is_late)
            assert [await metric(f"fleet_{n}") for n in ("history_up", "workers")] == [0, 1]
            assert await metric("fleet_pending_deletes") > 0
            assert await to_thread(status, port, "/readyz") == 200

            ill, shown = await finding(perdure), await perdure("show", "cold")
            assert ill.startswith("problem: Cannot use the history store postgresql://")
            assert (await finding(perdure, "moving")).startswith("warning")
            shown.refused(3, "history store")

            base, _, token = url.partition("/?token=")
            headers = {"Authorization": f"Bearer {token}"}
            async with httpx.AsyncClient(base_url=base, headers=headers, trust_env=False) as web:
                hot = ("", "run?id=hot", "runs?phase=waiting", "workers", "approvals", "schedules")
                assert {path: (await web.get(path)).status_code for path in hot} == dict.fromkeys(
                    hot, 200
                )
                page = await web.get("run?id=cold")
            assert page.status_code == 503 and "The history store is down" in page.text
            assert postgres.password not in well + ill + shown.err + page.text
            postgres.start()
            await until(lambda: metric("fleet_history_up"))
