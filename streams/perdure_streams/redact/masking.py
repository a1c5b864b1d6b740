"""The sanitizer's walks over a value, each of which makes a masked copy."""

import sys
from typing import Any

from pydantic import SecretBytes, SecretStr

from perdure_streams.codec.ext_types import Mark
from perdure_streams.redact.by_pattern import SECRET
from perdure_streams.redact.regex import decode, encode
from perdure_streams.redact.scanner import KEY_CHARS, Scanner, masked

STRING_CHARS = 2000

# How far to read past the point where a string is cut, to recognise a secret that spans it.
_MARGIN = 320
_SEQUENCES = (list, tuple, set, frozenset)
_SCALARS = frozenset({type(None), bool, float})


class Copy:
    """One walk over a value, masking its secrets."""

    personal = False
    max_depth = 250

    def __init__(self, scanner: Scanner, room: int = sys.maxsize) -> None:
        self.scanner = scanner
        self.room = room

    def is_full(self) -> bool:
        return self.room <= 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        self.room -= 2
        if isinstance(value, str | bytes):
            return self.string(value, depth)
        if type(value) in _SCALARS or (isinstance(value, int) and value.bit_length() <= 64):
            self.room -= 4
            return value
        if not isinstance(value, (dict, *_SEQUENCES)):
            return self.other(value, depth)
        if depth >= self.max_depth:
            return "…"
        if isinstance(value, dict):
            return self.mapping(value, depth + 1)
        return self.sequence(value, depth + 1)

    def string(self, value: str | bytes, depth: int) -> Any:
        data = encode(value) if isinstance(value, str) else value
        found = self.scanner.find(data, False)
        if not found:
            return value
        data = masked(data, found, 0, len(data))
        return decode(data) if isinstance(value, str) else data

    def other(self, value: Any, depth: int) -> Any:
        """A path, say. It keeps its type unless its text has something to mask."""
        if isinstance(value, int):
            return value
        if isinstance(value, SecretStr | SecretBytes):
            return SECRET
        text = str(value)
        shown = self.string(text, depth)
        return value if shown is text else shown

    def under(self, key: Any, value: Any, depth: int) -> Any:
        if isinstance(key, bytes):
            key = key[-KEY_CHARS:].decode("utf-8", "replace")
        if isinstance(key, str):
            mask = self.scanner.key_mask(key[-KEY_CHARS:], self.personal)
            if mask and _could_be_private(value):
                self.room -= len(mask)
                return mask
        return self.copy(value, depth)

    def mapping(self, value: dict[Any, Any], depth: int) -> dict[Any, Any]:
        out: dict[Any, Any] = {}
        for key, item in value.items():
            if self.is_full():
                out["…"] = f"{len(value) - len(out)} more"
                break
            shown = self.copy(key, depth)
            while shown in out:  # two keys with the same mask
                shown = f"{shown} #{len(out) + 1}"
            label = label_of(value, key)
            is_labelled = isinstance(label, str) and self.scanner.key_mask(
                label[-KEY_CHARS:], self.personal
            )
            out[shown] = self.under(label if is_labelled else key, item, depth)
        return out

    def sequence(self, value: Any, depth: int) -> Any:
        name = _name_in(value) if len(value) == 2 and isinstance(value, list | tuple) else None
        if _is_name(name):
            out = [self.copy(value[0], depth), self.under(name, value[1], depth)]
        else:
            out = self.items(value, depth)
        return next(kind for kind in _SEQUENCES if isinstance(value, kind))(out)

    def items(self, value: Any, depth: int) -> list[Any]:
        out: list[Any] = []
        for item in value:
            if self.is_full():
                out.append(f"… {len(value) - len(out)} more")
                break
            out.append(self.copy(item, depth))
        return out


