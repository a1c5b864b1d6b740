"""Turns values into stored payloads and back. Each is sealed, and compressed first if that pays.

A payload is one of:

    7                           salt (4)  nonce (12)  the packed value, encrypted, and its tag
    11  the packed size (4)     salt (4)  nonce (12)  its zstd frame, encrypted, and its tag

Format 1 stored these, which are only read:

    0   packed value
    1   view's length (2)  view  salt (8)  nonce (12)  the packed value, encrypted, and its tag
    2                            salt (8)  nonce (12)  the same

The first byte 13 is that of a reference to a large value; see history/values.py. Marker 0 is
believed with no proof, so 7, 11 and 13 each differ from every other marker in two bits or more. All
that precedes the salt is authenticated too.

AES-GCM with random nonces is safe for about 2**32 messages a key, which a busy app would pass. So
the data key encrypts nothing itself: each salt derives a key, and a vault draws a new salt long
before that count.
"""

import base64
import hashlib
import os
import secrets
from collections.abc import Iterable
from functools import lru_cache, partial
from struct import Struct
from typing import Any
from weakref import WeakSet
from zlib import crc32

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from perdure_streams.codec.packing import canonical, pack, unpack
from perdure_streams.errors import ConfigError, Unreadable
from perdure_streams.protocol.limits import PAYLOAD_BYTES, STATE_BYTES, WITH_HISTORY, check_size
from perdure_streams.redact.regex import encode
from perdure_streams.redact.sanitizer import Sanitizer

SEAL_KEY_CHARS = 32
PIECE_DIGEST_BYTES = 8

_CLEAR, _VIEWED, _OPAQUE, _SEALED, _COMPRESSED = b"\0", b"\1", b"\2", b"\7", b"\x0b"
_KEY, _SALT, _SHORT_SALT, _NONCE, _TAG, _SIZE = 32, 8, 4, 12, 16, 4
# Below this, compressing takes longer than all the rest of sealing, and saves a few dozen bytes.
_COMPRESS_FROM = 256
# Nonces are drawn in bulk for values up to this size, beyond which the time is spent elsewhere.
_POOLED_UP_TO = 4096
_NONCES_PER_POOL, _POOLS_PER_SALT = 128, 2**17
_split_nonces = Struct(f"{_NONCE}s" * _NONCES_PER_POOL).unpack
_AS_TEXT = "sealed:"
_DAMAGED = "A stored payload is damaged. Restore the data from a backup."

# Taking one off a list is atomic, so threads and re-entrant calls never share one.
_compressors: list[zstandard.ZstdCompressor] = []
_decompressors: list[zstandard.ZstdDecompressor] = []
_vaults: WeakSet["Vault"] = WeakSet()


#: The most that the cipher takes at once.
MOST_SEALED_BYTES = 2**31 - 1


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


def is_sealed(payload: bytes) -> bool:
    """Whether opening it proves that it is whole. Only format 1 stored payloads that are not."""
    return payload[:1] != _CLEAR


def opened_size(payload: bytes) -> int:
    """About how many bytes opening it gives, which is what that costs. Needs no key."""
    return int.from_bytes(payload[1 : 1 + _SIZE]) if payload[:1] == _COMPRESSED else len(payload)


