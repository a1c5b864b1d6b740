"""The entries of an actor's stream: one class for each kind.

A stored entry has five fields: `k` its kind, `r` its run, `t` the server's time in milliseconds,
`h` a msgpack head of `[key, name, info]`, and `p` a sealed payload. What a head holds is public,
or is sealed by itself. `info` is the kind's own fields, in the order that its class
declares them: nil for none, the bare value for one, and a list for several. So add a field last,
with a default.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, ClassVar, Final, TypeVar, dataclass_transform

import msgpack

from perdure_streams.errors import Unreadable

FORMAT: Final = 2

#: What a message carries for its run, such as its parent and project. With a given id it has a
#: `label`: a schedule's tick in milliseconds, or None. In format 1 the tick ends the run's id.
Options = dict[str, Any]
#: A change of state: the version, whether it is the whole state, its payload, and perhaps a digest.
Patch = list[Any]
#: Which function made a step's record. `model/origins.py` of the kernel gives it its meaning.
#: It is the module, the qualified name unless that is the step's, whether it was declared during a
#: run, and a digest of the constants that it closes over. Format 1 has no origins or effects.
StoredOrigin = list[Any]
#: A call's arguments for `Vault.show_arguments`: a sealed excerpt, or format 1's line.
Shown = bytes | str


@dataclass(slots=True)
class Entry:
    """What every kind of entry has."""

    kind: ClassVar[str]
    #: Gives an entry's own fields as they are stored.
    info_of: ClassVar[Callable[[Any], object]]
    own_fields: ClassVar[int]

    run: str
    #: For most kinds, the key of the call that the entry belongs to.
    key: str = ""
    name: str = ""
    payload: bytes = b""
    seq: int = 0  # the event cursor; like `time`, 0 until the entry is committed
    time: int = 0

    def head(self) -> bytes:
        return pack_head((self.key, self.name, type(self).info_of(self)))

    def as_list(self) -> list[Any]:
        """Its form in a snapshot, which `restore` takes."""
        info = type(self).info_of(self)
        info = list(info) if type(info) is tuple else info
        return [self.kind, self.run, self.key, self.name, info, self.payload, self.seq, self.time]


E = TypeVar("E", bound=Entry)
# Passing over an entry of any other kind could run a recorded step again.
_KINDS: dict[bytes, type[Entry]] = {}


@dataclass_transform(field_specifiers=(field,))
def _kind(cls: type[E]) -> type[E]:
    """Make this a kind of entry, stored under the lower-case form of its name."""
    cls = dataclass(slots=True)(cls)
    own = [each.name for each in fields(cls)[len(fields(Entry)) :]]
    cls.kind, cls.own_fields = cls.__name__.lower(), len(own)
    cls.info_of = attrgetter(*own) if own else lambda entry: None
    cls.__stored_name__ = f"{cls.__name__}Entry"  # type: ignore[attr-defined]
    _KINDS[cls.kind.encode()] = cls
    return cls


# Mail: each of these is one turn in the actor's mailbox.


@_kind
class Message(Entry):
    """Starts the run. The name is its task's or handler's, and the payload its arguments."""

    options: Options | None = None


@_kind
class Resume(Entry):
    """Runs an ended run again. The name is `fresh`, or what to do about a divergence."""

    #: If it goes back to before a step: the fields of a `Rewind` of the kernel's replay.
    rewind: dict[str, Any] | None = None

    @property
    def origin(self) -> int:
        """The number of the entry at which the run's history starts."""
        return int(self.key)


@_kind
class Continue(Entry):
    """Ends one generation of a task, and is the message of the next."""

    options: Options = field(default_factory=dict)
    #: The last entry that the old generation had read.
    seen: int = 0
    #: By a signal's name: the number of the first that the handler had not taken.
    unread: dict[str, int] = field(default_factory=dict)

    @property
    def mail(self) -> int:
        return int(self.key)


MAIL: Final = (Message, Resume, Continue)

# Appended by others, for a run.


@_kind
class Delayed(Entry):
    """A message that is not yet due."""

    options: Options | None = None


@_kind
class Signal(Entry):
    """A value that was sent to the run under this name."""


@_kind
class Reply(Entry):
    """Answers an `Ask`. The name is `ok`, the other run's final phase, or a refusal.

    A refusal's payload is its detail, as plain text.
    """


@_kind
class Fired(Entry):
    """A timer is due."""


@_kind
class Cancel(Entry):
    """Asks the run to stop."""

    @property
    def mail(self) -> int:
        return int(self.key)

    @property
    def forced(self) -> bool:
        return self.name == "force"


@_kind
class Unpark(Entry):
    """Lets a parked run go on. The name is what to do about a divergence."""


@_kind
class Takeover(Entry):
    """The worker of this name died while it held the run."""


@_kind
class Taken(Entry):
    """The run has taken the message of the run with this name. The payload is its arguments."""


@_kind
class Joined(Entry):
    """The run has been taken by the run with this name, so its mail has left the mailbox."""

    @property
    def mail(self) -> int:
        return int(self.key)


