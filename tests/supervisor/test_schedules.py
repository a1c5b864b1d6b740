import asyncio
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise, takewhile
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    ConfigError,
    InvalidArguments,
    Supervisor,
    Unavailable,
    current_step,
    handler,
    scheduled_at,
    step,
    wait_signal,
)
from perdure.testing import env
from perdure_actors.errors import Incurable
from perdure_streams.store import reading
from perdure_supervisor import timetable, watching
from perdure_supervisor.cron import Cron
from tests.support.processes import phase, until

SECONDLY = "* * * * * *"
DAY = 86_400_000


def at(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize("cron", ["30 1 * * *", "30 2 * * *", "15 30 1 * * *", "0 30 2 * * *"])
@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Berlin", "Australia/Lord_Howe"])
def test_a_daily_time_ticks_once_a_day_across_both_clock_changes(cron, zone):
    time, days = at("2027-01-01T12:00Z"), Counter()
    for _ in range(365):
        time = next(Cron(cron, zone).after(time))
        days[datetime.fromtimestamp(time / 1000, ZoneInfo(zone)).date()] += 1
    assert set(days.values()) == {1} and max(days) - min(days) == timedelta(days=364)


def test_ticks_do_not_depend_on_where_the_search_starts():
    numbers = random.Random(19)
    for _ in range(100):
        fields = numbers.choice(["30 1 * * *", "*/20 * * * *", "0,30 1-2 * * *", "5,9 0 */2 * * *"])
        cron = Cron(fields, "America/New_York")
        change = at(numbers.choice(["2027-03-14T07:00Z", "2027-11-07T06:00Z"]))
        since, end = sorted(change + numbers.randint(-DAY // 8, DAY // 8) for _ in range(2))
        ticks = list(takewhile(lambda t: t < change + 2 * DAY, cron.after(change - 2 * DAY)))  # noqa: B023
        assert next(cron.after(since)) == min(t for t in ticks if t > since)
        assert cron.latest(since, end, 3) == [t for t in ticks if since <= t <= end][-3:]


def test_a_long_outage_is_not_walked_through():
    now = at("2027-01-01T00:00Z")
    assert Cron(SECONDLY, "UTC").latest(0, now, 2) == [now - 1000, now]
    assert list(islice(Cron("@daily", "UTC").after(now), 1)) == [now + DAY]


def test_bad_declarations_are_refused(app):
    @app.task
    async def job(n: int = 0) -> None: ...

    @App("other").task
    async def foreign() -> None: ...

    for cron in "61 * * * *", "* * *", "0 0 30 2 *", "", None:
        with pytest.raises(ConfigError, match="cron expression"):
            app.schedule(job, cron)
    for tz in "Mars/Olympus", "", "../UTC", "America", None:
        with pytest.raises(ConfigError, match="time zone"):
            app.schedule(job, "@daily", tz=tz)
    for options in {"overlap": "no"}, {"catch_up": True}, {"args": "text"}:
        with pytest.raises(ConfigError):
            app.schedule(job, "@daily", **options)
    for call in print, foreign, job.options(id="mine"):
        with pytest.raises(ConfigError):
            app.schedule(call, "@daily")
        with pytest.raises(ConfigError):
            app.service(call)
    with pytest.raises(InvalidArguments):
        app.schedule(job, "@daily", args=("one",))
    app.schedule(job, "@daily", tz=ZoneInfo("Asia/Tokyo"))
    with pytest.raises(ConfigError, match="already"):
        app.schedule(job, "@hourly")


class Deployment:
    """One version of an app's code."""

    def __init__(self, app, log):
        self.app = App(app.name, app.url)

        @step
        async def note(line: tuple[str, datetime | None]) -> None:
            log.append(line)

        @self.app.task
        async def job(name: str, waits: bool = False) -> None:
            await note((name, scheduled_at()))
            if waits:
                await wait_signal("go")

        self.job = job


def ticks(log, name):
    return [tick for who, tick in log if who == name]


async def test_one_run_a_tick_across_workers_for_tasks_and_handlers(app, log):
    code = Deployment(app, log)
    app = code.app

    @app.actor
    class Clock(Actor):
        ticks: list[datetime] = []

        @handler
        async def tick(self, tags: set[str]) -> None:
            self.ticks.append(scheduled_at())

    job = code.job.options(project="p", budget=Budget(tokens=5))
    app.schedule(job, SECONDLY, args=("a",), overlap="allow", catch_up="all")
    app.schedule(Clock.ref("c").tick, SECONDLY, args=({"x"},), tz="Asia/Kolkata")
    async with app.worker(), app.worker(), app.worker():
        await until(lambda: len(log) >= 2)
        await until(lambda: state_ticks(app, Clock))
        clock, job = await app.schedules()
        assert (await app.get_run(job.last_run).status()).project == "p"
    assert {b - a for a, b in pairwise(sorted(ticks(log, "a")))} == {timedelta(seconds=1)}
    assert (clock.id, clock.call, clock.key) == ("Clock.tick/c", "Clock.tick", "c")
    assert job.next_tick > job.last_tick and job.cron == SECONDLY


async def state_ticks(app, cls):
    return (await app.state(cls, "c")).ticks


async def test_overlap(app, log):
    code = Deployment(app, log)
    for overlap in "skip", "queue", "cancel", "allow":
        options = {"id": overlap, "overlap": overlap, "catch_up": "all"}
        code.app.schedule(code.job, SECONDLY, args=(overlap, True), **options)

    def first(name):
        return code.app.get_run(f"{name}@{min(ticks(log, name)):%Y-%m-%dT%H:%M:%SZ}")

    async with code.app.worker():
        await until(lambda: len(ticks(log, "allow")) >= 2 and len(ticks(log, "cancel")) >= 2)
        assert len(ticks(log, "skip")) == len(ticks(log, "queue")) == 1
        assert (await first("cancel").status()).phase == "cancelled"
        for name in "skip", "queue":
            await first(name).signal("go")
        await until(lambda: len(ticks(log, "skip")) == len(ticks(log, "queue")) == 2)
    gaps = {name: ticks(log, name)[1] - ticks(log, name)[0] for name in ("skip", "queue")}
    assert gaps["skip"] > gaps["queue"] == timedelta(seconds=1)


async def test_missed_ticks_follow_catch_up(app, log, monkeypatch):
    code = Deployment(app, log)
    # Twice a day, and never within hours of now.
    hour = datetime.now(UTC).hour
    cron = f"0 {(hour + 3) % 24},{(hour + 15) % 24} * * *"
    for policy in "none", "latest", "all":
        code.app.schedule(code.job, cron, args=(policy,), id=policy, catch_up=policy)
    async with code.app:
        # The last worker before the outage ran two days ago.
        with monkeypatch.context() as past:
            clock = timetable.clock
            past.setattr(timetable, "clock", lambda: clock() - 2 * DAY)
            past.setattr(timetable.Timetable, "set_alarm", lambda self, due: None)
            async with code.app.worker():
                await until(code.app.schedules)
        async with code.app.worker():
            await until(lambda: len(ticks(log, "all")) == 4 and ticks(log, "latest"))
            listed = {info.id: info for info in await code.app.schedules()}
    missed = ticks(log, "all")
    assert {b - a for a, b in pairwise(missed)} == {timedelta(hours=12)}
    assert ticks(log, "latest") == missed[-1:] and listed["none"].last_tick is None
    assert listed["none"].next_tick == missed[-1] + timedelta(hours=12)


async def in_force(app, expected):
    async def reached():
        return {info.id: info.cron for info in await app.schedules()} == expected

    await until(reached, f"the schedules to be {expected}")


async def test_a_deploy_with_overlapping_and_partial_workers(app, log):
    old, new, partial = (Deployment(app, log) for _ in range(3))
    old.app.schedule(old.job, "@daily", args=("",), id="changed")
    old.app.schedule(old.job, "@daily", args=("",), id="removed")
    new.app.schedule(new.job, "@weekly", args=("",), id="changed")
    before, during = {"changed": "@daily"}, {"changed": "@weekly"}
    removed, stop = {"removed": "@daily"}, asyncio.Event()

    async def serve(code):
        async with code.app.worker():
            await stop.wait()

    async with app:
        async with old.app.worker(), partial.app.worker():
            await in_force(app, before | removed)
            serving = asyncio.create_task(serve(new))
            await in_force(app, during | removed)
            async with old.app.worker() as late:
                await until(lambda: has_declared(app, late))
                await in_force(app, during | removed)
        await in_force(app, during)
        stop.set()
        await serving
        async with partial.app.worker():
            await in_force(app, {})
        async with old.app.worker():
            await in_force(app, before | removed)


async def has_declared(app, worker):
    return worker.id in (await app.state(timetable.Timetable, timetable.KEY)).workers


async def test_a_service_is_kept_running(app, log):
    @step
    async def note(line: str) -> None:
        log.append(line)
        if log == ["paid", "try"]:
            raise ValueError

    @app.task
    async def root() -> None:
        await note("paid")
        await note("try")
        if await wait_signal("end", bool):
            raise Incurable

    async def current(expected):
        async def reached():
            return [(info.run_id, info.restarts) for info in await app.services()] == [expected]

        await until(reached, str(expected))
        run = app.get_run(expected[0])
        await phase(run, "waiting")
        return run

    async def given_up():
        return (await app.state(timetable.Timetable, timetable.KEY)).services["main"].incurable

    app.service(root, id="main")
    async with app.worker(), app.worker():
        await (await current(("main", 1))).cancel()
        await (await current(("main", 2))).signal("end", False)
        assert log == ["paid", "try", "try"]
        await (await current(("main@2", 3))).delete()
        await (await current(("main@3", 4))).signal("end", True)
        await until(given_up)
        with pytest.raises(ConfigError, match="before the worker starts"):
            app.service(root, id="late")


async def test_a_service_follows_the_code(app, log):
    def version(*names):
        code = Deployment(app, log)

        @code.app.task
        async def root(names: list[str]) -> None:
            async with Supervisor() as sup:
                for name in names:
                    await sup.options(kind="permanent").spawn(code.job, name, True)

        if names:
            code.app.service(root, list(names))
        return code.app

    async with app:
        for _ in range(2):
            async with version("a").worker() as worker:
                await until(lambda: has_declared(app, worker))
                await until(lambda: log)
        async with version("b").worker():
            await until(lambda: ticks(log, "b"))
            (child,) = (await app.get_run("root").status()).children
            assert (await app.get_run(child).status()).phase == "cancelled"
        async with version().worker():
            await phase(app.get_run("root@2"), "cancelled")
            assert await app.services() == []
        async with version("b").worker():
            await phase(app.get_run("root@2"), "waiting")
    assert [name for name, _ in log] == ["a", "b"]


async def test_a_service_outlasts_the_loss_of_its_watcher(app, log):
    code = Deployment(app, log)
    code.app.service(code.job, "a", True)

    async def watchers():
        return [run async for run in code.app.runs(name="perdure.watch", phase="waiting")]

    async with code.app.worker():
        (watcher,) = await until(watchers)
        await watcher.delete()
        await code.app.get_run("job").signal("go")
        async with code.app.worker():
            await until(lambda: len(log) == 2)


async def test_a_schedule_follows_the_virtual_clock(app, log):
    code = Deployment(app, log)
    code.app.schedule(code.job, "30 1 * * *", args=("a",))
    async with env(code.app) as t:
        await t.advance(timedelta(days=3))
    assert [(tick.hour, tick.minute) for tick in ticks(log, "a")] == [(1, 30)] * 3


async def test_retention_leaves_no_tombstone_of_a_tick_or_a_services_later_run(app):
    app, ids = App(app.name, app.url, retention=0.05), {}

    @step
    async def note(name: str) -> None:
        ids.setdefault(name, []).append(current_step().run.id)

    @app.task
    async def job(name: str) -> None:
        await note(name)

    @app.actor
    class Clock(Actor):
        @handler
        async def tick(self) -> None:
            await note("handler")

    async def forgotten():
        runs = ids["task"][0], ids["handler"][0], "job@2"
        return not any([await reading.run_record(app.client.store, run_id) for run_id in runs])

    app.schedule(job, SECONDLY, args=("task",))
    app.schedule(Clock.ref("c").tick, SECONDLY)
    app.service(job, "service")
    async with app.worker():
        await until(lambda: len(ids) == 3 and "job@2" in ids["service"])
        await until(forgotten)


async def test_a_service_is_restarted_though_the_server_was_away_as_it_ended(app, monkeypatch):
    read = reading.run_record

    async def after_an_outage(*args, patient=False):
        if not patient:
            raise Unavailable("The server is away.")
        return await read(*args)

    @app.task
    async def brief() -> None: ...

    monkeypatch.setattr(watching, "reading", SimpleNamespace(run_record=after_an_outage))
    app.service(brief)
    async with env(app) as t:
        await t.advance(1)
        assert (await app.services())[0].restarts > 0
