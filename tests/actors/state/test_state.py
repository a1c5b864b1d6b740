"""An actor's state and mailbox."""

import asyncio

import msgpack
import pytest
from pydantic import BaseModel, Field

from perdure import Actor, App, LimitExceeded, RunParked, Unstorable, handler, step, wait_signal
from perdure_streams.protocol.ids import random_id
from perdure_streams.store.operations import reading
from tests.support.processes import phase, until
from tests.support.records import edit_record


class Message(BaseModel):
    text: str


def notebook(app):
    @app.actor
    class Notebook(Actor):
        lines: list[Message] = []

        @handler
        async def write(self, text: str, fail: bool = False) -> int:
            self.lines.append(Message(text=text))
            if fail:
                raise ValueError
            return len(self.lines)

        @handler
        async def revise(self) -> None:
            self.lines[0].text += "!"
            await self.write("revised")

        @handler
        async def draft(self) -> None:
            await self.write("committed")
            await self.commit()
            await self.write("pending")
            if await wait_signal("fail", bool):
                raise ValueError

        @handler
        async def spoil(self) -> None:
            self.lines.append(object())

        @handler
        async def later(self) -> None:
            await self.write.send("queued")

    async def texts(at=None):
        return [line.text for line in (await app.state(Notebook, "a", at)).lines]

    return Notebook, Notebook.ref("a"), texts


async def test_only_a_run_that_succeeds_changes_the_state(app):
    _, book, texts = notebook(app)
    async with app.worker():
        assert await texts() == []
        first = await book.write.send("one")
        await first.result()
        cursor = (await first.status()).cursor
        with pytest.raises(ValueError):
            await book.write("two", fail=True)
        with pytest.raises(Unstorable):
            await book.spoil()
        await book.revise()
        await book.later()
        assert await book.write("last") == 4
    async with app:
        assert await texts() == ["one!", "revised", "queued", "last"]
        assert await texts(at=cursor) == ["one"]


@pytest.mark.parametrize("fail", [True, False])
async def test_a_commit_is_seen_at_once_and_applied_once(app, fail):
    _, book, texts = notebook(app)
    async with app.worker():
        run = await book.draft.send()
        behind = await book.write.send("next")
        await phase(run, "waiting")
        assert await texts() == ["committed"]
        assert run.id in (await behind.status()).waiting_for
    async with app.worker():
        await run.signal("fail", fail)
        await behind.result()
        assert await texts() == ["committed", *["pending"] * (not fail), "next"]


async def test_a_backlog_is_handled_in_order_across_workers_and_is_not_loaded(app):
    cls, book, texts = notebook(app)
    async with app.worker():
        run = await book.draft.send()
        await phase(run, "waiting")
    async with app:
        runs = await asyncio.gather(*(book.write.send(str(n)) for n in range(3000)))
        await run.signal("fail", True)
        store, address = app.client.store, app.address(cls, "a")
        loaded = await reading.load(store, address)
        pages = [loaded.page]
        if loaded.page.cold:  # what has moved to the history store is a page of its own
            pages.append(await reading.scan(store, address, loaded.incarnation, pages[0].through))
        assert pages[-1].through == pages[-1].top
        assert sum(len(page.entries) for page in pages) < 20
        for n in (500, 1500, 2999):
            async with app.worker():
                assert await runs[n].result() == n + 2
        assert await texts() == ["committed", *map(str, range(3000))]


async def test_a_full_mailbox_refuses(own_server, seal_key):
    app = App("crowd", own_server.url)
    _, book, _ = notebook(app)
    async with app:
        await book.write.send("one")
        client = own_server.client()
        edit_record(client, client.keys("crowd:*:a:Notebook/a")[0], waiting=100_000)
        with pytest.raises(LimitExceeded, match="100,000"):
            await book.write.send("two")


