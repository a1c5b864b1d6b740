"""An idle worker's offers to take the next ready actor, which saves that actor's claim.

The lease comes as a notification or, failing that, with the next poll. It must be acted on only
once, so an offer keeps its number until it has been taken, and a lease counts only under the
current number.
"""

from collections.abc import Sequence

from perdure_streams.process import clock
from perdure_streams.protocol.commits import Commit

# A worker that dies, freezes or blocks can hold up one actor that comes this soon after its last
# run. A longer offer would save nothing, since so old a lease is confirmed before any step.
OFFER_MS = 250


class Handoffs:
    """Keeps count of the offers in each partition, so that each lease is taken once."""

    def __init__(self, partitions: int, queues: Sequence[str]) -> None:
        self.numbers = [1] * partitions
        self._queues = queues
        self._made: dict[int, float] = {}

    def make(self, partition: int, commit: Commit) -> None:
        self._made.setdefault(partition, clock.uptime())
        commit.offer(self.numbers[partition], OFFER_MS, self._queues)

    def close(self, partition: int) -> float:
        """Move on to the next number. Returns when this one was first offered."""
        self.numbers[partition] += 1
        return self._made.pop(partition, 0.0)
