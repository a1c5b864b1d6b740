"""The history store's tables. They are part of the stored format.

An id or an address is found by its 16-byte BLAKE2b hash. A `data` column is a sealed payload.
Text that users give is stored as UTF-8 bytes, since PostgreSQL's text cannot hold every string.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    cast,
    literal_column,
    select,
)

from perdure_streams.history.rows import MovedRun, key_of

metadata = MetaData()

#: The columns of usage, with cost in billionths. They are doubles, as in the scripts, which count
#: whole numbers exactly up to 2**53 and never overflow.
AMOUNTS = ("own_in", "own_out", "own_cost")

apps = Table(
    "perdure_apps",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("id", Text, nullable=False),  # the app's id in Redis
    Column("store", Text, nullable=False),  # this store's id, which Redis records
    Column("format", Integer, nullable=False),
    Column("importing", Integer, nullable=False, default=0),  # 1 until an import has finished
)

turns = Table(
    "perdure_turns",
    metadata,
    Column("store", Text, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("turn", BigInteger, nullable=False),
)

# About 256 KiB of one stream. `data` is [address, incarnation, first, last, time, entries], with
# the entries in msgpack as XRANGE gives them. It counts only up to its actor's `cold`.
segments = Table(
    "perdure_segments",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("actor", LargeBinary, primary_key=True),
    Column("last", BigInteger, primary_key=True),
    Column("first", BigInteger, nullable=False),
    Column("time", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

snapshots = Table(
    "perdure_snapshots",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("actor", LargeBinary, primary_key=True),
    Column("incarnation", Text, nullable=False),
    Column("base", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

# A large payload, in parts of up to 8 MiB.
values = Table(
    "perdure_values",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("part", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

# A large value is kept while it has a row here. `holder` is empty until an entry refers to it.
holders = Table(
    "perdure_holders",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("holder", LargeBinary, primary_key=True),  # a run, or an actor for its state
    # The stream and the entry that refer to it, if trimming that entry frees it.
    Column("actor", LargeBinary),
    Column("seq", BigInteger),
    Index("perdure_holders_by_holder", "app", "holder"),
    Index("perdure_holders_by_actor", "app", "actor", "seq"),
)

# A finished run. `data` is [id, record, exception, plan, children, a task's actor record], and its
# result is in its `end` entry. It counts only while Redis has no record and no order to delete it.
# Add and remove its rows only through run_rows.py, which keeps the next two tables in step.
runs = Table(
    "perdure_runs",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    Column("id", LargeBinary, nullable=False),
    Column("actor", LargeBinary),  # for a message
    Column("partition", Integer, nullable=False),
    Column("name", LargeBinary, nullable=False),
    Column("phase", Text, nullable=False),
    Column("created", BigInteger, nullable=False),
    Column("ended", BigInteger, nullable=False),
    Column("project", LargeBinary),
    Column("session", LargeBinary),
    Column("tags", LargeBinary),  # as its record has them
    *(Column(amount, Double, nullable=False) for amount in AMOUNTS),
    # For a task with earlier generations: no entry of those is older than this.
    Column("sheds", BigInteger),
    Column("data", LargeBinary, nullable=False),
)
_of_messages = runs.c.actor.is_not(None)
Index(
    "perdure_runs_by_actor",
    runs.c.app,
    runs.c.actor,
    sqlite_where=_of_messages,
    postgresql_where=_of_messages,
)
Index("perdure_runs_by_end", runs.c.app, runs.c.partition, runs.c.ended, runs.c.key)
_shedding = runs.c.sheds.is_not(None)
Index(
    "perdure_runs_shedding",
    *runs.c["app", "partition", "sheds", "key"],
    sqlite_where=_shedding,
    postgresql_where=_shedding,
)

# A query can use a partial index only if it repeats the condition word for word.
NOT_DONE = runs.c.phase != literal_column("'done'")
# True of every row. Without it, SQLite may walk all runs by time where a narrower index would do.
ANY_RUN = runs.c.partition >= literal_column("0")


def _by_time(name: str, *first: ColumnElement[Any], only: ColumnElement[bool] | None) -> None:
    columns = (*first, runs.c.app, runs.c.created)
    Index(f"perdure_runs_by_{name}", *columns, sqlite_where=only, postgresql_where=only)


_by_time("time", only=ANY_RUN)
_by_time("name", runs.c.name, only=None)
_by_time("phase", runs.c.phase, only=NOT_DONE)
_by_time("project", runs.c.project, only=runs.c.project.is_not(None))
_by_time("session", runs.c.session, only=runs.c.session.is_not(None))

tags = Table(
    "perdure_tags",
    metadata,
    Column("tag", LargeBinary, primary_key=True),  # the `key_of` its line in a run's tags
    Column("app", Integer, primary_key=True),
    Column("created", BigInteger, primary_key=True),
    Column("run", LargeBinary, primary_key=True),
    sqlite_with_rowid=False,
)

# The sums of the rows of `runs` that have any usage, by the day on which they were created.
usage = Table(
    "perdure_usage",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("day", Integer, primary_key=True),  # since 1970, in UTC
    Column("project", LargeBinary, primary_key=True),  # empty for none
    Column("name", LargeBinary, primary_key=True),
    Column("runs", BigInteger, nullable=False),
    *(Column(amount, Double, nullable=False) for amount in AMOUNTS),
    sqlite_with_rowid=False,
)


def of_app(table: Table, app: Any) -> ColumnElement[bool]:
    """For a statement that has a choice of indexes.

    Until its statistics know an app, PostgreSQL takes it to have no rows, and would read them all
    to find some. It cannot look into a subquery, so it plans for an average app.
    """
    return table.c.app == select(cast(app, Integer)).scalar_subquery()


def run_columns(run: MovedRun) -> dict[str, Any]:
    """The columns that a run is searched by."""
    fields = run.fields
    return {
        "key": key_of(run.id),
        "id": run.id.encode(),
        "actor": None if run.task else key_of(fields["actor"]),
        "name": fields["name"].encode(),
        "phase": fields["phase"],
        "created": fields["created"],
        "ended": fields["ended_at"],
        "project": fields["project"].encode() if "project" in fields else None,
        "session": key_of(fields["session"]) if "session" in fields else None,
        "tags": fields["tags"].encode() if "tags" in fields else None,
        **{amount: float(fields.get(amount, 0)) for amount in AMOUNTS},
        "sheds": fields.get("sheds_at"),
    }