@_kind
class Elsewhere(Entry):
    """An ancestor has started over, and its earlier at-most-once calls are not all claimed."""

    @property
    def steps(self) -> list[str]:
        return self.name.split()


@_kind
class Branch(Entry):
    """Where a fork leaves its original. The name is what to do about a divergence before here.

    If it has a payload, that stands in for the result of the step with its key.
    """

    #: What random values were derived from up to here.
    seed: str = ""
    step: str = ""
    #: What the journal had worked out from entries that the fork lacks; see `Journal.heritage`.
    #: That is the keys of later effects (`spare`, `earlier`) and of calls that may be made again
    #: (`voided`, `repeatable`), the steps `elsewhere`, the `resumes`, and its `twin`. A twin is
    #: `[what a run's idempotency keys derive from, its children's twins by call key]`.
    #: `borrowed` has, by a run's id, `[whether a fresh start keeps its outcome, its at-most-once
    #: steps, its twin]`.
    heritage: dict[str, Any] | None = None


@_kind
class Spare(Entry):
    """In a fork, a record of an effect that its original made after the branch point.

    Only replay looks inside. If the fork asks for the same step, that gets an entry of its own.
    """

    held: str = ""
    info: Any = None

    @classmethod
    def of(cls, entry: Entry) -> "Spare":
        kind, run, key, name, info, payload, seq, time = entry.as_list()
        return cls(run, key, name, payload, seq, time, kind, info)

    def record(self) -> Entry:
        place = [self.run, self.key, self.name]
        return restore([self.held, *place, self.info, self.payload, self.seq, self.time])


@_kind
class Moved(Entry):
    """The run is now pinned to the version with this name, or to none."""


# Appended by the owner.


@_kind
class Start(Entry):
    """The handler has begun."""

    started: int = 0
    #: The last entry that had been read.
    seen: int = 0
    #: The version of the replay rules. Format 1 stored none.
    rules: int = 1
    #: After a fresh start: the earlier children to take over, each with its at-most-once steps.
    children: dict[str, list[str]] | None = None
    #: The version of the app that the run is pinned to.
    version: str | None = None


@_kind
class Begun(Entry):
    """An at-most-once step is about to start, in the call of the step with this name."""

    #: In format 1, whether the step was declared during a run.
    late: bool | None = None
    shown: Shown = ""
    origin: StoredOrigin | None = None
    #: The digest of what the step's `effect=` gave.
    effect: str | None = None
    #: The at-most-once step. It differs from the name if that step awaits it.
    step: str = ""
    #: Digests of the arguments that were passed although they equalled their defaults.
    passed: dict[str, str] | None = None


@dataclass(slots=True)
class AttemptEnd(Entry):
    """How one attempt at a step ended. The payload is its result or its exception."""

    ok: bool = False
    shown: Shown = ""
    attempt: int = 1
    #: When the attempt began, or 0 if it was refused.
    began: int = 0
    origin: StoredOrigin | None = None
    passed: dict[str, str] | None = None
    #: Whether `shown` has the arguments whole. Otherwise they are in an `Arguments` entry.
    whole: bool = False


@_kind
class Arguments(Entry):
    """What the step with this key was asked. arguments/transcript.py of the kernel explains it."""

    #: Whatever it refers to is after this entry.
    base: int = 0
    #: The number of its first sequence, and the spans of each.
    first: int = 0
    sequences: list[list[list[int]]] = field(default_factory=list)
    #: Those of the new pieces.
    digests: bytes = b""


@_kind
class Step(AttemptEnd):
    """The outcome of a step's call."""


@_kind
class Retry(AttemptEnd):
    """An attempt has failed, and there will be another."""


@_kind
class Stopped(Entry):
    """A cancelled step has stopped."""

    #: Whether it caught the cancel, so that its own outcome stands.
    absorbed: bool = False


@_kind
class Ask(Entry):
    """The run has sent a command. The name is that of the task or handler that it calls, if any."""

    #: `call`, `send`, `tell`, `watch`, `order`, `signal` or `hold`.
    verb: str = ""
    #: For a hold, its label.
    shown: Shown = ""
    #: The run or the actor that the command is for.
    subject: str = ""
    passed: dict[str, str] | None = None


@_kind
class Timer(Entry):
    """A timer has been armed."""

    #: Its length or its deadline, in milliseconds.
    span: int = 0
    shown: str = ""


@_kind
class Mark(Entry):
    """The handler has passed a point that has no other record, such as a wait for a signal.

    The name is that of a signal, a patch or a step, or is empty.
    """

    #: `wait`, the answer of `patched`, an operator's `keep` or `rerun`, `left` for a wait that was
    #: given up, or `kept` if the payload is what a hold keeps under its label. For a tool call,
    #: `asked` says that approval was requested, and `refused` that the agent went on without it.
    value: str | bool | None = None


@_kind
class Alias(Entry):
    """The call with this key has been given the records of another."""

    old_key: str = ""


@_kind
class Claimed(Entry):
    """The call with this key has been made again, and has got an earlier attempt's records."""


