"""The archive file.

    "perdure archive\\n"  version (2 bytes)  frame  frame ...

A frame is a length (4 bytes), that much msgpack, and the SHA-256 of all the file before it but the
other checksums. So frames cannot be changed, dropped, repeated or reordered unnoticed. The first
holds the header, the last nil, and each between them a list of records.
"""

import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import msgpack
from pydantic import ConfigDict, TypeAdapter

from perdure_streams.errors import Unreadable
from perdure_streams.protocol.entries import FORMAT, Entry, decode, patch_of
from perdure_streams.protocol.limits import MIB
from perdure_streams.protocol.references import is_reference, value_id
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.admin.moved import as_in_redis
from perdure_streams.store.admin.records import VALUE, Record
from perdure_streams.store.masks import rules_in
from perdure_streams.store.settings import open_key
from perdure_streams.vault import Vault

MAGIC, VERSION = b"perdure archive\n", 1
FRAME_BYTES = MIB
# The largest record is a snapshot, or a page of entries that ends in large changes of state.
LARGEST_FRAME = 2048 * MIB

_STRICT = ConfigDict(strict=True)
_HEADER: TypeAdapter[Any] = TypeAdapter(
    tuple[str, int, int, bytes, str] | tuple[str, int, int, bytes], config=_STRICT
)
_RECORDS = TypeAdapter(tuple[tuple[str, str, tuple[bytes, ...]], ...], config=_STRICT)


class Header(NamedTuple):
    """What an archive says of its app, before the records."""

    app: str
    #: The version of the stored data, as opposed to the file's.
    format: int
    #: When the app was copied, in milliseconds on its server's clock.
    time: int
    wrapped_key: bytes
    #: The app's own secret names and patterns, sealed. Format 1 has none.
    masks: str = ""


@dataclass
class Summary:
    """How much an archive holds."""

    #: Tasks are actors too, and runs include tombstones.
    actors: int = 0
    runs: int = 0
    entries: int = 0
    large_values: int = 0

    def count(self, records: list[Record]) -> None:
        for kind, _, items in as_in_redis(records):
            self.actors += kind == "actor"
            self.runs += kind == "run"
            self.entries += len(items) // 6 if kind == "entries" else 0
            self.large_values += kind == VALUE and items[0] == b"0"


class Writer:
    """Writes an archive, a record at a time."""

    def __init__(self, file: IO[bytes], header: Header) -> None:
        self._file, self._hash = file, hashlib.sha256()
        self._put(MAGIC + VERSION.to_bytes(2))
        self._frame(header)

    def add(self, records: list[Record]) -> None:
        start = size = 0
        for at, record in enumerate(records, 1):
            if not record.is_well_formed():
                raise Unreadable(
                    f"The {record.kind} record of {record.subject!r} is damaged on the server. "
                    "Delete that run or actor, and export again."
                )
            size += sum(map(len, record.items))
            if size >= FRAME_BYTES or at == len(records):
                self._frame(records[start:at])
                start, size = at, 0

    def finish(self) -> None:
        self._frame(None)

    def _frame(self, content: Any) -> None:
        packed = msgpack.packb(content)
        self._put(len(packed).to_bytes(4))
        self._put(packed)
        self._file.write(self._hash.digest())

    def _put(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)


