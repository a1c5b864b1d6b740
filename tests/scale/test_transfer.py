"""Export, import and rotation of the seal key."""

import asyncio
import json
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perdure import (
    Actor,
    App,
    ConfigError,
    Limit,
    OutcomeUnknown,
    RunNotFound,
    Unavailable,
    Unreadable,
    handler,
    lock,
    require_approval,
    scheduled_at,
    step,
    wait_signal,
)
from perdure.ops.archive import Archive, export_app, import_app, rotate_seal_key
from perdure_streams.store import exclusive, reading
from perdure_streams.store.records import COLUMNS
from perdure_streams.store.relay import Relay
from perdure_streams.store.retention import Pass
from tests.conftest import SEAL_KEY
from tests.scale.keys import data_keys
from tests.support.processes import phase, until
from tests.support.servers import RedisCluster, RedisServer

NEW_KEY = "another seal key, which is no secret either"
PASSWORD = "correct-horse-battery-staple"


class Shop:
    """The same code, for as many apps as a test needs."""

    def __init__(self, url, name=None):
        app = self.app = App(name or "t" + secrets.token_hex(4), url)
        self.effects = []

        @step
        async def effect(what: str) -> None:
            self.effects.append(what)

        @app.actor
        class Till(Actor):
            total: int = 0

            @handler
            async def add(self, amount: int, padding: str = "") -> int:
                self.total += amount
                return self.total

        @app.task
        async def login(password: str) -> str:
            await effect("before")
            async with lock("door"):
                return password + await wait_signal("go", str)

        @app.task
        async def parent() -> str:
            return await login.options(id="child")(PASSWORD)

        @app.task
        async def refund() -> str:
            await require_approval("refund", {}, scopes=("once", "project"))
            return "refunded"

        @app.task
        async def nap() -> str:
            await asyncio.sleep(1)
            return "awake"

        @app.task
        async def move(n: int) -> None:
            await Till.ref(f"till-{n % 7}").add.send(-n)
            await Till.ref(f"till-{n % 5}").add.send(n)

        self.Till, self.login, self.parent, self.refund = Till, login, parent, refund
        self.nap, self.move = nap, move

    async def fill(self):
        """Leaves runs that wait in every way, a snapshot, a standing grant and a tombstone."""
        app, till = self.app, self.Till.ref("main")
        async with app.worker():
            await till.add.options(id="old")(1000)
            await Pass(app.client.store, app.client.store.partition_of("Till/main"), 0).run(0)
            await asyncio.gather(*(till.add(1, "some words " * 20) for _ in range(600)))
            granted = await self.refund.options(project="trusted").spawn()
            (request,) = await until(app.approvals.pending)
            await app.approvals.grant(request.id, scope="project", by="owner")
            await granted.result()
            await self.refund.options(id="asking").spawn()
            await until(app.approvals.pending)
            await self.parent.options(id="parent", session="s").spawn()
            await until(lambda: self.effects)
            await until(self.child_has_the_lock)
            await phase(await self.login.options(id="second").spawn("2"), "waiting")
            await phase(await self.nap.options(id="nap").spawn(), "waiting")
        async with app:
            await till.add.options(id="queued").send(1)
            return await self.listing()

    async def child_has_the_lock(self):
        return "signal" in ((await self.app.get_run("child").status()).waiting_for or "")

    async def listing(self):
        return await asyncio.gather(*[run.status() async for run in self.app.runs()])

    async def carry_on(self, listing):
        app, till = self.app, self.Till.ref("main")
        async with app:
            found = await self.listing()
            assert sorted(found, key=lambda s: s.id) == sorted(listing, key=lambda s: s.id)
            assert {run.id async for run in app.runs(session="s")} == {"parent", "child"}
        async with app.worker():
            assert await app.get_run("Till/main~queued").result() == 1601
            with pytest.raises(RunNotFound, match="retention"):
                await till.add.options(id="old")(1000)
            assert await self.refund.options(project="trusted")() == "refunded"
            (request,) = await app.approvals.pending()
            await app.approvals.grant(request.id, by="owner")
            assert await app.get_run("asking").result() == "refunded"
            for name in ("second", "child"):
                await app.get_run(name).signal("go", "!")
            assert await app.get_run("parent").result() == PASSWORD + "!"
            assert await app.get_run("second").result() == "2!"
            assert await app.get_run("nap").result() == "awake"
            await app.delete(self.Till, "main")
            assert await till.add.options(id="old")(5) == 5
        assert self.effects == []


