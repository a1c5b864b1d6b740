"""Which approvals a run asks for again when it goes back to before a step, or is forked there."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import islice

from perdure.approvals.types import APPROVAL
from perdure_actors.lowlevel import Act, Vault, entries


def approvals_to_ask_again(
    vault: Vault, events: Sequence[entries.Event], acts: Sequence[Act]
) -> Iterator[str]:
    """The keys of the granted requests whose tools come later, or never came."""
    holds, used = {}, set[Act]()
    for event in events:
        if event.tag == APPROVAL and event.name in ("requested", "granted"):
            data = vault.open(event.payload)
            if event.name == "requested":
                holds[data["id"]] = event.key.partition("/")[0]
            elif data["id"] in holds:
                tool = _tool_of(data["tool"], acts, event.seq, used)
                if tool is None or tool.is_later:
                    yield from (holds[data["id"]], event.key)


def _tool_of(name: str, acts: Sequence[Act], granted: int, used: set[Act]) -> Act | None:
    """The next step or child of that name. Failing that the next at-most-once step, or any."""
    start = bisect(acts, granted, key=lambda act: act.position)
    for fits in (
        lambda act: act.name == name or act.name.endswith(f".{name}"),
        lambda act: act.at_most_once,
        lambda act: True,
    ):
        for act in islice(acts, start, None):
            if act not in used and fits(act):
                used.add(act)
                return act
    return None
