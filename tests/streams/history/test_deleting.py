"""A delete reaches both stores, wherever each part of what it deletes is."""

import asyncio

import pytest

from perdure import Actor, RunNotFound, emit, handler, step, wait_signal
from perdure_streams.history.mover import settle
from perdure_streams.protocol import commands
from perdure_streams.protocol.constants import REPLY_TO_CLIENT
from perdure_streams.store.operations import commanding
from tests.support.history import all_moved, keys, rows
from tests.support.processes import phase


@pytest.fixture
def Diary(app):
    @step
    async def shout(text: str) -> str:
        return text.upper()

    @app.task
    async def errand(text: str) -> str:
        return await shout(text)

    @app.actor
    class Diary(Actor):
        count: int = 0

        @handler
        async def note(self, text: str) -> str:
            self.count += 1
            emit("noted", text)
            return text

        @handler
        async def work(self, text: str) -> str:
            self.count += 10
            await self.commit()
            self.count += 100
            return await errand(text) + await shout(text)

        @handler
        async def hold(self) -> None:
            await wait_signal("go")

    return Diary


async def past(app, cls, key, last):
    events = []
    async for event in app.events(cls, key):
        events.append(event)
        if (event.kind, event.run_id) == ("end", last.id):
            break
    return events


@pytest.mark.parametrize("moved", [False, True])
async def test_a_deleted_message_leaves_only_its_change_of_state(app, Diary, moved):
    app.hot = 0 if moved else 600
    async with app.worker():
        diary = Diary.ref("a")
        runs = [await call.send("private") for call in (diary.note, diary.work, diary.note)]
        last = await diary.note.send("public")
        await last.result()
        if moved:
            await all_moved(app)
        for run in runs:
            await run.delete()
            with pytest.raises(RunNotFound):
                await run.status()
        assert "private" not in repr(await past(app, Diary, "a", last)).lower()
        assert (await app.state(Diary, "a")).count == 113
        assert [run.id async for run in app.runs(name="errand")] == []
    app.hot = 0
    async with app.worker():
        await all_moved(app)
        assert "private" not in repr(await past(app, Diary, "a", last)).lower()
        await diary.note("after")
        assert (await app.state(Diary, "a")).count == 114


async def test_messages_deleted_out_of_order_from_a_mailbox_do_not_stop_it(app, Diary):
    async with app.worker():
        diary = Diary.ref("a")
        held = await diary.hold.send()
        await phase(held, "waiting")
        first, second, third = [await diary.note.send(str(n)) for n in range(3)]
        await all_moved(app)
        await second.cancel()
        await first.delete()
        await held.delete()
        assert await third.result() == "2"
        await all_moved(app)
        assert await diary.note("next") == "next"
        assert (await app.state(Diary, "a")).count == 2


async def test_a_deleted_actor_leaves_nothing_in_either_store(app, Diary):
    async with app.worker():
        diary = Diary.ref("a")
        await asyncio.gather(*(diary.note.options(id=f"n{n}")(str(n)) for n in range(600)))
        await diary.work("old")
        held = await diary.hold.send()
        await phase(held, "waiting")
        await diary.note.send("queued")
        await all_moved(app)
        await diary.note.send("hot")
    async with app:  # no worker is needed
        await app.delete(Diary, "a")
        assert (await keys(app), await rows(app)) == ([], {})
    async with app.worker():
        assert await diary.note.options(id="n1")("anew") == "anew"
        assert (await app.state(Diary, "a")).count == 1


async def test_a_handler_can_use_an_actor_that_it_has_just_deleted(app, Diary):
    @app.task
    async def reset() -> int:
        await app.delete(Diary, "a")
        await Diary.ref("a").note("anew")
        return (await app.state(Diary, "a")).count

    async with app.worker():
        await Diary.ref("a").work("old")
        await all_moved(app)
        assert await reset() == 1


async def test_a_deleted_tree_goes_whole_and_a_deleted_child_leaves_its_parent(app):
    @app.task
    async def tree(depth: int) -> int:
        return 1 + sum(await asyncio.gather(*(tree(depth - 1) for _ in range(3 * bool(depth)))))

    async with app.worker():
        run = await tree.options(id="root").spawn(2)
        assert await run.result() == 13
        await all_moved(app)
        first, *rest = (await run.status()).children
        await app.get_run(first).delete()
        await all_moved(app)
        assert (await run.status()).children == rest
        assert (await keys(app), (await rows(app))["runs"]) == (["r:root"], 9)
        await run.delete()
        assert (await keys(app), await rows(app)) == ([], {})
        assert await tree.options(id="root")(0) == 1


async def test_a_delete_is_seen_through_whose_next_command_another_process_has_posted(
    app, monkeypatch
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")

    @app.task
    async def child() -> None: ...

    @app.task
    async def parent() -> None:
        await asyncio.gather(*(child.options(id=f"child {n}")() for n in range(6)))

    async with app.worker():
        await parent.options(id="parent")()
        await all_moved(app)
    async with app:
        store = app.client.store
        with monkeypatch.context() as dead:  # it dies before it has relayed anything
            dead.setattr(store.relay, "wake", lambda partition: None)
            erase = commands.delete_run("parent", REPLY_TO_CLIENT + store.session)
            await commanding.execute(store, store.partition_of("parent"), erase)
        await settle(store)
        assert await rows(app) == {}
