"""Adding up what runs have spent."""

from datetime import date, timedelta
from typing import Literal, get_args

from perdure_actors.client.listing import EPOCH, Filter
from perdure_actors.model.status import Usage
from perdure_streams.errors import InvalidArguments
from perdure_streams.store.operations import searching
from perdure_streams.store.store import Store

Grouping = Literal["project", "name", "day"]


async def usage_by(
    store: Store, *groupings: str, project: str | None, since: date | None, until: date | None
) -> list[dict[str | None, Usage]]:
    """For each grouping, from one reading of the runs, the totals in the order of their keys.

    A day is like "2027-01-31", and no project is None.
    """
    for by in groupings:
        if by not in get_args(Grouping):
            raise InvalidArguments(f'by is {by!r}. Use "project", "name" or "day".')
    search = Filter(project=project, since=since, until=until).search
    if project == "":
        return [{} for _ in groupings]
    return [
        {_key(label): Usage.of(amounts) for label, amounts in sorted(totals.items())}
        for totals in await searching.spending(store, search, *groupings)
    ]


def _key(label: str | int) -> str | None:
    if isinstance(label, int):
        return (EPOCH + timedelta(days=label)).date().isoformat()
    return label or None
