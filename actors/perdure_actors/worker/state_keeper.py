"""An actor's state between its turns: loading it, undoing what a failure kept, and snapshots."""

from contextlib import suppress

from perdure_actors.api.system_actors import is_system_actor, system_type
from perdure_actors.model.definitions import Definition
from perdure_actors.replay.journal import Journal
from perdure_actors.replay.live_state import LiveState
from perdure_actors.worker.committer import Committer
from perdure_actors.worker.interfaces import Host
from perdure_actors.worker.trimming import Trimming
from perdure_streams.errors import Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import split_address


class StateKeeper:
    """Has one activation's live state. Call it only while no run has its turn."""

    __slots__ = ("_committer", "_is_task", "_worker", "compact", "live", "trimming")

    def __init__(self, worker: Host, committer: Committer, is_task: bool) -> None:
        self._worker, self._committer, self._is_task = worker, committer, is_task
        self.live: LiveState | None = None
        #: Whether its history is trimmed as it goes.
        self.compact = is_system_actor(committer.address)
        self.trimming = Trimming(committer.address) if self.compact else None

    @property
    def is_forgettable(self) -> bool:
        """Whether it is a system actor with nothing to remember."""
        if not self.compact:
            return False
        live_state = self.live
        # It may have been taken over after its last turn.
        if live_state is None and (kind := system_type(self._committer.address)):
            with suppress(Unreadable):
                stored = self._committer.actor_log.copy_state()
                live_state = LiveState(kind, "", self._worker.store.vault, *stored)
        return live_state is not None and live_state.is_blank

    def is_stale(self, mail: Entry, journal: Journal, definition: Definition) -> bool:
        """Whether a run that was ahead of this resume in the mailbox has changed the state.

        A migration does so too, for a run whose kept changes would have to be undone.
        """
        return journal.start is not None and (
            journal.start.seq < mail.seq < self._committer.actor_log.changed_at
            or (journal.undo is not None and not self._can_undo(journal.undo, definition))
        )

    def _can_undo(self, undo: kinds.Undo, definition: Definition) -> bool:
        """The run's end, which has the changes, is the entry after this one."""
        same_version = definition.actor is not None and definition.actor.version == undo.version
        return same_version and self._committer.actor_log.changed_at <= undo.seq + 1

    def prepare(self, mail: Entry, definition: Definition, journal: Journal) -> bool:
        """Get ready for a turn. Returns whether it has written something that the turn rests on."""
        committer, wrote = self._committer, False
        actor_log, vault = committer.actor_log, self._worker.store.vault
        if definition.actor is not None and self.live is None:
            key = split_address(committer.address)[1]
            self.live = LiveState(definition.actor, key, vault, *actor_log.take_state())
            # Defaults and migrations may differ from one load to the next, so they are stored
            # before anything depends on them, unless the run has built on the old state already.
            if "commit.1" not in journal.outcomes and (patch := self.live.patch()):
                committer.commit.append(kinds.State(mail.run, patch=patch))
                wrote = True
        if journal.undo is not None and self.live is not None:
            commit = committer.commit
            if self._can_undo(journal.undo, definition):
                undone = kinds.State(mail.run, patch=self.live.undo(journal.undo.payload))
                commit.kept(mail.run, commit.append(undone))
            commit.append(kinds.Undo(mail.run))
            wrote = True
        return wrote

    def trim_before_release(self) -> None:
        """Nobody may hold a system actor again for long, so its history goes now."""
        if self.trimming and self._committer.actor_log.has_grown:
            with suppress(Unreadable):  # its next message finds that out, and parks it
                self.snapshot()

    def snapshot(self) -> bool:
        """Returns False if it has to wait for what is uncommitted."""
        committer, actor_log, live_state = (
            self._committer,
            self._committer.actor_log,
            self.live,
        )
        # A system actor may have been taken over with nothing left to do but this.
        if not self._is_task and (live_state.adrift if live_state else not self.trimming):
            return True
        if not committer.settled:
            return False
        mail = actor_log.next_mail()
        # A task has no state: its snapshot serves only to leave earlier generations behind.
        if self._is_task and (
            mail is None or not isinstance(mail, kinds.Continue) or actor_log.has_begun(mail.run)
        ):
            return True
        if self.trimming:
            self.trimming.done()
        if live_state:
            state, version = live_state.stored, live_state.kind.version
        else:
            state, version = ({}, 0) if self._is_task else actor_log.copy_state()
        trim = actor_log.oldest_needed - 1 if self.compact else 0
        if trim and self._is_task and isinstance(mail, kinds.Continue):
            trim = min([trim, mail.seen, *(seq - 1 for seq in mail.unread.values())])
        snapshot = actor_log.snapshot(state, version, alone=self.compact or self._is_task)
        if len(snapshot) < self._worker.refused_snapshot:
            committer.commit.snapshot(actor_log.seen, snapshot, trim, actor_log.oldest_needed)
        return True
