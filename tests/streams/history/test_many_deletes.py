"""An actor's order waits for those of its runs, which come after it in the same line."""

import asyncio

import pytest

from perdure import Actor, handler
from perdure_streams.protocol import commands
from perdure_streams.store.operations import commanding
from tests.support.history import all_moved, keys, rows

# More than the orders that one turn takes.
ACTORS = 520


@pytest.mark.slow
async def test_more_actors_than_one_turn_takes_are_deleted_at_once(app, monkeypatch):
    monkeypatch.setenv("PERDURE_PARTITIONS", "1")

    @app.actor
    class Guest(Actor):
        @handler
        async def greet(self) -> None:
            pass

    async with app.worker():
        await asyncio.gather(*(Guest.ref(str(n)).greet() for n in range(ACTORS)))
        await all_moved(app)
    async with app, asyncio.timeout(30):
        # So it stands after so many deletes while the database was down.
        deletes = (commands.delete_actor(f"Guest/{n}", "") for n in range(ACTORS))
        await asyncio.gather(*(commanding.execute(app.client.store, 0, each) for each in deletes))
        await app.delete(Guest, "0")
        assert (await keys(app), await rows(app)) == ([], {})
