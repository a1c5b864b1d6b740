"""A project's spending and its budget, in the day or the month that it is now."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from perdure_actors.lowlevel import ProjectRecord
from perdure_actors.public import Budget, Usage


@dataclass(frozen=True)
class Period:
    """The day or the month that a project's budget is for."""

    spent: Usage
    #: With its top-ups.
    budget: Budget | None
    ends: datetime

    @classmethod
    def of(cls, record: ProjectRecord, milliseconds: int) -> "Period":
        now = record.local(milliseconds)
        name = _name(now, record.per)
        if record.per == "day":
            counted = record.day
            amounts = (record.day_in, record.day_out, record.day_cost)
            following = now.date() + timedelta(days=1)
        else:
            counted = record.month
            amounts = (record.month_in, record.month_out, record.month_cost)
            following = (now.date().replace(day=1) + timedelta(days=31)).replace(day=1)
        budget = None
        if record.has_ceiling:
            cost = None if record.cost is None else Usage.of((0, 0, record.cost)).cost
            budget = Budget(record.tokens, cost)
            if record.extra == name:
                budget = budget.raised(record.extra_tokens, record.extra_cost)
        # After a change of time zone, or of the clock, what has been counted may lie ahead.
        spent = Usage.of(amounts) if counted >= name else Usage()
        return cls(spent, budget, datetime.combine(following, time(), now.tzinfo))


def period_before(ends: datetime, per: str, tz: str) -> str:
    """The name of the period that ends at this time."""
    return _name(datetime.fromtimestamp(ends.timestamp() - 1, ZoneInfo(tz)), per)


def _name(local: datetime, per: str) -> str:
    return f"{local:%Y-%m-%d}" if per == "day" else f"{local:%Y-%m}"
