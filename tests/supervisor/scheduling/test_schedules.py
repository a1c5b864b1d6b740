import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    ConfigError,
    InvalidArguments,
    current_step,
    handler,
    scheduled_at,
    step,
)
from perdure.testing import env
from perdure_streams.store.operations import reading
from perdure_supervisor.scheduling import scheduler
from tests.supervisor.deployments import Deployment, has_declared, ticks
from tests.support.processes import until

SECONDLY = "* * * * * *"
DAY = 86_400_000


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


async def test_a_schedule_with_the_longest_id_starts_runs(app, log):
    app = Deployment(app, log).app
    seen = asyncio.Event()

    @step
    async def note() -> None:
        seen.set()

    @app.task
    async def longest() -> None:
        await note()

    with pytest.raises(ConfigError, match="1,000 bytes"):
        app.schedule(longest, SECONDLY, id="x" * 1001)
    app.schedule(longest, SECONDLY, id="x" * 1000)
    async with app.worker():
        await until(seen.is_set)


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
            clock = scheduler.clock
            past.setattr(scheduler, "clock", lambda: clock() - 2 * DAY)
            past.setattr(scheduler.Scheduler, "set_alarm", lambda self, due: None)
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
