"""Listings, tags and usage are the same wherever the runs are."""

import asyncio
from collections import Counter
from contextlib import aclosing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import msgpack
import pytest
from sqlalchemy import Engine, event

from perdure import Actor, Unavailable, Usage, current_step, handler, step, tag, wait_signal
from perdure_actors.client.listing import Filter, statuses
from perdure_streams.errors import HistoryUnavailable
from perdure_streams.history import mover
from perdure_streams.history.rows import Mark
from perdure_streams.protocol.search import END_OF_TIME
from perdure_streams.store.admin.retention import RetentionSweep
from perdure_streams.store.operations import moving, searching
from tests.support.history import all_moved, keys, rows
from tests.support.processes import phase


@step
async def spend(tokens: int) -> None:
    current_step().usage(tokens, 1, 0.25)


def declare(app):
    @app.task
    async def job(n: int, how: str = "done") -> int:
        await spend(n)
        if how == "fail":
            raise ValueError(n)
        if how == "wait":
            await wait_signal("go")
        return n

    @app.task
    async def family(size: int) -> None:
        await asyncio.gather(*(job(n) for n in range(size)))
        await job.options(detach=True).spawn(0, "wait")

    return job, family


async def ids(app, **filters):
    return [run.id async for run in app.runs(**filters)]


@contextmanager
def no_mover(app):
    hook = app.worker_hooks.pop(0)
    yield
    app.worker_hooks.insert(0, hook)


async def file_without_moving(store):
    """Leave everything that is quiet in both stores, as a mover does that dies at that point."""
    for partition in range(store.partitions):
        while await moving.enrol(store, partition):
            pass
        await store.history.open()
        turn = await moving.begin_turn(store, partition, 0)
        await store.history.call(lambda database, turn=turn: database.write(turn))
        await moving.give_up_turn(store, turn)


async def test_every_filter_finds_runs_of_both_stores_once_and_newest_first(app, monkeypatch):
    monkeypatch.setattr(searching, "PAGE", 16)
    job, _ = declare(app)
    started = []

    async def start(numbers):
        runs = []
        for n in numbers:
            how = "fail" if n % 7 == 0 else "wait" if n % 11 == 0 else "done"
            tags = {"order": str(n), "odd": str(n % 2)}
            call = job.options(project=f"p{n % 3}", session=f"s{n % 5}", tags=tags)
            runs.append(
                (await call.spawn(n, how), {"fail": "failed", "wait": "waiting"}.get(how, how))
            )
        for run, wanted in runs:
            await phase(run, wanted)
        started.extend([await run.status() for run, _ in runs])

    async with app:
        async with app.worker():
            await start(range(80))
            await all_moved(app)
        with no_mover(app):
            async with app.worker():
                await start(range(80, 90))
            await file_without_moving(app.client.store)
            async with app.worker():
                await start(range(90, 100))
        assert 80 <= (await rows(app))["runs"] < 90
        early, late = started[20].created, started[95].created
        for filters, test in [
            ({}, lambda s: True),
            ({"name": "job", "phase": "done"}, lambda s: s.phase == "done"),
            ({"name": "other"}, lambda s: False),
            ({"phase": "waiting"}, lambda s: s.phase == "waiting"),
            (
                {"phase": "failed", "project": "p1"},
                lambda s: (s.phase, s.project) == ("failed", "p1"),
            ),
            ({"session": "s2"}, lambda s: s.session == "s2"),
            ({"tags": {"odd": "1"}, "session": "s2"}, lambda s: int(s.tags["order"]) % 10 == 7),
            ({"tags": {"odd": "1", "order": "13"}}, lambda s: s is started[13]),
            ({"tags": {"odd": "0", "order": "13"}}, lambda s: False),
            ({"since": early, "until": late}, lambda s: s in started[20:95]),
        ]:
            assert await ids(app, **filters) == [s.id for s in started[::-1] if test(s)], filters

        paged, before = [], END_OF_TIME
        for _ in range(4):
            async with aclosing(statuses(app.client.store, Filter(), before)) as matches:
                page = [await anext(matches) for _ in range(25)]
            paged, before = paged + [status for _, status in page], page[-1][0]
        assert paged == started[::-1]

        def spent(some):
            return Usage(sum(s.usage.input_tokens for s in some), len(some), len(some) / 4)

        assert await app.usage() == {f"p{n}": spent(started[n::3]) for n in range(3)}
        assert await app.usage("name", since=early, until=late) == {"job": spent(started[20:95])}
        assert await app.usage("name", "p1", until=late) == {"job": spent(started[1:95:3])}
        days = {str(s.created.date()) for s in started}
        by_day = {day: spent([s for s in started if str(s.created.date()) == day]) for day in days}
        assert await app.usage("day") == await app.usage("day", since=started[0].created) == by_day
        assert await app.usage(since=datetime.now(UTC) + timedelta(minutes=1)) == {}


