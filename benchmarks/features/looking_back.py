"""Transcripts, forks and pinned runs, at a usual size and at ten times it."""

import os
from typing import Any

import uvloop

from benchmarks.apps.work import prose
from benchmarks.features import Figure
from benchmarks.features._program import Chat, app, brood, pinned_wait, sequence, stumble
from benchmarks.features._rig import APP, Rig, elapsed_ms, median_ms, new_rig
from benchmarks.processes import SCRIPTS, until
from benchmarks.workloads import expect
from perdure import Run

ROUNDS = 5


async def reaches(run: Run[Any], phase: str) -> None:
    async def has_reached() -> bool:
        return (await run.status()).phase == phase

    await until(has_reached, f"a run to be {phase}", every=0.01)


async def fork_and_await(run: Run[Any], at: int) -> None:
    expect("the fork's result", await (await run.fork(at=at)).result(), await run.result())


async def long_run(steps: int) -> list[Figure]:
    async def read_all() -> None:
        indexes = [each.arguments["index"] for each in await run.steps()]
        expect("the steps' arguments", indexes, list(range(steps)))

    async def go_back() -> None:
        await failed.resume(at=last_good)
        await reaches(failed, "failed")

    run, failed = await sequence.spawn(steps), await stumble.spawn(steps)
    await run.result()
    await reaches(failed, "failed")
    last, last_good = (await run.steps())[-1].seq, (await failed.steps())[-1].seq
    what = f"A run of {steps:,} steps: read them with their arguments; median of {ROUNDS}"
    return [
        Figure(what, await median_ms(read_all, ROUNDS), "ms"),
        Figure(
            f"Fork it at its last step, and await the fork; median of {ROUNDS}",
            await median_ms(lambda: fork_and_await(run, last), ROUNDS),
            "ms",
        ),
        Figure(
            "Resume such a run at its last step, until it ends", await elapsed_ms(go_back()), "ms"
        ),
    ]


async def many_children(children: int) -> Figure:
    run = await brood.spawn(children)
    await run.result()
    first = (await run.steps())[0].seq
    took = await median_ms(lambda: fork_and_await(run, first), ROUNDS)
    what = f"Fork before {children:,} children, which run again, and await it; median of {ROUNDS}"
    return Figure(what, took, "ms")


async def long_chat(turns: int) -> list[Figure]:
    async def talk() -> None:
        for turn in range(turns - 1):
            await say(prose(turn))

    async def read_last() -> None:
        (step,) = await run.steps()
        expect("the history's length", len(step.arguments["history"]), 2 * turns - 1)

    say = Chat.ref(str(turns)).say
    took = await elapsed_ms(talk()) / (turns - 1)
    run = await say.send(prose(turns))
    await run.result()
    what = f"A chat of {turns:,} turns, whose step is given all its messages of 1 KB: the mean turn"
    return [
        Figure(what, took, "ms"),
        Figure(
            f"Read what its last step was given; median of {ROUNDS}",
            await median_ms(read_last, ROUNDS),
            "ms",
        ),
    ]


async def pinned_wakes(rig: Rig, runs: int) -> list[Figure]:
    """Half of the runs are woken before a newer version has a worker, and half after."""

    async def start_worker(version: str) -> None:
        os.environ["PERDURE_VERSION"] = version
        await rig.start(SCRIPTS / "perdure", "worker", APP, "--grace=0")
        del os.environ["PERDURE_VERSION"]

    async def wake() -> None:
        run = waiting.pop()
        await run.signal("go", True)
        expect("the version that woke the run", await run.result(), "old")

    rig.stop_worker()
    await start_worker("old")
    waiting = [await pinned_wait.spawn() for _ in range(2 * runs)]
    for run in waiting:
        await reaches(run, "waiting")
    alone = await median_ms(wake, runs)
    await start_worker("new")
    expect("the newest version", [v.name for v in await app.versions.list() if v.newest], ["new"])
    return [
        Figure(f"Signal a pinned run and await it; median of {runs}", alone, "ms"),
        Figure("The same once a newer version has a worker", await median_ms(wake, runs), "ms"),
    ]


async def measure_all(quick: bool) -> list[Figure]:
    figures = []
    async with new_rig() as rig:
        for steps in (10,) if quick else (1000, 10_000):
            figures += await long_run(steps)
        figures += [await many_children(count) for count in ((3,) if quick else (50, 500))]
        for turns in (10,) if quick else (200, 2000):
            figures += await long_chat(turns)
        return figures + await pinned_wakes(rig, 3 if quick else 101)


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
