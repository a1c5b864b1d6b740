"""What a check found, in as little room for a million like failures as for one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

EXAMPLES = 3
# A reason may quote a run's own values, and then no two are alike.
MOST_REASONS = 5
OTHER_REASONS = "Various other reasons, such as: "


class Verdict(StrEnum):
    """What this code would do to a run or an actor."""

    PARKS = "would park"
    FAILS = "would fail"
    STRANDED = "has no code"
    STAYS_PARKED = "stays parked"
    CALLS = "would call"
    MOVABLE = "can move"
    UNMOVABLE = "cannot move"

    @property
    def is_harm(self) -> bool:
        """Whether the code is to blame for it. A call that was added may well be meant."""
        return self in (Verdict.PARKS, Verdict.FAILS, Verdict.STRANDED)


@dataclass
class Trouble:
    """Runs of one name, or actors of one type, that fare alike. The reason is the first one's."""

    name: str
    verdict: Verdict
    reason: str
    count: int = 0
    #: The ids of some of the runs, or the keys of some of the actors.
    examples: list[str] = field(default_factory=list)


class Findings:
    """Of runs, or of actors."""

    def __init__(self, examples: int = EXAMPLES) -> None:
        self.checked = 0
        self._examples = examples
        self._troubles: dict[tuple[str, Verdict], dict[str | None, Trouble]] = {}

    def add(self, subject: str, name: str, verdict: Verdict, reason: str) -> None:
        alike = self._troubles.setdefault((name, verdict), {})
        # Event numbers and places in lists do not make it another reason.
        gist: str | None = re.sub(r"\d+", "0", reason)
        if verdict is Verdict.CALLS:
            gist = reason.partition("(")[0]  # each step has its line, whatever the arguments
        elif gist not in alike and len(alike) >= MOST_REASONS:
            gist, reason = None, OTHER_REASONS + reason
        trouble = alike.setdefault(gist, Trouble(name, verdict, reason))
        trouble.count += 1
        if len(trouble.examples) < self._examples:
            trouble.examples.append(subject)

    def __iter__(self) -> Iterator[Trouble]:
        troubles = (trouble for alike in self._troubles.values() for trouble in alike.values())
        return iter(sorted(troubles, key=lambda trouble: (trouble.name, -trouble.count)))

    @property
    def harms(self) -> list[Trouble]:
        return [trouble for trouble in self if trouble.verdict.is_harm]

    @property
    def harmed(self) -> int:
        return sum(trouble.count for trouble in self.harms)
