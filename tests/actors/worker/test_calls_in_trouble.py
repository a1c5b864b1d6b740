"""A call that fails, is slow or cannot be taken has one effect at most, and holds up no other."""

import asyncio
import contextlib
import math
import os
import re
import socket
import threading
import time

import pytest

from perdure import Actor, App, LimitExceeded, Unavailable, emit, handler, step, wait_signal
from tests.actors.runs import echo, outcome
from tests.support.processes import phase, until
from tests.support.servers import Proxy, RedisServer

MIB = 1 << 20

LARGE_IN_REDIS = pytest.mark.redis_only("with a history store, no such value goes through Redis")


@pytest.mark.parametrize("denied", ["spublish", "mset", "hset"])
@pytest.mark.parametrize("reply", ["arrives", "is lost"])
async def test_a_script_that_fails_after_it_has_written_is_not_run_again(
    own_server, seal_key, caplog, denied, reply
):
    admin = own_server.client()
    with Proxy(own_server) as proxy:
        app = App("shop", proxy.url)

        @app.task
        async def job() -> None:
            await wait_signal("deposit")

        async with app:
            run = await job.spawn()
            admin.execute_command("ACL", "SETUSER", "default", f"-{denied}")
            if reply == "is lost":
                proxy.drop_reply(b"deposit")
            if denied == "spublish":  # a hint may be missed, so the call itself succeeds
                await run.signal("deposit")
                await job.spawn()
                assert "refuses to publish" in caplog.text
            else:
                with pytest.raises(Unavailable, match=r"midway.*permissions"):
                    await run.signal("deposit")
            admin.execute_command("ACL", "SETUSER", "default", f"+{denied}")
            await job.spawn()
    (stream,) = admin.scan_iter(f"shop:*:s:/{run.id}")
    assert [fields[b"k"] for _, fields in admin.xrange(stream)] == [b"message", b"signal"]


@pytest.fixture(params=["proto_max_bulk_len", "client_query_buffer_limit"])
def strict_app(request, seal_key):
    with RedisServer(**{request.param: "1mb"}) as server:
        yield App("strict", server.url)


@pytest.mark.parametrize("what", ["step", "result", "event", "child", "state"])
@LARGE_IN_REDIS
async def test_what_the_server_will_never_take_fails_only_its_own_run(strict_app, what):
    app, ran = strict_app, []

    @step
    async def fetch(size: int) -> bytes:
        ran.append(size)
        return os.urandom(size)

    @app.task
    async def child(data: bytes) -> None: ...

    @app.actor
    class Box(Actor):
        data: bytes = b""

        @handler
        async def work(self, size: int) -> bytes:
            await echo("first")
            data = await fetch(size) if what == "step" else os.urandom(size)
            if what == "event":
                emit("made", data)
            elif what == "child":
                await child(data)
            elif what == "state":
                self.data = data
            return data if what == "result" else b""

    async with app.worker():
        calls = [("a", 10), ("a", 2 * MIB), ("b", 10), ("a", 20)]
        runs = await asyncio.gather(*(Box.ref(key).work.send(size) for key, size in calls))
        with pytest.raises(LimitExceeded, match=r"does not take a call of 2\.\d MiB.*proto-max"):
            await outcome(runs.pop(1))
        await asyncio.gather(*map(outcome, runs))
    assert sorted(ran) == ([10, 10, 20, 2 * MIB] if what == "step" else [])


