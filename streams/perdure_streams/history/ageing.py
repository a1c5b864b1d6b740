"""Finding the rows of runs that retention has to look at."""

from contextlib import suppress
from typing import Literal, NamedTuple

from sqlalchemy import literal, select, tuple_

from perdure_streams.errors import Unreadable
from perdure_streams.history.database import Database
from perdure_streams.history.rows import Mark, MovedRun
from perdure_streams.history.tables import runs


class OldRuns(NamedTuple):
    """A page of runs, and the place before which the next page is, if there may be one."""

    runs: list[MovedRun]
    following: tuple[int, bytes] | None


def old_runs(
    database: Database,
    mark: Mark,
    by: Literal["ended", "sheds"],
    before: tuple[int, bytes],
    most: int,
) -> OldRuns:
    """The latest of a partition's runs whose time in that column, and then key, come `before`."""
    time = runs.c[by]
    place = tuple_(literal(before[0], time.type), literal(before[1], runs.c.key.type))
    query = (
        select(time, runs.c.key, runs.c.id, runs.c.data)
        .filter_by(app=database.attached.number, partition=mark.partition)
        .where(time.is_not(None), tuple_(time, runs.c.key) < place)
        .order_by(time.desc(), runs.c.key.desc())
        .limit(most)
    )
    with database.reading(mark) as connection:
        rows = connection.execute(query).all()
    found = []
    for _, _, run_id, data in rows:
        with suppress(Unreadable):  # a damaged row is left as it is, and must not hold up the rest
            found.append(MovedRun.open(database.vault, data, run_id.decode()))
    return OldRuns(found, (rows[-1][0], rows[-1][1]) if len(rows) == most else None)
