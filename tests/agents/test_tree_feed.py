"""One feed for a whole tree: each event once, wherever a reader stops and comes back."""

import asyncio
import random
from base64 import urlsafe_b64encode
from collections import Counter
from contextlib import aclosing, suppress

import msgpack
import pytest

from perdure import (
    Actor,
    App,
    Busy,
    HistoryTrimmed,
    InvalidArguments,
    RunNotFound,
    Supervisor,
    continue_as_new,
    current_step,
    emit,
    handler,
    plan,
    require_approval,
    step,
    wait_signal,
)
from perdure_actors.client import tree_cursors, tree_feed
from perdure_streams.store.operations import reading
from tests.agents.test_sse import KEY, Browser, frames, serving
from tests.support.history import all_moved, keys
from tests.support.processes import phase, until
from tests.support.speakers import Speaker


@step
async def talk(text: str) -> str:
    for word in text.split():
        current_step().stream(word + " ")
        await asyncio.sleep(0.012)
    return text


async def feed(run, after=0):
    return [event async for event in run.events(after, descendants=True)]


def said(events):
    return [event.data for event in events if event.kind == "event"]


def texts_of(events):
    texts = {}
    for event in events:
        if event.kind in ("chunk", "reset"):
            texts[event.run_id] = texts.get(event.run_id, "") + event.data if event.data else ""
    return texts.values()


def places(events):
    return [(event.run_id, event.seq) for event in events]


async def take(events, enough):
    taken = []
    async with aclosing(events):
        async for event in events:
            taken.append(event)
            if enough(taken):
                break
    return taken


