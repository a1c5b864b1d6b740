import asyncio
import random
from contextlib import aclosing, suppress

import pytest

from perdure import (
    Actor,
    App,
    Denied,
    HistoryTrimmed,
    PlanItem,
    Retry,
    current_step,
    emit,
    handler,
    plan,
    require_approval,
    step,
    wait_signal,
)
from perdure.approvals.index import pinned
from perdure.lowlevel import Reader
from perdure_streams.store.operations import reading
from tests.support.processes import phase, until


def fold(texts, event):
    """What a UI does with an event."""
    if event.kind == "chunk":
        texts[event.call] = texts.get(event.call, "") + event.data
    elif event.kind == "reset":
        texts[event.call] = ""


async def view_with(app, cls, key, holds):
    async def look():
        found = await app.inspect(cls, key)
        return found if holds(found) else None

    return await until(look, "the view")


async def test_readers_that_come_and_go_see_every_event_once(app):
    @app.actor
    class Counter(Actor):
        @handler
        async def count(self, n: int) -> None:
            emit("counted", n)

    async def reader(seed):
        rng, seen, cursor = random.Random(seed), [], 0
        while len(seen) < 150:
            async with aclosing(app.events(Counter, "c", after=cursor)) as events:
                async for event in events:
                    cursor = event.seq
                    seen += [event.data] if event.kind == "event" else []
                    if len(seen) == 150 or rng.random() < 0.05:
                        break
        return seen

    async with app.worker():
        readers = [asyncio.create_task(reader(seed)) for seed in range(8)]
        for n in range(150):
            await Counter.ref("c").count.send(n)
        readers.append(asyncio.create_task(reader(8)))
        assert await asyncio.gather(*readers) == [list(range(150))] * 9


async def test_an_actors_events_end_when_it_is_deleted(app):
    @app.actor
    class Note(Actor):
        @handler
        async def write(self) -> None: ...

    async with app.worker():
        await Note.ref("n").write()
        events = app.events(Note, "n")
        assert [(await anext(events)).kind for _ in range(2)] == ["message", "end"]
        await app.delete(Note, "n")
        assert [event async for event in events] == []
        with pytest.raises(HistoryTrimmed):
            await anext(app.events(Note, "n", after=2))


async def test_tokens_are_coalesced_and_a_retry_resets_them(app):
    @step(retry=Retry(backoff=0.001))
    async def talk() -> None:
        for n in range(1000):
            current_step().stream(f"{current_step().attempt}:{n} ")
        if current_step().attempt == 1:
            raise ConnectionError

    @app.task
    async def agent() -> None:
        await talk()

    async with app.worker():
        events = [event async for event in (await agent.spawn()).events()]
    texts = {}
    for event in events:
        fold(texts, event)
    assert list(texts.values()) == ["".join(f"2:{n} " for n in range(1000))]
    assert [e.kind for e in events if e.kind in ("chunk", "reset")] == ["chunk", "reset", "chunk"]


async def test_one_clean_answer_after_a_kill_in_mid_stream(fleet):
    code = fleet.deploy("""
        @step
        async def talk() -> None:
            for word in os.environ["WORDS"].split():
                current_step().stream(word + " ")
                await asyncio.sleep(3600 if word == "dies" else 0.03)

        @app.actor
        class Chat(Actor):
            @handler
            async def say(self) -> None:
                await talk()
    """)
    app, Chat = code.app, code.Chat
    async with app:
        doomed = fleet.start(WORDS="this one dies")
        run = await Chat.ref("c").say.send()
        before = await view_with(app, Chat, "c", lambda v: "dies" in repr(v.streamed))
        doomed.crash()
        fleet.start(WORDS="and this one is whole")
        during = await view_with(
            app, Chat, "c", lambda v: "and" in repr(v.streamed) or not v.active
        )
        for cursor, streamed in ((0, []), *((v.cursor, v.streamed) for v in (before, during))):
            texts = {text.call: text.text for text in streamed}
            async for event in run.events(after=cursor):
                fold(texts, event)
            if streamed or not cursor:  # a late look finds the run over, with nothing to add to
                assert list(texts.values()) == ["and this one is whole "]


async def test_inspect_gives_a_returning_user_everything_at_one_cursor(app):
    @step
    async def draft() -> None:
        current_step().stream("Dear Ada")

    @app.actor
    class Case(Actor):
        said: list[str] = []

        @handler
        async def say(self, text: str) -> None:
            self.said.append(text)
            await self.commit()
            self.said.append("uncommitted")
            with plan(["answer"])[0]:
                await draft()
                await require_approval("send", {"text": text})

    async with app:
        blank = await app.inspect(Case, "c")
        assert (blank.state.said, blank.cursor, blank.active, blank.queued) == ([], 0, None, [])
        runs = [await Case.ref("c").say.send(text) for text in "abcd"]
        idle = await app.inspect(Case, "c")
        assert (idle.active, idle.queued, idle.cursor) == (None, runs, 4)
    async with app.worker():
        await runs[2].cancel()
        await phase(runs[2], "cancelled")
        seen = await view_with(app, Case, "c", lambda v: v.approvals)
        assert (seen.state.said, seen.state.key) == (["a"], "c")
        assert (seen.active, seen.queued) == (runs[0], [runs[1], runs[3]])
        assert [(r.tool, r.args) for r in seen.approvals] == [("send", {"text": "a"})]
        assert [(s.step, s.text, s.finished) for s in seen.streamed] == [
            ("draft", "Dear Ada", True)
        ]
        assert seen.plan == [PlanItem("answer", "running")]
        assert seen.cursor == (await runs[0].status()).cursor
        await app.approvals.grant(seen.approvals[0].id)
        later = await view_with(app, Case, "c", lambda v: v.approvals and v.active == runs[1])
        assert [r.args for r in later.approvals] == [{"text": "b"}]


