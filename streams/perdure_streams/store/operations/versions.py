"""Typed stubs of the operations on an app's versions. lua/versions.lua explains them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from perdure_streams.store.store import Store


async def list_version(store: Store, version: str, preferred: bool = False) -> None:
    await store.request(0, "list_version", version, int(preferred))


async def ranks(store: Store, patient: bool = False) -> dict[str, int]:
    """For each version that has had a worker, a time in milliseconds. The latest is the newest."""
    flat = await store.request(0, "versions", patient=patient)
    return {name.decode(): int(at) for name, at in zip(flat[::2], flat[1::2], strict=True)}


async def pinned_counts(store: Store) -> Counter[str]:
    """How many unfinished runs are pinned to each version."""
    counts: Counter[str] = Counter()
    requests = (store.request(partition, "pinned_counts") for partition in range(store.partitions))
    for rows in await asyncio.gather(*requests):
        counts.update({version.decode(): count for version, count in rows})
    return counts


async def pinned_runs(store: Store, version: str) -> AsyncIterator[str]:
    """The ids of those runs."""
    for partition in range(store.partitions):
        after = ""
        while page := await store.request(partition, "pinned_runs", version, after):
            for member in page:
                yield (after := member.decode().partition("\0")[2])
