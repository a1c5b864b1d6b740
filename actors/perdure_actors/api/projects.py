"""Changing a project's record, from a client or, recorded, from a handler."""

from perdure_actors.model.context import context_for
from perdure_actors.model.definitions import Registry
from perdure_actors.model.options import Budget, top_up_amounts
from perdure_streams.protocol import commands


class ProjectWriter:
    """Changes what `Reader.project` reads, and wakes the attempts that were postponed."""

    def __init__(self, registry: Registry, name: str) -> None:
        self._registry, self._name = registry, name

    async def set(self, ceiling: Budget | None, **settings: str | float | None) -> None:
        """The settings are fields of `ProjectRecord`. Those left out go back to their defaults."""
        settings["tokens"], settings["cost"] = ceiling.stored if ceiling else (None, None)
        await context_for(self._registry).order(commands.set_project, self._name, settings)

    async def top_up(self, ceiling: Budget, period: str, tokens: int, cost: float) -> None:
        amounts = top_up_amounts(ceiling, tokens, cost, f"the project {self._name}")
        runs = context_for(self._registry)
        await runs.order(commands.top_up_project, self._name, period, *amounts)

    async def forget(self) -> None:
        await context_for(self._registry).order(commands.forget_project, self._name)
