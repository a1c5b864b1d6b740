"""What an owner writes at once: entries, and the effects that the script gives them."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any

from perdure_streams.protocol import commands
from perdure_streams.protocol.commands import Arg, Command, Word
from perdure_streams.protocol.constants import (
    COMMIT_WORDS,
    ENTRY_WORDS,
    FINALIZER_AWAITED,
    FINALIZER_COMMAND,
    FINALIZER_VOLATILE,
    MOST_WORDS,
    PHASE_DONE,
)
from perdure_streams.protocol.entries import Ask, End, Entry, Event, State, patch_of
from perdure_streams.protocol.limits import LARGE_VALUE_BYTES
from perdure_streams.protocol.references import value_id


def _finalizer_field(key: str, volatile: bool) -> str:
    return (FINALIZER_VOLATILE if volatile else FINALIZER_COMMAND) + key


class Commit:
    """Entries and effects that an actor's owner writes atomically, under its fence.

    Each method that adds an effect is the typed stub of a Lua function in the table `effects`.
    """

    __slots__ = ("children", "chunks", "effects", "entries", "late", "references", "size")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.effects: list[Arg] = []
        #: Its size in bytes, and how many of its entries are chunks of streamed text.
        self.size = self.chunks = 0
        #: How many tasks it starts.
        self.children = 0
        #: By the `id` of each large payload that has been uploaded: it, and what is sent for it.
        self.references: dict[int, tuple[bytes, bytes]] | None = None
        #: Called just before it is sent, when the entries of all earlier commits have numbers.
        self.late: tuple[Callable[[], None], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.entries or self.effects)

    def append(self, entry: Entry) -> int:
        """Returns the entry's position in the commit."""
        self.entries.append(entry)
        self.size += len(entry.payload)
        if (type(entry) is End or type(entry) is State) and entry.patch:
            self.size += len(entry.patch[2])
        return len(self.entries) - 1

    def write(self, into: list[Arg], address: str, fence: bytes, seen: int) -> None:
        if self.late:
            self._complete()
        if self.references:
            self.with_references().write(into, address, fence, seen)
            return
        count = len(self.entries)
        words = COMMIT_WORDS + ENTRY_WORDS * count + len(self.effects)
        into += ("commit", words, address, fence, seen, count)
        for entry in self.entries:
            into += (entry.kind, entry.run, entry.head(), entry.payload)
        into += self.effects

    def _complete(self) -> None:
        late, effects, self.late, self.effects = self.late, self.effects, (), []
        for complete in late:
            complete()
        self.effects += effects  # since a release must stay last

    def _each_effect(self) -> Iterator[list[Arg]]:
        """Its name, the count of its arguments, and those."""
        effects, at = self.effects, 0
        while at < len(effects):
            stop = at + 2 + int(effects[at + 1])
            yield effects[at:stop]
            at = stop

    def to_upload(self) -> list[tuple[bytes, str | None]]:
        """The large payloads that have no reference yet, each with its run or with None.

        Exceptions and tagged events stay in Redis, where a run's status is read from.
        """
        parts: list[tuple[Any, Any]] = [
            (entry.payload, entry.run)
            for entry in self.entries
            if not (type(entry) is End and entry.name != PHASE_DONE)
            and not (type(entry) is Event and entry.tag)
        ]
        parts += ((patch[2], None) for patch in map(patch_of, self.entries) if patch)
        for name, _, *words in self._each_effect():
            if name == "post":
                parts.append((commands.payload_of(words), words[1]))
            elif name == "snapshot":
                parts.append((words[1], None))
            elif name == "take":
                parts += ((payload, words[0]) for payload in words[3::2])
        done = self.references or {}
        return [p for p in parts if len(p[0]) >= LARGE_VALUE_BYTES and id(p[0]) not in done]

    def with_references(self) -> "Commit":
        """What is sent. The entries of this one keep their payloads, for the owner to read."""
        references = self.references or {}

        def sent(word: Any) -> Any:
            return references[id(word)][1] if id(word) in references else word

        commit = Commit()
        for position, entry in enumerate(self.entries):
            commit.entries.append(twin := copy(entry))
            twin.payload = sent(entry.payload)
            if isinstance(twin, End | State) and twin.patch and id(twin.patch[2]) in references:
                twin.patch = [*map(sent, twin.patch)]
                commit._add("claim_patch", value_id(twin.patch[2]), str(position))
        commit.effects += map(sent, self.effects)
        return commit

    def largest_part(self) -> tuple[int, str | None]:
        """Its size, and the run that it belongs to. A snapshot belongs to none."""
        parts: list[tuple[int, str | None]] = [
            (len(entry.payload) + len(entry.head()), entry.run) for entry in self.entries
        ]
        # A command is the work of the run whose record of sending it is in the same commit.
        sender = next(
            (entry.run for entry in reversed(self.entries) if isinstance(entry, Ask)), None
        )
        for name, *words in self._each_effect():
            size = sum(len(word) for word in words if type(word) is bytes)
            parts.append((size, None if name == "snapshot" else sender))
        return max(parts, key=lambda part: part[0])

    def _add(self, name: str, *words: Word) -> None:
        self.effects += (name, len(words), *words)

    def phase(self, run: str, phase: str, note: str = "") -> None:
        """Make this the actor's active run. `note` says what it waits for."""
        self._add("phase", run, phase, note)

    def note(self, run: str, note: str) -> None:
        self._add("note", run, note)

    def park(self, run: str, reason: str) -> None:
        self._add("park", run, reason)

    def quarantine(self, reason: str) -> None:
        """Park an actor whose stream cannot be read, through whichever of its runs is open."""
        self._add("quarantine", reason)

    def pin(self, run: str, position: int) -> None:
        """The entry at this position is the run's pinned event."""
        self._add("pin", run, str(position))

    def tag(self, run: str, tags: str) -> None:
        """Add these tags to the run's, in place of any with the same names."""
        self._add("tag", run, tags)

    def version(self, run: str, version: str) -> None:
        """The run is pinned to this version of the app."""
        self._add("version", run, version)

    def changed(self, position: int) -> None:
        """The entry at this position changes the actor's state."""
        self._add("changed", str(position))

    def kept(self, run: str, position: int) -> None:
        """The same for a change that does not keep this run from being resumed."""
        self._add("kept", run, str(position))

    def has_permit(self) -> None:
        """If this commit puts the actor back into line, that is at the front."""
        self._add("has_permit")

    def take(self, run: str, key: str, offered: Sequence[tuple[str, bytes]]) -> None:
        """Have the run take these queued runs, as far as it can, and the call `key` answered.

        Each has its message's payload if that is no longer in Redis, and otherwise an empty one.
        """
        self._add("take", run, key, *(word for pair in offered for word in pair))
        self.size += sum(len(payload) for _, payload in offered)

    def listen(self) -> None:
        """Wake the active run for the next message."""
        self._add("listen")

    def give_back(self, run: str, kept: int) -> None:
        """Return to the mailbox all but the first so many of the runs that this one has taken."""
        self._add("give_back", run, str(kept))

    def finish(self, run: str, position: int, phase: str, remark: str = "") -> None:
        """`remark` is "changed" if it changed the state, or "spent" if it has compensated."""
        self._add("finish", run, str(position), phase, remark)

    def renew(self, run: str, position: int, origin: int) -> None:
        """The entry at this position is the run's new mail. Its history restarts at `origin`."""
        self._add("renew", run, str(position), str(origin))

    def arm(self, run: str, key: str, milliseconds: int, absolute: bool = False) -> None:
        self._add("arm", run, key, "at" if absolute else "in", str(milliseconds))

    def disarm(self, run: str, key: str) -> None:
        self._add("disarm", run, key)

    def post(self, command: Command) -> None:
        self.size += len(commands.payload_of(command))
        self._add("post", *command)

    def adopt(self, run: str, child: str) -> None:
        self._add("adopt", run, child)

    def awaits(self, run: str, key: str, other: str) -> None:
        """Note who waits for whom, so that a cycle can be found."""
        self._add("add_finalizer", run, FINALIZER_AWAITED + key, other)

    def abandon(self, run: str, key: str) -> None:
        self._add("drop_finalizer", run, FINALIZER_AWAITED + key)

    def add_finalizer(self, run: str, key: str, command: Command, volatile: bool) -> None:
        """Post this command when the run ends or, if `volatile`, when its worker is replaced."""
        self._add("add_finalizer", run, _finalizer_field(key, volatile), commands.encode(command))

    def run_finalizer(self, run: str, key: str, volatile: bool, post: bool = True) -> None:
        """Post a finalizer's command now or, without `post`, just drop the finalizer."""
        self._add(
            "run_finalizer" if post else "drop_finalizer", run, _finalizer_field(key, volatile)
        )

    def cancel_children(self, run: str, how: str = "") -> None:
        """Cancel the run's child tasks: "all" includes managed ones, and "force" runs no code."""
        self._add("cancel_children", run, how)

    def charge(
        self, run: str, amounts: Sequence[int], deep: bool, at_once: Sequence[str], day: str = ""
    ) -> None:
        """Add tokens in, tokens out and nano-cost to the run, its ancestors and its project.

        The usage of a `deep` run reaches far ancestors late, except for those to tell `at_once`.
        `day` is the date in the project's time zone.
        """
        for owner in at_once:
            self.post(commands.forewarn(owner, amounts))
        self._add("charge", run, *map(str, amounts), str(int(deep)), day)

    def snapshot(self, base: int, payload: bytes, trim: int, needed: int) -> None:
        self.size += len(payload)
        self._add("snapshot", str(base), payload, str(trim), str(needed))

    def remove(self, numbers: Sequence[int]) -> None:
        """Take committed entries out of the stream. Their numbers are never used again."""
        for at in range(0, len(numbers), MOST_WORDS):
            self._add("remove", *map(str, numbers[at : at + MOST_WORDS]))

    def retract(self, position: int) -> None:
        """The entry at this position takes a number and leaves a hole. No reader ever gets it."""
        self._add("retract", str(position))

    def reached(self, seq: int) -> None:
        """The active run's handler has been fed up to here, so its next owner replays that far."""
        self._add("reached", str(seq))

    def once(self, run: str, step: str) -> None:
        """The run has begun this at-most-once step, which its ancestors need to know."""
        self._add("once", run, step)

    def closing(self, run: str) -> None:
        """Hold back signals to this run until it ends or reports a phase."""
        self._add("closing", run)

    def await_trial(self, run: str, note: str) -> None:
        """Show the run as waiting. Unlike any other wait, this one keeps its seat."""
        self._add("await_trial", run, note)

    def trial(self) -> None:
        """This actor has been held at several deaths, and is about to run again."""
        self._add("trial")

    def outlived(self) -> None:
        """It has now run for longer than it did before the last death."""
        self._add("outlived")

    def progress(self) -> None:
        self._add("progress")

    def offer(self, number: int, milliseconds: int, queues: Sequence[str]) -> None:
        """Have the next actor that becomes ready in these queues leased to this worker."""
        self._add("offer", str(number), str(milliseconds), *queues)

    def decline(self) -> None:
        """Give back a lease that an offer brought, which keeps its place in its queue."""
        self._add("decline")

    def release(self, queue: str = "", again: bool = False, forget: bool = False) -> None:
        """Give up the lease; it must come last. `forget` erases an actor that has no more mail."""
        self._add("release", queue, str(int(again)), str(int(forget)))
