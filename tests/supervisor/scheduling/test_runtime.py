"""Schedules that are made at run time."""

import asyncio
import secrets
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    ConfigError,
    Conflict,
    InvalidArguments,
    LimitExceeded,
    ScheduleNotFound,
    handler,
    scheduled_at,
    step,
    wait_signal,
)
from perdure.lowlevel import Reader
from perdure.ops.archive import export_app, import_app
from perdure.testing import env
from perdure_actors.client import reminders
from perdure_supervisor.scheduling.runtime import RuntimeSchedules
from tests.supervisor.deployments import Deployment, has_declared, ticks
from tests.support.processes import phase, until
from tests.support.stored import in_redis, noise, places_with, readable

SECONDLY, YEARLY = "* * * * * *", "@yearly"


@pytest.fixture
def code(app, log):
    return Deployment(app, log)


async def ids(app, *args, **kwargs):
    return [info.id for info in await app.schedules(*args, **kwargs)]


async def test_bad_input_is_refused(code):
    app, job = code.app, code.job
    async with app:
        for id in "", None, 7:
            with pytest.raises(InvalidArguments, match="id of a schedule"):
                await app.set_schedule(id, job, YEARLY, ("a",))
        for bad in {"cron": "61 * * * *"}, {"tz": "Mars"}, {"overlap": "no"}, {"id": "x" * 1001}:
            with pytest.raises(ConfigError):
                await app.set_schedule(**{"id": "s", "cron": YEARLY} | bad, call=job, args=("a",))
        with pytest.raises(InvalidArguments):
            await app.set_schedule("s", job, YEARLY)
        with pytest.raises(LimitExceeded, match=r"The schedule s is .* 256 KiB"):
            await app.set_schedule("s", job, YEARLY, (noise(300_000),))
        for act in app.pause_schedule, app.resume_schedule, app.trigger_schedule:
            with pytest.raises(ScheduleNotFound, match="no schedule s"):
                await act("s")
        for bad in {"limit": -1}, {"limit": "1"}, {"after": None}, {"project": ""}:
            with pytest.raises(InvalidArguments):
                await app.schedules(**bad)
        assert await app.delete_schedule("s") is False and not await app.schedules()


async def test_it_remembers_its_ten_latest_runs(code, log):
    app = code.app
    async with env(app) as t:
        await app.set_schedule("s", code.job, "30 1 * * *", ("a",), catch_up="all")
        await t.advance(timedelta(days=12))
        triggered = await app.trigger_schedule("s")
        (info,) = await app.schedules()
    assert info.last_run == triggered.id
    newest_first = [f"s@{tick:%Y-%m-%dT%H:%M:%SZ}" for tick in ticks(log, "a")[11:2:-1]]
    assert list(info.earlier_runs) == newest_first


async def test_it_ticks_until_it_is_paused_changed_or_deleted(code, log):
    app = code.app
    async with env(app) as t:
        await app.set_schedule("s", code.job, "30 1 * * *", ("a",), catch_up="all")
        await t.advance(timedelta(days=2))
        await app.pause_schedule("s")
        await app.set_schedule("s", code.job, "30 1 * * *", ("b",), catch_up="all")
        (info,) = await app.schedules()
        assert (info.paused, info.next_tick, info.declared) == (True, None, False)
        assert info.last_run == f"s@{ticks(log, 'a')[-1]:%Y-%m-%dT%H:%M:%SZ}"
        await t.advance(timedelta(days=3))
        await app.resume_schedule("s")
        await t.advance(timedelta(days=1))
        await app.set_schedule("s", code.job, "0 9 * * *", ("c",), tz="Asia/Kolkata")
        await t.advance(timedelta(days=1))
        assert await app.delete_schedule("s") is True
        await t.advance(timedelta(days=2))
    expected = [("a", 1), ("a", 1), ("b", 1), ("c", 3)]
    assert [(name, tick.hour) for name, tick in log] == expected


@pytest.mark.parametrize(
    ("overlap", "phases"),
    [
        ("skip", ["done"]),
        ("queue", ["done", "waiting"]),
        ("cancel", ["cancelled", "waiting"]),
        ("allow", ["done", "waiting"]),
    ],
)
async def test_a_trigger_follows_overlap_even_while_paused(code, log, overlap, phases):
    app = code.app
    async with app.worker():
        await app.set_schedule("s", code.job, YEARLY, ("a", True), overlap=overlap)
        await app.pause_schedule("s")
        await phase(first := await app.trigger_schedule("s"), "waiting")
        assert (await app.trigger_schedule("s") is not None) == (overlap == "allow")
        if overlap != "cancel":
            await first.signal("go")

        async def reached():
            return [(await run.status()).phase async for run in app.runs()][::-1] == phases

        await until(reached)
    assert len(set(ticks(log, "a"))) == len(phases)


