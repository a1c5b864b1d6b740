"""What is exported carries on where it is imported."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from perdure import (
    ConfigError,
    Limit,
    OutcomeUnknown,
    scheduled_at,
    step,
)
from perdure.ops.archive import Archive, export_app, import_app
from perdure_streams.protocol.constants import FINALIZER_MESSAGE
from perdure_streams.store.admin.records import COLUMNS, unpack_record
from perdure_streams.store.operations import reading
from perdure_streams.store.outbox import OutboxRelay
from tests.conftest import SEAL_KEY
from tests.streams.store.shop import NEW_KEY, PASSWORD, Shop, finishes_small
from tests.support.processes import until
from tests.support.servers import RedisCluster
from tests.support.stored import noise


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


async def has_begun(run):
    return (await run.status()).phase != "queued"


async def test_letters_on_their_way_arrive_once(shop, copy, file, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    moves = range(1, 30)
    with monkeypatch.context() as patch:
        patch.setattr(OutboxRelay, "wake", lambda self, partition: None)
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
            await till.add.options(delay=3600).send(1, noise(3_600_000))
        await asyncio.gather(*(till.add.options(delay=3600)(1) for _ in range(1100)))

    async def all_sent():
        return len((await run.status()).children) == 1103

    def contents(path):
        rows = {}
        for kind, subject, items in Archive(path).records():
            if kind == "run":  # its fields are stored in no particular order
                items = [frozenset(unpack_record(items[0]).items())]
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
    # Once its entry has moved to a history store, a delayed message is kept as a finalizer too.
    others = [row for row in again["debts"] if row[1] != FINALIZER_MESSAGE.encode()]
    assert [len(again["timer"]), len(again["children"]), len(others)] == [1103, 1103, 1100]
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


async def test_the_commands(shop, small, copy, tmp_path, monkeypatch):
    def perdure(*words):
        command = [Path(sys.executable).with_name("perdure"), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    monkeypatch.setenv("PERDURE_URL", shop.app.url)
    exported = perdure("export", tmp_path / "file", "--app", shop.app.name, "--json")
    assert json.loads(exported) == {"actors": 1, "runs": 1, "entries": 1, "large_values": 0}
    assert "Imported" in perdure("import", tmp_path / "file", "--app", copy.app.name)
    monkeypatch.setenv("PERDURE_OLD_SEAL_KEY", SEAL_KEY)
    monkeypatch.setenv("PERDURE_SEAL_KEY", NEW_KEY)
    assert "now needs" in perdure("rotate-key", "--app", copy.app.name)
    monkeypatch.delenv("PERDURE_OLD_SEAL_KEY")
    await finishes_small(copy)
