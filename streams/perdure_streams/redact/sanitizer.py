"""Makes copies of values that are fit to show: secrets masked, and in a view personal data too."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

from perdure_streams.codec.packing import unpack
from perdure_streams.errors import ConfigError
from perdure_streams.redact.excerpts import ExcerptView
from perdure_streams.redact.masking import STRING_CHARS, Copy, NewestView, View
from perdure_streams.redact.scanner import Scanner
from perdure_streams.redact.streaming import StreamMasker

VIEW_BYTES = 16_000
PREVIEW_CHARS = 200

#: One of a user's additions: "key" or "pattern", and its text.
Rule = tuple[str, str]


class Sanitizer:
    """Masks by key name and by shape. `keys` and `patterns` add a user's secrets to its own."""

    def __init__(self, keys: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        self.own_rules = frozenset(
            [("key", key) for key in _strings("key names", keys)]
            + [("pattern", pattern) for pattern in _strings("patterns", patterns)]
        )
        self._rules, self._scanner = self.own_rules, _scanner_for(self.own_rules)

    def use_stored(self, stored: Iterable[Rule]) -> None:
        """Mask by the rules that are stored with the app too, in place of any stored before."""
        if (rules := self.own_rules.union(stored)) != self._rules:
            self._rules, self._scanner = rules, _scanner_for(rules)

    def view(self, plain: Any) -> Any:
        """The value with everything masked, and short however large it is."""
        return View(self._scanner, VIEW_BYTES).copy(plain)

    def newest(self, plain: Any, chars: int = STRING_CHARS) -> Any:
        """A view that keeps the end of what is long, and so many characters of each text."""
        return NewestView(self._scanner, max(VIEW_BYTES, chars), chars).copy(plain)

    def mask_secrets(self, plain: Any) -> Any:
        """The value in full, with only its secrets masked."""
        return Copy(self._scanner).copy(plain)

    def for_browser(self, plain: Any) -> Any:
        """The value in full, for an end user. In its text only unmistakable secrets are masked."""
        return Copy(self._lenient).copy(plain)

    @property
    def _lenient(self) -> Scanner:
        return _lenient_scanner_for(self._rules)

    def text(self, text: str) -> str:
        """The view of one string."""
        return str(self.view(text))

    def preview(self, excerpt: bytes) -> str:
        """The view of an `excerpt` on one short line. A dict is written as a call's arguments."""
        line = _line(ExcerptView(self._scanner).copy(unpack(excerpt))) if excerpt else ""
        return line if len(line) <= PREVIEW_CHARS else line[: PREVIEW_CHARS - 1] + "…"

    def stream(self, for_browser: bool = False) -> StreamMasker:
        return StreamMasker(self._lenient if for_browser else self._scanner)


def _scanner_for(rules: frozenset[Rule], lenient: bool = False) -> Scanner:
    keys = sorted(text for kind, text in rules if kind == "key")
    return Scanner(keys, sorted(text for kind, text in rules if kind == "pattern"), lenient)


# Made on first use, since a worker never needs one.
_lenient_scanner_for = lru_cache(64)(partial(_scanner_for, lenient=True))


def _line(view: Any) -> str:
    if not isinstance(view, dict):
        return repr(view)
    return ", ".join(
        f"{name if isinstance(name, str) and name.isidentifier() else repr(name)}={value!r}"
        for name, value in view.items()
    )


def _strings(what: str, given: Iterable[str]) -> list[str]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if items is None or not all(isinstance(item, str) for item in items):
        raise ConfigError(f"The secret {what} must be a list of strings, not {given!r}.")
    return items
