"""A search for runs, which both Redis and the history store answer."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure_streams.protocol import constants

#: Later than any run, in microseconds.
END_OF_TIME = 2**53


class Search(NamedTuple):
    """What the indexes are asked for. None matches any."""

    phase: str | None = None
    name: str | None = None
    project: str | None = None
    session: str | None = None
    #: Each as `name=value`.
    tags: Sequence[str] = ()
    #: Runs are created at or after the one microsecond, and before the other.
    since: int = 0
    until: int = END_OF_TIME
    id_prefix: str = ""

    @property
    def may_be_cold(self) -> bool:
        return self.phase in (None, *constants.FINISHED_PHASES)
