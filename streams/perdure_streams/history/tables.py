"""The history store's tables. docs/format.md describes them.

Text that users give is stored as UTF-8 bytes, since PostgreSQL's text cannot hold every string.
"""

from typing import Any

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, MetaData, Table, Text

from perdure_streams.history.rows import MovedRun, key_of

metadata = MetaData()

apps = Table(
    "perdure_apps",
    metadata,
    Column("number", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("id", Text, nullable=False),  # the app's id in Redis
    Column("store", Text, nullable=False),  # this store's id, which Redis records
    Column("format", Integer, nullable=False),
)

turns = Table(
    "perdure_turns",
    metadata,
    Column("store", Text, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("turn", BigInteger, nullable=False),
)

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

runs = Table(
    "perdure_runs",
    metadata,
    Column("app", Integer, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    Column("id", LargeBinary, nullable=False),
    Column("actor", LargeBinary),  # for a message
    Column("partition", Integer, nullable=False),
    Column("name", Text, nullable=False),
    Column("phase", Text, nullable=False),
    Column("created", BigInteger, nullable=False),
    Column("ended", BigInteger, nullable=False),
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


def run_columns(run: MovedRun) -> dict[str, Any]:
    """The columns that a run is searched by."""
    fields = run.fields
    return {
        "key": key_of(run.id),
        "id": run.id.encode(),
        "actor": None if run.task else key_of(fields["actor"]),
        "name": fields["name"],
        "phase": fields["phase"],
        "created": fields["created"],
        "ended": fields["ended_at"],
    }
