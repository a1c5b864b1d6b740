"""An app with work that waits in every way, to be copied."""

import asyncio
import secrets

import pytest

from perdure import (
    Actor,
    App,
    RunNotFound,
    handler,
    lock,
    require_approval,
    step,
    wait_signal,
)
from perdure_streams.store.admin.retention import RetentionSweep
from tests.support.processes import phase, until

NEW_KEY = "another seal key, which is no secret either"
PASSWORD = "correct-horse-battery-staple"


class Shop:
    """The same code, for as many apps as a test needs."""

    def __init__(self, url, name=None):
        app = self.app = App(name or "t" + secrets.token_hex(4), url)
        self.effects = []

        @step
        async def effect(what: str) -> None:
            self.effects.append(what)

        @app.actor
        class Till(Actor):
            total: int = 0

            @handler
            async def add(self, amount: int, padding: str = "") -> int:
                self.total += amount
                return self.total

        @app.task
        async def login(password: str) -> str:
            await effect("before")
            async with lock("door"):
                return password + await wait_signal("go", str)

        @app.task
        async def parent() -> str:
            return await login.options(id="child")(PASSWORD)

        @app.task
        async def refund() -> str:
            await require_approval("refund", {}, scopes=("once", "project"))
            return "refunded"

        @app.task
        async def nap() -> str:
            await asyncio.sleep(1)
            return "awake"

        @app.task
        async def move(n: int) -> None:
            await Till.ref(f"till-{n % 7}").add.send(-n)
            await Till.ref(f"till-{n % 5}").add.send(n)

        self.Till, self.login, self.parent, self.refund = Till, login, parent, refund
        self.nap, self.move = nap, move

    async def fill(self):
        """Leaves runs that wait in every way, a snapshot, a standing grant and a tombstone."""
        app, till = self.app, self.Till.ref("main")
        async with app.worker():
            await till.add.options(id="old")(1000)
            await RetentionSweep(
                app.client.store, app.client.store.partition_of("Till/main"), 0
            ).run(0)
            await asyncio.gather(*(till.add(1, "some words " * 20) for _ in range(600)))
            granted = await self.refund.options(project="trusted").spawn()
            (request,) = await until(app.approvals.pending)
            await app.approvals.grant(request.id, scope="project", by="owner")
            await granted.result()
            await self.refund.options(id="asking").spawn()
            await until(app.approvals.pending)
            await self.parent.options(id="parent", session="s", tags={"a": "b"}).spawn()
            await until(lambda: self.effects)
            await until(self.child_has_the_lock)
            await phase(await self.login.options(id="second").spawn("2"), "waiting")
            await phase(await self.nap.options(id="nap").spawn(), "waiting")
        async with app:
            await till.add.options(id="queued").send(1)
            return await self.listing()

    async def child_has_the_lock(self):
        return "signal" in ((await self.app.get_run("child").status()).waiting_for or "")

    async def listing(self):
        return await asyncio.gather(*[run.status() async for run in self.app.runs()])

    async def carry_on(self, listing):
        app, till = self.app, self.Till.ref("main")
        async with app:
            found = await self.listing()
            assert sorted(found, key=lambda s: s.id) == sorted(listing, key=lambda s: s.id)
            assert {run.id async for run in app.runs(session="s")} == {"parent", "child"}
            assert [run.id async for run in app.runs(tags={"a": "b"})] == ["parent"]
        async with app.worker():
            assert await app.get_run("Till/main~queued").result() == 1601
            with pytest.raises(RunNotFound, match="retention"):
                await till.add.options(id="old")(1000)
            assert await self.refund.options(project="trusted")() == "refunded"
            (request,) = await app.approvals.pending()
            await app.approvals.grant(request.id, by="owner")
            assert await app.get_run("asking").result() == "refunded"
            for name in ("second", "child"):
                await app.get_run(name).signal("go", "!")
            assert await app.get_run("parent").result() == PASSWORD + "!"
            assert await app.get_run("second").result() == "2!"
            assert await app.get_run("nap").result() == "awake"
            await app.delete(self.Till, "main")
            assert await till.add.options(id="old")(5) == 5
        assert self.effects == []


async def finishes_small(copy):
    async with copy.app.worker():
        assert await copy.app.get_run("Till/main~first").result() == 3
