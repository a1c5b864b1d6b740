"""Each feature through each interface, at a usual size and at ten times it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import uvloop

from benchmarks.features import Figure
from benchmarks.features._program import (
    Chat,
    agent,
    announce,
    app,
    ask,
    echo_text,
    listen,
    sequence,
)
from benchmarks.features._rig import APP, elapsed_ms, new_rig
from benchmarks.features.payloads import text
from benchmarks.processes import HOST, ROOT, SCRIPTS, output_of, until
from benchmarks.workloads import expect, repeat
from perdure import ApprovalRequest, Run, RunNotFound
from perdure.blocking import BlockingClient


@dataclass
class Ways:
    """One job through each interface. Each way returns what `wanted` is checked against."""

    wanted: object
    awaiting: Callable[[], Awaitable[object]]
    blocking: Callable[[], object]
    command: Callable[[], object] | None = None
    stream: Callable[[], object] | None = None
    #: For a job that uses something up: what precedes each round, untimed.
    before: Callable[[], Awaitable[object]] | None = None
    #: Waits for what the job set off, and raises if that does not come. It is timed with the job.
    effect: Callable[[], Awaitable[object]] | None = None


def perdure(*words: str) -> str:
    return output_of(SCRIPTS / "perdure", *words, "--app", APP, "--json", cwd=ROOT)


def parsed(*words: str) -> Any:
    return json.loads(perdure(*words))


async def then(job: Awaitable[Any], convert: Callable[[Any], object]) -> object:
    return convert(await job)


async def counted(items: AsyncIterator[object]) -> int:
    return sum([1 async for _ in items])


async def reaches(run: Run[Any], phase: str) -> None:
    await until(lambda: then(run.status(), lambda s: s.phase == phase), phase, every=0.001)


async def pending(project: str, size: int) -> None:
    """Fill a project with so many requests for approval."""
    missing = size - len(await app.approvals.pending(project))
    await repeat(missing, ask.options(project=project).spawn)

    async def all_pending() -> bool:
        return len(await app.approvals.pending(project)) == size

    await until(all_pending, "the requests", every=0.02)


class Features:
    """Each method sets up a job of the given size."""

    def __init__(self, client: BlockingClient, web: httpx.Client, folder: Path) -> None:
        self.client, self.web, self.folder = client, web, folder

    def _file(self, value: object) -> str:
        path = self.folder / "argument.json"
        path.write_text(json.dumps(value))
        return f"@{path}"

    async def call(self, size: int) -> Ways:
        value = text(1000 * size)
        file = self._file(value)
        return Ways(
            True,
            lambda: then(echo_text(value), value.__eq__),
            lambda: self.client.call(echo_text, value) == value,
            lambda: parsed("spawn", "echo_text", file, "--wait")["result"][:20] == value[:20],
        )

    async def message(self, size: int) -> Ways:
        key = f"called-{size}"
        await Chat.ref(key).fill(size)
        return Ways(
            True,
            lambda: then(Chat.ref(key).fill(0), size.__eq__),
            lambda: self.client.call(Chat.ref(key).fill, 0) == size,
            lambda: parsed("spawn", "Chat.fill", "0", "--key", key, "--wait")["result"] == size,
        )

    async def signal(self, size: int) -> Ways:
        run, value = await listen.spawn(), text(1000 * size)
        file = self._file(value)
        # A signal that is not stored raises.
        return Ways(
            None,
            lambda: run.signal("note", value),
            lambda: self.client.get_run(run.id).signal("note", value),
            lambda: parsed("signal", run.id, "note", file).get("error"),
        )

    async def status(self, size: int) -> Ways:
        run = await sequence.spawn(size)
        await run.result()
        return Ways(
            "done",
            lambda: then(run.status(), lambda status: status.phase),
            lambda: self.client.get_run(run.id).status().phase,
            lambda: parsed("show", run.id)["status"]["phase"],
        )

    async def state(self, size: int) -> Ways:
        key = f"read-{size}"
        await Chat.ref(key).fill(size)
        await Chat.ref(key).edit()
        return Ways(
            1,
            lambda: then(app.state(Chat, key), lambda chat: chat.turns),
            lambda: self.client.state(Chat, key).turns,
            lambda: parsed("state", "Chat", key)["turns"],
        )

    async def inspect(self, size: int) -> Ways:
        key = f"inspected-{size}"
        await Chat.ref(key).fill(size)
        return Ways(
            size,
            lambda: then(app.inspect(Chat, key), lambda view: len(view.state.history)),
            lambda: len(self.client.inspect(Chat, key).state.history),
        )

    async def events(self, size: int) -> Ways:
        run = await announce.options(id=f"announce-{size}").spawn(size)
        await run.result()
        others = 3  # its message, start and end
        return Ways(
            size + others,
            lambda: counted(run.events()),
            lambda: sum(1 for _ in self.client.get_run(run.id).events()),
            lambda: len(perdure("tail", run.id).splitlines()),
            lambda: self.web.get(run.id).text.count("event: event\r\n") + others,
        )

    async def runs(self, size: int) -> Ways:
        project = f"listed-{size}"
        await repeat(size, lambda _: sequence.options(project=project)(0))
        return Ways(
            size,
            lambda: counted(app.runs(project=project)),
            lambda: sum(1 for _ in self.client.runs(project=project)),
            lambda: len(parsed("ls", "--project", project, "--limit", str(size))),
        )

    async def approvals(self, size: int) -> Ways:
        project = f"asking-{size}"
        await pending(project, size)
        return Ways(
            size,
            lambda: then(app.approvals.pending(project), len),
            lambda: len(self.client.approvals.pending(project)),
            lambda: len(parsed("approvals", "--project", project, "--limit", str(size))),
        )

    async def grant(self, size: int) -> Ways:
        project, oldest = f"granting-{size}", list[ApprovalRequest]()

        async def choose() -> None:
            await pending(project, size)
            oldest[:] = await app.approvals.pending(project, limit=1)

        return Ways(
            "publish",
            lambda: then(app.approvals.grant(oldest[0].id), lambda grant: grant.tool),
            lambda: self.client.approvals.grant(oldest[0].id).tool,
            lambda: parsed("approvals", "grant", oldest[0].id, "--by", "benchmark")["tool"],
            before=choose,
            effect=lambda: app.get_run(oldest[0].run_id).result(),
        )

    async def cancel(self, size: int) -> Ways:
        run = await agent.spawn(size, "flat")

        async def revive() -> None:
            if (await run.status()).phase == "cancelled":
                await run.resume()
            await reaches(run, "waiting")

        return Ways(
            None,
            run.cancel,
            lambda: self.client.get_run(run.id).cancel(),
            lambda: parsed("cancel", run.id)[0]["error"],
            before=revive,
            effect=partial(reaches, run, "cancelled"),
        )

    async def resume(self, size: int) -> Ways:
        run = await agent.spawn(size, "flat")

        async def stop() -> None:
            await reaches(run, "waiting")
            await run.cancel()
            await reaches(run, "cancelled")

        return Ways(
            None,
            run.resume,
            lambda: self.client.get_run(run.id).resume(),
            lambda: parsed("resume", run.id)[0]["error"],
            before=stop,
            effect=partial(reaches, run, "waiting"),
        )

    async def delete(self, size: int) -> Ways:
        run = app.get_run(f"deleted-{size}")

        async def gone() -> None:
            with suppress(RunNotFound):
                expect("the deleted run", await run.status(), None)

        return Ways(
            None,
            run.delete,
            lambda: self.client.get_run(run.id).delete(),
            lambda: parsed("delete", run.id, "--yes").get("error"),
            before=lambda: sequence.options(id=run.id)(size),
            effect=gone,
        )


#: What is done, to so many of what, and the method that sets it up.
JOBS = [
    ("Call a task", 10, "KB of text", Features.call),
    ("Call an actor", 100, "messages in its state", Features.message),
    ("Signal a run", 10, "KB of text", Features.signal),
    ("Read a run's status (`show` draws its steps too)", 100, "steps", Features.status),
    ("Read an actor's state", 100, "messages", Features.state),
    ("Inspect an actor", 100, "messages", Features.inspect),
    ("Read a run's events", 1000, "events", Features.events),
    ("List runs", 100, "runs", Features.runs),
    ("List approvals", 100, "requests", Features.approvals),
    ("Grant a request, until its run has ended", 100, "pending", Features.grant),
    ("Cancel a waiting run, until it has ended", 100, "steps", Features.cancel),
    ("Resume and replay a run whose history grows", 100, "steps", Features.resume),
    ("Delete a run", 100, "steps", Features.delete),
]


def in_thread(job: Callable[[], object]) -> Callable[[], Awaitable[tuple[object, float]]]:
    """The clock is read in the thread, so that the way there and back is not counted."""

    def timed() -> tuple[object, float]:
        began = time.perf_counter()
        return job(), time.perf_counter() - began

    return partial(asyncio.to_thread, timed)


async def timings(ways: Ways, rounds: int) -> dict[str, float]:
    async def awaited() -> tuple[object, float]:
        began = time.perf_counter()
        return await ways.awaiting(), time.perf_counter() - began

    async def round_ms(job: Callable[[], Awaitable[tuple[object, float]]]) -> float:
        if ways.before is not None:
            await ways.before()
        outcome, took = await job()
        expect("the outcome", outcome, ways.wanted)
        return 1000 * took + (await elapsed_ms(ways.effect()) if ways.effect else 0)

    return {
        name: median([await round_ms(job) for _ in range(count)])
        for name, job, count in (
            ("async client", awaited, 3 * rounds),
            ("blocking client", in_thread(ways.blocking), 3 * rounds),
            ("command line, whole process", ways.command and in_thread(ways.command), rounds),
            ("event stream over HTTP", ways.stream and in_thread(ways.stream), rounds),
        )
        if job is not None
    }


async def measure_all(quick: bool) -> list[Figure]:
    figures, rounds = [], 1 if quick else 3
    async with new_rig() as rig:
        url = f"http://{HOST}:{await rig.serve('_web')}"
        with app.blocking() as client, httpx.Client(base_url=url, trust_env=False) as web:
            features = Features(client, web, rig.folder)
            for what, usual, unit, method in JOBS:
                set_up, size = partial(method, features), usual // 10 if quick else usual
                small = await timings(await set_up(size), rounds)
                large = await timings(await set_up(10 * size), rounds)
                for way, took in large.items():
                    sizes = f"{10 * size:,} {unit} ({small[way]:,.1f} ms with {size:,})"
                    figures.append(Figure(f"{what}; {way}; {sizes}", took, "ms"))
    return figures


def measure(quick: bool) -> list[Figure]:
    return uvloop.run(measure_all(quick))
