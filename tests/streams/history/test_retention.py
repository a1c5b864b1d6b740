"""Retention comes to the same end whether or not what it removes has moved."""

import asyncio
import os
import random
from contextlib import suppress

import pytest

from perdure import (
    Actor,
    App,
    Budget,
    HistoryTrimmed,
    RunNotFound,
    continue_as_new,
    handler,
    wait_signal,
)
from perdure_streams.errors import HistoryUnavailable
from perdure_streams.history.database import Database
from perdure_streams.history.mover import settle
from perdure_streams.store.admin import retention
from perdure_streams.store.operations import expiry, moving, reading
from tests.streams.store.test_retention import PADDING, declare_log, gone, sweep, trimmed
from tests.support.history import all_moved, keys, rows
from tests.support.processes import phase, until
from tests.support.stored import readable

PHASES = {"return": "done", "raise": "failed", "wait": "waiting", "renew": "waiting"}


def random_tree(rng, label, depth):
    children = [random_tree(rng, f"{label}.{n}", depth - 1) for n in range(rng.randint(0, depth))]
    # A run that fails would cancel its waiting children, at a point that differs from run to run.
    waits_below = any(PHASES[node["end"]] == "waiting" for node in nodes(children))
    end = rng.choice(["return", "return", "wait", "renew", *["raise", "raise"] * (not waits_below)])
    actor = f"depth {depth}" if end in ("return", "raise") and rng.random() < 0.4 else None
    choices = {"given": rng.random() < 0.4, "budget": rng.random() < 0.15}
    return {"label": label, "end": end, "actor": actor, "children": children, **choices}


def nodes(trees):
    for tree in trees:
        yield tree
        yield from nodes(tree["children"])


class Forest:
    """Grows such trees in an app. A run's session is its label, since drawn ids differ."""

    def __init__(self, app):
        self.app, self.runs = app, {}

        async def act(node):
            for child in node["children"]:
                run = await self.start(child)
                if PHASES[child["end"]] != "waiting":
                    with suppress(ValueError):
                        await run.result()
            if node["end"] == "raise":
                raise ValueError(node["label"])
            if node["end"] == "renew":
                await asyncio.sleep(0.002)  # a child of the very same millisecond would be kept
                continue_as_new(node | {"end": "wait", "children": []})
            if node["end"] == "wait":
                await wait_signal("go")

        @app.task
        async def grow(node: dict) -> None:
            await act(node)

        @app.actor
        class Branch(Actor):
            grown: int = 0

            @handler
            async def grow(self, node: dict) -> None:
                await act(node)
                self.grown += 1

        self.grow, self.Branch = grow, Branch

    async def start(self, node):
        options = {"session": node["label"]}
        options |= {"id": node["label"]} if node["given"] else {}
        options |= {"budget": Budget(tokens=10)} if node["budget"] else {}
        if node["actor"]:
            return await self.Branch.ref(node["actor"]).grow.options(**options).send(node)
        return await self.grow.options(**options).spawn(node)

    async def plant(self, trees):
        wanted = {node["label"]: PHASES[node["end"]] for node in nodes(trees)}

        async def grown():
            found = [await run.status() async for run in self.app.runs()]
            self.runs = {status.session: self.app.get_run(status.id) for status in found}
            busy = any(s.phase == "waiting" and "signal" not in s.waiting_for for s in found)
            return not busy and {status.session: status.phase for status in found} == wanted

        await asyncio.gather(*map(self.start, trees))
        await until(grown)

    async def look(self):
        """What can be told of each run, be it whole, a tombstone or gone."""
        labels, seen = {run.id: label for label, run in self.runs.items()}, {}
        for label, run in self.runs.items():
            with suppress(RunNotFound):
                status = await run.status()
                children = [labels[child] for child in status.children]
                seen[label] = (status.phase, status.ended is not None, children)
        seen["listed"] = sorted([labels[run.id] async for run in self.app.runs()])
        counts = await reading.counts(self.app.client.store)
        seen["counted"] = {key: count.runs for key, count in counts.items()}
        states = [await self.app.state(self.Branch, f"depth {n}") for n in range(4)]
        return seen | {"states": [state.grown for state in states]}

    async def has_moved(self):
        """A run under a budget stays listed, for later, while its child is in Redis."""
        store = self.app.client.store
        backlogs = [await moving.backlog(store, n) for n in range(store.partitions)]
        return all(each.quiet_for <= 0 for each in backlogs) and not await keys(self.app, "s:*")

    async def swept(self, age):
        """What is left once passes change nothing, each of which finds all that is quiet moved."""
        store, seen = self.app.client.store, [None, 1, 2]
        while seen[-1] != seen[-3]:
            if store.history.in_use:
                await until(self.has_moved)
            await sweep(self.app, age, passes=1)
            await settle(store)
            seen.append(await self.look())
        return seen[-1]


