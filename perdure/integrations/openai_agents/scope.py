"""What the wrappers of models and tools know of the DurableRunner that they are under."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from perdure.integrations.common.calls import Approver, StepOptions, keep_from_steps
from perdure.integrations.common.unadapted import recorded_agents
from perdure.integrations.openai_agents.calls import OpenAICall
from perdure_actors.public import PerdureError

#: Where `as_step` leaves its options on a tool or a session, and `not_a_step` leaves None.
OPTIONS = "_perdure_options"


@dataclass(frozen=True)
class Scope:
    """The options and the tool calls of one `DurableRunner.run`."""

    stream: bool
    model_step: StepOptions
    tool_step: StepOptions
    approver: Approver
    #: The agents whose calls are recorded, by `id()`.
    agents: dict[int, Any]
    #: The calls that the models have asked for, by the tool's name, the call's id and arguments.
    calls: dict[tuple[str, str, str], OpenAICall] = field(default_factory=dict)
    #: The SDK turns a tool's error into text for the model, which may then call the tool again.
    #: perdure's own errors, such as OutcomeUnknown, are kept here to end the agent's run instead.
    fatal: list[Exception] = field(default_factory=list)
    #: What to tell the model of each call that has begun, by its id, if the turn goes no further.
    begun: dict[str, list[Any]] = field(default_factory=dict)

    def call(self, name: str, call_id: str, arguments: str) -> OpenAICall:
        key = name, call_id, arguments
        return self.calls.get(key) or self.calls.setdefault(key, OpenAICall.of(*key, [call_id]))

    def check(self) -> None:
        if self.fatal:
            raise self.fatal[0]

    @contextmanager
    def guarded(self, kind: type[Exception] = PerdureError) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.fatal.append(error)
            raise


active: ContextVar[Scope | None] = ContextVar("perdure.openai_agents", default=None)
#: In a tool's step, the worker's event loop.
in_tool: ContextVar[object] = ContextVar("perdure.openai_agents.tool", default=None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    # An agent that a tool runs with the plain Runner is not under this DurableRunner.
    keep_from_steps(active, recorded_agents)
    token, agents = active.set(scope), recorded_agents.set(scope.agents)
    try:
        yield
    except Exception:
        scope.check()
        raise
    else:
        scope.check()
    finally:
        active.reset(token)
        recorded_agents.reset(agents)
