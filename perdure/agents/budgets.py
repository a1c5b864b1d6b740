"""Budgets: middleware that holds back a step once its tree, or its project, has spent enough."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from perdure.projects.spending import Period
from perdure_actors.lowlevel import NonRetryable, Reader
from perdure_actors.public import Attempt, Budget, Middleware, Usage

# These only read what perdure has stored, and are how a handler finds out what was spent.
_FREE = frozenset({"perdure.status", "perdure.state", "perdure.project", "perdure.budget"})
# These keep an agent's conversation, which must not lose the turn that a budget stops.
_FREE |= {
    f"agent.session.{name}"
    for name in (
        "look", "get_items", "add_items", "pop_item", "clear_session", "defer",
        "plan_compaction", "apply_compaction",
    )
}  # fmt: skip


class BudgetExceeded(NonRetryable):
    """The run `run_id` and its descendants, or else the `project`, have `spent` their `budget`."""

    project: str | None = None

    def __init__(
        self,
        message: str,
        run_id: str | None,
        budget: Budget,
        spent: Usage,
        project: str | None = None,
    ) -> None:
        super().__init__(message)
        self.run_id, self.project, self._limits = run_id, project, (budget.tokens, budget.cost)
        # Plain values, because the exception is stored with its attributes.
        self._spent = (spent.input_tokens, spent.output_tokens, spent.cost)

    @property
    def budget(self) -> Budget:
        return Budget(*self._limits)

    @property
    def spent(self) -> Usage:
        return Usage(*self._spent)


class Budgets(Middleware):
    """Refuses or postpones a step once a budget that its run is under has been spent."""

    def around_step(self, attempt: Attempt) -> AbstractAsyncContextManager[None] | None:
        options = attempt.run.options
        if "budgets" not in options:
            if "project" not in options:
                return None
            settings = Reader.of().known_settings(options["project"])
            if settings is not None and not settings.has_ceiling:
                return None
        return None if attempt.name in _FREE else _within_budgets(attempt)


@asynccontextmanager
async def _within_budgets(attempt: Attempt) -> AsyncIterator[None]:
    source, project = Reader.of(), attempt.run.project
    if "budgets" in attempt.run.options:
        await _check_trees(source, attempt)
    if project is not None and (await source.project_settings(project)).has_ceiling:
        await _check_project(source, attempt, project)
    yield


async def _check_trees(source: Reader, attempt: Attempt) -> None:
    run = attempt.run
    budgets = run.options["budgets"]
    owners = list(dict.fromkeys([run.id, *(owner for owner, _, _ in budgets)]))
    if len(owners) == 1:
        found = [await source.run(run.id, patient=True)]
    else:
        found = await asyncio.gather(*(source.run(owner, patient=True) for owner in owners))
    records = dict(zip(owners, found, strict=True))
    for owner, tokens, cost in reversed(budgets):
        budget = Budget(tokens, cost)
        if record := records[owner]:
            budget = budget.raised(record.extra_tokens, record.extra_cost)
        # This run's own total is the higher while its charges are crossing to another partition,
        # and if the budget's run has been deleted.
        for each in (record, records[run.id]):
            spent = Usage.of(each.tree_usage) if each else Usage()
            if what := _overspent(spent, budget):
                raise BudgetExceeded(
                    f"The step {attempt.name} was not started: the run {owner} and its "
                    f"descendants have spent {what}. To go on, top up that run and resume it.",
                    owner,
                    budget,
                    spent,
                )


async def _check_project(source: Reader, attempt: Attempt, project: str) -> None:
    if attempt.cleaning_up:
        return
    record, now = await source.project(project, patient=True)
    period = Period.of(record, now)
    if period.budget is None or not (what := _overspent(period.spent, period.budget)):
        return
    renewal = f"{period.ends:%Y-%m-%d} in {record.tz}"
    if record.on_spent == "wait":
        why = f"its project's budget, which is spent until a top-up or {renewal}"
        attempt.postpone(why, record.version, round(period.ends.timestamp() * 1000))
    raise BudgetExceeded(
        f"The step {attempt.name} was not started: the project {project} has spent {what}. Top up "
        f"the project or wait for {renewal}, and resume the run.",
        None,
        period.budget,
        period.spent,
        project,
    )


def _overspent(spent: Usage, budget: Budget) -> str | None:
    if budget.tokens is not None and spent.tokens >= budget.tokens:
        return f"{spent.tokens:,} tokens of a budget of {budget.tokens:,}"
    if budget.cost is not None and spent.cost >= budget.cost:
        return f"{spent.cost:g} of a cost budget of {budget.cost:g}"
    return None
