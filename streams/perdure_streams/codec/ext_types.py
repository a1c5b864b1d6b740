"""The immutable standard types that are stored as msgpack extensions. The codes are fixed."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
)
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import SecretBytes, SecretStr
from pydantic_core import TzInfo

from perdure_streams.errors import Unstorable

_SECRET = " secret="
_MICROSECOND = timedelta(microseconds=1)


class Mark(Enum):
    """The keys with which an object is described, beside the names of its attributes."""

    CLASS = "class"
    VALUE = "value"
    ABSENT = "absent"
    UNSET = "unset"
    EXTRA = "extra"
    PRIVATE = "private"

    __hash__ = object.__hash__  # Enum's own is written in Python

    def __repr__(self) -> str:
        return f"${self.value}"

    __str__ = __repr__


@dataclass(frozen=True, repr=False)
class Omitted:
    """Stands in a step's recorded arguments for a value that is not there."""

    reason: str

    def __repr__(self) -> str:
        return f"<{self.reason}>"


class Leaf(NamedTuple):
    """How a type that msgpack lacks is stored: its extension code, and its form as text."""

    code: int
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def write_zone(zone: tzinfo | None) -> str:
    if zone is None:
        return ""
    if type(zone) is timezone:
        offset = zone.utcoffset(None)
        name = zone.tzname(None)
        named = "" if name == timezone(offset).tzname(None) else f" {name}"
        return f"F{offset // _MICROSECOND}{named}"
    if type(zone) is ZoneInfo and zone.key and _is_installed(zone.key):
        return f"Z{zone.key}"
    if type(zone) is TzInfo:  # what pydantic gives to the times that it parses
        return f"P{int((zone.utcoffset(None) or timedelta()).total_seconds())}"
    raise Unstorable(
        f"a time zone of type {type(zone).__qualname__} cannot be stored. "
        "Convert the time with .astimezone(ZoneInfo(name)) or .astimezone(UTC)."
    )


def _is_installed(key: str) -> bool:
    """A zone that was read from a file may have any key."""
    try:
        ZoneInfo(key)
    except (LookupError, ValueError, OSError):
        return False
    return True


def _read_zone(text: str) -> tzinfo | None:
    if not text:
        return None
    if text[0] == "Z":
        return ZoneInfo(text[1:])
    if text[0] == "P":
        return TzInfo(int(text[1:]))
    number, named, name = text.removeprefix("F").partition(" ")
    offset = int(number) * _MICROSECOND
    return timezone(offset, name) if named else timezone(offset)


def _clock(code: int, kind: type[datetime] | type[time]) -> Leaf:
    def write(value: datetime | time) -> str:
        return f"{value.replace(tzinfo=None).isoformat()} {value.fold} {write_zone(value.tzinfo)}"

    def read(text: str) -> datetime | time:
        local, fold, zone = text.split(" ", 2)
        return kind.fromisoformat(local).replace(fold=int(fold), tzinfo=_read_zone(zone))

    return Leaf(code, write, read)


def _integers(code: int, kind: Callable[..., Any], *fields: str) -> Leaf:
    # Hexadecimal converts in linear time, and has no limit on its digits.
    return Leaf(
        code,
        lambda value: " ".join([hex(getattr(value, field)) for field in fields]),
        lambda text: kind(*[int(part, 16) for part in text.split(" ")]),
    )


LEAVES: dict[type, Leaf] = {
    int: _integers(10, int, "real"),  # only those beyond 64 bits
    datetime: _clock(11, datetime),
    time: _clock(12, time),
    date: Leaf(13, date.isoformat, date.fromisoformat),
    timedelta: _integers(14, timedelta, "days", "seconds", "microseconds"),
    Decimal: Leaf(15, str, Decimal),
    UUID: Leaf(16, str, UUID),
    PosixPath: Leaf(17, str, PosixPath),
    PurePosixPath: Leaf(18, str, PurePosixPath),
    PureWindowsPath: Leaf(19, str, PureWindowsPath),
    complex: Leaf(20, repr, complex),
    Fraction: _integers(21, Fraction, "numerator", "denominator"),
    range: _integers(22, range, "start", "stop", "step"),
    IPv4Address: Leaf(23, str, IPv4Address),
    IPv6Address: Leaf(24, str, IPv6Address),
    IPv4Network: Leaf(25, str, IPv4Network),
    IPv6Network: Leaf(26, str, IPv6Network),
    IPv4Interface: Leaf(27, str, IPv4Interface),
    IPv6Interface: Leaf(28, str, IPv6Interface),
    # These stay wrapped in a plain tree, so that no view of it shows them. The prefix "secret="
    # is part of their stored form, and of the digests of calls that pass one.
    SecretStr: Leaf(
        29,
        lambda value: _SECRET + value.get_secret_value(),
        lambda text: SecretStr(text.removeprefix(_SECRET)),
    ),
    SecretBytes: Leaf(
        30,
        lambda value: _SECRET + value.get_secret_value().hex(),
        lambda text: SecretBytes(bytes.fromhex(text.removeprefix(_SECRET))),
    ),
    Mark: Leaf(31, lambda mark: mark.value, {mark.value: mark for mark in Mark}.__getitem__),
    Omitted: Leaf(32, lambda omitted: omitted.reason, Omitted),
}
