"""Taken runs and their taker move to the history store, and come back, each by itself."""

import os

import pytest

from perdure import Actor, ResumeRefused, handler, step, take_messages, wait_signal
from perdure_streams.history import mover
from tests.support.history import all_moved, keys
from tests.support.processes import phase, until


@pytest.fixture
def outages():
    return [OSError("down")]


@pytest.fixture
def Chat(app, outages):
    @step
    async def model() -> None:
        if outages:
            raise outages.pop()

    @app.actor
    class Chat(Actor):
        said: list[str] = []

        @handler(on_failure="keep")
        async def say(self, text: str) -> list[str]:
            self.said += [text, *(message["text"] for message in await take_messages())]
            await model()
            return self.said

    return Chat


@pytest.fixture
async def failed(app, Chat):
    """A taker and its taken run, which have failed and moved."""
    async with app:
        runs = [await Chat.ref("a").say.send(text) for text in "ab"]
    async with app.worker():
        await phase(runs[1], "failed")
        await all_moved(app)
    return runs


async def test_a_taken_run_ends_with_a_taker_that_moved_while_it_was_restored(
    app, failed, monkeypatch
):
    taker, taken = failed

    async def not_yet(store, partition): ...

    async def taker_has_moved():
        return not await keys(app, f"r:{taker.id}")

    with monkeypatch.context() as slow:
        slow.setattr(mover, "restore_wanted", not_yet)
        async with app.worker():
            await taker.resume()
            assert await taker.result() == ["a", "b"]
            await until(taker_has_moved)
    async with app.worker():
        await all_moved(app)
        assert await taken.result() == ["a", "b"]


async def test_what_a_deleted_taker_has_kept_is_not_heard_again_by_a_plain_resume(app, failed):
    taker, taken = failed
    async with app.worker():
        await taker.delete()
        with pytest.raises(ResumeRefused, match="fresh=True"):
            await taken.resume()
        await taken.resume(fresh=True)
        assert await taken.result() == ["a", "b", "b"]


async def test_follow_ups_that_have_moved_with_a_waiting_run_are_taken(app):
    @app.actor
    class Steered(Actor):
        @handler
        async def say(self, text: str) -> list[str]:
            await wait_signal("take")
            taken = [message["text"] for message in await take_messages()]
            await wait_signal("answer")
            return taken

    async def has_moved():
        return not await keys(app, "s:Steered*")

    texts = ["small", os.urandom(400_000).hex()]
    async with app:
        taker, *rest = [await Steered.ref("a").say.send(text) for text in ["first", *texts]]
    async with app.worker():
        await phase(taker, "waiting")
        await until(has_moved)
        await taker.signal("take")
        assert "has taken it" in (await phase(rest[1], "waiting")).waiting_for
        await rest[1].delete()
        await until(has_moved)
        await taker.signal("answer")
        assert await rest[0].result() == texts
