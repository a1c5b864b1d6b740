"""Budgets: middleware that refuses a step once a tree that its run belongs to has spent enough."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from perdure_actors.lowlevel import NonRetryable, Reader
from perdure_actors.public import Attempt, Budget, Middleware, Usage

# These only read what perdure has stored, and are how a handler finds out what was spent.
_FREE = frozenset({"perdure.status", "perdure.state"})


class BudgetExceeded(NonRetryable):
    """The run `run_id` and its descendants have `spent` their `budget`."""

    def __init__(self, message: str, run_id: str, budget: Budget, spent: Usage) -> None:
        super().__init__(message)
        self.run_id, self._limits = run_id, (budget.tokens, budget.cost)
        # Plain values, because the exception is stored with its attributes.
        self._spent = (spent.input_tokens, spent.output_tokens, spent.cost)

    @property
    def budget(self) -> Budget:
        return Budget(*self._limits)

    @property
    def spent(self) -> Usage:
        return Usage(*self._spent)


class Budgets(Middleware):
    """Refuses a step once a budget that its run is under has been spent."""

    def around_step(self, attempt: Attempt) -> AbstractAsyncContextManager[None] | None:
        if "budgets" not in attempt.run.options or attempt.name in _FREE:
            return None
        return _within_budgets(attempt)


@asynccontextmanager
async def _within_budgets(attempt: Attempt) -> AsyncIterator[None]:
    source, run = Reader.of(), attempt.run
    budgets = run.options["budgets"]
    owners = list(dict.fromkeys([run.id, *(owner for owner, _, _ in budgets)]))
    if len(owners) == 1:
        totals = [await _spent(source, run.id)]
    else:
        totals = await asyncio.gather(*(_spent(source, owner) for owner in owners))
    own, spent_by = totals[0], dict(zip(owners, totals, strict=True))
    for owner, tokens, cost in reversed(budgets):
        # This run's own total is the higher while its charges are crossing to another partition,
        # and if the budget's run has been deleted.
        for spent in (spent_by[owner], own):
            if what := _overspent(spent, tokens, cost):
                raise BudgetExceeded(
                    f"The step {attempt.name} was not started: the run {owner} and its "
                    f"descendants have spent {what}. A run keeps its budget, even if it is resumed "
                    "or its id is given again. Start one with a larger Budget under a new id.",
                    owner,
                    Budget(tokens, cost),
                    spent,
                )
    yield


async def _spent(source: Reader, run_id: str) -> Usage:
    record = await source.run(run_id, patient=True)
    return Usage.of(record.tree_usage) if record else Usage()


def _overspent(spent: Usage, tokens: int | None, cost: float | None) -> str | None:
    if tokens is not None and spent.tokens >= tokens:
        return f"{spent.tokens:,} tokens of a budget of {tokens:,}"
    if cost is not None and spent.cost >= cost:
        return f"{spent.cost:g} of a cost budget of {cost:g}"
    return None