class View(Copy):
    """A walk that also masks personal data, and reads no more than fits in its room."""

    personal = True
    max_depth = 32

    def other(self, value: Any, depth: int) -> Any:
        if isinstance(value, int):
            self.room -= value.bit_length() // 3
            return value if value.bit_length() <= 512 else "[large number]"
        return super().other(value, depth)

    def string(self, value: str | bytes, depth: int) -> Any:
        return self.start_of(value, len(value), string_room(self.room, depth))

    def start_of(self, value: str | bytes, length: int, room: int) -> Any:
        """The view of a string of this length, of which `value` is the whole or the start."""
        if length * 4 <= min(room, STRING_CHARS):
            data = encode(value) if isinstance(value, str) else value
            end = len(data)
        else:
            data, end = self.head(value, length, room)
        found = self.scanner.find(data, True)
        is_whole = end == len(data) and length == len(value)
        if not found and is_whole:
            self.room -= end
            return value
        shown = masked(data, found, 0, end)
        if not is_whole:
            shown += cut_mark(value, length).encode()
        self.room -= max(len(shown), end // 2)
        return decode(shown) if isinstance(value, str) else shown

    def head(self, value: str | bytes, length: int, room: int) -> tuple[bytes, int]:
        """The start of a string as bytes, and how many of them may be shown."""
        count = min(room, STRING_CHARS)
        if isinstance(value, str):
            data = encode(value[: count + _MARGIN])
            end = min(room, len(encode(value[:count])))
            while end < len(data) and data[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
        else:
            data = value[: count + _MARGIN]
            end = min(count, len(data))
        if length > min(len(value), count + _MARGIN):
            end = min(end, self.scanner.settled(data, 0))
        return data, end


class NewestView(View):
    """A view of what grows at its end: it keeps the last items, and both ends of a long text."""

    def __init__(self, scanner: Scanner, room: int, chars: int) -> None:
        super().__init__(scanner, room)
        self.chars = chars

    def string(self, value: str | bytes, depth: int) -> Any:
        room = min(string_room(self.room, depth), self.chars)
        if isinstance(value, bytes):
            return super().string(value, depth)
        # All of it is scanned, since a secret may begin long before the part that is shown.
        data = encode(value)
        text = decode(masked(data, self.scanner.find(data, True), 0, len(data)))
        if len(text) > room:
            text = f"{text[: room // 4]}{cut_mark(value, len(value))} ...{text[-room * 3 // 4 :]}"
        self.room -= max(len(text), len(value) // 1000)
        return text

    def mapping(self, value: dict[Any, Any], depth: int) -> dict[Any, Any]:
        return dict(reversed(super().mapping(dict(reversed(value.items())), depth).items()))

    def sequence(self, value: Any, depth: int) -> Any:
        if not isinstance(value, list | tuple) or (len(value) == 2 and _is_name(_name_in(value))):
            return super().sequence(value, depth)
        return self.items(value[::-1], depth)[::-1]


def string_room(room: int, depth: int) -> int:
    """Inside a container, a string leaves some room for the items that follow."""
    return max(room * 2 // 3 if depth else room, 40)


def cut_mark(value: str | bytes, length: int) -> str:
    return f"... [{length:,} {'characters' if isinstance(value, str) else 'bytes'}]"


def label_of(mapping: dict[Any, Any], key: Any) -> Any:
    """What else in a dict says what the value under this key is, if anything does."""
    if key == "value":  # {"name": "DB_PASSWORD", "value": ...} is how settings are often listed
        return mapping.get("name", mapping.get("key"))
    if key == "input" and isinstance(place := mapping.get("loc"), list | tuple) and place:
        return place[-1]  # as in pydantic's errors
    return None


def _could_be_private(value: Any) -> bool:
    """Flags, small counts and empty values tell nothing, whatever they are called."""
    if isinstance(value, int):
        return abs(value) >= 128
    return not isinstance(value, float) and bool(value)


def _name_in(pair: Any) -> Any:
    """A described dict is a list of pairs, and its keys may be enums."""
    return pair[0].get(Mark.VALUE) if type(pair[0]) is dict else pair[0]


def _is_name(value: Any) -> bool:
    """Whether the first of a pair could name the second, as in a list of headers."""
    if isinstance(value, str):
        return len(value) <= KEY_CHARS and " " not in value
    return isinstance(value, bytes)
