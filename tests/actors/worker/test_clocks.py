"""Clocks that jump: a worker's when its machine sleeps, and the server's when it is set."""

import json

import msgpack
import pytest

from perdure import App, step
from perdure_actors.worker import attempts
from perdure_streams.process import clock
from perdure_streams.store.heartbeat import heartbeat
from perdure_streams.store.operations import fleet, relaying, stats
from tests.support.processes import until


async def test_a_lease_is_confirmed_again_after_the_machine_has_slept(app, monkeypatch):
    monkeypatch.setattr(attempts, "SURE_SECONDS", 1000)
    slept, uptime, confirmations = [], clock.uptime, []
    monkeypatch.setattr(clock, "uptime", lambda: uptime() + sum(slept))

    def note_the_lease():
        confirmations.extend(a.committer.confirmed for a in worker.activations.values())

    @step
    async def work() -> None:
        note_the_lease()

    @app.task
    async def job() -> None:
        await work()
        slept.append(28_800)
        await work()

    async with app.worker() as worker:
        await job()
    before, after = confirmations
    assert after - before >= 28_800


# To the scripts, a clock that moves is the same as every stored time moving the other way.
MOVE_THE_CLOCK = """
local workers, fleet, by = KEYS[1] .. 'workers', KEYS[1] .. 'fleet', ARGV[1]
local rows = redis.call('HGETALL', workers)
for i = 1, #rows, 2 do
  local beat, rest = string.match(rows[i + 1], '^(%d+)(.*)')
  redis.call('HSET', workers, rows[i], string.format('%d', beat - by) .. rest)
end
for _, field in ipairs({'beat', 'grace', 'judged'}) do
  local time = tonumber(redis.call('HGET', fleet, field))
  if field == 'grace' then time = redis.call('HGET', fleet, 'beat') + 1500 end -- one is under way
  redis.call('HSET', fleet, field, string.format('%d', time - by))
end
"""
HOUR = 3_600_000
PREFIX = "clock:{0}:"


@pytest.fixture
def redis(own_server):
    return own_server.client()


@pytest.fixture
def lone_app(own_server, seal_key, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    return App("clock", own_server.url)


def now(redis):
    return redis.time()[0] * 1000


def list_a_worker(redis, name, lease):
    """One that beats no more, as if its host were lost, but whose connection is still open."""
    about = json.dumps({"pid": 1, "host": "h", "queues": ["default"]})
    connection = redis.pubsub()
    connection.ssubscribe(f"{PREFIX}h:{name}")
    connection.get_message(timeout=30)
    redis.hset(PREFIX + "workers", name, f"{now(redis)} {lease} {about}")
    return connection


@pytest.mark.parametrize("jump", [-HOUR, HOUR])
async def test_only_the_dead_are_struck_off_after_the_servers_clock_jumps(lone_app, redis, jump):
    async with lone_app.worker() as worker:
        with list_a_worker(redis, "lost", 2000), list_a_worker(redis, "paused", 600_000):
            redis.eval(MOVE_THE_CLOCK, 1, PREFIX, jump)
            assert {worker.id, "paused"} <= set(await fleet.live_workers(worker.store))
            await until(lambda: not redis.hexists(PREFIX + "workers", "lost"), timeout=20)
            assert set(await fleet.live_workers(worker.store)) == {worker.id, "paused"}


async def test_the_last_worker_to_be_lost_is_not_live_after_the_clock_goes_back(lone_app, redis):
    redis.hset(PREFIX + "workers", "lost", f"{now(redis) + HOUR} 10000 {{}}")
    async with lone_app:
        assert not await fleet.live_workers(lone_app.client.store)


async def test_a_survivor_whose_every_beat_is_late_still_strikes_off_the_dead(
    lone_app, redis, monkeypatch
):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.5)
    async with lone_app.worker():
        with list_a_worker(redis, "lost", 200):
            await until(lambda: not redis.hexists(PREFIX + "workers", "lost"), timeout=20)


async def test_the_relay_and_the_reporter_are_replaced_after_the_clock_goes_back(lone_app, redis):
    async with lone_app:
        store = lone_app.client.store
        with list_a_worker(redis, "frozen", 1):
            redis.hset(PREFIX + "fleet", "reporter", f"frozen {now(redis) + 30_000}")
            assert not await stats.claim_reporting(store, 60)
            redis.hset(PREFIX + "fleet", "reporter", f"frozen {now(redis) + HOUR}")
            assert await stats.claim_reporting(store, 60)
        redis.set(PREFIX + "relay", f"frozen {now(redis) + HOUR}")
        await relaying.outbox(store, 0, b"")
        assert not redis.exists(PREFIX + "relay")


async def test_an_offer_from_before_the_clock_went_back_is_not_taken_up(lone_app, redis):
    @lone_app.task
    async def job() -> None: ...

    async with lone_app:
        for made, taken in [(now(redis) + HOUR, False), (now(redis), True)]:
            offer = ["frozen", 1, made + 60_000, ["default"], made]
            redis.hset(PREFIX + "offers", "open", msgpack.packb(offer))
            await job.spawn()
            assert redis.hexists(PREFIX + "offers", "frozen") is taken


async def test_a_clock_that_goes_back_neither_stretches_a_pause_nor_renews_it(lone_app, redis):
    def ends():
        return int(redis.hget(PREFIX + "meta", "until"))

    async with lone_app:
        redis.hset(PREFIX + "meta", mapping={"holder": "exporter", "until": now(redis) + HOUR})
        held_up = lone_app.client.store.request(0, "workers")
        await until(lambda: ends() <= now(redis) + 11_000, "the pause to be cut short", 20)
        assert not held_up.done()
        redis.hset(PREFIX + "meta", "until", now(redis) - 1)
        await held_up
        assert ends() == 0
