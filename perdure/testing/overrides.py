"""Lets a run see the `agent.override(...)` blocks that were open when the test started it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from perdure_actors.model.definitions import Registry
from perdure_actors.model.hooks import Hooks, Middleware, RunInfo

# How pydantic-ai names the variables. No others are passed on, since a real worker would lack them.
_PREFIX = "_override_"


class Overrides(Middleware):
    """A run that nobody sent, such as a schedule's, gets the overrides around the environment."""

    def __init__(self) -> None:
        self._around = _in_force()
        self._of_run: dict[str, dict[ContextVar[Any], Any]] = {}

    def sending(
        self, options: dict[str, Any], sender: RunInfo | None, name: str, run_id: str
    ) -> None:
        if overrides := _in_force():
            self._of_run[run_id] = overrides

    def run_loading(self, run: RunInfo) -> None:
        for variable, value in (self._around | self._of_run.get(run.id, {})).items():
            variable.set(value)

    @contextmanager
    def installed(self, registry: Registry) -> Iterator[None]:
        registry.hooks = registry.hooks.added(self)
        try:
            yield
        finally:
            registry.hooks = Hooks([each for each in registry.hooks.middleware if each is not self])


def _in_force() -> dict[ContextVar[Any], Any]:
    return {key: value for key, value in copy_context().items() if key.name.startswith(_PREFIX)}