@pytest.fixture
def file(tmp_path):
    return tmp_path / "shop.perdure"


@pytest.fixture
def shop(server, seal_key):
    return Shop(server.url)


@pytest.fixture
def copy(server, seal_key):
    return Shop(server.url)


@pytest.fixture
async def small(shop, file):
    """An archive of one queued message."""
    async with shop.app:
        await shop.Till.ref("main").add.options(id="first").send(3)
    await export_app(shop.app, file)


async def finishes_small(copy):
    async with copy.app.worker():
        assert await copy.app.get_run("Till/main~first").result() == 3


@pytest.mark.parametrize(("before", "after"), [(1, 5), (4, 1)])
async def test_waiting_work_carries_on_in_any_number_of_partitions(
    shop, copy, file, monkeypatch, before, after
):
    monkeypatch.setenv("PERDURE_PARTITIONS", str(before))
    listing = await shop.fill()
    exported = await export_app(shop.app, file)
    assert PASSWORD.encode() not in file.read_bytes()
    assert file.stat().st_mode & 0o777 == 0o600
    archive = Archive(file)
    message = next(archive.entries("child"))
    assert archive.vault(SEAL_KEY).open(message.payload) == {"password": PASSWORD}
    monkeypatch.setenv("PERDURE_PARTITIONS", str(after))
    assert await import_app(copy.app, file) == exported == archive.verify()
    await copy.carry_on(listing)


@pytest.mark.slow
async def test_an_app_moves_from_the_embedded_server_to_a_cluster(file, tmp_path, monkeypatch):
    for name in ("PERDURE_SEAL_KEY", "PERDURE_URL", "PERDURE_PARTITIONS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PERDURE_DATA", str(tmp_path / "data"))
    shop = Shop(None)
    listing = await shop.fill()
    await export_app(shop.app, file)
    with RedisCluster() as cluster:
        copy = Shop(cluster.url, shop.app.name)
        monkeypatch.setenv("PERDURE_SEAL_KEY", NEW_KEY)
        with pytest.raises(ConfigError, match="PERDURE_OLD_SEAL_KEY"):
            await import_app(copy.app, file)
        with monkeypatch.context() as patch:
            patch.setenv("PERDURE_OLD_SEAL_KEY", (tmp_path / "data/seal.key").read_text().strip())
            await import_app(copy.app, file)
        exported_again = await export_app(copy.app, file, overwrite=True)
        assert exported_again.runs > len(listing)
        await copy.carry_on(listing)


async def settles(shop, moves):
    """Each `move` must have been applied once, on both sides."""
    expected = [0] * 7
    for n in moves:
        expected[n % 7] -= n
        expected[n % 5] += n

    async def idle():
        counts = await reading.counts(shop.app.client.store)
        runs = {kind: count.runs for kind, count in counts.items()}
        return runs == {("move", "done"): len(moves), ("Till.add", "done"): 2 * len(moves)}

    await until(idle)
    assert [(await shop.app.state(shop.Till, f"till-{n}")).total for n in range(7)] == expected


