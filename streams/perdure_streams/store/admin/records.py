"""An app's data as records that name no partition, so that they fit any number of them."""

import re
from typing import Any, NamedTuple

import msgpack

from perdure_streams.errors import Unreadable
from perdure_streams.protocol.constants import ALL_PHASES, PHASE_DONE, TIMER_PURGE, TIMER_REQUEUE
from perdure_streams.protocol.ids import home_of_address


class Record(NamedTuple):
    """Part of one actor or run. Entries, finalizers and children may take several, in order."""

    kind: str
    #: An address for the kinds in `OF_ACTORS`, and otherwise a run's id.
    subject: str
    #: Rows of the kind's `COLUMNS`, end to end.
    items: list[bytes]

    @property
    def home(self) -> str:
        """What decides its partition."""
        of_actor = self.kind in OF_ACTORS or (
            self.kind == "timer" and self.items[0][:1] in _ACTOR_TIMERS
        )
        return home_of_address(self.subject) if of_actor else self.subject

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory."""
        return sum(map(len, self.items)) + 64 * len(self.items)

    @property
    def fields(self) -> dict[str, Any]:
        """Those of an actor or a run."""
        return unpack_record(self.items[0])

    def is_well_formed(self) -> bool:
        columns, items = COLUMNS.get(self.kind), self.items
        if self.kind == MOVED_ENTRIES:
            head, entries = items[:SEGMENT_COLUMNS], items[SEGMENT_COLUMNS:]
            return _fits(head, _SEGMENT) and (not entries or _fits(entries, COLUMNS["entries"]))
        if not columns or not _fits(items, columns):
            return False
        if self.kind in _SINGLE and len(items) != len(columns):
            return False
        if self.kind == MOVED_RUN and not self._has_its_parts():
            return False
        return self.kind not in _REQUIRED or self._has_its_fields()

    def _has_its_parts(self) -> bool:
        adoptions, task = self.items[3:]
        try:
            children = [*msgpack.unpackb(adoptions, raw=True)]
            if children and not _fits(children, COLUMNS["children"]):
                return False
        except (TypeError, ValueError, msgpack.UnpackException):
            return False
        return not task or Record("actor", "", [task]).is_well_formed()

    def _has_its_fields(self) -> bool:
        try:
            fields = self.fields
        except Unreadable:
            return False
        return (
            all(type(fields.get(name)) is kind for name, kind in _REQUIRED[self.kind].items())
            and all(type(value) in (str, int, float) for value in fields.values())
            and fields.get("phase", PHASE_DONE) in ALL_PHASES
        )


_Columns = tuple[re.Pattern[bytes] | None, ...]


def _fits(items: list[bytes], columns: _Columns) -> bool:
    if not items or len(items) % len(columns):
        return False
    shapes = ((shape, items[at :: len(columns)]) for at, shape in enumerate(columns))
    return all(all(map(shape.fullmatch, column)) for shape, column in shapes if shape)


def unpack_record(packed: bytes) -> dict[str, Any]:
    """Lua cannot tell text from bytes, and one field, a system run's `result`, is not text."""
    try:
        return {**msgpack.unpackb(packed, unicode_errors="replace")}
    except (TypeError, ValueError, msgpack.UnpackException) as error:
        raise Unreadable("The record of an actor or a run is damaged.") from error


# What was in the history store. moved.py makes these, and turns them back into rows.
MOVED_RUN, MOVED_ENTRIES, MOVED_SNAPSHOT = "moved_run", "moved_entries", "moved_snapshot"
MOVED = frozenset({MOVED_RUN, MOVED_ENTRIES, MOVED_SNAPSHOT})
# A part of a large value, and one of its holders. Their subject is the value's id.
VALUE, HOLDER = "value", "holder"
# The order of the app's versions, which partition 0 keeps.
VERSIONS = "versions"

OF_ACTORS = frozenset(
    {"actor", "entries", "snapshot", "blanked", "users", "orphan", MOVED_ENTRIES, MOVED_SNAPSHOT}
)
_ACTOR_TIMERS = (TIMER_REQUEUE.encode(), TIMER_PURGE.encode())

_NUMBER, _TEXT = re.compile(rb"-?\d{1,20}"), re.compile(rb".+", re.DOTALL)

_INCARNATION = re.compile(rb"\w+")

# Moved entries start with their stream's incarnation, the first and last number that they cover,
# and the last one's time. Rows of `entries` follow, unless all of those numbers are holes.
_SEGMENT = (_INCARNATION, _NUMBER, _NUMBER, _NUMBER)

COLUMNS: dict[str, _Columns] = {
    "actor": (_TEXT,),  # its record
    "run": (_TEXT,),
    "debts": (_TEXT, None),  # a run's finalizers: a field, its value
    "entries": (re.compile(rb"0-\d{1,18}"), None, None, _NUMBER, None, None),  # id, k, r, t, h, p
    "snapshot": (None,),
    "children": (_TEXT, _NUMBER),  # a child, when it was adopted
    "timer": (re.compile(rb"[tdwpxuvVjsm].+", re.DOTALL), _NUMBER),  # the timer, when it is due
    "project": (_TEXT,),  # its record; the subject is its name
    "waiters": (_TEXT, _NUMBER),  # for a project's record to change: a reply address, its version
    "letter": (_TEXT,),  # a command that was on its way to another partition
    "blanked": (_TEXT, _NUMBER),  # the end of a deleted message, its number
    "reminder": (_TEXT,),  # its record
    "users": (_TEXT, _NUMBER),  # one of a shared actor's, and 0
    "erasure": (_TEXT, _TEXT),  # a field of a project's unfinished erase, its value
    VERSIONS: (None, _NUMBER),  # a version, when it first had a worker or was preferred
    "stub": (_TEXT,),  # what Redis keeps of a moved run
    MOVED_RUN: (_TEXT, None, None, _TEXT, None),  # as in `MovedRun`
    MOVED_SNAPSHOT: (_INCARNATION, _NUMBER, _TEXT),  # its stream's, the number it was taken at, it
    VALUE: (_NUMBER, _TEXT),  # the part's number, its bytes
    HOLDER: (None, None, re.compile(rb"\d{0,18}")),  # the columns holder, actor and seq
}
SEGMENT_COLUMNS, ENTRY_COLUMNS = len(_SEGMENT), len(COLUMNS["entries"])
_SINGLE = frozenset(
    {
        "actor",
        "run",
        "snapshot",
        "timer",
        "letter",
        "reminder",
        "stub",
        "project",
        MOVED_RUN,
        MOVED_SNAPSHOT,
        VALUE,
        HOLDER,
    }
)
_REQUIRED: dict[str, dict[str, type]] = {
    "actor": {"inc": str, "top": int, "last": int, "waiting": int},
    "run": {"actor": str, "name": str, "phase": str, "created": int},
    "stub": {"cold": str},
    "project": {"version": int},
    "reminder": {"version": str, "state": str, "ring": str},
    MOVED_RUN: {"actor": str, "name": str, "phase": str, "created": int, "ended_at": int},
}
