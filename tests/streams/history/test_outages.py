"""A history store that is down, missing, another app's or from an earlier time."""

import asyncio
import random
import secrets
import shutil

import pytest
from sqlalchemy import make_url

from perdure import Actor, App, ConfigError, Unavailable, handler, step
from perdure_actors.worker import activation
from perdure_streams.history import history
from tests.support.history import all_moved, keys, rows
from tests.support.processes import until
from tests.support.servers import PostgresServer, RedisServer


@pytest.fixture(autouse=True)
def quick(monkeypatch, seal_key):
    monkeypatch.delenv("PERDURE_HISTORY_URL", raising=False)
    monkeypatch.setattr(activation, "LINGER_SECONDS", 0.01)
    monkeypatch.setattr(activation, "LINGER_FACTOR", 0)
    monkeypatch.setattr(history, "REST_SECONDS", 0.05)


class Shop:
    def __init__(self, url, history, name=None):
        app = self.app = App(name or "t" + secrets.token_hex(4), url, history=history, hot=0)
        calls = self.calls = []

        @step
        async def make(size: int) -> bytes:
            calls.append(size)
            return random.randbytes(size)

        @app.task
        async def job(size: int = 1) -> int:
            return len(await make(size))

        @app.task
        async def follow(id: str) -> int:
            return await job.options(id=id)()

        @app.actor
        class Counter(Actor):
            count: int = 0

            @handler
            async def add(self) -> int:
                self.count += 1
                return self.count

        self.job, self.follow, self.Counter = job, follow, Counter


@pytest.mark.slow
async def test_hot_work_goes_on_while_the_database_is_down(server):
    with PostgresServer() as postgres:
        shop = Shop(server.url, postgres.create_database())
        app, Counter = shop.app, shop.Counter
        async with app.worker(concurrency=2):
            old = await shop.job.options(id="old").spawn()
            doomed = await shop.job.spawn()
            await asyncio.gather(*(Counter.ref(key).add() for key in "abcw"))
            await all_moved(app)
        app.hot = 600
        async with app.worker(concurrency=2):
            assert await Counter.ref("w").add() == 2  # it is warm again
            await until(lambda: keys(app, "z:*"))
            postgres.kill()

            # More than there are slots wait for the database.
            waiting = [await Counter.ref(key).add.send() for key in "abc"]
            waiting += [await shop.follow.spawn("old"), await shop.job.spawn(2_000_000)]
            for read in (old.result, old.status, doomed.delete, lambda: app.state(Counter, "a")):
                with pytest.raises(Unavailable, match="history store") as raised:
                    await read()
                assert postgres.password not in str(raised.value)
            assert (await shop.job.options(id="old").spawn()).id == "old"
            assert await Counter.ref("w").add() == 3
            hot = await shop.job.spawn(5)
            assert await hot.result() == 5
            await hot.delete()

        async with app.worker(concurrency=2):  # a process may start meanwhile
            assert await shop.job(6) == 6
            postgres.start()
            assert [await run.result() for run in waiting] == [2, 2, 2, 1, 2_000_000]
            assert await doomed.result() == 1
        assert shop.calls.count(1) == 2


@pytest.mark.slow
async def test_a_restart_of_the_database_goes_unnoticed(server):
    with PostgresServer() as postgres:
        shop = Shop(server.url, postgres.create_database())
        async with shop.app.worker():
            run = await shop.job.spawn()
            await all_moved(shop.app)
        async with shop.app:
            await run.status()
            postgres.kill()
            postgres.start()
            assert await run.result() == 1


async def fill(shop):
    async with shop.app.worker():
        run = await shop.job.spawn()
        await run.result()
        await all_moved(shop.app)
    return run


async def opening(url, history, name):
    with pytest.raises(ConfigError) as raised:
        async with Shop(url, history, name).app:
            pass
    return str(raised.value)


