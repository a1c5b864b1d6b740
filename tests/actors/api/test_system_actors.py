import pytest

from perdure import Actor, App, ConfigError, InvalidArguments, handler
from perdure.lowlevel import answer, run_of, system_actor, system_task, tell
from perdure_streams.store.operations import reading
from tests.support.processes import until

rung = []


@system_actor("perdure.TestBell")
class Bell(Actor):
    @handler
    async def arm(self) -> None:
        tell(Bell.ref(self.key).ring.options(delay=0.3))

    @handler
    async def ring(self) -> None:
        rung.append(self.key)


async def test_an_alarm_outlasts_a_service_actor_that_has_been_dropped(app, hasty):
    async def dropped():
        return await reading.load(app.client.store, "perdure.TestBell/a") is None

    async with app.worker():
        await app.client.call(Bell.ref("a").arm.target, (), {})
        await until(dropped)
        await until(lambda: rung, timeout=20)


async def chore() -> None:
    pass


@pytest.mark.parametrize(("decorator", "declared"), [(system_actor, Bell), (system_task, chore)])
def test_a_bare_decorator_is_refused(decorator, declared):
    with pytest.raises(ConfigError, match="needs a name"):
        decorator(declared)


def test_nothing_else_may_have_the_name_of_a_system_actor_or_task():
    class Other(Actor):
        pass

    app = App("names")
    for declare in (system_actor("perdure.TestBell"), app.actor(name="perdure.TestBell")):
        with pytest.raises(ConfigError, match=r"taken by the system actor .*Bell"):
            declare(Other)
    for declare in (system_task("perdure.watch"), app.task(name="perdure.watch")):
        with pytest.raises(ConfigError, match="taken by the system task"):
            declare(chore)
    app.actor(name="test.Taken")(Other)
    with pytest.raises(ConfigError, match="taken by an app's actor"):
        system_actor("test.Taken")(type("Third", (Actor,), {}))


@pytest.mark.parametrize("wrong", ["a run's id", "", 9222])
async def test_what_is_no_ticket_is_refused(app, wrong):
    @app.task
    async def reply() -> None:
        answer(wrong)

    with pytest.raises(InvalidArguments, match="no ticket"):
        run_of(wrong)
    async with app.worker():
        with pytest.raises(InvalidArguments, match="no ticket"):
            await reply()
