"""The sources of random values, as they are in a handler.

All of the user's code draws from one sequence, so moving or renaming it changes nothing. A library
has a sequence for each of its functions: one that draws only at its first use in a process would
otherwise shift everyone else's values between the live run and its replay. For the same reason a
function that `functools` caches has sequences of its own, whoever wrote it.

The names that the seeds are made from are part of the stored format.
"""

import random
from functools import cached_property, partial
from hashlib import shake_256
from types import FrameType
from typing import Any
from uuid import UUID

from perdure_actors.replay.sandbox.blocking import Guarded
from perdure_actors.replay.sandbox.callers import (
    UNREPLAYED,
    Caller,
    Role,
    find_caller,
    in_finalizer,
    memoized_frame,
    module_of,
)
from perdure_actors.replay.sandbox.clock import wall_milliseconds
from perdure_actors.replay.sandbox.patching import Function, original

_USER = ""
_ENCRYPTING = frozenset({"encrypt", "encryptor", "encrypt_and_digest"})
_RAW_BYTES = frozenset({"token_bytes", "randbytes"})
#: From the start of the Gregorian calendar to 1970, in the 100 ns ticks of a UUID.
_UUID_EPOCH = 0x01B21DD213814000


class Sequence:
    """The random values of one caller in one run."""

    def __init__(self, name: str, key: str) -> None:
        self.name, self._key, self._draws, self._last_tick = name, key, 0, 0
        #: What the generator's state came from, if the user has called `random.seed`.
        self.origin: bytes | None = None

    def rekey(self, key: str) -> None:
        """A generator that the user has seeded goes on as it was."""
        self._key = key
        if self.origin is None:
            vars(self).pop("generator", None)

    def _derive(self, purpose: object, size: int) -> bytes:
        return shake_256(f"{self._key} {purpose}".encode()).digest(size)

    @cached_property
    def generator(self) -> random.Random:
        """Its output gives its state away, so the secure bytes do not come from it."""
        return random.Random(self._derive("generator", 32))

    def secure_bytes(self, size: int) -> bytes:
        self._draws += 1
        return self._derive(self._draws, size)

    def secure_bits(self, count: int) -> int:
        return int.from_bytes(self.secure_bytes(32)) >> (256 - count)

    def tick(self, now: int) -> int:
        """The time, made later than the last that was given, so that ids sort as they were made."""
        self._last_tick = max(now, self._last_tick + 1)
        return self._last_tick


def _sequence(loop: Guarded, caller: Caller | None) -> Sequence | None:
    """None if the caller gets truly random values."""
    if caller is None or caller.role in UNREPLAYED or caller.in_codec or caller.in_cryptography:
        return None
    # A temporary file's name has to be new on a replay too.
    if in_finalizer() or any(module_of(frame) == "tempfile" for frame in caller.through):
        return None
    frame, sequences = caller.frame, loop.sequences
    name = _USER if caller.role is Role.USER else _name(frame)
    if (memoized := memoized_frame(frame)) is not None:
        name = f"{name} in {_name(memoized)}"
    if name not in sequences:
        sequences[name] = Sequence(name, _key(loop, name))
    sequence: Sequence = sequences[name]
    return sequence


def _key(loop: Guarded, name: str) -> str:
    key: str = loop.context.seed(f"sequence {name}")
    return key


def reseed_sequences(loop: Guarded) -> None:
    for name, sequence in loop.sequences.items():
        sequence.rekey(_key(loop, name))


def _name(frame: FrameType) -> str:
    return f"{module_of(frame)}:{frame.f_code.co_qualname}"


def _callers_sequence(loop: Guarded) -> Sequence | None:
    return _sequence(loop, find_caller(loop.home))


def module_function(loop: Guarded, function: Any) -> Function | None:
    """For the functions of `random`, which are methods of one generator that the process shares."""
    if (sequence := _callers_sequence(loop)) is None:
        return None
    user = loop.sequences.get(_USER)
    if sequence.name == _USER and function.__name__ == "seed":
        return partial(_seed_all, sequence)
    if user is not None and sequence.origin is not user.origin:
        sequence.origin = user.origin
        sequence.generator.seed(user.origin + sequence.name.encode())
    method: Function = getattr(sequence.generator, function.__name__)
    return method


def _seed_all(user: Sequence, *args: Any, **kwargs: Any) -> None:
    """As in plain Python, the user's seed also decides what libraries draw afterwards."""
    user.generator.seed(*args, **kwargs)
    user.origin = shake_256(repr(user.generator.getstate()).encode()).digest(32)


def seed_method(loop: Guarded, function: Any) -> Function:
    """For `Random.seed`, which a new generator calls. Given no seed, it would ask the system."""

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and (sequence := _callers_sequence(loop)):
            a = sequence.secure_bits(256)
        original(function)(self, a, version)

    return seed


def system_bytes(loop: Guarded, function: Any) -> Function | None:
    """For `os.urandom`, on which `secrets`, `SystemRandom` and `uuid4` are built."""
    caller = find_caller(loop.home)
    if caller is None or _may_be_a_nonce(caller) or not (sequence := _sequence(loop, caller)):
        return None
    # The system's own function checks the arguments.
    return lambda *args, **kwargs: sequence.secure_bytes(len(original(function)(*args, **kwargs)))


def _may_be_a_nonce(caller: Caller) -> bool:
    """Whether a function that encrypts asks for raw bytes.

    After a deploy, a replay may encrypt other text. With the same nonce, that would give the text
    away, and with AES-GCM the means to forge more.
    """
    return not _ENCRYPTING.isdisjoint(caller.frame.f_code.co_names) and all(
        frame.f_code.co_name in _RAW_BYTES for frame in caller.through
    )


# The standard library's UUIDs with a time in them also depend on the last one that the process
# made, and on the host's address.


def _gregorian_uuid(
    version: int, sequence: Sequence, ms: int, node: int | None = None, clock_seq: int | None = None
) -> UUID:
    ticks = sequence.tick(ms * 10_000) + _UUID_EPOCH
    if node is None:
        node = sequence.secure_bits(48) | 1 << 40  # the bit that marks an address as made up
    if clock_seq is None:
        clock_seq = sequence.secure_bits(14)
    if version == 1:
        high = (ticks & 0xFFFFFFFF) << 32 | (ticks >> 32 & 0xFFFF) << 16 | ticks >> 48
    else:
        high = ticks >> 12 << 16 | ticks & 0xFFF
    return UUID(int=high << 64 | (clock_seq & 0x3FFF) << 48 | node, version=version)


def _unix_uuid(sequence: Sequence, ms: int) -> UUID:
    ms, count = divmod(sequence.tick(ms * 10_000), 10_000)
    high = ms << 16 | count >> 2
    return UUID(int=high << 64 | (count & 3) << 60 | sequence.secure_bits(60), version=7)


def _timed(make: Function, loop: Guarded, function: Any) -> Function | None:
    sequence = _callers_sequence(loop)
    return None if sequence is None else partial(make, sequence, wall_milliseconds(loop))


UUID_FUNCTIONS: dict[str, Any] = {
    "uuid1": partial(_timed, partial(_gregorian_uuid, 1)),
    "uuid6": partial(_timed, partial(_gregorian_uuid, 6)),
    "uuid7": partial(_timed, _unix_uuid),
}
