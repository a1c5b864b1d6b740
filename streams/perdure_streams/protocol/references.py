"""What stands in Redis for a large value, which is in the history store."""

import os

from perdure_streams.protocol.constants import REFERENCE_BYTES, REFERENCE_MARKER, VALUE_ID_DIGITS

_SIZE_AT = 1 + VALUE_ID_DIGITS
_TAIL_AT = _SIZE_AT + 4


def new_reference(payload: bytes) -> bytes:
    """It ends as the payload does, with part of its tag, so no other payload can pass for that."""
    value = os.urandom(VALUE_ID_DIGITS // 2).hex().encode()
    tail = payload[_TAIL_AT - REFERENCE_BYTES :]
    return bytes([REFERENCE_MARKER]) + value + len(payload).to_bytes(4) + tail


def is_reference(payload: bytes) -> bool:
    return len(payload) == REFERENCE_BYTES and payload[0] == REFERENCE_MARKER


def value_id(reference: bytes) -> str:
    return reference[1:_SIZE_AT].decode(errors="replace")


def value_size(reference: bytes) -> int:
    return int.from_bytes(reference[_SIZE_AT:_TAIL_AT])


def refers_to(reference: bytes, payload: bytes) -> bool:
    return len(payload) == value_size(reference) and payload.endswith(reference[_TAIL_AT:])
