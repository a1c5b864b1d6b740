"""Durations, as seconds or `timedelta`."""

import math
from datetime import timedelta

from perdure_streams.errors import ConfigError

Duration = float | timedelta

# Keeps every deadline within the 13 digits that a time in milliseconds has.
LONGEST = 100 * 365 * 86400.0


def seconds(duration: Duration, what: str, *, positive: bool = False) -> float:
    """A number of seconds or a `timedelta`, checked, in seconds. An error names `what`."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ConfigError(f"{what} is {duration!r}. Give a number of seconds or a timedelta.")
    if not (value > 0 if positive else value >= 0):  # NaN is neither
        raise ConfigError(
            f"{what} is {duration!r}. It must be {'over 0' if positive else '0 or more'}."
        )
    return float(min(value, LONGEST))


def milliseconds(value: float) -> int:
    """Rounded up, but not for the noise in a float."""
    return math.ceil(round(min(value, LONGEST) * 1000, 2))
