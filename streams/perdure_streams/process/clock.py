"""The real clocks, for perdure's own code.

A worker diverts the functions of `time`, so that handlers get their run's clock. These go straight
to the functions' own code, which is several times quicker.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any


def original(function: Any) -> Callable[..., Any]:
    """A way to call the function's own code, whether or not it is ever diverted."""
    call: Callable[..., Any] = type(function).__mro__[-2].__call__.__get__(function)
    return call


# On macOS it is CLOCK_MONOTONIC that goes on during sleep, and `time.monotonic` uses another.
if sys.platform == "linux":
    _SINCE_BOOT = time.CLOCK_BOOTTIME
else:
    _SINCE_BOOT = time.CLOCK_MONOTONIC

monotonic: Callable[[], float] = original(time.monotonic)
#: Seconds since the machine started. It counts the time asleep, so a lease's age is measured on it.
uptime: Callable[[], float] = partial(original(time.clock_gettime), _SINCE_BOOT)
