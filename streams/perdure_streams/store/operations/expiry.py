"""Typed stubs of the operations of retention. A `retention` is in milliseconds."""

from collections.abc import Awaitable, Sequence
from typing import NamedTuple

import msgpack

from perdure_streams.history.rows import Mark, MovedRun
from perdure_streams.store.operations.requester import Requester

#: What a parent is to a child. With `COLD`, only the history store can say.
HOLDS, GONE, COLD = b"holds", b"gone", b"cold"
#: What trimming returns if it has not finished. It may also return `COLD`.
MORE = b"more"


class Chore(NamedTuple):
    """What the script leaves for the caller to do about a run that is old enough to go."""

    #: "parent": ask the parent's partition whether it holds the run. "history": trim the stream of
    #: the run's actor. "children": check whether those that keep the run are still its own.
    kind: str
    run: str
    other: str  # its parent's id or its actor's address

    @classmethod
    def of(cls, run: str, reply: bytes) -> "Chore":
        """It has no kind if the run was not due."""
        kind, _, other = reply.decode().partition(" ")
        return cls(kind, run, other)


class Expired(NamedTuple):
    """The outcome of going through one page of an index."""

    more: bool
    kept: int
    chores: list[Chore]


async def begin_pass(store: Requester, partition: int, interval_ms: int) -> list[bytes] | None:
    """The indexes of finished runs, or None if a pass has begun within the interval."""
    turn = await store.request(partition, "begin_pass", interval_ms, patient=True)
    return turn[0] if turn else None


async def expire_page(
    store: Requester, partition: int, retention: int, index: bytes, skipped: int
) -> Expired:
    reply = await store.request(partition, "expire_page", retention, index, skipped, patient=True)
    more, kept, *rest = reply
    words = [word.decode() for word in rest]
    return Expired(bool(more), int(kept), [*map(Chore, words[::3], words[1::3], words[2::3])])


async def holds(
    store: Requester, partition: int, retention: int, parent: str, children: Sequence[str]
) -> tuple[Mark, list[bytes]]:
    """A verdict for each child: whether its parent may yet watch or restart it."""
    stored, verdicts = await store.request(partition, "holds", retention, parent, *children)
    return Mark(partition, stored), verdicts


def expire_run(
    store: Requester, partition: int, retention: int, run: str, verdict: bytes
) -> Awaitable[bytes]:
    """Remove a run that its parent does not hold. `Chore.of` reads the reply."""
    return store.request(partition, "expire_run", retention, run, verdict, patient=True)


async def oldest_children(store: Requester, partition: int, run: str) -> list[str]:
    children = await store.request(partition, "oldest_children", run, patient=True)
    return [child.decode() for child in children]


async def trim_history(store: Requester, partition: int, retention: int, address: str) -> bytes:
    """Remove a page of the entries that nothing needs."""
    left: bytes = await store.request(partition, "trim_history", retention, address, patient=True)
    return left


async def renewed(store: Requester, partition: int, cursor: bytes) -> tuple[bytes, list[str]]:
    """The next cursor, and some of the actors whose history every pass has to look at."""
    cursor, addresses = await store.request(partition, "renewed", cursor, patient=True)
    return cursor, [address.decode() for address in addresses]


# For what is in the history store.


async def cold_cutoff(store: Requester, partition: int, retention: int) -> tuple[Mark, int]:
    """With the millisecond, on the server's clock, by which a run must have ended."""
    cutoff, stored = await store.request(partition, "cold_cutoff", retention, patient=True)
    return Mark(partition, stored), cutoff


async def cold_holds(
    store: Requester, partition: int, retention: int, parent: MovedRun, children: Sequence[str]
) -> list[bytes]:
    """As `holds`, from a parent's row."""
    flat = msgpack.unpackb(parent.adoptions)
    adopted = dict(zip(flat[::2], flat[1::2], strict=True))
    times = (adopted.get(child, "") for child in children)
    return [*await store.request(partition, "cold_holds", retention, parent.record, *times)]


async def claim_cold(
    store: Requester, partition: int, ids: Sequence[str]
) -> tuple[Mark, dict[str, bytes]]:
    """A token for each of these runs that is still only in the history store."""
    stored, tokens = await store.request(partition, "claim_cold", *ids, patient=True)
    return Mark(partition, stored), {
        i: token for i, token in zip(ids, tokens, strict=True) if token
    }


def expire_cold(
    store: Requester, partition: int, retention: int, run: MovedRun, verdict: bytes, token: bytes
) -> Awaitable[bytes]:
    """As `expire_run`, with a row that was read after its token was given."""
    row = run.record, run.adoptions, run.task
    args = retention, run.id, verdict, token, *row
    return store.request(partition, "expire_cold", *args, patient=True, size=sum(map(len, row)))


async def origins(
    store: Requester, partition: int, ids: Sequence[str]
) -> tuple[Mark, dict[str, int]]:
    """Each run's first entry: 0 if the run has gone, and -1 if only the history store can say."""
    stored, found = await store.request(partition, "origins", *ids, patient=True)
    return Mark(partition, stored), dict(zip(ids, found, strict=True))


class ColdPage(NamedTuple):
    """The entries of a stream that follow `after`, up to `through`."""

    address: str
    incarnation: str
    after: int
    through: int
    #: For each its number, its time, and the origin of its run.
    entries: list[tuple[int, int, int]]


async def trim_cold(store: Requester, partition: int, retention: int, page: ColdPage) -> bytes:
    """As `trim_history`, for a page from the history store."""
    args = retention, *page[:-1], msgpack.packb(page.entries)
    left: bytes = await store.request(partition, "trim_cold", *args, patient=True)
    return left
