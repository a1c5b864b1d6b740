"""The ticks of a cron expression in a time zone, as milliseconds since the epoch."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from perdure_actors.public import ConfigError

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MINUTE = 60_000


class Cron:
    """A cron expression in a time zone, which says when a schedule is due."""

    def __init__(self, expression: str, tz: str) -> None:
        try:
            self._zone = ZoneInfo(tz)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise ConfigError(
                f'There is no time zone {tz!r}. Use an IANA name, like "Europe/Paris" or "UTC".'
            ) from None
        try:
            if not isinstance(expression, str):
                raise CronSimError("Not a string")
            fields = _ALIASES.get(expression.strip(), expression)
            parsed = CronSim(fields, datetime(2000, 1, 1, tzinfo=UTC))
            if next(parsed, None) is None:
                raise CronSimError("No date matches it")
        except CronSimError as error:
            raise ConfigError(
                f"{expression!r} is not a cron expression: {str(error).lower()}. Give minute, "
                'hour, day, month and weekday, like "30 9 * * MON-FRI", or seconds and then those.'
            ) from None
        # cronsim keeps a time of day to once a day across clock changes only without seconds.
        self._minutes = " ".join(fields.split()[-5:])
        self._seconds = sorted(parsed.seconds)

    def after(self, time: int) -> Iterator[int]:
        start = datetime.fromtimestamp((time - _MINUTE) // 1000, self._zone)
        for minute in CronSim(self._minutes, start):
            for second in self._seconds:
                # In an hour that repeats, the first of its two ticks may be behind us.
                if (tick := (int(minute.timestamp()) + second) * 1000) > time:
                    time = tick
                    yield tick

    def latest(self, since: int, until: int, most: int) -> list[int]:
        """The last `most` ticks from `since` to `until`, without walking through a long outage."""
        span = _MINUTE
        while True:
            start = max(until - span, since - 1)
            ticks = deque(takewhile(lambda tick: tick <= until, self.after(start)), most)
            if len(ticks) == most or start < since:
                return list(ticks)
            span *= 2
