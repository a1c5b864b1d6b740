"""Running a scenario with a crash at each of its steps in turn."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from perdure.testing.names import AnyStep, StepOrName, means
from perdure.testing.stage import Stage
from perdure.testing.steps import StepCall

R = TypeVar("R")


@dataclass
class _Nth:
    """Springs at the nth execution of a step, counting from 1."""

    step: AnyStep
    number: int
    seen: int = 0

    def __call__(self, call: StepCall) -> bool:
        self.seen += call.step is self.step
        return self.seen == self.number

    def __str__(self) -> str:
        return f"during call {self.number} of the step {self.step.name}"


async def crash_everywhere(
    stage: Stage,
    in_charge: Callable[[], AbstractAsyncContextManager[None]],
    scenario: Callable[[], Awaitable[R]],
    spare: Collection[StepOrName],
) -> R:
    async with in_charge():
        if stage.worker is not None:
            await stage.settle()
        saved, earlier = await stage.save(), len(stage.steps.calls)

    async def trial(trap: Callable[[StepCall], bool]) -> R:
        async with in_charge():
            await stage.restore(saved)
            del stage.steps.calls[earlier:]
        stage.traps.append(trap)
        try:
            return await scenario()
        finally:
            async with in_charge():
                await stage.settle()
            stage.traps = [other for other in stage.traps if other is not trap]

    places: list[_Nth] = []

    def survey(call: StepCall) -> bool:
        if not any(means(wanted, call.step) for wanted in spare):
            places.append(_Nth(call.step, 1 + sum(p.step is call.step for p in places)))
        return False

    expected = await trial(survey)
    if not places:
        raise AssertionError("The scenario ran no step, so there was nowhere to crash.")
    outcomes: list[tuple[_Nth, Any]] = []
    for place in places:
        try:
            outcomes.append((place, await trial(place)))
        except Exception as error:
            raise AssertionError(_failure(place, f"it raised {error!r}", expected)) from error
    # Last, so that the test goes on from data and calls that no crash has touched.
    if (again := await trial(lambda call: False)) != expected:
        raise AssertionError(
            f"Even with no crash the result varies: {expected!r}, and then {again!r}. Give "
            "crash_everywhere() a function that resets the mocks, and returns no id or time."
        )
    for place, outcome in outcomes:
        if place.seen < place.number:
            raise AssertionError(f"There was no crash {place}: the steps vary from run to run.")
        if outcome != expected:
            raise AssertionError(_failure(place, f"the result was {outcome!r}", expected))
    return again


def _failure(place: _Nth, what: str, expected: object) -> str:
    advice = (
        "An at-most-once step then raises OutcomeUnknown: handle that, or list it in spare=."
        if place.step.at_most_once
        else "A step in flight at a crash runs again: use current_step().idempotency_key."
    )
    return f"After a crash {place}, {what}. With no crash the result is {expected!r}. {advice}"
