"""The typed stubs of the operations that read projects' records."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo

from perdure_streams.store.admin.records import unpack_record
from perdure_streams.store.store import Store


@dataclass(frozen=True, slots=True)
class ProjectRecord:
    """A project's settings and spending. Costs are in billionths. projects.lua has the fields."""

    #: Rises with each change of the settings, each top-up, and each wake of the runs that wait.
    version: int = 0
    weight: float = 1
    concurrency: int | None = None
    #: Its ceiling for each period.
    tokens: int | None = None
    cost: int | None = None
    per: Literal["day", "month"] = "month"
    tz: str = "UTC"
    on_spent: Literal["wait", "raise"] = "wait"
    #: The latest day and month in which it has spent, as 2027-01-31 and 2027-01, and how much.
    day: str = ""
    day_in: int = 0
    day_out: int = 0
    day_cost: int = 0
    month: str = ""
    month_in: int = 0
    month_out: int = 0
    month_cost: int = 0
    #: The latest period for which it has been topped up, and by how much.
    extra: str = ""
    extra_tokens: int = 0
    extra_cost: int = 0

    @property
    def has_ceiling(self) -> bool:
        return self.tokens is not None or self.cost is not None

    def local(self, milliseconds: int) -> datetime:
        return datetime.fromtimestamp(milliseconds / 1000, ZoneInfo(self.tz))


UNSET = ProjectRecord()


async def project_record(store: Store, name: str, patient: bool = False) -> ProjectRecord:
    packed = await store.request(store.partition_of(name), "project", name, patient=patient)
    if not packed:
        return UNSET
    stored = unpack_record(packed)
    return ProjectRecord(**{name: stored[name] for name in stored.keys() & ProjectRecord.__slots__})


async def project_names(store: Store) -> list[str]:
    """Those that have been given settings."""
    return [name.decode() for name in await store.request(0, "project_names")]
