"""Noticing that a step, a task or a handler has been renamed under a run that has called it.

To replay that is one call removed and another added, so the effect would happen again. But if the
record's name is gone from the code, and a new call stands in its place with the same arguments,
replay cannot be sure, and the run parks.
"""

from typing import TYPE_CHECKING, Any

from perdure_actors.replay.call import Call
from perdure_actors.steps import declared_steps
from perdure_streams import entries as kinds
from perdure_streams.entries import Entry

if TYPE_CHECKING:
    from perdure_actors.replay.stepping import Stepping


def former_record(
    context: "Stepping", call: Call, identity: list[Any], at_most_once: bool = False
) -> Entry | None:
    """`identity` is what follows the name in the call's digest.

    A repeat is what `at_most_once` forbids, so for two such steps the arguments need not match,
    unless the old one was declared late and may well be again.
    """
    replay, occurrence = context.replay, call.key.rpartition(".")[2]
    for name, records in replay.unclaimed.items():
        if name in declared_steps or context.registry.find(name) is not None:
            continue
        record = records.get(f"{context.vault.digest([name, *identity]).hex()}.{occurrence}")
        # What was recorded before the handler came this far was not this call.
        if record is None and at_most_once:
            record = next((old for old in records.values() if old.seq > replay.horizon), None)
            begun = record and replay.journal.issued.get(record.key)
            if not begun or begun.kind != kinds.BEGUN or begun.info[0]:
                continue
        if record is not None and record.seq > replay.horizon:
            return record
    return None
