"""What 0.1.0 stored moves to a history store, is sealed there, and behaves as it did."""

import asyncio
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import msgpack
import pytest

from perdure.ops.archive import Archive, import_app
from perdure_streams.history.mover import Mover
from perdure_streams.store.operations import moving, reading
from tests.format import test_format_1 as narrow
from tests.format import test_wide as wide
from tests.format.program import SEAL_KEY, Shop
from tests.format.test_wide import model  # noqa: F401
from tests.format.wide_program import Office
from tests.support.history import keys, rows
from tests.support.processes import until
from tests.support.servers import RedisServer
from tests.support.stored import in_redis, pieces


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_HISTORY_URL", f"sqlite:///{tmp_path}/history.sqlite")
    return tmp_path / "history.sqlite"


@pytest.fixture
def old_server(monkeypatch):
    """Gives a server that starts on one of the logs, or with none is empty."""
    server = RedisServer()

    def start(log, seal_key):
        monkeypatch.setenv("PERDURE_SEAL_KEY", seal_key)
        if log:
            shutil.copy(log, server.folder / "appendonly.aof")
        return server.__enter__()

    yield start
    server.close()


async def move(app):
    """With a mover and no worker, so that no run goes on meanwhile."""
    async with app.open_client() as client:
        store = client.store
        Mover(store, 0).start()

        async def done():
            for n in range(store.partitions):
                listing, left = await moving.enrol(store, n), await moving.backlog(store, n)
                if listing or left.quiet_for >= 0 or left.unsealed:
                    return False
            return True

        await until(done, "everything to move")
        await store.relay.emptied()


async def everything(app):
    store = app.client.store
    statuses = {run.id: await run.status() async for run in app.runs()}
    addresses = {status.address for status in statuses.values()}
    return statuses, {a: [e async for e in reading.history(store, a, 0)] for a in addresses}


def in_the_clear(archive, server, app, history):
    """Where a payload of a moved stream, or a parked run's reason, still lies as it did."""
    stored = in_redis(server, app)
    clear = {
        items[at]
        for kind, address, items in Archive(archive).records()
        if kind == "entries" and f"s:{address}" not in stored
        for at in range(5, len(items), 6)
        if items[at][:1] in (b"\0", b"\1") and len(items[at]) > 12
    }
    clear |= {run["note"].encode() for run in Archive(archive).runs() if run["phase"] == "parked"}
    assert clear
    # What has not moved may have copies, such as a child's result in its parent's stream.
    stored = {key: value for key, value in stored.items() if not key.startswith("s:")}
    stored = {key: value for key, value in stored.items() if "perdure." not in key}
    with closing(sqlite3.connect(history)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            stored[table] = database.execute(f"SELECT * FROM {table}").fetchall()
    return [
        name
        for name, value in stored.items()
        if any(text in piece for piece in pieces(value) for text in clear)
    ]


@pytest.mark.parametrize("in_place", [True, False])
async def test_the_shop_moves_and_goes_on(old_server, history, in_place):
    server = old_server(in_place and narrow.LOG, SEAL_KEY)
    shop = Shop("shop", server.url, wording="Good day")
    if not in_place:
        await import_app(shop.app, narrow.FILE)
    async with shop.app:
        before = await everything(shop.app)
        assert "r:parked" in in_the_clear(narrow.FILE, server, shop.app, history)
        await move(shop.app)
        assert {"s:/sold", "s:/parked", "s:/login"}.isdisjoint(await keys(shop.app))
        assert in_the_clear(narrow.FILE, server, shop.app, history) == []
        assert await everything(shop.app) == before
        await narrow.test_what_was_stored_can_be_read(shop)
        await narrow.test_its_runs_finish_and_repeat_no_step(shop)


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [True, False])
async def test_the_office_moves_and_goes_on(old_server, history, model, in_place):  # noqa: F811
    server = old_server(in_place and wide.LOG, wide.SEAL_KEY)
    office = Office("office", server.url)
    office.format = 1
    if not in_place:
        await import_app(office.app, wide.FILE)
    async with office.app:
        before = await everything(office.app)
        await move(office.app)
        assert (await rows(office.app))["runs"] > len(wide.FAILED)
        assert in_the_clear(wide.FILE, server, office.app, history) == []
        assert await everything(office.app) == before
        await wide.test_its_exceptions_come_back_as_their_own_classes(office)
        await wide.test_a_call_that_is_sent_again_finds_its_run(office)
        await wide.test_its_runs_finish_and_repeat_no_step(office, model)


async def test_a_delayed_message_that_stays_behind_is_sealed(app, server, history):
    @app.task
    async def echo(text: str) -> str:
        return text

    async with app:
        vault = app.client.store.vault
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vault, "seal_packed", lambda packed: b"\0" + packed)
            await echo.options(id="later", delay=3600).spawn("private prose")
        await move(app)
        _, payload = msgpack.unpackb(in_redis(server, app)["o:later"][1][b"m"], raw=True)
        assert b"private" not in payload and vault.open(payload) == {"text": "private prose"}


async def test_the_embedded_server_needs_no_step(tmp_path, monkeypatch):
    for name in ("PERDURE_SEAL_KEY", "PERDURE_URL", "PERDURE_HISTORY_URL"):
        monkeypatch.delenv(name, raising=False)
    (logs := tmp_path / "data/appendonlydir").mkdir(parents=True)
    shutil.copy(narrow.LOG, logs / "appendonly.aof.1.incr.aof")
    (logs / "appendonly.aof.manifest").write_text("file appendonly.aof.1.incr.aof seq 1 type i\n")
    (logs.parent / "seal.key").write_text(SEAL_KEY)
    monkeypatch.setenv("PERDURE_DATA", str(logs.parent))
    shop = Shop("shop", None, wording="Good day")
    async with shop.app:
        await move(shop.app)
        assert "s:/sold" not in await keys(shop.app)
        await narrow.test_what_was_stored_can_be_read(shop)
        await narrow.test_its_runs_finish_and_repeat_no_step(shop)


KILLED = """
import asyncio, os, signal, sys
from perdure_streams.store.operations import moving
from tests.format.program import Shop

name, when = sys.argv[2:]
real = getattr(moving, name)

async def die(*arguments):
    if when == "after":
        await real(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

async def main():
    app = Shop("shop", sys.argv[1], wording="Good day").app
    app.hot = 0
    async with app.worker(queues=["nothing"]):
        await asyncio.sleep(30)

setattr(moving, name, die)
asyncio.run(main())
"""


@pytest.mark.slow
async def test_workers_that_are_killed_at_each_stage_lose_nothing(old_server, history):
    server = old_server(narrow.LOG, SEAL_KEY)
    redis, shop = server.client(), Shop("shop", server.url, wording="Good day")
    redis.mset({f"another:{n}": "" for n in range(20_000)})  # so that listing takes many pages
    for stage in ("enrol after", "begin_turn after", "end_turn before", "reseal before"):
        command = [sys.executable, "-c", KILLED, server.url, *stage.split()]
        died = await asyncio.to_thread(subprocess.run, command, timeout=60)
        assert died.returncode == -signal.SIGKILL, stage
        if stage == "enrol after":
            assert any(redis.hexists(key, "unlisted") for key in redis.keys("shop:*:meta"))
    async with shop.app:
        await move(shop.app)
        assert {"s:/sold", "s:/parked", "s:/login"}.isdisjoint(await keys(shop.app))
        assert in_the_clear(narrow.FILE, server, shop.app, history) == []
        await narrow.test_its_runs_finish_and_repeat_no_step(shop)