async def test_an_export_under_load_is_one_moment(shop, copy, file, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    moves = range(1, 300)
    async with shop.app:
        runs = await asyncio.gather(*(shop.move.spawn(n) for n in moves))
    async with shop.app.worker(concurrency=8, grace=0):
        with pytest.raises(ConfigError, match="--pause"):
            await export_app(shop.app, file)
        assert list(file.parent.iterdir()) == []
        await runs[0].result()
        await export_app(shop.app, file, pause=True)
        await settles(shop, moves)
    assert {"done"} < {run["phase"] for run in Archive(file).runs()}
    monkeypatch.setenv("PERDURE_PARTITIONS", "3")
    await import_app(copy.app, file)
    async with copy.app.worker():
        await settles(copy, moves)


async def test_letters_on_their_way_arrive_once(shop, copy, file, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    moves = range(1, 30)
    with monkeypatch.context() as patch:
        patch.setattr(Relay, "wake", lambda self, partition: None)
        async with shop.app.worker():
            runs = await asyncio.gather(*(shop.move.spawn(n) for n in moves))
            for run in runs:
                await until(lambda run=run: has_begun(run))
        async with shop.app:
            # A relay that dies here leaves accepted letters in the outbox.
            for partition in (0, 1):
                await shop.app.client.store.relay._carry(partition, b"")
    await export_app(shop.app, file)
    assert any(record.kind == "letter" for record in Archive(file).records())
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    await import_app(copy.app, file)
    async with copy.app.worker():
        await settles(copy, moves)


async def test_what_takes_many_pages_is_copied_whole(shop, copy, file, tmp_path):
    @shop.app.task
    async def wide() -> None:
        till = shop.Till.ref("later")
        for _ in range(3):
            await till.add.options(delay=3600).send(1, "large words " * 300_000)
        await asyncio.gather(*(till.add.options(delay=3600)(1) for _ in range(1100)))

    async def all_sent():
        return len((await run.status()).children) == 1103

    def contents(path):
        rows = {}
        for kind, subject, items in Archive(path).records():
            width = len(COLUMNS[kind])
            for at in range(0, len(items), width):
                rows.setdefault(kind, set()).add((subject, *items[at : at + width]))
        return rows

    async with shop.app.worker():
        run = await wide.spawn()
        await until(all_sent)
    await export_app(shop.app, file)
    await import_app(copy.app, file)
    await export_app(copy.app, tmp_path / "again")
    original, again = contents(file), contents(tmp_path / "again")
    assert [len(again[kind]) for kind in ("timer", "children", "debts")] == [1103, 1103, 1100]
    for kind in ("run", "entries", "timer", "children", "debts"):
        assert original[kind] <= again[kind]


async def test_a_step_in_flight_is_treated_as_after_a_crash(shop, copy, file):
    def declare(app):
        @step(at_most_once=True, limit=Limit("wire", concurrency=1))
        async def wire(hang: bool) -> str:
            shop.effects.append(hang)
            return await asyncio.Future() if hang else "sent"

        @app.task
        async def pay(hang: bool) -> str:
            return await wire(hang)

        return pay

    original, copied = declare(shop.app), declare(copy.app)
    async with shop.app.worker(grace=0):
        run = await original.spawn(True)
        await until(lambda: shop.effects)
        await export_app(shop.app, file, pause=True)
    await import_app(copy.app, file)
    async with copy.app.worker():
        with pytest.raises(OutcomeUnknown):
            await copied.get_run(run.id).result()
        assert await copied(False) == "sent"
    assert shop.effects == [True, False]


async def test_a_schedule_catches_up_from_where_it_was(shop, copy, file):
    ticks = []

    async def tick() -> None:
        ticks.append(scheduled_at().timestamp())

    for app in (shop.app, copy.app):
        app.schedule(app.task(tick), "* * * * * *", overlap="queue", catch_up="all")
    async with shop.app.worker():
        await until(lambda: ticks)
    await export_app(shop.app, file)
    await until(lambda: time.time() > ticks[-1] + 2)
    await import_app(copy.app, file)
    async with copy.app.worker():
        await until(lambda: len(ticks) >= 3)
    assert ticks == [ticks[0] + n for n in range(len(ticks))]


async def has_begun(run):
    return (await run.status()).phase != "queued"


async def test_an_export_whose_pause_ran_out_leaves_no_file(shop, small, file, monkeypatch):
    monkeypatch.setattr(exclusive, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(exclusive.Exclusive, "_prolong", lambda self: asyncio.sleep(0))
    before = file.read_bytes()
    with pytest.raises(Unavailable, match="void"):
        await export_app(shop.app, file, overwrite=True)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]


async def test_an_export_spares_a_file_that_appeared_meanwhile(shop, small, tmp_path):
    other = tmp_path / "other"
    with pytest.raises(ConfigError, match="exists"):
        await export_app(shop.app, other, progress=lambda *_: other.write_text("theirs"))
    assert other.read_text() == "theirs"


async def test_refusals_write_nothing(seal_key, small, shop, file, tmp_path):
    with pytest.raises(ConfigError, match="--overwrite"):
        await export_app(shop.app, file)
    with pytest.raises(ConfigError, match="already has data"):
        await import_app(shop.app, file)
    await finishes_small(shop)
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    with RedisServer() as empty:
        app = Shop(empty.url).app
        with pytest.raises(Unreadable, match="cut short"):
            await import_app(app, cut)
        with pytest.raises(ConfigError, match="There is no app"):
            await export_app(app, tmp_path / "typo")
        assert empty.client().dbsize() == 0


async def test_an_empty_app_can_be_filled_once_its_workers_have_stopped(small, copy, file):
    async with copy.app.worker():
        with pytest.raises(ConfigError, match="running workers"):
            await import_app(copy.app, file)
    await import_app(copy.app, file)
    await finishes_small(copy)


KILLED_IMPORT = """
import asyncio, os, signal, sys
from perdure import App
from perdure.ops.archive import import_app
from perdure_streams.store import archive, exclusive

async def die(self):
    os.kill(os.getpid(), signal.SIGKILL)

exclusive.PAUSE_SECONDS = 1
archive.Restorer.finish = die
asyncio.run(import_app(App(sys.argv[1], sys.argv[2]), sys.argv[3]))
"""


async def test_a_killed_import_leaves_an_app_that_only_an_import_can_open(
    shop, small, copy, file, tmp_path, monkeypatch
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    async with shop.app:
        await shop.nap.options(id="only in the killed import").spawn()
    await export_app(shop.app, other := tmp_path / "other")
    command = [sys.executable, "-c", KILLED_IMPORT, copy.app.name, copy.app.url, other]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    with pytest.raises(ConfigError, match="has not finished"):
        await copy.app.__aenter__()
    await import_app(copy.app, file)
    async with copy.app:
        assert not any("killed" in key for key in await data_keys(copy.app))
    await finishes_small(copy)


async def test_the_seal_key_changes_under_a_running_worker(shop, monkeypatch):
    async with shop.app.worker():
        run = await shop.login.spawn(PASSWORD)
        newcomer = Shop(shop.app.url, shop.app.name).app
        monkeypatch.setenv("PERDURE_SEAL_KEY", NEW_KEY)
        with pytest.raises(ConfigError, match="seal key"):
            await rotate_seal_key(newcomer)
        with monkeypatch.context() as patch:
            patch.setenv("PERDURE_OLD_SEAL_KEY", SEAL_KEY)
            async with newcomer:
                await newcomer.get_run(run.id).signal("go", "!")
            assert [await rotate_seal_key(newcomer) for _ in range(2)] == [True, False]
        async with newcomer:
            assert await newcomer.get_run(run.id).result() == PASSWORD + "!"
        assert await shop.Till.ref("main").add(1) == 1
    monkeypatch.setenv("PERDURE_SEAL_KEY", SEAL_KEY)
    with pytest.raises(ConfigError, match="seal key"):
        await newcomer.__aenter__()


async def test_the_commands(shop, small, copy, tmp_path, monkeypatch):
    def perdure(*words):
        command = [Path(sys.executable).with_name("perdure"), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    monkeypatch.setenv("PERDURE_URL", shop.app.url)
    exported = perdure("export", tmp_path / "file", "--app", shop.app.name, "--json")
    assert json.loads(exported) == {"actors": 1, "runs": 1, "entries": 1}
    assert "Imported" in perdure("import", tmp_path / "file", "--app", copy.app.name)
    monkeypatch.setenv("PERDURE_OLD_SEAL_KEY", SEAL_KEY)
    monkeypatch.setenv("PERDURE_SEAL_KEY", NEW_KEY)
    assert "now needs" in perdure("rotate-key", "--app", copy.app.name)
    monkeypatch.delenv("PERDURE_OLD_SEAL_KEY")
    await finishes_small(copy)
