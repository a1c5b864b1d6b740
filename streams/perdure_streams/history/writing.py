"""The statements of one turn: first its orders, and then what it moves."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, bindparam, delete, insert, select, update

from perdure_streams.history import holding
from perdure_streams.history.rows import Loan, Order, Segment, Turn, Written, key_of
from perdure_streams.history.run_rows import RunRows
from perdure_streams.history.tables import holders, of_app, run_columns, runs, segments, snapshots
from perdure_streams.protocol import constants
from perdure_streams.vault import Vault

# How many of a deleted actor's runs one turn hands back to be erased.
ERASE_PAGE = 256


class SealedRows:
    """The rows of what a turn moves. They are made beforehand, so that the transaction is short."""

    def __init__(self, app: int, vault: Vault) -> None:
        self.made_for = app, vault
        self.runs: list[dict[str, Any]] = []
        self.segments: list[dict[str, Any]] = []
        self.snapshots: list[dict[str, Any]] = []

    def add(self, turn: Turn) -> None:
        app, vault = self.made_for
        for run in turn.runs:
            own = {"app": app, "partition": turn.mark.partition, "data": run.seal(vault)}
            self.runs.append(run_columns(run) | own)
        for stream in turn.streams:
            place = {"app": app, "actor": key_of(stream.address)}
            self.segments += (
                place | {"first": s.first, "last": s.last, "time": s.time, "data": s.seal(vault)}
                for s in stream.segments
            )
            if stream.snapshot:
                taken = {"incarnation": stream.incarnation, "base": stream.base}
                self.snapshots.append(place | taken | {"data": stream.snapshot})


class Work:
    """One turn's transaction."""

    def __init__(
        self, app: int, vault: Vault, turn: Turn, loans: Collection[Loan], rows: SealedRows
    ) -> None:
        self._app, self._vault, self._turn, self._loans, self._rows = app, vault, turn, loans, rows

    def do(self, connection: Connection) -> Written:
        run_rows = RunRows(connection, self._app)
        written = self._carry_out(connection, run_rows, self._turn.orders)
        overwritten = [
            {"of": key_of(stream.address), "after": stream.after}
            for stream in self._turn.streams
            if stream.was_filed
        ]
        if overwritten:
            beyond = (segments.c.actor == bindparam("of")) & (segments.c.last > bindparam("after"))
            connection.execute(delete(segments).filter_by(app=self._app).where(beyond), overwritten)
        run_rows.put(self._rows.runs)
        self._delete(connection, snapshots, "actor", [row["actor"] for row in self._rows.snapshots])
        for table, rows in ((segments, self._rows.segments), (snapshots, self._rows.snapshots)):
            if rows:
                connection.execute(insert(table), rows)
        run_rows.write_usage()
        return written

    def _delete(self, connection: Connection, table: Table, by: str, keys: list[bytes]) -> None:
        if keys:
            connection.execute(delete(table).where(of_app(table, self._app), table.c[by].in_(keys)))

    def _carry_out(self, connection: Connection, run_rows: RunRows, orders: list[Order]) -> Written:
        of_runs = [order for order in orders if order.kind == constants.ORDER_RUN]
        run_rows.remove([key_of(order.subject) for order in of_runs])
        self._hold_and_release(connection, orders)
        written, streams = Written([], []), []
        for order in orders:
            if order.kind == constants.ORDER_MESSAGE:
                self._blank(connection, order.subject.partition(" ")[2], *order.arguments)
            elif order.kind == constants.ORDER_TRIM:
                self._trim(connection, order.subject, *order.arguments)
            elif order.kind == constants.ORDER_STREAM:
                streams.append(order.subject)
            elif order.kind == constants.ORDER_ACTOR:
                left = select(runs.c.id).filter_by(app=self._app, actor=key_of(order.subject))
                if ids := connection.execute(left.limit(ERASE_PAGE)).scalars().all():
                    written.to_erase.extend(run_id.decode() for run_id in ids)
                    continue
                streams.append(order.subject)
            written.done.append(order)
        for table in (segments, snapshots):
            self._delete(connection, table, "actor", [*map(key_of, streams)])
        return written

    def _hold_and_release(self, connection: Connection, orders: list[Order]) -> None:
        for order in orders:
            if order.kind == constants.ORDER_CLAIM:
                holding.claim(connection, self._app, order.subject, *order.arguments)
        holding.hand_over(connection, self._app, self._loans)
        for order in orders:
            if order.kind == constants.ORDER_VALUE:
                holding.release(connection, self._app, holders.c.id == order.subject)
            elif order.kind == constants.ORDER_RELEASE:
                holding.release(connection, self._app, holders.c.holder == key_of(order.subject))

    def _of(self, table: Table, address: str) -> ColumnElement[bool]:
        return (table.c.app == self._app) & (table.c.actor == key_of(address))

    def _trim(self, connection: Connection, address: str, through: int) -> None:
        connection.execute(
            delete(segments).where(self._of(segments, address), segments.c.last <= through)
        )
        connection.execute(
            delete(snapshots).where(self._of(snapshots, address), snapshots.c.base < through)
        )
        trimmed = (holders.c.actor == key_of(address)) & (holders.c.seq <= through)
        holding.release(connection, self._app, trimmed)
        self._edit(connection, address, through, through, partial(Segment.trim, through=through))

    def _blank(self, connection: Connection, run: str, address: str, stretches: list[int]) -> None:
        for first, last in zip(stretches[::2], stretches[1::2], strict=True):
            blank = partial(Segment.blank, run=run.encode(), first=first, last=last)
            self._edit(connection, address, first, last, blank)

    def _edit(
        self,
        connection: Connection,
        address: str,
        first: int,
        last: int,
        edit: Callable[[Segment], None],
    ) -> None:
        """Rewrite the segments that have any of these numbers, one at a time."""
        of_actor = self._of(segments, address)
        while first <= last:
            following = select(segments).where(of_actor, segments.c.last >= first)
            row = connection.execute(following.order_by(segments.c.last).limit(1)).first()
            if row is None or row.first > last:
                return
            edit(segment := Segment.open(self._vault, row.data, address))
            rewrite = update(segments).where(of_actor, segments.c.last == row.last)
            connection.execute(rewrite.values(data=segment.seal(self._vault)))
            first = row.last + 1