async def life_of(app, seed):
    rng, forest = random.Random(seed), Forest(app)
    trees = [random_tree(rng, str(n), 3) for n in range(6)]
    waiting = [node["label"] for node in nodes(trees) if PHASES[node["end"]] == "waiting"]
    rng.shuffle(waiting)
    async with app.worker():
        await forest.plant(trees)
        seen = [await forest.swept(3600), await forest.swept(0)]
        for some in (waiting[::2], waiting[1::2]):
            for label in some:
                await forest.runs[label].signal("go")
                await forest.runs[label].result()
            seen.append(await forest.swept(0))
        assert "runs" not in (await rows(app) if app.client.store.history.in_use else ())
        left = {key for key in await keys(app) if key[0] not in "astz"}
        assert left == {f"r:{forest.runs[n['label']].id}" for n in nodes(trees) if n["given"]}
    return seen


# PERDURE_TEST_SEEDS=100 tries more forests.
@pytest.mark.parametrize("history_url", ["sqlite"], indirect=True)
@pytest.mark.parametrize("seed", range(int(os.environ.get("PERDURE_TEST_SEEDS", 2))))
async def test_an_app_ends_up_the_same_with_and_without_a_history_store(app, seed, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "4" if seed % 2 else "1")
    monkeypatch.delenv("PERDURE_HISTORY_URL", raising=False)
    monkeypatch.setattr(retention, "COLD_RUNS", 7)
    hot = await life_of(App(app.name + "-hot", app.url), seed)
    assert hot[0]["listed"] != hot[1]["listed"] != hot[-1]["listed"] == []
    assert await life_of(app, seed) == hot


async def test_a_cold_history_is_trimmed_up_to_the_first_run_that_stays(app, server, monkeypatch):
    monkeypatch.setattr(retention, "COLD_ENTRIES", 16)
    Log = declare_log(app)
    log = Log.ref("a")

    @app.task
    async def holder() -> None:
        await log.add(1, "held")
        await wait_signal("go")

    async def fill(text):
        for _ in range(40):
            await log.add(1, PADDING + text)

    async with app.worker():
        await fill("the oldest")
        parent = await holder.spawn()
        await until(lambda: signal_is_awaited(parent))
        await fill("later")
        await all_moved(app)
        await sweep(app, retention=3600)
        assert await trimmed(app, "Log/a") == 0
        await sweep(app)
        (held,) = (await parent.status()).children
        origin = (await reading.run_record(app.client.store, held)).origin
        assert await trimmed(app, "Log/a") == origin - 1
        assert await readable(server, app, "the oldest") == []
        assert (await anext(app.events(Log, "a", after=origin - 1))).run_id == held
        with pytest.raises(HistoryTrimmed):
            await anext(app.events(Log, "a", after=5))
        await parent.signal("go")
        await parent.result()
        await all_moved(app)
        await sweep(app)
        assert await trimmed(app, "Log/a") > origin
        assert await log.add(1) == 82


async def signal_is_awaited(run):
    return "signal" in ((await run.status()).waiting_for or "")


async def test_a_finished_task_that_is_held_sheds_generations_and_is_then_left_alone(
    app, server, monkeypatch
):
    @app.task
    async def loop(generation: int, padding: str) -> int:
        if generation < 100:
            continue_as_new(generation + 1, f"{PADDING} generation {generation}.")
        return generation

    @app.task
    async def holder() -> None:
        await loop.options(id="loop")(0, "")
        await wait_signal("go")

    async with app.worker():
        parent = await holder.spawn()
        await until(lambda: signal_is_awaited(parent))
        await all_moved(app)
        assert await readable(server, app, "generation 1.")
        await sweep(app)
        await all_moved(app)
        assert await readable(server, app, "generation 1.") == []
        monkeypatch.delattr(expiry, "claim_cold")  # nothing may be restored again
        await sweep(app)
        assert await app.get_run("loop").result() == 100


async def test_with_the_database_down_only_what_no_cold_parent_may_hold_goes(app, monkeypatch):
    @app.task
    async def child() -> None:
        await wait_signal("go")

    @app.task
    async def parent() -> str:
        return (await child.spawn()).id

    def down(*_):
        raise HistoryUnavailable("It is down.")

    async def family():
        run = await parent.spawn()
        return run, app.get_run(await run.result())

    async def end(run):
        await run.signal("go")
        await phase(run, "done")

    async with app.worker():
        cold = await family()
        await all_moved(app)
    app.hot = 600
    async with app.worker():
        hot = await family()
        await end(cold[1]), await end(hot[1])
        with monkeypatch.context() as patched:
            patched.setattr(Database, "reading", down)
            await sweep(app, settled=False)
            left = {key for key in await keys(app) if key.startswith("r:")}
            assert left == {f"r:{cold[1].id}"}

        async def all_gone():
            await sweep(app, settled=False)
            with suppress(HistoryUnavailable):
                return await gone(cold[0]) and await gone(cold[1])

        await until(all_gone)