async def test_a_missing_or_another_database_is_refused(server, history_url, tmp_path):
    shop, other = Shop(server.url, history_url), f"sqlite:///{tmp_path}/other.sqlite"
    await fill(shop)
    assert "has been given none" in await opening(server.url, None, shop.app.name)
    assert "another database" in await opening(server.url, other, shop.app.name)
    await fill(Shop(server.url, other))  # now it has the tables
    assert "another database" in await opening(server.url, other, shop.app.name)
    with RedisServer() as empty:
        assert "this Redis does not have" in await opening(empty.url, history_url, shop.app.name)


@pytest.mark.slow
async def test_a_wrong_password_or_name_of_the_database_is_no_outage(server, postgres_url):
    url = make_url(postgres_url)
    for wrong, said in [
        (url.set(database="absent"), 'database "absent" does not exist'),
        (url.set(password="mistyped"), "authentication failed"),
    ]:
        message = await opening(server.url, wrong.render_as_string(hide_password=False), None)
        assert said in message and wrong.password not in message


async def test_a_file_that_is_no_database_is_refused(server, tmp_path):
    (path := tmp_path / "notes.txt").write_text("Buy milk. " * 100)
    assert "not a database" in await opening(server.url, f"sqlite:///{path}", None)


async def test_two_apps_share_a_database(server, history_url):
    shops = [Shop(server.url, history_url) for _ in range(2)]
    for size, shop in enumerate(shops, 1):
        async with shop.app.worker():
            await shop.job.options(id="same")(size)
            await all_moved(shop.app)
    async with shops[0].app, shops[1].app:
        await shops[0].app.get_run("same").delete()
        assert await rows(shops[0].app) == {}
        assert await shops[1].app.get_run("same").result() == 2


async def test_a_worker_that_was_given_none_stops_at_what_has_moved(server, history_url):
    without = Shop(server.url, None)
    shop = Shop(server.url, history_url, without.app.name)

    async def work():
        async with without.app.worker():
            await without.Counter.ref("a").add()
            async with shop.app.worker(queues=["other"]):
                await all_moved(shop.app)
            await without.Counter.ref("a").add()

    with pytest.raises(ConfigError, match="has been given none"):
        await work()
    async with shop.app.worker():
        assert await shop.Counter.ref("a").add() == 3


async def test_a_database_from_an_earlier_time_is_refused(server, tmp_path):
    file = tmp_path / "history.sqlite"
    shop = Shop(server.url, f"sqlite:///{file}")
    await fill(shop)
    shutil.copy(file, tmp_path / "backup")
    await fill(shop)
    shutil.copy(tmp_path / "backup", file)
    said = await opening(server.url, shop.app.history, shop.app.name)
    assert "restored to an earlier point than Redis" in said


@pytest.mark.slow
async def test_a_database_that_goes_back_under_a_running_process_is_refused(server):
    with PostgresServer() as postgres:
        shop = Shop(server.url, postgres.create_database())
        await fill(shop)
        backup = postgres.copy_data()
        run = await fill(shop)
        async with shop.app:
            postgres.put_back(backup)
            with pytest.raises(ConfigError, match="earlier point than Redis"):
                await run.result()


async def test_a_redis_from_an_earlier_time_is_refused(history_url, tmp_path):
    with RedisServer() as redis:
        shop = Shop(redis.url, history_url)
        await fill(shop)
        client = redis.client()
        backup = {key: client.dump(key) for key in client.scan_iter()}
        await fill(shop)
        client.flushall()
        for key, data in backup.items():
            client.restore(key, 0, data)
        said = await opening(redis.url, history_url, shop.app.name)
        assert said.startswith(f"{redis.url} has been restored to an earlier point")


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("history.db", "cannot be read"),
        ("mysql://localhost/history", "cannot be a mysql database"),
        ("sqlite://", "in memory"),
        ("sqlite:////no/such/folder/history.db", "does not exist"),
    ],
)
async def test_a_bad_url_is_explained(server, url, said):
    assert said in await opening(server.url, url, None)
