"""Actors are damaged on a real server, in the middle of a run, and given to a real worker.

FUZZ_SEEDS=0:500 tries more.
"""

import asyncio
import os
import random
import re
import sys
from collections import Counter
from contextlib import aclosing, suppress
from types import SimpleNamespace

import pytest

from perdure import (
    Actor,
    App,
    PerdureError,
    Retry,
    current_step,
    emit,
    handler,
    step,
    wait_signal,
)
from tests.support.processes import until
from tests.support.records import read_record
from tests.support.servers import RedisServer
from tests.verification.fuzz.damage import MALFORMED, PLAUSIBLE, Stored

pytestmark = pytest.mark.redis_only("it damages the keys of actors")

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:6").split(":")))
# Long enough to be sealed, and to cause a snapshot.
LONG = "word " * 4000
# It says what is wrong, and a Python error's own words do not.
CLEAR = re.compile(r"damaged|missing|does not fit|that the class lacks")


def declare(app):
    ran = Counter()

    @step(retry=Retry(attempts=2, backoff=0.001))
    async def fetch(key: str, text: str) -> str:
        ran[key] += 1
        if current_step().attempt == 1:
            raise ConnectionError
        return text

    @step(at_most_once=True)
    async def look_up(key: str) -> None:
        ran[key] += 1
        raise KeyError("absent")

    @app.task
    async def count(text: str) -> int:
        return len(text)

    @app.actor
    class Notebook(Actor):
        pages: list[str] = []
        index: dict[str, int] = {}

        @handler
        async def write(self, text: str) -> None:
            self.index[text[:4]] = len(self.pages)
            self.pages.append(text)

        @handler
        async def review(self, text: str) -> int:
            self.pages.append(await fetch(self.key, text))
            await self.commit()
            with suppress(KeyError):
                await look_up(self.key)
            emit("reviewed", {"pages": len(self.pages)})
            size = await count(text)
            await asyncio.sleep(0.001)
            self.pages.append(await wait_signal("first", str))
            return size + await wait_signal("last", int)

        @handler
        async def read(self) -> tuple[list[str], dict[str, int]]:
            return self.pages, self.index

    return Notebook, ran


class Bench:
    def __init__(self, server, folder):
        self.app, self.redis, self.mark = App("fuzz", server.url), server.client(), folder / "ran"
        self.notebook, self.ran = declare(self.app)
        self.code = f"open({str(self.mark)!r}, 'w')"
        (folder / "planted.py").write_text(self.code)

    async def prepare(self, key):
        book = self.notebook.ref(key)
        for text in (LONG, "one", "two"):
            await book.write(text)
        review = await book.review.send("to ann@example.com")
        await review.signal("first", "three")

        async def reached_the_last_wait():
            return (await review.status()).waiting_for == "the signal last"

        await until(reached_the_last_wait)
        return SimpleNamespace(key=key, review=review, read=await book.read.send(), what="intact")

    def damage(self, case, how, seed):
        stream, snapshot = (self.key(family, case) for family in "sz")
        entries, vault = dict(self.redis.xrange(stream)), self.app.client.store.vault
        stored = Stored(entries, self.redis[snapshot], vault, self.code, "planted")
        how(random.Random(f"{how.__name__} {seed}"), stored)
        case.what = f"{how.__name__}, seed {seed}, {stored.what}"
        with self.redis.pipeline() as pipe:
            pipe.delete(stream, snapshot)
            for id_, fields in stored.entries.items():
                pipe.xadd(stream, fields, id_)
            if stored.snapshot is not None:
                pipe.set(snapshot, stored.snapshot)
            pipe.execute()

    def key(self, family, case):
        return f"fuzz:{{0}}:{family}:Notebook/{case.key}"

    async def carry_on(self, case):
        """Wake the actor, and say what came of its two runs once no worker has it any more."""
        await case.review.signal("last", 1)
        leases = set()

        def at_rest():
            """A false record can make a run wait for what never comes, under lease after lease."""
            leases.add(read_record(self.redis, self.key("a", case)).get("ready"))
            return None in leases or len(leases) > 20

        await until(at_rest, case.what)
        case.outcomes = [await attempt(self.outcome(run)) for run in (case.review, case.read)]
        case.state = await attempt(self.app.state(self.notebook, case.key))
        case.events = await attempt(self.events(case))

    async def outcome(self, run):
        status = await run.status()
        return await run.result() if status.phase.finished or status.error else status.phase

    async def events(self, case):
        """Reading goes on for ever, so it ends at an event that is put last for that."""
        last = await self.notebook.ref(case.key).write.options(delay=3600).send("later")
        async with aclosing(self.app.events(self.notebook, case.key)) as events:
            async for event in events:
                if event.run_id == last.id:
                    return


