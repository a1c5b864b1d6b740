"""Export, import and retention keep what is stored only for a moment, or only in rare states."""

import asyncio
import secrets

import pytest

from perdure import App, Limit, require_approval, step
from perdure.ops.archive import Archive, export_app, import_app
from perdure.ops.archive.format import Writer
from perdure_streams.store.admin.retention import RetentionSweep
from perdure_streams.store.operations import reading
from perdure_streams.store.outbox import OutboxRelay
from tests.streams.store.keys import data_keys
from tests.support.processes import phase, until

HOUR = 3600


@pytest.fixture
def copy(app):
    return App("t" + secrets.token_hex(4), app.url)


@pytest.fixture
def move(app, copy, tmp_path, monkeypatch):
    """Sweeps `app`, and imports it into `copy` with every timer due. Gives the records."""
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")

    async def move():
        async with app:
            await RetentionSweep(app.client.store, 0, 0).run(0)
        await export_app(app, tmp_path / "first")
        archive = Archive(tmp_path / "first")
        records = [record for page, _ in archive.pages() for record in page]
        with (tmp_path / "due").open("wb") as file:
            writer = Writer(file, archive.header)
            writer.add(
                [r._replace(items=[r.items[0], b"1"]) if r.kind == "timer" else r for r in records]
            )
            writer.finish()
        monkeypatch.setenv("PERDURE_PARTITIONS", "3")
        await import_app(copy, tmp_path / "due")
        return list(archive.records())

    return move


def fields(records, kind):
    return {name for record in records if record.kind == kind for name in record.fields}


async def test_a_revived_child_that_is_still_delayed_answers_its_parent(app, copy, move):
    def declare(app):
        @app.task
        async def child() -> str:
            return "late"

        @app.task
        async def parent() -> str:
            return await child.options(id="child", delay=HOUR)()

        return parent

    async def deferred():
        return (await reading.run_record(app.client.store, "child")).deferred

    parent, _ = declare(app), declare(copy)
    async with app.worker():
        run = await parent.options(id="parent").spawn()
        await phase(run, "waiting")
        await run.cancel()
        await phase(run, "cancelled")
        await phase(app.get_run("child"), "cancelled")
        await run.resume()
        await until(deferred)
    assert {"watcher", "due", "deferred"} <= fields(await move(), "run")
    async with copy.worker():
        assert await copy.get_run("parent").result() == "late"


async def test_a_service_actors_kept_result_still_expires(app, copy, move):
    async def ask() -> None:
        await require_approval("refund", {})

    async def no_runs():
        return not any(key.startswith("r:") for key in await data_keys(copy))

    async with app.worker():
        run = await app.task(ask).spawn()
        (request,) = await until(app.approvals.pending)
        await app.approvals.grant(request.id)
        await run.result()
    assert "result" in fields(await move(), "run")
    async with copy.worker():
        await until(no_runs)


async def test_a_service_actors_delayed_message_arrives(app, copy, move):
    @step(limit=Limit("hourly", rate=1, per=HOUR))
    async def send() -> None: ...

    async def twice() -> None:
        await send()
        await send()

    async def alarms(app):
        return {key for key in await data_keys(app) if key.startswith("o:perdure.")}

    copy.task(twice)
    async with app.worker():
        await app.task(twice).spawn()
        first = await until(lambda: alarms(app))
    assert any(r.kind == "debts" and b"m" in r.items[::2] for r in await move())

    async def has_set_another():
        """Woken before its hour is up, the limit sets its alarm again."""
        return await alarms(copy) - first

    async with copy.worker():
        await until(has_set_another)


async def test_a_cancel_too_wide_for_one_call_reaches_every_child(app, copy, move, monkeypatch):
    width = 2010

    @app.task
    async def child() -> None: ...

    @app.task
    async def parent() -> None:
        await asyncio.gather(*(child.options(queue="unserved").spawn() for _ in range(width)))
        await asyncio.sleep(HOUR)

    async def children(app, phase):
        count = (await reading.counts(app.client.store)).get(("child", phase))
        return count.runs if count else 0

    async def all_spawned():
        return await children(app, "queued") == width

    async def none_left():
        return await children(copy, "queued") == 0

    async with app.worker():
        await parent.options(id="parent").spawn()
        await until(all_spawned)
    with monkeypatch.context() as patch:
        patch.setattr(OutboxRelay, "wake", lambda self, partition: None)
        async with app:
            await app.get_run("parent").cancel(force=True)
        records = await move()
    letters = sum(record.kind == "letter" for record in records)
    async with copy.worker():
        await until(none_left)
        assert await children(copy, "cancelled") >= letters > 0
