"""Regular expressions on RE2, whose searches take linear time, and two rewritings of them."""

import re
from collections.abc import Iterable
from typing import Any

import re2

# One piece of RE2 syntax. An "atom" consumes a character; an "anchor" only tests a position.
_PIECE = re.compile(
    r"""
      (?P<anchor> \\[bBAz] | [$^] )
    | \(\?P?<\w+> | \(\?[imsU-]*[:)] | \{\d+(?:,\d*)?\} | [()|*+?]
    | (?P<atom> \\[pPx]\{[^}]*\} | \\[pP]. | \\x.. | \\[0-7]{1,3} | \\.
              | \[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\] | . )
    """,
    re.VERBOSE | re.DOTALL,
)


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _options(unicode: bool) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 32 << 20  # a ceiling: the automaton grows only as text needs it
    if not unicode:
        # Byte by byte, so that a class such as [^"] also crosses what is not valid UTF-8.
        options.encoding = re2.Options.Encoding.LATIN1
    return options


def regex(pattern: str, unicode: bool = False) -> Any:
    """Compiles a pattern for searching bytes."""
    return re2.compile(encode(pattern), _options(unicode))


def regex_set(patterns: Iterable[str]) -> Any:
    """Compiles a function from bytes to the numbers of the patterns found there, or None."""
    found = re2.Set.SearchSet(_options(False))
    for pattern in patterns:
        found.Add(encode(pattern))
    found.Compile()
    return found.Match


def atoms(pattern: str) -> set[str]:
    return {piece[0] for piece in _PIECE.finditer(pattern) if piece["atom"]}


def unanchored(pattern: str) -> str:
    """Matches wherever `pattern` would, whatever bytes are put around the text."""
    return _PIECE.sub(lambda piece: "(?:)" if piece["anchor"] else piece[0], pattern)


def unfinished(patterns: Iterable[str]) -> str:
    """Matches the longest end of a text that is, or could grow into, a match of any pattern."""
    either = "|".join(f"(?:{pattern})" for pattern in patterns)
    cut = _PIECE.sub(lambda piece: rf"(?:{piece[0]}|\z)" if piece.lastgroup else piece[0], either)
    return rf"(?:{cut})\z"
