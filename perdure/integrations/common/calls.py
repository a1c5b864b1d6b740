"""What the adapters share: a framework's call as a step, and its approval as perdure's."""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypedDict, TypeVar

from perdure.approvals.request import checked_terms, require_approval
from perdure.approvals.types import Denied
from perdure_actors.lowlevel import NonRetryable, handler_context, in_handler, watched_copy
from perdure_actors.public import ConfigError, NotDurable, Retry, Step, current_step
from perdure_supervisor import Limit

T = TypeVar("T")
Body = Callable[[], Awaitable[Any]]


class StepOptions(TypedDict, total=False):
    """The options of `@step` that apply to a model request or a tool call."""

    retry: Retry | None
    timeout: float | timedelta | None
    at_most_once: bool
    limit: Limit | None


class ChangeLost(NotDurable, NonRetryable):
    """A tool changed an object of the handler's, which replay would not do again."""


def in_step() -> bool:
    try:
        current_step()
    except NotDurable:
        return False
    return True


def keep_from_steps(*variables: ContextVar[Any]) -> None:
    """From now on, this run's steps do not see what its handler sets these to."""
    for variable in variables if in_handler() else ():
        handler_context("An agent").set_for_handler(variable, variable.get())


def checked(options: StepOptions | None, what: str) -> StepOptions:
    known = StepOptions.__annotations__.keys()
    options = {} if options is None else options
    if not isinstance(options, dict) or not options.keys() <= known:
        raise ConfigError(f"{what} is {options!r}. Give a dict with any of: {', '.join(known)}.")
    _new_step(what, **options)
    return options


async def recorded(name: str, call: dict[str, Any], body: Body, options: StepOptions) -> Any:
    """Run `body` as a step that `call` identifies. Only its result is stored."""
    return await _step(name, "args" in call, **options)(call, body)


async def _run(call: object, body: Body) -> Any:
    return await body()


def step_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:200]


def _new_step(name: str, is_tool: bool = False, **options: Any) -> Step[[object, Body], Any]:
    effect = (lambda call, body: effect_of(call)) if is_tool else None
    return Step(_run, step_name(name), identity=lambda call, body: call, effect=effect, **options)


_step: Callable[..., Step[[object, Body], Any]] = lru_cache(maxsize=4096)(_new_step)


def effect_of(call: dict[str, Any]) -> str:
    """A tool call's arguments alone: a model that starts over gives the same call a new id."""
    args = call["args"] or "{}"
    text = args if isinstance(args, str) else json.dumps(args, default=str)
    with suppress(ValueError, RecursionError):  # a custom tool's input is any text
        text = json.dumps(json.loads(text, parse_float=_number), sort_keys=True)
    return text


def _number(text: str) -> float:
    """In JSON, 5 and 5.0 are one number."""
    return int(number) if (number := float(text)).is_integer() else number


@contextmanager
def lent(value: T, what: str, fix: str) -> Iterator[T]:
    """A tool's own copy of the handler's data. A client, or what holds one, is passed as it is.

    Replay skips the tool, so a change would be there before a crash and gone after it. Refusing it
    shows that on the first run.
    """
    own, has_changed = watched_copy(value)
    yield own
    if has_changed():
        raise ChangeLost(
            f"A tool changed {what}, which replay would not do again. Return the change, or {fix}."
        )


class Approver:
    """Asks a person about tool calls, on the terms that the adapter was given."""

    def __init__(self, timeout: float | timedelta | None, scopes: Sequence[Any]) -> None:
        # Checked now, and not when a model first calls such a tool, which may be weeks later.
        self._terms = checked_terms(timeout, scopes)

    async def refusal(self, tool: str, args: Any) -> str | None:
        """What to tell the model if the call is denied, and None if it may go ahead."""
        try:
            await require_approval(tool, args, *self._terms)
        except Denied as denial:
            # Who decided is for the audit trail, not for the model's provider.
            return str(Denied(tool, denial.reason))
        return None
