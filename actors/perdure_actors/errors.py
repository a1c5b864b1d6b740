"""Errors of runs and steps."""

from collections.abc import Iterator
from datetime import timedelta

from perdure_actors.durations import seconds
from perdure_streams.errors import PerdureError


class Busy(PerdureError):
    """The actor is at work, and the message was sent with `when_busy="reject"`."""


class Conflict(PerdureError):
    """The id is in use by a run with other arguments."""


class Deadlock(PerdureError):
    """Runs wait for each other in a cycle."""


class NotDurable(PerdureError, RuntimeError):
    """A handler did something that replay could not repeat. It belongs in a step."""


class OutcomeUnknown(PerdureError):
    """An at-most-once step was started, and whether it took effect is not known."""


class RunNotFound(PerdureError, LookupError):
    """There is no such run, or no longer."""


class RunFinished(PerdureError):
    """The run has already ended."""


class RunCancelled(PerdureError):
    """The run was cancelled, so it has no result."""


class RunParked(PerdureError):
    """The run cannot go on until someone resumes it."""


class ForkRefused(PerdureError):
    """The run cannot be forked, or not at that step."""


class MoveRefused(PerdureError):
    """This code cannot carry on the pinned run that was to be moved to it."""


class ResumeRefused(PerdureError):
    """The run cannot carry on from its records."""

    #: The run that was refused. A parent that fails with its child's refusal has the child's id.
    run_id: str | None = None


class NonRetryable(PerdureError):
    """The base of errors that trying again cannot cure: no retry or restart follows them."""

    __stored_name__ = "Incurable"


class ProjectErasing(NonRetryable):
    """The project is being erased, and takes no new work until that has ended."""


class RetryAfter(Exception):
    """Raised by a step to have it tried again after this long."""

    def __init__(self, delay: float | timedelta) -> None:
        self.seconds = seconds(delay, "RetryAfter's delay")
        super().__init__(self.seconds)


def exception_chain(error: BaseException, handled: bool = True) -> Iterator[BaseException]:
    """The error and all that led to it, depth first."""
    seen: set[int] = set()
    stack: list[BaseException | None] = [error]
    while stack:
        if (each := stack.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            stack += (each.__context__ if handled else None, each.__cause__, *reversed(members))
