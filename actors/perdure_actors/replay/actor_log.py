"""The fold of an actor's stream: its state, its mailbox, and the records of unfinished runs.

A snapshot stands for every entry up to the actor's `base`. It is a sealed list of:

1. the state;
2. its version;
3. the number after which mail is still to be read from the stream;
4. the numbers of later mail whose runs have ended;
5. the last number that changed the state;
6. the entries of unfinished runs, such as signals that came before their turn. Except for a task or
   a system actor, those lack their payloads, which are read from the stream;
7. the stretches of the stream, as `[first, last]`, that hold the waiting mail;
8. what the owner remembers of the transcript, as `[base, its time, next number, each recent
   sequence's number and digests]`, or nil. Format 1 has none.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from perdure_actors.arguments.transcript import Transcript
from perdure_actors.model.empties import EMPTY_LIST, EMPTY_SET
from perdure_actors.replay.journal import Journal, outlasts
from perdure_actors.state.patches import apply_patch
from perdure_streams.codec.flatten import clone
from perdure_streams.errors import Unreadable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry, Patch, damaged
from perdure_streams.protocol.limits import MIB
from perdure_streams.vault import MOST_SEALED_BYTES, Vault, is_sealed, opened_size

MAILBOX_ENTRIES = 1024
MAILBOX_BYTES = 16 * MIB
ENTRY_BYTES = 128  # what an entry costs to load, besides its payload
SNAPSHOT_BYTES = 16 * 1024
STRETCH_GAP = 256  # to read through fewer entries than this is cheaper than to skip them

_MAIL = frozenset(kinds.MAIL)
# These need only be filed under their run.
_COMMONEST = frozenset({kinds.Step, kinds.Start, kinds.Ask, kinds.Reply})
_NOT_RECORDS = frozenset({kinds.Resume, kinds.Delayed, kinds.Takeover})


class ActorLog:
    """What an owner or a reader keeps of an actor's stream, as it reads it in order."""

    __slots__ = (
        "_last_turn", "_mail_bytes", "_patches", "_state", "_streamed", "_transcript", "_unread",
        "_vault", "_version", "_weight", "cancels", "changed_at", "ended", "mail_through",
        "mailbox", "overtaken", "records", "seen", "snapshot_size", "taken",
    )  # fmt: skip

    def __init__(self, vault: Vault, base: int, snapshot: bytes) -> None:
        self._vault = vault
        #: Everything up to here has been folded in, apart from mail beyond `mail_through`.
        self.seen = base
        self.mailbox: deque[Entry] = deque()
        self.mail_through = base
        # The first and last number of each stretch beyond that which may hold mail. The records of
        # a backlog's runs all follow it, and would otherwise be searched for more at every load.
        self._unread: deque[list[int]] = deque()
        self._mail_bytes = 0
        #: The last mail to have left the mailbox, and later mail that must be passed over.
        self.taken = self._last_turn = 0
        self.ended: set[int] = EMPTY_SET
        self.records: dict[str, list[Entry]] = {}
        self.cancels: list[kinds.Cancel] = EMPTY_LIST
        #: Whether a run that the owner had taken was ended from outside.
        self.overtaken = False
        #: The last entry with which a finished run changed the state.
        self.changed_at = 0
        self._streamed: set[str] = EMPTY_SET
        self._transcript: Transcript | None = None
        self._state: dict[str, Any] = {}
        self._version = 0
        self._patches: list[Patch] | None = []
        self._weight, self.snapshot_size = 0, opened_size(snapshot)
        if snapshot:
            self._restore(snapshot)
        elif base:
            raise Unreadable(
                "The snapshot of this actor is missing. Restore it from a backup, or delete it."
            )

    def extend(self, entries: list[Entry], through: int, skips_mail: bool = False) -> None:
        """Fold in the entries up to `through`. With `skips_mail`, those left out may be mail."""
        for entry in entries:
            seq = entry.seq
            if seq != self.seen + 1:
                if seq <= self.seen:
                    continue
                self._pass_over(seq - 1, skips_mail)
            kind = type(entry)
            if kind in _MAIL:
                if seq != self.mail_through + 1 or not self._collect(entry):
                    _cover(self._unread, seq, seq)
            elif seq == self.mail_through + 1:
                self.mail_through = seq
            self._weight += len(entry.payload) + ENTRY_BYTES
            if kind in _COMMONEST:
                self.records.setdefault(entry.run, []).append(entry)
            elif kind is not kinds.Message:
                try:
                    self._fold(entry)
                except (TypeError, ValueError, LookupError) as error:
                    raise damaged(seq) from error
            self.seen = seq
        if through > self.seen:
            self._pass_over(through, skips_mail)

    @property
    def transcript(self) -> Transcript:
        if self._transcript is None:
            self._transcript = Transcript()
        return self._transcript

    def _pass_over(self, through: int, may_be_mail: bool) -> None:
        if may_be_mail:
            _cover(self._unread, self.seen + 1, through)
        elif self.mail_through == self.seen:
            self.mail_through = through
        self.seen = through

    @property
    def refill_through(self) -> int:
        return self._unread[0][1] if self._unread else self.seen

    def refill(self, entries: list[Entry], through: int) -> None:
        """Take more mail from a plain read of what follows `mail_through`."""
        for entry in entries:
            if entry.seq > self.seen or not self._collect(entry):
                break
        else:
            self.mail_through = max(self.mail_through, min(through, self.seen))
        unread = self._unread
        while unread and unread[0][1] <= self.mail_through:
            unread.popleft()
        self.mail_through = max(self.mail_through, unread[0][0] - 1) if unread else self.seen

    def _collect(self, entry: Entry) -> bool:
        if entry.seq <= self.mail_through:
            return True
        if type(entry) in _MAIL:
            if len(self.mailbox) >= MAILBOX_ENTRIES or self._mail_bytes > MAILBOX_BYTES:
                return False
            self.mailbox.append(entry)
            self._mail_bytes += len(entry.payload)
        self.mail_through = entry.seq
        return True

    @property
    def mailbox_is_low(self) -> bool:
        return len(self.mailbox) < MAILBOX_ENTRIES // 2 and self._mail_bytes < MAILBOX_BYTES // 2

    def next_mail(self) -> Entry | None:
        mailbox = self.mailbox
        while mailbox and mailbox[0].seq in self.ended:
            self.ended.remove(self._pop_mail().seq)
        return mailbox[0] if mailbox else None

    def take_mail(self) -> Entry:
        """For the owner, to give it its turn."""
        mail = self._pop_mail()
        self._last_turn = mail.seq
        return mail

    def _pop_mail(self) -> Entry:
        mail = self.mailbox.popleft()
        self._mail_bytes -= len(mail.payload)
        self.taken = mail.seq
        return mail

    def has_begun(self, run: str) -> bool:
        return any(isinstance(entry, kinds.Start) for entry in self.records.get(run, ()))

    def lacking(self, mail: Entry) -> tuple[int, int] | None:
        """The stretch that this mail's journal needs read, if any: after one number, up to another.

        It has what a resumed run recorded before it ended, and the values that a snapshot left out.
        """
        records = self.records.get(mail.run, ())
        if not records and type(mail) is not kinds.Resume:
            return None
        seqs = [e.seq for e in records if type(e) is kinds.Signal and not e.payload]
        if type(mail) is kinds.Resume:
            seqs += (mail.origin, mail.seq - 1)
        return (min(seqs) - 1, max(seqs)) if seqs else None

    def journal(self, mail: Entry, earlier: Sequence[Entry] = ()) -> Journal:
        """That of this mail's run. `earlier` are its entries in the stretch that was `lacking`."""
        records = self.records.get(mail.run, ())
        if not earlier and not records:
            return Journal((mail,))
        # Signals may precede their run's mail, and `earlier` may repeat them.
        entries = {entry.seq: entry for entry in (*records, *earlier, mail)}
        return Journal(entries[seq] for seq in sorted(entries))

    def _fold(self, entry: Entry) -> None:
        if type(entry) is kinds.End:
            self._end(entry)
        elif isinstance(entry, kinds.Chunk) and entry.key in self._streamed:
            pass  # one chunk is enough to tell that a step has streamed
        elif type(entry) is kinds.Arguments:
            self.transcript.fold(entry)
        elif isinstance(entry, kinds.Continue):
            self._close(entry.mail)
            if self._transcript is not None:  # earlier generations may be trimmed at once
                self._transcript.restart(entry.seq, entry.time)
            earlier = self.records.get(entry.run, ())
            self.records[entry.run] = [e for e in earlier if outlasts(e, entry)]
        elif isinstance(entry, kinds.Joined):
            self._pass_mail(entry.mail)
        elif isinstance(entry, kinds.State) and not entry.key:
            self._apply(entry.patch)  # new defaults or a migration, which no run's outcome undoes
        elif type(entry) not in _NOT_RECORDS:
            self.records.setdefault(entry.run, []).append(entry)
            if isinstance(entry, kinds.Cancel):
                self.cancels += [entry]
            elif isinstance(entry, kinds.Chunk):
                self._streamed |= {entry.key}

    def _end(self, end: kinds.End) -> None:
        records, mail = self.records.pop(end.run, ()), end.mail
        if end.void is None and 0 < mail <= self._last_turn:
            self.overtaken = True
        self._close(mail)
        # What a run commits as it goes is folded in only now: its replay starts from before it.
        patches = [r.patch for r in records if isinstance(r, kinds.State)] if records else []
        if end.patch:
            patches.append(end.patch)
        for patch in patches:
            self._apply(patch)
            self.changed_at = max(self.changed_at, end.seq)

    def _close(self, mail: int) -> None:
        self._streamed.clear()
        self._pass_mail(mail)

    def _pass_mail(self, mail: int) -> None:
        if mail > self.taken:
            self.ended |= {mail}
            self.next_mail()

    def _apply(self, patch: Patch) -> None:
        self._weight += opened_size(patch[2])
        if self._patches is not None:
            self._patches.append(patch)

    def take_state(self) -> tuple[dict[str, Any], int]:
        """The state before any unfinished run, and its version. The taker keeps it from now on."""
        state, version = self._patched(self._state, self._patches or [])
        self._state, self._patches = {}, None
        return state, version

    def copy_state(self) -> tuple[dict[str, Any], int]:
        """What `take_state` gives, for a reader that goes on folding. Each patch is opened once."""
        assert self._patches is not None, "the state has been taken"
        self._state, self._version = self._patched(self._state, self._patches)
        self._patches = []
        return clone(self._state), self._version

    def committed_state(self) -> tuple[dict[str, Any], int]:
        """The state as readers see it, with what an unfinished run has committed."""
        under_way = [
            e.patch for run in self.records.values() for e in run if isinstance(e, kinds.State)
        ]
        return self._patched(clone(self._state), [*(self._patches or ()), *under_way])

    def _patched(self, state: Any, patches: list[Patch]) -> tuple[dict[str, Any], int]:
        version = self._version
        try:
            for version, whole, payload, *_ in patches:  # noqa: B007
                if whole:
                    state = self._vault.open(payload)
                else:
                    apply_patch(state, self._vault.open(payload))
            return state, int(version)
        except (TypeError, ValueError) as error:
            raise Unreadable("A stored change of this actor's state is damaged.") from error

    @property
    def wants_snapshot(self) -> bool:
        """Whether loading would spend more on the entries than it does on the snapshot."""
        return self._weight > self.snapshot_size and self._weight > SNAPSHOT_BYTES

    @property
    def has_grown(self) -> bool:
        """Whether there are entries that the last snapshot does not stand for."""
        return self._weight > 0

    def snapshot_soon(self) -> None:
        self._weight += self.snapshot_size + SNAPSHOT_BYTES

    @property
    def oldest_needed(self) -> int:
        """The first entry that a load from a snapshot taken now would read."""
        mail = self.next_mail()
        return mail.seq if mail else self.mail_through + 1

    def snapshot(self, state: dict[str, Any], version: int, alone: bool) -> bytes:
        """Stands for everything up to `seen`. Take it between runs, with nothing uncommitted.

        Unless it must stand `alone`, the values of signals are left in the stream, from where
        deleting their run can remove them.
        """
        records = [
            (e if alone or type(e) is not kinds.Signal else replace(e, payload=b"")).as_list()
            for run in self.records.values()
            for e in run
        ]
        stretches: deque[list[int]] = deque()
        for mail in self.mailbox:
            _cover(stretches, mail.seq, mail.seq)
        for first, last in self._unread:
            _cover(stretches, first, last)
        oldest = self.oldest_needed
        content = [
            state,
            version,
            oldest - 1,
            # The mail of a deleted run has gone from the stream, and will never be met.
            sorted(mail for mail in self.ended if mail >= oldest),
            self.changed_at,
            records,
            list(stretches),
            self._transcript and self._transcript.stored(),
        ]
        payload = self._vault.seal(content, "An actor's snapshot", MOST_SEALED_BYTES)
        self._weight, self.snapshot_size = 0, opened_size(payload)
        return payload

    def _restore(self, snapshot: bytes) -> None:
        try:
            if not is_sealed(snapshot):
                raise ValueError("only its seal vouches for its shape")
            content = self._vault.open(snapshot)
            self._state, self._version, self.mail_through, ended, self.changed_at = content[:5]
            records, stretches, *transcript = content[5:]  # format 1 had no transcript
            self._transcript = Transcript(*transcript) if any(transcript) else None
            self._unread = deque(stretches)
            self.taken, self.ended = self.mail_through, set(ended)
            for fields in records:
                self._fold(kinds.restore(fields))
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise Unreadable(
                "The snapshot of this actor is damaged. Restore it from a backup, or delete it."
            ) from error


def _cover(stretches: deque[list[int]], first: int, last: int) -> None:
    if stretches and first - stretches[-1][1] <= STRETCH_GAP:
        stretches[-1][1] = last
    else:
        stretches.append([first, last])
