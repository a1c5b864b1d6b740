"""Typed stubs of the operations on reminders, which lua/reminders.lua describes."""

import asyncio
from collections.abc import Sequence
from heapq import merge
from itertools import islice
from typing import NamedTuple

from perdure_streams.protocol import commands
from perdure_streams.protocol.commands import Command
from perdure_streams.protocol.constants import RETRY_READ
from perdure_streams.store.store import Store


class Found(NamedTuple):
    """A reminder as it was at the time `now`. If there was none, the rest is empty."""

    now: int
    version: bytes = b""
    state: bytes = b""


class Row(NamedTuple):
    """A reminder to store."""

    version: str
    project: str | None
    due: int | None
    state: bytes
    ring: Command


async def read(store: Store, id: str) -> Found:
    while True:
        reply = await store.request(store.partition_of(id), "reminder", id)
        if reply != RETRY_READ.encode():
            return Found(*reply)


async def put(store: Store, id: str, expected: bytes, row: Row, posts: Sequence[Command]) -> str:
    """Store it and post the commands, if it still has that version. Returns "ok" or a refusal."""
    packed = [*map(commands.encode, (row.ring, *posts))]
    fields = row.version, row.project or "", "" if row.due is None else row.due, row.state
    size = len(row.state) + sum(map(len, packed))
    reply: bytes = await store.request(
        store.partition_of(id), "put_reminder", id, expected, *fields, *packed, size=size
    )
    return reply.decode()


async def delete(store: Store, id: str) -> bool:
    """Returns whether there was one."""
    reply: bytes = await store.request(store.partition_of(id), "delete_reminder", id)
    return reply == b"ok"


async def ids(store: Store, project: str | None, after: str, count: int) -> list[str]:
    """The first so many that follow `after`, in order."""
    words = project or "", after, count
    pages = await asyncio.gather(
        *(store.request(n, "reminder_ids", *words) for n in range(store.partitions))
    )
    return [id.decode() for id in islice(merge(*pages), count)]


async def count(store: Store) -> tuple[int, int]:
    """How many there are, and how many of those have no due time."""
    replies = await asyncio.gather(
        *(store.request(n, "count_reminders") for n in range(store.partitions))
    )
    return sum(total for total, _ in replies), sum(undated for _, undated in replies)
