"""How 2.perdure, 2.aof and 2.sqlite were made, by release 0.2.0. They are never made again.

    python -m tests.format.make_2 STEM

All but the last runs have moved to the history store. The worker of those is killed.
"""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from unittest.mock import patch

from perdure import App, Budget
from perdure.ops.archive import export_app
from perdure_streams.history import values
from perdure_streams.protocol import commits
from tests.format.make import save_log, waits_for, without_folders
from tests.format.make_wide import LEASE, Filler
from tests.format.program_2 import SCAN, LaterOffice, letter
from tests.format.wide_program import SEAL_KEY, script
from tests.support.history import all_moved
from tests.support.model_server import ModelServer
from tests.support.processes import phase, until
from tests.support.servers import RedisServer


class LaterFiller(Filler):
    async def fill(self):
        app = self.app
        async with app.worker(grace=0):
            await self.start("unknown", self.office.cut_short, "first cut")
            await self.did("first cut")
        async with app.worker():
            await phase(self.run("unknown"), "failed")
            await self.failures()
            await self.orders()
            await self.interruptions()
            await self.waits()
            await self.conversations()
            await self.others()
            await self.fail_story("story")
            await all_moved(app)
        app.hot = 3600
        async with app.worker(lease=LEASE):
            await self.going_back()
            await self.office.Desk.ref("long").say(letter(30))
            await self.in_flight()
            os.kill(os.getpid(), signal.SIGKILL)

    async def conversations(self):
        Desk = self.office.Desk
        await self.app.projects.set("acme", weight=2, budget=Budget(tokens=10**6), per="month")
        for number in range(30):
            say = Desk.ref("long").say.options(id=str(number), project="acme")
            await say(letter(number))
        await self.run("Desk/long~3").delete()
        taker = await Desk.ref("busy").gather.options(id="taker").send("first")
        await Desk.ref("busy").gather.options(id="taken").send("second")
        await waits_for(taker, "signal go")
        await phase(await Desk.ref("kept").stumble.options(id="1").send("kept"), "failed")

    async def others(self):
        office = self.office
        for name in ("pinned", "keeping", "requesting"):
            await self.rest(name, getattr(office, name))
        await waits_for(await self.start("posting", office.posting), "signal")
        add = office.Tally.ref("leap").add.options(project="acme")
        await self.app.set_schedule("leap day", add, "0 0 29 2 *", args=[2], tz="Europe/Oslo")
        await self.app.pause_schedule("leap day")

    async def fail_story(self, id):
        await self.rest(id, self.office.story)
        await self.run(id).signal("go", "?")
        await phase(self.run(id), "failed")

    async def going_back(self):
        told = (await self.run("story").steps())[1].seq
        await self.run("story").fork(at=told, id="fork", result="GIVEN")
        await self.idle("fork")
        await self.fail_story("rewound")
        await self.run("rewound").resume(at=(await self.run("rewound").steps())[1].seq)
        await self.idle("rewound")
        turn = self.run("Desk/long~20")
        fork = await turn.fork(at=(await turn.steps())[0].seq, key="other", id="1")
        await until(fork.result)


def fill(url):
    with (
        patch("traceback.format_exception", without_folders),
        patch("socket.gethostname", lambda: "host"),
        # A value of the real size would make these files large, and is stored no differently.
        patch.object(values, "LARGE_VALUE_BYTES", len(SCAN)),
        patch.object(commits, "LARGE_VALUE_BYTES", len(SCAN)),
        patch("perdure_actors.worker.committer.BULK_BYTES", len(SCAN)),
    ):
        asyncio.run(LaterFiller(LaterOffice("office", url, faulty=True, hot=0)).fill())


if __name__ == "__main__":
    stem = sys.argv[1]
    with RedisServer() as server, ModelServer(script) as model, tempfile.TemporaryDirectory() as to:
        os.environ.update(PERDURE_SEAL_KEY=SEAL_KEY, PERDURE_PARTITIONS="1")
        os.environ.update(PERDURE_HISTORY_URL=f"sqlite:///{to}/history.sqlite")
        os.environ.update(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="unused")
        os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_BANNER="1")
        worker = multiprocessing.get_context("spawn").Process(target=fill, args=(server.url,))
        worker.start()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
        print(asyncio.run(export_app(App("office", server.url), stem + ".perdure", pause=True)))
        save_log(server, stem + ".aof")
        with closing(sqlite3.connect(f"{to}/history.sqlite")) as history:
            history.execute("VACUUM INTO ?", [stem + ".sqlite"])
