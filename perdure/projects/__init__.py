"""`app.projects`: each project's share of the fleet, its caps, and what it has spent."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal
from zoneinfo import ZoneInfo

from perdure.projects.erasing import Erased, erase
from perdure.projects.spending import Period, period_before
from perdure_actors.lowlevel import ProjectWriter, Reader, Registry, check_key, in_handler
from perdure_actors.public import Budget, InvalidArguments, Usage, step

LIGHTEST, HEAVIEST = 0.001, 1_000_000
# A fix in an error, for which an operator is shown a command.
GIVE_A_BUDGET = "Give it one with projects.set()"


@dataclass(frozen=True)
class Project:
    """A project's settings and spending, as `app.projects.get` gives them."""

    name: str
    weight: float
    concurrency: int | None
    #: For this period, with its top-ups.
    budget: Budget | None
    per: str
    tz: str
    on_spent: str
    #: In this period.
    spent: Usage
    period_ends: datetime


class Projects:
    """Its calls work in a handler too, where they are recorded."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def set(
        self,
        name: str,
        weight: float = 1,
        concurrency: int | None = None,
        budget: Budget | None = None,
        per: Literal["month", "day"] = "month",
        tz: str | ZoneInfo = "UTC",
        on_spent: Literal["wait", "raise"] = "wait",
    ) -> None:
        """Replace all of a project's settings. What it has spent, and its top-ups, stay."""
        if type(weight) not in (int, float) or not LIGHTEST <= weight <= HEAVIEST:
            raise InvalidArguments(
                f"weight is {weight!r}. Give a number from {LIGHTEST} to {HEAVIEST:,}."
            )
        if concurrency is not None and (type(concurrency) is not int or not 0 < concurrency < 1e9):
            raise InvalidArguments(f"concurrency is {concurrency!r}. Give 1 or more, or None.")
        if not isinstance(budget, Budget | None):
            raise InvalidArguments(f"budget is {budget!r}. Give a Budget(tokens=, cost=), or None.")
        if per not in ("month", "day"):
            raise InvalidArguments(f'per is {per!r}. Use "month" or "day".')
        if on_spent not in ("wait", "raise"):
            raise InvalidArguments(f'on_spent is {on_spent!r}. Use "wait" or "raise".')
        terms = {"per": per, "tz": _zone_name(tz), "on_spent": on_spent}
        await self._writer(name).set(budget, weight=weight, concurrency=concurrency, **terms)

    async def get(self, name: str) -> Project:
        """A project that has never been set has the defaults."""
        if in_handler():
            return await _get_step(_checked(name))
        return await _get(Reader.of(self._registry), _checked(name))

    async def top_up(self, name: str, tokens: int = 0, cost: float = 0.0) -> None:
        """Raise the project's budget for this period only. The runs that wait for it go on."""
        project = await self.get(name)
        if project.budget is None:
            raise InvalidArguments(f"The project {name} has no budget to top up. {GIVE_A_BUDGET}.")
        period = period_before(project.period_ends, project.per, project.tz)
        await self._writer(name).top_up(project.budget, period, tokens, cost)

    async def erase(self, name: str) -> Erased:
        """Remove all that the project has from both stores, and say what that was.

        Actors that others have used too stay. If the caller dies, a worker finishes the erase.
        """
        return await erase(self._registry, _checked(name))

    def _writer(self, name: str) -> ProjectWriter:
        return ProjectWriter(self._registry, _checked(name))


async def _get(reader: Reader, name: str, patient: bool = False) -> Project:
    record, now = await reader.project(name, patient)
    period = Period.of(record, now)
    terms = (period.budget, record.per, record.tz, record.on_spent)
    return Project(name, record.weight, record.concurrency, *terms, period.spent, period.ends)


@step(name="perdure.project")
async def _get_step(name: str) -> Project:
    return await _get(Reader.of(), name, patient=True)


def _checked(name: str) -> str:
    return check_key("The name of a project", name)


def _zone_name(tz: str | ZoneInfo) -> str:
    try:
        return ZoneInfo(tz.key if isinstance(tz, ZoneInfo) else tz).key
    except (LookupError, ValueError, TypeError, OSError):
        raise InvalidArguments(
            f'tz is {tz!r}, which is no time zone. Give a name, like "Europe/Paris".'
        ) from None
