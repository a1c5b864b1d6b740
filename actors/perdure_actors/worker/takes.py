"""Answering a handler's takes: choosing the messages that it may have from its actor's mailbox."""

from collections.abc import Iterator
from itertools import islice, takewhile

from perdure_actors.replay.execution import Execution
from perdure_actors.worker.committer import Committer
from perdure_streams.errors import Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import CARRIED_CEILINGS
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.limits import MIB, TAKEN_MESSAGES

# The server copies what is taken, and does nothing else meanwhile.
TAKE_BYTES = 4 * MIB
_ALIKE = ("project", "session", "queue")


class Takes:
    """Serves one execution's takes, one at a time."""

    def __init__(self, committer: Committer, execution: Execution) -> None:
        self._committer, self._execution = committer, execution
        self._asked = ""
        self._listening = False

    @property
    def in_flight(self) -> bool:
        """Whether the server may be taking messages, which must then get no turn of their own."""
        return bool(self._asked) and self._asked not in self._execution.replay.journal.outcomes

    @property
    def has_work(self) -> bool:
        inbox, committer = self._execution.context.inbox, self._committer
        has_mail = committer.has_unread_mail or committer.actor_log.next_mail() is not None
        return self.in_flight or (has_mail and inbox is not None and bool(inbox.wanted))

    def serve(self) -> None:
        inbox, committer = self._execution.context.inbox, self._committer
        journal = self._execution.replay.journal
        assert inbox is not None
        inbox.wanted[:] = [take for take in inbox.wanted if not take.call.cancelled]
        if self.in_flight or not inbox.wanted or self._execution.done:
            return
        is_empty = committer.actor_log.next_mail() is None
        if is_empty and committer.has_unread_mail:
            return
        # A run that is being cancelled leaves the mailbox to those after it.
        room = 0 if journal.cancelled else TAKEN_MESSAGES - len(journal.taken)
        may_wait = is_empty and room > 0 and inbox.given == len(journal.taken)
        take = next((take for take in inbox.wanted if not (take.patient and may_wait)), None)
        if take is not None:
            inbox.wanted.remove(take)
            offered = islice(self._next_alike(), max(min(room, take.total - len(journal.taken)), 0))
            committer.commit.take(self._execution.info.id, take.call.key, [*offered])
            self._asked, self._listening = take.call.key, False
        elif not self._listening:
            committer.commit.listen()
            self._listening = True

    def _next_alike(self) -> Iterator[tuple[str, bytes]]:
        actor_log, size = self._committer.actor_log, 0
        waiting = (mail for mail in actor_log.mailbox if mail.seq not in actor_log.ended)
        for mail in takewhile(self._is_alike, waiting):
            yield mail.run, mail.payload if mail.seq <= self._committer.cold_through else b""
            if (size := size + len(mail.payload)) >= TAKE_BYTES:
                return

    def _is_alike(self, mail: Entry) -> bool:
        info = self._execution.info
        if type(mail) is not kinds.Message or mail.name != info.name:
            return False
        options = mail.options or {}
        ceilings = options.get(CARRIED_CEILINGS)
        if "timeout" in options or ceilings not in (None, info.options.get(CARRIED_CEILINGS)):
            return False
        try:
            self._execution.definition.signature.load(info.vault.open(mail.payload))
        except Unreadable:  # its own turn will say so
            return False
        return all(options.get(name) == info.options.get(name) for name in _ALIKE)
