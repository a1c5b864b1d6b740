"""Plain values to bytes and back.

A plain value is a tree of list, dict, tuple, set and frozenset over None, bool, int, float, str,
bytes and the types in `ext_types`. Subclasses are not plain. Everything under a container is
immutable or another container, and dict keys may be any hashable plain value.
"""

import hashlib
from functools import partial
from operator import itemgetter
from typing import Any

import msgpack

from perdure_streams.codec.ext_types import LEAVES
from perdure_streams.errors import Unreadable, Unstorable
from perdure_streams.protocol.limits import MIB

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
ATOMS = SCALARS | frozenset(LEAVES)

# A tuple or set is an array that starts with a mark. Nesting it inside an extension would copy it
# once per level, and let damaged data overflow the C stack.
_MARKED: dict[int, type] = {1: tuple, 2: set, 3: frozenset}
_MARKS = {kind: msgpack.ExtType(code, b"") for code, kind in _MARKED.items()}
_TABLE = msgpack.ExtType(4, b"")
_PAIRS = msgpack.ExtType(5, b"")
_BLOCKS = msgpack.ExtType(6, b"")
_READERS = {leaf.code: leaf.read for leaf in LEAVES.values()}
_TEXT = "surrogatepass"
_ONLY_STR = frozenset({str})
_ONLY_DICT = frozenset({dict})
_TOO_DEEP = "a value that contains itself, or is nested too deeply, cannot be stored. Flatten it."

# Taking a packer off a list is atomic, so threads and re-entrant calls never share one.
_idle: list[Any] = []


def _extend(value: Any) -> Any:
    kind = type(value)
    if leaf := LEAVES.get(kind):
        return msgpack.ExtType(leaf.code, leaf.write(value).encode("utf-8", _TEXT))
    if mark := _MARKS.get(kind):
        return [mark, *value]
    raise Unstorable(
        f"a value of type {kind.__qualname__} cannot be stored. Convert it to plain data."
    )


_new_packer = partial(msgpack.Packer, default=_extend, strict_types=True)


def pack(plain: Any) -> bytes:
    try:
        packer = _idle.pop()
    except IndexError:
        packer = _new_packer()
    try:
        try:
            data: bytes = packer.pack(plain)
        except UnicodeEncodeError:
            # A packer that allows for lone surrogates makes a copy of every string.
            data = _new_packer(unicode_errors=_TEXT).pack(plain)
    except (ValueError, RecursionError):
        raise Unstorable(_TOO_DEEP) from None
    if len(data) < MIB:  # a packer never shrinks its buffer
        _idle.append(packer)
    return data


class _MarkFound(Exception):
    """The data needs the slower reader, which looks at every array."""


def _read_leaf(code: int, data: bytes) -> Any:
    if code in _MARKED:
        raise _MarkFound
    return _READERS[code](data.decode("utf-8", _TEXT))


def _unpack_marked(data: bytes) -> Any:
    open_marks = 0

    def read_extension(code: int, data: bytes) -> Any:
        nonlocal open_marks
        if code not in _MARKED:
            return _read_leaf(code, data)
        open_marks += 1
        return _MARKED[code]

    def read_array(items: list[Any]) -> Any:
        nonlocal open_marks
        if not items or type(items[0]) is not type:
            return items
        open_marks -= 1
        return items[0](items[1:])

    plain = msgpack.unpackb(
        data,
        ext_hook=read_extension,
        list_hook=read_array,
        strict_map_key=False,
        unicode_errors=_TEXT,
        timestamp=3,
    )
    if open_marks:
        raise ValueError("a mark outside an array")
    return plain


def unpack(data: bytes) -> Any:
    try:
        try:
            return msgpack.unpackb(
                data, ext_hook=_read_leaf, strict_map_key=False, unicode_errors=_TEXT, timestamp=3
            )
        except _MarkFound:
            return _unpack_marked(data)
    except Exception as error:
        # The cause is left off because it can quote the data.
        raise Unreadable(
            f"Stored data is damaged, or names a time zone that this machine lacks "
            f"({type(error).__name__}). Restore it from a backup, or install tzdata."
        ) from None


def canonical(plain: Any) -> bytes:
    """Bytes for a digest, the same whatever the order of sets and dicts. Not for `unpack`."""
    try:
        return pack(plain if type(plain) in ATOMS else _ordered(plain))
    except RecursionError:
        raise Unstorable(_TOO_DEEP) from None


def block_digest(items: list[Any]) -> bytes:
    """An unkeyed hash, from which a secret could be guessed. Store it only inside a keyed one."""
    return hashlib.blake2b(canonical(items), digest_size=32).digest()


def abridged(digests: list[bytes], rest: list[Any]) -> Any:
    """What stands for a long list in a digest. Its mark keeps it apart from every plain value."""
    return [_BLOCKS, b"".join(digests), rest]


def _ordered(plain: Any) -> Any:
    kind = type(plain)
    if kind is dict:
        last = ""
        for key, item in plain.items():
            if type(key) is not str or key < last or type(item) not in ATOMS:
                break
            last = key
        else:
            return plain  # flat, and in order as it is
        if not _ONLY_STR.issuperset(map(type, plain)):
            pairs = [(canonical(key), _ordered(item)) for key, item in plain.items()]
            return [_PAIRS, *map(list, sorted(pairs, key=itemgetter(0)))]
        ordered = {}
        for key in sorted(plain):
            item = plain[key]
            ordered[key] = item if type(item) in ATOMS else _ordered(item)
        return ordered
    if kind is list:
        if len(plain) > 3:
            kinds = set(map(type, plain))
            if kinds <= ATOMS:
                return plain
            if kinds == _ONLY_DICT and (table := _columns(plain)):
                return table
        items = []
        for item in plain:  # quicker than a comprehension for the usual few
            items.append(item if type(item) in ATOMS else _ordered(item))
        return items
    if kind is tuple:
        return [_MARKS[tuple], _ordered(list(plain))]
    if kind is set or kind is frozenset:
        return [_MARKS[kind], *sorted(map(canonical, plain))]
    return plain


def _columns(rows: list[dict[Any, Any]]) -> list[Any] | None:
    """Dicts with the same keys, such as a chat's messages, are ordered once and not row by row."""
    if len(set(map(len, rows))) > 1 or not _ONLY_STR.issuperset(map(type, rows[0])):
        return None
    try:
        columns = {key: list(map(itemgetter(key), rows)) for key in rows[0]}
    except KeyError:
        return None
    return [_TABLE, len(rows), _ordered(columns)]