async def test_a_page_takes_a_few_queries_and_unfinished_runs_none(app, monkeypatch):
    _, family = declare(app)
    async with app:
        async with app.worker():
            parent = await family.options(project="acme").spawn(70)
            await parent.result()
            children = (await parent.status()).children
            await phase(app.get_run(children[-1]), "waiting")
            await all_moved(app)
        history, queries = app.client.store.history, []
        engine = await history.call(lambda database: database.engine)
        event.listen(engine, "before_cursor_execute", lambda *args: queries.append(args[2]))
        assert await ids(app, parent=parent.id) == children[::-1]
        assert await ids(app, parent=parent.id, phase="done") == children[-2::-1]
        assert len(await ids(app)) == 72
        assert 0 < len(queries) < 30

        async def down(_):
            raise HistoryUnavailable("It is down.")

        monkeypatch.setattr(history, "call", down)
        for more in ({}, {"project": "acme"}, {"parent": parent.id}):
            assert await ids(app, phase="waiting", **more) == children[-1:]
        with pytest.raises(Unavailable):
            await ids(app)
        with pytest.raises(Unavailable):
            await app.usage()


async def test_runs_count_once_while_they_move_and_are_restored(app, monkeypatch):
    monkeypatch.setattr(searching, "FIRST_PAGE", 4)
    monkeypatch.setattr(searching, "PAGE", 4)
    job, _ = declare(app)
    async with app.worker():
        runs = [await job.options(tags={"kind": "a"}).spawn(10) for _ in range(12)]
        await asyncio.gather(*(run.result() for run in runs))

        async def restore_each():
            for run in runs * 3:
                await run.cancel()  # which needs its record, and changes nothing

        restoring = asyncio.create_task(restore_each())
        while not restoring.done():
            assert await ids(app, tags={"kind": "a"}) == [run.id for run in runs[::-1]]
            assert await app.usage() == {None: Usage(120, 12, 3.0)}
        await restoring


async def test_tags_and_usage_follow_a_resume_and_go_with_a_delete(app):
    tries = []

    @step
    async def flaky() -> int:
        tries.append(1)
        return len(tries)

    @app.actor
    class Order(Actor):
        @handler
        async def pay(self) -> None:
            await spend(5)
            tag(attempt=str(attempt := await flaky()))
            assert attempt > 1

    async with app.worker():
        run = await Order.ref("1").pay.options(project="acme", tags={"order": "1"}).send()
        await phase(run, "failed")
        await all_moved(app)
        assert await ids(app, tags={"order": "1", "attempt": "1"}) == [run.id]
        assert await keys(app, "it:*") == []
        await run.resume(fresh=True)
        await run.result()
        await all_moved(app)
        assert (await run.status()).tags == {"order": "1", "attempt": "2"}
        assert await ids(app, tags={"attempt": "1"}) == await ids(app, phase="failed") == []
        assert await ids(app, tags={"attempt": "2"}) == [run.id]
        assert await app.usage() == {"acme": Usage(10, 2, 0.5)}
        assert (await rows(app))["tags"] == 2
        assert [key async for key in app.actors(Order)] == ["1"]
        assert [key async for key in app.actors(Order, project="acme")] == ["1"]
        assert [key async for key in app.actors(Order, "2", project="acme")] == []
        await app.delete(Order, "1")
        assert await rows(app) == await app.usage() == {}
        assert await keys(app, "i*:*") == []


