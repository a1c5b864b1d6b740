"""Calls that are put together now and started later, by this run or by any worker."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from perdure_actors.api.run import Run
from perdure_actors.api.tasks import Startable
from perdure_actors.arguments.signature import Signature
from perdure_actors.model.context import Runs, handler_context
from perdure_actors.model.definitions import Definition, Registry, Target
from perdure_actors.model.messages import run_id_for
from perdure_actors.model.options import Budget
from perdure_streams.errors import ConfigError
from perdure_streams.protocol.ids import split_address


class ManagedCall:
    """Implements `PreparedCall` of model/context.py."""

    def __init__(self, runs: Runs, target: Target, args: Any, kwargs: Any) -> None:
        self._runs, self._target = runs, replace(target, managed=True)
        self._arguments = target.definition.signature.copy(args, kwargs)
        self.name, self.id = target.definition.name, target.options.get("id")
        self.waits = target.address is not None or self.id is not None

    async def start(self, id: str | None = None) -> Run[Any]:
        target = self._target
        if id is not None:
            target = replace(target, options=target.options | {"id": id})
        run_id = await self._runs.send(target, *self._arguments)
        return Run(run_id, self._runs.registry, target.definition)


async def _elsewhere() -> None:
    """Stands for code that this worker need not have."""


class _Dumped(Signature):
    """Takes one argument: all the arguments of the real call, already as plain data."""

    def dump(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], list_cache: object = None
    ) -> dict[str, Any]:
        return dict(args[0])


class StoredCall(BaseModel, frozen=True):
    """A call as data, which an actor can keep in its state and start without having its code."""

    name: str
    address: str | None
    queue: str
    arguments: dict[str, Any]
    options: dict[str, Any]
    budget: Budget | None

    @classmethod
    def of(cls, call: object, args: Sequence[Any], registry: Registry) -> "StoredCall":
        """Check and store a call of a task or a handler of the app that has this `registry`."""
        if not isinstance(call, Startable) or call.target.definition.registry is not registry:
            raise ConfigError(
                f"{getattr(call, '__name__', type(call).__name__)} is not a task of the app "
                f"{registry.name}, nor a handler of one actor, like Report.ref(key).build."
            )
        definition, options = call.target.definition, dict(call.target.options)
        if "id" in options:
            raise ConfigError(f"Leave id out of the options of {definition.name}. Pass it as id=.")
        budget: Any = options.pop("budget", None)
        signature = definition.signature
        return cls(
            name=definition.name,
            address=call.target.address,
            queue=definition.queue,
            arguments=signature.with_defaults(signature.dump(args, {}), args, {}),
            options=options,
            budget=budget,
        )

    @property
    def key(self) -> str | None:
        """Its actor's key, or None for a task."""
        return split_address(self.address)[1] if self.address else None

    async def start(self, id: str, *, numbered: bool) -> str:
        """In a handler, start a run and give its id. Raises `Conflict` if another run has that.

        Say `numbered` if you never use the id again. Retention then keeps no tombstone for it.
        """
        context = handler_context("A stored call")
        target = self._target(id, context.registry, numbered)
        return await context.runs.send(target, (self.arguments,), {})

    def tell(self, id: str, label: int | str | None = None) -> str:
        """Start a `numbered` run without waiting, and give its id.

        The run finds `label` in `info.options["label"]`. It is stored in the clear.
        """
        context = handler_context("A stored call")
        target = self.numbered(id, context.registry, label)
        context.tell(target, (self.arguments,))
        return run_id_for(target, "")

    def numbered(self, id: str, registry: Registry, label: int | str | None) -> Target:
        """What `tell` sends to. Its one argument is `arguments`."""
        return replace(self._target(id, registry, True), label=label)

    def _target(self, id: str, registry: Registry, numbered: bool) -> Target:
        signature = _Dumped(_elsewhere, self.name)
        definition = Definition(self.name, _elsewhere, signature, registry, None, self.queue)
        options: Any = self.options | {"id": id, "budget": self.budget}
        return Target(definition, self.address, options, numbered=numbered)
