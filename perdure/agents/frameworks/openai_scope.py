"""What the wrappers of models and tools know of the DurableRunner that they are under."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from perdure.agents.frameworks.calls import StepOptions
from perdure_streams.errors import PerdureError


@dataclass(frozen=True)
class Scope:
    stream: bool
    model_step: StepOptions
    tool_step: StepOptions
    #: The SDK turns a tool's error into text for the model, which may then call the tool again.
    #: perdure's own errors, such as OutcomeUnknown, are kept here to end the agent's run instead.
    fatal: list[Exception] = field(default_factory=list)

    def check(self) -> None:
        if self.fatal:
            raise self.fatal[0]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except PerdureError as error:
            self.fatal.append(error)
            raise


active: ContextVar[Scope | None] = ContextVar("perdure.openai_agents", default=None)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = active.set(scope)
    try:
        yield
    except Exception:
        scope.check()
        raise
    else:
        scope.check()
    finally:
        active.reset(token)
