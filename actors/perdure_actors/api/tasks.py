"""Tasks: actors with no state that end after one message."""

import copy
from collections.abc import Awaitable, Callable
from functools import update_wrapper
from typing import Generic, ParamSpec, Self, TypeVar, Unpack

from perdure_actors.api.run import Run
from perdure_actors.api.system_names import reserve
from perdure_actors.arguments.callables import CoroutineFunction, require_async
from perdure_actors.arguments.signature import Signature
from perdure_actors.model.context import context_for
from perdure_actors.model.definitions import BUILT_IN, Definition, Registry, Target, check_name
from perdure_actors.model.options import DEFAULT_QUEUE, Options, check_when_busy, checked

P = ParamSpec("P")
R = TypeVar("R")


class Startable(CoroutineFunction, Generic[P, R]):
    """What a task and an actor's handler have in common."""

    target: Target

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # This makes it a routine to `inspect`, and the OpenAI Agents SDK takes only those as tools.
        return self

    def options(self, **options: Unpack[Options]) -> Self:
        """A copy that makes its calls with these options."""
        target, other = self.target, copy.copy(self)
        merged = target.options | checked(options)
        check_when_busy(merged, target.address)
        other.target = Target(target.definition, target.address, merged, target.managed)
        return other

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Start a run and wait for its result."""
        target = self.target
        result: R = await context_for(target.definition.registry).call(target, args, kwargs)
        return result

    async def _start(self, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        definition = self.target.definition
        context = context_for(definition.registry)
        return Run(await context.send(self.target, args, kwargs), context.registry, definition)


class Task(Startable[P, R]):
    """A function that `@app.task` has marked. Each call of it is a run."""

    def __init__(
        self,
        fn: Callable[P, Awaitable[R]],
        registry: Registry | None,
        name: str | None = None,
        queue: str = DEFAULT_QUEUE,
        compact: bool = False,
        pinned: bool = False,
    ) -> None:
        """Without a registry it is one of perdure's own, which every app has."""
        require_async(fn, "task")
        update_wrapper(self, fn)
        self.fn = fn
        self.name = check_name("The name of a task", name or fn.__name__)
        definition = Definition(
            self.name, fn, Signature(fn, self.name), registry, None, queue, compact, pinned=pinned
        )
        self.target = Target(definition, None, {})
        reserve("task", self.name, fn, system=registry is None)
        if registry is None:
            BUILT_IN[self.name] = definition
        else:
            registry.add(definition)

    async def spawn(self, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        """Start a run, and return once its message is durable."""
        return await self._start(*args, **kwargs)

    def get_run(self, id: str) -> Run[R]:
        definition = self.target.definition
        return Run(id, definition.registry, definition)
