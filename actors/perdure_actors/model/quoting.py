"""Storing a step's streamed text as quotations from its result, which usually repeats it.

The text becomes a list of parts. A part is a string, or `[number, start, stop]` for a slice of one
of the result's strings, which are numbered in the order that they are stored.
"""

from heapq import nlargest
from typing import Any

Part = str | list[int]

# A shorter quotation saves nothing. Each string tried costs one search of the text.
SHORTEST, MOST_STRINGS = 16, 64


def quote(text: str, result: Any) -> list[Part]:
    """The parts for a text. `result` is plain data."""
    parts: list[Part] = [text]
    longest = nlargest(MOST_STRINGS, enumerate(_strings(result)), key=lambda item: len(item[1]))
    for number, string in longest:
        if len(string) >= SHORTEST:
            parts = [new for part in parts for new in _quoting(part, number, string) if new]
    return parts


def unquote(parts: list[Part], result: Any) -> str:
    strings = _strings(result)
    return "".join(p if isinstance(p, str) else strings[p[0]][p[1] : p[2]] for p in parts)


def _quoting(part: Part, number: int, string: str) -> list[Part]:
    if not isinstance(part, str) or len(part) < SHORTEST:
        return [part]
    if (start := string.find(part)) >= 0:
        return [[number, start, start + len(part)]]
    before, found, after = part.partition(string)
    return [before, [number, 0, len(string)], after] if found else [part]


def _strings(plain: Any) -> list[str]:
    """Sets are left out, since their order changes from one process to another."""
    found, stack = [], [plain]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            found.append(value)
        elif isinstance(value, dict):
            stack += reversed(value.values())
        elif isinstance(value, list | tuple):
            stack += reversed(value)
    return found
