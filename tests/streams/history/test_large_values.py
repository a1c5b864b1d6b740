"""Large payloads are kept in the history store, for as long as anything refers to them."""

import asyncio
import random

import pytest

from perdure import (
    Actor,
    App,
    Conflict,
    LimitExceeded,
    RunFinished,
    emit,
    handler,
    step,
    wait_signal,
)
from perdure_streams.history import values
from perdure_streams.protocol import commands
from perdure_streams.protocol.limits import MIB
from perdure_streams.store.operations import moving
from perdure_streams.store.script import key_prefix
from tests.support.history import all_moved, rows
from tests.support.processes import phase, until


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(values, "PART_BYTES", MIB)
    monkeypatch.setattr(values, "PAGE_BYTES", 2 * MIB)


def scan_of(seed, size=3 * MIB // 2):
    return random.Random(seed).randbytes(size)


def clients(server):
    return [node.client() for node in getattr(server, "servers", [server])]


def bytes_sent(server):
    return sum(redis.info("stats")["total_net_input_bytes"] for redis in clients(server))


@pytest.mark.parametrize("hot", [0, 600])
async def test_every_kind_of_payload_may_be_large_and_none_passes_through_redis(app, server, hot):
    app.hot, calls = hot, []

    @step
    async def fetch(seed: int) -> bytes:
        calls.append(seed)
        return scan_of(seed)

    @app.task
    async def mirror(data: bytes) -> bytes:
        return data[::-1]

    @app.task
    async def job(first: bytes) -> list[bytes]:
        fetched = await fetch(2)
        emit("fetched", fetched)
        mirrored = await mirror(fetched)
        return [first, mirrored, await wait_signal("more", bytes)]

    expected = [scan_of(1), scan_of(2)[::-1], scan_of(3)]
    async with app:
        before = bytes_sent(server)
        async with app.worker():
            run = await job.options(delay=0.01).spawn(scan_of(1))
            await until(lambda: waits_for_more(run))
        async with app.worker():  # this one replays it
            await run.signal("more", scan_of(3))
            assert await run.result() == expected
            if not hot:
                await all_moved(app)
        assert await run.result() == expected
        assert [e.data async for e in run.events() if e.kind == "event"] == [scan_of(2)]
        assert calls == [2]
        assert bytes_sent(server) - before < MIB
        await run.delete()
        assert await rows(app) == {}


async def waits_for_more(run):
    return (await run.status()).waiting_for == "the signal more"


async def test_a_result_outlives_its_run_in_those_that_were_given_it(app):
    @app.task
    async def scanner(secret: bytes) -> bytes:
        return scan_of(1)

    @app.task
    async def reader(id: str) -> bool:
        scan = await app.get_run(id).result()
        await wait_signal("more")
        return scan == scan_of(1)

    async with app.worker():
        source = await scanner.spawn(scan_of(2))
        readers = [await reader.options(id=f"reader {n}").spawn(source.id) for n in range(2)]
        for run in readers:
            await until(lambda run=run: waits_for_more(run))
        await all_moved(app)
        await source.delete()
        assert (await rows(app))["values"] == 2  # the result's two parts, and no argument
        for run in readers:
            await run.signal("more")
            assert await run.result()
            await run.delete()
        assert await rows(app) == {}


async def test_a_chat_keeps_its_files_in_its_state(app, server):
    @app.actor
    class Chat(Actor):
        files: list[bytes] = []

        @handler
        async def attach(self, file: bytes) -> int:
            self.files.append(file)
            return len(self.files)

    files = [scan_of(seed) for seed in range(6)]
    async with app.worker():
        before = bytes_sent(server)
        runs = [await Chat.ref("a").attach.send(file) for file in files[:5]]
        assert await runs[-1].result() == 5
        await all_moved(app)
        await runs[0].delete()
        assert await Chat.ref("a").attach(files[5]) == 6
        await all_moved(app)
        assert (await app.state(Chat, "a")).files == files
        assert bytes_sent(server) - before < MIB
        await app.delete(Chat, "a")
        assert await rows(app) == {}


async def test_a_run_that_reuses_a_deleted_id_keeps_its_own_values(app, monkeypatch):
    @app.task
    async def hold(data: bytes) -> bytes:
        await wait_signal("more")
        return data

    async def no_turn(*args):
        return None

    async with app:
        with monkeypatch.context() as patch:  # the delete's order waits until the id is used again
            patch.setattr(moving, "begin_turn", no_turn)
            first = await hold.options(id="a").spawn(scan_of(1))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(first.delete(), 0.2)
            second = await hold.options(id="a").spawn(scan_of(2))
        async with app.worker():
            await phase(second, "waiting")
            await all_moved(app)
            await second.signal("more")
            assert await second.result() == scan_of(2)
            await all_moved(app)
            assert (await rows(app))["holders"] == 2  # its argument and its result


@pytest.mark.parametrize("hot", [0, 600])
async def test_a_repeated_or_refused_call_leaves_no_copy_of_its_value(app, hot):
    app.hot = hot

    @app.task
    async def size(data: bytes) -> int:
        return len(data)

    @app.task
    async def again() -> int:
        return await size.options(id="a", detach=True)(scan_of(1))

    async with app.worker():
        run = await size.options(id="a").spawn(scan_of(1))
        expected = await run.result()
        if not hot:
            await all_moved(app)
        await size.options(id="a").spawn(scan_of(1))
        assert await size.options(id="a")(scan_of(1)) == expected
        with pytest.raises(Conflict):
            await size.options(id="a")(scan_of(2))
        with pytest.raises(RunFinished):
            await run.signal("more", scan_of(3))
        caller = await again.spawn()
        assert await caller.result() == expected
        sent = [e.data async for e in run.events() if e.kind == "message"]
        assert sent == [{"data": scan_of(1)}]
        await caller.delete()
        await run.delete()
        assert await rows(app) == {}


async def test_an_upload_whose_command_never_comes_is_deleted(app, server):
    async with app.worker():
        await values.upload_command(app.client.store, commands.signal("a", "", "s", scan_of(1)))
        assert (await rows(app))["values"] == 2
        timers = key_prefix(app.name, app.client.store.partition_of("a")) + "timers"
        redis = next(each for each in clients(server) if each.keys(timers))

        async def is_gone():
            for timer in redis.zrange(timers, 0, -1):
                redis.zadd(timers, {timer: 1}, xx=True)
            return "values" not in await rows(app)

        await until(is_gone)


async def test_the_limit_is_higher_with_a_history_store(app, server, monkeypatch):
    monkeypatch.delenv("PERDURE_HISTORY_URL", raising=False)
    plain = App(app.name + "-plain", server.url)

    async def size(data: bytes) -> int:
        return len(data)

    async with app, plain:
        await app.task(size).spawn(bytes(17 * MIB))
        with pytest.raises(LimitExceeded, match="limit of 16 MiB"):
            await plain.task(size).spawn(bytes(17 * MIB))
        with pytest.raises(LimitExceeded, match="limit of 128 MiB"):
            await app.task(size, name="other").spawn(bytes(129 * MIB))
