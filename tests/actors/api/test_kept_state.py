"""`on_failure="keep"`, and the resume that undoes it."""

import copy
import random
from types import SimpleNamespace
from typing import Any

import pytest

from perdure import Actor, ConfigError, ResumeRefused, handler, step, wait_signal
from perdure_actors.state.tracker import Tracker
from tests.support.processes import phase, until


@pytest.fixture
def chat(app, hasty):
    outages = []

    @step
    async def model(history: list[str]) -> str:
        if outages:
            raise outages.pop()
        return f"answer to {len(history)}"

    @app.actor
    class Chat(Actor):
        history: list[str] = []
        turns: int = 0
        odd: Any = None

        @handler(on_failure="keep")
        async def say(self, text: str) -> None:
            self.history.append(text)
            self.turns += 1
            if text == "wait":
                await wait_signal("go")
            if text == "unstorable":
                self.odd = object()
            self.history.append(await model(self.history))

    async def fail(text):
        outages.append(OSError("down"))
        await phase(run := await Chat.ref("a").say.send(text), "failed")
        return run

    async def history():
        state = await app.state(Chat, "a")
        assert state.turns == sum(not each.startswith("answer") for each in state.history)
        return state.history

    return SimpleNamespace(say=Chat.ref("a").say, fail=fail, history=history, outages=outages)


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("unloaded", [False, True])
async def test_a_resume_undoes_what_a_failure_kept_however_often(app, chat, fresh, unloaded):
    async with app.worker() as worker:
        await chat.say("hello")
        run = await chat.fail("again")
        for more_outages in (2, 1, 0):
            assert await chat.history() == ["hello", "answer to 1", "again"]
            await until(lambda: not (unloaded and worker.activations))
            chat.outages += [OSError("down")] * bool(more_outages)
            await run.resume(fresh=fresh)
            await phase(run, "failed" if more_outages else "done")
        assert await chat.history() == ["hello", "answer to 1", "again", "answer to 3"]


async def test_a_cancelled_turn_is_kept_and_its_resume_may_be_unloaded(app, chat):
    async with app.worker() as worker:
        await phase(run := await chat.say.send("wait"), "waiting")
        await run.cancel()
        await phase(run, "cancelled")
        assert await chat.history() == ["wait"]
        await run.resume()
        await phase(run, "waiting")
        await until(lambda: not worker.activations)
        assert await chat.history() == []
        await run.signal("go")
        await run.result()
        assert await chat.history() == ["wait", "answer to 1"]


async def test_nothing_is_undone_once_something_has_followed(app, chat):
    async with app.worker():
        run = await chat.fail("first")
        await chat.say("second")
        with pytest.raises(ResumeRefused, match="has changed since"):
            await run.resume()
        await run.resume(fresh=True)
        await run.result()
        assert await chat.history() == ["first", "second", "answer to 2", "first", "answer to 4"]


async def test_a_resume_behind_a_later_message_is_refused_at_its_turn(app, chat):
    async with app.worker():
        run = await chat.fail("first")
    async with app:
        await chat.say.send("second")
        await run.resume()
        async with app.worker():
            with pytest.raises(ResumeRefused, match="has changed since"):
                await run.result()
            assert await chat.history() == ["first", "second", "answer to 2"]


async def test_a_state_that_cannot_be_kept_is_dropped_and_the_error_stands(app, chat, caplog):
    async with app.worker():
        run = await chat.fail("unstorable")
        assert (await run.status()).error == "OSError: down"
        await chat.say("next")
        assert await chat.history() == ["next", "answer to 1"]
    assert "keeps none of its changes" in caplog.text


def test_a_wrong_policy_is_refused():
    with pytest.raises(ConfigError, match='Use "discard" or "keep"'):

        @handler(on_failure="save")
        async def say(self) -> None: ...


@pytest.mark.parametrize("seed", range(40))
def test_any_change_is_undone_exactly(seed):
    class Mixed(Actor):
        items: list[int] = []
        table: dict[str, list[int]] = {}
        count: int = 0

    rng = random.Random(seed)
    before = {"items": list(range(300)), "table": {str(n): [n] for n in range(9)}, "count": 0}
    tracker = Tracker(Mixed, copy.deepcopy(before))
    state = tracker.instance
    edits = [
        lambda: state.items.append(-1),
        lambda: state.items.pop(rng.randrange(len(state.items))),
        lambda: state.items.__setitem__(rng.randrange(200), -2),
        lambda: state.table.pop(rng.choice(list(state.table))),
        lambda: state.table.setdefault(str(rng.randrange(20)), []).append(1),
        lambda: setattr(state, "count", 1),
    ]
    for edit in rng.choices(edits, k=rng.randint(1, 4)):
        edit()
    tracker.diff(undo=(undo := {}))
    tracker.apply(undo)
    assert repr(tracker.stored()) == repr(before)
