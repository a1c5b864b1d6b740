"""A tool call that the model has asked for, and what the run's records say became of it.

On replay a framework validates the call again, and decides again whether it needs approval. After
a deploy it may decide otherwise than it did, so the records overrule it:

- A call that was made gives its record, whatever would now refuse it or ask about it.
- A call that a person was asked about waits for that decision, and keeps to it.
- A call that was refused is not made once the run has gone past it.

With unchanged code the framework and the records agree, and none of this adds or removes a call.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure.integrations.common.calls import effect_of, step_name
from perdure_actors.lowlevel import HandlerContext, flatten, handler_context

UNFINISHED = "The turn ended before this call gave a result. It may or may not have taken effect."
NOT_MADE = "The call was refused when it was asked for, and has not been made."
# The marks that a call may leave, where no step's record would show what became of it.
ASKED, _REFUSED = "asked", "refused"

#: Asks for approval. Gives what to tell the model if the call is denied, and else None.
Ask = Callable[[], Awaitable[str | None]]


@dataclass
class ToolCall:
    """Each framework's subclass says where its own records are."""

    #: The tool's name, as the model and an approver know it.
    name: str
    step: str
    identity: dict[str, Any]
    #: False if its tool runs in the handler, where the call leaves no record.
    is_step: bool = field(default=True, init=False)
    #: Whether it has got as far as its tool or an approver, in this execution of the handler.
    reached: bool = field(default=False, init=False)
    _granted: bool = field(default=False, init=False)
    _waived: bool = field(default=False, init=False)

    # Where the records are. Each is the number of an entry that this execution has yet to claim.

    def made_at(self) -> int | None:
        return step_position(self.step, self.identity)

    def asked_at(self) -> int | None:
        """The request for its approval."""
        raise NotImplementedError

    def answered_at(self) -> int | None:
        """The model request that holds the answers to the calls of its response."""
        raise NotImplementedError

    def marked_at(self, mark: str) -> int | None:
        return context().position_of(self._mark(mark))

    def mark(self, mark: str) -> None:
        context().mark(self._mark(mark), step_name(self.step), mark)

    def _mark(self, mark: str) -> list[Any]:
        return ["mark", mark, self.name, flatten(self.identity, f"the call of {self.name}")]

    # What they mean.

    def was_made(self) -> bool:
        return self._is_own(self.made_at())

    def was_asked_about(self) -> bool:
        return self._is_own(self._asked_first())

    def _asked_first(self) -> int | None:
        """A request that comes after the call's record was raised by the tool, or is another's."""
        asked = self.asked_at()
        return asked if _precedes(asked, self.made_at()) else None

    def _is_own(self, position: int | None) -> bool:
        """A test model repeats its ids, so a later response may hold the very same call."""
        return position is not None and _precedes(position, self._passed_at())

    def _passed_at(self) -> int | None:
        return earliest([self.answered_at(), self.marked_at(_REFUSED)])

    def _has_outcome(self) -> bool:
        """Whether it would get a record, which may be an earlier attempt's at-most-once call."""
        plain = flatten(self.identity, f"the call of {self.name}")
        return context().has_record(step_name(self.step), plain, effect_of(plain))

    # The points at which an adapter consults them.

    def note_refusal(self) -> None:
        """The agent's run may end here, and then no model request would show the refusal."""
        if self.answered_at() is None or self.marked_at(_REFUSED) is not None:
            self.mark(_REFUSED)

    async def approval(self, ask: Ask) -> str | None:
        """The framework wants it approved. Nobody is asked about what has already been done."""
        if self._asked_first() is None and self._has_outcome():
            self._waived = True
            return None
        # Nor about a call that was refused before it could be asked about, and stays refused.
        if self._asked_first() is None and await self.was_refused():
            return NOT_MADE
        refusal = await ask()
        self._granted, self.reached = refusal is None, True
        return refusal

    def lacks_approval(self) -> bool:
        """Whether the framework has let it through without an approval that it has to have."""
        # A twin of this call may have taken the record for whose sake the approval was waived.
        return not self._granted and (
            self.was_asked_about() or (self._waived and not self._has_outcome())
        )

    async def was_refused(self) -> bool:
        """Whether the run has gone past this call without making it."""
        if not self.is_step:
            return _precedes(self.marked_at(_REFUSED), self.answered_at())
        if self._passed_at() is None or self._has_outcome():
            return False
        # A call that a timer cancelled before it began has no record either.
        await context().caught_up()
        if self._passed_at() is None or self._has_outcome():
            return False
        # If the refusal is what ended the run, a resume is to make the call.
        return self.answered_at() is not None or context().has_gone_further()


def context() -> HandlerContext:
    return handler_context("An agent")


def step_position(step: str, identity: object) -> int | None:
    return context().position_of_step(step_name(step), identity)


def earliest(positions: Iterable[int | None]) -> int | None:
    return min((position for position in positions if position is not None), default=None)


def _precedes(first: int | None, second: int | None) -> bool:
    return first is not None and (second is None or first < second)
