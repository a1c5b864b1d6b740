"""After a delete, nothing of what was deleted can be decrypted from either store."""

import asyncio
from contextlib import asynccontextmanager, suppress
from itertools import product

import pytest

from perdure import (
    Actor,
    Denied,
    current_step,
    emit,
    handler,
    require_approval,
    step,
    wait_signal,
)
from perdure_actors.replay import actor_log
from perdure_streams.history import mover
from perdure_streams.store.operations import moving, reading
from perdure_streams.store.outbox import OutboxRelay
from tests.streams.store.test_retention import gone, sweep
from tests.support.history import all_moved
from tests.support.processes import phase, until
from tests.support.stored import readable

# Ways of using a run: those that end, and those that do not.
USES = ("done", "streaming", "failed", "resumed", "afresh", "signalled", "denied", "granted")
UNFINISHED = ("delayed", "parked", "waiting", "queued")
# What is deleted.
KINDS = ("task", "message", "actor")
on_sqlite = pytest.mark.parametrize("history_url", ["sqlite"], indirect=True)


@step
async def speak(text: str) -> str:
    for word in (text, " and ", text):
        current_step().stream(word)
        await asyncio.sleep(0)
    return text


class Cases:
    """Runs whose every value has the word `private`, as tasks or as the messages of actors."""

    def __init__(self, app):
        self.app, self.failing, self.diverging = app, True, False

        @app.task
        async def errand(depth: int, text: str) -> str:
            return await errand(depth - 1, text) if depth else await speak(text)

        async def act(use, text):
            emit("said", text)
            if use == "streaming":
                await speak(text)
            elif use in ("failed", "resumed", "afresh"):
                await errand(1, text)
                if self.failing:
                    raise ValueError(text)
            elif use in ("signalled", "waiting", "queued"):
                await speak(await wait_signal("say", str))
            elif use == "parked":
                await speak(text + "!" * self.diverging)
                await wait_signal("say", str)
            elif use in ("denied", "granted"):
                with suppress(Denied):
                    await require_approval("send", {"text": text})
            return text

        @app.task
        async def job(use: str, text: str) -> str:
            return await act(use, text)

        @app.actor
        class Desk(Actor):
            handled: int = 0

            @handler
            async def job(self, use: str, text: str) -> str:
                self.handled += 1
                return await act(use, text)

        self.job, self.Desk = job, Desk

    async def start(self, kind, use):
        # Messages that end share an actor. One that does not keeps its own waiting.
        key = "waiting" if use == "queued" else use if use in UNFINISHED else "shared"
        options = {"delay": 3600} if use == "delayed" else {}
        if kind == "task":
            return await self.job.options(**options).spawn(use, f"private {use}")
        return await self.Desk.ref(key).job.options(**options).send(use, f"private {use}")

    async def make(self, kind):
        app, runs = self.app, []
        async with app.worker():
            for use in (*USES, *UNFINISHED):
                self.failing = True
                runs.append(run := await self.start(kind, use))
                await self.drive(run, use, kind)
        self.diverging = True
        async with app.worker():
            parked = runs[len(USES) + UNFINISHED.index("parked")]
            await parked.signal("say", "private signal")
            await phase(parked, "parked")
        return runs

    async def drive(self, run, use, kind):
        approvals = self.app.approvals
        if use in ("failed", "resumed", "afresh"):
            await phase(run, "failed")
            self.failing = False
        if use in ("resumed", "afresh"):
            await run.resume(fresh=use == "afresh")
        elif use in ("signalled", "delayed", "queued"):
            await run.signal("say" if use == "signalled" else "unread", "private signal")
        elif use == "denied":
            (request,) = await until(approvals.pending)
            await approvals.deny(request.id, "private reason", by="private person")
        elif use == "granted":
            (request,) = await until(approvals.pending)
            await approvals.grant(request.id, by="private person")
        if use in USES and use != "failed":
            await phase(run, "done")
        elif use in ("parked", "waiting"):
            await until(lambda: waits_for_a_signal(run))


async def waits_for_a_signal(run):
    return "signal" in ((await run.status()).waiting_for or "")


@asynccontextmanager
async def stays_hot(app):
    yield


@asynccontextmanager
async def has_moved(app):
    store = app.client.store
    for partition in range(store.partitions):
        while (await moving.backlog(store, partition)).quiet_for >= 0:
            await mover.take_turn(store, partition, 0)
    yield


@asynccontextmanager
async def is_moving(app):
    """The block runs when turns have written to the database, and before they end."""
    store = app.client.store
    turns = [await moving.begin_turn(store, n, 0) for n in range(store.partitions)]
    for turn in turns:
        await mover._write(store, turn)
    yield
    for turn in turns:
        await moving.end_turn(store, turn, [], [])


