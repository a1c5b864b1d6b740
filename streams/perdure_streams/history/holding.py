"""The rows of large values, and of who holds them. A value goes with its last holder."""

from collections.abc import Collection, Sequence

from sqlalchemy import ColumnElement, Connection, delete, insert, select, tuple_, update

from perdure_streams.history.rows import Loan, key_of
from perdure_streams.history.tables import holders, values

# The holder of a value that has been uploaded, until an entry refers to it.
_UNCLAIMED = b""


def add_part(connection: Connection, app: int, value: str, part: int, data: bytes) -> None:
    """It may be repeated, since a commit whose answer was lost may have taken effect."""
    if part == 0:
        connection.execute(delete(holders).filter_by(app=app, id=value))
        connection.execute(insert(holders).values(app=app, id=value, holder=_UNCLAIMED))
    connection.execute(delete(values).filter_by(app=app, id=value, part=part))
    connection.execute(insert(values), {"app": app, "id": value, "part": part, "data": data})


def read_part(connection: Connection, app: int, value: str, part: int) -> bytes:
    found = select(values.c.data).filter_by(app=app, id=value, part=part)
    return connection.execute(found).scalar() or b""


def claim(
    connection: Connection, app: int, value: str, holder: str, address: str, seq: int | None = None
) -> None:
    unclaimed = update(holders).filter_by(app=app, id=value, holder=_UNCLAIMED)
    connection.execute(unclaimed.values(holder=key_of(holder), actor=key_of(address), seq=seq))


def hand_over(connection: Connection, app: int, loans: Collection[Loan]) -> None:
    for value, run in loans:
        held = set(_locked(connection, app, value))
        if held and key_of(run) not in held:
            connection.execute(insert(holders).values(app=app, id=value, holder=key_of(run)))


def take_back(connection: Connection, app: int, loans: Collection[Loan]) -> None:
    pairs = [(value, key_of(run)) for value, run in loans]
    release(connection, app, tuple_(holders.c.id, holders.c.holder).in_(pairs))


def release(connection: Connection, app: int, which: ColumnElement[bool]) -> None:
    """Delete these rows of holders, and the values that then have none."""
    ids = connection.execute(select(holders.c.id).filter_by(app=app).where(which)).scalars().all()
    for value in sorted(set(ids)):
        _locked(connection, app, value)
        connection.execute(delete(holders).filter_by(app=app, id=value).where(which))
        if not _locked(connection, app, value):
            connection.execute(delete(values).filter_by(app=app, id=value))


def _locked(connection: Connection, app: int, value: str) -> Sequence[bytes]:
    """Its holders. Without the lock, two partitions could each leave a value to the other."""
    found = select(holders.c.holder).filter_by(app=app, id=value)
    return connection.execute(found.order_by(holders.c.holder).with_for_update()).scalars().all()
