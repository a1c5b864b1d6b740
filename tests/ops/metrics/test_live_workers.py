import json

import pytest
from redis.asyncio import Redis

from perdure.ops.cli import doctor
from perdure_actors.client.stuck import why_stuck
from perdure_streams.store.operations import fleet
from perdure_streams.store.script import key_prefix


@pytest.mark.parametrize(("lease", "connected"), [(600_000, True), (600_000, False), (4000, True)])
async def test_all_agree_on_a_worker_that_has_been_silent_for_five_seconds(
    app, server, lease, connected
):
    @app.task
    async def job() -> None: ...

    async with app, Redis.from_url(server.url) as redis, redis.pubsub() as connection:
        live = connected and lease > 5000
        if connected:
            await connection.ssubscribe(key_prefix(app.name, 0) + "h:last")
            await connection.get_message(timeout=30)
        run, store = await job.spawn(), app.client.store
        about = json.dumps({"pid": 1, "host": "h", "queues": ["default"]})
        row = f"{store.batcher(0).now() - 5000} {lease} {about}"
        await redis.hset(key_prefix(app.name, 0) + "workers", "last", row)
        assert list(await fleet.live_workers(store)) == ["last"] * live
        assert (await why_stuck(app.client.store, run.id) is None) is live
        checks = [check async for check in doctor._fleet(app, store) if check.topic == "workers"]
        assert [check.level for check in checks] == (["ok", "warning"] if live else ["problem"])
