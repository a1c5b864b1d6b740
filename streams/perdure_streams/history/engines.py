"""From a history store's URL to an engine whose commits are durable."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from perdure_streams.errors import ConfigError

CONNECTIONS = 4
CONNECT_SECONDS = 5
# For how long a transaction may keep others waiting.
LOCK_SECONDS = 20
_FORMS = "Use postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:///PATH."
# A failure to connect has no error code. A refusal in another language counts as an outage.
_REFUSAL = re.compile(
    r'(database|role) ".*" does not exist|authentication failed|no password supplied'
    r"|no pg_hba.conf entry|permission denied for|file is not a database"
)


def is_refusal(cause: str) -> bool:
    """Whether a driver's message tells of a wrong URL or missing rights, and not of an outage."""
    return _REFUSAL.search(cause) is not None


def engine_for(url: str) -> Engine:
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise ConfigError(f"The history store's URL cannot be read. {_FORMS}") from None
    backend = parsed.get_backend_name()
    if backend == "sqlite":
        return _sqlite(parsed)
    if backend in ("postgresql", "postgres"):
        return _postgresql(parsed)
    raise ConfigError(f"The history store cannot be a {backend} database. {_FORMS}")


def _sqlite(url: URL) -> Engine:
    if url.database in (None, "", ":memory:"):
        raise ConfigError(
            f"The history store cannot be in memory, where it would be lost. {_FORMS}"
        )
    path = Path(url.database or "").absolute()
    if not path.parent.is_dir():
        raise ConfigError(f"The history store's folder, {path.parent}, does not exist. Make it.")
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_SECONDS},
        pool_size=CONNECTIONS,
    )
    # Many rows go in one statement. The driver gives up the GIL for each statement, and beside a
    # busy event loop it waits far longer to get that back than the statement takes.
    engine.dialect.use_insertmanyvalues_wo_returning = True

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        os.chmod(path, 0o600)  # its journal gets the same mode
        for setting in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
            connection.execute(f"PRAGMA {setting}")

    return engine


def _postgresql(url: URL) -> Engine:
    url = url.set(drivername="postgresql+psycopg")
    url = url.update_query_dict({"connect_timeout": str(CONNECT_SECONDS), **url.query})
    try:
        return create_engine(url, pool_size=CONNECTIONS)
    except ImportError:
        raise ConfigError(
            "A PostgreSQL history store needs its driver. Install perdure's extra `postgres`."
        ) from None


def begin_writing(connection: Connection) -> None:
    """Call this first in a transaction that writes."""
    if connection.dialect.name == "postgresql":
        # A mover that freezes while it holds its partition's row must not stop the others for good.
        connection.exec_driver_sql(
            "SELECT set_config('synchronous_commit', 'on', true), "
            f"set_config('idle_in_transaction_session_timeout', '{LOCK_SECONDS}s', true)"
        )


def begin_setting_up(connection: Connection) -> None:
    """Lets one process at a time make the tables, until its transaction ends."""
    begin_writing(connection)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('perdure_apps'))")
    else:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


@contextmanager
def at_one_moment(connection: Connection) -> Iterator[None]:
    """Has the queries of a connection that only reads all see the same rows."""
    postgresql = connection.dialect.name == "postgresql"
    connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ" if postgresql else "BEGIN")
    try:
        yield
    finally:
        connection.exec_driver_sql("ROLLBACK")


def forget_deleted(engine: Engine) -> None:
    """SQLite's journal still has the pages as they were before a delete."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
