"""Secrets in the text of an exception, where the name and its value stand apart."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from perdure_streams.redact.by_name import SecretNames
from perdure_streams.redact.by_pattern import SECRET, Found
from perdure_streams.redact.regex import regex

#: How far back from a value its name is looked for, which keeps the search linear.
_NEAR = 512
_field = re.compile(rb"([\w.-]+)\n  [^\n]*\Z").search
_opening = re.compile(rb"""\(["'][\w.-]*\Z""").search


class RejectedInput:
    """pydantic names a field on one line, and quotes the value that it rejected on the next."""

    trigger = "input_value="
    extent = r"input_value=[^\n]*"

    def __init__(self, names: SecretNames) -> None:
        self._names, self._value = names, regex(r"input_value=([^\n]*?)(?:, input_type=|\n|\z)")

    def find(self, data: bytes, at: int) -> Iterator[Found]:
        while match := self._value.search(data, at):
            start, at = match.start(), match.end()
            line = data.rfind(b"\n", max(start - _NEAR, 0), start)
            field = line > 0 and _field(data, max(line - 64, 0), start)
            if field and self._names.has(field[1].decode()):
                yield Found(match.start(1), match.end(1), SECRET, start)


class ArgumentPair:
    """An exception with a name and a value as its arguments prints them as a pair."""

    def __init__(self, names: SecretNames) -> None:
        self.trigger = names.name + r"""["'], ["']"""
        self.extent = self.trigger + r"[^\n]{0,2}[^\s]*"
        self._names = names

    @cached_property
    def _pair(self) -> Any:
        return regex(self.trigger + r"""((?:[^"'\\\n]|\\.)+)["']\)""")

    def find(self, data: bytes, at: int) -> Iterator[Found]:
        while match := self._pair.search(data, at):
            start, at = match.span(2)
            name = _opening(data, max(start - 68, 0), start - 4)
            if name and self._names.has(name[0][2:].decode()):
                yield Found(start, at, SECRET, match.start())
