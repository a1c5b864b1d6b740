"""A server that dies, is emptied, or loses its replies; and what it is left holding."""

import asyncio
import logging
import os
import time
from collections import Counter

import pytest

from perdure import Actor, App, Unavailable, emit, handler, step, wait_signal
from perdure_streams.store import batcher
from perdure_streams.store.operations import fleet as workers
from tests.support.processes import Fleet, phase, until
from tests.support.servers import Proxy


async def test_a_lost_reply_changes_nothing(own_server, seal_key):
    with Proxy(own_server) as proxy:
        app, calls = App("lossy", proxy.url), []

        @step
        async def work() -> str:
            calls.append(1)
            return "the-outcome"

        @app.actor
        class Counter(Actor):
            n: int = 0

            @handler
            async def add(self, tag: str) -> int:
                await work()
                self.n += 1
                return self.n

        async with app.worker():
            await Counter.ref("a").add("first")
            for n, marker in enumerate([b"\nsend\r", b"\nstep\r", b"finish"], 2):
                dropped = proxy.drop_reply(marker)
                run = await Counter.ref("a").add.send("the-message")
                assert await run.result() == n
                await until(dropped.is_set)
                kinds = [event.kind async for event in run.events()]
                assert kinds == ["message", "start", "step", "end"]
        assert len(calls) == 4


async def test_a_copy_of_a_call_that_outlives_its_sender_changes_nothing(
    own_server, seal_key, monkeypatch
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    sent, pack = [], batcher.pack_command
    monkeypatch.setattr(batcher, "pack_command", lambda words: sent.append(words) or pack(words))
    with Proxy(own_server) as proxy:
        app = App("late", proxy.url)

        @app.task
        async def job() -> None: ...

        async with app:
            run = await job.spawn()
        assert not own_server.client().exists("late:{0}:calls")
        proxy.drop_reply(b"the-signal")
        async with app:
            await run.signal("the-signal")
        own_server.client().execute_command(*next(w for w in sent if "the-signal" in w))
        assert own_server.client().xlen(f"late:{{0}}:s:/{run.id}") == 2


async def test_killing_the_server_under_load_loses_and_doubles_nothing(
    own_server, seal_key, tmp_path
):
    with Fleet(own_server.url, tmp_path) as fleet:
        code = fleet.deploy("""
            @step
            async def effect(n: int) -> int:
                note(n)
                return n

            @app.actor
            class Tally(Actor):
                seen: list[int] = []

                @handler
                async def add(self, n: int) -> None:
                    self.seen.append(await effect(n))
        """)
        fleet.start()
        async with code.app:

            async def lane(k):
                for n in range(k * 100, k * 100 + 100):
                    await code.Tally.ref(str(k % 5)).add(n)

            load = asyncio.gather(*map(lane, range(10)))
            for progress in (200, 500, 800):
                await until(lambda progress=progress: len(fleet.notes()) > progress)
                own_server.kill()
                await asyncio.to_thread(own_server.start)
            await load
            states = [await code.app.state(code.Tally, str(k)) for k in range(5)]
        assert sorted(n for state in states for n in state.seen) == list(range(1000))
        assert Counter(fleet.notes()) == {str(n): 1 for n in range(1000)}


@pytest.mark.redis_only("a history store refuses a server that has lost its keys")
async def test_an_emptied_server_is_reported_and_takes_new_work(own_server, seal_key, caplog):
    app = App("emptied", own_server.url)

    @app.task
    async def job(wait: bool) -> int:
        return await wait_signal("go", int) if wait else 1

    async with app.worker() as worker:
        await phase(await job.spawn(True), "waiting")
        client = own_server.client()
        client.flushall()
        assert await job(False) == 1
        await until(lambda: "has lost data" in caplog.text)
        await until(lambda: not worker.activations)
        client.config_resetstat()
        began = time.monotonic()
        await asyncio.sleep(0.5)
        scripts = client.info("commandstats")["cmdstat_evalsha"]["calls"]
        assert scripts < 20 + 30 * (time.monotonic() - began)


async def test_a_secret_reaches_the_handler_and_no_file_or_log(own_server, seal_key, caplog):
    app, secret = App("secret", own_server.url), "sk-" + os.urandom(24).hex()

    @step
    async def fetch() -> dict[str, str]:
        return {"token": secret}

    @step
    async def use(header: str) -> None:
        raise ValueError(f"rejected {header}")

    @app.actor
    class Keeper(Actor):
        kept: list[str] = []

        @handler
        async def run(self, given: str) -> str:
            self.kept.append((await fetch())["token"])
            await self.commit()
            emit("got", given)
            if await wait_signal("fail", str):
                await use(f"Bearer {secret}")
            return self.kept[-1]

    with caplog.at_level(logging.DEBUG):
        async with app.worker():
            runs = [await Keeper.ref("a").run.send(secret) for _ in range(2)]
            await runs[0].signal("fail", "")
            await runs[1].signal("fail", secret)
            assert await runs[0].result() == secret
            with pytest.raises(ValueError, match=secret):
                await runs[1].result()
    own_server.client().save()
    stored = b"".join(path.read_bytes() for path in own_server.folder.rglob("*") if path.is_file())
    assert b"Keeper.run" in stored and "rejected" in caplog.text
    assert secret[3:].encode() not in stored and secret[3:] not in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_forty_dead_workers_leave_nothing_behind(own_server, seal_key, tmp_path):
    with Fleet(own_server.url, tmp_path) as fleet:
        code = fleet.deploy("""
            @step
            async def work(n: int) -> int:
                note(os.getpid())
                while not os.path.exists("go"):
                    await asyncio.sleep(0.02)
                return n

            @app.task
            async def job(n: int) -> int:
                return await work(n)
        """)
        async with code.app:
            runs = [await code.job.spawn(n) for n in range(40)]
            for _ in range(10):
                some = [fleet.start("--concurrency", 1, wait=False) for _ in range(4)]
                await until(lambda some=some: {str(w.pid) for w in some} <= set(fleet.notes()))
                for worker in some:
                    worker.crash()
            (tmp_path / "go").touch()
            fleet.start()
            for n, run in enumerate(runs):
                await until(lambda run=run: settled(run))
                assert await run.result() == n
            store = code.app.client.store

            async def tidy():
                holders = [await workers.consumers(store, n) for n in range(store.partitions)]
                return len(set().union(*holders)) == len(await workers.workers(store)) == 1

            await until(tidy)


async def settled(run):
    """Orphans are claimed first, so one may have been held at five deaths in a row."""
    now = (await run.status()).phase
    if now == "parked":
        await run.resume()
    return now == "done"


async def test_a_call_that_cannot_be_made_does_not_stop_its_partition(app):
    @app.task
    async def job() -> int:
        return await wait_signal("go", int)

    async with app.worker() as worker:
        run = await job.spawn()
        await phase(run, "waiting")
        with pytest.raises(Unavailable):
            await worker.store.request(worker.store.partition_of(run.id), "run", None)
        await run.signal("go", 1)
        assert await run.result() == 1
