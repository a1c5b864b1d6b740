"""Noticing that a step, a task or a handler has been renamed under a run that has called it.

To replay that is one call removed and another added, so the effect would happen again. But if the
record's name is gone from the code, and a new call stands in its place with the same arguments,
replay cannot be sure, and the run parks.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from perdure_actors.replay.call import Call
from perdure_actors.steps import declared_steps
from perdure_streams import entries as kinds
from perdure_streams.entries import Entry

if TYPE_CHECKING:
    from perdure_actors.replay.stepping import Stepping


def former_record(context: "Stepping", call: Call, identity: Callable[[str], Any]) -> Entry | None:
    """`identity` gives what the call's digest would be of, had it this other name."""
    replay, occurrence = context.replay, call.key.rpartition(".")[2]
    for name, records in replay.unclaimed.items():
        if name in declared_steps or context.registry.find(name) is not None:
            continue
        record = records.get(f"{context.vault.digest(identity(name)).hex()}.{occurrence}")
        if record is None and call.step is not None:
            record = _next_at_most_once(context, records)
        # What was recorded before the handler came this far was not this call.
        if record is not None and record.seq > replay.horizon:
            return record
    return None


def _next_at_most_once(context: "Stepping", records: dict[str, Entry]) -> Entry | None:
    """A repeat is just what these forbid, so for them the arguments need not match.

    That leaves out a step that was declared during a run, and so may yet be again.
    """
    replay = context.replay
    record = next((old for old in records.values() if old.seq > replay.horizon), None)
    begun = record and replay.journal.issued.get(record.key)
    return record if begun and begun.kind == kinds.BEGUN and not begun.info[0] else None
