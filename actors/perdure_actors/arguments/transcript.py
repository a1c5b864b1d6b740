"""Storing steps' arguments so that what repeats is stored once for an actor.

A long text, list or dict is cut into *pieces*, and stored as a numbered *sequence*. A sequence is a
list of spans: stretches of earlier sequences, and stretches of new pieces. So a chat's history
costs each call one span and its newest messages. To find the spans a writer needs only the pieces'
digests, which it gets from the heads of `Arguments` entries and keeps in the actor's snapshot.

The payload of an entry is the arguments as a *node*, and then each sequence's new pieces, also as
nodes. A node is a `Form` and a value, more nodes, or the number of a sequence.

A span is `[sequence, first piece, count]`. Sequences are numbered from the entry after `base`, and
a piece's digest is 8 bytes of keyed BLAKE2b.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, compress, count, repeat
from operator import is_not, ne
from typing import Any

from perdure_streams.codec.ext_types import Omitted
from perdure_streams.codec.packing import pack
from perdure_streams.errors import PerdureError
from perdure_streams.protocol import entries as kinds
from perdure_streams.vault import PIECE_DIGEST_BYTES, Vault


class Form(IntEnum):
    """What a node holds. The numbers are stored."""

    VALUE, DICT, LIST, TUPLE = range(4)
    #: Sequences, by what their pieces are: of a text, of bytes, the items of a list, lists of its
    #: items, or a dict's keys with their values.
    TEXT, BYTES, ITEMS, BLOCKS, PAIRS = range(4, 9)


#: In a span, in place of an earlier sequence's number.
NEW = -1

# What is smaller than this is not worth sharing. Inside a piece it is likely to be shared already.
SMALL_BYTES, SMALL_IN_A_PIECE = 128, 512
# A dict or, inside a piece, a list with fewer items is taken apart, and is no sequence.
FEW = 16
# Items as small as this, such as numbers, are shared in blocks.
TINY_BYTES, BLOCK_ITEMS, BYTES_PIECE = 12, 256, 16384
DEEPEST = 12
# How much a writer remembers.
MOST_SEQUENCES, MOST_PIECES, RECENT_LISTS = 256, 2**17, 4

TOO_LARGE = Omitted("too large to record")

# A piece ends with a line, so that an edit moves only the cuts that are near it.
_text_pieces = re.compile(r"(?s).{1,512}[^\n]{0,7680}\n?").findall


class Transcript:
    """What an actor's owner remembers of the sequences in its stream."""

    def __init__(self, stored: Sequence[Any] = (0, 0, 0, ())) -> None:
        #: The sequences that it knows are all after this entry, and no older than this time.
        self.base: int
        self.since: int
        self._next: int
        self.base, self.since, self._next, sequences = stored
        self._sequences = {number: _split(digests) for number, digests in sequences}
        self._size = sum(map(len, self._sequences.values()))
        self._places: _Places | None = None  # made when first needed
        # The last long lists that were given, with their items' digests.
        self._recent: list[tuple[Sequence[Any], list[bytes]]] = []

    def stored(self) -> list[Any]:
        sequences = [[number, b"".join(digests)] for number, digests in self._sequences.items()]
        return [self.base, self.since, self._next, sequences]

    def restart(self, base: int, now: int) -> None:
        """Refer to nothing that was stored before now. `base` is the last entry of the stream."""
        self.base, self.since, self._sequences, self._size, self._places = base, now, {}, 0, None

    def fold(self, entry: kinds.Arguments) -> None:
        """Learn of the sequences in an entry, unless it is one that `write` has made."""
        if not entry.sequences or entry.first < self._next:
            return
        if entry.base != self.base:
            self.restart(entry.base, entry.time)
        self._next, new, taken = entry.first, _split(entry.digests), 0
        for spans in entry.sequences:
            digests: list[bytes] = []
            for source, start, length in spans:
                if source == NEW:
                    digests += new[taken : taken + length]
                    taken += length
                else:
                    digests += self._sequences[source][start : start + length]
            self._add(digests, spans)
        self._forget(entry.first)

    def write(self, vault: Vault, entry: kinds.Arguments, plain: dict[str, Any]) -> None:
        """Fill in the entry. An argument that cannot be stored is replaced by a placeholder."""
        before = self._next, dict(self._sequences), self._size
        while True:
            try:
                writer = _Writer(self, vault)
                root = [Form.DICT.value, {name: writer.node(item) for name, item in plain.items()}]
                entry.payload = vault.seal([root, *writer.pieces], "A step's arguments")
                break
            except (PerdureError, RecursionError):
                self._next, self._sequences, self._size = before[0], dict(before[1]), before[2]
                self._places = None
                plain = _without_the_largest(plain)
        entry.base, entry.first = self.base, before[0]
        entry.sequences, entry.digests = writer.spans, b"".join(writer.digests)
        self._forget(entry.first)

    def _forget(self, first: int) -> None:
        """Keep to the limits after an entry, whose sequences are numbered from `first`.

        The oldest go first, and then the entry's shortest. By age alone, a history that is stored
        at once would be displaced by the texts in it, and be stored whole again at every call.
        """
        sequences = self._sequences
        if len(sequences) <= MOST_SEQUENCES and self._size <= MOST_PIECES:
            return
        order = sorted(sequences, key=lambda n: (len(sequences[n]) if n >= first else 0, n))
        for number in order[:-1]:
            if len(sequences) <= MOST_SEQUENCES and self._size <= MOST_PIECES:
                break
            self._size -= len(sequences.pop(number))

    def _add(self, digests: list[bytes], spans: Sequence[Sequence[int]]) -> int:
        """Remember a sequence, in place of any that it holds the most of. Returns its number."""
        sequences, number = self._sequences, self._next
        copied: dict[int, int] = {}
        for source, _, length in spans:
            if source != NEW:
                copied[source] = copied.get(source, 0) + length
        displaced = [source for source, n in copied.items() if 2 * n > len(sequences[source])]
        for source in displaced:
            self._size -= len(sequences.pop(source))
        sequences[number], self._next = digests, number + 1
        self._size += len(digests)
        if self._places is not None:
            self._places.add(number, digests, spans, displaced[0] if displaced else None)
        return number

    def _find(self, digest: bytes) -> tuple[int, int] | None:
        if self._places is None or len(self._places) > 4 * self._size + MOST_SEQUENCES:
            self._places = _Places(self._sequences)
        return self._places.find(digest)

    def _digests_of(self, vault: Vault, items: Sequence[Any]) -> list[bytes]:
        """A history's items are mostly the very objects that an earlier call had in their places.

        It is known by its middle, since its start is often a prompt that is made for each call.
        """
        if len(items) < FEW:
            return vault.piece_digests(map(pack, items))
        digests: list[bytes] = []
        for index, (before, known) in enumerate(self._recent):
            if (middle := len(before) // 2) < len(items) and items[middle] is before[middle]:
                del self._recent[index]
                digests = known[: len(items)]
                for at in compress(count(), map(is_not, items, before)):
                    (digests[at],) = vault.piece_digests([pack(items[at])])
                break
        digests += vault.piece_digests(map(pack, items[len(digests) :]))
        self._recent = [(items, digests), *self._recent[: RECENT_LISTS - 1]]
        return digests

    def _spans_of(self, digests: list[bytes]) -> list[list[int]]:
        """A span of new pieces starts with their place in `digests`."""
        spans: list[list[int]] = []
        at = 0
        while at < len(digests):
            if (place := self._find(digests[at])) is not None:
                source, start = place
                spans.append([source, start, _common(digests, at, self._sequences[source], start)])
                at += spans[-1][2]
                continue
            if not spans or spans[-1][0] != NEW:
                spans.append([NEW, at, 0])
            spans[-1][2] += 1
            at += 1
        return spans

    def _is_recent(self, spans: list[list[int]]) -> bool:
        """Whether these spans are all of one sequence that is not about to be forgotten."""
        source, _, length = spans[0]
        whole = len(spans) == 1 and source != NEW and length == len(self._sequences[source])
        return whole and self._next - source < MOST_SEQUENCES // 2


class _Places:
    """For a piece's digest, a sequence that has it, and its place in that.

    Places are noted by *line*. A sequence continues the line of one that it displaces, so the
    pieces that stay where they were, as a growing history's do, are not noted again.
    """

    def __init__(self, sequences: dict[int, list[bytes]]) -> None:
        self._sequences = sequences
        self._places: dict[bytes, tuple[list[int], int]] = {}
        #: By the number of a sequence. A line holds the number of its last one.
        self._lines: dict[int, list[int]] = {}
        for number, digests in sequences.items():
            self.add(number, digests, [(NEW, 0, len(digests))], None)

    def __len__(self) -> int:
        return len(self._places) + len(self._lines)

    def add(
        self,
        number: int,
        digests: list[bytes],
        spans: Sequence[Sequence[int]],
        displaced: int | None,
    ) -> None:
        line = self._lines[number] = [number] if displaced is None else self._lines.pop(displaced)
        line[0], end = number, len(digests)
        # Last to first, so that a piece which recurs is known by its first place.
        for source, start, length in reversed(spans):
            if source != displaced or start != end - length:
                places = zip(repeat(line), reversed(range(end - length, end)))
                self._places.update(zip(reversed(digests[end - length : end]), places, strict=True))
            end -= length

    def find(self, digest: bytes) -> tuple[int, int] | None:
        if (place := self._places.get(digest)) is None:
            return None
        (number,), at = place
        digests = self._sequences.get(number, ())
        return (number, at) if at < len(digests) and digests[at] == digest else None


class _Writer:
    """Makes the nodes and the sequences of one entry."""

    def __init__(self, transcript: Transcript, vault: Vault) -> None:
        self._transcript, self._vault = transcript, vault
        #: For each sequence, its spans and its new pieces. Then the digests of all those pieces.
        self.spans: list[list[list[int]]] = []
        self.pieces: list[list[Any]] = []
        self.digests: list[bytes] = []

    def node(
        self, value: Any, small: int = SMALL_BYTES, depth: int = 0, is_piece: bool = False
    ) -> list[Any]:
        kind = type(value)
        form, held = Form.VALUE, value
        if kind is str or kind is bytes:
            pieces = _cut(value) if len(value) >= small else ()
            # A piece that is a text of one piece would be found in itself.
            if len(pieces) > is_piece:
                form, held = Form.TEXT if kind is str else Form.BYTES, self._sequence(pieces)
        elif kind in (dict, list, tuple) and depth < DEEPEST and _packs_to(value, small):
            form, held = self._container(value, small, depth + 1)
        return [form.value, held]

    def _container(self, value: Any, small: int, depth: int) -> tuple[Form, Any]:
        if type(value) is tuple:
            return Form.TUPLE, self.node(list(value), small, depth)
        if type(value) is dict:
            if len(value) >= FEW:
                return Form.PAIRS, self._sequence([*map(list, value.items())], depth)
            return Form.DICT, {key: self.node(item, small, depth) for key, item in value.items()}
        if len(value) < FEW and small == SMALL_IN_A_PIECE:
            return Form.LIST, [self.node(item, small, depth) for item in value]
        if len(value) > BLOCK_ITEMS and _are_tiny(value):
            return Form.BLOCKS, self._sequence(_blocks(value, BLOCK_ITEMS))
        return Form.ITEMS, self._sequence(
            value, depth, self._transcript._digests_of(self._vault, value)
        )

    def _sequence(
        self, pieces: Sequence[Any], depth: int = 0, digests: list[bytes] | None = None
    ) -> int:
        """With a `depth`, the new pieces are searched for what repeats inside them."""
        transcript = self._transcript
        digests = digests or self._vault.piece_digests(map(pack, pieces))
        spans = transcript._spans_of(digests)
        if transcript._is_recent(spans):
            return spans[0][0]
        new: list[Any] = []
        for source, start, length in spans:
            if source == NEW:
                new += pieces[start : start + length]
                self.digests += digests[start : start + length]
        # Its place is taken first, since the sequences in its pieces may displace its sources.
        number = transcript._add(digests, spans)
        self.spans.append(spans)
        self.pieces.append(nodes := [])
        if depth:
            nodes += [self.node(piece, SMALL_IN_A_PIECE, depth, True) for piece in new]
        else:
            nodes += [[Form.VALUE.value, piece] for piece in new]
        return number


def _cut(value: str | bytes) -> list[Any]:
    return _text_pieces(value) if isinstance(value, str) else _blocks(value, BYTES_PIECE)


def _split(digests: bytes) -> list[bytes]:
    return _blocks(digests, PIECE_DIGEST_BYTES)


def _blocks(value: Any, size: int) -> list[Any]:
    return [value[at : at + size] for at in range(0, len(value), size)]


def _common(ours: list[bytes], at: int, theirs: list[bytes], start: int) -> int:
    """How many digests are the same from these two places on."""
    same, stride = 0, FEW
    while True:
        mine = ours[at + same : at + same + stride]
        other = theirs[start + same : start + same + stride]
        if mine != other or len(mine) < stride:
            most = min(len(mine), len(other))
            return same + next(compress(count(), map(ne, mine, other)), most)
        same, stride = same + stride, min(2 * stride, BLOCK_ITEMS)


def _packs_to(value: Any, size: int) -> bool:
    """Whether a container takes at least this much. A few of a list's items mostly tell."""
    if len(value) >= size:
        return True
    is_long = type(value) is list and len(value) >= FEW
    return (is_long and len(pack(value[:4])) >= size) or len(pack(value)) >= size


def _are_tiny(items: list[Any]) -> bool:
    """Going by the first block, of which no more is packed than it takes to tell."""
    sizes = accumulate(len(pack(items[at : at + 4])) for at in range(0, BLOCK_ITEMS, 4))
    return all(size < TINY_BYTES * BLOCK_ITEMS for size in sizes)


def _without_the_largest(plain: dict[str, Any]) -> dict[str, Any]:
    def size(name: str) -> float:
        try:
            return -1 if plain[name] is TOO_LARGE else len(pack(plain[name]))
        except PerdureError:
            return float("inf")

    return plain | {max(plain, key=size): TOO_LARGE}