async def test_inspect_shows_a_resumed_runs_earlier_text_and_only_its_new_request(app):
    @step
    async def draft() -> None:
        current_step().stream("kept")

    @app.actor
    class Case(Actor):
        @handler
        async def say(self) -> None:
            await draft()
            await require_approval("send")

    async with app.worker():
        run = await Case.ref("c").say.send()
        [first] = (await view_with(app, Case, "c", lambda v: v.approvals)).approvals
        await run.cancel(force=True)
        await phase(run, "cancelled")
        await run.resume()
        seen = await view_with(app, Case, "c", lambda v: v.approvals)
        assert [request.id != first.id for request in seen.approvals] == [True]
        assert [text.text for text in seen.streamed] == ["kept"]


@pytest.mark.parametrize("ending", ["grant", "deny", "cancel", "force", "delete"])
async def test_inspect_has_the_requests_of_the_tasks_below_the_actor(app, ending):
    @app.task
    async def asker(key: str) -> None:
        with suppress(Denied):
            await require_approval("send", key)
        await wait_signal("never")

    @app.task
    async def middle(key: str) -> None:
        await asker.options(id=f"asker-{key}")(key)

    @app.actor
    class Case(Actor):
        @handler
        async def start(self) -> None:
            await middle.spawn(self.key)

        @handler
        async def forward(self) -> None:
            await Case.ref("b").start()
            await require_approval("send", "own")

    async def unpinned():
        return not await pinned(Reader.of(app.registry), app.address(Case, "a"))

    async with app.worker():
        await Case.ref("a").start()
        [request] = (await view_with(app, Case, "a", lambda v: v.approvals)).approvals
        await Case.ref("a").forward.send()
        await view_with(app, Case, "b", lambda v: v.approvals)
        await view_with(app, Case, "a", lambda v: len(v.approvals) == 2)
    async with app:
        for key, asked in (("a", ["own", "a"]), ("b", ["b"])):
            assert [r.args for r in (await app.inspect(Case, key)).approvals] == asked
    async with app.worker():
        run = app.get_run(request.run_id)
        if ending in ("grant", "deny"):
            await getattr(app.approvals, ending)(request.id)
        else:
            await (run.delete() if ending == "delete" else run.cancel(force=ending == "force"))
        await until(unpinned, "the board to be empty")
        assert [r.args for r in (await app.inspect(Case, "a")).approvals] == ["own"]


async def test_inspect_lists_a_long_backlog(app):
    @app.actor
    class Inbox(Actor):
        @handler
        async def take(self) -> None: ...

    async with app:
        runs = await asyncio.gather(*(Inbox.ref("i").take.send() for _ in range(1500)))
        assert (await app.inspect(Inbox, "i")).queued == runs


async def test_an_apps_own_secrets_are_masked_everywhere_and_exact_for_its_code(app):
    app = App(app.name, app.url, secret_keys=["customer_code"], secret_patterns=[r"\bACME-\d{6}\b"])
    private = {"customerCode": "blue-heron", "note": "see ACME-123456"}
    masked = {"customerCode": "[secret]", "note": "see [secret]"}

    @step
    async def look_up(query: dict) -> dict:
        for piece in ("see ACME-12", "3456 now"):
            current_step().stream(piece)
            await asyncio.sleep(0.03)
        return query

    @app.task
    async def agent(query: dict) -> dict:
        emit("found", await look_up(query))
        await require_approval("send", query)
        raise ValueError(query["note"])

    async with app.worker():
        run = await agent.spawn(private)
        [request] = await until(app.approvals.pending)
        assert (request.args, request.masked) == (masked, True)
        await app.approvals.grant(request.id)
        with pytest.raises(ValueError, match="ACME-123456"):
            await run.result()
        events = [event async for event in run.events()]
        stored = [e async for e in reading.history(app.client.store, "/" + run.id, 0)]
    assert "".join(event.data for event in events if event.kind == "chunk") == "see ACME-123456 now"
    assert [event.data for event in events if event.kind == "event"] == [private]
    assert not any(secret in repr(stored) for secret in ("blue-heron", "ACME-123456"))


async def test_following_a_run_with_no_worker_says_so(app, caplog, monkeypatch):
    monkeypatch.setattr("perdure_actors.client.stuck.ADVICE_SECONDS", 0.05)

    @app.task
    async def job() -> None: ...

    async def kinds(run):
        return [event.kind async for event in run.events()]

    async with app:
        unread = (await job.options(id="unread").spawn()).events()
        await anext(unread)
        following = asyncio.create_task(kinds(await job.options(id="followed").spawn()))
        await until(lambda: "the run followed: no worker" in caplog.text)
        assert "unread" not in caplog.text
        await unread.aclose()
        async with app.worker():
            assert (await following)[-1] == "end"
