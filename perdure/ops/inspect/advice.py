"""The library's errors advise a programmer. This gives an operator the command in its place."""

from perdure.approvals import client as approvals
from perdure_actors import fixes

_COMMANDS = {
    fixes.START_OVER: "`perdure resume RUN --fresh` starts it over",
    fixes.KEEP_OR_RERUN: (
        "use `perdure resume RUN` with `--on-divergence keep` to accept the record or `rerun` to"
    ),
    fixes.OTHER_ID: "Use another --id",
    fixes.CALL_AS: ". Give the arguments of ",
    approvals.LIST_PENDING: "`perdure approvals` lists",
    approvals.LIST_GRANTS: "`perdure approvals grants` lists",
    approvals.SHORTEN_GRANTS: "give them --expires-in, or use --scope once",
    fixes.OWN_WORKER: "",
    fixes.FOLLOW_AFTER: "follow with --after ",
    fixes.FOLLOW_ALL: "Leave out --after",
}


def for_operators(message: str) -> str:
    for call, command in _COMMANDS.items():
        message = message.replace(call, command)
    return message
