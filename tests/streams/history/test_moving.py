"""What has moved to the history store behaves as it did in Redis."""

import asyncio
import random

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    BudgetExceeded,
    Conflict,
    RunCancelled,
    RunFinished,
    RunNotFound,
    current_step,
    emit,
    handler,
    step,
    wait_signal,
)
from perdure_streams.history import mover
from perdure_streams.store.operations import reading
from tests.support.history import all_moved, keys, rows
from tests.support.processes import phase, until
from tests.support.servers import RedisServer


def chat_of(app):
    @app.actor
    class Chat(Actor):
        lines: list[str] = []

        @handler
        async def say(self, text: str) -> int:
            self.lines.append(text)
            emit("said", text)
            return len(self.lines)

        @handler
        async def hold(self) -> str:
            return await wait_signal("go", str)

    return Chat


async def test_a_finished_task_leaves_nothing_in_redis_and_reads_as_before(app):
    @step
    async def double(n: int) -> int:
        current_step().usage(3, 4, 0.5)
        return 2 * n

    @app.task
    async def child(n: int) -> int:
        return await double(n)

    @app.task
    async def job(n: int) -> list[int]:
        emit("began", n)
        return list(await asyncio.gather(child(n), child(n + 1)))

    async with app.worker():
        run = await job.options(project="acme").spawn(5)
        events = [event async for event in run.events()]
        await all_moved(app)
        assert await keys(app) == await keys(app, "i*:*") == []
        assert await run.result() == [10, 12]
        assert [event async for event in run.events()] == events
        assert [event async for event in run.events(after=events[2].seq)] == events[3:]
        status = await run.status()
        assert (status.phase, status.project, status.usage.tokens) == ("done", "acme", 14)
        assert [await app.get_run(id).result() for id in status.children] == [10, 12]
        counts = await reading.counts(app.client.store)
        assert {key: count.runs for key, count in counts.items()} == {
            ("job", "done"): 1,
            ("child", "done"): 2,
        }
        with pytest.raises(RunFinished):
            await run.signal("late")
        await run.cancel()
        await all_moved(app)
        assert await keys(app) == []
        assert await run.status() == status


async def test_no_such_run_is_said_once_both_stores_have_been_asked(app):
    @app.task
    async def look(id: str) -> str:
        try:
            return await app.get_run(id).result()
        except RunNotFound:
            return "none"

    async with app.worker():
        first = await look.spawn("nobody")
        await all_moved(app)
        assert [await look("nobody"), await look(first.id)] == ["none", "none"]
        ghost = app.get_run("ghost")
        for call in (ghost.status, ghost.result, ghost.cancel, ghost.resume):
            with pytest.raises(RunNotFound):
                await call()
        await all_moved(app)
        assert await keys(app) == []


async def test_an_id_still_deduplicates(app):
    calls = []

    @step
    async def pay(amount: int) -> int:
        calls.append(amount)
        return amount

    @app.task
    async def order(amount: int) -> int:
        return await pay(amount)

    @app.task
    async def again(id: str) -> int:
        return await order.options(id=id, on_conflict="existing")(0)

    async with app.worker():
        assert await order.options(id="a")(5) == 5
        drawn = await order.spawn(6)
        await all_moved(app)
        assert await keys(app) == ["r:a"]
        assert await order.options(id="a")(5) == await again("a") == 5
        await all_moved(app)
        with pytest.raises(Conflict):
            await order.options(id="a").spawn(7)
        assert await order.options(id=drawn.id, on_conflict="existing")(0) == 6
        await all_moved(app)
        assert await again(drawn.id) == 6
        assert await order.options(id="0123456789abcdef01234567")(8) == 8
    assert calls == [5, 6, 8]


async def test_a_resumed_tree_repeats_no_child_and_no_step(app):
    calls, broken = [], [True]

    @step
    async def work(name: str) -> str:
        calls.append(name)
        if name == "b" and broken:
            raise ValueError(name)
        return name

    @app.task
    async def leaf(name: str) -> str:
        return await work("before " + name) and await work(name)

    @app.task
    async def branch(name: str) -> str:
        return await leaf(name)

    @app.task
    async def root() -> str:
        return await branch("a") + await branch("b")

    async with app.worker():
        run = await root.spawn()
        for _ in range(2):
            with pytest.raises(ValueError, match="b"):
                await run.result()
            await all_moved(app)
            assert await keys(app) == []
            assert "ValueError" in (await run.status()).error
            if calls.count("b") == 2:
                broken.clear()
            await run.resume()
        assert await run.result() == "ab"
    assert calls == ["before a", "a", "before b", "b", "b", "b"]


