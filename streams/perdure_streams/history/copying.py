"""The history store's part in an export and an import. Everything here blocks."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Table, bindparam, delete, insert, inspect, select, tuple_, update

from perdure_streams.errors import HistoryUnavailable, Unreadable
from perdure_streams.history import engines
from perdure_streams.history.database import Database
from perdure_streams.history.rows import MovedRun, Segment, key_of
from perdure_streams.history.tables import (
    apps,
    holders,
    metadata,
    runs,
    segments,
    snapshots,
    turns,
    values,
)
from perdure_streams.store.admin import moved
from perdure_streams.store.admin.records import HOLDER, VALUE, Record, unpack_record

# How many rows are fetched at once, and deleted in one transaction.
ROWS_AT_ONCE, SEGMENTS_AT_ONCE, DELETED_AT_ONCE = 64, 8, 512

_SEGMENTS = (
    select(segments.c.data)
    .where(segments.c.app == bindparam("app"), segments.c.actor == bindparam("actor"))
    .where(segments.c.last > bindparam("after"))
    .order_by(segments.c.last)
    .limit(SEGMENTS_AT_ONCE)
)
_SNAPSHOT = select(snapshots).where(
    snapshots.c.app == bindparam("app"), snapshots.c.actor == bindparam("actor")
)

#: Whether Redis had a record of this kind and subject.
InRedis = Callable[[str, str], bool]


class Frozen:
    """An app's rows as they were when this was made, whatever is written afterwards."""

    def __init__(self, database: Database) -> None:
        self._database, self._app = database, database.attached.number
        with ExitStack() as stack:
            self._connection = stack.enter_context(database.reading())
            stack.enter_context(engines.at_one_moment(self._connection))
            self._rows(select(turns).limit(1))  # the first read decides the moment
            self._stack = stack.pop_all()

    def close(self) -> None:
        with suppress(HistoryUnavailable), self._database._explained():
            self._stack.close()
            engines.forget_deleted(self._database.engine)  # which this snapshot has prevented

    def runs(self, in_redis: InRedis) -> Generator[Record]:
        """Each run that is only here. The stream of a task follows its run."""
        for row in self._all(runs, ROWS_AT_ONCE):
            if in_redis("run", run_id := row.id.decode()):
                continue  # the row is stale
            run = MovedRun.open(self._database.vault, row.data, run_id)
            yield moved.of_run(run)
            if run.task:
                task = unpack_record(run.task)
                yield from self.stream(run.fields["actor"], task | {"cold": task["top"]}, in_redis)

    def stream(self, address: str, actor: dict[str, Any], in_redis: InRedis) -> Iterator[Record]:
        """What the actor's record says is here. Rows beyond that are left from unended turns."""
        if "deleting" in actor or "cold" not in actor:
            return
        place = {"app": self._app, "actor": key_of(address)}
        after, cold = actor.get("floor", 0), actor["cold"]
        while after < cold:
            rows = self._rows(_SEGMENTS, **place, after=after)
            if not rows:
                raise _lacking(address)
            for row in rows:
                segment = Segment.open(self._database.vault, row.data, address)
                if segment.incarnation != actor["inc"] or segment.first > after + 1:
                    raise _lacking(address)
                yield moved.of_segment(segment, after)
                if (after := segment.last) >= cold:
                    break
        if actor.get("base") and not in_redis("snapshot", address):
            rows = self._rows(_SNAPSHOT, **place)
            if [(row.incarnation, row.base) for row in rows] != [(actor["inc"], actor["base"])]:
                raise _lacking(address)
            yield moved.of_snapshot(address, actor["inc"], actor["base"], rows[0].data)

    def large_values(self) -> Iterator[Record]:
        for row in self._all(values, 1):
            yield Record(VALUE, row.id, [b"%d" % row.part, row.data])
        for row in self._all(holders, ROWS_AT_ONCE):
            seq = b"" if row.seq is None else b"%d" % row.seq
            yield Record(HOLDER, row.id, [row.holder, row.actor or b"", seq])

    def _all(self, table: Table, at_once: int) -> Iterator[Any]:
        """The app's rows, in the order of their key."""
        key = [column for column in table.primary_key if column.name != "app"]
        first = select(table).filter_by(app=self._app).order_by(*key).limit(at_once)
        rows = self._rows(first)
        while rows:
            yield from rows
            last = tuple(rows[-1]._mapping[column] for column in key)
            rows = self._rows(first.where(tuple_(*key) > last))

    def _rows(self, query: Any, **given: Any) -> list[Any]:
        with self._database._explained():
            return list(self._connection.execute(query, given))


def _lacking(address: str) -> Unreadable:
    return Unreadable(
        f"The history store lacks part of {address}. Restore it from a backup, or delete that run "
        "or actor, and export again."
    )


@contextmanager
def _writing(database: Database) -> Iterator[Connection]:
    with database._explained(), database.engine.begin() as connection:
        engines.begin_writing(connection)
        yield connection


def add_large_values(database: Database, records: list[Record]) -> None:
    """It may be repeated, since a commit whose answer was lost may have taken effect."""
    with _writing(database) as connection:
        for kind, value, items in records:
            key: dict[str, Any] = {"app": database.attached.number, "id": value}
            if kind == VALUE:
                table, key["part"], rest = values, int(items[0]), {"data": items[1]}
            else:
                table, key["holder"], rest = holders, items[0], _held_at(*items[1:])
            connection.execute(delete(table).filter_by(**key))
            connection.execute(insert(table), key | rest)


def _held_at(actor: bytes, seq: bytes) -> dict[str, Any]:
    return {"actor": actor or None, "seq": int(seq) if seq else None}


def mark_importing(database: Database, importing: bool) -> None:
    """While the mark is there, the app's rows are of no use, and another import may remove them."""
    with _writing(database) as connection:
        own = update(apps).filter_by(store=database.attached.store)
        connection.execute(own.values(importing=int(importing)))


def discard_some(database: Database, app: str, store: str) -> bool:
    """Remove a page of the app's rows, if they are this store's or an unfinished import's.

    Returns whether to call this again.
    """
    with _writing(database) as connection:
        if not inspect(connection).has_table(apps.name):
            return False
        row = connection.execute(select(apps).filter_by(name=app)).first()
        if row is None or not (row.importing or row.store == store):
            return False
        for table in metadata.tables.values():
            if "app" in table.c:
                most = ROWS_AT_ONCE if table is values else DELETED_AT_ONCE
                page = select(*table.primary_key).filter_by(app=row.number).limit(most)
                some = delete(table).where(tuple_(*table.primary_key).in_(page))
                if connection.execute(some).rowcount:
                    return True
        connection.execute(delete(turns).filter_by(store=row.store))
        connection.execute(delete(apps).filter_by(number=row.number))
        return False
