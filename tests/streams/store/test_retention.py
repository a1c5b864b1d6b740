import asyncio

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    Conflict,
    HistoryTrimmed,
    RunNotFound,
    continue_as_new,
    handler,
    wait_signal,
)
from perdure_streams.history.mover import settle
from perdure_streams.protocol.ids import user_of
from perdure_streams.store.admin.retention import RetentionSweep
from perdure_streams.store.operations import reading
from tests.streams.store.keys import data_keys
from tests.support.history import rows
from tests.support.processes import phase, until

PADDING = "some words to fill a stream " * 40


@pytest.fixture(autouse=True, params=[1, 4])
def partitions(request, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", str(request.param))


async def sweep(app, retention=0.0, passes=5, settled=True):
    """Passes with everything finished counted as old, enough for a tree a few runs deep."""
    store = app.client.store
    for _ in range(passes):
        await asyncio.gather(
            *(RetentionSweep(store, n, retention).run(0) for n in range(store.partitions))
        )
        await (settle(store) if settled else store.relay.emptied())


async def stored(app):
    """The keys in Redis that grow with its runs, and the history store's tables that have rows."""
    tables = await rows(app) if app.client.store.history.in_use else {}
    return await data_keys(app) | set(tables)


async def gone(run):
    try:
        await run.status()
    except RunNotFound:
        return True
    return False


async def listed(app, **where):
    return [run.id async for run in app.runs(**where)]


async def test_workers_remove_every_trace_of_finished_trees(app):
    app, results = App(app.name, app.url, retention=0.05), []

    @app.task
    async def leaf(n: int) -> int:
        if n % 2:
            raise ValueError(n)
        return n

    @app.task
    async def root(n: int) -> None:
        even, _ = await asyncio.gather(leaf(2 * n), leaf(2 * n + 1), return_exceptions=True)
        results.append(even)

    async def empty():
        return not await stored(app)

    async with app.worker():
        await asyncio.gather(*map(root.options(project="p", session="s").spawn, range(300)))
        await until(empty)
    assert set(results) == set(range(0, 600, 2))


async def test_what_is_young_or_live_stays(app):
    @app.task
    async def job(wait: bool) -> str:
        return await wait_signal("go", str) if wait else "done"

    async with app.worker():
        waiting = await asyncio.gather(*(job.spawn(True) for _ in range(300)))
        delayed, done = await job.options(delay=3600).spawn(False), await job.spawn(False)
        await done.result()
        await sweep(app, retention=3600)
        assert await done.result() == "done"
        await sweep(app)
        assert await gone(done)
        assert set(await listed(app)) == {run.id for run in (*waiting, delayed)}
        await waiting[0].signal("go", "went")
        assert await waiting[0].result() == "went"


async def test_a_given_id_stays_taken_until_it_is_deleted(app):
    calls = []

    @app.task
    async def charge(amount: int) -> None:
        calls.append(amount)

    async with app.worker():
        await charge.options(id="order-1", project="shop")(5)
        await sweep(app)
        run = await charge.options(id="order-1").spawn(5)
        assert ((await run.status()).phase, (await run.status()).ended) == ("done", None)
        assert await listed(app) == await listed(app, project="shop") == []
        assert await stored(app) == {"r:order-1", f"iu:{user_of('shop')}"}
        for read in (run.result, run.events().__anext__):
            with pytest.raises(RunNotFound, match="retention has removed"):
                await read()
        with pytest.raises(Conflict):
            await charge.options(id="order-1")(6)
        assert calls == [5]
        await run.delete()
        assert await stored(app) == set()
        await charge.options(id="order-1")(6)
        assert calls == [5, 6]


async def test_children_stay_while_an_ancestor_may_want_them(app):
    @app.task
    async def leaf(n: int) -> int:
        return n

    @app.task
    async def middle() -> None:
        await leaf.options(id="grandchild")(0)
        raise ValueError("might be resumed")

    @app.task
    async def root() -> int:
        children = [await leaf.options(id=f"leaf-{n}").spawn(n) for n in range(6)]
        await middle.options(id="middle").spawn()
        await wait_signal("go", None)
        return sum([await child.result() for child in children])

    async def all_ended():
        return len(await listed(app, phase="done")) == 7 and await listed(app, phase="failed")

    async with app.worker():
        run = await root.spawn()
        await until(all_ended)
        await sweep(app)
        assert len(await listed(app)) == 9
        await run.signal("go")
        assert await run.result() == 15
        await sweep(app)
        assert await listed(app) == []


async def test_a_budget_lasts_as_long_as_the_descendants_that_it_covers(app):
    @app.task
    async def leaf() -> None:
        await wait_signal("go", None)

    @app.task
    async def middle(name: str) -> None:
        await leaf.options(id=name).spawn()

    @app.task
    async def root(name: str) -> None:
        await middle(name)
        await leaf.options(id="another's").spawn()

    async with app.worker():
        await leaf.options(id="another's").spawn()
        covered = await root.options(budget=Budget(tokens=10)).spawn("covered")
        plain = await root.spawn("plain")
        await covered.result(), await plain.result()
        await sweep(app)
        assert await gone(plain)
        assert await covered.result() is None
        assert len(await listed(app, name="middle")) == 1
        await app.get_run("covered").signal("go")

        async def swept_away():
            await sweep(app)
            return await gone(covered)

        await until(swept_away)
        assert set(await listed(app)) == {"plain", "another's"}


def declare_log(app):
    @app.actor
    class Log(Actor):
        total: int = 0

        @handler
        async def add(self, n: int, padding: str = PADDING, wait: bool = False) -> int:
            if wait:
                await wait_signal("go", None)
            self.total += n
            return self.total

    return Log


async def trimmed(app, address):
    return (await reading.read(app.client.store, address, 0, 1)).trimmed


async def test_an_actor_loses_old_history_and_keeps_its_state_and_its_mail(app):
    Log = declare_log(app)
    log = Log.ref("a")
    async with app.worker():
        for n in range(40):
            await log.add.options(id=f"first-{n}")(1, PADDING + "!")
    async with app:
        # The snapshots taken on the way to the waiting run have mail behind them.
        ahead = [await log.add.send(1, PADDING + "!") for _ in range(40)]
        waiting = await log.add.send(100, wait=True)
        behind = [await log.add.send(1, PADDING + "!") for _ in range(40)]
    async with app.worker():
        await phase(waiting, "waiting")
        await sweep(app)
        assert await trimmed(app, "Log/a") >= 80
        assert await gone(ahead[-1])
        assert (await app.state(Log, "a")).total == 80
        with pytest.raises(HistoryTrimmed):
            await app.state(Log, "a", at=5)
    async with app.worker():
        await waiting.signal("go")
        assert await behind[-1].result() == 220
        await sweep(app)
    async with app.worker():
        assert await log.add(1) == 221
        await log.add.options(id="first-0").send(1, PADDING + "!")
        assert await log.add(0) == 221
        await app.delete(Log, "a")
        assert await stored(app) == set()


async def test_a_delayed_message_keeps_its_place_in_the_stream(app):
    Log = declare_log(app)
    async with app.worker():
        await Log.ref("a").add(1)
        delayed = await Log.ref("a").add.options(delay=3600).send(7)
        for _ in range(40):
            await Log.ref("a").add(1, PADDING + "!")
        await sweep(app)
        assert await trimmed(app, "Log/a") > 0
        assert (await anext(delayed.events())).data["n"] == 7


async def test_a_task_that_keeps_starting_again_sheds_generations_and_children(app):
    @app.task
    async def child(padding: str) -> None: ...

    @app.task
    async def forever(generation: int, padding: str) -> int:
        await child(padding)
        if generation < 30:
            continue_as_new(generation + 1, padding)
        return await wait_signal("go", int)

    async def arrived():
        return "signal" in ((await run.status()).waiting_for or "")

    async with app.worker():
        run = await forever.options(id="forever").spawn(0, PADDING)
        await until(arrived)
        await sweep(app)
        assert await trimmed(app, "/forever") > 0
        # One that was adopted in the very millisecond of the last start counts as current.
        assert len((await run.status()).children) == len(await listed(app, name="child")) in (1, 2)
    async with app.worker():
        await run.signal("go", 7)
        assert await run.result() == 7
        await sweep(app)
        assert await stored(app) == {"r:forever"}
