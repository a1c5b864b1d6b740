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
    def fields(self) -> dict[str, Any]:
        """Those of an actor or a run."""
        return unpack_record(self.items[0])

    def is_well_formed(self) -> bool:
        columns = COLUMNS.get(self.kind)
        if not columns or not self.items or len(self.items) % len(columns):
            return False
        if self.kind in _SINGLE and len(self.items) != len(columns):
            return False
        for at, shape in enumerate(columns):
            if shape and not all(map(shape.fullmatch, self.items[at :: len(columns)])):
                return False
        return self.kind not in _REQUIRED or self._has_its_fields()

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


def unpack_record(packed: bytes) -> dict[str, Any]:
    """Lua cannot tell text from bytes, and one field, a system run's `result`, is not text."""
    try:
        return {**msgpack.unpackb(packed, unicode_errors="replace")}
    except (TypeError, ValueError, msgpack.UnpackException) as error:
        raise Unreadable("The record of an actor or a run is damaged.") from error


OF_ACTORS = frozenset({"actor", "entries", "snapshot", "orphan"})
_ACTOR_TIMERS = (TIMER_REQUEUE.encode(), TIMER_PURGE.encode())

_NUMBER, _TEXT = re.compile(rb"-?\d{1,20}"), re.compile(rb".+", re.DOTALL)

COLUMNS: dict[str, tuple[re.Pattern[bytes] | None, ...]] = {
    "actor": (_TEXT,),  # its record
    "run": (_TEXT,),
    "debts": (_TEXT, None),  # a run's finalizers: a field, its value
    "entries": (re.compile(rb"0-\d{1,18}"), None, None, _NUMBER, None, None),  # id, k, r, t, h, p
    "snapshot": (None,),
    "children": (_TEXT, _NUMBER),  # a child, when it was adopted
    "timer": (re.compile(rb"[tdwpxu].+", re.DOTALL), _NUMBER),  # the timer, when it is due
    "letter": (_TEXT,),  # a command that was on its way to another partition
}
_SINGLE = frozenset({"actor", "run", "snapshot", "timer", "letter"})
_REQUIRED = {
    "actor": {"inc": str, "top": int, "last": int, "waiting": int},
    "run": {"actor": str, "name": str, "phase": str, "created": int},
}
