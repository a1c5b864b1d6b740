"""Finding runs in the history store, and adding up their usage. Every function blocks.

A row may be out of date, if its run is in Redis too or is being deleted. The callers, in
store/operations/searching.py, allow for that.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, func, select

from perdure_streams.history.database import Database
from perdure_streams.history.engines import at_one_moment
from perdure_streams.history.rows import DAY, Mark, key_of
from perdure_streams.history.tables import AMOUNTS, ANY_RUN, NOT_DONE, of_app, runs, tags, usage
from perdure_streams.protocol.constants import PHASE_DONE
from perdure_streams.protocol.search import Search

# Indexes are compared by how far back in time so many of their rows reach.
SAMPLE = 1000
KEYS_AT_ONCE = 1000

#: What an index finds: a condition on `runs`, or the key of a tag.
Term = ColumnElement[bool] | bytes


def _terms(search: Search) -> list[Term]:
    terms: list[Term] = [key_of(line) for line in search.tags]
    if search.session is not None:
        terms.append(runs.c.session == key_of(search.session))
    if search.phase not in (None, PHASE_DONE):
        terms.append((runs.c.phase == search.phase) & NOT_DONE)
    if search.project is not None:
        terms.append(runs.c.project == search.project.encode())
    if search.name is not None:
        terms.append(runs.c.name == search.name.encode())
    return terms or [ANY_RUN]


def _walk(app: int, term: Term, search: Search) -> Select[Any]:
    """When the runs of one index were created, newest first."""
    table, found = (tags, tags.c.tag == term) if isinstance(term, bytes) else (runs, term)
    created = table.c.created
    within = of_app(table, app), created >= search.since, created < search.until
    return select(created).where(found, *within).order_by(created.desc())


def _sparsest(connection: Connection, app: int, terms: list[Term], search: Search) -> Term:
    """SQLite has no statistics to choose an index by, and neither database has any of one tag."""
    if len(terms) == 1:
        return terms[0]
    samples = (_walk(app, term, search).offset(SAMPLE).limit(1) for term in terms)
    reach = connection.execute(select(*(each.scalar_subquery() for each in samples))).one()
    return terms[min(range(len(terms)), key=lambda at: reach[at] or 0)]


def _check(app: int, term: Term) -> ColumnElement[bool]:
    """A term as a test of a row, in a form for which no index of `runs` is taken."""
    if not isinstance(term, bytes):
        return term.is_(True)
    own = tags.alias().c
    row = own.tag == term, own.app == app, own.created == runs.c.created, own.run == runs.c.key
    # PostgreSQL would turn EXISTS into a join, and might start from this tag.
    return select(own.app).where(*row).scalar_subquery().is_not(None)


def newest(
    database: Database, marks: Sequence[Mark], search: Search, count: int
) -> list[tuple[int, str]]:
    """When each of the newest matches was created, and its id."""
    app, terms = database.attached.number, _terms(search)
    with database.reading(*marks) as connection:
        first = _sparsest(connection, app, terms, search)
        query = _walk(app, first, search).add_columns(runs.c.id)
        if isinstance(first, bytes):
            query = query.where(of_app(runs, app), runs.c.key == tags.c.run)
        query = query.where(*(_check(app, term) for term in terms if term is not first))
        if search.phase == PHASE_DONE:
            query = query.where(_check(app, runs.c.phase == PHASE_DONE))
        if prefix := search.id_prefix.encode():
            query = query.where(runs.c.id.between(prefix, prefix + b"\xff"))  # no UTF-8 has that
        rows = connection.execute(query.limit(count)).all()
    return [(created, run_id.decode()) for created, run_id in rows]


def spending(
    database: Database, marks: Sequence[Mark], search: Search, by: str, but: Collection[str]
) -> list[tuple[str | int, list[float]]]:
    """Amounts that add up to the usage of a project and period, `but` for that of these runs.

    Each follows its project, name or day.
    """
    app, keys = database.attached.number, list(map(key_of, but))
    found: list[tuple[str | int, list[float]]] = []
    with database.reading(*marks) as connection, at_one_moment(connection):
        for sign, query in _sums(app, search, by, keys):
            for group, *amounts in connection.execute(query):
                label = group if by == "day" else (group or b"").decode()
                found.append((label, [sign * amount for amount in amounts]))
    return found


def _sums(app: int, search: Search, by: str, but: list[bytes]) -> Iterator[tuple[int, Any]]:
    """Whole days come from their sums, and only the parts of a day at either end from the runs."""
    (term,) = _terms(search)
    assert not isinstance(term, bytes)
    created, since, until = runs.c.created, search.since, search.until

    def of_runs(*conditions: ColumnElement[bool]) -> Select[Any]:
        group = (created // DAY if by == "day" else runs.c[by]).label("label")
        sums = (func.sum(runs.c[amount]) for amount in AMOUNTS)
        return select(group, *sums).where(of_app(runs, app), *conditions).group_by("label")

    first, end = -(-since // DAY), until // DAY
    ends = [(since, until)]
    if first < end:
        ends = [(since, first * DAY), (end * DAY, until)]
        days = select(usage.c[by], *(func.sum(usage.c[amount]) for amount in AMOUNTS))
        days = days.where(usage.c.app == app, usage.c.day >= first, usage.c.day < end)
        if search.project is not None:
            days = days.where(usage.c.project == search.project.encode())
        yield 1, days.group_by(usage.c[by])
    for low, high in ends:
        if low < high:
            yield 1, of_runs(term, created >= low, created < high)
    counted = _check(app, term & (created >= since) & (created < until))
    for at in range(0, len(but), KEYS_AT_ONCE):
        yield -1, of_runs(runs.c.key.in_(but[at : at + KEYS_AT_ONCE]), counted)
