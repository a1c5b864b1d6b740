"""Charges every billed reply to the step that asked for it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import wrapt
from pydantic import BaseModel
from pydantic_ai import Agent, ModelResponse, RequestUsage, RunContext, RunUsage
from pydantic_ai._model_request_attempts import carried_attempts
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from perdure.integrations.common.calls import in_step
from perdure.integrations.common.pricing import Meter
from perdure_actors.public import current_step

# The providers' names of TestModel and FunctionModel, which nobody is billed for.
_FREE = ("test", "function")
_CHARGED = "_perdure_charged"


@dataclass
class Tally:
    """A step's own copy of the agent run's usage, and how much of its growth has been charged."""

    usage: RunUsage
    before: RunUsage
    charged: RunUsage = field(default_factory=RunUsage)
    #: The models that the step has been about to ask.
    asked: list[Model] = field(default_factory=list)

    def has_grown(self) -> bool:
        return vars(self.usage) != vars(self.before)

    def added(self) -> RunUsage:
        return self.usage - self.before


_tally: ContextVar[Tally | None] = ContextVar("perdure.tally", default=None)


@contextmanager
def tallied(usage: RunUsage) -> Iterator[Tally]:
    """For the body of an agent's step. The agents that it runs are charged too."""
    tally = Tally(copy(usage), copy(usage))
    _charge_inner_agents()
    token = _tally.set(tally)
    try:
        yield tally
    finally:
        _tally.reset(token)
        # What a tool has added by itself, or by a direct request to a model.
        if tally.has_grown():
            rest = tally.added() - tally.charged
            tokens = max(rest.input_tokens, 0), max(rest.output_tokens, 0)
            if (cost := max(float(rest.cost or 0), 0)) or any(tokens):
                current_step().usage(*tokens, cost)


def is_tallied() -> bool:
    return _tally.get() is not None


def leaves(model: Model) -> Iterator[Model]:
    """The models that a request to this one may reach."""
    if isinstance(model, WrapperModel):
        yield from leaves(model.wrapped)
    elif isinstance(model, FallbackModel):
        for member in model.models:
            yield from leaves(member)
    else:
        yield model


async def require_price(model: Model) -> None:
    for leaf in leaves(model):
        if (tally := _tally.get()) is not None:
            tally.asked.append(leaf)
        if leaf.system not in _FREE:
            _charge_unparsed_replies(type(leaf))
            await _meter_of(leaf).require_price()


@cache
def _charge_unparsed_replies(kind: type) -> None:
    """A reply that pydantic-ai cannot make a response of has been billed all the same."""

    def charged(parse: Any, model: Model, args: Any, kwargs: Any) -> Any:
        try:
            return parse(*args, **kwargs)
        except Exception as error:
            reply = args[0] if args else kwargs.get("response")
            # A class and its base may both be wrapped.
            if in_step() and isinstance(reply, BaseModel) and _CHARGED not in vars(error):
                vars(error)[_CHARGED] = True
                _meter_of(model).charge_reply(reply.model_dump(by_alias=True, warnings=False))
            raise

    if hasattr(kind, "_process_response"):
        wrapt.wrap_function_wrapper(kind, "_process_response", charged)


def _meter_of(model: Model) -> Meter:
    return Meter(model.model_name, model.system, model.base_url)


def charge(
    response: ModelResponse, model: Model | None = None, counted_in: RunUsage | None = None
) -> None:
    """Add a response to the running step's usage. `counted_in` is where its agent run adds it."""
    usage = copy(response.usage)
    if usage.cost is None:
        with suppress(LookupError, ValueError):  # a model with no published price
            usage.cost = response.cost().total_price
    _charge(usage, response.model_name, response.provider_name, model, counted_in)
    _charge_attempts(response.failed_attempts or (), model, counted_in)


def charge_failure(
    error: BaseException, model: Model | None = None, counted_in: RunUsage | None = None
) -> None:
    """A fallback model may have been sent replies, and have rejected them."""
    _charge_attempts([*getattr(error, "attempts", ()), *carried_attempts(error)], model, counted_in)


def _charge_attempts(
    attempts: Iterable[Any], model: Model | None, counted_in: RunUsage | None
) -> None:
    for attempt in attempts:
        if attempt.usage is not None:
            _charge(attempt.usage, attempt.model_name, attempt.provider_name, model, counted_in)


def _charge(
    usage: RequestUsage,
    name: str | None,
    provider: str | None,
    model: Model | None,
    counted_in: RunUsage | None,
) -> None:
    tally = _tally.get()
    asked = [*leaves(model)] if model is not None else tally.asked if tally else []
    # A reply may name a dated version of the model, or the file that it was loaded from.
    named = [each for each in asked if (name or "").startswith(each.model_name)]
    likely = sorted(named, key=lambda each: -len(each.model_name)) or asked
    meter = _meter_of(likely[0]) if likely else Meter(name or "", provider)
    counts = {key: count for key, count in vars(usage).items() if key.endswith("_tokens")}
    meter.charge(counts, answered_by=name, billed=None if usage.cost is None else float(usage.cost))
    if tally and tally.usage is counted_in:
        tally.charged.incr(usage)


class Charging(AbstractCapability[Any]):
    """For an agent that runs inside a step, such as a tool's."""

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        await require_price(request_context.model)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        charge(response, request_context.model, ctx.usage)
        return response


@cache
def _charge_inner_agents() -> None:
    """An agent that a tool runs need not have `Durability`, nor be given `ctx.usage`."""

    def with_charging(start: Any, agent: Any, args: Any, kwargs: Any) -> Any:
        if is_tallied():
            kwargs = kwargs | {"capabilities": [*(kwargs.get("capabilities") or ()), Charging()]}
        return start(*args, **kwargs)

    wrapt.wrap_function_wrapper(Agent, "iter", with_charging)
