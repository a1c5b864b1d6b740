"""Nothing of an erased project can be decrypted from either store, and the rest stays."""

import asyncio
import secrets
import subprocess
import sys
from contextlib import suppress

import msgpack
import pytest

from perdure import (
    Actor,
    App,
    Budget,
    Erased,
    InvalidArguments,
    LimitExceeded,
    ProjectErasing,
    RunCancelled,
    current_step,
    handler,
    lock,
    require_approval,
    step,
    take_messages,
    wait_signal,
)
from perdure.ops.archive import export_app, import_app
from perdure.projects import erasing
from perdure.testing import env
from perdure_actors.replay import actor_log
from perdure_streams.store.admin.erasing import ProjectSweep
from perdure_streams.store.operations import erasing as operations
from perdure_streams.store.operations import expiry, reading
from tests.streams.store.test_retention import sweep
from tests.support.history import all_moved, keys, rows
from tests.support.processes import phase, until
from tests.support.servers import RedisServer
from tests.support.stored import noise, readable

on_sqlite = pytest.mark.parametrize("history_url", ["sqlite"], indirect=True)


@step
async def think(text: str) -> str:
    current_step().usage(input_tokens=3)
    return text


class Product:
    """A customer's values have the word `private`, and all else the word `kept`."""

    def __init__(self, app):
        self.app = app

        @app.task
        async def job(text: str, depth: int = 0) -> str:
            return await job(text, depth - 1) if depth else await think(text)

        @app.task
        async def ask(tool: str, text: str) -> None:
            await require_approval(tool, {"text": text}, scopes=("project",))

        @app.task
        async def hold(text: str) -> None:
            async with lock("door"):
                await wait_signal("go")

        @app.actor
        class Notes(Actor):
            lines: list[str] = []

            @handler
            async def add(self, text: str) -> None:
                self.lines.append(await think(text))

            @handler
            async def count(self, text: str, waits: bool = False) -> str:
                self.lines.append("kept count")
                if waits:
                    await wait_signal("go")
                return await think(text)

        self.job, self.ask, self.hold, self.Notes = job, ask, hold, Notes

    def add(self, key, project, **options):
        return self.Notes.ref(key).add.options(project=project, **options)

    def count(self, key, project, **options):
        return self.Notes.ref(key).count.options(project=project, **options)

    async def lines(self, key):
        return (await self.app.state(self.Notes, key)).lines

    async def use(self, project, word):
        """It leaves 10 runs, of which 3 are unfinished."""
        app, of = self.app, {"project": project, "session": f"{word} session"}
        await self.job.options(id=f"{word} id", tags={"a": word}, **of)(word, 2)
        await self.job.options(delay=3600, **of).spawn(word)
        await self.add(f"{word} key", project)(word)
        await self.count("shared", project)(word)
        for tool in "granted", "pending":
            run = await self.ask.options(**of).spawn(tool, word)
            (request,) = await until(lambda: app.approvals.pending(project))
            if tool == "granted":
                await app.approvals.grant(request.id, scope="project", by=word)
                await run.result()
        await phase(await self.hold.options(**of).spawn(word), "waiting")
        await app.set_schedule(f"{word} schedule", self.job.options(**of), "@yearly", (word,))
        await self.count("shared", project)(word)


@pytest.fixture
def product(app):
    return Product(app)


@pytest.fixture
def hot(server, seal_key):
    return Product(App("t" + secrets.token_hex(4), server.url))


async def left(server, app):
    """For where ids are private too. A worker's last claim names the actor that it got."""
    return set(await readable(server, app, "private")) - {"calls"}


async def erases_one_of_two(product, server, before_the_erase):
    app = product.app
    async with app.worker():
        await product.use("acme", "private")
        await product.use("other", "kept")
        await app.projects.set("acme", weight=2)
        await before_the_erase()
        assert await app.projects.erase("acme") == Erased(
            runs=10, actors=1, schedules=1, approvals=1, grants=1, shared=(("Notes", "shared"),)
        )
        assert not await left(server, app)
        assert (await app.projects.get("acme")).weight == 1
        assert len([run async for run in app.runs()]) == 10
        assert list(await app.usage()) == ["other"]
        assert await product.lines("kept key") == ["kept"]
        assert await product.lines("shared") == ["kept count"] * 4
        for found in app.schedules(), app.approvals.grants(), app.approvals.pending():
            assert [each.project for each in await found] == ["other"]
        assert await app.projects.erase("acme") == Erased(shared=(("Notes", "shared"),))
        (holder,) = [run async for run in app.runs(name="hold")]
        await holder.signal("go")
        await holder.result()
        assert await product.job.options(project="acme", id="private id")("anew") == "anew"


