"""The start of a call's arguments, which is stored with its record for people to read.

Every call makes an excerpt and few are ever read, so it is cut with no search for secrets, and is
masked when it is shown. A cut must then not hide what gives a secret away. So a string that is cut
keeps more than is shown and says that it goes on, and a value is left out if its label is.
"""

import re
from typing import Any

from pydantic import SecretBytes, SecretStr

from perdure_streams.codec.packing import pack
from perdure_streams.redact.by_pattern import SECRET
from perdure_streams.redact.masking import View, cut_mark, label_of, string_room
from perdure_streams.redact.scanner import KEY_CHARS, Scanner

_ROOM = 160
#: Arguments that pack into fewer bytes are their own excerpt.
SHORT_BYTES = _ROOM
# How much of a string is kept past what is shown, to recognise personal data that spans that point.
# A secret may be longer, so the view also stops before anything that could grow into one.
_MARGIN = 96
_WORD = 2**63
_SCALARS = frozenset({type(None), bool, float})
_SEQUENCES = frozenset({list, tuple, set, frozenset})
_cut_mark = re.compile(r"\.\.\. \[(\d[\d,]{0,18}) (?:characters|bytes)\]\Z").search


def excerpt(plain: Any) -> tuple[bytes, bool]:
    """A few hundred packed bytes, however large the value is, and whether they are all of it.

    They are empty for no arguments.
    """
    if type(plain) is dict:
        # Most calls have a few short arguments, which need no cutting.
        room = _ROOM
        for name, item in plain.items():
            kind = type(item)
            if kind is str:
                room -= len(item)
            elif not (-_WORD < item < _WORD if kind is int else kind in _SCALARS):
                break
            if type(name) is not str or (room := room - len(name) - 4) < 0:
                break
        else:
            return pack(plain) if plain else b"", True
    cutter = _Cutter()
    packed = pack(cutter.copy(plain, 0))
    return packed, not cutter.has_cut and cutter.room > 0 and packed == pack(plain)


class _Cutter:
    """One walk over a plain value, which copies about as much as one line shows."""

    def __init__(self) -> None:
        self.room, self.has_cut = _ROOM, False

    def copy(self, value: Any, depth: int) -> Any:
        self.room -= 2
        kind = type(value)
        if kind is str or kind is bytes:
            return self.string(value, depth)
        if kind is dict:
            return self.mapping(value, depth + 1)
        if kind in _SEQUENCES:
            return kind(self.sequence(value, depth + 1))
        if kind is SecretStr or kind is SecretBytes:
            return SECRET
        if kind is int and value.bit_length() > 512:
            return "[large number]"
        text = str(value)
        return value if (kept := self.string(text, depth)) is text else kept

    def string(self, value: Any, depth: int) -> Any:
        shown = string_room(self.room, depth)
        self.room -= min(len(value), shown)
        if len(value) <= shown + _MARGIN:
            return value
        mark, self.has_cut = cut_mark(value, len(value)), True
        return value[: shown + _MARGIN] + (mark if type(value) is str else mark.encode())

    def mapping(self, value: dict[Any, Any], depth: int) -> dict[Any, Any]:
        out: dict[Any, Any] = {}
        for key, item in value.items():
            if self.room <= 0:
                out["…"] = f"{len(value) - len(out)} more"
                break
            kept = self.copy(key, depth)
            # It is the end of a key that names a secret.
            is_cut = type(key) in (str, bytes) and kept is not key
            out[kept] = "…" if is_cut else self.copy(item, depth)
        for key in ("value", "input"):
            if key in out and label_of(out, key) is not label_of(value, key):
                out[key] = "…"
        return out

    def sequence(self, value: Any, depth: int) -> list[Any]:
        out: list[Any] = []
        for item in value:
            if self.room <= 0:
                out.append(f"… {len(value) - len(out)} more")
                break
            out.append(self.copy(item, depth))
            if len(value) == 2 and type(item) is bytes and len(item) > KEY_CHARS:
                self.room = 0  # the first of a pair may name the second
        return out


class ExcerptView(View):
    """The view of an excerpt, which has been cut to size but for its strings."""

    def __init__(self, scanner: Scanner) -> None:
        super().__init__(scanner, _ROOM)

    def is_full(self) -> bool:
        return False  # to cut again would miscount what has been left out

    def string(self, value: str | bytes, depth: int) -> Any:
        mark = _cut_mark(value if isinstance(value, str) else value.decode("latin-1"))
        if mark is None:
            return super().string(value, depth)
        start, length = value[: mark.start()], int(mark[1].replace(",", ""))
        size = max(len(start) - _MARGIN, 0)
        return self.start_of(
            start, max(length, len(value)), min(string_room(self.room, depth), size)
        )
