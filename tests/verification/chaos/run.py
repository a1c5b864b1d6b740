"""One chaos run. Jobs and faults keep pace with each other, so every fault meets work."""

import asyncio
import json
import math
import os
import random
import secrets
from contextlib import suppress
from unittest import mock

from perdure import ResumeRefused, RunNotFound, RunParked
from perdure_streams.errors import HistoryUnavailable
from tests.support.history import all_moved, keys
from tests.support.processes import until
from tests.verification.chaos import workload
from tests.verification.chaos.faults import Site
from tests.verification.chaos.judge import judge, require
from tests.verification.chaos.probes import KILLER
from tests.verification.chaos.workload import Account, Stumbled, app, note

JOBS_AT_ONCE = 48
# A run in which no job ends and no fault is dealt for this long has lost a wake-up.
STALL_SECONDS = 90
# With a history store, one job in so many fails and is resumed, and one in so many is deleted.
STUMBLES_EVERY, DELETE_EVERY = 4, 5


async def patiently(call, *args):
    while True:
        with suppress(RunParked, HistoryUnavailable):
            return await call(*args)
        await asyncio.sleep(0.2)


class Chaos:
    def __init__(self, site, steps, faults, has_history):
        # An at-most-once step may end with no receipt, so it is not counted on.
        self.jobs = math.ceil(steps / (workload.STEPS_A_JOB - 1))
        self.site, self.plan = site, site.plan(faults)
        self.finished = self.inflicted = 0
        self._has_history, self._runs = has_history, {}

    async def run(self):
        async with app:
            # A TimeoutError from here means that nothing has moved for STALL_SECONDS.
            async with asyncio.timeout(STALL_SECONDS) as self._stall, asyncio.TaskGroup() as group:
                numbers = iter(range(self.jobs))
                for _ in range(JOBS_AT_ONCE):
                    group.create_task(self._send_jobs(numbers))
                group.create_task(self._resume_parked())
                await self._inflict(group)
            if self._has_history:
                await self._read_back()
            for key in range(workload.ACCOUNTS):
                note("state", shown=(await app.state(Account, str(key))).deposits)

    async def _inflict(self, group):
        for fault in self.plan:
            await until(self._fault_is_due, "jobs to finish", 2 * STALL_SECONDS)
            await self.site.inflict(fault, group)
            self.inflicted += 1
            self._progress()

    def _fault_is_due(self):
        return self.finished >= self._share(self.inflicted) + 1

    def _share(self, faults):
        """The jobs that end before so many faults. The last are kept to meet the last fault."""
        return faults * max(self.jobs - JOBS_AT_ONCE, 0) // len(self.plan)

    async def _send_jobs(self, numbers):
        signals = list(range(workload.SIGNALS))
        for number in numbers:
            while number >= self._share(self.inflicted) + JOBS_AT_ONCE + 1:
                await asyncio.sleep(0.05)
            stumbles = self._has_history and number % STUMBLES_EVERY == 0
            run = await workload.job.spawn(number, stumbles)
            note("sent", job=number, signals=signals)
            for value in signals:
                await run.signal("count", value)
            if stumbles:
                await self._help_up(number, run)
            note("result", job=number, **await patiently(run.result))
            self._runs[number] = run
            if self._has_history:
                await self._revisit(number - JOBS_AT_ONCE)
            self.finished += 1
            self._progress()

    def _progress(self):
        self._stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)

    async def _help_up(self, number, run):
        with suppress(Stumbled):
            await patiently(run.result)
            require(False, f"the job {number} passed without its permit")
        await asyncio.sleep(self.site.rng.uniform(0, 0.5))
        workload.permit_of(number).touch()
        await patiently(run.resume)
        note("helped up", job=number)

    async def _revisit(self, number):
        """Delete an old job, or call its child again, whose id must give the result that it had."""
        if (run := self._runs.get(number)) is None:
            return
        if number % DELETE_EVERY == 0:
            await patiently(run.delete)
            note("deleted", job=number)
        else:
            fanned = (await patiently(run.result))["shown"][12:17]
            child = workload.chain.options(id=f"child-{number}")
            note("called again", shown=await patiently(child, f"{number}.child", fanned, 5))

    async def _read_back(self):
        """Once Redis has no stream left, every answer comes from the history store."""
        await all_moved(app)
        note("left", keys=await keys(app))
        for number, run in self._runs.items():
            try:
                note("read back", job=number, **await patiently(run.result))
            except RunNotFound:
                note("gone", job=number)

    async def _resume_parked(self):
        """Five deaths with no progress between them park a run. Nothing else may."""
        while self.finished < self.jobs:
            with suppress(HistoryUnavailable):
                async for run in app.runs(phase="parked"):
                    if not run.id.startswith(KILLER) and (reason := (await run.status()).error):
                        require("Its worker died" in reason, f"{run.id} was parked: {reason}")
                        with suppress(ResumeRefused):
                            await run.resume()
                            note("resumed", run=run.id)
            await asyncio.sleep(0.5)


async def chaos(folder, steps, faults, seed, partitions, history=None):
    """Returns the figures. The ledger and the workers' log are left in the folder."""
    ledger = folder / "ledger.jsonl"
    ledger.write_text("")
    settings = {
        "CHAOS_LEDGER": str(ledger),
        "PERDURE_PARTITIONS": str(partitions),
        "PERDURE_SEAL_KEY": secrets.token_hex(32),
    }
    site = Site(folder / "workers.log", random.Random(seed))
    with mock.patch.dict(os.environ, settings), site:
        if history:
            os.environ["PERDURE_HISTORY_URL"] = site.open_history(history)
        site.open()
        os.environ["PERDURE_URL"] = site.client_proxy.url
        await Chaos(site, steps, faults, bool(history)).run()
    with ledger.open() as lines:
        return judge([json.loads(line) for line in lines], workload.STEPS_A_JOB)
