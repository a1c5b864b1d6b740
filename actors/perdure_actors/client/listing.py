"""Finding runs and actors, in Redis and in the history store."""

import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any

from perdure_actors.api.run import Run
from perdure_actors.client.client import Client
from perdure_actors.client.queries import status_of
from perdure_actors.model.status import Phase, Status
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol.ids import actor_address, check_key, home, split_address
from perdure_streams.protocol.search import END_OF_TIME, Search
from perdure_streams.protocol.tags import check_tags, tag_lines
from perdure_streams.store.admin.scanning import actor_addresses
from perdure_streams.store.operations import reading, searching
from perdure_streams.store.operations.searching import FIRST_PAGE
from perdure_streams.store.store import Store

#: The filters that a field of a run's record has to equal.
EXACT = ("phase", "name", "parent", "project", "session")
EPOCH = datetime.fromtimestamp(0, UTC)


def _microsecond(what: str, when: date | None, default: int) -> int:
    """A datetime with no zone is in local time, as it is to the standard library."""
    if when is None:
        return default
    if not isinstance(when, date):
        raise InvalidArguments(f"{what} is {when!r}. Give a datetime or a date.")
    if not isinstance(when, datetime):
        when = datetime.combine(when, time(), UTC)
    elif when.utcoffset() is None:
        # The system cannot look up the local time of every year, and no run has such a one.
        when = min(max(when, datetime(1971, 1, 1)), datetime(3000, 1, 1)).astimezone()
    return min(max((when - EPOCH) // timedelta(microseconds=1), 0), END_OF_TIME)


@dataclass(frozen=True)
class Filter:
    """Which runs to list. None matches any."""

    phase: str | None = None
    name: str | None = None
    parent: str | None = None
    project: str | None = None
    session: str | None = None
    tags: Mapping[str, str] | None = None
    since: date | None = None
    until: date | None = None

    def __post_init__(self) -> None:
        if self.phase is not None and self.phase not in list(Phase):
            raise InvalidArguments(f"There is no phase {self.phase!r}. Use {', '.join(Phase)}.")
        for name in EXACT:
            if (value := getattr(self, name)) not in (None, ""):
                check_key(f"The filter {name}", value, sys.maxsize)
        self.search  # noqa: B018 - it refuses bad tags and times

    @cached_property
    def search(self) -> Search:
        """All of it but the parent, which is found through its own list of children."""
        return Search(
            self.phase and str(self.phase),
            self.name,
            self.project,
            self.session,
            () if self.tags is None else tag_lines(check_tags(self.tags)),
            _microsecond("since", self.since, 0),
            _microsecond("until", self.until, END_OF_TIME),
        )

    def matches(self, run: reading.RunRecord) -> bool:
        search = self.search
        return (
            all(getattr(self, name) in (None, getattr(run, name)) for name in EXACT)
            and search.since <= run.created < search.until
            and set(search.tags) <= set(run.tags.split("\n"))
            and not run.is_tombstone
        )


async def _by_parent(store: Store, where: Filter) -> bool:
    """Whether to go through the parent's children, or else through the other indexes."""
    if where.parent is None or (where.phase is None and where.name is None):
        return where.parent is not None
    if (children := await searching.child_count(store, where.parent)) is None:
        return where.search.may_be_cold  # unfinished runs are found without the history store
    alike = (
        count.runs
        for (name, phase), count in (await reading.counts(store)).items()
        if where.name in (None, name) and where.phase in (None, phase)
    )
    return children <= sum(alike)


async def candidates(
    store: Store, where: Filter, before: int = END_OF_TIME
) -> AsyncGenerator[tuple[int, Status | None]]:
    """The place of each run that is looked at, newest first, and its status if it matches."""
    search = where.search
    if by_parent := await _by_parent(store, where):
        pages = searching.children(store, where.parent or "", before)
    else:
        pages = searching.candidates(store, search._replace(until=min(before, search.until)))
    async for rows in pages:
        for at in range(0, len(rows), FIRST_PAGE):
            some = rows[at : at + FIRST_PAGE]
            records = await reading.run_records(store, [id for _, id in some], search.may_be_cold)
            for place, run_id in some:
                record = records.get(run_id)
                # A deleted run's row may linger, while a newer run has its id.
                if record and (by_parent or record.created == place) and where.matches(record):
                    yield place, status_of(record, store.vault)
                else:
                    yield place, None


async def statuses(
    store: Store, where: Filter, before: int = END_OF_TIME
) -> AsyncGenerator[tuple[int, Status]]:
    """Matches, newest first, without their children. Pass a match's number as `before` to go on."""
    async with aclosing(candidates(store, where, before)) as each:
        async for place, status in each:
            if status is not None:
                yield place, status


async def listed_runs(client: Client, where: Filter) -> AsyncGenerator[Run[Any]]:
    async for _, status in statuses(client.store, where):
        yield Run(status.id, client.registry, client.registry.find(status.name))


async def actor_keys(
    store: Store, type_name: str, prefix: str, project: str | None
) -> AsyncGenerator[str]:
    """In order. An actor that has moved still has a record in Redis, which is all that it takes."""
    start = actor_address(type_name, prefix)
    if project is None:
        found = {address async for address in actor_addresses(store, start)}
    else:
        found = await _actors_of_project(store, Filter(project=project), start)
    for key in sorted(split_address(address)[1] for address in found):
        yield key


async def _actors_of_project(store: Store, where: Filter, start: str) -> set[str]:
    """The id of a message starts with its actor's address, so one record of each actor is read."""
    found = set[str]()
    async for rows in searching.candidates(store, where.search._replace(id_prefix=start)):
        ids = {run_id for _, run_id in rows if run_id.startswith(start)}
        while samples := {home(run_id): run_id for run_id in ids if home(run_id) not in found}:
            records = (await reading.run_records(store, list(samples.values()))).values()
            found.update(r.actor for r in records if r.actor.startswith(start) and where.matches(r))
            ids.difference_update(samples.values())
    return found
