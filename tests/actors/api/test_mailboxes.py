"""An actor's mailbox across queues with no worker, migrations and compaction."""

import asyncio

import pytest

from perdure import (
    Actor,
    App,
    handler,
    wait_signal,
)
from perdure_actors.api.system_actors import system_actor, tell
from perdure_streams.store.operations import reading
from tests.actors.runs import outcome, until
from tests.support.stored import noise


@pytest.mark.parametrize("ending", ["cancel", "delete"])
async def test_ending_a_message_for_a_queue_with_no_worker_frees_its_actor(app, ending):
    @app.actor
    class Box(Actor):
        @handler
        async def ping(self) -> str:
            return "pong"

    async with app.worker():
        stuck = await Box.ref("k").ping.options(queue="unserved").send()
        behind = await Box.ref("k").ping.send()
        await getattr(stuck, ending)()
        assert await outcome(behind) == "pong"


@pytest.mark.parametrize("ending", ["done", "fail", "force"])
async def test_a_migration_between_a_commit_and_its_run_s_end(app, ending):
    @app.actor(name="Box")
    class Old(Actor):
        items: list[str] = []

        @handler
        async def add(self, x: str, wait: bool) -> None:
            self.items.append(x)
            await self.commit()
            if wait:
                await wait_signal("go")

    new = App(app.name, app.url)

    @new.actor(name="Box", version=2)
    class New(Actor):
        things: list[str] = []

        @classmethod
        def migrate(cls, state, version):
            return {"things": state["items"]}

        @handler
        async def add(self, x: str, wait: bool) -> None:
            self.things.append(x)
            await self.commit()
            if wait:
                await wait_signal("go")
                self.things.append("late")
                if ending == "fail":
                    raise ValueError

    async with app.worker():
        await Old.ref("k").add("a", False)
        run = await Old.ref("k").add.send("b", True)
        await until(run, "go")
    async with new.worker():
        run = new.get_run(run.id)
        await (run.cancel(True) if ending == "force" else run.signal("go"))
        await New.ref("k").add("c", False)
        late = ["late"] if ending == "done" else []
        assert (await new.state(New, "k")).things == ["a", "b", *late, "c"]


@system_actor("perdure.TestAlarm")
class Alarm(Actor):
    rung: bool = False
    noise: int = 0

    @handler
    async def arm(self) -> None:
        self.noise += 1
        tell(self.ring.options(delay=1))

    @handler
    async def ring(self) -> None:
        self.rung = True

    @handler
    async def chatter(self, text: str) -> bool:
        self.noise += 1
        return self.rung


async def test_a_service_actor_s_alarm_outlasts_the_compaction_of_its_stream(app):
    alarm, text = Alarm.ref("a"), noise(22_000)
    async with app.worker(), asyncio.timeout(20):
        await app.client.call(alarm.arm.target, (), {})
        while not await app.client.call(alarm.chatter.target, (text,), {}):
            await asyncio.sleep(0.02)
        assert (await reading.read(app.client.store, "perdure.TestAlarm/a", 0, 1)).trimmed
