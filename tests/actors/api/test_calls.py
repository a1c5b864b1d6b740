"""Starting runs, from outside a handler and inside one."""

import asyncio
import logging
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel

from perdure import (
    Actor,
    App,
    ConfigError,
    Conflict,
    Deadlock,
    InvalidArguments,
    LimitExceeded,
    RunFinished,
    RunNotFound,
    Unstorable,
    handler,
    step,
    wait_signal,
)
from tests.support.processes import PAYLOAD_MIB, phase, until


class Pet(BaseModel):
    name: str


class Dog(Pet):
    tricks: int = 0


async def test_an_id_names_one_run(app):
    calls = []

    @app.task
    async def double(n: int) -> int:
        calls.append(n)
        return 2 * n

    @app.task
    async def other(n: int) -> int:
        return n

    @app.task
    async def from_inside() -> int:
        with pytest.raises(Conflict):
            await double.options(id="job")(5)
        return await double.options(id="job")(1)

    async with app.worker():
        run = await double.options(id="job").spawn(1)
        assert run.id == "job"
        assert await double.options(id="job")(1) == 2
        with pytest.raises(Conflict, match="on_conflict"):
            await double.options(id="job")(2)
        with pytest.raises(Conflict, match="double"):
            await other.options(id="job")(1)
        assert await double.options(id="job", on_conflict="existing")(2) == 2
        assert await from_inside() == await app.get_run("job").result() == 2
        with pytest.raises(RunNotFound):
            await app.get_run("nothing").result()
    assert calls == [1]


@pytest.mark.parametrize("key", ["a b", "{x}", "a~b", "a%7Eb", "é/../\n*", "k" * 1024])
async def test_a_key_is_any_text_and_a_message_id_is_per_actor(app, key):
    @app.actor
    class Counter(Actor):
        n: int = 0

        @handler
        async def add(self) -> tuple[str, int]:
            self.n += 1
            return self.key, self.n

    async with app.worker():
        for _ in range(2):
            assert await Counter.ref(key).add.options(id=key)() == (key, 1)
        assert await Counter.ref("a").add.options(id=key)() == ("a", 1)
        run = await Counter.ref(key).add.send()
        assert await app.get_run(run.id).result() == (key, 2)


async def test_bad_input_is_refused_at_the_caller_and_writes_nothing(app):
    @app.task
    async def greet(pet: Pet, anything=None) -> None: ...

    with pytest.raises(ConfigError, match="async with app"):
        await greet(Pet(name="a"))
    async with app:
        with pytest.raises(InvalidArguments, match="pet"):
            await greet(3)
        with pytest.raises(Unstorable):
            await greet(Pet(name="a"), asyncio.Lock())
        with pytest.raises(LimitExceeded, match=f"{PAYLOAD_MIB} MiB"):
            await greet(Pet(name="a" * (PAYLOAD_MIB + 1) * 2**20))
        with pytest.raises(LimitExceeded, match="1,024"):
            greet.options(id="x" * 1025)
        with pytest.raises(InvalidArguments, match="no option"):
            greet.options(idd="x")
        assert [run async for run in app.runs()] == []


async def test_a_key_that_is_missing_or_wrong_is_refused(app, monkeypatch):
    async with app:
        pass
    monkeypatch.setenv("PERDURE_SEAL_KEY", "another key of more than thirty-two characters")
    with pytest.raises(ConfigError, match="PERDURE_SEAL_KEY"):
        await app.__aenter__()
    monkeypatch.delenv("PERDURE_SEAL_KEY")
    with pytest.raises(ConfigError, match="keygen"):
        await app.__aenter__()


async def test_a_newer_format_is_refused(own_server, seal_key):
    app = App("future", own_server.url)
    async with app:
        pass
    own_server.client().hset("future:{0}:meta", "format", 3)
    with pytest.raises(ConfigError, match="Upgrade perdure"):
        await app.__aenter__()


VALUES = [
    (set[tuple[int, str]], {(1, "a"), (2, "b")}),
    (datetime, datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))),
    (Decimal, Decimal("1.10")),
    (bytes, bytes(range(256))),
    (list[Pet], [Pet(name="Rex")]),
]


@pytest.mark.parametrize(("annotation", "value"), VALUES)
async def test_a_value_is_the_same_on_replay(app, annotation, value):
    seen = []

    @step
    async def make() -> annotation:
        return value

    @app.task
    async def job() -> None:
        seen.append(await make())
        await wait_signal("go")

    async with app.worker():
        run = await job.spawn()
        await phase(run, "waiting")
    async with app.worker():
        await run.signal("go")
        await run.result()
    assert seen == [value, value]
    assert repr(seen[1]) == repr(value) or isinstance(value, set)


