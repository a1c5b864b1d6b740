"""When a system actor's history is trimmed.

Its messages and patches tell of other runs. Deleting a run cannot reach them, so they must not
outlast their use for long. Trimming takes a snapshot, which costs as much as the state is large.
"""

import time

from perdure_actors.api.system_actors import is_private
from perdure_actors.replay.actor_log import ActorLog
from perdure_streams.protocol.limits import MIB

# The pause between two snapshots is this long, and as long again for each MiB of the last one.
PAUSE_SECONDS = 1.0
# A private actor with a snapshot of up to this size makes no pause.
SMALL_BYTES = 64 * 1024


class Trimming:
    """The schedule of one activation of a system actor."""

    def __init__(self, address: str) -> None:
        self._private, self._last = is_private(address), time.monotonic()

    def is_due(self, actor_log: ActorLog) -> bool:
        if not actor_log.has_grown:
            return False
        size = actor_log.snapshot_size
        if self._private and size <= SMALL_BYTES and actor_log.next_mail() is None:
            return True
        return time.monotonic() - self._last > PAUSE_SECONDS * (1 + size / MIB)

    def done(self) -> None:
        self._last = time.monotonic()