@asynccontextmanager
async def has_a_late_mover(app):
    """The block runs when turns have read their work, and before they write it."""
    store = app.client.store
    turns = [await moving.begin_turn(store, n, 0) for n in range(store.partitions)]
    yield
    for turn in turns:
        if await mover._write(store, turn):
            await moving.end_turn(store, turn, [], [])


@pytest.mark.parametrize(
    ("history_url", "kind", "where"),
    [
        *(("sqlite", *case) for case in product(KINDS, [stays_hot, has_moved, is_moving])),
        ("sqlite", "message", has_a_late_mover),
        *(pytest.param("postgresql", kind, has_moved, marks=pytest.mark.slow) for kind in KINDS),
    ],
    indirect=["history_url"],
)
async def test_nothing_of_a_deleted_run_can_be_decrypted(app, server, kind, where):
    app.hot, cases = 600, Cases(app)
    runs = await cases.make(kind)
    async with app:
        async with where(app):
            places = await readable(server, app, "private")
            has_rows = any(place.startswith("perdure_segments") for place in places)
            assert places and has_rows == (where in (has_moved, is_moving))
            for run in runs if kind != "actor" else ():
                await run.delete()
            for key in ("shared", *UNFINISHED) if kind == "actor" else ():
                await app.delete(cases.Desk, key)
        assert await readable(server, app, "private") == []
        if kind == "message":
            assert (await app.state(cases.Desk, "shared")).handled == len(USES) - 1


@pytest.fixture
def Inbox(app):
    @app.actor
    class Inbox(Actor):
        count: int = 0

        @handler
        async def note(self, text: str) -> None:
            self.count += 1

        @handler
        async def listen(self) -> str:
            return await wait_signal("say", str)

    return Inbox


@on_sqlite
@pytest.mark.parametrize("hot", [600, 0])
async def test_a_snapshot_has_no_early_signal_and_yet_its_run_gets_it(
    app, server, Inbox, monkeypatch, hot
):
    monkeypatch.setattr(actor_log, "SNAPSHOT_BYTES", 0)
    app.hot, inbox = hot, Inbox.ref("a")
    async with app:
        await inbox.note.send("first")
        blocker, deleted, kept = [await inbox.listen.send() for _ in range(3)]
        await deleted.signal("say", "private")
        await kept.signal("say", "public")
    async with app.worker():
        await phase(blocker, "waiting")
        if not hot:
            await all_moved(app)
    async with app:
        assert (await reading.load(app.client.store, "Inbox/a")).base >= 6
        await deleted.delete()
        assert await readable(server, app, "private") == []
        await blocker.signal("say", "go")
    async with app.worker():
        assert await kept.result() == "public"


@on_sqlite
@pytest.mark.parametrize("hot", [600, 0])
async def test_a_message_can_be_deleted_after_retention_has_removed_its_run(
    app, server, Inbox, hot
):
    app.hot, note = hot, Inbox.ref("a").note
    async with app:  # or a load between them could take a snapshot, below which retention trims
        runs = [await call.send("private") for call in (note, note.options(id="given"))]
        last = await note.send("public")
    async with app.worker():
        await last.result()
        if not hot:
            await all_moved(app)
        await sweep(app)
        assert await gone(runs[0]) and await readable(server, app, "private")
        for run in runs:
            await run.delete()
        assert await readable(server, app, "private") == []
        assert await readable(server, app, "public")
        assert (await app.state(Inbox, "a")).count == 3


@on_sqlite
@pytest.mark.parametrize("held_in", ["outbox", "d:"])
async def test_a_signal_on_its_way_goes_with_the_run_that_it_is_for(
    app, server, monkeypatch, held_in
):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4")

    @app.task
    async def idle() -> None: ...

    @app.task
    async def tell(to: str) -> None:
        await wait_signal("go")
        await app.get_run(to).signal("say", "private")

    async def nothing(*_):
        await asyncio.sleep(0.01)

    async with app.worker():
        store = app.client.store
        assert store.partition_of("teller") != store.partition_of("hearer")
        hearer = await idle.options(id="hearer").spawn()
        teller = await tell.options(id="teller").spawn(hearer.id)
        await hearer.result(), await all_moved(app)
    with monkeypatch.context() as stalled:  # as if the worker died before it got to this
        if held_in == "outbox":
            stalled.setattr(OutboxRelay, "wake", lambda *_: None)
        stalled.setattr(mover, "restore_wanted", nothing)
        async with app.worker():
            await teller.signal("go")

            async def is_held():
                return any(p.startswith(held_in) for p in await readable(server, app, "private"))

            await until(is_held)
    async with app:
        await hearer.delete()
        # The sender's own stream has what it sent.
        assert [p for p in await readable(server, app, "private") if p.startswith(held_in)] == []
