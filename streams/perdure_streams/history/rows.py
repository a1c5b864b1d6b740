"""What the history store holds, apart from any database, and how each part is sealed."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack

from perdure_streams.errors import Unreadable
from perdure_streams.protocol.constants import FIELD_KIND, FIELD_PAYLOAD, FIELD_RUN, ORDER_RELEASE
from perdure_streams.protocol.entries import Arguments, End, Entry, State, decode_range
from perdure_streams.store.admin.records import unpack_record
from perdure_streams.vault import MOST_SEALED_BYTES, Vault, is_sealed

DAY = 86_400_000_000  # in microseconds

#: A large value's id, and a run that has been given it as another run's outcome. To the database
#: the run is named as `holder_name` in values.lua names it, and elsewhere by its id.
Loan = tuple[str, str]


class Mark(NamedTuple):
    """A partition, and the last of its turns that Redis knows the history store to have."""

    partition: int
    turn: int


def key_of(name: str) -> bytes:
    """What a row is found by. An id or an address may be too long for a database's index."""
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=16).digest()


def _open(vault: Vault, sealed: bytes, name: str) -> list[Any]:
    """Every row is sealed with its name, so that none can pass for another."""
    parts: list[Any] = vault.open(sealed)
    if not is_sealed(sealed) or parts[0] != name:
        raise Unreadable(f"The history store's row of {name} is damaged. Restore it from a backup.")
    return parts[1:]


@dataclass(slots=True)
class Segment:
    """A stretch of one stream. The numbers from `first` to `last` that it lacks are holes."""

    address: str
    incarnation: str
    first: int
    last: int
    #: When its last entry was written, in milliseconds.
    time: int
    #: The entries as XRANGE gives them, in msgpack.
    packed: bytes

    def seal(self, vault: Vault) -> bytes:
        parts = [self.address, self.incarnation, self.first, self.last, self.time, self.packed]
        return vault.seal(parts, "A segment", MOST_SEALED_BYTES)

    @classmethod
    def open(cls, vault: Vault, sealed: bytes, address: str) -> "Segment":
        return cls(address, *_open(vault, sealed, address))

    @property
    def items(self) -> list[Any]:
        items: list[Any] = msgpack.unpackb(self.packed, raw=True)
        return items

    def entries(self, after: int, through: int) -> list[Entry]:
        return decode_range([item for item in self.items if after < _seq(item) <= through])

    def trim(self, through: int) -> None:
        self._keep([item for item in self.items if _seq(item) > through])

    def blank(self, run: bytes, first: int, last: int) -> None:
        """Remove a message's entries, as `blank` in delete.lua does from a stream."""
        kept = []
        for item in self.items:
            fields = item[1]
            if fields[FIELD_RUN - 1] == run and first <= _seq(item) <= last:
                if fields[FIELD_KIND - 1].decode() not in (State.kind, End.kind, Arguments.kind):
                    continue
                fields[FIELD_PAYLOAD - 1] = b""
            kept.append(item)
        self._keep(kept)

    def _keep(self, items: list[Any]) -> None:
        self.packed = msgpack.packb(items, use_bin_type=False)


def _seq(item: list[Any]) -> int:
    return int(item[0][2:])


@dataclass(slots=True)
class MovedRun:
    """A finished run's record, with what goes with it. Its result is in its stream."""

    id: str
    record: bytes
    #: The payloads of its exception and of its pinned event.
    failure: bytes
    pinned: bytes
    #: Its children, each followed by the microsecond of its adoption, in msgpack.
    adoptions: bytes
    #: For a task, the record of its actor.
    task: bytes
    fields: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.fields = unpack_record(self.record)

    @property
    def children(self) -> list[str]:
        """Oldest first."""
        children: list[str] = msgpack.unpackb(self.adoptions)[::2]
        return children

    def seal(self, vault: Vault) -> bytes:
        parts = [self.id, self.record, self.failure, self.pinned, self.adoptions, self.task]
        return vault.seal(parts, "A run's record", MOST_SEALED_BYTES)

    @classmethod
    def open(cls, vault: Vault, sealed: bytes, run_id: str) -> "MovedRun":
        return cls(run_id, *_open(vault, sealed, run_id))


class MovedStream(NamedTuple):
    """What one turn moves of one actor."""

    address: str
    incarnation: str
    #: Whether an earlier turn may have left rows beyond `after`, which these replace.
    was_filed: bool
    after: int
    segments: list[Segment]
    #: The number that its snapshot was taken at, and the snapshot if that moves too.
    base: int
    snapshot: bytes

    @property
    def size(self) -> int:
        return len(self.snapshot) + sum(len(segment.packed) for segment in self.segments)


class Order(NamedTuple):
    """Something to delete. protocol/constants.py lists the kinds."""

    name: bytes
    value: bytes

    @property
    def kind(self) -> str:
        return self.name[:1].decode()

    @property
    def subject(self) -> str:
        return self.name[1:].decode()

    @property
    def arguments(self) -> list[Any]:
        arguments: list[Any] = msgpack.unpackb(self.value)[1:]
        return arguments


class Turn(NamedTuple):
    """One write to the history store. moving.lua explains turns."""

    number: int
    mark: Mark
    #: Whether there is work for another turn at once.
    more: bool
    orders: list[Order]
    streams: list[MovedStream]
    runs: list[MovedRun]
    #: What the script needs to end the turn, and to extend it.
    plans: list[bytes]
    passed: int

    def extended(self, rest: "Turn") -> "Turn":
        return rest._replace(
            orders=self.orders,
            streams=self.streams + rest.streams,
            runs=self.runs + rest.runs,
            plans=self.plans + rest.plans,
        )

    @property
    def size(self) -> int:
        """About how many bytes it moves."""
        runs = (len(run.failure) + len(run.pinned) + len(run.adoptions) for run in self.runs)
        return sum(stream.size for stream in self.streams) + sum(runs)

    @property
    def addresses(self) -> list[str]:
        """Of the actors that it has anything of."""
        return [*{s.address for s in self.streams} | {run.fields["actor"] for run in self.runs}]

    @property
    def loans(self) -> set[Loan]:
        """Those that were made by the runs that it deletes."""
        lists = (order.arguments for order in self.orders if order.kind == ORDER_RELEASE)
        return {(value, run) for (loans,) in lists for value, run in loans}


class Written(NamedTuple):
    """The outcome of a turn's transaction."""

    done: list[Order]
    #: Runs of actors that are being deleted, which have to be erased before their actors.
    to_erase: list[str]
