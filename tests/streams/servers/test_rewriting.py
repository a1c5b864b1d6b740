"""A server that is not perdure's own, and that starts from a torn log without complaint."""

import asyncio

import pytest

from perdure import App
from tests.support.processes import until
from tests.support.servers import RedisServer, logs
from tests.support.servers.logs import EXEC, MULTI

pytestmark = pytest.mark.usefixtures("seal_key")


def shop(server):
    app = App("shop", server.url)

    @app.task
    async def order(what: str) -> str:
        return what

    return app, order


def rewrites(server):
    return server.client().info()["aof_rewrites"]


@pytest.mark.parametrize(
    ("settings", "reconnects"), [({}, False), ({}, True), ({"rename_command": 'CONFIG ""'}, False)]
)
async def test_a_torn_write_does_not_come_back_at_the_second_restart(settings, reconnects):
    with (
        RedisServer(aof_load_truncated="yes", **settings) as server,
        RedisServer(replicaof=f"127.0.0.1 {server.port}"),
    ):
        app, order = shop(server)

        def cut_power():
            server.kill()
            path = logs.last_file(server.folder)
            path.write_bytes(path.read_bytes() + MULTI + b"*1\r\n$8\r\nFLUSHALL\r\n" + EXEC[:6])
            server.start()
            server.await_replicas(1)

        server.await_replicas(1)
        async with app:
            await order.options(id="before").spawn("a")
            if reconnects:
                cut_power()
                await order.options(id="after").spawn("b")
        if not reconnects:
            cut_power()
            async with app:
                await order.options(id="after").spawn("b")
        server.kill()
        server.start()
        server.await_replicas(1)
        async with app:
            assert {run.id async for run in app.runs()} == {"before", "after"}


@pytest.mark.parametrize(
    ("setting", "durability", "expected"),
    [("yes", "strict", 1), ("no", "strict", 0), ("yes", "relaxed", 0)],
)
async def test_it_is_rewritten_once_and_only_if_need_be(monkeypatch, setting, durability, expected):
    monkeypatch.setenv("PERDURE_DURABILITY", durability)
    with RedisServer(aof_load_truncated=setting) as server:
        app, order = shop(server)
        for _ in range(2):
            async with app.worker():
                assert await order("a") == "a"
        assert rewrites(server) == expected


@pytest.mark.redis_only("an app's first opening records its history store, and would wait too")
async def test_writes_wait_for_a_slow_rewrite_and_say_why(caplog, monkeypatch):
    monkeypatch.setattr("perdure_streams.store.servers.rewriting._POLLS", 1)
    with RedisServer(aof_load_truncated="yes", rdb_key_save_delay=60_000_000) as server:
        app, order = shop(server)
        async with app:
            sent = asyncio.ensure_future(order.spawn("a"))

            async def explained():
                return "it is rewriting its log" in caplog.text

            await until(explained)
            assert not sent.done()
            # This ends the slow rewrite, and begins one that is quick.
            server.client().config_set("rdb-key-save-delay", 0)
            server.client().config_set("appendonly", "no")
            server.client().config_set("appendonly", "yes")
            await sent


async def test_a_user_who_may_not_rewrite_is_told_once_what_to_do(caplog):
    with RedisServer(aof_load_truncated="yes") as server:
        server.client().execute_command("ACL", "SETUSER", "default", "-bgrewriteaof")
        app, order = shop(server)
        for _ in range(2):
            async with app.worker():
                assert await order("a") == "a"
        assert caplog.text.count("Run BGREWRITEAOF there now") == 1
