"""A second message while the actor is at work: taking it, interrupting and rejecting."""

import asyncio
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from perdure import (
    Actor,
    Budget,
    Busy,
    InvalidArguments,
    LimitExceeded,
    NotDurable,
    ResumeRefused,
    RunCancelled,
    RunNotFound,
    handler,
    step,
    take_messages,
    testing,
    wait_signal,
)
from perdure.ops.archive import export_app
from tests.ops.scraping import Samples
from tests.support.processes import phase, status_when, until
from tests.support.stored import noise


class Photo(BaseModel):
    width: int


@pytest.fixture
def chat(app, hasty):
    outages = []

    @step
    async def model(texts: list[str]) -> str:
        if outages:
            raise outages.pop()
        return "+".join(texts)

    @app.actor
    class Chat(Actor):
        heard: list[str] = []

        @handler
        async def say(self, text: str, hold: bool = False) -> str:
            if hold:
                await wait_signal("take")
            texts = [text, *(message["text"] for message in await take_messages())]
            if hold:
                await wait_signal("answer")
            self.heard += texts
            return await model(texts)

        @handler
        async def other(self) -> str:
            return "other"

    async def taking(*texts):
        """A run that has taken these messages and waits to answer, and their runs."""
        first = await Chat.ref("a").say.send("first", True)
        rest = [await Chat.ref("a").say.send(text) for text in texts]
        await first.signal("take")
        await phase(rest[-1], "waiting")
        await status_when(first, lambda s: "answer" in (s.waiting_for or ""), "its wait to answer")
        return first, *rest

    return SimpleNamespace(cls=Chat, ref=Chat.ref("a"), outages=outages, taking=taking)


async def outcomes(*runs):
    found = await asyncio.gather(*(run.result() for run in runs), return_exceptions=True)
    return [type(each) if isinstance(each, Exception) else each for each in found]


async def test_taken_runs_end_with_their_takers_outcome(app, chat):
    async with app.worker():
        first, second, third = await chat.taking("b", "c")
        assert first.id in (await second.status()).waiting_for
        late = await chat.ref.say.send("late")
        await third.signal("answer")  # which goes to the taker
        assert await outcomes(first, second, third, late) == [*["first+b+c"] * 3, "late"]
        assert (await app.state(chat.cls, "a")).heard == ["first", "b", "c", "late"]
        assert [event.kind async for event in second.events()] == ["message", "joined", "end"]
        taken = [(e.name, e.data) async for e in first.events() if e.kind == "taken"]
        assert taken == [(second.id, {"text": "b"}), (third.id, {"text": "c"})]
        follow_ups = Samples(await app.metrics())
        assert follow_ups("fleet_follow_ups_total", outcome="taken") == 2


@pytest.mark.parametrize(
    "options",
    [{"project": "x"}, {"session": "x"}, {"timeout": 60}, {"budget": Budget(tokens=9)}, None],
)
async def test_a_take_stops_at_a_message_that_is_not_alike(app, chat, options):
    async with app:
        runs = [await chat.ref.say.send("a"), await chat.ref.say.send("b")]
        unlike = chat.ref.say.options(**options).send("c") if options else chat.ref.other.send()
        runs += [await unlike, await chat.ref.say.send("d")]
        async with app.worker():
            found = await outcomes(*runs)
    assert found[:3] == ["a+b", "a+b", found[2]]
    # A message with a timeout or a budget of its own may itself take a plain one.
    assert found[2:] in (["c", "d"], ["other", "d"], ["c+d", "c+d"])
    assert ("+" in found[3]) == bool(options and options.keys() & {"timeout", "budget"})


async def test_a_take_waits_with_no_worker_and_gives_typed_arguments(app, hasty, tmp_path):
    @app.actor
    class Album(Actor):
        @handler
        async def add(self, photo: Photo, caption: str = "none") -> list[str]:
            first = await take_messages(limit=1, timeout=600)
            rest = await take_messages(limit=2)
            return [f"{each['photo'].width} {each['caption']}" for each in first + rest]

    async with app.worker() as worker:
        run = await Album.ref("a").add.send(Photo(width=1))
        assert "a message" in (await phase(run, "waiting")).waiting_for
        await until(lambda: not worker.activations)
    await export_app(app, tmp_path / "file")
    assert await testing.replay(app, tmp_path / "file") == 1
    async with app:
        more = [await Album.ref("a").add.send(Photo(width=n)) for n in (2, 3, 4, 5)]
        async with app.worker():
            assert await outcomes(run, *more[:3]) == [["2 none", "3 none", "4 none"]] * 4
            await phase(more[3], "waiting")


async def test_debouncing_survives_a_crash(app):
    @app.actor
    class Chat(Actor):
        @handler
        async def say(self, text: str) -> str:
            while more := await take_messages(timeout=5):
                text += "".join(each["text"] for each in more)
            return text

    async with testing.env(app) as t:
        runs = []
        for text, pause in zip("abcd", (4, 4, 6, 6), strict=True):
            runs.append(await Chat.ref("a").say.send(text))
            await t.advance(pause)
            await t.crash()
        assert await outcomes(*runs) == ["abc", "abc", "abc", "d"]


@pytest.mark.parametrize("force", [False, True])
async def test_cancelling_and_resuming_a_taken_run_act_on_its_taker(app, chat, force):
    async with app.worker():
        runs = await chat.taking("b", "c")
        await runs[2].cancel(force)
        assert await outcomes(*runs) == [RunCancelled] * 3
        await runs[1].resume()
        await phase(runs[2], "waiting")
        await runs[0].signal("answer")
        assert await outcomes(*runs) == ["first+b+c"] * 3


