"""The library's errors advise a programmer. This gives a command or a button in its place."""

from perdure.approvals import client as approvals
from perdure.projects import GIVE_A_BUDGET
from perdure_actors import fixes

# Each fix as it is in Python, on the command line, and on a page of the console.
_FIXES = (
    (
        fixes.START_OVER,
        "`perdure resume RUN --fresh` starts it over",
        "Choose Resume, and then Start over",
    ),
    (
        fixes.KEEP_OR_RERUN,
        "use `perdure resume RUN` with `--on-divergence keep` to accept the record or `rerun` to",
        "choose Resume, with Keep changed records to accept the record or Rerun changed steps to",
    ),
    (fixes.OTHER_ID, "Use another --id", "Use another id"),
    (fixes.FIND_STEP, "as `perdure show RUN` gives it", "as the run's page gives it"),
    (fixes.FORK_ID, "Name the fork with --id.", "Leave the key empty."),
    (fixes.FORCE_MOVE, "move it with --force", "move it with `perdure move --force`"),
    (fixes.CALL_AS, ". Give the arguments of ", ". Give the arguments of "),
    (approvals.LIST_PENDING, "`perdure approvals` lists", "The Approvals page lists"),
    (approvals.LIST_GRANTS, "`perdure approvals grants` lists", "The Approvals page lists"),
    (
        approvals.SHORTEN_GRANTS,
        "give them --expires-in, or use --scope once",
        "give them an expiry, or approve once",
    ),
    (GIVE_A_BUDGET, "Give it one with `perdure projects set`", "Give it one under Caps"),
    (fixes.OWN_WORKER, "", ""),
    (fixes.FOLLOW_AFTER, "follow with --after ", "read on from event "),
    (fixes.FOLLOW_ALL, "Leave out --after", "Read it from its start"),
    (
        "Check the id, and the app's name and URL",
        "Check the id, and the app's name and URL",
        "Check the id",
    ),
    ("Pass a string that is not empty", "Give one that is not empty", "Fill it in"),
)


def for_operators(message: str) -> str:
    for call, command, _ in _FIXES:
        message = message.replace(call, command)
    return message


def for_page(message: str) -> str:
    """It also takes what has been through `for_operators`, as statuses and spans have."""
    message = for_operators(message)
    for _, command, button in _FIXES:
        message = message.replace(command, button)
    return message
