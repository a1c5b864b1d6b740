"""Finds what is to be masked in one string, in time linear in its length.

One pass of an automaton says which rules apply at all. Ordinary text ends there; otherwise only
those rules look for their places.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol

import re2

from perdure_streams.errors import ConfigError
from perdure_streams.redact.by_name import PERSONAL_NAMES, SecretNames, words_of
from perdure_streams.redact.by_pattern import (
    PERSONAL_SHAPES,
    SECRET,
    SECRET_SHAPES,
    UNMISTAKABLE_SHAPES,
    Found,
)
from perdure_streams.redact.in_errors import ArgumentPair, RejectedInput
from perdure_streams.redact.regex import atoms, encode, regex, regex_set, unanchored, unfinished

KEY_CHARS = 128
_FREE_SEARCHES = 64
_WINDOW = 4096


class Rule(Protocol):
    """One kind of thing to mask. Its two patterns let the scanner skip it or wait for more."""

    #: Matches in every text in which the rule finds something.
    trigger: str
    #: Matches all the text that the rule reads to decide on one match.
    extent: str

    def find(self, data: bytes, at: int) -> Iterator[Found]: ...


class UserPattern:
    """The rule for a secret pattern that a user has configured."""

    def __init__(self, pattern: str) -> None:
        self.trigger = self.extent = pattern
        try:
            self._regex = regex(pattern, unicode=True)
        except re2.error as error:
            raise ConfigError(
                f"The secret pattern {pattern!r} is not valid: {error}. Write it in RE2's "
                "syntax, which has no look-around and no back-references."
            ) from None
        if atoms(pattern) & {r"\C", r"\Q"}:
            raise ConfigError(
                rf"The secret pattern {pattern!r} uses \C or \Q. Use . or re.escape() instead."
            )
        if regex(unanchored(pattern), unicode=True).match(b""):
            raise ConfigError(
                f"The secret pattern {pattern!r} matches empty text. Make it require a character."
            )

    def find(self, data: bytes, at: int) -> Iterator[Found]:
        # One search is linear, but with a pattern like `a.*z|a` each reads to the end to find
        # one letter. So only the first few may read that far.
        searches = 0
        while match := (self._regex.search if searches < _FREE_SEARCHES else self._near)(data, at):
            searches += 1
            start, at = match.span()
            yield Found(start, at, SECRET, start)

    def _near(self, data: bytes, at: int) -> Any:
        """Search a window that doubles until a match ends in its first half.

        The bytes read are then in proportion to how far the search advances.
        """
        width = _WINDOW
        while True:
            match = self._regex.search(data, at, at + width)
            if at + width >= len(data) or (match and match.end() <= at + width // 2):
                return match
            width *= 2


class Scanner:
    """The built-in rules and a user's. Automata are compiled when first needed."""

    def __init__(self, keys: Sequence[str], patterns: Sequence[str], lenient: bool = False) -> None:
        for key in keys:
            if not words_of(key) or len(key) > KEY_CHARS // 2:
                raise ConfigError(
                    f"The secret key name {key!r} must have a letter or a digit and at most "
                    f"{KEY_CHARS // 2} characters. Give a name such as 'customer_code'."
                )
        self._names = SecretNames(keys)
        self._secrets: list[Rule] = [*SECRET_SHAPES, self._names]
        self._secrets += (RejectedInput(self._names), ArgumentPair(self._names))
        if lenient:
            self._secrets = [*UNMISTAKABLE_SHAPES]
        self._rules: list[Rule] = [*self._secrets, *PERSONAL_SHAPES, PERSONAL_NAMES]
        self._users = [UserPattern(pattern) for pattern in patterns]
        self.key_mask = lru_cache(4096)(self._key_mask)
        if keys or patterns:
            try:
                self._triggered(b"")
                self.settled(b"", 0)
            except re2.error:
                raise ConfigError(
                    "The secret keys and patterns are too large to compile together. "
                    "Give fewer, lower the counts in repeats such as {1000}, or drop stored ones "
                    "with `perdure reset-masks`."
                ) from None

    def _key_mask(self, key: str, personal: bool) -> str | None:
        """What stands in for the value under this key, if it is to be masked."""
        if self._names.has(key):
            return SECRET
        return PERSONAL_NAMES.mask if personal and PERSONAL_NAMES.has(key) else None

    @cached_property
    def _triggered(self) -> Any:
        return regex_set(rule.trigger for rule in self._rules)

    @cached_property
    def _unfinished(self) -> list[Any]:
        found = [regex(unfinished(rule.extent for rule in self._secrets))]
        if self._users:
            found.append(regex(unfinished(rule.extent for rule in self._users), unicode=True))
        return found

    def find(self, data: bytes, personal: bool, at: int = 0) -> list[Found]:
        """The ranges to mask from `at` on, in order. They may overlap."""
        numbers = self._triggered(data)
        if not numbers and not self._users:
            return []
        count = len(self._rules if personal else self._secrets)
        rules = [self._rules[number] for number in numbers or () if number < count]
        found = [place for rule in (*rules, *self._users) for place in rule.find(data, at)]
        found.sort(key=lambda place: (place.start, place.mask != SECRET))
        return found

    def settled(self, data: bytes, at: int) -> int:
        """The position before which no secret can start that depends on what follows `data`."""
        return min([int(ending.search(data, at).start()) for ending in self._unfinished])


def masked(data: bytes, found: list[Found], start: int, end: int) -> bytes:
    """`data[start:end]` with a mask for each place, or run of overlapping places, begun in it."""
    parts: list[bytes] = []
    for place in found:
        if place.start >= end:
            break
        if place.start >= start:
            parts += data[start : place.start], encode(place.mask)
        start = max(start, place.end)
    parts.append(data[start:end])
    return b"".join(parts)