async def test_a_resumed_parent_resumes_the_taker_of_its_message(app, chat):
    @app.task
    async def parent() -> str:
        return await chat.ref.say("b")

    chat.outages.append(OSError("down"))
    async with app.worker():
        first = await chat.ref.say.send("first", True)
        await phase(run := await parent.spawn(), "waiting")

        async def sent():
            return [each async for each in app.runs(parent=run.id)]

        await until(sent)
        for name in ("take", "answer"):
            await first.signal(name)
        assert await outcomes(first, run) == [OSError] * 2
        await run.resume()
        assert await run.result() == await first.result() == "first+b"


async def test_a_fresh_start_gives_the_taken_messages_their_own_turns(app, chat):
    chat.outages.append(OSError("down"))
    async with app.worker():
        first, second = await chat.taking("b")
        await first.signal("answer")
        assert await outcomes(first, second) == [OSError] * 2
        await second.resume(fresh=True)
        await phase(second, "queued")
        for name in ("take", "answer"):
            await first.signal(name)
        assert await outcomes(first, second) == ["first", "b"]


async def test_deleting_a_taken_run_or_a_taker(app, chat):
    async with app.worker():
        first, second, third = await chat.taking("b", "c")
        await second.delete()
        assert (await first.status()).phase == "waiting"
        await first.delete()
        assert await outcomes(first, second, third) == [RunNotFound, RunNotFound, RunCancelled]
        await third.resume()
        assert await third.result() == "c"
        assert await chat.ref.say.options(when_busy="reject")("next") == "next"


async def test_a_taken_run_that_is_done_says_so_though_its_taker_is_deleted(app, chat):
    async with app.worker():
        first, second = await chat.taking("b")
        await first.signal("answer")
        assert await second.result() == "first+b"
        await first.delete()
        with pytest.raises(ResumeRefused, match=f"{second.id} is done"):
            await second.resume()


@pytest.mark.parametrize("seed", range(3))
async def test_no_message_is_lost_or_doubled_when_takes_race_and_are_cancelled(app, hasty, seed):
    @step
    async def model(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @app.actor
    class Chat(Actor):
        heard: list[int] = []

        @handler(on_failure="keep")
        async def say(self, n: int) -> list[int]:
            mine = [n]
            self.heard.append(n)
            for _ in range(n % 3):
                take = asyncio.ensure_future(take_messages(limit=2, timeout=60))
                think = asyncio.ensure_future(model(n % 5 / 1000))
                await asyncio.wait([take, think], return_when=asyncio.FIRST_COMPLETED)
                for task in (take, think):
                    task.cancel()
                with suppress(asyncio.CancelledError):
                    mine += (more := [each["n"] for each in await take])
                    self.heard += more
            return mine

    rng, runs = random.Random(seed), []
    async with app.worker():
        for n in range(80):
            runs.append(await Chat.ref("a").say.send(n))
            await asyncio.sleep(rng.choice([0, 0, 0.002, 0.008]))
        results = await outcomes(*runs)
        assert sorted((await app.state(Chat, "a")).heard) == list(range(80))
    assert all(n in result for n, result in enumerate(results))
    assert any(len(result) > 1 for result in results)


async def test_a_run_takes_a_bounded_number_with_a_bounded_outcome(app):
    @app.actor
    class Batch(Actor):
        @handler
        async def add(self, size: int) -> tuple[int, str]:
            count = 1
            while more := await take_messages():
                count += len(more)
            return count, noise(size) if size else ""

    async with app:
        runs = await asyncio.gather(*(Batch.ref("a").add.send(0) for _ in range(1300)))
        large = await asyncio.gather(*(Batch.ref("b").add.send(800_000) for _ in range(200)))
        async with app.worker():
            assert {count for count, _ in await outcomes(*runs)} == {1001, 299}
            assert set(await outcomes(*large)) == {LimitExceeded}


async def test_a_task_has_nothing_to_take(app):
    @app.task
    async def job() -> None:
        await take_messages()

    async with app.worker():
        with pytest.raises(NotDurable, match="has no mailbox"):
            await job()
    with pytest.raises(InvalidArguments, match="does not go with a task"):
        job.options(when_busy="reject")


async def test_a_busy_actor_rejects_but_a_repeated_id_is_no_second_message(app, chat):
    say = chat.ref.say.options(when_busy="reject")

    @app.task
    async def asker() -> str:
        try:
            return await say("b")
        except Busy:
            return "busy"

    async with app:
        first = await say.options(id="one").send("first", True)
        with pytest.raises(Busy):  # although no worker has started the first
            await say("b")
        assert await say.options(id="one").send("first", True) == first
        async with app.worker():
            assert await asker() == "busy"
            await first.cancel()
            await phase(first, "cancelled")
            assert await asker() == "b"


@pytest.mark.parametrize("started", [False, True])
async def test_an_interrupt_cancels_the_active_run_and_is_not_taken_by_it(app, hasty, started):
    @app.actor
    class Chat(Actor):
        log: list[str] = []

        @handler(on_failure="keep")
        async def say(self, text: str) -> list[str]:
            self.log.append(text)
            try:
                if text == "slow":
                    await take_messages(timeout=600)
            finally:
                self.log.append(f"{len(await take_messages())} taken")
            return self.log

    say = Chat.ref("a").say
    async with app:
        first = await say.send("slow")
        if not started:
            second = await say.options(when_busy="interrupt").send("stop")
        async with app.worker():
            if started:
                await phase(first, "waiting")
                second = await say.options(when_busy="interrupt").send("stop")
            log = ["slow", "0 taken"] * started + ["stop", "0 taken"]
            assert await outcomes(first, second) == [RunCancelled, log]
