"""Limits that projects share, and limits with a key."""

import asyncio

import pytest
from pydantic import SecretStr

from perdure import ConfigError, InvalidArguments, Limit, LimitExceeded, step, testing
from perdure.lowlevel import Reader
from perdure_streams.store.admin.scanning import scan
from perdure_supervisor.sync.limit_state import LimitState
from tests.supervisor.sync.test_limits import drained
from tests.supervisor.sync.test_nested_limits import in_line
from tests.support.processes import until


async def stored(app, pattern="*perdure.Limit*"):
    return [key async for page in scan(app.client.store, pattern) for _, key in page]


async def forgotten(app):
    return not await stored(app)


class Door:
    """A limited step that notes who comes in, and keeps them until it is opened."""

    def __init__(self, app, **options):
        self.came, self.open = [], asyncio.Event()

        @step(limit=Limit("door", **options))
        async def enter(name: str) -> None:
            self.came.append(name)
            await self.open.wait()

        @step
        async def knock() -> None: ...

        @app.task
        async def visit(name: str, knocks: bool = False) -> None:
            if knocks:
                await knock()
            await enter(name)

        self.enter, self.visit = enter, visit

    async def spawn(self, name, count=1, knocks=False, **options):
        return [await self.visit.options(**options).spawn(name, knocks) for _ in range(count)]

    async def let_in(self, runs):
        self.open.set()
        for run in runs:
            await run.result()


async def test_a_new_project_gets_the_next_permit(app):
    door = Door(app, concurrency=1)
    async with app.worker():
        runs = await door.spawn("big", 30, project="big")
        await in_line(app, "door", 29)
        runs += await door.spawn("none")
        await in_line(app, "door", 30)
        runs += await door.spawn("small", project="small")
        await in_line(app, "door", 31)
        await door.let_in(runs)
    assert door.came[:4] == ["big", "none", "small", "big"]


async def test_started_work_goes_before_new_roots(app):
    door = Door(app, concurrency=1)

    @app.task
    async def parent() -> None:
        await door.visit("child")

    async with app.worker():
        runs = await door.spawn("new", 3)
        await in_line(app, "door", 2)
        runs += await door.spawn("knocked", knocks=True)
        await in_line(app, "door", 3)
        runs.append(await parent.spawn())
        await in_line(app, "door", 4)
        await door.let_in(runs)
    assert door.came == ["new", "knocked", "child", "new", "new"]


async def test_a_higher_priority_goes_first_within_its_project(app):
    door = Door(app, concurrency=1)
    async with app.worker():
        runs = await door.spawn("usual", 2)
        await in_line(app, "door", 1)
        runs += await door.spawn("low", knocks=True, priority=-1)
        runs += await door.spawn("high", priority=1)
        await in_line(app, "door", 3)
        await door.let_in(runs)
    assert door.came == ["usual", "high", "usual", "low"]


@pytest.mark.parametrize("nested", [False, True])
async def test_projects_share_by_their_weights(app, nested):
    came = []

    @step(limit=Limit("calls", rate=1, per=60))
    async def call(project: str, n: int) -> None:
        came.append(project)

    async def calls(project):
        await asyncio.gather(*(call(project, n) for n in range(8)))

    @step
    def in_a_thread(project: str) -> None:
        asyncio.run(calls(project))

    @app.task
    async def agent(project: str) -> None:
        await (in_a_thread if nested else calls)(project)

    async with testing.env(app):
        await app.projects.set("heavy", weight=3)
        await asyncio.gather(*(agent.options(project=name)(name) for name in ("light", "heavy")))
    assert 5 <= came[1:9].count("heavy") <= 7


async def test_a_capped_project_leaves_the_permits_that_it_cannot_use(app):
    door = Door(app, concurrency=4)
    async with app.worker():
        runs = await door.spawn("first", 4)
        await until(lambda: len(door.came) == 4)
        await app.projects.set("capped", concurrency=1)
        runs += await door.spawn("capped", 5, project="capped")
        await in_line(app, "door", 5)
        for run in runs[:4]:
            await run.cancel()
        await until(lambda: "capped" in door.came)
        runs += await door.spawn("other", 3)
        await until(lambda: door.came.count("other") == 3)
        assert len((await app.state(LimitState, "door")).waiting) == 4
        await door.let_in(runs[4:])


async def test_a_changed_weight_reaches_a_line_that_nobody_joins(app):
    door = Door(app, concurrency=1)

    async def weighs(weight):
        shares = (await app.state(LimitState, "door")).shares
        assert "big" not in shares  # or the name could outlast an erase of the project
        return shares[app.client.store.vault.digest("big").hex()][0] == weight

    async with app.worker():
        [first] = await door.spawn("big", project="big")
        await until(lambda: door.came)
        runs = await door.spawn("big", 2, project="big")
        await in_line(app, "door", 2)
        await app.projects.set("big", weight=5)
        await first.cancel()
        await until(lambda: weighs(5))
        await door.let_in(runs)


