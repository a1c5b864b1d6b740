"""Puts real worker processes through faults while MONITOR records what the server does.

MONITOR shows each script call and each command inside it, in the order they ran. Steps and the
client put their own events into that order with ECHO, so the product needs no instrumentation.
"""

import ast
import asyncio
import os
import random
import re
import secrets
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.support.processes import Fleet, until
from tests.support.records import read_record
from tests.support.servers import HOST, Proxy, RedisServer

MESSAGES = 3
#: The handler below, as the model has it, and the place of each step in it.
HANDLER = ("step", "wait", "once", "step")
PLACES = {"reserve": 1, "charge": 3, "confirm": 4}
SCRIPTED, FREE = ("a", "b"), ("c", "d", "e", "f", "g", "h")

SOURCE = """
import contextlib, redis

server = redis.Redis({host!r}, {port})

async def body(name, key, number):
    server.echo(f"body {{app.client.store.session}} Order/{{key}} {{number}} {{name}}")
    note(f"{{name}} {{key}} {{number}}")
    while os.path.exists(f"{{name}}-{{key}}-{{number}}.hold"):
        await asyncio.sleep(0.01)

@step(retry=Retry(attempts=2, backoff=0.05))
async def reserve(key: str, number: int) -> None:
    await body("reserve", key, number)
    if number == 2 and current_step().attempt == 1:
        raise ConnectionError

@step(at_most_once=True)
async def charge(key: str, number: int) -> None:
    await body("charge", key, number)

@step
async def confirm(key: str, number: int) -> None:
    await body("confirm", key, number)

@app.actor
class Order(Actor):
    handled: int = 0

    @handler
    async def place(self) -> None:
        self.handled += 1
        await reserve(self.key, self.handled)
        await wait_signal("go", int)
        with contextlib.suppress(OutcomeUnknown):
            await charge(self.key, self.handled)
        await confirm(self.key, self.handled)
"""

_LINE = re.compile(rb"\+[\d.]+ \[\d+ (\S+)\] (.*)")
_WORD = re.compile(rb'"(?:[^"\\]|\\.)*"')


def monitor(connection):
    """Each command as whether a script made it, and its words, up to `ECHO over`."""
    commands = []
    for line in connection:
        source, rest = _LINE.match(line).groups()
        words = [ast.literal_eval("b" + word.decode()) for word in _WORD.findall(rest)]
        if words == [b"ECHO", b"over"]:
            return commands
        commands.append((source == b"lua", words))
    raise ConnectionError("The server closed the connection of MONITOR.")


class Scenario:
    def __init__(self, server, proxy, fleet):
        self.redis, self.proxy, self.fleet = server.client(), proxy, fleet
        self.module = fleet.deploy(SOURCE.format(host=HOST, port=server.port))

    async def play(self):
        first = self.fleet.start("--lease", 1)
        async with asyncio.timeout(120), self.module.app, asyncio.TaskGroup() as group:
            await self.module.app.projects.set("shop", concurrency=len(SCRIPTED))
            for key in FREE:
                group.create_task(self.at_random(key))
            runs = [{key: await self.send(key) for key in SCRIPTED} for _ in range(MESSAGES)]
            await until(self.all_released, "the waiting runs to be unloaded")

            dropped = self.proxy.drop_reply(b"\nbegun\r")
            holds = await self.hold("charge", 1, runs[0])
            await until(dropped.is_set, "a reply to be dropped")
            second = await asyncio.to_thread(self.fleet.start, "--lease", 1)
            first.freeze()
            await self.finish(holds, 1, runs[0])
            first.thaw()
            await until(lambda: self.refused(first), "the thawed worker to learn of its loss")

            holds = await self.hold("confirm", 2, runs[1])
            await asyncio.to_thread(self.fleet.start, "--lease", 1)
            first.crash()
            second.crash()
            await self.finish(holds, 2, runs[1])

            self.proxy.drop_reply(b"\nsignal\r")
            self.proxy.drop_reply(b"\nend\r")
            await self.finish(await self.hold("confirm", 3, runs[2]), 3, runs[2])

    async def at_random(self, key):
        """Messages and signals that race the releases, which come a second after the last news."""
        rng = random.Random(key)
        for number in range(1, MESSAGES + 1):
            await asyncio.sleep(rng.choice((0, 1, 2)) * rng.uniform(0.9, 1.3))
            run = await self.send(key)
            await asyncio.sleep(rng.choice((0, 1, 2)) * rng.uniform(0.9, 1.3))
            await run.signal("go", 0)
            await self.finish([], number, {key: run})

    async def send(self, key):
        return await self.module.Order.ref(key).place.options(project="shop").send()

    async def hold(self, name, number, runs):
        """Signal the runs, and wait until each is kept inside this step."""
        holds = [self.fleet.folder / f"{name}-{key}-{number}.hold" for key in runs]
        for hold, run in zip(holds, runs.values(), strict=True):
            hold.touch()
            await run.signal("go", 0)
        await until(lambda: {f"{name} {key} {number}" for key in runs} <= {*self.fleet.notes()})
        return holds

    async def finish(self, holds, number, runs):
        for hold in holds:
            hold.unlink()
        for key, run in runs.items():
            await run.result()
            self.redis.echo(f"result - Order/{key} {number} -")

    def all_released(self):
        keys = (f"{self.fleet.name}:{{0}}:a:Order/{key}" for key in SCRIPTED)
        return not any("ready" in read_record(self.redis, key) for key in keys)

    def refused(self, worker):
        return "taken for dead" in worker.output


def record():
    settings = {"PERDURE_SEAL_KEY": secrets.token_hex(32), "PERDURE_PARTITIONS": "1"}
    with (
        mock.patch.dict(os.environ, settings),
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor() as pool,
        RedisServer() as server,
        Proxy(server) as proxy,
        socket.create_connection((HOST, server.port)) as connection,
    ):
        connection.sendall(b"MONITOR\r\n")
        lines = connection.makefile("rb")
        assert lines.readline() == b"+OK\r\n"
        commands = pool.submit(monitor, lines)
        with Fleet(proxy.url, Path(folder)) as fleet:
            asyncio.run(Scenario(server, proxy, fleet).play())
            fleet.workers.pop().crash()
            fleet.workers.clear()  # all are dead, and their logs matter only after a failure
        server.client().echo("over")
        return commands.result()
