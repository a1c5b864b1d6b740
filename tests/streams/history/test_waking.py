"""A run goes on although what it needs has moved, is away, or has yet to be read."""

import asyncio
import time

import pytest

from perdure import Actor, RunCancelled, handler, wait_signal
from perdure_actors.replay import actor_log
from perdure_actors.worker.committer import Committer
from perdure_streams.errors import HistoryUnavailable
from perdure_streams.history.database import Database
from tests.support.history import all_moved
from tests.support.processes import phase, until


async def test_a_delayed_run_that_has_moved_takes_a_signal(app):
    @app.task(queue="night")
    async def listen() -> int:
        return await wait_signal("n", int)

    async with app.worker(queues=["night"]):
        run = await listen.options(delay=1.5).spawn()
        await all_moved(app)
        await run.signal("n", 7)
        assert await run.result() == 7


async def test_a_handler_that_reads_what_has_moved_outlasts_an_outage(app, monkeypatch):
    @app.actor
    class Tally(Actor):
        count: int = 0

        @handler
        async def add(self) -> int:
            self.count += 1
            return self.count

    @app.task
    async def look(run_id: str) -> list[int]:
        result, tally = await asyncio.gather(app.get_run(run_id).result(), app.state(Tally, "a"))
        return [result, tally.count]

    def away(*_):
        raise HistoryUnavailable("It is away.")

    async with app.worker():
        added = await Tally.ref("a").add.send()
        await added.result()
        await all_moved(app)
        with monkeypatch.context() as outage:
            outage.setattr(Database, "reading", away)
            outage.setattr(Database, "write", away)
            run, failed = await look.spawn(added.id), set()
            async for event in run.events():
                if event.kind == "retry":
                    failed.add(event.name)
                if len(failed) == 2:
                    break
        assert failed == {"perdure.status", "perdure.state"}
        assert await run.result() == [1, 1]


async def test_a_worker_that_leaves_before_it_has_read_the_mailbox_hands_it_on(app, monkeypatch):
    monkeypatch.setattr(actor_log, "SNAPSHOT_BYTES", 0)
    app.hot = 600

    @app.actor
    class Desk(Actor):
        @handler
        async def hold(self) -> int:
            return await wait_signal("n", int)

    # The second one's message is older than the snapshot that is taken before its turn.
    async with app.worker():
        first, second = [await Desk.ref("a").hold.send() for _ in range(2)]
        await first.signal("n", 1)
        await phase(second, "waiting")
    asked = []

    async def never(committer):
        asked.append(committer.address)
        await asyncio.Event().wait()

    with monkeypatch.context() as slow:
        slow.setattr(Committer, "_read_mail", never)
        async with app, app.worker():
            await second.signal("n", 2)
            await until(lambda: asked, "the mailbox to be asked for")
    async with app.worker(), asyncio.timeout(10):
        assert await second.result() == 2


async def test_a_resumed_run_starts_although_its_past_is_slow_to_read(app, monkeypatch):
    @app.task
    async def listen() -> int:
        return await wait_signal("n", int)

    def slowly(*args, read=Database.segments):
        time.sleep(0.1)  # longer than an idle actor is kept
        return read(*args)

    async with app.worker():
        run = await listen.spawn()
        await phase(run, "waiting")
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
        await all_moved(app)
        monkeypatch.setattr(Database, "segments", slowly)
        await run.resume()
        await run.signal("n", 3)
        async with asyncio.timeout(10):
            assert await run.result() == 3
