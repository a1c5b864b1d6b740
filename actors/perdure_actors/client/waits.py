"""What a suspended run is waiting for.

Records show that a wait began, but not that the handler gave it up or took its signal. Replay
knows, so the run is given a dry run.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from perdure_actors.client.client import Client
from perdure_actors.client.dry_run import DryRun
from perdure_actors.replay.journal import CALL, HOLD, RELEASE, TELL, WATCH
from perdure_streams.errors import PerdureError
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.commands import reply_key, reply_run
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import split_address


@dataclass(frozen=True)
class Wait:
    """One call that can wake a run. A timer or a signal has neither `run` nor `holds`."""

    waiter: str
    key: str
    #: The id of the run whose end it waits for.
    run: str | None = None
    #: The type and key of the system actor whose answer to a `hold` it waits for.
    holds: tuple[str, str] | None = None

    def has(self, ticket: str) -> bool:
        """Whether this is the call that sent the ticket."""
        return (reply_run(ticket), reply_key(ticket)) == (self.waiter, self.key)


class Suspended:
    """The run whose turn it is in an actor, as of one entry."""

    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run, self._journal = dry_run, dry_run.journal

    @classmethod
    async def read(cls, client: Client, address: str, run_id: str) -> Self | None:
        run = await DryRun.of_current(client, address)
        return cls(run) if run and run.mail.run == run_id and run.journal.start else None

    def gave_up(self, ticket: str) -> bool:
        """Whether it has left the block of the hold with this ticket, or the wait for it."""
        return self._left(reply_key(ticket))

    def _left(self, key: str) -> bool:
        return f"{RELEASE}{key}.1" in self._journal.issued

    def unanswered(self) -> list[Wait]:
        """All that it may be waiting for. This needs no replay."""
        return [
            _wait(entry)
            for key, entry in self._journal.issued.items()
            if _can_wake(entry) and key not in self._journal.outcomes and not self._left(key)
        ]

    async def waits(self) -> list[Wait]:
        """Every call that can wake it. Empty if it may have something to get on with."""
        with suppress(PerdureError):  # this worker's code cannot load the run
            if (waits := (await self._dry_run.play()).waits) is not None:
                return list(map(_wait, waits))
        # Without its code, an answer is known to have been taken only if it has written since.
        journal = self._journal
        unread = any(entry.seq > journal.last_own for entry in journal.outcomes.values())
        return [] if unread else self.unanswered()


def _wait(entry: Entry) -> Wait:
    if isinstance(entry, kinds.Ask) and entry.verb in (CALL, WATCH):
        return Wait(entry.run, entry.key, run=entry.subject)
    if isinstance(entry, kinds.Ask) and entry.verb == HOLD:
        return Wait(entry.run, entry.key, holds=split_address(entry.subject))
    return Wait(entry.run, entry.key)


def _can_wake(entry: Entry) -> bool:
    if isinstance(entry, kinds.Ask):
        return entry.verb != TELL
    return isinstance(entry, kinds.Timer) or (
        isinstance(entry, kinds.Mark) and entry.value == "wait"
    )
