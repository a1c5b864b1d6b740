"""Putting steps' arguments together again from what transcript.py has stored."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

from perdure_actors.arguments.transcript import NEW, Form
from perdure_streams.codec.ext_types import Omitted
from perdure_streams.protocol import entries as kinds
from perdure_streams.vault import Vault

REMOVED = Omitted("removed with the run that stored it")
# Steps are mostly read in order, and each one's history extends that of one just before it.
KEPT_WHOLE = 64


class _Stored(NamedTuple):
    """One sequence: its entry, its place among that entry's, and where each span ends."""

    entry: kinds.Arguments
    position: int
    ends: list[int]
    #: The same, if only the new pieces are counted.
    new_ends: list[int]


class TranscriptReader:
    """Given the `Arguments` entries of one stream, it reads any of them.

    The values share their parts with each other, so they must not be changed.
    """

    def __init__(self, vault: Vault) -> None:
        self._open = lru_cache(None)(vault.open)
        self._sequences: dict[tuple[int, int], _Stored] = {}
        self._whole: dict[tuple[int, int], list[Any]] = {}
        self._new: dict[tuple[int, int, int], Any] = {}

    def add(self, entry: kinds.Arguments) -> None:
        for position, spans in enumerate(entry.sequences):
            ends = list(accumulate(length for _, _, length in spans))
            new = list(accumulate(length * (source == NEW) for source, _, length in spans))
            stored = _Stored(entry, position, ends, new)
            self._sequences[entry.base, entry.first + position] = stored

    def read(self, entry: kinds.Arguments) -> dict[str, Any] | None:
        """None if its payload is gone."""
        return self._value(entry.base, self._open(entry.payload)[0]) if entry.payload else None

    def _value(self, base: int, node: list[Any]) -> Any:
        form, held = node
        match form:
            case Form.VALUE:
                return held
            case Form.DICT:
                return {key: self._value(base, item) for key, item in held.items()}
            case Form.LIST:
                return [self._value(base, item) for item in held]
            case Form.TUPLE:
                return REMOVED if (items := self._value(base, held)) is REMOVED else tuple(items)
        pieces = self._pieces(base, held)
        if form == Form.ITEMS:
            return REMOVED if pieces is None else pieces
        if pieces is None or any(piece is REMOVED for piece in pieces):
            return REMOVED
        if form == Form.TEXT or form == Form.BYTES:
            return pieces[0][:0].join(pieces)
        return dict(pieces) if form == Form.PAIRS else list(chain.from_iterable(pieces))

    def _pieces(self, base: int, number: int) -> list[Any] | None:
        if (stored := self._sequences.get((base, number))) is None:
            return None
        pieces: list[Any] = []
        wanted = [(number, 0, stored.ends[-1], False)]  # a stack, as there is a level for each call
        # By sequence: the longest stretch of it that is among the pieces, and its place there. An
        # item that repeats an old one is found in that, and not through every call in between.
        followed: dict[int, tuple[int, int, int]] = {}
        while wanted:
            source, start, stop, is_new = wanted.pop()
            low, high, place = followed.get(source, (0, 0, 0))
            if is_new:
                pieces += (self._new_piece(base, source, at) for at in range(start, stop))
            elif (whole := self._whole.get((base, source))) is not None:
                pieces += whole[start:stop]
            elif low <= start and stop <= high:
                pieces += pieces[place + start - low : place + stop - low]
            elif (base, source) in self._sequences:
                if stop - start > high - low:
                    followed[source] = start, stop, len(pieces)
                wanted += reversed(self._parts(base, source, start, stop))
            else:
                pieces += [REMOVED] * (stop - start)
        self._whole.pop((base, number), None)
        if len(self._whole) >= KEPT_WHOLE:
            del self._whole[next(iter(self._whole))]
        self._whole[base, number] = pieces
        return pieces

    def _parts(
        self, base: int, number: int, start: int, stop: int
    ) -> list[tuple[int, int, int, bool]]:
        """The stretches that make up this stretch of a sequence, and whether each is new in it."""
        entry, position, ends, _ = self._sequences[base, number]
        spans, parts = entry.sequences[position], []
        for at in range(bisect_right(ends, start), len(ends)):
            source, first, length = spans[at]
            begins = ends[at] - length
            if begins >= stop:
                break
            low, high = max(start - begins, 0), min(stop - begins, length)
            parts.append(
                (number if source == NEW else source, first + low, first + high, source == NEW)
            )
        return parts

    def _new_piece(self, base: int, number: int, at: int) -> Any:
        """The piece at this place of a sequence, which is stored with that sequence."""
        if (base, number, at) not in self._new:
            entry, position, ends, new_ends = self._sequences[base, number]
            if not entry.payload:
                return REMOVED
            span = bisect_right(ends, at)
            node = self._open(entry.payload)[1 + position][new_ends[span] - (ends[span] - at)]
            self._new[base, number, at] = self._value(base, node)
        return self._new[base, number, at]
