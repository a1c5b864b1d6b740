"""Finding and counting runs in the history store."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median
from typing import Any

import msgpack
import uvloop

from benchmarks.features import Figure
from benchmarks.processes import BenchmarkError
from benchmarks.redis_server import new_server
from perdure import App, current_step, step
from perdure.ops.cli.runs import newest
from perdure_actors.client.listing import Filter
from perdure_streams.history import mover
from perdure_streams.history.rows import Mark, MovedRun
from perdure_streams.protocol.tags import stored_tags
from perdure_streams.store.operations import moving
from perdure_streams.store.store import Store
from tests.support.servers.postgres import PostgresServer

ROUNDS = 15
PAGE = 50
PROJECTS, NAMES = 200, 5
#: One run in so many has failed.
RARE = 1001
#: The runs of a turn: while loading, and in the last turns, which are timed and are a mover's size.
BULK, TURN, TIMED_TURNS = 20_000, 256, 8
MONTH = datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 2, 1, tzinfo=UTC)


async def _moved_run(app: App) -> MovedRun:
    """The row of a real run, which the others are made from."""

    @step
    async def ask() -> None:
        current_step().usage(1000, 200, 0.01)

    @app.task
    async def answer() -> None:
        await ask()

    store = app.client.store
    async with app.worker():
        run = await answer.spawn()
        await run.result()
    while not (found := await store.history.call(lambda db: db.runs(Mark(0, 0), [run.id]))):
        await mover.take_turn(store, 0, 0)
    return found[run.id]


def _created(number: int, count: int) -> datetime:
    return MONTH[0] + (MONTH[1] - MONTH[0]) * number // count


def _copy(model: MovedRun, number: int, count: int) -> MovedRun:
    run_id, created = random.randbytes(12).hex(), round(_created(number, count).timestamp() * 1e6)
    fields = model.fields | {
        "actor": f"/{run_id}",
        "name": f"task-{random.randrange(NAMES)}",
        "phase": "done" if number % RARE else "failed",
        "created": created,
        "ended_at": created // 1000 + 500,
        "project": f"project-{number % PROJECTS}",
        "session": f"session-{number // 10}",
        "tags": stored_tags({"region": "eu", "order": str(number)}),
    }
    return replace(model, id=run_id, record=msgpack.packb(fields))


async def _write(store: Store, runs: list[MovedRun]) -> float:
    """Store them in one turn, as a mover does. Returns the seconds that the database took."""
    begun = await moving.begin_turn(store, 0, moving.ONLY_ORDERS)
    assert begun is not None
    database = await store.history.call(lambda database: database)
    turn, began = begun._replace(runs=runs), time.perf_counter()
    await asyncio.to_thread(database.write, turn)  # a bulk turn may outlast a call's patience
    took = time.perf_counter() - began
    await moving.end_turn(store, turn, [], [])
    return took


async def _fill(app: App, count: int) -> float:
    """Returns how many runs a second the last turns wrote."""
    store, model, bulk = app.client.store, await _moved_run(app), count - TURN * TIMED_TURNS
    starts, times = [*range(0, bulk, BULK), *range(bulk, count, TURN)], []
    for first, end in zip(starts, [*starts[1:], count], strict=True):
        times.append(await _write(store, [_copy(model, n, count) for n in range(first, end)]))
    return TURN * TIMED_TURNS / sum(times[-TIMED_TURNS:])


async def _ms(read: Callable[[], Awaitable[Any]], expected: int) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        found = await read()
        times.append(time.perf_counter() - began)
        if found != expected:
            raise BenchmarkError(f"{read} gave {found}, and not {expected}")
    return 1000 * median(times)


async def _figures(app: App, database: str, count: int) -> list[Figure]:
    async def page(where: Filter) -> int:
        return len(await newest(app, where, PAGE))

    async def runs_counted(since: datetime, until: datetime) -> int:
        totals = await app.usage("project", since=since, until=until)
        return sum(spent.input_tokens for spent in totals.values()) // 1000

    what = (
        f"{database}, {count:,} runs of one month in {PROJECTS} projects, each with usage and two "
        f"tags: writing their rows, {TURN} in a turn"
    )
    figures = [Figure(what, await _fill(app, count), "runs/s")]
    failed = len(range(0, count, RARE * PROJECTS))
    searches = {
        "the run with a tag": (Filter(tags={"order": "1234"}), 1),
        "the same, with a tag that all have": (Filter(tags={"region": "eu", "order": "1234"}), 1),
        f"the newest {PAGE} runs": (Filter(), PAGE),
        f"{PAGE} runs from the middle": (Filter(until=_created(count // 2, count)), PAGE),
        f"{PAGE} runs of a project": (Filter(project="project-1"), min(count // PROJECTS, PAGE)),
        "a project's failed runs": (Filter("failed", project="project-0"), failed),
    }
    for name, (where, expected) in searches.items():
        took = await _ms(partial(page, where), expected)
        figures.append(Figure(f"{database}: {name}", took, "ms", at_most=50))
    # Almost a whole day at each end has to be added up run by run.
    hour = timedelta(hours=1)
    inner = MONTH[0] + hour, MONTH[1] - hour
    within = sum(inner[0] <= _created(number, count) < inner[1] for number in range(count))
    periods = {"the month's": (MONTH, count), "but for an hour at each end, its": (inner, within)}
    for name, (period, expected) in periods.items():
        took = await _ms(partial(runs_counted, *period), expected)
        figures.append(Figure(f"{database}: {name} usage by project", took, "ms", at_most=200))
    return figures


async def _both(count: int) -> list[Figure]:
    async with new_server() as (_, folder):
        async with App("lite", history=f"sqlite:///{folder}/history.sqlite") as app:
            figures = await _figures(app, "SQLite", count)
        with PostgresServer(fsync="on") as server:
            async with App("fleet", history=server.url()) as app:
                return figures + await _figures(app, "PostgreSQL", count)


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(_both(10_000 if quick else 1_000_000))
