"""Typed stubs of the operations that pause an app, and copy its data out and in."""

from collections.abc import Awaitable
from typing import NamedTuple

from perdure_streams.store.admin.records import Record
from perdure_streams.store.operations.requester import Requester


class Dumped(NamedTuple):
    """A page of one key's content."""

    items: list[bytes]
    cursor: bytes
    more: bool


def pause(store: Requester, partition: int, milliseconds: int, prolong: bool) -> Awaitable[bytes]:
    """The reply is "ok", "importing" if an import is unfinished, or "lapsed" if it is too late."""
    return store.request(partition, "pause", milliseconds, int(prolong))


def unpause(store: Requester, partition: int, completes_import: bool) -> Awaitable[bytes]:
    """The reply is "ok", or "lapsed" if the pause had run out."""
    return store.request(partition, "unpause", int(completes_import))


async def unpair(store: Requester) -> None:
    """Have an app that is being imported forget its history store."""
    await store.request(0, "unpair")


async def rewrap(store: Requester, wrapped_key: bytes) -> None:
    """Replace the app's wrapped data key, which is given in base64."""
    await store.request(0, "rewrap", wrapped_key)


async def swap_masks(store: Requester, old: str, new: str) -> str:
    """Replace the app's secret names and patterns if they are `old`. Returns what they are now."""
    masks: bytes = await store.request(0, "swap_masks", old, new)
    return masks.decode()


async def dump(store: Requester, partition: int, how: str, key: str, cursor: bytes) -> Dumped:
    """`how` names one of the `pages` in export.lua. The first cursor is b"0"."""
    items, cursor, more = await store.request(partition, "dump", how, key, cursor)
    return Dumped(items, cursor, bool(more))


def restore(store: Requester, partition: int, record: Record) -> Awaitable[bytes]:
    """The reply is "ok", or "full" if the server has no memory for it."""
    kind, subject, items = record
    return store.request(partition, "restore", kind, subject, *items, size=sum(map(len, items)))
