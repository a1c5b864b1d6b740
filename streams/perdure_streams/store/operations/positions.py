"""Typed stubs of the operations on readers' logs of positions: see lua/positions.lua."""

from itertools import count, takewhile

from perdure_streams.store.store import Store


async def put(store: Store, id: str, number: int, page: bytes, lifetime_ms: int) -> bool:
    """Add a page. Returns whether the log has it, and all those before it."""
    words = id, number, page, lifetime_ms
    length: int = await store.request(
        store.partition_of(id), "put_positions", *words, patient=True, size=len(page)
    )
    return length == number + 1


async def pages(store: Store, id: str) -> list[bytes]:
    """In order, up to the first that is missing."""
    flat = await store.request(store.partition_of(id), "positions", id)
    found = dict(zip(map(int, flat[::2]), flat[1::2], strict=True))
    return [found[number] for number in takewhile(found.__contains__, count())]
