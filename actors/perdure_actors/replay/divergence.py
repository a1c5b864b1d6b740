"""What a run says when it parks because its calls and its records are at odds."""

from perdure_actors import fixes
from perdure_actors.model.origins import Origin
from perdure_actors.replay.call import Call
from perdure_actors.replay.matching import stored_origin
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.vault import Vault


def divergence(vault: Vault, call: Call, record: Entry, earlier: bool = False) -> str:
    """`earlier` says that the record is of an at-most-once call from before a fresh start."""
    recorded, attempted = (
        f"{record.name}({vault.show_arguments(getattr(record, 'shown', ''))})",
        f"{call.name}({vault.sanitizer.preview(call.excerpt)})",
    )
    theirs, ours = Origin(*stored_origin(record) or ()), Origin(*call.origin or ())
    version_mismatch = recorded == attempted and bool(theirs.module) and theirs != ours
    if version_mismatch:
        recorded += f" of {theirs.module}.{theirs.function or record.name}"
        attempted += f" of {ours.module}.{ours.function or call.name}"
    elif recorded == attempted and isinstance(record, kinds.Ask) and call.about:
        # What differs may be an id or an actor's key.
        recorded += f" as the run {record.subject}"
        attempted += f" as the run {call.about}"
    sides = f"\n  recorded (event {record.seq}): {recorded}\n  attempted: {attempted}\n"
    if earlier:
        return (
            "Before this run started over it made an at-most-once call, and it now makes one that "
            f"differs.{sides}If they are the same act, resume with "
            'on_divergence="keep" to give this call that outcome. If not, use "rerun" to make it.'
        )
    advice = [fixes.RESTORE]
    if call.step is not None and call.step.at_most_once:
        advice.append("The step is at_most_once: making it anew may repeat its effect.")
    advice.append(_likely_cause(call, record, version_mismatch))
    return f"The code no longer makes the calls that this run recorded.{sides}{' '.join(advice)}"


def changed_default(record: Entry, name: str) -> str:
    return (
        f"The run passed {record.name} a value for {name} that was then its default (event "
        f"{record.seq}), and the call now has another. {fixes.RESTORE}"
    )


def possible_repeat(step: str) -> str:
    """Why a run is parked at an at-most-once call that it may have made before."""
    return (
        f"Before a fresh start, the at-most-once step {step} was called in another run or step of "
        "this tree, and that call has not come up again. This one may be the same act. If it is, "
        'resume with on_divergence="keep", and it raises OutcomeUnknown. If not, use "rerun".'
    )


def _likely_cause(call: Call, record: Entry, version_mismatch: bool) -> str:
    if version_mismatch:
        return 'Two steps have this name: "keep" is for one function that has been moved.'
    if record.name == call.name:
        return (
            "If the code is the same, its arguments vary from one execution to the next: sort "
            "sets, and read settings, files and globals in a step."
        )
    if call.step is not None and call.step.origin.late:
        # Its name was probably put together from another, so the record's is not the one to give.
        return "If the step or its agent was renamed, restore the old name."
    name = record.name.rpartition(".")[2] if call.starts_run else record.name
    return f'If it was renamed, keep its stored name with name="{name}".'
