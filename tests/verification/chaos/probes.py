"""Faults that come with runs of their own, called probes, which show what the fault did.

Each has the site to itself, so that the judge can blame it for whatever happens meanwhile.
"""

import asyncio
import math
import secrets
import time
from contextlib import asynccontextmanager

from perdure import RunParked
from perdure_streams.protocol.limits import LARGE_VALUE_BYTES
from perdure_streams.store.batcher import REPLY_SECONDS
from tests.verification.chaos import workload
from tests.verification.chaos.workload import LEASE, NEIGHBOURS_STEPS, culprit, note

NEIGHBOURS = 12
LARGE_BYTES = 4 * 2**20
# Runs that are expected to be parked have ids that begin so. Nobody resumes them.
KILLER = "killer-"


async def start(task, *args, expected, prefix="probe-"):
    name = prefix + secrets.token_hex(4)
    run = await task.options(id=name).spawn(name, *args)
    note("probe", name=name, expected=expected)
    return run


async def finish(run):
    try:
        outcome = await run.result()
    except RunParked as parked:
        outcome = "parked for deaths" if "Its worker died" in str(parked) else str(parked)
    note("outcome", name=run.id, outcome=outcome, time=time.time())


@asynccontextmanager
async def among_neighbours(fault, **figures):
    # A worker that an earlier fault has had taken for dead may not know it yet.
    await asyncio.sleep(2 * LEASE)
    note("fault", fault=fault, **figures)
    runs = [await start(workload.neighbour, expected=NEIGHBOURS_STEPS) for _ in range(NEIGHBOURS)]
    yield
    await asyncio.gather(*map(finish, runs))
    note("over")


async def hold_gil(site):
    async with among_neighbours("hold the GIL", harmless=True):
        await finish(await start(culprit, "hold the GIL", math.ceil(3 * LEASE), expected=0))


async def slow_link(site):
    """One commit takes longer on the wire than a worker waits for an ordinary reply."""
    async with among_neighbours("slow the workers' links", harmless=True, seconds=REPLY_SECONDS):
        for host in site.hosts:
            host.proxy.rate = LARGE_BYTES / (1.3 * REPLY_SECONDS)
        # A history store would take one large result, and the link would carry only a reference.
        parts = 2 * LARGE_BYTES // LARGE_VALUE_BYTES if site.has_history else 1
        deed = "return bytes", LARGE_BYTES // parts, parts
        await finish(await start(culprit, *deed, expected=LARGE_BYTES))
        for host in site.hosts:
            host.proxy.rate = None


async def killer_run(site):
    async with among_neighbours("run a worker-killing run"):
        run = await start(culprit, "kill the worker", expected="parked for deaths", prefix=KILLER)
        parked = asyncio.create_task(finish(run))
        while not parked.done():
            await asyncio.wait([parked], timeout=0.05)
            site.restart_the_dead()
        await parked
        await run.cancel()


async def cut_power(site):
    """A torn write that is left in the log does its harm at the restart after the next."""
    note("fault", fault="tear Redis's log")
    run = await start(workload.witness, 3, expected=[0, 1, 2])
    for number, end in enumerate((lambda: site.server.cut_power(site.rng), site.server.kill)):
        await run.signal("count", number)
        end()
        await asyncio.to_thread(site.server.start)
    await run.signal("count", 2)
    await finish(run)
    note("over")


PROBES = (hold_gil, slow_link, killer_run, cut_power)