async def test_from_redis(hot, server):
    await erases_one_of_two(hot, server, lambda: asyncio.sleep(0))


async def test_from_the_history_store(product, server):
    await erases_one_of_two(product, server, lambda: all_moved(product.app))


async def test_large_values_trees_and_usage_leave_no_key_or_row(product, server):
    app, large = product.app, "private " + noise(2**20)
    async with app:
        async with app.worker():
            await asyncio.gather(*(product.job.options(project="acme")("", 2) for _ in range(100)))
            await product.job.options(project="acme", tags={"a": "b"})(large, 1)
            await product.add("own", "acme")(large)
            await all_moved(app)
        assert {"values", "usage", "tags"} < (await rows(app)).keys()
        assert await app.projects.erase("acme") == Erased(runs=303, actors=1)
        assert not await rows(app) and not await keys(app) and not await keys(app, "i*")
        assert not await readable(server, app, "private", "acme")


@on_sqlite
@pytest.mark.parametrize("removal", ["retention", "deletes"])
@pytest.mark.parametrize("where", ["in place", "imported"])
async def test_who_used_an_actor_outlasts_its_runs(product, server, tmp_path, removal, where):
    users = {
        "own": ["acme", "acme"],
        "theirs": ["other"],
        "first": ["acme", "other"],
        "last": ["other", "acme"],
        "after none": [None, "acme"],
        "before none": ["acme", None],
    }
    async with product.app.worker():
        app = product.app
        for key, projects in users.items():
            for at, project in enumerate(projects):
                word = "private" if project == "acme" else "kept"
                await product.count(key, project, id=f"{at}" if key == "last" else None)(word)
        await product.job.options(project="acme", id="private id")("private")
        await product.job.options(project="other", id="kept id")("kept")
        await all_moved(app)
        if removal == "retention":
            await sweep(app, passes=2)
        async for run in app.runs():
            await run.delete()
    if where == "imported":
        await export_app(app, tmp_path / "backup")
        product = Product(App("t" + secrets.token_hex(4), server.url))
        await import_app(product.app, tmp_path / "backup")
    async with product.app as app:
        shared = tuple(("Notes", key) for key in ("after none", "before none", "first", "last"))
        tombstones = 2 if removal == "retention" else 0
        expected = Erased(actors=1, tombstones=tombstones, shared=shared)
        assert await app.projects.erase("acme") == expected
        assert not await left(server, app)
        for key, projects in users.items():
            assert len(await product.lines(key)) == (0 if key == "own" else len(projects))
        if removal == "retention":
            assert (await app.get_run("kept id").status()).phase == "done"
            assert (await app.get_run("Notes/last~0").status()).phase == "done"
        for key in users:
            await app.delete(product.Notes, key)
        await app.projects.erase("other")
        assert not await keys(app) and not await keys(app, "iu:*")


async def test_a_removed_message_whose_first_entry_was_trimmed(hot, server, monkeypatch):
    monkeypatch.setattr(actor_log.ActorLog, "wants_snapshot", property(lambda log: log.has_grown))
    async with hot.app as app:
        first = await hot.count("shared", "acme").send("private", True)
        await hot.count("shared", "other", delay=3600).send("kept")  # the trimming stops here
        async with app.worker():
            await first.signal("go")
            await first.result()
            await hot.count("shared", "other")("kept")
        await sweep(app, passes=2)
        assert (await reading.read(app.client.store, "Notes/shared", 0)).trimmed == 1
        assert await readable(server, app, "private")
        await app.projects.erase("acme")
        assert not await readable(server, app, "private")
        assert len(await hot.lines("shared")) == 2


async def test_runs_of_others_in_its_trees_and_its_actors_stay(hot):
    app = hot.app

    @app.task
    async def parent(project: str) -> None:
        await hot.hold.options(project=project, id=f"child of {project}")("")

    async with app.worker():
        await parent.options(project="acme").spawn("other")
        above = await parent.options(project="other").spawn("acme")
        await phase(await hot.count("shared", "acme").send("", True), "waiting")
        behind = await hot.count("shared", "other").send("kept")
        for project in "acme", "other":
            await until(lambda p=project: has_children(app, p))
        assert (await app.projects.erase("acme")).runs == 3
        assert await behind.result() == "kept"
        await phase(above, "failed")
        assert not (await above.status()).children
        await (child := app.get_run("child of other")).signal("go")
        await child.result()


async def has_children(app, project):
    return [run async for run in app.runs(name="hold", project=project)]


