"""Turning a call into the command that starts its run, and an answer into a value or an error."""

from typing import Any

from perdure_actors import errors, fixes
from perdure_actors.arguments.signature import Arguments
from perdure_actors.durations import milliseconds
from perdure_actors.model.definitions import Registry, Target
from perdure_actors.model.hooks import RunInfo
from perdure_streams.codec.exceptions import load_exception
from perdure_streams.errors import LimitExceeded, Unavailable
from perdure_streams.protocol import commands, constants
from perdure_streams.protocol.entries import pack_head
from perdure_streams.protocol.ids import home, task_address
from perdure_streams.protocol.limits import WAITING_MESSAGES
from perdure_streams.protocol.tags import stored_tags
from perdure_streams.vault import Vault

# What a run gets from the run that starts it, and what it gets only if that is its parent.
_FROM_STARTER = ("project", "session", "priority")
_FROM_PARENT = (constants.CARRIED_CEILINGS, "cleanup")
#: Runs at multiples of this depth collect their descendants' usage; see usage.lua.
CHECKPOINT_DEPTH = 32


def run_id_for(target: Target, unique: str, sender: str | None = None) -> str:
    """`unique` serves if the caller gave no id. A child then lives where its parent does."""
    given = target.options.get("id")
    if target.address is not None:
        return f"{target.address}~{given or unique}"
    return given or (f"{home(sender)}~{unique}" if sender else unique)


def message_command(
    registry: Registry,
    vault: Vault,
    target: Target,
    run_id: str,
    arguments: Arguments,
    plain: dict[str, Any],
    reply: str,
    sender: RunInfo | None = None,
    watch: bool = False,
    revive: str = commands.AS_IT_IS,
    twin: object = None,
) -> commands.Command:
    """`plain` is what the definition's signature dumps of the `arguments`."""
    definition, options = target.definition, target.options
    name = definition.name
    carried: dict[str, Any] = {constants.CARRIED_TWIN: twin} if twin else {}
    fields: list[str] = []
    if definition.system:
        fields += ("inner", "1")
    else:
        if options or sender:
            _describe(target, run_id, sender, carried, fields)
        if registry.propagation.variables:
            registry.propagation.capture(carried, vault)
        for hook in registry.hooks.sending:
            hook(carried, sender, name, run_id)
    queue = options.get("queue") or definition.queue
    if queue != "default":
        carried["queue"] = queue
    if "parent" in carried and sender is not None and "version" in sender.options:
        _inherit_version(target, queue, sender, carried, fields)
    delay: Any = options.get("delay")
    # A root is in no parent's list, so nothing in Redis may show that it ran before this resume.
    may_have_run = "root" in carried and sender is not None and sender.resumed
    is_named = "id" in options and not target.numbered
    return commands.send(
        run_id,
        reply,
        target.address or task_address(run_id),
        pack_head(("", name, carried or None)),
        vault.seal(
            definition.signature.with_defaults(plain, *arguments), f"The arguments of {name}"
        ),
        name,
        vault.digest(plain).hex() if is_named or may_have_run else "",
        queue,
        existing=options.get("on_conflict") == "existing" or (may_have_run and not is_named),
        when_busy=options.get("when_busy", "queue"),
        watch=watch,
        revive=revive,
        delay_ms=milliseconds(delay) if delay else 0,
        fields=fields,
    )


def _describe(
    target: Target, run_id: str, sender: RunInfo | None, carried: dict[str, Any], fields: list[str]
) -> None:
    """What the message carries for its run, and what the run's record is found and ended by."""
    options: Any = target.options
    sender = None if sender is None or sender.system else sender
    if sender is not None:
        _copy(_FROM_STARTER, sender.options, carried)
    if sender is not None and options.get("root"):
        carried["root"] = True
    elif sender is not None:
        _copy(_FROM_PARENT, sender.options, carried)
        carried["parent"] = sender.id
        depth = carried["depth"] = sender.options.get("depth", 0) + 1
        if depth % CHECKPOINT_DEPTH == 0:
            fields += ("checkpoint", str(_checkpoint_level(depth)))
        owner = sender.options.get("owner") if sender.address.startswith("/") else sender.address
        if owner and target.address is None:
            carried["owner"] = owner  # the nearest actor above this task
    if options:
        _copy((*_FROM_STARTER, "timeout"), options, carried)
    if "id" in options:
        carried["label"] = target.label  # even None, which tells it from a message of format 1
    if ceiling := options.get("budget"):
        above = carried.get(constants.CARRIED_CEILINGS, ())
        carried[constants.CARRIED_CEILINGS] = [*above, [run_id, ceiling.tokens, ceiling.cost]]
    for name in ("parent", "project", "session"):
        if name in carried:
            fields += (name, carried[name])
    if carried.get("priority"):
        fields += ("priority", str(carried["priority"]))
    if tags := options.get("tags"):
        carried["tags"] = tags
        fields += ("tags", stored_tags(tags))
    if constants.CARRIED_CEILINGS in carried:
        fields += (constants.RUN_UNDER_CEILING, "1")
    if options.get("detach"):
        fields += ("bond", constants.BOND_DETACHED)
    elif target.managed:
        fields += ("bond", constants.BOND_MANAGED)


