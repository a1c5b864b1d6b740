"""How 1.wide.perdure and 1.wide.aof were made. Like 1.perdure, they are never made again.

RELEASE is a checkout of release 0.1.0, commit 7aaaca0. From the root of this repository:

    PYTHONPATH=$RELEASE:$RELEASE/streams:$RELEASE/actors:$RELEASE/supervisor:. \\
        python -P -m tests.format.make_wide $RELEASE STEM

The last worker is killed, since one that stops in good order leaves no permit held.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

from perdure import App, Budget
from perdure.ops.archive import export_app
from tests.format.make import save_log, waits_for, without_folders
from tests.format.wide_program import DECADES, LATER, MOMENT, SEAL_KEY, Office, Query, script
from tests.support.model_server import ModelServer
from tests.support.processes import phase, until
from tests.support.servers import RedisServer

PACKAGES = ("perdure", "perdure_streams", "perdure_actors", "perdure_supervisor")
LEASE = 2


def check_release(release):
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PACKAGES:
            assert Path(module.__file__).is_relative_to(release), f"{name} is not the release's"


class Filler:
    def __init__(self, office):
        self.office, self.app, self.run = office, office.app, office.app.get_run

    async def start(self, id, task, *args, **options):
        return await task.options(id=id, **options).spawn(*args)

    async def did(self, effect):
        await until(lambda: effect in self.office.effects, effect)

    async def idle(self, id):
        await waits_for(self.run(id), "signal go")

    async def rest(self, id, task, *args, **options):
        await self.start(id, task, *args, **options)
        await self.idle(id)

    async def fail(self, id, task, *args, **options):
        await phase(await self.start(id, task, *args, **options), "failed")

    async def deny(self, reason):
        (request,) = await until(self.app.approvals.pending)
        await self.app.approvals.deny(request.id, reason=reason, by="owner")

    async def fill(self):
        async with self.app.worker(grace=0):
            await self.start("unknown", self.office.cut_short, "first cut")
            await self.did("first cut")
        async with self.app.worker(lease=LEASE):
            await phase(self.run("unknown"), "failed")
            await self.failures()
            await self.orders()
            await self.interruptions()
            await self.waits()
            await self.in_flight()
            os.kill(os.getpid(), signal.SIGKILL)

    async def failures(self):
        office = self.office
        await self.start("denied", office.asking, "launch")
        await self.deny("too soon")
        await phase(self.run("denied"), "failed")
        await self.start("catching", office.catching)
        await self.deny("no")
        await self.idle("catching")
        await self.fail("overspent", office.spending, "root", budget=Budget(tokens=100))
        await self.fail("gave up", office.giving_up)
        await self.fail("careless", office.careless)
        await self.fail("paying", office.paying)

    async def orders(self):
        office = self.office
        for name in ("victim", "junk", "signalled"):
            await self.rest(name, office.waiting, name)
        await self.fail("retried", office.failing, "retried")
        await office.Tally.ref("junk").add(100)
        await self.rest("manager", office.manager)
        await until(lambda: office.effects.count("retried") == 2)
        await phase(self.run("retried"), "failed")
        # These undo the manager's orders, so that it shows if a replay gives them again.
        await phase(self.run("victim"), "cancelled")
        await self.run("victim").resume()
        await self.idle("victim")
        await self.rest("junk", office.waiting, "new junk")
        await office.Tally.ref("junk").add(3)

    async def interruptions(self):
        office = self.office
        await self.rest("pending", office.pending, timeout=DECADES)
        await self.rest("fired", office.fired, False)
        await self.rest("fired in thread", office.fired, True)
        assert {"coroutine hangs", "thread hangs"} <= {*office.effects}
        office.unblock.set()
        await self.rest("nested", office.nested, MOMENT)
        await self.rest("tied", office.tied)
        await self.start("cleaning", office.cleaning)
        await self.did("cleaning hangs")
        await self.run("cleaning").cancel()
        await self.idle("cleaning")
        await self.start("racing", office.racing)
        await self.did("loser hangs")
        await self.run("racing").signal("start")
        await self.idle("racing")

    async def waits(self):
        office = self.office
        await self.start("tree", office.tree)
        for name in ("restarted", "steady"):
            await self.did(name)
            await self.idle(name)
        await self.did("porter begins")
        await self.rest("lock holder", office.locking, "lock holder")
        await waits_for(await self.start("lock waiter", office.locking, "lock waiter"), "door")

        # The run waits for its turn behind the delay, so that both signals precede it.
        generations = await self.start("generations", office.generations, delay=1)
        for word in ("one", "two"):
            await generations.signal("word", word)
        await self.idle("generations")
        draining = await self.start("draining", office.draining)
        for name, value in (("note", 1), ("note", 2), ("start", None)):
            await draining.signal(name, value)
        await self.idle("draining")
        await draining.signal("note", 3)

        await self.rest("remembering", office.remembering)
        await self.rest("defaults", office.defaults, Query(text="a", limit=10), 1)
        await office.Tally.ref("main").add.options(id="once")(1)
        await self.rest("speaking", office.speaking)
        await self.rest("drawing", office.drawing)
        await self.start("clerk", office.clerk, "A1")
        await self.start("cashier", office.cashier, "B2")

        async def both_ask():
            return len(await self.app.approvals.pending()) == 2

        await until(both_ask)
        for id in ("clerk", "cashier"):
            await phase(self.run(id), "waiting")

    async def in_flight(self):
        office = self.office
        await self.start("permit holder", office.printing, "permit holder")
        await self.did("permit holder")
        waiter = await self.start("permit waiter", office.printing, "permit waiter")
        await waits_for(waiter, "printer")
        await self.start("begun", office.cut_short, "second cut")
        await self.did("second cut")
        await waits_for(await self.start("due", office.nested, LATER), "never")


def fill(url):
    with (
        patch("traceback.format_exception", without_folders),
        patch("socket.gethostname", lambda: "host"),
    ):
        asyncio.run(Filler(Office("office", url, faulty=True)).fill())


if __name__ == "__main__":
    release, stem = Path(sys.argv[1]).resolve(), sys.argv[2]
    check_release(release)
    with RedisServer() as server, ModelServer(script) as model:
        os.environ.update(PERDURE_SEAL_KEY=SEAL_KEY, PERDURE_PARTITIONS="1")
        os.environ.update(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="unused")
        os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_BANNER="1")
        worker = multiprocessing.get_context("spawn").Process(target=fill, args=(server.url,))
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        print(asyncio.run(export_app(App("office", server.url), stem + ".perdure", pause=True)))
        save_log(server, stem + ".aof")