async def test_a_subclass_comes_back_whole(app):
    @step
    async def adopt() -> Pet:
        return Dog(name="Rex", tricks=3)

    @app.task
    async def job() -> Pet:
        return await adopt()

    async with app.worker():
        assert await job() == Dog(name="Rex", tricks=3)


async def test_a_signal_waits_for_its_run_and_keeps_its_order(app):
    @app.task
    async def job() -> list[Pet]:
        return [await wait_signal("pet", Pet) for _ in range(3)]

    async with app:
        run = await job.spawn()
        for name in "ab":
            await run.signal("pet", Pet(name=name))
        async with app.worker():
            assert (await phase(run, "waiting")).waiting_for == "the signal pet"
            await run.signal("pet", {"name": "c"})
            assert [pet.name for pet in await run.result()] == ["a", "b", "c"]
        with pytest.raises(RunFinished):
            await run.signal("pet", Pet(name="d"))


async def test_a_cycle_of_waits_raises(app):
    @app.actor
    class Peer(Actor):
        @handler
        async def ask(self, other: str) -> str:
            await wait_signal("go")
            try:
                return await Peer.ref(other).name()
            except Deadlock:
                return "deadlock"

        @handler
        async def name(self) -> str:
            return self.key

        @handler
        async def through_a_child(self) -> str:
            return await child(self.key)

    @app.task
    async def child(key: str) -> str:
        return await Peer.ref(key).name()

    async with app.worker():
        runs = [await Peer.ref("a").ask.send("b"), await Peer.ref("b").ask.send("a")]
        for run in runs:
            await phase(run, "waiting")
        for run in runs:
            await run.signal("go")
        assert "deadlock" in [await run.result() for run in runs]
        with pytest.raises(Deadlock):
            await Peer.ref("a").through_a_child()
        assert await Peer.ref("a").name() == "a"


async def test_a_worker_serves_its_queues_in_order_and_no_others(app, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")  # the order holds within each
    order = []

    @app.task
    async def job(name: str) -> None:
        order.append(name)

    @app.actor
    class Box(Actor):
        @handler
        async def put(self, name: str) -> None:
            order.append(name)

    async with app:
        runs = [await job.options(queue=queue).spawn(queue) for queue in ("low", "high", "gpu")]
        async with app.worker(concurrency=1, queues=["high", "low"]):
            await runs[0].result()
            await Box.ref("a").put.options(queue="low")("first")
            boxed = await Box.ref("a").put.options(queue="gpu").send("second")
            await job.options(queue="low")("last")
        assert order == ["high", "low", "first", "last"]
        async with app.worker(queues=["gpu"]):
            await asyncio.gather(runs[2].result(), boxed.result())


async def test_runs_are_listed_newest_first(app):
    @app.task
    async def leaf(n: int) -> None:
        if n == 3:
            raise ValueError("three")

    @app.task
    async def root() -> list[str]:
        runs = [await leaf.spawn(n) for n in range(150)]
        await asyncio.gather(*(run.result() for run in runs), return_exceptions=True)
        return [run.id for run in runs]

    async def ids(**where):
        return [run.id async for run in app.runs(**where)]

    async with app.worker():
        children = await root.options(id="root", project="p")()
        assert await ids() == await ids(project="p") == [*reversed(children), "root"]
        assert await ids(parent="root") == await ids(name="leaf") == children[::-1]
        assert await ids(phase="failed") == await ids(project="p", phase="failed") == [children[3]]
        assert await ids(session="none") == await ids(project="é") == []
        with pytest.raises(InvalidArguments, match="The filter project is not valid Unicode"):
            await ids(project="\udcff")
        status = await app.get_run(children[3]).status()
        assert (status.error, status.parent) == ("ValueError: three", "root")
        assert (await app.get_run("root").status()).children == children


async def test_waiting_with_no_worker_says_so(app, caplog, monkeypatch):
    monkeypatch.setattr("perdure_actors.client.stuck.ADVICE_SECONDS", 0.05)

    @app.task
    async def job() -> None: ...

    async with app:
        with caplog.at_level(logging.WARNING, "perdure"):
            waiting = asyncio.create_task(job())
            await until(lambda: "perdure worker MODULE:APP" in caplog.text)
        async with app.worker():
            await waiting


async def test_a_resource_is_opened_once_per_worker(app):
    log = []

    @app.resource
    async def pool():
        log.append("open")
        yield "pool"
        log.append("close")

    @step
    def use() -> str:
        return pool.get()

    @app.task
    async def job() -> str:
        return await use()

    async with app.worker():
        assert [await job(), await job(), await use()] == ["pool"] * 3
    assert log == ["open", "close"]