def _copy(names: tuple[str, ...], source: dict[str, Any], into: dict[str, Any]) -> None:
    for name in names:
        if name in source:
            into[name] = source[name]


def _inherit_version(
    target: Target, queue: str, sender: RunInfo, carried: dict[str, Any], fields: list[str]
) -> None:
    """A pinned run's child tasks are part of its code. Another queue may lack its version."""
    is_own = target.address is None and not target.options.get("detach")
    if is_own and queue == sender.options.get("queue", "default"):
        carried["version"] = sender.options["version"]
        fields += ("version", carried["version"])


def _checkpoint_level(depth: int) -> int:
    """1, and one more for each further factor of four in the depth."""
    multiple = depth // CHECKPOINT_DEPTH
    return ((multiple & -multiple).bit_length() + 1) // 2


def refusal(status: str, run_id: str, detail: bytes, vault: Vault) -> BaseException:
    """The error for any answer but "ok" and "done"."""
    if status == constants.PHASE_FAILED:
        return load_exception(vault.open(detail))
    kind, text = _REFUSALS[status]
    said = detail.decode(errors="replace")
    if status == constants.PHASE_PARKED:
        said = vault.show_note(said)
    error = kind(text.format(run=run_id, detail=said))
    if isinstance(error, errors.ResumeRefused):
        error.run_id = run_id
    return error


_FRESH = f"{fixes.START_OVER}."
_REFUSALS: dict[str, tuple[type[Exception], str]] = {
    constants.PHASE_CANCELLED: (errors.RunCancelled, "The run {run} was cancelled."),
    constants.PHASE_PARKED: (errors.RunParked, "The run {run} is parked. {detail}"),
    constants.REFUSED_MISSING: (
        errors.RunNotFound,
        "There is no run {run}. Check the id, and the app's name and URL.",
    ),
    constants.REFUSED_EXPIRED: (
        errors.RunNotFound,
        "The run {run} has finished, and retention has removed it.",
    ),
    constants.REFUSED_FINISHED: (
        errors.RunFinished,
        "The run {run} is {detail}, so it takes no more signals.",
    ),
    constants.REFUSED_CONFLICT: (
        errors.Conflict,
        f"The run {{run}} exists with other arguments. {fixes.OTHER_ID}.",
    ),
    constants.REFUSED_TAKEN: (
        errors.Conflict,
        "The id {run} is in use by a run of {detail}. Use another id.",
    ),
    constants.REFUSED_DEADLOCK: (
        errors.Deadlock,
        "Waiting for the run {run} would never end: it waits, in turn, for this run or its actor. "
        "Use .send() in one place, or self.method() to call the same actor.",
    ),
    constants.REFUSED_BUSY: (
        errors.Busy,
        "The message {run} was not sent, because its actor is at work and when_busy is "
        '"reject". Send it again later.',
    ),
    constants.REFUSED_OCCUPIED: (
        errors.Conflict,
        "The actor of {run} exists, and a message forks into a new actor. Give another key.",
    ),
    constants.REFUSED_OVERTAKEN: (
        Unavailable,
        "The run {run} changed while its records were being read, so nothing was done. Try again.",
    ),
    constants.REFUSED_CROWDED: (
        LimitExceeded,
        f"The actor of {{run}} has {WAITING_MESSAGES:,} messages waiting, which is the limit. "
        "Send more slowly, or spread the work over more keys.",
    ),
    constants.REFUSED_FULL: (
        LimitExceeded,
        "The server's memory is full, so nothing was sent to {run}. Raise maxmemory, or "
        "delete finished runs. With a history store, workers make room: try again.",
    ),
    constants.REFUSED_OVERSIZED: (
        LimitExceeded,
        "The server would not take a message to or from the run {run}. Raise its "
        "proto-max-bulk-len and client-query-buffer-limit, or use smaller values.",
    ),
    constants.REFUSED_DELETING: (
        Unavailable,
        "The actor of {run} is being deleted. Send again in a moment.",
    ),
    constants.REFUSED_ERASING: (
        errors.ProjectErasing,
        "The project {detail} is being erased, so {run} was refused. Stop what sends work for it, "
        "or try again once the erase has ended.",
    ),
    constants.REFUSED_UNRESUMABLE: (
        errors.ResumeRefused,
        "The run {run} is {detail}. Only a failed, cancelled or parked run can be resumed.",
    ),
    constants.REFUSED_COMPENSATED: (
        errors.ResumeRefused,
        "The run {run} ran steps while it unwound, or under a lock that it has since lost, so what "
        "its earlier steps did or saw may no longer hold. " + _FRESH,
    ),
    constants.REFUSED_STALE: (
        errors.ResumeRefused,
        "The state of its actor has changed since the run {run} began. " + _FRESH,
    ),
}