class Archive:
    """Reads an archive, with no server. Each iterator makes one pass over the file.

    A damaged file raises `Unreadable` when the damage is reached. `verify` looks at all of it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        with closing(self._frames()) as frames:
            self.header = self._header(next(frames)[0])

    def pages(self) -> Iterator[tuple[list[Record], int]]:
        """Records, a frame at a time, with how many bytes of the file have been read."""
        with closing(self._frames()) as frames:
            if self._header(next(frames)[0]) != self.header:
                raise self._damaged("it has been replaced while it was being read")
            for content, position in frames:
                rows = self._typed(_RECORDS, content)
                records = [Record(kind, subject, list(items)) for kind, subject, items in rows]
                if not all(record.is_well_formed() for record in records):
                    raise self._damaged("a record is malformed")
                yield records, position

    def records(self) -> Iterator[Record]:
        """What had moved to the history store is given as if it had not."""
        return (record for records, _ in self.pages() for record in as_in_redis(records))

    def runs(self) -> Iterator[dict[str, Any]]:
        """Each run's fields, such as `id`, `name`, `phase` and `actor`, in no order."""
        for record in self.records():
            if record.kind == "run":
                yield record.fields | {"id": record.subject}

    def entries(self, run: str | None = None, address: str | None = None) -> Iterator[Entry]:
        """The entries of a run, of an actor, or of all. Each actor's come in their order."""
        wanted = None if run is None else run.encode()
        with closing(_LargeValues(self)) as values:
            for kind, subject, items in self.records():
                if kind == "entries" and address in (None, subject):
                    for at in range(0, len(items), 6):
                        if wanted in (None, items[at + 2]):
                            entry = decode(int(items[at][2:]), *items[at + 1 : at + 6])
                            entry.payload = values.resolved(entry.payload)
                            if patch := patch_of(entry):
                                patch[2] = values.resolved(patch[2])
                            yield entry

    def vault(self, seal_key: str) -> Vault:
        """Its `open(entry.payload)` gives an exact value. Its `sanitizer` is the app's."""
        vault = Vault(open_key(self.header.wrapped_key, seal_key), Sanitizer())
        vault.sanitizer.use_stored(rules_in(vault, self.header.masks))
        return vault

    def verify(self, reached: Callable[[int], None] = lambda position: None) -> Summary:
        summary = Summary()
        for records, position in self.pages():
            summary.count(records)
            reached(position)
        return summary

    def _header(self, content: Any) -> Header:
        header = Header(*self._typed(_HEADER, content))
        if header.format > FORMAT:
            raise self._too_new()
        return header

    def _frames(self) -> Generator[tuple[Any, int]]:
        with self.path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(len(MAGIC) + 2)
            if not start.startswith(MAGIC):
                raise Unreadable(
                    f"{self.path} is not a perdure archive. Give a file that `perdure export` "
                    "wrote, uncompressed."
                )
            if int.from_bytes(start[len(MAGIC) :]) > VERSION:
                raise self._too_new()
            running, first = hashlib.sha256(start), True
            while (content := self._frame(file, size, running)) is not None or first:
                yield content, file.tell()
                first = False
            if file.read(1):
                raise self._damaged("something follows its end")

    def _frame(self, file: IO[bytes], size: int, running: "hashlib._Hash") -> Any:
        prefix = file.read(4)
        length = int.from_bytes(prefix)
        if length > LARGEST_FRAME or length + running.digest_size > size - file.tell():
            raise self._damaged("it is cut short")
        packed = file.read(length)
        running.update(prefix)
        running.update(packed)
        if file.read(running.digest_size) != running.digest():
            raise self._damaged(f"a checksum fails before byte {file.tell():,}")
        try:
            return msgpack.unpackb(packed, use_list=False)
        except (ValueError, TypeError, msgpack.UnpackException):
            raise self._damaged("a frame is not msgpack") from None

    def _typed(self, shape: TypeAdapter[Any], content: Any) -> Any:
        try:
            return shape.validate_python(content)
        except ValueError:
            raise self._damaged("a frame is malformed") from None

    def _damaged(self, how: str) -> Unreadable:
        return Unreadable(f"The archive {self.path} is damaged: {how}. Copy or export it again.")

    def _too_new(self) -> Unreadable:
        return Unreadable(f"{self.path} was written by a later release. Upgrade perdure.")


class _LargeValues:
    """They come after the entries that refer to them, so they are copied to a scratch file."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._file: IO[bytes] | None = None
        #: By a value's id: where each of its parts starts, and its size.
        self._parts: dict[str, list[tuple[int, int]]] = {}

    def resolved(self, payload: bytes) -> bytes:
        if not is_reference(payload):
            return payload
        if self._file is None:
            self._file = TemporaryFile()  # noqa: SIM115 (`close` closes it)
            for kind, value, items in self._archive.records():
                if kind == VALUE:
                    place = self._file.tell(), self._file.write(items[1])
                    self._parts.setdefault(value, []).append(place)
            self._file.flush()
        parts, number = self._parts.get(value_id(payload), ()), self._file.fileno()
        return b"".join(os.pread(number, size, start) for start, size in parts)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