async def test_a_long_chat_is_stored_linearly_and_loads_from_a_snapshot(app):
    cls, book, texts = notebook(app)
    lines = [f"turn {n} " + "word " * 40 for n in range(2000)]
    async with app.worker():
        for at in range(0, 2000, 20):
            await asyncio.gather(*map(book.write, lines[at : at + 20]))
        store, address = app.client.store, app.address(cls, "a")
        entries = [entry async for entry in reading.history(store, address, 0)]
        loaded = await reading.load(store, address)
        assert await texts() == lines
        assert await texts(at=41) == lines[:20]
    stored = len(loaded.snapshot) + sum(len(e.payload) + len(e.head()) for e in entries)
    assert loaded.base > 1000 and stored < 4 * sum(map(len, lines))


async def test_a_renamed_field_parks_until_it_is_migrated(app):
    _, book, _ = notebook(app)
    async with app.worker():
        await book.write("kept")

    def renamed(version):
        later = App(app.name, app.url)

        @later.actor(version=version)
        class Notebook(Actor):
            notes: list[Message] = []

            @classmethod
            def migrate(cls, state, version):
                return {"notes": state["lines"]}

            @handler
            async def read(self) -> list[str]:
                self.notes.append(Message(text="read"))
                return [note.text for note in self.notes]

        return later, Notebook

    later, cls = renamed(1)
    async with later.worker():
        run = await cls.ref("a").read.options(id="r").send()
        with pytest.raises(RunParked, match=r"lines.*migrate"):
            await run.result()
    later, cls = renamed(2)
    async with later.worker():
        assert (await later.state(cls, "a")).notes == [Message(text="kept")]
        await later.get_run(run.id).resume()
        assert await later.get_run(run.id).result() == ["kept", "read"]
    # The old code leaves it alone, and the new one does not migrate it twice.
    async with app.worker():
        left = await book.write.send("old code")

        async def handed_back():
            return "newer version" in ((await left.status()).waiting_for or "")

        await until(handed_back)
        await left.cancel()
    async with later.worker():
        assert await cls.ref("a").read() == ["kept", "read", "read"]


async def test_a_random_default_is_chosen_once(app, hasty):
    @step
    async def echo(token: str) -> str:
        return token

    @app.actor
    class Session(Actor):
        token: str = Field(default_factory=random_id)

        @handler
        async def use(self) -> bool:
            before = await echo(self.token)
            await asyncio.sleep(0.05)
            return before == self.token

    async with app.worker():
        assert await Session.ref("a").use()


async def test_a_damaged_stream_parks_only_its_actor(own_server, seal_key):
    app = App("damage", own_server.url)
    cls, book, _ = notebook(app)
    async with app:
        run = await book.write.send("one")
        client = own_server.client()
        stream = client.keys("damage:*:s:Notebook/a")[0]
        client.xadd(stream, {"k": "end", "r": "x", "t": "1", "h": b"\xc1", "p": ""}, "0-2")
        edit_record(client, stream.replace(b":s:", b":a:"), top=2, last=2)
    async with app.worker():
        with pytest.raises(RunParked, match="damaged"):
            await run.result()
        assert await cls.ref("b").write("fine") == 1
        await app.delete(cls, "a")
        assert await book.write("anew") == 1


@pytest.mark.parametrize("family", ["a", "s"])
async def test_an_overwritten_key_costs_only_its_actor(own_server, seal_key, family):
    app = App("damage", own_server.url)
    cls, _, _ = notebook(app)
    async with app:
        runs = [await cls.ref(key).write.send("one") for key in "xay"]
        client = own_server.client()
        client.set(client.keys(f"damage:*:{family}:Notebook/a")[0], b"\xc1")
    async with app.worker(), asyncio.timeout(20):
        await runs[0].result()
        await runs[2].result()


async def test_a_run_whose_record_is_damaged_costs_only_its_actor(own_server, seal_key):
    app = App("damage", own_server.url)
    cls, _, _ = notebook(app)
    async with app:
        runs = [await cls.ref(key).write.send("one") for key in "xay"]
        client = own_server.client()
        key = client.keys(f"damage:*:r:{runs[1].id}")[0]
        client.set(key, msgpack.packb({"phase": "queued", "name": "Notebook.write"}))
    async with app.worker(grace=0), asyncio.timeout(20):
        await runs[0].result()
        await runs[2].result()