@pytest.mark.parametrize(("catch_up", "count"), [("none", 0), ("latest", 1), ("all", 40)])
@pytest.mark.parametrize("overlap", ["skip", "allow"])
async def test_missed_ticks_follow_catch_up(code, log, monkeypatch, overlap, catch_up, count):
    app, read = code.app, reminders.Reminders.read

    async def long_ago(self, id):
        reminder = await read(self, id)
        reminder.now -= 40 * 86_400_000
        return reminder

    async def caught_up():
        return (await app.schedules())[0].next_tick > datetime.now(UTC) and len(log) == count

    cron = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"
    async with app:
        with monkeypatch.context() as past:
            past.setattr(reminders.Reminders, "read", long_ago)
            await app.set_schedule("s", code.job, cron, ("a",), "UTC", overlap, catch_up)
        async with app.worker():
            await until(caught_up)
            assert len([run async for run in app.runs()]) == count
    assert {b - a for a, b in pairwise(sorted(ticks(log, "a")))} <= {timedelta(days=1)}


async def test_a_tick_that_is_overtaken_by_a_delete_starts_nothing(code, monkeypatch):
    app, write, overtaken = code.app, reminders.Reminder.write, []

    async def late(self, *args):
        await app.delete_schedule("s")
        overtaken.append(await write(self, *args))
        return overtaken[-1]

    async with app:
        await app.set_schedule("s", code.job, YEARLY, ("a",))
        monkeypatch.setattr(reminders.Reminder, "write", late)
        with pytest.raises(ScheduleNotFound):
            await app.trigger_schedule("s")
        assert overtaken == [False] and not [run async for run in app.runs()]


async def test_a_tick_that_fails_is_tried_again(code, log, monkeypatch):
    tick, failures = RuntimeSchedules.tick, [ValueError("once")]

    async def flaky(self, id):
        if failures:
            raise failures.pop()
        await tick(self, id)

    monkeypatch.setattr(RuntimeSchedules, "tick", flaky)
    async with env(code.app) as t:
        await code.app.set_schedule("s", code.job, "@hourly", ("a",))
        await t.advance(timedelta(minutes=62))
    assert log and not failures


async def test_a_handler_sets_one_for_its_project_and_replay_repeats_nothing(code, log, server):
    app = code.app

    @app.actor
    class Clock(Actor):
        @handler
        async def tick(self, text: str) -> datetime | None:
            return scheduled_at()

    @step
    async def in_a_step() -> None:
        await app.set_schedule("by step", code.job, YEARLY, ("a",))

    @app.task
    async def sign_up() -> list[str]:
        await app.set_schedule("s", Clock.ref("c").tick, YEARLY, ("private",))
        await app.set_schedule("theirs", code.job.options(project="other"), YEARLY, ("a",))
        await in_a_step()
        await app.pause_schedule("s")
        run = await app.trigger_schedule("s")
        with pytest.raises(ScheduleNotFound):
            await app.resume_schedule("missing")
        listed = await ids(app, "acme")
        await wait_signal("go")
        return [run.id, *listed]

    async with app.worker():
        parent = await sign_up.options(project="acme", budget=Budget(tokens=1)).spawn()
        await until(lambda: waits_for_go(parent))
        (run,) = [run async for run in app.runs(name="Clock.tick")]
        assert await run.result() is not None
        status = await run.status()
        assert (status.project, status.parent) == ("acme", None)
        assert not (await parent.status()).children and await ids(app, "other") == ["theirs"]
        with pytest.raises(Conflict, match="same project"):
            await app.set_schedule("s", code.job, YEARLY, ("a",))
        await app.delete_schedule("s")
        await run.delete()
    async with app.worker():
        await parent.signal("go")
        assert await parent.result() == [run.id, "by step", "s"]
        assert await ids(app) == ["by step", "theirs"]
        assert not await readable(server, app, "private")


async def waits_for_go(run):
    return "go" in ((await run.status()).waiting_for or "")


async def test_a_repeated_trigger_step_starts_one_run(code):
    async with code.app as app:
        await app.set_schedule("s", code.job, YEARLY, ("a",), overlap="allow")
        schedules = RuntimeSchedules(Reader.of(app.registry))
        started = await asyncio.gather(*(schedules.trigger("s", key) for key in "abab"))
        assert started[:2] == started[2:]
        assert sorted([run.id async for run in app.runs()]) == sorted(started[:2])