async def each(function, items):
    """A few at a time: they poll, on the loop that the worker needs too."""
    room = asyncio.Semaphore(16)

    async def one(item):
        async with room:
            return await function(item)

    return await asyncio.gather(*map(one, items))


async def attempt(call):
    try:
        return await call
    except Exception as error:
        return error


@pytest.fixture
def bench(seal_key, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")
    monkeypatch.syspath_prepend(tmp_path)
    with RedisServer() as server:
        yield Bench(server, tmp_path)


async def fuzz(bench, ways, monkeypatch):
    """Returns an intact actor's case and the damaged ones', having checked what holds for all."""
    plan = [(how, seed) for how in ways for seed in SEEDS]
    async with bench.app:
        async with bench.app.worker():
            intact, *cases = await each(bench.prepare, map(str, range(len(plan) + 1)))
        for case, (how, seed) in zip(cases, plan, strict=True):
            bench.damage(case, how, seed)
        bench.ran.clear()
        monkeypatch.setattr("perdure_actors.worker.activation.Activation._linger", lambda _: 0.01)
        async with bench.app.worker():
            await each(bench.carry_on, [*cases, intact])
            # The worker still serves, and a damaged actor can be deleted and used again.
            await asyncio.gather(*(bench.app.delete(bench.notebook, case.key) for case in cases))
            for case in cases:
                assert await bench.notebook.ref(case.key).read() == ([], {})
    pages = [LONG, "one", "two", "to ann@example.com", "three"]
    assert intact.outcomes == [19, (pages, {"word": 0, "one": 1, "two": 2})]
    assert not bench.mark.exists() and "planted" not in sys.modules
    return intact, cases


def is_clear(outcome):
    return isinstance(outcome, PerdureError) and bool(CLEAR.search(str(outcome)))


def complaints(case, intact, ran):
    if ran:
        yield "a recorded step ran again"
    review, read = case.outcomes
    if review != intact.outcomes[0] and not is_clear(review):
        yield f"the run gave {review!r:.200}"
    pages, index = intact.outcomes[1]
    # Behind a parked run the next one waits. A run that failed keeps only what it had committed.
    fair = ["queued", (pages[:-1], index)] if is_clear(review) else [(pages, index)]
    if read not in fair and not is_clear(read):
        yield f"the next run gave ...{repr(read)[-100:]}"
    if isinstance(case.state, Exception) and not is_clear(case.state):
        yield f"reading the state raised {case.state!r:.200}"
    if case.events is not None and not is_clear(case.events):
        yield f"reading the events raised {case.events!r:.200}"


async def test_malformed_data_gives_the_right_answer_or_a_clear_error(bench, monkeypatch):
    intact, cases = await fuzz(bench, MALFORMED, monkeypatch)
    found = [
        f"{case.what}: {complaint}"
        for case in cases
        for complaint in complaints(case, intact, bench.ran[case.key])
    ]
    assert not found, "\n".join(found)
    # Damage to what no load reads is harmless, but most of it must have been met.
    assert sum(is_clear(case.outcomes[0]) for case in cases) > len(cases) / 2


async def test_any_damage_stays_in_its_actor_and_runs_no_code(bench, monkeypatch):
    intact, cases = await fuzz(bench, PLAUSIBLE, monkeypatch)
    found = [
        f"{case.what}: reading raised {error!r}"
        for case in cases
        for error in (case.state, case.events)
        if isinstance(error, Exception) and not isinstance(error, PerdureError)
    ]
    assert not found, "\n".join(found)
    assert any(case.outcomes != intact.outcomes for case in cases)


async def test_a_missing_snapshot_is_not_taken_for_an_empty_state(bench):
    """No change follows the snapshot here, so none can be found not to fit."""
    async with bench.app:
        async with bench.app.worker():
            await bench.notebook.ref("only").write(LONG)
            await until(lambda: bench.redis.exists("fuzz:{0}:z:Notebook/only"))
        bench.redis.delete("fuzz:{0}:z:Notebook/only")
        with pytest.raises(PerdureError, match="snapshot of this actor is missing"):
            await bench.app.state(bench.notebook, "only")
