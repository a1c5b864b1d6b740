"""Forks, transcripts and pinned runs are copied whole, and are erased with their project."""

import secrets

import pytest

from perdure import Actor, App, handler, step, wait_signal
from perdure.ops.archive import export_app, import_app
from tests.support.history import all_moved
from tests.support.processes import phase
from tests.support.stored import noise, readable

pytestmark = pytest.mark.parametrize("history_url", ["sqlite"], indirect=True)


@step
async def ask(history: list[str]) -> str:
    return f"answer {len(history)}"


def desk(base, version):
    app = App(base.name, base.url, history=base.history_url, hot=0, version=version)

    @app.task(pinned=True)
    async def job(text: str) -> str:
        said = await ask([text, await ask([text])])
        await wait_signal("go")
        return f"{said} on {version}"

    @app.actor
    class Chat(Actor):
        history: list[str] = []

        @handler
        async def say(self, text: str) -> None:
            self.history.append(text)
            self.history.append(await ask(self.history))

    app.job, app.Chat = job, Chat
    return app


async def fill(app, text):
    """A finished task and a chat, each with a fork. The task's fork waits."""
    run = await app.job.options(id="first", project="acme").spawn(text)
    await phase(run, "waiting")
    await run.signal("go")
    await run.result()
    await phase(await run.fork((await run.steps())[-1].seq, id="fork"), "waiting")
    say = app.Chat.ref("a").say.options(project="acme")
    await say(text)
    message = await say.send("more")
    await message.result()
    forked = await message.fork((await message.steps())[0].seq, key="b")
    await forked.result()
    return ["first", "fork", message.id, forked.id]


async def told(app, ids):
    found = []
    for run in map(app.get_run, ids):
        status, steps = await run.status(), await run.steps()
        found.append((status.forked_from, status.forked_at, status.version))
        found += [(each.seq, each.arguments, each.result, each.inherited) for each in steps]
    return found


@pytest.mark.parametrize(("before", "after", "cold"), [(1, 4, False), (4, 1, True)])
async def test_an_import_has_them_whole(app, tmp_path, monkeypatch, before, after, cold):
    monkeypatch.setenv("PERDURE_PARTITIONS", str(before))
    old = desk(app, "v1")
    old.hot = 0 if cold else 600
    async with old.worker():
        ids = await fill(old, noise(2000))
        if cold:
            await all_moved(old)
        original = await told(old, ids)
    async with desk(app, "v2").worker():
        pass
    await export_app(old, tmp_path / "backup")

    monkeypatch.setenv("PERDURE_PARTITIONS", str(after))
    copy = App("t" + secrets.token_hex(4), app.url, history=app.history_url + "-copy")
    old, new = desk(copy, "v1"), desk(copy, "v2")
    await import_app(new, tmp_path / "backup")
    async with new.worker():
        assert await told(new, ids) == original
        assert [run.id async for run in new.versions.runs("v1")] == ["fork"]
        async with old.worker():  # it starts later, and is still the older
            assert [each.name for each in await new.versions.list()] == ["v2", "v1"]
            await new.get_run("fork").signal("go")
            assert await new.get_run("fork").result() == "answer 2 on v1"
        assert [each.name for each in await new.versions.list()] == ["v2"]


@pytest.mark.parametrize("cold", [False, True])
async def test_an_erase_takes_the_copies(app, server, cold):
    app = desk(app, "v1")
    app.hot = 0 if cold else 600
    async with app:
        async with app.worker():
            await fill(app, "private " + noise(2**20 if cold else 100))
            if cold:
                await all_moved(app)
        assert await readable(server, app, "private")
        await app.projects.erase("acme")
        assert not await readable(server, app, "private", "acme")
        assert await app.versions.list() == []