@_kind
class Drained(Entry):
    """One drain of the signals of this name sees further than its handler had been fed."""

    seen: int = 0

    @property
    def number(self) -> int:
        return int(self.key)


@_kind
class Event(Entry):
    """The handler has emitted this."""

    #: Marks an extension's event, and is its kind to readers.
    tag: str | None = None


@_kind
class State(Entry):
    """The state has changed by `commit()` or, with no key, by new defaults or a migration."""

    patch: Patch = field(default_factory=list)


@_kind
class Undo(Entry):
    """The payload is the patch that undoes what the run's failure has kept of its changes."""

    #: That of the state. The payload is empty once a resume has dealt with it.
    version: int = 0


@_kind
class Usage(Entry):
    """What a step has reported as spent. The cost is in billionths."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: int = 0

    @property
    def amounts(self) -> tuple[int, int, int]:
        return self.input_tokens, self.output_tokens, self.cost


@_kind
class Chunk(Entry):
    """Text that a step has streamed."""

    attempt: int = 1
    #: How many characters of the attempt's text come before it.
    offset: int = 0
    #: Whether more may follow. Format 1 masked text as it wrote it, so each chunk stands alone.
    more: bool = False


@_kind
class Merged(Chunk):
    """All the text of an attempt that has ended, in place of its chunks.

    If it replaces any, the number before its own is a hole: that of the reset for a reader who may
    have had some of them.

    The payload is a list of parts. A part is text, or `[string, start, stop]`: a slice, in
    characters, of a string in the step's result. Strings are numbered from 0 in stored order,
    leaving out dict keys and sets.
    """

    #: The number and the time of the first chunk that it replaces, or 0.
    first: int = 0
    since: int = 0
    #: Whether its payload quotes the step's result, which is the next entry.
    quotes: bool = False


@_kind
class Reset(Entry):
    """The step starts again, so the text that it has streamed is void."""


@_kind
class Parked(Entry):
    """The run cannot go on until it is resumed."""

    #: For `Vault.show_note`.
    reason: str = ""


@_kind
class End(Entry):
    """The run has ended. The name is its phase, and the payload its result or its exception."""

    patch: Patch | None = None
    #: The keys of the calls that a resume makes again. None if the server wrote the entry, for a
    #: cancel, a delete or a fresh start that ran no code. In format 1 a success has `[patch, []]`.
    void: list[str] | None = None
    #: As in `Continue`. None unless the handler itself reached the end.
    seen: int | None = None
    unread: dict[str, int] | None = None

    @property
    def mail(self) -> int:
        return int(self.key)


def patch_of(entry: Entry) -> Patch | None:
    return entry.patch if type(entry) is End or type(entry) is State else None


# Packing plain lists never leaves C, so threads cannot interleave in one packer.
pack_head: Callable[[Any], bytes] = msgpack.Packer().pack


def _make(
    cls: Any, run: str, key: str, name: str, info: Any, payload: bytes, seq: int, time: int
) -> Entry:
    if info is None or not cls.own_fields:
        entry: Entry = cls(run, key, name, payload, seq, time)
    elif cls.own_fields == 1 or (cls is Chunk and type(info) is int):  # as in format 1
        entry = cls(run, key, name, payload, seq, time, info)
    elif type(info) is list:
        entry = cls(run, key, name, payload, seq, time, *info)
    else:
        raise TypeError("its info is no list")
    if (patch := patch_of(entry)) and (type(patch) is not list or type(patch[2]) is not bytes):
        raise TypeError("its change of state has no payload")
    return entry


def restore(stored: list[Any]) -> Entry:
    """From what `as_list` gave."""
    kind, *rest = stored
    return _make(_KINDS[kind.encode()], *rest)


def decode(
    seq: int, kind: bytes, run: bytes, time: bytes | int, head: bytes, payload: bytes
) -> Entry:
    try:
        key, name, info = msgpack.unpackb(head)
        if type(key) is not str or type(name) is not str:
            raise TypeError("its key and name are not text")
        cls = _KINDS[kind]
        if info is None:
            if cls.own_fields > 1 and cls is not End:
                raise TypeError("it has no info")  # defaults would pass for a failed step
            return cls(run.decode(), key, name, payload, seq, int(time))
        if cls is Step and type(info) is list:  # most entries are
            return Step(run.decode(), key, name, payload, seq, int(time), *info)
        return _make(cls, run.decode(), key, name, info, payload, seq, int(time))
    except (LookupError, ValueError, TypeError, msgpack.UnpackException) as error:
        raise damaged(seq) from error


def decode_range(items: list[Any]) -> list[Entry]:
    """Decode what XRANGE returned."""
    entries = []
    for id_, words in items:
        if len(words) != 10 or not id_.startswith(b"0-"):
            raise damaged(id_.decode())
        entries.append(decode(int(id_[2:]), words[1], words[3], words[5], words[7], words[9]))
    return entries


def damaged(seq: object) -> Unreadable:
    return Unreadable(
        f"Entry {seq} of this actor's stream is damaged. Restore the actor from a backup, "
        "or delete it."
    )