async def test_runs_that_wait_for_a_budget_a_cap_or_their_taker(hot, server):
    app = hot.app

    @app.actor
    class Chat(Actor):
        @handler
        async def say(self, text: str) -> None:
            await take_messages()
            await wait_signal("go")

    async with app:
        await Chat.ref("shared").say.options(project="other", delay=3600).send("kept")
        say = Chat.ref("shared").say.options(project="acme")
        taken = [await say.send("private") for _ in range(3)][-1]
        await app.projects.set("acme", concurrency=1, budget=Budget(tokens=1))
        job = hot.job.options(project="acme")
        async with app.worker():
            await phase(taken, "waiting")
            await job("private")
            await phase(await job.spawn("private"), "waiting")
        await asyncio.gather(*(job.spawn("private") for _ in range(5)))
        assert await app.projects.erase("acme") == Erased(runs=10, shared=(("Chat", "shared"),))
        assert not await readable(server, app, "private", "acme")
        async with app.worker():
            assert await job("anew") == "anew"


async def test_work_that_arrives_meanwhile_is_refused(hot, server, monkeypatch):
    app, sweep_all = hot.app, ProjectSweep.run

    @app.task
    async def front() -> None:
        with pytest.raises(ProjectErasing):
            await hot.job.options(project="acme")("")

    @app.task
    async def breed(text: str) -> None:
        await think(text)
        await breed.options(detach=True).spawn(text)

    async def interrupted(self):
        job = hot.job.options(project="acme")
        for work in job.spawn(""), hot.add("new", "acme")(""), app.trigger_schedule("s"):
            with pytest.raises(ProjectErasing, match="The project acme is being erased"):
                await work
        with pytest.raises(ProjectErasing):
            await app.set_schedule("new", job, "@daily", ("",))
        await front()
        return await sweep_all(self)

    monkeypatch.setattr(ProjectSweep, "run", interrupted)
    async with app.worker():
        await app.set_schedule("s", hot.job.options(project="acme"), "* * * * * *", ("private",))
        waiting = await hot.hold.options(project="acme").spawn("private")
        await phase(waiting, "waiting")
        result = asyncio.ensure_future(waiting.result())
        await breed.options(project="acme")("private")
        await app.projects.erase("acme")
        with pytest.raises((RunCancelled, LookupError)):
            await result
        assert not await readable(server, app, "private")
        assert [(await run.status()).name async for run in app.runs()] == ["front"]


async def test_with_the_memory_full_and_no_worker(seal_key):
    with RedisServer() as server, server.client() as admin:
        product = Product(App("full", server.url))
        async with product.app as app:
            async with app.worker():
                await product.use("acme", "private")
            large = noise(2**20)
            await asyncio.gather(
                *(product.job.options(project="acme").spawn(large) for _ in "1234")
            )
            admin.config_set("maxmemory", admin.info()["used_memory"] - 2 * 2**20)
            with pytest.raises(LimitExceeded):
                await app.set_schedule("s", product.job, "@daily", ("",))
            erased = await app.projects.erase("acme")
            assert (erased.runs, erased.grants) == (14, 1) and not await app.approvals.grants()
            async with app.worker():
                await app.projects.erase("acme")
                assert not await left(server, app)


async def test_a_process_that_wakes_after_the_end_removes_nothing(hot):
    async with hot.app as app:
        await app.projects.erase("acme")
        run = await hot.job.options(project="acme").spawn("")
        with pytest.raises(operations.ErasureEnded):
            await operations.erase_run(app.client.store, "acme", run.id)
        assert (await run.status()).phase == "queued"
        reports = await asyncio.gather(*(app.projects.erase("acme") for _ in range(3)))
        assert sum(report.runs for report in reports) == 1 and not await keys(app)
        for name in "", None:
            with pytest.raises(InvalidArguments, match="name of a project"):
                await app.projects.erase(name)


async def test_a_handler_erases_a_project_and_replay_does_not(hot):
    app = hot.app

    @app.task
    async def close_account() -> Erased:
        erased = await app.projects.erase("acme")
        await wait_signal("go")
        return erased

    async def erased():
        return "go" in ((await run.status()).waiting_for or "")

    async with app.worker():
        await hot.job.options(project="acme")("")
        run = await close_account.spawn()
        await until(erased)
        later = await hot.job.options(project="acme").spawn("anew")
    async with app.worker():
        await run.signal("go")
        assert await run.result() == Erased(runs=1) and await later.result() == "anew"


async def test_in_the_test_kit(hot):
    async with env(hot.app):
        await hot.add("own", "acme")("")
        assert await hot.app.projects.erase("acme") == Erased(runs=1, actors=1)