async def test_deploys_leave_them_alone_and_no_collision_is_silent(app, log, caplog):
    old, new = Deployment(app, log), Deployment(app, log)
    old.app.schedule(old.job, "@daily", args=("",), id="declared")
    new.app.schedule(new.job, "@weekly", args=("",), id="taken")
    async with old.app:
        with pytest.raises(Conflict, match="declared in the app's code"):
            await old.app.set_schedule("declared", old.job, YEARLY, ("a",))
        await old.app.set_schedule("taken", old.job, YEARLY, ("a",))
    async with old.app.worker() as worker, new.app:
        await until(lambda: has_declared(old.app, worker))
        with pytest.raises(Conflict, match="declared in the app's code"):
            await new.app.set_schedule("declared", new.job, YEARLY, ("a",))
        for act in new.app.pause_schedule, new.app.trigger_schedule, new.app.delete_schedule:
            with pytest.raises(Conflict, match="declared in the app's code"):
                await act("declared")
    async with new.app.worker() as worker:
        await until(lambda: has_declared(new.app, worker))
        listed = [(each.id, each.cron, each.declared) for each in await new.app.schedules()]
        assert listed == [("taken", YEARLY, False), ("taken (declared)", "@weekly", True)]
        assert "Both run" in caplog.text and await new.app.delete_schedule("taken")


async def test_they_are_listed_in_pages_and_counted(code, monkeypatch):
    monkeypatch.setattr(reminders, "PAGE", 3)
    app, names = code.app, ["!a", "(b", "+", "-", "c~d", "e f", "zz", "é", "😀"]
    app.schedule(code.job.options(project="odd"), YEARLY, args=("",), id="d")
    async with app.worker() as worker:
        await until(lambda: has_declared(app, worker))
        for at, id in enumerate(names):
            job = code.job.options(project="odd" if at % 2 else None)
            await app.set_schedule(id, job, YEARLY, ("a",))
        await app.pause_schedule("+")
        paged = []
        while page := await ids(app, after=paged[-1] if paged else "", limit=4):
            assert len(page) <= 4
            paged += page
        assert paged == await ids(app) == sorted([*names, "d"])
        assert await ids(app, "odd") == sorted([*names[1::2], "d"])
        assert await ids(app, limit=0) == []
        metrics = await app.metrics()
    for state, count in ("active", 8), ("paused", 1), ("declared", 1):
        assert f'perdure_fleet_schedules{{app="{app.name}",state="{state}"}} {count}' in metrics


async def test_arguments_are_sealed_and_nothing_is_left_after_a_delete(code, server):
    async with code.app as app:
        await app.set_schedule("nightly", code.job.options(project="p"), YEARLY, ("private",))
        await app.pause_schedule("nightly")
        assert not places_with(in_redis(server, app), "private")
        assert await readable(server, app, "private") == ["m:nightly"]
        await app.delete_schedule("nightly")
        assert not await readable(server, app, "private", "nightly")


async def test_they_survive_export_and_import(code, log, server, tmp_path, monkeypatch):
    async with code.app as app:
        await app.set_schedule("s", code.job.options(project="p"), SECONDLY, ("a",))
        await app.set_schedule("paused", code.job, SECONDLY, ("b",))
        await app.pause_schedule("paused")
        before = await app.schedules()
    await export_app(code.app, tmp_path / "backup")
    monkeypatch.setenv("PERDURE_PARTITIONS", "3")
    copy = Deployment(App("t" + secrets.token_hex(4), server.url), log)
    await import_app(copy.app, tmp_path / "backup")
    async with copy.app as app:
        assert await app.schedules() == before and await ids(app, "p") == ["s"]
        async with app.worker():
            await until(lambda: log)
    assert not ticks(log, "b")


def test_the_blocking_client(code):
    with code.app.blocking() as client:
        client.set_schedule("s", code.job, YEARLY, args=("a",))
        client.pause_schedule("s")
        assert client.trigger_schedule("s").status().phase == "queued"
        client.resume_schedule("s")
        assert [info.paused for info in client.schedules()] == [False]
        assert client.delete_schedule("s")


async def test_each_tick_starts_one_run_though_a_worker_is_killed(fleet):
    module = fleet.deploy("""
        @app.task
        async def job() -> None: ...
    """)
    first, _ = fleet.start(), fleet.start()

    async def started(count):
        runs = sorted([run.id async for run in app.runs()])
        return runs if len(runs) >= count else None

    async with module.app as app:
        await app.set_schedule("s", module.job, SECONDLY, overlap="allow", catch_up="all")
        await until(lambda: started(1))
        first.crash()
        times = [datetime.fromisoformat(id[2:]) for id in await until(lambda: started(3))]
    assert {b - a for a, b in pairwise(times)} == {timedelta(seconds=1)}
