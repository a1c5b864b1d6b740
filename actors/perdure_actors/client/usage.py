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
    store: Store, by: str, project: str | None, since: date | None, until: date | None
) -> dict[str | None, Usage]:
    """In the order of the keys. A day is like "2027-01-31", and no project is None."""
    if by not in get_args(Grouping):
        raise InvalidArguments(f'by is {by!r}. Use "project", "name" or "day".')
    search = Filter(project=project, since=since, until=until).search
    totals = await searching.spending(store, search, by) if project != "" else {}
    return {_key(label): Usage.of(amounts) for label, amounts in sorted(totals.items())}


def _key(label: str | int) -> str | None:
    if isinstance(label, int):
        return (EPOCH + timedelta(days=label)).date().isoformat()
    return label or None
