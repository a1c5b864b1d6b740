"""What is stored when a run goes back to a step or is forked there, for its journal to apply.

A worker has only the run's own entries. So the client works these out beforehand, in
client/rewinding.py and client/forks.py, from the run's children too.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: What the idempotency keys of a run's steps derive from, and the same for its children by key.
Twin = list[Any]


@dataclass
class Rewind:
    """How a run goes back to before a step."""

    #: The records from this position on are dropped, but for those of effects.
    at: int
    #: The keys of earlier calls that are made again, such as the approval of a later step.
    again: list[str] = field(default_factory=list)
    #: The later calls of other runs that keep their outcomes, each with the at-most-once steps
    #: that began under it.
    kept: dict[str, list[str]] = field(default_factory=dict)
    #: The at-most-once steps that began under the other later children, and those children.
    elsewhere: list[str] = field(default_factory=list)
    twins: dict[str, Twin] = field(default_factory=dict)


class Borrowed(NamedTuple):
    """A run that a fork's original started. The fork never resumes it or starts it over."""

    #: Whether a fresh start of the fork keeps its outcome, since a new run could double an effect.
    is_kept: bool
    #: The at-most-once steps that began in it or under it.
    once: list[str]
    #: For when the fork goes back to before it, and it has been deleted with the original.
    twin: Twin


@dataclass
class Heritage:
    """What a fork's journal would have worked out from the entries that the fork lacks.

    The fields are as the `Journal`'s of the same names, in forms that can be stored.
    """

    spare: list[str]
    #: With the at-most-once steps that began in each.
    earlier: dict[str, list[str]]
    voided: list[str]
    repeatable: list[str]
    #: With spaces between them.
    elsewhere: str
    twin: Twin
    #: The number and time of each.
    resumes: list[list[int]]
    borrowed: dict[str, list[Any]]
