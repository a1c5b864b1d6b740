import asyncio

import pytest

from perdure import App, LimitExceeded, step
from perdure.ops.archive import export_app, import_app
from tests.support.processes import until
from tests.support.servers import RedisServer
from tests.support.stored import noise

BULK = noise(100_000)


@pytest.fixture
def own_server(seal_key):
    with RedisServer() as server:
        yield server


def limit_memory(server, spare):
    client = server.client()
    client.config_set("maxmemory", client.info("memory")["used_memory"] + spare)


@pytest.mark.parametrize("remedy", ["delete", "retention"])
@pytest.mark.redis_only("it frees memory by deleting runs, which would have left Redis already")
async def test_new_work_is_refused_and_outcomes_are_kept(own_server, remedy):
    app, go, calls = App("full", own_server.url), asyncio.Event(), []

    @step
    async def slow() -> str:
        calls.append("slow")
        await go.wait()
        return BULK

    @app.task
    async def in_flight() -> str:
        return await slow()

    @app.task
    async def bulky(text: str) -> None: ...

    async def accepted():
        try:
            return await bulky.spawn("")
        except LimitExceeded:
            return None

    async with app.worker():
        run = await in_flight.spawn()
        old = [await bulky.spawn(BULK) for _ in range(60)]
        await asyncio.gather(until(lambda: calls), *(each.result() for each in old))
        limit_memory(own_server, -2_000_000)
        with pytest.raises(LimitExceeded, match="memory is full"):
            await bulky.options(id="refused").spawn("")
        assert not own_server.client().keys("*refused")
        go.set()
        assert await run.result() == BULK
    # New processes must be able to start, or nothing could free the memory.
    app.retention = 0.01 if remedy == "retention" else None
    async with app.worker():
        if remedy == "delete":
            await asyncio.gather(*(each.delete() for each in old))
        await (await until(accepted)).result()
    assert calls == ["slow"]


async def test_a_full_server_can_be_exported_and_an_import_says_when_it_does_not_fit(
    own_server, tmp_path
):
    app, copy, file = App("full", own_server.url), App("copy", own_server.url), tmp_path / "file"

    @app.task
    async def bulky(text: str) -> None: ...

    async with app:
        await asyncio.gather(*(bulky.spawn(BULK) for _ in range(60)))
    limit_memory(own_server, -2_000_000)
    assert (await export_app(app, file)).runs == 60
    limit_memory(own_server, 2_000_000)
    with pytest.raises(LimitExceeded, match="Raise maxmemory"):
        await import_app(copy, file)
    own_server.client().config_set("maxmemory", 0)
    await import_app(copy, file)
    async with copy:
        assert len([run async for run in copy.runs()]) == 60
