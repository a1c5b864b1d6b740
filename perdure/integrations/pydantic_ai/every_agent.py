"""Makes every agent that a block of a handler runs durable, wherever it was defined."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import wrapt
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability

from perdure.integrations.pydantic_ai.capability import Durability
from perdure_actors.lowlevel import in_handler

_durability: ContextVar[Durability[Any] | None] = ContextVar("perdure.durability", default=None)


@contextmanager
def durable_agents(*, name: str = "agent", **options: Any) -> Iterator[None]:
    """In this block of a handler, an agent without `Durability` gets one with these options.

    Their steps all begin with `name`, as pydantic-ai may name an agent after whichever variable
    it was first run through. Outside a handler this does nothing.
    """
    _wrap_runs()
    token = _durability.set(Durability(name=name, **options))
    try:
        yield
    finally:
        _durability.reset(token)


@cache
def _wrap_runs() -> None:
    def with_durability(start: Any, agent: Any, args: Any, kwargs: Any) -> Any:
        if (durability := _durability.get()) is not None and in_handler():
            given = [*(kwargs.get("capabilities") or ())]
            roots = [agent.effective_root_capability, *given]
            if not any(isinstance(r, AbstractCapability) and Durability._find_in(r) for r in roots):
                kwargs = kwargs | {"capabilities": [*given, durability]}
        return start(*args, **kwargs)

    wrapt.wrap_function_wrapper(Agent, "iter", with_durability)
