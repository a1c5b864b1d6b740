"""An export has both stores, and imports with a history store or without."""

import asyncio
import re
import secrets
from importlib.resources import files
from types import SimpleNamespace

import pytest

from perdure import (
    Actor,
    App,
    ConfigError,
    RunNotFound,
    current_step,
    handler,
    step,
    wait_signal,
)
from perdure.ops.archive import Archive, export_app, import_app, rotate_seal_key
from perdure.ops.archive.format import Writer
from perdure.testing import replay
from perdure_streams.errors import Unreadable
from perdure_streams.history import mover, tables
from perdure_streams.protocol import commands, constants
from perdure_streams.store.admin import importing
from perdure_streams.store.admin.export import is_data
from perdure_streams.store.operations import commanding, moving, reading
from tests.conftest import SEAL_KEY
from tests.streams.store.shop import NEW_KEY
from tests.support.history import all_moved, keys, rows
from tests.support.processes import phase, until
from tests.support.servers import RedisServer
from tests.support.stored import in_redis, noise, places_with


@pytest.fixture(autouse=True)
def no_default_history(seal_key, monkeypatch):
    """An app that is given no history store has none, also under PERDURE_TEST_COLD."""
    monkeypatch.delenv("PERDURE_HISTORY_URL", raising=False)


class Desk:
    """The same code, for as many apps as a test needs."""

    def __init__(self, url, history, name=None):
        app = self.app = App(name or "t" + secrets.token_hex(4), url, history=history, hot=0)
        self.spoken, self.broken = [], False

        @step
        async def speak(text: str) -> str:
            self.spoken.append(text)
            for word in text.split():
                current_step().stream(word)
            return text

        @app.task
        async def errand(text: str) -> str:
            return await speak(text)

        @app.task
        async def job(text: str) -> str:
            said = await errand(text)
            if self.broken:
                raise ValueError("not now")
            return said + await wait_signal("go", str)

        @app.actor
        class Diary(Actor):
            lines: int = 0

            @handler
            async def note(self, text: str) -> str:
                self.lines += 1
                return text

        self.errand, self.job, self.Diary, self.diary = errand, job, Diary, Diary.ref("a")

    async def fill(self):
        """Leaves moved tasks, stubs, a moved snapshot, holes, and a stream in both stores."""
        app = self.app
        async with app.worker():
            self.broken = True
            await phase(await self.job.options(id="failed").spawn("one two"), "failed")
            self.broken = False
            waiting = await self.job.options(id="waiting").spawn("three four")
            await until(lambda: len(self.spoken) == 2)
            await asyncio.gather(*(self.diary.note(noise(2000 + n)) for n in range(30)))
            await self.diary.note.options(id="kept")("kept")
            await self.diary.note.options(id="cold")("private and cold")
            await self.errand.options(id="gone")("private errand")
            await phase(waiting, "waiting")
            await all_moved(app)
        app.hot = 600
        async with app.worker():
            await self.diary.note.options(id="hot")("private and hot")
            await self.diary.note("last")
            await app.get_run("Diary/a~hot").delete()
            await app.get_run("Diary/a~kept").cancel()  # it is restored, and its row is stale

    async def seen(self):
        app = self.app
        async with app:
            store = app.client.store
            ids = ["failed", "waiting", "Diary/a~kept"]
            ids += [child for id in ids for child in (await app.get_run(id).status()).children]
            records = [await reading.run_record(store, id) for id in ids]
            return (
                [await app.get_run(id).status() for id in ids],
                [[e async for e in reading.history(store, r.actor, 0)] for r in records],
                {kind: count.runs for kind, count in (await reading.counts(store)).items()},
                (await app.state(self.Diary, "a")).lines,
            )

    async def carry_on(self):
        run = self.app.get_run
        async with self.app.worker():
            assert await self.diary.note.options(id="kept")("kept") == "kept"
            await run("failed").resume()
            for id in ("failed", "waiting"):
                await run(id).signal("go", "!")
            assert await run("failed").result() == "one two!"
            assert await run("waiting").result() == "three four!"
            await self.diary.note("more")
            assert (await self.app.state(self.Diary, "a")).lines == 35
            for id in ("gone", "Diary/a~cold", "Diary/a~hot"):
                with pytest.raises(RunNotFound):
                    await run(id).status()
            await self.app.delete(self.Diary, "a")
            for id in ("failed", "waiting"):
                await run(id).delete()
            assert await keys(self.app) == []
        assert self.spoken == []