async def test_a_run_that_waits_moves_and_goes_on(app):
    calls = []

    @step
    async def think(n: int) -> str:
        calls.append(n)
        return random.randbytes(100_000).hex()

    @app.task
    async def quick() -> int:
        return 1

    @app.task
    async def agent() -> int:
        size = sum([len(await think(n)) for n in range(30)])
        child = await quick.spawn()
        return size + await wait_signal("go", int) + await child.result()

    async with app.worker():
        run = await agent.spawn()
        late = await quick.options(delay=1).spawn()
        await phase(run, "waiting")
        await all_moved(app)
        assert (await run.status()).waiting_for == "the signal go"
        await run.signal("go", 5)
        assert await run.result() == 6_000_006
        assert await late.result() == 1
    assert calls == list(range(30))


async def test_an_actor_keeps_its_state_its_past_and_its_cursors(app):
    Chat, rng = chat_of(app), random.Random(1)
    texts = [rng.randbytes(rng.choice([5, 4000])).hex() for _ in range(40)]
    async with app.worker():
        live, marks = app.events(Chat, "a"), []
        for number, text in enumerate(texts, 1):
            assert await Chat.ref("a").say(text) == number
            while (event := await anext(live)).kind != "end":
                assert event.kind != "event" or event.data == text
            marks.append(event.seq)
            if rng.random() < 0.3:
                await all_moved(app)
        await live.aclose()
        await all_moved(app)
        assert await keys(app) == ["a:Chat/a"]
        assert (await rows(app))["snapshots"] == 1
        assert (await app.state(Chat, "a")).lines == texts
        for number in (1, 17, 39):
            assert (await app.state(Chat, "a", at=marks[number - 1])).lines == texts[:number]


async def test_a_backlog_behind_a_waiting_run_moves_too(app):
    Chat = chat_of(app)
    async with app.worker():
        held = await Chat.ref("a").hold.send()
        await phase(held, "waiting")
        sent = [await Chat.ref("a").say.send(str(n)) for n in range(1500)]
        await all_moved(app)
        await sent[3].cancel()
        await held.signal("go", "now")
        assert await sent[-1].result() == 1499
        with pytest.raises(RunCancelled):
            await sent[3].result()
        await all_moved(app)
        assert await keys(app) == ["a:Chat/a"]


async def test_an_actor_that_is_never_quiet_still_sheds_its_past(app, monkeypatch):
    monkeypatch.setattr("perdure_actors.worker.activation.LINGER_SECONDS", 600)
    Chat = chat_of(app)
    async with app.worker():
        first = await Chat.ref("a").say.send("x" * 20_000)
        await first.result()  # or the next message may precede its end, which a load then needs
        for _ in range(5):
            await Chat.ref("a").say("more")

        async def has_gone():
            return f"r:{first.id}" not in await keys(app)

        await until(has_gone)
        assert await first.result() == 1
        assert await Chat.ref("a").say("last") == 7


async def test_a_budget_holds_after_its_owner_has_finished(app):
    @step
    async def spend(n: int) -> None:
        current_step().usage(10)

    @app.task
    async def worker() -> int:
        await wait_signal("go")
        for n in range(5):
            try:
                await spend(n)
            except BudgetExceeded:
                return n
        return 5

    @app.task
    async def owner() -> list[str]:
        return [(await worker.options(detach=True).spawn()).id for _ in range(2)]

    async with app.worker():
        run = await owner.options(budget=Budget(tokens=30)).spawn()
        spent = []
        for id in await run.result():
            await until(lambda: _no_streams(app))
            await app.get_run(id).signal("go")
            spent.append(await app.get_run(id).result())
        assert spent == [3, 0]
        await all_moved(app)
        assert (await run.status()).usage.tokens == 30
        assert await keys(app) == []


async def _no_streams(app):
    return not await keys(app, "s:*")


async def test_nothing_waits_for_hot_once_redis_is_short_of_memory(
    seal_key, history_url, monkeypatch
):
    # The movers do not look again by themselves within this test.
    monkeypatch.setattr(mover, "LONGEST_PAUSE", 600)
    monkeypatch.setattr(mover, "MEMORY_SECONDS", (0.02, 0.02))
    with RedisServer() as server:
        app = App("short", server.url, history=history_url, hot=6000)

        @app.task
        async def double(n: int) -> int:
            return 2 * n

        async with app.worker():
            run = await double.spawn(2)
            await run.result()
            assert await keys(app, "s:*")
            redis = server.client()
            redis.config_set("maxmemory", redis.info("memory")["used_memory"] * 3 // 2)
            await all_moved(app)
            assert await run.result() == 4