class Vault:
    """Seals and opens one app's payloads. Threads may share it."""

    def __init__(self, data_key: bytes, sanitizer: Sanitizer, has_history: bool = False) -> None:
        scale = WITH_HISTORY if has_history else 1
        #: The app's limits, in bytes before compression.
        self.payload_limit, self.state_limit = scale * PAYLOAD_BYTES, scale * STATE_BYTES
        self.sanitizer = sanitizer
        self._cipher = lru_cache(1024)(partial(_payload_cipher, data_key))
        self._hash = hashlib.blake2b(key=_derive(data_key, b"", b"digest"), digest_size=16)
        #: Gives a key that serves one purpose, and no other.
        self.derive_key = partial(_derive, data_key, b"")
        self._salt, self._pools = b"", 0
        self._nonces: list[int] = []
        _vaults.add(self)

    def seal(self, plain: Any, what: str, limit: int = 0) -> bytes:
        """The payload for a value. The limit is on its size before compression."""
        packed = pack(plain)
        if len(packed) > (limit or self.payload_limit):
            check_size(what, len(packed), limit or self.payload_limit)
        return self.seal_packed(packed)

    def open(self, payload: bytes) -> Any:
        """The exact value."""
        return unpack(self.open_packed(payload))

    def seal_packed(self, packed: bytes) -> bytes:
        """The payload for a value that has been packed already."""
        header, body = _SEALED, packed
        if len(packed) >= _COMPRESS_FROM:
            frame = _compress(packed)
            if len(frame) + _SIZE < len(packed):
                header, body = _COMPRESSED + len(packed).to_bytes(_SIZE), frame
        try:
            drawn = self._nonces.pop()
        except IndexError:
            drawn = self._draw_nonces()
        if len(body) > _POOLED_UP_TO:
            nonce = os.urandom(_NONCE)
        else:
            # Machines that are restored from one snapshot have the same pool, and are not told.
            # With the checksum mixed in, they still give different texts different nonces.
            nonce = (drawn ^ crc32(body)).to_bytes(_NONCE)
        salt = self._salt
        return b"".join((header, salt, nonce, self._cipher(salt).encrypt(nonce, body, header)))

    def open_packed(self, payload: bytes) -> bytes:
        """The value as it was packed."""
        marker = payload[:1]
        if marker == _SEALED:
            return self._decrypt(payload, 1, _SHORT_SALT)
        if marker == _COMPRESSED:
            # Nothing is decompressed until the tag has shown that a vault wrote it, within a limit.
            return _decompress(self._decrypt(payload, 1 + _SIZE, _SHORT_SALT))
        if marker == _CLEAR:
            return payload[1:]
        if marker == _VIEWED:
            return self._decrypt(payload, 3 + int.from_bytes(payload[1:3]), _SALT)
        if marker == _OPAQUE:
            return self._decrypt(payload, 1, _SALT)
        raise Unreadable(_DAMAGED)

    def seal_as_text(self, plain: Any) -> str:
        """A payload for a field that holds text."""
        return _AS_TEXT + base64.b64encode(self.seal_packed(pack(plain))).decode()

    def open_text(self, text: str) -> Any:
        """The value that `seal_as_text` was given."""
        try:
            return self.open(base64.b64decode(text.removeprefix(_AS_TEXT), validate=True))
        except ValueError:
            raise Unreadable(_DAMAGED) from None

    def reseal(self, payload: bytes) -> bytes:
        """The same value, with nothing in the clear. Format 1 left it there, or a view of it."""
        if payload[:1] not in (_CLEAR, _VIEWED):
            return payload
        try:
            return self.seal_packed(self.open_packed(payload))
        except Unreadable:
            return payload  # for its reader to report

    def reseal_note(self, note: str) -> str:
        """The same for why a run is parked."""
        return self.seal_as_text(note) if note and not note.startswith(_AS_TEXT) else note

    def show_note(self, note: str) -> str:
        """Why a run is parked, from `seal_as_text`, and sanitized. Format 1 stored the text."""
        if note.startswith(_AS_TEXT):
            try:
                note = self.open_text(note)
            except Unreadable:
                note = _DAMAGED  # what is parked for damage must still be listed, and deleted
        return self.sanitizer.text(note).encode(errors="replace").decode()

    def show_arguments(self, stored: bytes | str) -> str:
        """The sanitized line for a call's sealed excerpt. Format 1 stored the line."""
        if isinstance(stored, str):
            return stored
        return self.sanitizer.preview(self.open_packed(stored))

    def check_size(self, plain: Any, what: str) -> None:
        """Raise `LimitExceeded` if a value is over the limit on a payload, without sealing it."""
        check_size(what, len(pack(plain)), self.payload_limit)

    def digest(self, plain: Any) -> bytes:
        """16 bytes that identify a value. Keyed, so that a stored digest confirms no guess."""
        return self.digest_canonical(canonical(plain))

    def digest_canonical(self, data: bytes) -> bytes:
        """The same, given the value's canonical form."""
        state = self._hash.copy()
        state.update(data)
        return state.digest()

    def piece_digests(self, pieces: Iterable[bytes]) -> list[bytes]:
        """Shorter ones, of packed values, which have to differ only within one actor."""
        digests, fresh = [], self._hash.copy
        for piece in pieces:
            state = fresh()
            state.update(piece)
            digests.append(state.digest()[:PIECE_DIGEST_BYTES])
        return digests

    def _draw_nonces(self) -> int:
        """Fills the pool, and gives one more. In a handler `os.urandom` has to walk the stack."""
        if self._pools % _POOLS_PER_SALT == 0:
            self._salt = os.urandom(_SHORT_SALT)
        self._pools += 1
        first, *self._nonces = map(
            int.from_bytes, _split_nonces(os.urandom(_NONCE * _NONCES_PER_POOL))
        )
        return first

    def _decrypt(self, payload: bytes, header: int, salt_size: int) -> bytes:
        nonce = header + salt_size
        body = nonce + _NONCE
        if len(payload) <= body + _TAG:
            raise Unreadable(_DAMAGED)
        cipher = self._cipher(payload[header:nonce])
        try:
            return cipher.decrypt(payload[nonce:body], memoryview(payload)[body:], payload[:header])
        except InvalidTag:
            raise Unreadable(
                "A sealed payload is damaged, or was written by another app. "
                "Restore the data from a backup."
            ) from None


def _forget_nonces() -> None:
    for vault in _vaults:
        vault._nonces, vault._pools = [], 0


os.register_at_fork(after_in_child=_forget_nonces)


def _compress(packed: bytes) -> bytes:
    try:
        compressor = _compressors.pop()
    except IndexError:
        compressor = zstandard.ZstdCompressor()
    frame = compressor.compress(packed)
    _compressors.append(compressor)
    return frame


def _decompress(frame: bytes) -> bytes:
    try:
        decompressor = _decompressors.pop()
    except IndexError:
        decompressor = zstandard.ZstdDecompressor()
    packed = decompressor.decompress(frame)
    _decompressors.append(decompressor)
    return packed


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