@pytest.fixture
def desk(app, history_url):
    return Desk(app.url, history_url)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "desk.perdure"


@pytest.fixture
async def small(desk, file):
    async with desk.app.worker():
        await desk.errand.options(id="first")("hello")
        await all_moved(desk.app)
    await export_app(desk.app, file)


async def test_both_stores_are_copied_but_for_what_is_being_deleted(
    desk, server, history_url, file, monkeypatch
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "3")
    await desk.fill()
    with monkeypatch.context() as patch:
        patch.setattr(mover, "catch_up", lambda *_: asyncio.sleep(0, False))
        async with desk.app:
            for id in ("gone", "Diary/a~cold"):
                await desk.app.get_run(id).delete()
            assert sum([(await moving.backlog(desk.app.client.store, n)).orders for n in range(3)])
    exported = await export_app(desk.app, file)
    before, archive = await desk.seen(), Archive(file)
    everything = {"all": [record.items for page, _ in archive.pages() for record in page]}
    assert places_with(everything, "private", vault=archive.vault(SEAL_KEY)) == []
    assert [entry.seq for entry in archive.entries(address="/failed")] == [
        entry.seq for entry in before[1][0]
    ]
    for history, partitions in ((history_url, "2"), (None, "1")):
        monkeypatch.setenv("PERDURE_PARTITIONS", partitions)
        copy = Desk(server.url, history)
        assert await import_app(copy.app, file) == exported == archive.verify()
        assert ("s:/failed" in in_redis(server, copy.app)) == (history is None)
        assert await copy.seen() == before
        await copy.carry_on()


async def test_what_was_under_way_is_finished_in_the_copy(desk, history_url, file):
    app = desk.app
    async with app.worker():
        desk.broken = True
        await phase(await desk.job.options(id="failed").spawn("said"), "failed")
        await desk.diary.note.options(id="cold")("private")
        await all_moved(app)
    async with app:
        store = app.client.store
        await asyncio.gather(*(desk.diary.note.send("queued") for _ in range(600)))
        for home, command in (
            ("Diary/a", commands.delete_actor("Diary/a", "sgone")),  # only its first page goes
            ("failed", ("resume", "failed", commands.NO_REPLY, "park")),  # it is deferred
        ):
            await commanding.execute(store, store.partition_of(home), command)
        assert {"a:Diary/a", "d:failed"} <= {*await keys(app)}
    await export_app(app, file)
    for history in (history_url, None):
        await import_app((copy := Desk(app.url, history)).app, file)
        async with copy.app.worker():
            await (run := copy.app.get_run("failed")).signal("go", "!")
            assert await run.result() == "said!"

            async def gone(app=copy.app):
                return not await keys(app, "?:Diary/*")

            await until(gone)
            assert [run async for run in copy.app.runs(name="Diary.note")] == []


def test_an_export_knows_every_key_that_a_script_names():
    source = "".join(
        file.read_text() for file in (files("perdure_streams.store") / "lua").iterdir()
    )
    names = {*re.findall(r"P \.\. '(\w+)'", source)}
    names |= {value for name, value in vars(constants).items() if name.startswith("KEY_")}
    assert {name for name in names if is_data(SimpleNamespace(app="any"), name)} == {
        *("a:", "s:", "z:", "x:", "r:", "o:", "k:", "j:", "J:", "m:", "u:", "y:")
    }


