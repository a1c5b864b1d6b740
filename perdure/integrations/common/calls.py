"""What the adapters share: a framework's call as a step, and its approval as perdure's."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypedDict

from perdure.approvals.request import checked_terms, require_approval
from perdure.approvals.types import Denied
from perdure.integrations.common.client_retries import without_client_retries
from perdure.integrations.common.lending import lent as lent
from perdure.integrations.common.mocking import Body as Body
from perdure.integrations.common.mocking import Described
from perdure_actors.lowlevel import handler_context, in_handler
from perdure_actors.public import ConfigError, NotDurable, Retry, Step, current_step
from perdure_supervisor import Limit


class StepOptions(TypedDict, total=False):
    """The options of `@step` that apply to a model request or a tool call."""

    retry: Retry | None
    timeout: float | timedelta | None
    at_most_once: bool
    limit: Limit | None
    transcript: bool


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
    if not isinstance(given := options.get("transcript", True), bool):
        raise ConfigError(f"{what} has transcript={given!r}. Give True or False.")
    _new_step(what, **options)
    return options


async def recorded(name: str, call: dict[str, Any], body: Body, options: StepOptions) -> Any:
    """Run `body` as a step that `call` identifies. A `Described` body gives its transcript."""
    if "args" not in call and (options.get("limit") is not None or options.get("at_most_once")):
        body = _with_one_request(body, options.get("retry"))
    return await _step(name, "args" in call, **options)(call, body)


def declare(name: str, options: StepOptions) -> None:
    """Make a step known before any run needs it. A run then parks if a deploy renames it."""
    _step(name, False, **options)


def _with_one_request(body: Body, retry: Retry | None) -> Body:
    inner = body.body if isinstance(body, Described) else body

    async def run() -> Any:
        with without_client_retries(retry):
            return await inner()

    if not isinstance(body, Described):
        return run
    own = copy(body)
    own.body = run
    return own


async def _run(call: object, body: Body) -> Any:
    return await body()


def _asked(call: dict[str, Any], body: Body) -> Mapping[str, Any]:
    return body.asked() if isinstance(body, Described) else call


async def _stand_in(result: Any, call: object, body: Body) -> Any:
    return await body.stand_in(result) if isinstance(body, Described) else result


@lru_cache(maxsize=4096)
def step_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:200]


def _new_step(name: str, is_tool: bool = False, **options: Any) -> Step[[object, Body], Any]:
    effect = (lambda call, body: effect_of(call)) if is_tool else None
    options |= {"transcript": options.get("transcript", True) and _asked, "stand_in": _stand_in}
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
