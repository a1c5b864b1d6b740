"""Typed stubs of the operations that carry commands between partitions."""

from collections.abc import Awaitable
from typing import NamedTuple

from perdure_streams.store.operations.requester import Requester


class Posted(NamedTuple):
    """A command in an outbox."""

    id: bytes
    to: int  # the partition that it is for
    number: bytes  # counts the commands from this outbox to that partition
    command: bytes


async def outbox(store: Requester, partition: int, delivered: bytes) -> list[Posted]:
    """Remove the commands up to an id, and read more. Empty if another process relays them."""
    page = await store.request(partition, "outbox", delivered, patient=True)
    return [Posted(id_, int(to), n, command) for id_, (_, to, _, n, _, command) in page]


async def outbox_ends(store: Requester, partition: int) -> list[tuple[int, ...]]:
    """The ids of the first and the last command, as numbers. Empty if the outbox is."""
    return [
        tuple(map(int, id_.split(b"-"))) for id_ in await store.request(partition, "outbox_ends")
    ]


def accept(store: Requester, source: int, posted: Posted) -> Awaitable[bytes]:
    """Carry a command out, once. The reply is "ok", or "gap" if earlier ones have been lost."""
    _, to, number, command = posted
    return store.request(to, "accept", source, number, command, patient=True, size=len(command))
