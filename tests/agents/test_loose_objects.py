"""Calling a handler of an object that was made by hand, with no `.ref(key)`."""

import pytest

from perdure import Actor, NotDurable, handler, step

FIX = r"Counter\.ref\(key\)\.add"


@pytest.fixture
def counter(app):
    @app.actor
    class Counter(Actor):
        n: int = 0

        @handler
        async def add(self, n: int) -> int:
            self.n += n
            return self.n

        @handler
        async def add_twice(self, n: int) -> int:
            await self.add(n)
            return await self.add(n)

        @handler
        async def add_to_nobody(self) -> int:
            return await Counter().add(1)

    return Counter


async def test_a_unit_test_may_do_so(counter):
    assert await counter(n=1).add_twice(2) == 5


async def test_it_is_refused_wherever_the_actor_could_be_reached(app, counter):
    @step
    async def add() -> int:
        return await counter().add(1)

    @app.task
    async def in_a_task() -> int:
        return await counter().add(1)

    @app.task
    async def in_a_step() -> int:
        return await add()

    async with app.worker():
        for mistake in (
            in_a_task,
            in_a_step,
            counter.ref("k").add_to_nobody,
            lambda: counter().add(1),
            lambda: counter().add.send(1),
            lambda: counter().add.options(id="once")(1),
        ):
            with pytest.raises(NotDurable, match=FIX):
                await mistake()
        assert await counter.ref("k").add_twice(1) == 2
