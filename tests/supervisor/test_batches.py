import asyncio
import random
from contextlib import aclosing

import pytest

from perdure.batches import MOST_ITEMS, batches


class Source:
    """Pages of numbers. It waits before each, and after the last it fails or waits for ever."""

    def __init__(self, sizes, error=None):
        self.sizes, self.error, self.made, self.closed = sizes, error, 0, False

    async def items(self):
        try:
            for size in self.sizes:
                await turns(5)
                for _ in range(size):
                    self.made += 1
                    yield self.made
            if self.error:
                raise self.error
            await asyncio.Future()
        finally:
            self.closed = True


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_a_page_is_one_batch_and_waits_for_nothing_after_it():
    source, sizes = Source([3, MOST_ITEMS + 2, 1]), []
    async with aclosing(batches(source.items())) as ready:
        for _ in range(4):
            sizes.append(len(await anext(ready)))
    assert sizes == [3, MOST_ITEMS, 2, 1] and source.closed


@pytest.mark.parametrize("seed", range(20))
async def test_a_reader_of_any_pace_gets_every_item_and_then_the_error(seed):
    rng, taken = random.Random(seed), []
    source = Source([rng.choice([0, 1, 2, 300, 600]) for _ in range(12)], KeyError())
    with pytest.raises(KeyError):
        async for batch in batches(source.items()):
            taken += batch
            await turns(rng.randrange(20))
            assert 0 < len(batch) <= MOST_ITEMS and source.made <= len(taken) + 1
    assert taken == list(range(1, sum(source.sizes) + 1))


async def test_a_cancelled_reader_closes_the_source():
    source = Source([1])
    ready = batches(source.items())
    await anext(ready)
    reader = asyncio.ensure_future(anext(ready))
    await turns(2)
    reader.cancel()
    await asyncio.wait([reader])
    assert source.closed
