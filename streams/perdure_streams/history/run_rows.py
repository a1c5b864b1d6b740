"""Adding and removing the rows of runs, along with their tags and their share of the usage."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, bindparam, delete, insert
from sqlalchemy.dialects import postgresql, sqlite

from perdure_streams.history.rows import DAY, key_of
from perdure_streams.history.tables import AMOUNTS, of_app, runs, tags, usage

_SUMS = ("runs", *AMOUNTS)
_DERIVED_FROM = [runs.c[name] for name in ("key", "created", "project", "name", "tags", *AMOUNTS)]


def _at_key(table: Table) -> list[ColumnElement[bool]]:
    return [column == bindparam(column.name) for column in table.primary_key]


class RunRows:
    """The changes of one transaction, which must end with `write_usage`."""

    def __init__(self, connection: Connection, app: int) -> None:
        self._connection, self._app = connection, app
        #: By day, project and name: what to add to each of `_SUMS`.
        self._changes: dict[tuple[int, bytes, bytes], list[float]] = {}

    def put(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Add whole rows of `runs`, in place of any with the same keys."""
        self.remove([row["key"] for row in rows])
        if rows:
            self._connection.execute(insert(runs), rows)
        if tag_rows := self._note(rows, 1):
            self._connection.execute(insert(tags), tag_rows)

    def remove(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        of_keys = delete(runs).where(of_app(runs, self._app), runs.c.key.in_(keys))
        gone = self._connection.execute(of_keys.returning(*_DERIVED_FROM)).mappings().all()
        if tag_rows := self._note(gone, -1):
            self._connection.execute(delete(tags).where(*_at_key(tags)), tag_rows)

    def _note(self, rows: Sequence[Mapping[Any, Any]], sign: int) -> list[dict[str, Any]]:
        """Count their usage in or out, and return the rows of their tags."""
        tag_rows: list[dict[str, Any]] = []
        for row in rows:
            if any(amounts := [row[amount] for amount in AMOUNTS]):
                group = row["created"] // DAY, row["project"] or b"", row["name"]
                sums = self._changes.setdefault(group, [0] * len(_SUMS))
                for at, amount in enumerate((1, *amounts)):
                    sums[at] += sign * amount
            if row["tags"]:
                of_run = {"app": self._app, "created": row["created"], "run": row["key"]}
                lines = set(row["tags"].decode().split("\n"))
                tag_rows += (of_run | {"tag": key_of(line)} for line in lines)
        return tag_rows

    def write_usage(self) -> None:
        """All partitions share these rows, so each locks them last, and in the same order."""
        rows: list[dict[str, Any]] = [
            {"app": self._app, "day": day, "project": project, "name": name}
            | dict(zip(_SUMS, sums, strict=True))
            for (day, project, name), sums in sorted(self._changes.items())
            if any(sums)
        ]
        self._changes.clear()
        if not rows:
            return
        dialect = postgresql if self._connection.dialect.name == "postgresql" else sqlite
        adding = dialect.insert(usage)
        added = {name: usage.c[name] + adding.excluded[name] for name in _SUMS}
        self._connection.execute(
            adding.on_conflict_do_update(index_elements=usage.primary_key, set_=added), rows
        )
        if fewer := [row for row in rows if row["runs"] < 0]:
            self._connection.execute(delete(usage).where(*_at_key(usage), usage.c.runs == 0), fewer)
