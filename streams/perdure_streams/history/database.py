"""One app's rows in the history store. Every method blocks, and threads may share the object."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, insert, inspect, select, update
from sqlalchemy.exc import SQLAlchemyError

from perdure_streams.errors import HistoryRefused, HistoryUnavailable, MustRestart
from perdure_streams.history import engines, holding, writing
from perdure_streams.history.rows import Loan, Mark, MovedRun, Segment, Turn, Written, key_of
from perdure_streams.history.tables import apps, metadata, of_app, runs, segments, snapshots, turns
from perdure_streams.protocol.entries import FORMAT
from perdure_streams.protocol.ids import random_id
from perdure_streams.protocol.limits import MIB
from perdure_streams.vault import Vault

# One read of a stream gives up to so many segments, and stops after so many bytes.
PAGE_SEGMENTS, PAGE_BYTES = 32, 4 * MIB

_TURN = select(turns.c.turn).where(
    turns.c.store == bindparam("store"), turns.c.partition == bindparam("partition")
)
_RUNS = select(runs.c.id, runs.c.data).where(
    of_app(runs, bindparam("app")), runs.c.key.in_(bindparam("keys", expanding=True))
)
_SEGMENTS = (
    select(segments.c.data)
    .where(segments.c.app == bindparam("app"), segments.c.actor == bindparam("actor"))
    .where(segments.c.last > bindparam("after"))
    .order_by(segments.c.last)
    .limit(bindparam("most"))
)
_SNAPSHOT = select(snapshots.c.incarnation, snapshots.c.base, snapshots.c.data).where(
    snapshots.c.app == bindparam("app"), snapshots.c.actor == bindparam("actor")
)


class Attached(NamedTuple):
    """The app's place in a database."""

    number: int
    store: str