@pytest.mark.parametrize("concurrency", [None, 2])
async def test_a_rate_is_shared_by_weight_and_not_by_calls(app, concurrency):
    came, limit = [], Limit("tokens", concurrency, rate=10, per=60, weight=lambda n, size: size)

    @step(limit=limit)
    async def ask(n: int, size: int) -> None:
        came.append(size)

    @app.task
    async def agent(size: int) -> None:
        await asyncio.gather(*(ask(n, size) for n in range(100 // size)))

    async with testing.env(app, replay=False):
        await asyncio.gather(agent.options(project="a")(5), agent.options(project="b")(1))
    # After the first few, which come before both projects wait.
    assert came[10:46].count(5) == pytest.approx(6, abs=1)


async def test_a_line_that_is_too_long_to_store_refuses_a_waiter(app):
    door = Door(app, concurrency=1)
    async with app.worker() as worker:
        runs = await door.spawn("early", 20)
        await in_line(app, "door", 19)
        worker.store.vault.state_limit = 3000
        with pytest.raises(LimitExceeded, match="no room for more waiters"):
            await door.visit("late")
        await door.let_in(runs)
        await door.visit("later")


async def test_the_state_and_the_stored_commands_of_version_1_go_on(app):
    ticket = "r0 1 key {}".format
    old = {
        "concurrency": 1,
        "waiting": {ticket("second"): 0.0, ticket("third"): 0.0},
        "holders": {ticket("first"): 0.0},
    }
    new = LimitState.model_validate(LimitState.migrate(old, 1))
    new.line.leave(ticket("first"), 1, 1)
    assert new.line.first(1) == ticket("second")

    limit = LimitState.ref("old")
    async with app.worker():
        call = Reader.of(app.registry).call
        for name in "first", "second":  # as ordinary messages, with the arguments of that time
            await call(limit.request.target, ticket(name), 0.0, 1, None, 1000)
        await call(limit.release.target, ticket("first"))
        assert list((await app.state(LimitState, "old")).holders) == [ticket("second")]
        await call(limit.release.target, ticket("second"))
        assert await drained(app, "old")


# Keys.


async def test_each_project_has_a_limit_of_its_own(app):
    door = Door(app, concurrency=1, key="project")
    async with app.worker():
        runs = await door.spawn("none", 2)
        for project in "ab":
            runs += await door.spawn(project, 2, project=project)

        async def waiting():
            return [(await run.status()).waiting_for for run in runs].count("the limit door") == 3

        await until(lambda: len(door.came) == 3)
        await until(waiting)
        assert sorted(door.came) == ["a", "b", "none"]
        await door.let_in(runs)


async def test_a_key_is_stored_as_a_digest_and_an_idle_one_not_at_all(app):
    secret, inside, leave = "correct horse battery staple", [], asyncio.Event()

    @step(limit=Limit("api", concurrency=1, rate=100, per=0.05, key=lambda n, who: who))
    async def call(n: int, who: SecretStr | str) -> None:
        inside.append(n)
        await leave.wait()

    @app.task
    async def agent() -> None:
        await asyncio.gather(call(0, secret), call(1, SecretStr(secret)), call(2, "other"))

    async with app.worker():
        run = await agent.spawn()
        await until(lambda: len(inside) == 2)
        assert sorted(inside) == [0, 2]
        actors = {key.removeprefix("a:") for key in await stored(app, "a:perdure.Limit/*")}
        assert len(actors) == 2 and not await stored(app, "*horse*")
        for address in actors:
            assert "horse" not in repr(await Reader.of(app.registry).state(address))
        leave.set()
        await run.result()
        await until(lambda: forgotten(app))


@pytest.mark.parametrize("how", ["drains", "is lost"])
async def test_an_idle_key_goes_though_its_worker_leaves(app, how):
    door = Door(app, concurrency=1, key="project")
    door.open.set()

    async def blank():
        key, *_ = await stored(app, "a:perdure.Limit/*")
        return await drained(app, key.partition("/")[2])

    async with app:
        async with app.worker() as worker:
            await door.visit("once")
            await until(blank)
            for activation in list(worker.activations.values()) if how == "is lost" else ():
                activation.committer.abandon()
        if how == "is lost":
            assert await stored(app)
            async with app.worker():
                await until(lambda: forgotten(app))
        assert await forgotten(app)


async def test_a_deadlock_between_two_keys_is_found(app):
    limit, arrived = Limit("account", concurrency=1, key=lambda name, *_: name), []

    @step(limit=limit)
    async def credit(name: str) -> None: ...

    @step(limit=limit)
    async def transfer(source: str, target: str) -> None:
        arrived.append(source)
        await until(lambda: len(arrived) == 2)
        await credit(target)

    @app.task
    async def both() -> list[str]:
        calls = transfer("ada", "bob"), transfer("bob", "ada")
        return sorted(map(repr, await asyncio.gather(*calls, return_exceptions=True)))

    async with app.worker():
        failed, passed = await both()
    assert failed.startswith("Deadlock") and passed == "None" and "bob" not in failed


async def asynchronous(name): ...


@pytest.mark.parametrize("key", ["sk-secret", 7, asynchronous])
def test_a_bad_key_is_refused_without_being_shown(key):
    with pytest.raises(ConfigError, match="key of the limit") as refusal:
        Limit("api", concurrency=1, key=key)
    assert "sk-secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "complaint"),
    [(lambda: 1, "all of the step's arguments"), (lambda name: object(), "of type object")],
)
async def test_a_key_function_that_gives_no_key_fails_its_call(app, key, complaint):
    door = Door(app, concurrency=1, key=key)
    async with app.worker():
        with pytest.raises(InvalidArguments, match=complaint):
            await door.visit("ada")
