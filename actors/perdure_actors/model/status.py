"""What can be known of a run without waiting for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property
from typing import Any

from perdure_streams.protocol import constants

NANO = 1_000_000_000


class Phase(StrEnum):
    """Where a run is in its life."""

    QUEUED = constants.PHASE_QUEUED
    RUNNING = constants.PHASE_RUNNING
    WAITING = constants.PHASE_WAITING
    PARKED = constants.PHASE_PARKED
    DONE = constants.PHASE_DONE
    FAILED = constants.PHASE_FAILED
    CANCELLED = constants.PHASE_CANCELLED

    @property
    def finished(self) -> bool:
        return self in (Phase.DONE, Phase.FAILED, Phase.CANCELLED)


@dataclass(frozen=True)
class Usage:
    """What steps have reported as spent."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @classmethod
    def of(cls, amounts: Sequence[int]) -> "Usage":
        """From the stored form, whose cost is in billionths."""
        given, produced, cost = amounts
        return cls(given, produced, cost / NANO)


@dataclass(frozen=True)
class PlanItem:
    """One line of a run's plan."""

    text: str
    state: str


@dataclass(frozen=True)
class Status:
    """A run at one moment, as `run.status()` gives it."""

    id: str
    name: str
    phase: Phase
    #: Where its stream is: `Type/key` for an actor's message, and `/id` for a task.
    address: str
    created: datetime
    ended: datetime | None = None
    waiting_for: str | None = None
    #: Why it failed, as `Class: message`, or why it is parked.
    error: str | None = None
    parent: str | None = None
    children: list[str] = field(default_factory=list)
    project: str | None = None
    session: str | None = None
    #: What it and all its descendants have spent, and what its own steps have.
    usage: Usage = Usage()
    own_usage: Usage = Usage()
    plan: list[PlanItem] = field(default_factory=list)
    #: The number of the last event in its stream.
    cursor: int = 0
    #: Once it has ended: how many signals of each name it was sent and did not take.
    unread_signals: dict[str, int] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    #: For a fork: the run that it came from, and the `seq` of the step before which it left that.
    forked_from: str | None = None
    forked_at: int | None = None
    #: The version of the app that it is pinned to.
    version: str | None = None


@dataclass(frozen=True)
class StepRecord:
    """A step that has ended, as `run.steps()` gives it. Its values are loaded when first used."""

    seq: int
    name: str
    #: 0 if a fork's `result` stood in for it.
    attempts: int
    usage: Usage
    started: datetime
    ended: datetime
    ok: bool
    #: Whether a fork has it from its original, and so did not run it or pay for it.
    inherited: bool
    _arguments: Callable[[], dict[str, Any]] = field(repr=False, compare=False)
    _outcome: Callable[[], Any] = field(repr=False, compare=False)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return self._arguments()

    @cached_property
    def result(self) -> Any:
        return self._outcome() if self.ok else None

    @cached_property
    def error(self) -> BaseException | None:
        return None if self.ok else self._outcome()


@dataclass(frozen=True)
class Event:
    """One entry of a stream, as readers see it. docs/events.md lists the kinds."""

    seq: int
    kind: str
    name: str
    data: Any
    time: datetime
    run_id: str
    #: Which call it belongs to: the chunks, resets and outcome of one step share it.
    call: str = ""
    #: In a tree's feed: what to give as `after` to go on from here, and the parent of its run.
    cursor: str = ""
    parent: str = ""


def moment(milliseconds: float) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