class Database:
    """Raises `HistoryUnavailable` for what waiting may cure, and `MustRestart` for the rest."""

    def __init__(self, url: str, app: str, app_id: str, partitions: int, vault: Vault) -> None:
        self.engine = engines.engine_for(url)
        self._reader = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        shown = self.engine.url.set(drivername=self.engine.dialect.name, query={})
        self.label = f"the history store {shown._replace(password=None)}"
        self._app, self._app_id, self._partitions, self.vault = app, app_id, partitions, vault
        self.attached = Attached(0, "")

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            # SQLAlchemy's own text would quote the statement and its values.
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            if engines.is_refusal(cause):
                raise HistoryRefused(
                    f"Cannot use {self.label}: {cause}. Check its URL, that the database exists, "
                    "and the user's rights in it."
                ) from None
            raise HistoryUnavailable(
                f"Cannot use {self.label}: {cause}. What has moved there can be read again once "
                "it is back."
            ) from None

    # Which database it is.

    def attach(self, paired: str) -> dict[int, int]:
        """Find the app's rows, and return each partition's turn.

        `paired` is the store that Redis has recorded. If it has none, this one is set up.
        """
        with self._explained(), self.engine.begin() as connection:
            if not paired:
                engines.begin_setting_up(connection)
                metadata.create_all(connection)
            self.attached = self._find(connection, paired)
            of_app = select(turns.c.partition, turns.c.turn).filter_by(store=self.attached.store)
            return {row.partition: row.turn for row in connection.execute(of_app)}

    def try_attaching(self) -> None:
        """Raise what `attach` would for an app that has no history store yet, and leave nothing."""
        with self._explained(), self.engine.connect() as connection:
            engines.begin_setting_up(connection)
            metadata.create_all(connection)
            self._find(connection, "")

    def _find(self, connection: Connection, paired: str) -> Attached:
        has_tables = not paired or inspect(connection).has_table(apps.name)
        row = has_tables and connection.execute(select(apps).filter_by(name=self._app)).first()
        if paired and (not row or row.store != paired):
            raise MustRestart(
                f"The app {self._app} has moved data to another database than {self.label}, or "
                "that one has been emptied. Give the URL of its own, or restore that from a backup."
            )
        if row and row.format > FORMAT:
            raise MustRestart(
                f"{self.label} is in format {row.format}, and this release of perdure knows only "
                f"up to {FORMAT}. Upgrade perdure."
            )
        if row and row.id == self._app_id:
            return Attached(row.number, row.store)
        if row:
            used = select(turns).filter_by(store=row.store).where(turns.c.turn > 0)
            if connection.execute(used).first():
                raise MustRestart(
                    f"{self.label} has the history of an app {self._app} that this Redis does not "
                    "have: it is another server, or has been emptied. Give the right server, or "
                    "restore it from a backup. To start afresh, use another database or app name."
                )
            connection.execute(delete(turns).filter_by(store=row.store))
            connection.execute(delete(apps).filter_by(number=row.number))
        store = random_id()
        added = insert(apps).values(name=self._app, id=self._app_id, store=store, format=FORMAT)
        number = connection.execute(added.returning(apps.c.number)).scalar_one()
        firsts = [{"store": store, "partition": n, "turn": 0} for n in range(self._partitions)]
        connection.execute(insert(turns), firsts)
        return Attached(number, store)

    def rolled_back(self, found: int, mark: Mark) -> MustRestart:
        return MustRestart(
            f"{self.label} has been restored to an earlier point than Redis (turn {found} of "
            f"partition {mark.partition}, and not {mark.turn}), so it lacks data that only it had. "
            "Restore it to a later point, or accept the loss with `perdure history accept`."
        )

    def _check(self, connection: Connection, mark: Mark) -> None:
        place = {"store": self.attached.store, "partition": mark.partition}
        found = connection.execute(_TURN, place).scalar()
        if found is None:
            self._find(connection, self.attached.store)
        if (found or 0) < mark.turn:
            raise self.rolled_back(found or 0, mark)

    @contextmanager
    def reading(self, *marks: Mark) -> Iterator[Connection]:
        """A connection to a database that has all that these partitions have moved."""
        with self._explained(), self._reader.connect() as connection:
            if len(marks) > 1:  # one query for all of a cluster's partitions
                own = select(turns.c.partition, turns.c.turn).filter_by(store=self.attached.store)
                found = {row.partition: row.turn for row in connection.execute(own)}
                marks = tuple(mark for mark in marks if found.get(mark.partition, -1) < mark.turn)
            for mark in marks:
                self._check(connection, mark)
            yield connection

    # Reading.

    def runs(self, mark: Mark, ids: Sequence[str], *more_marks: Mark) -> dict[str, MovedRun]:
        with self.reading(mark, *more_marks) as connection:
            wanted = {"app": self.attached.number, "keys": list(map(key_of, ids))}
            rows = connection.execute(_RUNS, wanted).all()
        opened = (MovedRun.open(self.vault, data, run_id.decode()) for run_id, data in rows)
        return {run.id: run for run in opened}

    def segments(
        self, mark: Mark, address: str, incarnation: str, after: int, through: int
    ) -> list[Segment]:
        """The first of those that follow `after` with no gap, going no further than needed."""
        place = {"app": self.attached.number, "actor": key_of(address), "after": after}
        with self.reading(mark) as connection:
            most = min(through - after, PAGE_SEGMENTS)
            rows = connection.execute(_SEGMENTS, {**place, "most": most}).scalars().all()
        found, size = [], 0
        for sealed in rows:
            segment = Segment.open(self.vault, sealed, address)
            if segment.incarnation != incarnation or not segment.first <= after + 1 <= segment.last:
                break
            found.append(segment)
            after, size = segment.last, size + len(segment.packed)
            if after >= through or size > PAGE_BYTES:
                break
        return found

    def snapshot(self, mark: Mark, address: str, incarnation: str, base: int) -> bytes:
        """Empty if the one that it has is another."""
        with self.reading(mark) as connection:
            place = {"app": self.attached.number, "actor": key_of(address)}
            row = connection.execute(_SNAPSHOT, place).first()
        return row.data if row and (row.incarnation, row.base) == (incarnation, base) else b""

    def part_of_value(self, value: str, part: int) -> bytes:
        with self.reading(Mark(0, 0)) as connection:
            return holding.read_part(connection, self.attached.number, value, part)

    # Writing.

    @contextmanager
    def _outside_a_turn(self) -> Iterator[Connection]:
        """For large values, whose ids are never used again, so that no late write can do harm."""
        with self._explained(), self.engine.begin() as connection:
            engines.begin_writing(connection)
            self._check(connection, Mark(0, 0))
            yield connection

    def add_part_of_value(self, value: str, part: int, data: bytes) -> None:
        with self._outside_a_turn() as connection:
            holding.add_part(connection, self.attached.number, value, part, data)

    def take_back(self, loans: Collection[Loan]) -> None:
        with self._outside_a_turn() as connection:
            holding.take_back(connection, self.attached.number, loans)

    def new_rows(self) -> writing.SealedRows:
        return writing.SealedRows(self.attached.number, self.vault)

    def write(
        self, turn: Turn, loans: Collection[Loan] = (), rows: writing.SealedRows | None = None
    ) -> Written | None:
        """Do a turn's work, durably. None if a later turn has been written, which voids this.

        The values of these `loans` are handed over to the runs that have them. `rows` are the
        turn's, if the caller has sealed them already.
        """
        if rows is None or rows.made_for != (self.attached.number, self.vault):
            (rows := self.new_rows()).add(turn)
        work = writing.Work(self.attached.number, self.vault, turn, loans, rows)
        with self._explained():
            with self.engine.begin() as connection:
                engines.begin_writing(connection)
                own = update(turns).filter_by(store=self.attached.store)
                own = own.filter_by(partition=turn.mark.partition).values(turn=turn.number)
                in_order = own.where(turns.c.turn >= turn.mark.turn, turns.c.turn < turn.number)
                if not connection.execute(in_order).rowcount:
                    self._check(connection, turn.mark)
                    return None
                written = work.do(connection)
            if written.done:
                engines.forget_deleted(self.engine)
        return written
