"""The records of what has moved to the history store: to and from its rows, and as if in Redis."""

from collections.abc import Iterable, Iterator

import msgpack

from perdure_streams.history.rows import MovedRun, MovedStream, Segment
from perdure_streams.store.admin.records import (
    ENTRY_COLUMNS,
    MOVED_ENTRIES,
    MOVED_RUN,
    MOVED_SNAPSHOT,
    SEGMENT_COLUMNS,
    Record,
)

_FIELD_NAMES = (b"k", b"r", b"t", b"h", b"p")


def of_run(run: MovedRun) -> Record:
    return Record(MOVED_RUN, run.id, [run.record, run.failure, run.pinned, run.adoptions, run.task])


def of_segment(segment: Segment, after: int) -> Record:
    """Retention may have removed its entries up to `after`."""
    numbers = (b"%d" % n for n in (after + 1, segment.last, segment.time))
    entries = (word for name, fields in segment.items for word in (name, *fields[1::2]))
    return Record(
        MOVED_ENTRIES, segment.address, [segment.incarnation.encode(), *numbers, *entries]
    )


def of_snapshot(address: str, incarnation: str, base: int, snapshot: bytes) -> Record:
    return Record(MOVED_SNAPSHOT, address, [incarnation.encode(), b"%d" % base, snapshot])


def rows(records: Iterable[Record]) -> tuple[list[MovedStream], list[MovedRun]]:
    """What a turn has to write to put these records into a history store."""
    streams, runs = [], []
    for kind, subject, items in records:
        if kind == MOVED_RUN:
            runs.append(MovedRun(subject, *items))
        elif kind == MOVED_SNAPSHOT:
            whose = subject, items[0].decode()
            streams.append(MovedStream(*whose, False, 0, [], int(items[1]), items[2]))
        else:
            segment = _segment(subject, items)
            whose = subject, segment.incarnation
            streams.append(MovedStream(*whose, False, segment.first - 1, [segment], 0, b""))
    return streams, runs


def _segment(address: str, items: list[bytes]) -> Segment:
    entries = []
    for at in range(SEGMENT_COLUMNS, len(items), ENTRY_COLUMNS):
        fields = zip(_FIELD_NAMES, items[at + 1 : at + ENTRY_COLUMNS], strict=True)
        entries.append([items[at], [word for field in fields for word in field]])
    first, last, time = map(int, items[1:SEGMENT_COLUMNS])
    packed = msgpack.packb(entries, use_bin_type=False)
    return Segment(address, items[0].decode(), first, last, time, packed)


def as_in_redis(records: Iterable[Record]) -> Iterator[Record]:
    """For readers, to whom it does not matter where something was."""
    for record in records:
        kind, subject, items = record
        if kind == MOVED_RUN:
            yield Record("run", subject, items[:1])
            if items[4]:
                yield Record("actor", record.fields["actor"], items[4:])
            if adoptions := msgpack.unpackb(items[3], raw=True):
                yield Record("children", subject, adoptions)
        elif kind == MOVED_SNAPSHOT:
            yield Record("snapshot", subject, items[2:])
        elif kind == MOVED_ENTRIES:
            if entries := items[SEGMENT_COLUMNS:]:
                yield Record("entries", subject, entries)
        elif kind != "stub":
            yield record