async def test_the_app_goes_on_while_its_history_is_read(desk, small, file, monkeypatch):
    loop, add = asyncio.get_running_loop(), Writer.add

    async def meanwhile():
        async with desk.app.worker():
            await desk.errand.options(id="second")("late")
            await all_moved(desk.app)

    def add_late(self, records):
        monkeypatch.setattr(Writer, "add", add)
        asyncio.run_coroutine_threadsafe(meanwhile(), loop).result(30)
        add(self, records)

    async with desk.app.worker():
        await desk.diary.note.options(id="early")("so that a page comes before the runs")
        await all_moved(desk.app)
    monkeypatch.setattr("perdure_streams.store.admin.export.PAGE_BYTES", 1)
    monkeypatch.setattr(Writer, "add", add_late)
    await export_app(desk.app, file, overwrite=True)
    assert sorted(run["id"] for run in Archive(file).runs()) == ["Diary/a~early", "first"]


async def test_an_export_needs_all_of_the_history(desk, small, file):
    with pytest.raises(ConfigError, match="PERDURE_HISTORY_URL"):
        await export_app(App(desk.app.name, desk.app.url), file, overwrite=True)

    def lose(database):
        with database.engine.begin() as connection:
            connection.execute(tables.segments.delete())

    async with desk.app:
        await desk.app.client.store.history.call(lose)
    with pytest.raises(Unreadable, match="lacks part of /first"):
        await export_app(desk.app, file, overwrite=True)


@pytest.mark.parametrize("same_server", [True, False])
async def test_an_import_that_was_cut_short_leaves_nothing_for_the_next(
    desk, small, history_url, file, monkeypatch, same_server
):
    async def fail(self):
        await self._write_moved()
        raise OSError("cut short")

    copy = Desk(desk.app.url, history_url)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="cut short"):
        patch.setattr(importing.Restorer, "finish", fail)
        await import_app(copy.app, file)
    async with desk.app.worker():
        await desk.app.get_run("first").delete()
        await desk.errand.options(id="second")("again")
        await all_moved(desk.app)
        expected = await rows(desk.app)
    await export_app(desk.app, file, overwrite=True)
    with RedisServer() as other:
        copy = Desk(copy.app.url if same_server else other.url, history_url, copy.app.name)
        await import_app(copy.app, file)
        async with copy.app:
            assert await rows(copy.app) == expected
            assert await copy.app.get_run("second").result() == "again"


async def test_an_import_replaces_no_history(desk, history_url, file):
    async with desk.app.worker():
        await (run := await desk.errand.spawn("hello")).result()
        await all_moved(desk.app)
        assert await keys(desk.app) == []
    await export_app(desk.app, file)
    with pytest.raises(ConfigError, match="already has data"):
        await import_app(desk.app, file)
    with RedisServer() as other, pytest.raises(ConfigError, match="has the history of an app"):
        await import_app(Desk(other.url, history_url, desk.app.name).app, file)
    async with desk.app:
        assert await run.result() == "hello"


async def test_large_values_are_copied_with_their_holders(desk, history_url, file):
    large = noise(2_000_000)
    async with desk.app.worker():
        await desk.diary.note.options(id="large")(large)
        await all_moved(desk.app)
        before = await rows(desk.app)
    assert (await export_app(desk.app, file)).large_values == 2
    with pytest.raises(ConfigError, match="large values"):
        await import_app(Desk(desk.app.url, None).app, file)
    assert await replay(desk.app, file) == 1
    await import_app((copy := Desk(desk.app.url, history_url)).app, file)
    async with copy.app:
        assert await rows(copy.app) == before
        assert await copy.app.get_run("Diary/a~large").result() == large
        await copy.app.delete(copy.Diary, "a")
        assert await rows(copy.app) == {}


async def test_the_history_opens_with_a_new_seal_key(desk, small, monkeypatch):
    monkeypatch.setenv("PERDURE_SEAL_KEY", NEW_KEY)
    with monkeypatch.context() as patch:
        patch.setenv("PERDURE_OLD_SEAL_KEY", SEAL_KEY)
        assert await rotate_seal_key(desk.app)
    async with desk.app:
        assert await desk.app.get_run("first").result() == "hello"
