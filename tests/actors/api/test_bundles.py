import asyncio

import pytest

from perdure import Actor, ConfigError, InvalidArguments, step
from perdure.lowlevel import Bundling, answer_all, bundled, handler_context, system_actor
from perdure_streams.store.operations import reading
from tests.support.processes import until

bundles = []


@system_actor("test.Usher")
class Usher(Bundling):
    arrived: list[tuple[str, int]] = []
    inside: int = 0

    @bundled
    def request(self, ticket: str, number: int, luggage: bytes = b"") -> None:
        self.arrived.append((ticket, number))
        self.inside += 1

    @bundled
    def release(self, ticket: str) -> None:
        self.inside -= 1

    async def after_bundle(self) -> None:
        bundles.append([number for _, number in self.arrived])
        answer_all([ticket for ticket, _ in self.arrived], "welcome")
        self.arrived = []


@system_actor("test.Unbundled")
class Unbundled(Actor):
    @bundled
    def request(self, ticket: str) -> None: ...


async def visit(usher, *args):
    async with handler_context("visit").hold("a seat", usher.request, usher.release, *args) as said:
        return said


@pytest.mark.parametrize(("luggage", "turns"), [(0, range(1, 10)), (3000, range(13, 26))])
async def test_messages_that_arrive_at_once_take_one_turn_in_order(app, hasty, luggage, turns):
    @app.task
    async def party() -> list[str]:
        usher, bag = Usher.ref("a~b"), handler_context("party").random("bag").randbytes(luggage)
        return await asyncio.gather(*(visit(usher, n, bag) for n in range(50)))

    async def dropped():
        return await reading.load(app.client.store, "test.Usher/a%7Eb") is None

    bundles.clear()
    async with app.worker():
        assert await party() == ["welcome"] * 50
        await until(dropped)  # so each release has come once
    assert [n for bundle in bundles for n in bundle] == list(range(50))
    assert len([bundle for bundle in bundles if bundle]) in turns


async def test_a_call_that_would_fail_its_bundle_is_refused_where_it_is_made(app):
    class Careless:
        def around_step(self, attempt):
            attempt.tell(Usher.ref("a").request, "a ticket")

    @step(limit=Careless())
    async def enter() -> None: ...

    @app.task
    async def forgetful() -> None:
        await enter()

    @app.task
    async def misdeclared() -> None:
        request = Unbundled.ref("a").request
        async with handler_context("visit").hold("a seat", request, request):
            pass

    async with app.worker():
        with pytest.raises(InvalidArguments, match="cannot take 1 arguments"):
            await forgetful()
        with pytest.raises(ConfigError, match="derived from Bundling"):
            await misdeclared()