def test_the_blocking_client(hot):
    with hot.app.blocking() as client:
        client.spawn(hot.job.options(project="acme"), "")
        assert client.projects.erase("acme") == Erased(runs=1)


async def test_an_erase_that_was_cut_short_goes_on_after_an_import(
    hot, server, tmp_path, monkeypatch
):
    async def fail(self):
        raise OSError

    monkeypatch.setattr(erasing, "SILENCE_SECONDS", 0.05)
    async with hot.app as app:
        await hot.job.options(project="acme").spawn("private")
        with monkeypatch.context() as cut, suppress(OSError):
            cut.setattr(ProjectSweep, "run", fail)
            await app.projects.erase("acme")
    await export_app(app, tmp_path / "backup")
    copy = Product(App("t" + secrets.token_hex(4), server.url)).app
    await import_app(copy, tmp_path / "backup")
    async with copy.worker():
        (standing_by,) = [run async for run in copy.runs(name="perdure.erase")]
        assert await standing_by.result() == Erased(runs=1)
        assert not await readable(server, copy, "private")


# Whichever process is erasing kills itself after its first page, if it has been told to.
DYING = """
    from perdure.projects import erasing
    from perdure_streams.store.admin.erasing import ProjectSweep

    @app.task
    async def job(text: str) -> str:
        return text

    if os.environ.get("DIES"):
        erase_runs, erasing.SILENCE_SECONDS = ProjectSweep._erase_runs, 0.2

        async def and_die(self, ids):
            await erase_runs(self, ids)
            os.kill(os.getpid(), 9)

        ProjectSweep._erase_runs = and_die
"""


async def test_it_goes_on_after_its_caller_and_then_a_worker_are_killed(
    fleet, server, history_url, monkeypatch
):
    fleet.options = {"history": history_url, "hot": 0}
    module = fleet.deploy(DYING)
    job = module.job.options(project="acme")
    monkeypatch.setattr(erasing, "SILENCE_SECONDS", 0.2)
    async with module.app as app:
        async with app.worker():
            await asyncio.gather(*(job("private") for _ in range(300)))
            await all_moved(app)
        await asyncio.gather(*(job.options(delay=3600).spawn("private") for _ in range(20)))
        monkeypatch.setenv("DIES", "1")
        call = f"import {module.__name__} as m; m.app.blocking().projects.erase('acme')"
        assert subprocess.run([sys.executable, "-c", call], cwd=fleet.folder).returncode == -9
        with pytest.raises(ProjectErasing):
            await job.spawn("")
        assert fleet.start(wait=False).wait(30) == -9
        assert 0 < len([run async for run in app.runs(project="acme")]) < 300
        async with app.worker():
            (standing_by,) = [run async for run in app.runs(name="perdure.erase")]
            assert await standing_by.result() == Erased(runs=320)
            assert not await readable(server, app, "private", "acme")
            assert await job("anew") == "anew"


def as_in_format_1(server, app):
    """Takes out of the actors' records what format 1 did not know."""
    for node in server.primaries() if hasattr(server, "primaries") else [server]:
        with node.client() as client:
            for key in client.scan_iter(f"{app.name}:*}}:a:Notes/*", count=10_000):
                record = msgpack.unpackb(client.get(key))
                known = record.keys() - {"user", "shared", "unproven"}
                client.set(key, msgpack.packb({name: record[name] for name in known}))
            for key in client.scan_iter(f"{app.name}:*}}:*u:*", count=10_000):
                client.delete(key)


@on_sqlite
@pytest.mark.parametrize("moved", [False, True])
async def test_an_actor_of_format_1_is_judged_by_its_stream(product, hot, server, moved):
    product = product if moved else hot
    async with product.app as app:
        async with app.worker():
            for key in "own", "expired", "shared", "doubtful":
                await product.count(key, "acme")("private")
            await product.count("shared", None)("kept")
            await product.count("doubtful", "other", id="gone")("kept")
            if moved:
                await all_moved(app)
        as_in_format_1(server, app)
        await app.get_run("Notes/doubtful~gone").delete()
        await sweep_only(app, "Notes/expired")
        erased = await app.projects.erase("acme")
        assert (erased.actors, erased.shared) == (2, (("Notes", "doubtful"), ("Notes", "shared")))
        assert not await readable(server, app, "private")
        assert [key async for key in app.actors(product.Notes)] == ["doubtful", "shared"]


async def sweep_only(app, address):
    """Has retention remove one actor's only run."""
    store = app.client.store
    (run_id,) = [run.id async for run in app.runs() if run.id.startswith(address)]
    await app.get_run(run_id).cancel()  # which only brings it back to Redis
    assert await expiry.expire_run(store, store.partition_of(run_id), 0, run_id, b"")
