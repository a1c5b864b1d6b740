"""Typed stubs of the operations that stage a fork's entries. lua/staging.lua explains them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgpack

from perdure_streams.errors import LimitExceeded, PerdureError
from perdure_streams.history import values
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commands import Word
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry, patch_of
from perdure_streams.protocol.ids import random_id
from perdure_streams.protocol.limits import MIB
from perdure_streams.protocol.references import is_reference, value_id
from perdure_streams.store.batcher import Request
from perdure_streams.store.operations.reading import partition_at
from perdure_streams.store.store import Store

PAGE_WORDS, PAGE_BYTES = 3000, MIB // 2


@asynccontextmanager
async def staged(
    store: Store, address: str, entries: list[Entry]
) -> AsyncIterator[tuple[str, bytes]]:
    """Gives the token and the summary for a `send`. The entries have their numbers, in order."""
    token, partition, commit = random_id(), partition_at(store, address), Commit()
    commit.entries = entries
    if store.history.in_use:
        await values.upload_commit(store, address, commit)
        entries = commit.with_references().entries
    try:
        words: list[Word] = []
        size = largest = 0
        for entry in entries:
            head = entry.head()
            words += (str(entry.seq), entry.kind, entry.run, str(entry.time), head, entry.payload)
            size += len(head) + len(entry.payload)
            largest = max(largest, len(head) + len(entry.payload))
            if len(words) >= PAGE_WORDS or size >= PAGE_BYTES or entry is entries[-1]:
                store.submit(partition, request := Request("stage", (token, *words), False, size))
                if await request != b"ok":
                    raise LimitExceeded(
                        "The server's memory is full, so the run was not forked. Raise maxmemory, "
                        "or delete finished runs."
                    )
                words, size = [], 0
        yield token, _summary(entries, largest)
    finally:
        with suppress(PerdureError):  # it expires anyway
            await store.request(partition, "unstage", token)


def _summary(entries: list[Entry], largest: int) -> bytes:
    patches = [(patch[2], e.seq) for e in entries if (patch := patch_of(e))]
    summary = {
        "count": len(entries),
        "origin": entries[0].seq,
        "mail": next(e.seq for e in entries if type(e) is kinds.Message),
        "top": entries[-1].seq,
        "largest": largest,
        "payloads": [(e.seq, e.payload) for e in entries if is_reference(e.payload)],
        "patches": [(value_id(patch), seq) for patch, seq in patches if is_reference(patch)],
    }
    if commits := [e.seq for e in entries if type(e) is kinds.State and e.key]:
        summary["changed_at"] = commits[-1]
    packed: bytes = msgpack.packb(summary, use_bin_type=False)
    return packed
