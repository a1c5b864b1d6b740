"""Every release must open 1.perdure and 1.aof, and finish their runs. Never make them again."""

import asyncio
import hashlib
import re
import shutil
from pathlib import Path

import pytest

from perdure.ops.archive import Archive, import_app
from tests.format.program import PASSWORD, SEAL_KEY, Order, Shop
from tests.support.processes import until
from tests.support.servers import RedisServer

FILE = Path(__file__).with_name("1.perdure")
LOG = FILE.with_suffix(".aof")
LOG_SHA256 = "45f251aaa2ff19449f1bef142e31d34a8750c62458afc7eefc8fcac8e5c0701f"
SHA256 = "6fce01df2f7be4f2059710b6089ef1ec42526f0dbdc9576fc31b0e15f9cdb196"
PHASES = {
    "sold": "done",
    "granted": "done",
    "failed": "failed",
    "asking": "waiting",
    "visit": "waiting",
    "login": "waiting",
    "behind": "waiting",
    "parked": "parked",
    "Till/main~queued": "queued",
}


def test_the_file_is_the_original_with_a_snapshot_and_a_sealed_value():
    assert hashlib.sha256(FILE.read_bytes()).hexdigest() == SHA256
    archive = Archive(FILE)
    assert archive.header.format == 1
    assert ("snapshot", "Till/main") in {record[:2] for record in archive.records()}
    assert PASSWORD.encode() not in FILE.read_bytes()
    vault = archive.vault(SEAL_KEY)
    assert vault.open(next(archive.entries("login")).payload) == {"password": PASSWORD}
    failure = vault.open(list(archive.entries("failed"))[-1].payload)
    files = re.findall(r'File "([^"]*)"', failure["traceback"])
    assert "program.py" in files and not any("/" in name for name in files)


def test_the_log_is_the_original():
    assert hashlib.sha256(LOG.read_bytes()).hexdigest() == LOG_SHA256


@pytest.fixture
def old_server():
    """It starts on the data as it lay, with the indexes and queues that an import rebuilds."""
    server = RedisServer()
    shutil.copy(LOG, server.folder / "appendonly.aof")
    with server:
        yield server


@pytest.fixture(params=["in place", 1, 4])
async def shop(request, app, old_server, monkeypatch):
    if request.param == "in place":
        monkeypatch.setenv("PERDURE_SEAL_KEY", SEAL_KEY)
        shop = Shop("shop", old_server.url, wording="Good day")
    else:
        monkeypatch.setenv("PERDURE_PARTITIONS", str(request.param))
        monkeypatch.setenv("PERDURE_OLD_SEAL_KEY", SEAL_KEY)
        shop = Shop(app.name, app.url, wording="Good day")
        await import_app(shop.app, FILE)
    async with shop.app:
        yield shop


async def test_what_was_stored_can_be_read(shop):
    app = shop.app
    assert {id: (await app.get_run(id).status()).phase for id in PHASES} == PHASES
    assert {run.id async for run in app.runs(session="monday")} == {"visit", "login"}
    assert await shop.sell.get_run("sold").result() == Order(item="TEA", cents=350)
    events = [(e.name, e.data) async for e in app.get_run("sold").events() if e.kind == "event"]
    assert events == [("sold", {"cents": 350})]
    with pytest.raises(LookupError, match="the second half is missing"):
        await app.get_run("failed").result()
    till = await app.state(shop.Till, "main")
    assert (till.total, till.last.cents) == (100, 22)
    (grant,) = await app.approvals.grants()
    assert (grant.tool, grant.scope, grant.by) == ("refund", "project", "owner")
    (schedule,) = await app.schedules()
    assert (schedule.id, schedule.cron) == ("tick", "* * * * * *")
    assert schedule.last_run.startswith("tick@")


async def test_the_format_rises_with_a_worker_and_not_with_a_look(old_server, monkeypatch):
    def formats():
        """Format 1's scripts go on for as long as they find their app's id in the field `id`."""
        metas = map(redis.hgetall, redis.scan_iter("shop:*:meta"))
        return {(meta[b"format"], b"id" in meta) for meta in metas}

    monkeypatch.setenv("PERDURE_SEAL_KEY", SEAL_KEY)
    app, redis = Shop("shop", old_server.url, wording="Good day").app, old_server.client()
    async with app:
        assert [await run.status() async for run in app.runs()]
    assert formats() == {(b"1", True)}
    async with app.worker():
        await until(lambda: formats() == {(b"2", False)}, "the format to rise")


async def test_its_runs_finish_and_repeat_no_step(shop):
    app, run = shop.app, shop.app.get_run
    async with app.worker():
        assert await run("Till/main~queued").result() == 1000
        assert await shop.refund.options(project="trusted")(3) == "owner"
        (request,) = await app.approvals.pending()
        assert (request.run_id, request.args) == ("asking", {"cents": 2})
        await app.approvals.grant(request.id, by="clerk")
        await run("behind").signal("go", "?")
        await run("login").signal("go", "!")
        await run("parked").resume(on_divergence="keep")
        await run("failed").resume()
        ids = ("asking", "visit", "behind", "parked", "failed")
        results = await asyncio.gather(*(run(id).result() for id in ids))
    assert results == ["clerk", PASSWORD + "!", "second?", "HELLO, ADA", "whole"]
    assert shop.effects == []


async def test_its_schedule_ticks_on(shop):
    (before,) = await shop.app.schedules()
    if before.next_tick.timestamp() > shop.app.client.store.batcher(0).now() / 1000:
        pytest.skip("This machine's clock is behind the archive's.")

    async def ticked():
        (schedule,) = await shop.app.schedules()
        return schedule.last_tick > before.last_tick and schedule.last_run

    async with shop.app.worker():
        run = shop.app.get_run(await until(ticked))

        async def done():  # its message may still be on its way to its partition
            return run in [each async for each in shop.app.runs(name="tick", phase="done")]

        await until(done)


async def test_a_project_is_erased_with_its_grant(shop):
    erased = await shop.app.projects.erase("trusted")
    assert (erased.runs, erased.grants, erased.shared) == (1, 1, ())
    assert not await shop.app.approvals.grants()
    assert (await shop.app.get_run("sold").status()).phase == "done"
