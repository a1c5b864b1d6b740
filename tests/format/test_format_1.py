"""Every release must open the data in 1.perdure and finish its runs. Never make that file again."""

import asyncio
import hashlib
import re
from pathlib import Path

import pytest

from perdure.ops.archive import Archive, import_app
from tests.format.program import PASSWORD, SEAL_KEY, Order, Shop
from tests.support.processes import until

FILE = Path(__file__).with_name("1.perdure")
SHA256 = "fc712f598c498cce9f0f4aa76c7e61c867d68b846635b6e3350a71be5481ef38"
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


@pytest.fixture(params=[1, 4])
async def shop(request, app, monkeypatch):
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
    if before.next_tick.timestamp() > shop.app.client.store.pipe(0).now() / 1000:
        pytest.skip("This machine's clock is behind the archive's.")

    async def ticked():
        (schedule,) = await shop.app.schedules()
        return schedule.last_tick > before.last_tick and schedule.last_run

    async with shop.app.worker():
        assert await shop.app.get_run(await until(ticked)).result() is None
