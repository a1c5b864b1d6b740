"""Scenarios about projects' caps and budgets, and the checks that go on while steps run."""

import asyncio
import math
from collections import defaultdict
from contextlib import contextmanager

import msgpack

from perdure import Budget, BudgetExceeded, RunCancelled, current_step
from tests.verification.simulation import program
from tests.verification.simulation.checker import require
from tests.verification.simulation.program import MOVES, STEP_TOKENS, Book, app
from tests.verification.simulation.scenarios import pause, result, started


class Tenancy:
    """A seed's projects, and the steps that each has running."""

    def __init__(self, world):
        self._world, rng = world, world.rng
        #: The projects that the other scenarios' runs are dealt out to.
        self._projects = rng.choice(((), (), ("p",), ("p", "q", None)))
        #: The highest cap that each project has had.
        self.caps = {}
        self._running = defaultdict(list)

    async def set_up(self):
        rng = self._world.rng
        for project in filter(None, self._projects):
            if rng.random() < 0.7:
                await self.set(project, rng.choice((None, 1, 1, 2)), weight=rng.choice((1, 3)))

    async def set(self, project, cap, **settings):
        self.caps[project] = max(self.caps.get(project, 0), cap or math.inf)
        await app.projects.set(project, concurrency=cap, **settings)

    def placed(self, startable):
        if not self._projects:
            return startable
        rng = self._world.rng
        project, priority = rng.choice(self._projects), rng.choice((0, 0, 1, -1))
        return startable.options(priority=priority, **{"project": project} if project else {})

    @contextmanager
    def running(self):
        """Around a step's body. It counts for as long as the lease that it began under lasts."""
        run, stores = current_step().run, self._world.stores
        if self.caps.get(run.project, math.inf) == math.inf:
            yield
            return
        address, running = stores.record("r", run.id).get("actor"), self._running[run.project]
        fence = stores.record("a", address).get("fence", "")
        worker = self._world.hosts[asyncio.get_running_loop().name].worker
        body = (run.id, address, fence if fence.startswith(worker.id) else None)
        running.append(body)
        held = {r for r, at, fence in running if stores.record("a", at).get("fence", "") == fence}
        if len(held) > self.caps[run.project]:
            self._world.scheduler.errors.append(f"cap: {run.project} has steps of {held} running")
        if len(held) == self.caps[run.project]:
            self._world.met["steps that filled a cap"] += 1
        try:
            yield
        finally:
            running.remove(body)


async def crowds(world, name):
    """More runs than their project has slots, beside another project's. Its cap may change."""
    rng, tenancy, runs = world.rng, world.tenancy, []
    await tenancy.set(name, rng.choice((1, 1, 2)))
    for n in range(rng.randint(3, 5)):
        project = name if rng.random() < 0.85 else name + "rival"
        label, options = f"{name}.{n}", {"project": project, "priority": rng.choice((0, 0, 1))}
        moves, kind = rng.choices((*MOVES, "limited"), k=rng.randint(1, 2)), rng.random()
        if kind < 0.15:
            start = program.tree.options(**options).spawn(label, 1, True, name)
        elif kind < 0.45:
            start = Book.ref(name + rng.choice("ab")).write.options(**options).send(label, moves[0])
        else:
            start = program.chain.options(**options).spawn(label, moves)
        runs.append(await started(world, start))
        if rng.random() < 0.3:
            await pause(world)
    await pause(world)
    doomed = rng.choice(runs) if rng.random() < 0.4 else None
    if doomed:
        await doomed.cancel(force=rng.random() < 0.5)
    if rng.random() < 0.25:
        await tenancy.set(name, rng.choice((None, 1, 3)))
    for run in runs:
        try:
            await result(world, run)
        except RunCancelled:
            require(run is doomed, "result", f"{run.id} was cancelled")


def spent(world, project):
    record = world.stores.record("j", project)
    return record.get("month_in", 0) + record.get("month_out", 0)


def reports_in_transit(world, project):
    letters = (msgpack.unpackb(letter, raw=True) for letter in world.stores.letters())
    return sum(letter[:2] == [b"spend", project.encode()] for letter in letters)


async def budgets(world, name):
    """A project is topped up only while its budget is spent, so no top-up hides a lost wake."""
    rng, on_spent = world.rng, world.rng.choice(("wait", "wait", "raise"))
    allowed, cap, late = STEP_TOKENS * rng.randint(1, 3), rng.choice((None, 1, 2)), 0

    def watch():
        nonlocal late
        late = max(late, reports_in_transit(world, name))

    async def set_budget(tokens):
        await world.tenancy.set(name, cap, budget=Budget(tokens=tokens), on_spent=on_spent)

    if world.partitions > 1:
        world.watchers.append(watch)
    world.expected.add(BudgetExceeded.__name__)
    await set_budget(base := allowed)
    start, count = program.spender.options(project=name), rng.randint(1, 3)
    runs = [await started(world, start.spawn(f"{name}.{n}", 3)) for n in range(count)]
    doomed = runs[0] if rng.random() < 0.3 else None

    async def finish(run):
        while True:
            try:
                return await result(world, run)
            except RunCancelled:
                return require(run is doomed, "result", f"{run.id} was cancelled")
            except BudgetExceeded:
                require(on_spent == "raise", "budget", f"{run.id} did not wait")
                while spent(world, name) >= allowed:
                    await asyncio.sleep(0.3)
                await run.resume()

    finishing = asyncio.gather(*map(finish, runs))
    while not finishing.done():
        await asyncio.sleep(rng.choice((0.02, 0.3, 1.5)) * rng.random())
        cleanups = sum(effect.label == f"{name}.0.cleanup" for effect in world.effects)
        most = allowed + (min(cap or count, count) + late + cleanups) * STEP_TOKENS
        total = spent(world, name)
        require(total < most, "overshoot", f"{name} has spent {total} of {allowed}")
        if total < allowed:
            continue
        world.met["budgets spent"] += 1
        if doomed and on_spent == "wait" and rng.random() < 0.5:
            await doomed.cancel()
            await finish(doomed)  # with no top-up
        more = STEP_TOKENS * rng.randint(1, 4)
        allowed += more
        if rng.random() < 0.8:
            await app.projects.top_up(name, tokens=more)
        else:
            await set_budget(base := base + more)
    await finishing
    if world.partitions > 1:
        world.watchers.remove(watch)


SCENARIOS = (crowds, budgets)
