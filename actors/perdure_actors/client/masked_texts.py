"""Streamed text for a display, masked although a secret may straddle chunks or the cursor.

A masker holds back an ending that could still become a secret. What it has released after a chunk
depends only on the chunks so far, so one that is fed those before a cursor goes on exactly where
the reader's last connection stopped.
"""

from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from perdure_actors.client.texts import Piece, Texts, text_of
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.redact.streaming import StreamMasker
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store

# How many numbers are read at once in looking back.
FIRST_WINDOW, WIDEST_WINDOW = 64, 1024


def masked_so_far(pieces: list[Piece], masker: StreamMasker) -> str:
    """One call's text, for a display that shows it all at once."""
    text = masker.feed("".join(piece.text for piece in pieces))
    return text + (masker.cut_off() if pieces and pieces[-1].more else masker.flush())


class MaskedTexts:
    """As `Texts`, with the text masked. Several of the entries that it gives may share a number."""

    def __init__(
        self, store: Store, address: str, after: int, masker: Callable[[], StreamMasker], run: str
    ) -> None:
        """`run` is the one that the reader follows, or empty for all the actor's."""
        self._store, self._address, self._after, self._run = store, address, after, run
        self._texts, self._new_masker = Texts(store.vault, after), masker
        #: By call, for each text that is unfinished: its masker, and its last piece.
        self._open: dict[str, tuple[StreamMasker, Piece]] = {}
        self._again: dict[str, list[Entry]] = {}

    async def catch_up(self) -> list[Entry]:
        """Mask the texts that are unfinished at the cursor, as far as it. Call it before `read`.

        For each of them whose ending is held back, returns a reset and all that has been released.
        """
        for pieces in (await self._unfinished()).values():
            text = "".join([self._mask(piece).text for piece in pieces])
            masker, last = self._open[pieces[-1].key]
            if masker.held:
                reset = kinds.Reset(last.run, last.key, last.name, b"", self._after, last.time)
                self._again[last.key] = [reset, replace(last, seq=self._after, text=text)]
        return [entry for entries in self._again.values() for entry in entries]

    def read(self, stored: Entry) -> list[Entry]:
        found: list[Entry] = []
        for entry in self._texts.read(stored):
            if isinstance(entry, Piece):
                entry = self._mask(entry)
            elif isinstance(entry, kinds.Reset):
                self._open.pop(entry.key, None)
            elif isinstance(entry, kinds.End | kinds.Continue):
                found += [replace(e, seq=entry.seq) for e in self.endings(entry.run)]
            found.append(entry)
        return found

    def endings(self, run: str = "") -> list[Entry]:
        """What is held back of texts that were cut off, as by a forced cancel."""
        found: list[Entry] = []
        for call, (masker, last) in list(self._open.items()):
            if run in ("", last.run):
                del self._open[call]
                # An ending has no number of its own, so the last connection may have brought it.
                found += self._again.pop(call, []) if run else []
                found.append(replace(last, text=masker.cut_off()))
        return found

    def _mask(self, piece: Piece) -> Piece:
        masker, _ = self._open.pop(piece.key, None) or (self._new_masker(), None)
        piece.text = masker.feed(piece.text) + ("" if piece.more else masker.flush())
        if piece.more:
            self._open[piece.key] = masker, piece
        if piece.text:
            self._again.pop(piece.key, None)
        return piece

    async def _unfinished(self) -> dict[str, list[Piece]]:
        """Chunks that are merged meanwhile are left out, since a reset will then come."""
        texts: dict[str, list[Piece]] = {}
        for entry in await self._turn_so_far():
            pieces = texts.pop(entry.key, [])
            length = pieces[-1].offset + len(pieces[-1].text) if pieces else 0
            if isinstance(entry, kinds.Chunk) and entry.more and entry.offset == length:
                pieces.append(Piece.of(entry, text_of(entry, self._store.vault)))
                texts[entry.key] = pieces
        return texts

    async def _turn_so_far(self) -> list[Entry]:
        """The chunks and resets of the run whose turn it is at the cursor."""
        found, over = list[Entry](), set[str]()
        async for entry in _backwards(self._store, self._address, self._after):
            if isinstance(entry, kinds.End) and entry.void is None:
                over.add(entry.run)  # ended by the server, perhaps during another run's turn
            elif isinstance(entry, kinds.Start | kinds.Continue | kinds.End):
                break
            elif isinstance(entry, kinds.Chunk | kinds.Reset) and entry.run not in over:
                found.append(entry)
        return [entry for entry in reversed(found) if self._run in ("", entry.run)]


async def _backwards(store: Store, address: str, high: int) -> AsyncIterator[Entry]:
    """The entries from this number down, or none if the stream is not that long."""
    width, floor = FIRST_WINDOW, 0
    while high > floor:
        low = at = max(high - width, floor)
        window: list[Entry] = []
        while at < high:
            found = await reading.read(store, address, at, high)
            if found is None or found.page.top < high:
                return
            floor, at = found.trimmed, found.page.through
            window += found.page.entries
        for entry in reversed(window):
            yield entry
        high, width = low, min(2 * width, WIDEST_WINDOW)