@LARGE_IN_REDIS
async def test_a_client_is_told_and_the_rest_of_its_batch_goes_through(strict_app):
    @strict_app.task
    async def size(data: bytes) -> int:
        return len(data)

    async with strict_app.worker():
        sizes = [1, 2, 3 * MIB, 4, MIB // 2, MIB // 2, MIB // 2]
        calls = (size(os.urandom(each)) for each in sizes)
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert isinstance(results.pop(2), LimitExceeded)
        assert results == [each for each in sizes if each < MIB]
        assert len([run async for run in strict_app.runs()]) == len(results)


@LARGE_IN_REDIS
async def test_a_state_too_large_for_a_snapshot_is_kept_as_its_changes(strict_app, caplog):
    @strict_app.actor
    class Box(Actor):
        parts: list[bytes] = []

        @handler
        async def add(self) -> int:
            self.parts.append(os.urandom(MIB // 3))
            return len(self.parts)

    async with strict_app.worker():
        assert [await Box.ref("a").add() for _ in range(9)] == list(range(1, 10))
    assert "a snapshot was not stored" in caplog.text


class SlowLink(Proxy):
    """Requests pass at a megabyte a second."""

    def start(self):
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.rewrite = lambda data: time.sleep(len(data) / MIB) or data
        super().start()


async def test_a_call_that_outlasts_the_deadline_on_the_wire_finishes(
    own_server, seal_key, monkeypatch
):
    monkeypatch.setattr("perdure_streams.store.batcher.REPLY_SECONDS", 0.3)
    monkeypatch.setattr("perdure_streams.store.store.WATCH_SECONDS", 0.05)
    with SlowLink(own_server) as link:
        app = App("slow", link.url)

        @app.task
        async def size(data: bytes) -> int:
            return len(data)

        async with app.worker():
            assert await outcome(await size.spawn(os.urandom(MIB))) == MIB


async def test_no_request_has_more_words_than_a_managed_service_takes(own_server, seal_key):
    counts = []

    def count(data):
        counts.extend(map(int, re.findall(rb"\*(\d+)\r\n\$\d\r\nEVAL", data)))
        return data

    with Proxy(own_server) as proxy:
        proxy.rewrite, app = count, App("wide", proxy.url)

        @app.task
        async def child(text: str) -> str:
            return text

        @app.task
        async def parent() -> list[str]:
            return [(await child.spawn(f"é{n}")).id for n in range(300)]  # all in its last commit

        async with app.worker():
            ids = await parent()
            await asyncio.gather(*(child.spawn("x") for _ in range(1000)))
            results = await asyncio.gather(*(child.get_run(id).result() for id in ids))
    assert results == [f"é{n}" for n in range(300)]
    assert max(counts) <= 3999


@pytest.mark.parametrize("reader", ["events", "results", "a worker", "a delete"])
@LARGE_IN_REDIS
async def test_no_call_reads_much_past_its_budget(own_server, seal_key, reader):
    app = App("large", own_server.url)

    @step
    async def screenshot(n: int) -> bytes:
        return os.urandom(MIB)

    @app.task
    async def browse(shots: int) -> bytes:
        for n in range(90 if shots > 1 else 0):
            await echo(str(n))
        last = [await screenshot(n) for n in range(shots)][-1]
        return last if shots == 1 else await wait_signal("go", bytes)

    async with app.worker():
        if reader == "results":
            runs = [await browse.spawn(1) for _ in range(40)]
        else:
            runs = [await browse.spawn(40)]
        for run in runs:
            await phase(run, "done" if reader == "results" else "waiting")
    async with app:
        with entries_read(own_server) as most:
            if reader == "results":
                await asyncio.gather(*(run.result() for run in runs))
            elif reader == "a delete":
                await app.client.delete_actor(f"/{runs[0].id}")
            else:
                await runs[0].signal("go", b"")
                async with app.worker():
                    await outcome(runs[0])
                if reader == "events":
                    assert len([event async for event in runs[0].events()]) > 130
    assert 1 <= most() <= 12


@contextlib.contextmanager
def entries_read(server):
    """Gives a function for the most entries of a megabyte that one script call has read."""
    client, commands = server.client(), []
    large = {
        (key, int(id[2:]))
        for key in client.scan_iter("*:s:*")
        for id, fields in client.xrange(key)
        if len(fields[b"p"]) >= MIB
    }

    def most():
        calls = [0]
        for name, *words in commands:
            if name.startswith("EVAL"):
                calls.append(0)
            elif name == "XRANGE" and ":s:" in words[0]:
                key = words[0].encode()
                start = 1 if words[1] == "-" else int(words[1].split("-")[1]) + ("(" in words[1])
                if words[2] == "+":  # a delete, which trims as it goes
                    start = max(start, trimmed.get(key, 1))
                stop = math.inf if words[2] == "+" else int(words[2][2:])
                if words[3:4] == ["COUNT"]:
                    stop = min(stop, start + int(words[4]) - 1)
                calls[-1] += sum((key, seq) in large for seq in range(start, stop + 1))
            elif name == "XTRIM" and ":s:" in words[0]:
                trimmed[words[0].encode()] = int(words[2][2:])
        return max(calls)

    trimmed = {}
    with client.monitor() as monitor:
        yield most
        server.client().echo("over")
        while (command := monitor.next_command()["command"]) != "ECHO over":
            commands.append(command.split(" "))


async def test_with_memory_full_the_status_and_the_log_say_so(own_server, seal_key, caplog):
    app, admin, ran = App("full", own_server.url), own_server.client(), []

    @step
    async def fill() -> None:
        admin.config_set("maxmemory", 1)

    @step
    async def work() -> None:
        ran.append(1)

    @app.task
    async def job() -> None:
        await fill()
        await work()

    async with app.worker():
        run = await job.spawn()
        assert "memory" in (await phase(run, "waiting")).waiting_for
        assert "Raise maxmemory" in caplog.text and not ran
        admin.config_set("maxmemory", 0)
        await until(lambda: ran)
        await outcome(run)


@LARGE_IN_REDIS
async def test_a_result_that_the_server_will_not_take_is_raised_in_the_handler(strict_app):
    @step
    async def fetch() -> bytes:
        return os.urandom(2 * MIB)

    @strict_app.task
    async def job() -> str:
        await echo("first")
        try:
            return str(len(await fetch()))
        except LimitExceeded:
            return await echo("cleaned up")

    async with strict_app.worker():
        assert await outcome(await job.spawn()) == "cleaned up"


@pytest.mark.parametrize("large", ["result", "argument"])
async def test_a_message_between_partitions_that_is_refused_tells_its_sender(
    own_server, seal_key, monkeypatch, large
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")
    with Proxy(own_server) as proxy:
        app = App("relay", proxy.url)

        def refuse_relaying(data):
            return b"*1\r\n$x\r\n" if b"$6\r\naccept" in data and len(data) > 30_000 else data

        @app.task
        async def child(data: bytes, size: int) -> bytes:
            return os.urandom(size)

        @app.task
        async def parent(id: str, size: int) -> None:
            data, size = (b"", size) if large == "result" else (os.urandom(size), 0)
            await child.options(id=id)(data, size)

        async with app.worker():
            partition_of, proxy.rewrite = app.client.store.partition_of, refuse_relaying
            away = (id for n in range(1000) if partition_of(id := f"c{n}") != partition_of("p"))
            with pytest.raises(LimitExceeded, match="would not take a message"):
                await outcome(await parent.options(id="p").spawn(next(away), 100_000))
            others = [await parent.spawn(next(away), 10) for _ in range(20)]
            await asyncio.gather(*map(outcome, others))
            server = own_server.client()
            await until(lambda: not any(map(server.xlen, server.scan_iter("*:outbox"))))


@pytest.mark.parametrize("in_a_thread", [False, True])
@LARGE_IN_REDIS
async def test_a_large_commit_on_a_slow_link_holds_up_no_other(own_server, seal_key, in_a_thread):
    stalled, may_go_on = threading.Event(), threading.Event()

    def stall(data):
        if len(data) > 30_000:
            stalled.set()
            may_go_on.wait(20)
        return data

    with Proxy(own_server) as proxy:
        app = App("slow", proxy.url)

        async def at_once(size):
            return os.urandom(size)

        fetch = step(os.urandom if in_a_thread else at_once)

        @app.task
        async def job(size: int) -> int:
            return len(await fetch(size))

        async with app.worker():
            await job(1)  # the script has been sent
            proxy.rewrite = stall
            large = await job.spawn(2 * MIB)
            await until(stalled.is_set)
            async with asyncio.timeout(10):
                assert await job(10) == 10
            may_go_on.set()
            assert await outcome(large) == 2 * MIB


async def test_an_operation_that_cannot_be_told_holds_up_no_other(app):
    class Deaf:
        patient = True

        def write(self, into):
            into += ("nothing", 0)
            return 0

        def answered(self, reply):
            raise KeyError("answered")

        def failed(self, error):
            raise KeyError("failed")

    async with app, asyncio.timeout(20):
        store, distrusted = app.client.store, []
        store.loss_callbacks.append(distrusted.append)
        store.submit(0, Deaf())
        assert await store.request(0, "nothing") == b""
        await until(lambda: distrusted)
    assert distrusted == [0]