async def test_usage_of_whole_days_and_of_their_parts_adds_up(app):
    job, _ = declare(app)
    async with app.worker():
        run = await job.options(project="acme").spawn(1)
        await run.result()
        await all_moved(app)
    start, hours = datetime(2020, 3, 1, tzinfo=UTC), range(0, 96, 5)
    async with app:
        store = app.client.store
        partition = store.partition_of(run.id)
        model = (await store.history.call(lambda db: db.runs(Mark(0, 0), [run.id])))[run.id]

        def at(hour):
            created = int(start.timestamp() + 3600 * hour) * 10**6
            record = msgpack.packb(model.fields | {"created": created, "own_in": 2**hour % 999983})
            return replace(model, id=f"h{hour}", record=record)

        turn = await moving.begin_turn(store, partition, moving.ONLY_ORDERS)
        await store.history.call(lambda db: db.write(turn._replace(runs=[*map(at, hours)])))
        await moving.end_turn(store, turn, [], [])
        for low, high in [(0, 96), (5, 75), (6, 76), (24, 48), (20, 30), (26, 41), (-50, 49)]:
            since, until = (start + timedelta(hours=hour) for hour in (low, high))
            expected = Counter()
            for hour in hours:
                if low <= hour < high:
                    expected[f"2020-03-0{1 + hour // 24}"] += 2**hour % 999983
            days = await app.usage("day", "acme", since, until)
            assert {day: spent.input_tokens for day, spent in days.items()} == expected
            assert await app.usage("day", "other", since, until) == {}


async def test_tags_and_usage_go_with_retention(app):
    job, _ = declare(app)
    async with app.worker():
        store = app.client.store
        await job.options(tags={"order": "1"})(1)
        await all_moved(app)
        assert {"tags", "usage"} <= (await rows(app)).keys()
        for partition in range(store.partitions):
            await RetentionSweep(store, partition, 0).run(0)
        await all_moved(app)
        assert await rows(app) == await app.usage() == {}
        assert await keys(app, "i*:*") == []


async def test_a_row_whose_delete_is_pending_is_not_found(app, monkeypatch):
    job, _ = declare(app)
    call = job.options(id="same", tags={"a": "b"})
    async with app:
        async with app.worker():
            await call(5)
            await all_moved(app)
        with no_mover(app):

            async def busy(*_):
                raise HistoryUnavailable("It is down.")

            monkeypatch.setattr(mover, "take_turn", busy)
            with pytest.raises(Unavailable):
                await app.get_run("same").delete()
            assert (await rows(app))["runs"] == 1
            assert await ids(app) == await ids(app, tags={"a": "b"}) == []
            assert await app.usage() == {}
            async with app.worker():
                await call(7)
            assert await ids(app) == ["same"]
            assert await app.usage() == {None: Usage(7, 1, 0.25)}


@pytest.mark.parametrize("history_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("where", "index"),
    [
        ({"phase": "failed", "project": "a"}, "phase"),
        ({"phase": "failed"}, "phase"),
        ({"project": "a"}, "project"),
        ({"session": "a", "name": "job"}, "session"),
        ({"name": "job"}, "name"),
        ({}, "time"),
    ],
)
async def test_sqlite_walks_the_index_that_was_chosen_for_a_search(app, where, index):
    plans = []

    def explain(connection, cursor, statement, parameters, *_):
        if statement.startswith("SELECT perdure_runs.created, perdure_runs.id"):
            plan = cursor.connection.execute("EXPLAIN QUERY PLAN " + statement, parameters)
            plans.append(plan.fetchone()[-1])

    @app.task
    async def job() -> None: ...

    async with app.worker():
        await job()
        await all_moved(app)
        event.listen(Engine, "before_cursor_execute", explain)
        try:
            [run async for run in app.runs(**where)]
        finally:
            event.remove(Engine, "before_cursor_execute", explain)
    assert plans
    assert all(f"perdure_runs_by_{index} " in plan for plan in plans), plans