def random_tree(app):
    """Returns the task that grows a tree from a seed. Each of its runs says its path twice."""

    @app.actor
    class Shared(Actor):
        @handler
        async def visit(self, path: str) -> None:
            emit("at", path)
            await talk(f"text of {path}")
            emit("at", path)

    @app.task
    async def grow(path: str, width: int) -> None:
        emit("at", path)
        draw = random.Random(path)
        calls = [talk(f"text of {path}")]
        for n in range(width):
            child, way = f"{path}.{n}", draw.choice(["call", "id", "spawn", "message"])
            if way == "message":
                calls.append(Shared.ref(draw.choice("ab")).visit(child))
            else:
                task = grow.options(id=child) if way == "id" else grow
                calls.append((task.spawn if way == "spawn" else task)(child, width // 5))
        await asyncio.gather(*calls)
        emit("at", path)

    return grow


def check_whole(events, root, width):
    def paths(path, width):
        draw = random.Random(path)
        yield path
        for n in range(width):
            if draw.choice(["call", "id", "spawn", "message"]) == "message":
                draw.choice("ab")
                yield f"{path}.{n}"
            else:
                yield from paths(f"{path}.{n}", width // 5)

    wanted = list(paths(root, width))
    assert Counter(said(events)) == dict.fromkeys(wanted, 2)
    assert sorted(texts_of(events)) == sorted(f"text of {path} " for path in wanted)
    assert len(set(places(events))) == len(events)
    assert max(len(event.cursor) for event in events) < 100


@pytest.mark.parametrize(("width", "partitions"), [(3, "1"), (14, "4")])
async def test_a_reader_that_keeps_coming_back_gets_each_event_of_its_tree_once(
    app, monkeypatch, width, partitions
):
    monkeypatch.setenv("PERDURE_PARTITIONS", partitions)
    grow, draw, events = random_tree(app), random.Random(width), []
    async with app.worker():
        other, run = await grow.spawn("other", 5), await grow.spawn("mine", width)
        steady = asyncio.create_task(feed(run))
        while some := await take(
            run.events(events[-1].cursor if events else 0, descendants=True),
            lambda taken: draw.random() < 0.3 / width,
        ):
            events += some
        check_whole(events, "mine", width)
        check_whole(await steady, "mine", width)
        check_whole(await feed(other), "other", 5)
    assert any(event.cursor[0] == "l" for event in events) == (width > 8)


async def test_a_cursor_outlasts_the_move_to_the_history_store(server, seal_key, tmp_path):
    app = App("cold-tree", server.url, history=f"sqlite:///{tmp_path}/history.db", hot=0)
    grow = random_tree(app)
    async with app.worker():
        run = await grow.spawn("mine", 5)
        await feed(run)
        events = await feed(run)
        await all_moved(app)
        assert places(await feed(run)) == places(events)
        for at in range(0, len(events), 13):
            assert places(await feed(run, events[at].cursor)) == places(events[at + 1 :])


async def test_a_childs_plan_and_approval_come_marked_and_before_its_parents_reply(app):
    @app.task
    async def child() -> None:
        plan(["ask"])
        await require_approval("send", {"to": "ada"})

    @app.task
    async def parent() -> None:
        await child()
        emit("after")

    async with app.worker():
        run, seen = await parent.spawn(), []
        async for event in run.events(descendants=True):
            seen.append((event.kind, event.parent))
            assert (event.run_id == run.id) == (event.parent == "")
            if event.name == "requested":
                await app.approvals.grant(event.data["id"])
    below = [(kind, run.id) for kind in ("plan", "approval", "approval", "end")]
    shown = [each for each in seen if each[0] in ("plan", "approval", "end", "event")]
    assert shown == [*below, ("event", ""), ("end", "")]


async def test_only_a_runs_own_children_are_in_its_tree_and_each_once(app):
    @app.task
    async def leaf(word: str) -> None:
        emit("said", word)

    @app.actor
    class Occupied(Actor):
        @handler
        async def wait(self) -> None:
            await wait_signal("never")

    @app.task
    async def parent() -> None:
        await leaf.options(id="theirs")("theirs")
        await leaf.options(root=True)("rootless")
        with suppress(Busy):
            await Occupied.ref("o").wait.options(when_busy="reject")()
        for _ in range(2):
            await leaf.options(id="twice")("twice")
            await asyncio.sleep(0.01)

    async with app.worker():
        await leaf.options(id="theirs")("theirs")
        await Occupied.ref("o").wait.send()
        run = await parent.spawn()
        events = await feed(run)
        assert said(events) == ["twice"]
        for at, event in enumerate(events):
            assert places(await feed(run, event.cursor)) == places(events[at + 1 :])


async def test_a_resumed_child_goes_on_in_the_feed_and_a_deleted_one_leaves_it(app):
    failures = [ValueError()]

    @step
    async def shaky() -> None:
        if failures:
            raise failures.pop()

    @app.task
    async def child() -> None:
        emit("said", "before")
        await shaky()
        emit("said", "after")
        await endless.options(id="endless").spawn()

    @app.task
    async def endless() -> None:
        await wait_signal("never")

    @app.task
    async def parent() -> None:
        await child()

    async with app.worker():
        run = await parent.spawn()
        first = await feed(run)
        await run.resume()
        rest = run.events(first[-1].cursor, descendants=True)
        second = []
        async for event in rest:
            second.append(event)
            if (event.kind, event.run_id) == ("end", run.id):
                await app.get_run("endless").delete()
        assert (said(first), said(second)) == (["before"], ["after"])


async def test_after_a_view_come_the_children_that_were_at_work(app):
    @app.task
    async def errand(word: str, waits: bool) -> None:
        emit("said", word)
        if waits:
            await wait_signal("go")

    @app.actor
    class Chat(Actor):
        @handler
        async def first(self) -> None:
            await errand("long over", False)
            await errand.options(id="background").spawn("background", True)

        @handler
        async def second(self) -> None:
            await errand("this turn's", False)
            await Chat.ref("c").note.send()
            await wait_signal("go")

        @handler
        async def note(self) -> None:
            emit("said", "to itself")

    async with app.worker():
        early = asyncio.create_task(
            take(app.events(Chat, "c", descendants=True), lambda got: len(said(got)) == 4)
        )
        await Chat.ref("c").first()
        run = await Chat.ref("c").second.send()
        await take(run.events(), lambda got: sum(e.kind == "reply" for e in got) == 2)
        await phase(app.get_run("background"), "waiting")
        view, events = await app.inspect(Chat, "c"), []
        await run.signal("go")
        async for event in app.events(Chat, "c", str(view.cursor), descendants=True):
            events.append(event)
            if event.data == "to itself":
                await early
                await app.delete(Chat, "c")
        assert said(events) == ["background", "this turn's", "to itself"]
        assert sorted(said(await early)) == ["background", "long over", "this turn's", "to itself"]


async def test_an_event_costs_a_read_of_its_own_stream_only(app, monkeypatch):
    @app.task
    async def child() -> None:
        while True:
            emit("said", await wait_signal("say"))

    @app.task
    async def parent() -> None:
        await asyncio.gather(*(child.options(id=f"c{n}")() for n in range(100)))

    reads, read = [], reading.read
    async with app.worker():
        run, started = await parent.spawn(), 0
        async with aclosing(run.events(descendants=True)) as events:
            while started <= 100:
                started += (await anext(events)).kind == "start"
            for n in range(30):
                if n == 10:  # by now every subscription has been confirmed, and read for
                    counted = lambda *a, **k: reads.append(a[1]) or read(*a, **k)  # noqa: E731
                    monkeypatch.setattr(reading, "read", counted)
                await app.get_run("c7").signal("say", n)
                while (last := await anext(events)).kind != "event":
                    pass
        assert last.data == 29 and len(last.cursor) < 40
        assert len(reads) < 200, "the periodic check may read each child once, but no more"

        monkeypatch.setattr(tree_cursors, "LOG_SECONDS", 0.001)
        logs = await keys(app, "f:*")
        await app.get_run("c7").signal("say", 30)
        [later] = await take(run.events(last.cursor, descendants=True), bool)

        async def has_expired():
            return await keys(app, "f:*") == logs

        await until(has_expired)
        with pytest.raises(HistoryTrimmed, match="expired"):
            await feed(run, later.cursor)
        await run.cancel(force=True)


async def test_a_made_up_cursor_is_refused_and_leads_to_no_other_run(app):
    def cursor(*numbers):
        return "t" + urlsafe_b64encode(msgpack.packb(numbers)).decode().rstrip("=")

    grow = random_tree(app)
    async with app.worker():
        run = await grow.spawn("mine", 0)
        await run.result()
        bad = [3, None, "", "-1", "t", "tA", "l1-1", cursor(), cursor(1, 0, 1, 0), cursor(0, "a")]
        for after in (*bad, cursor(0, 0, 0, 0, 1, 1, 1, 0), cursor(0, 0, 0, -2)):
            with pytest.raises(InvalidArguments, match="after is"):
                await feed(run, after)
        for after in (cursor(0, 0, 0, 1, 1, 0, 1, 0), cursor(0, 0, 0, 999), "999"):
            with pytest.raises(HistoryTrimmed):
                await feed(run, after)
        with pytest.raises(RunNotFound):
            await feed(app.get_run("none"))


async def test_a_browser_that_reconnects_inside_a_childs_secret_is_not_sent_it(app):
    speaker = Speaker(app)

    @app.task
    async def parent() -> None:
        await speaker.Chat.ref("c").say()

    async with serving(app, speaker.Chat, descendants=True) as client:
        run = await parent.spawn()
        browser = Browser(client, run=run.id)
        await speaker.say("Use " + KEY[:14])
        assert not await browser.read(lambda: browser.texts)
        await speaker.say(KEY[14:] + " and ")
        assert not await browser.read(lambda: "and" in "".join(browser.texts.values()))
        speaker.end("result", "go.")
        assert await browser.read()
        assert list(browser.texts.values()) == ["Use [secret] and go."]
        assert [kind for kind, _ in browser.seen].count("end") == 2

        async def get(**query):
            return await client.get("/", params={"run": run.id, **query})

        assert (await get(after=browser.last_id)).status_code == 204
        assert (await get(after="t!")).status_code == 400
        assert frames((await get(after=f"l{'0' * 24}-9")).text)[-1][2] == {"reason": "stale"}
        ends = [body for _, kind, body in frames((await get()).text) if kind == "end"]
        assert [body["parent"] for body in ends] == [run.id, ""]


async def test_every_documented_kind_can_be_asked_for(app):
    async with serving(app, None, kinds=["restart", "shutdown", "taken", "joined"]) as client:
        assert (await client.get("/", params={"run": "none"})).status_code == 404


async def test_a_supervised_child_is_followed_through_restarts_and_generations(app):
    failures = [ValueError(), ValueError()]

    @step
    async def shaky(generation: int) -> None:
        if failures:
            raise failures.pop()

    @app.task
    async def child(generation: int) -> None:
        emit("said", generation)
        await shaky(generation)
        if generation < 2:
            await continue_as_new(generation + 1)

    @app.task
    async def parent() -> None:
        async with Supervisor(backoff=0.001) as supervisor:
            await supervisor.spawn(child, 0)

    async with app.worker():
        run = await parent.spawn()
        events = await feed(run)
        assert said(events) == said(await feed(run)) == [0, 1, 2]
        for at, event in enumerate(events):
            assert sorted(places(await feed(run, event.cursor))) == sorted(places(events[at + 1 :]))


async def test_an_actors_cursor_forgets_failed_children_until_their_turn_is_resumed(app):
    failing = True

    @step
    async def shaky() -> None:
        if failing:
            raise ValueError

    @app.task
    async def child() -> None:
        await shaky()
        emit("said", "at last")

    @app.actor
    class Chat(Actor):
        @handler
        async def say(self) -> None:
            await child()

    def turns_end(count):
        return lambda got: sum(e.kind == "end" and not e.parent for e in got) == count

    async with app.worker():
        runs = [await Chat.ref("c").say.send() for _ in range(12)]
        events = await take(app.events(Chat, "c", descendants=True), turns_end(12))
        assert {event.cursor[0] for event in events} == {"t"}
        failing = False
        await runs[0].resume()
        rest = await take(app.events(Chat, "c", events[-1].cursor, descendants=True), turns_end(1))
        assert said(rest) == ["at last"]


async def test_cursors_outlast_the_log_that_their_reader_has_left(app, monkeypatch):
    monkeypatch.setattr(tree_cursors, "LOG_CHANGES", 1)
    monkeypatch.setattr(tree_feed, "BATCH_ENTRIES", 7)
    grow = random_tree(app)
    async with app.worker():
        run = await grow.spawn("mine", 14)
        events = await feed(run)
        assert len({event.cursor[:25] for event in events if event.cursor[0] == "l"}) > 1
        for at in range(0, len(events), 97):
            check_whole(events[: at + 1] + await feed(run, events[at].cursor), "mine", 14)


@pytest.mark.slow
async def test_a_cursor_outlasts_a_workers_death(fleet):
    module = fleet.deploy("""
        @step
        async def talk(n: int) -> None:
            current_step().stream("Cut " if os.environ.get("HANG") else f"Whole {n}.")
            if os.environ.get("HANG"):
                await asyncio.Event().wait()

        @app.task
        async def child(n: int) -> None:
            await talk(n)

        @app.task
        async def parent() -> None:
            await asyncio.gather(*map(child, range(12)))
    """)
    doomed = await asyncio.to_thread(fleet.start, HANG="1")
    async with module.app:
        run = await module.parent.spawn()
        events = run.events(descendants=True)
        events = await take(events, lambda got: sum(e.kind == "chunk" for e in got) == 12)
        doomed.crash()
        fleet.start(wait=False)
        events += await feed(run, events[-1].cursor)
    assert sorted(texts_of(events)) == sorted(f"Whole {n}." for n in range(12))


@pytest.mark.parametrize("way", ["call", "spawn"])
async def test_children_that_a_turn_revives_after_a_later_one_go_on_where_they_had_ended(app, way):
    failing = True

    @step
    async def shaky() -> None:
        if failing:
            raise ValueError

    @app.task
    async def child(depth: int) -> None:
        emit("said", f"before {depth}")
        await (start(depth + 1) if depth < 2 else shaky())
        emit("said", f"after {depth}")

    async def start(depth):
        await (child(depth) if way == "call" else (await child.spawn(depth)).result())

    @app.actor
    class Chat(Actor):
        @handler
        async def say(self, depth: int) -> None:
            await (start(depth) if depth else asyncio.sleep(0.001))

    async def turns(count, after):
        events = app.events(Chat, "c", after, descendants=True)
        return await take(
            events, lambda g: sum(e.kind == "end" and not e.parent for e in g) == count
        )

    async with app.worker():
        run, _ = await Chat.ref("c").say.send(1), await Chat.ref("c").say.send(0)
        first, failing = await turns(2, 0), False
        await run.resume()
        rest = await turns(1, first[-1].cursor)
        assert said(first + rest) == ["before 1", "before 2", "after 2", "after 1"]
        assert sorted(places(await turns(3, 0))) == sorted(places(first + rest))
        for at, event in enumerate(rest[:-1]):
            assert sorted(places(await turns(1, event.cursor))) == sorted(places(rest[at + 1 :]))


async def test_a_view_leads_to_work_below_ended_runs_and_a_deleted_run_gets_an_end(app):
    @app.task
    async def errand(depth: int) -> None:
        emit("said", depth)
        if depth < 3:
            await errand.options(id=f"e{depth + 1}").spawn(depth + 1)
        else:
            await wait_signal("never")

    @app.actor
    class Chat(Actor):
        @handler
        async def say(self, errands: bool) -> None:
            await (errand(1) if errands else talk("later"))

    def following(after):
        return app.events(Chat, "c", after, descendants=True)

    async with app.worker():
        await Chat.ref("c").say(True)
        await app.get_run("e2").result()
        await phase(app.get_run("e3"), "waiting")
        await Chat.ref("c").say(False)
        async with aclosing(following(str((await app.inspect(Chat, "c")).cursor))) as events:
            while (event := await anext(events)).kind != "event":
                pass
            assert (event.data, event.parent) == (3, "e2")
            await app.get_run("e3").delete()
            live = await take(events, lambda got: got[-1].kind == "end")
        [later] = await take(following(event.cursor), bool)
    for end in live[-1], later:
        assert (end.run_id, end.kind, end.parent) == ("e3", "end", "e2")
    assert live[-1].cursor == later.cursor


@pytest.mark.anyio
async def test_a_chunk_that_comes_with_its_notification_is_not_read(app, monkeypatch):
    speaker, reads, read = Speaker(app), [], reading.read

    async def counted(*args, **kwargs):
        reads.extend([args] if kwargs.get("follow") else [])
        return await read(*args, **kwargs)

    monkeypatch.setattr(reading, "read", counted)
    async with app.worker():
        run = await speaker.start()
        async with aclosing(run.events(descendants=True)) as events:
            for number in range(20):
                await speaker.say(f"{number} ")
                while (event := await anext(events)).kind != "chunk":
                    pass
                assert event.data == f"{number} "
        speaker.end()
        await run.result()
    assert len(reads) < 10
