"""Turns values into stored payloads and back, sealing those that have something to hide.

A payload is one of:

    0  packed value
    1  view's length (2 bytes)  packed view  salt (8)  nonce (12)  ciphertext and tag
    2                                        salt (8)  nonce (12)  ciphertext and tag

All that precedes the salt is authenticated too. AES-GCM with random nonces is safe for about 2**32
messages a key, which a busy app would pass. So the data key encrypts nothing itself: each salt
derives a key, and a vault draws a new salt long before that count. Nonces are random because a
counter would repeat in a forked process or a restored machine.
"""

import hashlib
import itertools
import os
import secrets
from functools import lru_cache, partial
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from perdure_streams.codec.packing import canonical, pack, unpack
from perdure_streams.errors import ConfigError, Unreadable
from perdure_streams.protocol.limits import PAYLOAD_BYTES, check_size
from perdure_streams.redact.regex import encode
from perdure_streams.redact.sanitizer import Sanitizer

SEAL_KEY_CHARS = 32
OPAQUE_VIEW = "[sealed]"

_CLEAR, _VIEWED, _OPAQUE = b"\0", b"\1", b"\2"
_KEY, _SALT, _NONCE, _TAG = 32, 8, 12, 16
_SEALS_PER_SALT = 2**24


def generate_seal_key() -> str:
    # Hexadecimal, so that it never starts with a dash or needs quoting.
    return secrets.token_hex(_KEY)


def new_data_key() -> bytes:
    return os.urandom(_KEY)


def wrap_key(data_key: bytes, seal_key: str) -> bytes:
    salt, nonce = os.urandom(_SALT), os.urandom(_NONCE)
    return salt + nonce + _wrapping_cipher(seal_key, salt).encrypt(nonce, data_key, None)


def unwrap_key(wrapped: bytes, seal_key: str) -> bytes:
    cipher = _wrapping_cipher(seal_key, wrapped[:_SALT])
    if len(wrapped) != _SALT + _NONCE + _KEY + _TAG:
        raise Unreadable("The app's stored data key is damaged. Restore it from a backup.")
    try:
        return cipher.decrypt(wrapped[_SALT : _SALT + _NONCE], wrapped[_SALT + _NONCE :], None)
    except InvalidTag:
        raise ConfigError(
            "The seal key is not the one that this app's data was sealed with. Set "
            "PERDURE_SEAL_KEY to that key, or start afresh under another app name."
        ) from None


def view(payload: bytes) -> Any:
    """What may be shown of a payload. Needs no key."""
    if payload[:1] == _CLEAR:
        return unpack(payload[1:])
    size = _header_size(payload)
    return unpack(payload[3:size]) if payload[:1] == _VIEWED else OPAQUE_VIEW


class Vault:
    """Seals and opens one app's payloads. Threads may share it."""

    def __init__(self, data_key: bytes, sanitizer: Sanitizer) -> None:
        self.sanitizer = sanitizer
        self._cipher = lru_cache(1024)(partial(_payload_cipher, data_key))
        self._hash = hashlib.blake2b(key=_derive(data_key, b"", b"digest"), digest_size=16)
        self._seals = itertools.count(1)
        self._salt = os.urandom(_SALT)

    def seal(self, plain: Any, what: str, limit: int = PAYLOAD_BYTES) -> bytes:
        """The payload for a value: clear if its view hides nothing, else sealed beside a view."""
        packed = pack(plain)
        if len(packed) > limit:
            check_size(what, len(packed), limit)
        if not self.sanitizer.changes(plain, packed):
            return _CLEAR + packed
        brief = pack(self.sanitizer.brief(plain, min(max(len(packed) // 8, 200), 2000)))
        return self._encrypt(_VIEWED + len(brief).to_bytes(2) + brief, packed)

    def seal_opaque(self, plain: Any, what: str, limit: int = PAYLOAD_BYTES) -> bytes:
        """A payload that is always sealed and has no view."""
        packed = pack(plain)
        check_size(what, len(packed), limit)
        return self._encrypt(_OPAQUE, packed)

    def open(self, payload: bytes) -> Any:
        """The exact value."""
        if payload[:1] == _CLEAR:
            return unpack(payload[1:])
        salt = _header_size(payload)
        nonce, body = salt + _SALT, salt + _SALT + _NONCE
        cipher = self._cipher(payload[salt:nonce])
        sealed = memoryview(payload)[body:]
        try:
            return unpack(cipher.decrypt(payload[nonce:body], sealed, payload[:salt]))
        except InvalidTag:
            raise Unreadable(
                "A sealed payload is damaged, or was written by another app. "
                "Restore the data from a backup."
            ) from None

    def size(self, plain: Any) -> int:
        """How many bytes a value counts for against the limit on a payload."""
        return len(pack(plain))

    def check_size(self, plain: Any, what: str) -> None:
        """Raise `LimitExceeded` if a value is over that limit, without sealing it."""
        check_size(what, self.size(plain))

    def digest(self, plain: Any) -> bytes:
        """16 bytes that identify a value. Keyed, so that a stored digest confirms no guess."""
        state = self._hash.copy()
        state.update(canonical(plain))
        return state.digest()

    def _encrypt(self, header: bytes, packed: bytes) -> bytes:
        if next(self._seals) % _SEALS_PER_SALT == 0:
            self._salt = os.urandom(_SALT)
        salt, nonce = self._salt, os.urandom(_NONCE)
        return b"".join((header, salt, nonce, self._cipher(salt).encrypt(nonce, packed, header)))


def _header_size(payload: bytes) -> int:
    marker = payload[:1]
    size = 3 + int.from_bytes(payload[1:3]) if marker == _VIEWED else 1
    if marker not in (_VIEWED, _OPAQUE) or len(payload) <= size + _SALT + _NONCE + _TAG:
        raise Unreadable("A stored payload is damaged. Restore the data from a backup.")
    return size


def _derive(key: bytes, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), _KEY, salt, b"perdure " + purpose).derive(key)


def _payload_cipher(data_key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(_derive(data_key, salt, b"payload"))


def _wrapping_cipher(seal_key: str, salt: bytes) -> AESGCM:
    if len(seal_key) < SEAL_KEY_CHARS:
        raise ConfigError(
            f"The seal key has {len(seal_key)} characters and needs at least {SEAL_KEY_CHARS}. "
            "Make one with `perdure keygen` and set PERDURE_SEAL_KEY to it."
        )
    return AESGCM(_derive(encode(seal_key), salt, b"wrap"))
