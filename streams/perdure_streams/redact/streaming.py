"""Masking streamed text, in which a secret may be split across chunks."""

import re

from perdure_streams.redact.regex import decode, encode
from perdure_streams.redact.scanner import Scanner, masked

_UNLIKE_WORDS = re.compile(r"\d|[a-z][A-Z]|[A-Z]{3}")


class StreamMasker:
    """Masks the secrets in text that comes in pieces, as `mask_secrets` would in the whole.

    It holds back only an ending that could still become a secret.
    """

    _CONTEXT = 32  # bytes kept from before the held ones, since a rule may look behind
    _PROMPT = 512

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._buffer = bytearray()
        self._sent = 0
        self._next_scan = 0

    def feed(self, text: str) -> str:
        self._buffer += encode(text)
        if len(self._buffer) < self._next_scan:
            return ""
        data = bytes(self._buffer)
        return self._release(data, self._scanner.settled(data, self._sent))

    @property
    def held(self) -> str:
        """What it has been fed and has not released, exactly."""
        return decode(bytes(self._buffer[self._sent :]))

    def flush(self) -> str:
        """Ends the text and returns the rest. The masker can then take another text."""
        rest = self._release(bytes(self._buffer), len(self._buffer))
        self._buffer.clear()
        self._sent = 0
        return rest

    def cut_off(self) -> str:
        """As `flush`, for a text that is unfinished: what may be half of a secret is left out.

        Most endings that are held are only the last letters of a word, and those are returned.
        """
        held, rest = self.held, self.flush()
        return "" if rest == held and _UNLIKE_WORDS.search(held) else rest

    def _release(self, data: bytes, end: int) -> str:
        found = self._scanner.find(data, False, self._sent)
        for place in sorted(found, key=lambda place: -place.clue):
            if place.clue < end < place.end:
                end = place.clue
        out = masked(data, found, self._sent, end) if found else data[self._sent : end]
        self._sent = min(end, self._CONTEXT)
        del self._buffer[: end - self._sent]
        # Reading a long held text again for every piece would take quadratic time.
        size = len(self._buffer)
        self._next_scan = size + size // 8 if size > self._PROMPT else 0
        return decode(out)
