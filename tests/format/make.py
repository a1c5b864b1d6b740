"""How 1.perdure and 1.aof were made: `python -m tests.format.make STEM`.

They are an export and the server's own log of the same data. They stand for what users have stored,
so they are never made again. A new format gets new files.
"""

import asyncio
import os
import re
import shutil
import sys
import traceback
from unittest.mock import patch

from perdure.ops.archive import export_app
from tests.format.program import PASSWORD, SEAL_KEY, Order, Shop
from tests.support.processes import phase, until
from tests.support.servers import RedisServer, wait_until


def without_folders(error, format_exception=traceback.format_exception):
    return [re.sub(r'File "[^"]*/', 'File "', line) for line in format_exception(error)]


async def waits_for(run, what):
    async def reached():
        return what in ((await run.status()).waiting_for or "")

    await until(reached)


async def fill(shop):
    app = shop.app
    await shop.sell.options(id="sold")(Order(item="tea", cents=350))
    await phase(await shop.fragile.options(id="failed").spawn(), "failed")
    # Enough history for a snapshot, and then some that comes after it.
    for cents in (*range(1, 13), 22):
        await shop.Till.ref("main").add(Order(item="a tin of tea, " * 60, cents=cents))

    granted = await shop.refund.options(id="granted", project="trusted").spawn(1)
    (request,) = await until(app.approvals.pending)
    await app.approvals.grant(request.id, scope="project", by="owner")
    await granted.result()
    await shop.refund.options(id="asking").spawn(2)
    await until(app.approvals.pending)

    await shop.visit.options(id="visit", session="monday").spawn(PASSWORD)
    await until(lambda: "knock" in shop.effects)
    await waits_for(app.get_run("login"), "signal")
    await waits_for(await shop.login.options(id="behind").spawn("second"), "door")
    await waits_for(await shop.greet.options(id="parked").spawn(), "signal")

    async def ticked():
        return any(schedule.last_run for schedule in await app.schedules())

    await until(ticked)


async def make(url, path):
    shop, edited = Shop("shop", url), Shop("shop", url, wording="Good day")
    async with shop.app.worker():
        await fill(shop)
    async with edited.app.worker():
        await edited.app.get_run("parked").signal("name", ", ADA")
        await phase(edited.app.get_run("parked"), "parked")
    async with shop.app:
        await shop.Till.ref("main").add.options(id="queued").send(Order(item="jam", cents=900))
    print(await export_app(shop.app, path))


def save_log(server, path):
    """As plain commands, which every server can load."""
    client = server.client()
    client.config_set("aof-use-rdb-preamble", "no")
    client.bgrewriteaof()
    wait_until(lambda: not client.info("persistence")["aof_rewrite_in_progress"], "the rewrite")
    (log,) = server.folder.glob("appendonlydir/*.base.aof")
    shutil.copy(log, path)


if __name__ == "__main__":
    os.environ.update(PERDURE_SEAL_KEY=SEAL_KEY, PERDURE_PARTITIONS="1")
    with RedisServer() as server, patch("traceback.format_exception", without_folders):
        asyncio.run(make(server.url, sys.argv[1] + ".perdure"))
        save_log(server, sys.argv[1] + ".aof")
