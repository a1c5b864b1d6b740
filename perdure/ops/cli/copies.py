"""Leaving out of a fork's entries what only its original did.

A fork begins with copies of the effects that its original made after the step, in case it asks for
the same. They follow its `Branch`, and have that entry's time. A copy is the fork's own only from
the `Claimed` entry with its key.
"""

from collections.abc import AsyncIterator
from dataclasses import replace

from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store

_NO_COPIES = (kinds.Start, kinds.Signal, kinds.Cancel, kinds.End, kinds.Moved, *kinds.MAIL)


class _Copies:
    """Is given a stream's entries in order."""

    def __init__(self) -> None:
        #: The time of the branch, while copies may follow.
        self.forked_at: int | None = None
        self._held: dict[str, list[Entry]] = {}

    def read(self, entry: Entry) -> list[Entry]:
        """The entries to show in its place."""
        if entry.time == self.forked_at and entry.key and not isinstance(entry, _NO_COPIES):
            self._held.setdefault(entry.key, []).append(entry)
            return []
        if isinstance(entry, kinds.Start):
            self.forked_at = None
        elif isinstance(entry, kinds.Branch) and entry.heritage is not None:
            self.forked_at = entry.time
        elif isinstance(entry, kinds.Claimed) and (held := self._held.pop(entry.key, None)):
            # They keep their numbers, which `fork` and `show` take. Their usage is not charged.
            copies = [replace(e, time=entry.time) for e in held if not isinstance(e, kinds.Usage)]
            return [*copies, replace(entry, name=held[0].name)]
        return [entry]


async def own_entries(
    store: Store, address: str, after: int, entries: AsyncIterator[Entry]
) -> AsyncIterator[Entry]:
    """`entries` are of the stream at this address, from `after` on."""
    copies = _Copies()
    if after and (branch := await _branch_of(store, address)) and branch <= after:
        async for entry in reading.history(store, address, branch - 1, after):
            copies.read(entry)
            if copies.forked_at is None:
                break
    async for entry in entries:
        for own in copies.read(entry):
            yield own


async def _branch_of(store: Store, address: str) -> int | None:
    """A fork is the first run of its stream."""
    found = await reading.read(store, address, 0)
    if found is None or found.trimmed or not found.page.entries:
        return None
    record = await reading.run_record(store, found.page.entries[0].run)
    return int(record.forked_at) if record and record.forked_at else None
