"""A temporary file for what an export has read from Redis, so that the app can go on meanwhile."""

import sqlite3
from collections.abc import Generator, Iterable
from pathlib import Path

import msgpack

from perdure_streams.store.admin.records import Record

_SETUP = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE seen (key TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE records (kind TEXT, subject TEXT, items BLOB);
CREATE INDEX by_subject ON records (kind, subject);
"""


class Spool:
    """Every method blocks, and one thread at a time may call them."""

    def __init__(self, path: Path) -> None:
        self._file = sqlite3.connect(path, check_same_thread=False)
        self._file.executescript(_SETUP)

    def close(self) -> None:
        self._file.close()

    def unseen(self, keys: list[tuple[int, str]]) -> list[tuple[int, str]]:
        """SCAN may give a key twice."""
        note = "INSERT OR IGNORE INTO seen VALUES (?)"
        return [key for key in keys if self._file.execute(note, (repr(key),)).rowcount]

    def add(self, records: Iterable[Record]) -> None:
        rows = ((kind, subject, msgpack.packb(items)) for kind, subject, items in records)
        self._file.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)

    def has(self, kind: str, subject: str) -> bool:
        query = "SELECT 1 FROM records WHERE kind = ? AND subject = ?"
        return self._file.execute(query, (kind, subject)).fetchone() is not None

    def actors(self) -> Generator[Record]:
        return self._records("kind = 'actor'")

    def others(self) -> Generator[Record]:
        """In the order in which they were added."""
        return self._records("kind != 'actor' ORDER BY rowid")

    def _records(self, which: str) -> Generator[Record]:
        for kind, subject, items in self._file.execute(f"SELECT * FROM records WHERE {which}"):
            yield Record(kind, subject, msgpack.unpackb(items))
