"""The handle of a run. It works the same inside a handler and outside."""

import zlib
from collections.abc import AsyncIterator
from typing import Any, Generic, Literal, TypeVar

from perdure_actors.api.steps import step
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import context_for
from perdure_actors.model.definitions import Definition, Registry
from perdure_actors.model.options import UNTIL_AVAILABLE, Budget, top_up_amounts
from perdure_actors.model.status import Event, Status, StepRecord
from perdure_streams.codec.codec import codec_for, flatten_or_describe
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol import commands
from perdure_streams.protocol.ids import check_key
from perdure_streams.protocol.limits import KEY_BYTES

T_co = TypeVar("T_co", covariant=True)
OnDivergence = Literal["park", "keep", "rerun"]
#: For a fork whose step is to run.
NO_RESULT: Any = object()


def _check_choice(on_divergence: object) -> None:
    if on_divergence not in ("park", "keep", "rerun"):
        raise InvalidArguments(
            f'on_divergence is {on_divergence!r}. Use "park", "keep" or "rerun".'
        )


@step(name="perdure.status", retry=UNTIL_AVAILABLE)
async def _status(run_id: str) -> Status:
    """A status changes, so a handler reads it through a step."""
    client: Any = context_for(None)
    status: Status = await client.status(run_id)
    return status


@step(name="perdure.budget", retry=UNTIL_AVAILABLE)
async def _own_budget(run_id: str) -> Budget | None:
    client: Any = context_for(None)
    budget: Budget | None = await client.own_budget(run_id)
    return budget


class Run(Generic[T_co]):
    """Stands for one run by its id. Making one asks nothing of the server."""

    __slots__ = ("_definition", "_registry", "id")

    def __init__(
        self, id: str, registry: Registry | None, definition: Definition | None = None
    ) -> None:
        # A message's id holds its actor's escaped key as well as its own.
        self.id = check_key("The id of a run", id, 5 * KEY_BYTES)
        self._registry, self._definition = registry, definition

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and (self.id, self._registry) == (other.id, other._registry)

    def __hash__(self) -> int:
        # Not the hash of a string, which would order a set of runs anew in each process.
        return zlib.crc32(self.id.encode())

    async def result(self) -> T_co:
        """Wait for the run's value, or raise its exception."""
        context = context_for(self._registry)
        definition = self._definition or context.registry.find((await self.status()).name)
        codec = definition.signature.result if definition else codec_for(Any)
        value: T_co = await context.result(self.id, codec)
        return value

    async def status(self) -> Status:
        context: Any = context_for(self._registry)
        status: Status = await (_status if context.in_handler else context.status)(self.id)
        return status

    def events(self, after: int | str = 0, *, descendants: bool = False) -> AsyncIterator[Event]:
        """The run's events after this number: the past, and then live until the run ends.

        With `descendants`, those of its whole tree until all have ended, after an event's `cursor`.
        """
        context: Any = context_for(self._registry)
        if context.in_handler:
            raise NotDurable("Events arrive over time, so a handler must read them in a step.")
        events: AsyncIterator[Event] = context.events(self.id, after, descendants)
        return events

    async def signal(self, name: str, value: object = None) -> None:
        """Send a value to `wait_signal`. It is kept until the run takes it."""
        name = check_key("The name of a signal", name)
        plain = flatten_or_describe(value, f"the signal {name}")
        await context_for(self._registry).signal(self.id, name, plain)

    async def cancel(self, force: bool = False) -> None:
        """Ask the run and its child tasks to stop. With `force`, none of their code runs.

        It returns once the request is stored. A second cancel without `force` does nothing.
        """
        await context_for(self._registry).cancel(self.id, force)

    async def steps(self) -> list[StepRecord]:
        """The steps that have ended, in order, with what each was asked and what it gave."""
        steps: list[StepRecord] = await self._client("A run's steps change").steps(self.id)
        return steps

    async def resume(
        self, on_divergence: OnDivergence = "park", fresh: bool = False, *, at: int | None = None
    ) -> None:
        """Run a failed, cancelled or parked run again. Unless `fresh`, finished steps are kept.

        With `at`, the `seq` of one of its steps, it goes on from before that step.

        After a refusal such as `BudgetExceeded` or `Denied`, the children that the run still
        awaited are tried again too. A child that was cancelled with the run keeps what is left of
        its `delay`, and stays cancelled if the run never awaits it. A delayed run that is itself
        resumed starts at once.
        """
        _check_choice(on_divergence)
        if at is None:
            await context_for(self._registry).resume(self.id, on_divergence, fresh)
        elif fresh:
            raise InvalidArguments("fresh= goes back to the start, and at= to a step. Keep one.")
        else:
            await self._client("resume(at=) reads the run").rewind(self.id, at, on_divergence)

    async def fork(
        self,
        at: int,
        result: object = NO_RESULT,
        id: str | None = None,
        key: str | None = None,
        *,
        on_divergence: OnDivergence = "park",
    ) -> "Run[T_co]":
        """Start a new run that has this one's records from before the step whose `seq` is `at`.

        `result` stands in for that step's. A message forks into a new actor, with this `key`.

        The fork's random values are this run's up to the step, and then its own. Its
        `current_run().id` and its actor's `key` are its own from the start.
        """
        _check_choice(on_divergence)
        client = self._client("fork() reads the run")
        forked = await client.fork(self.id, at, result, id, key, on_divergence)
        return Run(forked, self._registry, self._definition)

    def _client(self, reason: str) -> Any:
        context = context_for(self._registry)
        if context.in_handler:
            raise NotDurable(f"{reason}, so a handler must call this in a step.")
        return context

    async def top_up(self, tokens: int = 0, cost: float = 0.0) -> None:
        """Raise the budget that the run was started with. A failed run still needs a resume."""
        context: Any = context_for(self._registry)
        budget = await (_own_budget if context.in_handler else context.own_budget)(self.id)
        if budget is None:
            raise InvalidArguments(
                f"The run {self.id} has no budget of its own. Top up the run or the project that "
                "the BudgetExceeded names."
            )
        amounts = top_up_amounts(budget, tokens, cost, f"the run {self.id}")
        await context.order(commands.top_up, self.id, *amounts)

    async def delete(self) -> None:
        """Cancel and erase the run, with its child tasks."""
        await context_for(self._registry).delete_run(self.id)
