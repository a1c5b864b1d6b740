"""Reading streamed text, whose chunks may be replaced by a merged entry under the reader's feet.

One commit removes all of an attempt's chunks and appends the merged entry. So a reader gets some
first part of the chunks after its cursor, and then that entry. If it got one, that chunk's offset
tells what it still lacks. If it got none, and its cursor is past where they began, nothing tells
what it had before. It is then given a reset, and the whole text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perdure_actors.model.quoting import unquote
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.vault import Vault


@dataclass(slots=True)
class Piece(kinds.Chunk):
    """A chunk as it is read: with its text, and no payload. It is never stored."""

    text: str = ""

    @classmethod
    def of(cls, chunk: kinds.Chunk, text: str) -> "Piece":
        own = (chunk.attempt, chunk.offset, chunk.more, text)
        return cls(chunk.run, chunk.key, chunk.name, b"", chunk.seq, chunk.time, *own)


def text_of(chunk: kinds.Chunk, vault: Vault, outcome: Entry | None = None) -> str:
    """A merged entry that quotes its step's result needs the entry after it."""
    stored: Any = vault.open(chunk.payload)
    try:
        if isinstance(chunk, kinds.Merged):
            return unquote(stored, outcome and vault.open(outcome.payload))
        return "".join([stored])
    except (LookupError, TypeError) as error:
        raise kinds.damaged(chunk.seq) from error


class Texts:
    """Is given the entries after a cursor, and turns chunks and merged entries into `Piece`s."""

    def __init__(self, vault: Vault, after: int) -> None:
        self._vault, self._after = vault, after
        #: By call: the number of the last chunk that was read, and where in the text it ends.
        self._places: dict[str, tuple[int, int]] = {}
        self._quoting: kinds.Merged | None = None

    def read(self, entry: Entry) -> Sequence[Entry]:
        """What the reader gets for it, in order."""
        if self._quoting is not None:
            merged, self._quoting = self._quoting, None
            return *self._rest(merged, text_of(merged, self._vault, entry)), entry
        if not isinstance(entry, kinds.Chunk):
            if type(entry) is kinds.Start:
                self._places.clear()  # those of attempts that were cut off
            return (entry,)
        if not isinstance(entry, kinds.Merged):
            text = text_of(entry, self._vault)
            self._places[entry.key] = entry.seq, entry.offset + len(text)
            return (Piece.of(entry, text),)
        if entry.quotes:
            self._quoting = entry
            return ()
        return self._rest(entry, text_of(entry, self._vault))

    def _rest(self, merged: kinds.Merged, text: str) -> Sequence[Entry]:
        seq, had = self._places.pop(merged.key, (0, 0))
        if 0 < merged.first <= seq:
            return (Piece.of(merged, text[had:]),)
        whole, hole = Piece.of(merged, text), merged.seq - 1
        if 0 < merged.first <= self._after < hole:
            return kinds.Reset(merged.run, merged.key, merged.name, b"", hole, merged.time), whole
        return (whole,)
