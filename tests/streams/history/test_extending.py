"""A turn that is read in several calls moves nothing that has changed since it was read."""

import pytest
import redis

from perdure import Actor, handler
from perdure_streams.history import mover
from perdure_streams.protocol import commands
from perdure_streams.store.batcher import Batcher
from perdure_streams.store.operations import moving
from tests.support.history import all_moved
from tests.support.stored import in_redis


@pytest.fixture(autouse=True)
def only_these_turns(monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    monkeypatch.setattr(mover.Mover, "start", lambda _: None)


@pytest.fixture
def echo(app):
    @app.task
    async def echo(text: str) -> str:
        return text

    return echo


async def enrolled(app):
    while await moving.enrol(app.client.store, 0):
        pass
    await app.client.store.history.open()
    return app.client.store


async def finish(store, turn):
    assert await mover._write(store, turn)
    await moving.end_turn(store, turn, [], [])


async def test_one_turn_moves_what_many_calls_have_read(app, echo, server):
    async with app:
        store = await enrolled(app)
        async with app.worker():
            runs = [await echo.spawn(str(n)) for n in range(20)]
            for run in runs:
                await run.result()
        before = (await moving.backlog(store, 0)).issued
        assert await mover.take_turn(store, 0, 0, most=3) is not None
        assert (await moving.backlog(store, 0)).issued == before + 1
        assert not [key for key in in_redis(server, app) for run in runs if run.id in key]
        assert [await run.result() for run in runs] == [str(n) for n in range(20)]


async def test_an_actor_that_has_changed_is_not_read_again(app):
    @app.actor
    class Counter(Actor):
        count: int = 0

        @handler
        async def add(self) -> int:
            self.count += 1
            return self.count

    async with app:
        store = await enrolled(app)
        async with app.worker():
            await Counter.ref("a").add()
        turn = await moving.begin_turn(store, 0, 0)
        assert "Counter/a" in turn.addresses
        async with app.worker():
            await Counter.ref("a").add()
        rest = await moving.extend_turn(store, turn._replace(passed=0), 0, 100)
        assert "Counter/a" not in rest.addresses
        await finish(store, turn.extended(rest))
        await mover.take_turn(store, 0, 0)
        await all_moved(app)
        assert (await app.state(Counter, "a")).count == 2


async def test_a_turn_is_not_extended_past_a_delete_or_a_later_turn(app, echo):
    async with app:
        store = await enrolled(app)
        async with app.worker():
            for name in ("first", "second", "third"):
                await echo.options(id=name)(name)
        earlier = await moving.begin_turn(store, 0, 0, most=1)
        turn = await moving.begin_turn(store, 0, 0, most=1)
        assert await moving.extend_turn(store, earlier, 0, 1) is None
        turn = turn.extended(await moving.extend_turn(store, turn, 0, 1))
        assert [run.id for run in turn.runs] == ["first", "second"]
        await app.client._post("first", commands.delete_run("first", app.client._reply))
        rest = await moving.extend_turn(store, turn._replace(passed=0), 0, 100)
        assert rest.more and not rest.runs


async def test_a_turn_that_loses_a_reply_removes_nothing(app, echo, server, monkeypatch):
    exchange = Batcher._exchange

    async def losing(self, words, app_id, mode):
        reply = await exchange(self, words, app_id, mode)
        if "extend_turn" in words and mode == "plain":
            raise redis.ConnectionError("the reply was lost")
        return reply

    async with app:
        store = await enrolled(app)
        async with app.worker():
            runs = [await echo.spawn(str(n)) for n in range(3)]
            for run in runs:
                await run.result()
        with monkeypatch.context() as patch:
            patch.setattr(Batcher, "_exchange", losing)
            assert await mover.take_turn(store, 0, 0, most=1)
        assert {f"r:{run.id}" for run in runs} <= in_redis(server, app).keys()
        await mover.take_turn(store, 0, 0)
        await all_moved(app)
        assert [await run.result() for run in runs] == ["0", "1", "2"]
