"""Fleet-wide limits on how many steps run at once, and how many start in a period.

This is the side of the step, which asks for a permit. limit_state.py has the side that grants it.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache, partial
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any, Literal

from pydantic import SecretBytes, SecretStr

from perdure_actors.lowlevel import check_key, flatten, seconds
from perdure_actors.public import (
    Attempt,
    ConfigError,
    Deadlock,
    InvalidArguments,
    LimitExceeded,
    Unstorable,
)
from perdure_supervisor.sync.limit_deadlocks import Permit
from perdure_supervisor.sync.limit_line import DEFAULT_TERMS
from perdure_supervisor.sync.limit_queue import NESTED, NEW, STARTED
from perdure_supervisor.sync.limit_state import CROWDED, LimitState

# A step that is over this soon needs no report of its start: its release is one.
REPORT_SECONDS = 0.01

#: The permits of the running step and of those that it is nested in, outermost first.
_held: ContextVar[tuple[Permit, ...]] = ContextVar("perdure.permits", default=())


class _Handlers:
    """Those of one limit's actor. A reference would bind them anew for each step."""

    def __init__(self, actor: str) -> None:
        ref = LimitState.ref(actor)
        self.request, self.release, self.set_terms = ref.request, ref.release, ref.set_terms
        self.started, self.unused = ref.started, ref.unused


_handlers_of = lru_cache(1024)(_Handlers)


class _StartReport:
    """Tells the limit once a step has started, which may be long after its grant."""

    def __init__(self, attempt: Attempt, permits: _Handlers, ticket: str, longest: float) -> None:
        self._attempt, self._permits, self._ticket = attempt, permits, ticket
        self._longest_pause = longest
        self._look_in(REPORT_SECONDS)

    def _look_in(self, pause: float) -> None:
        self.timer = asyncio.get_running_loop().call_later(pause, self._look, pause)

    def _look(self, pause: float) -> None:
        if self._attempt.started:
            self._attempt.tell(self._permits.started, self._ticket)
        else:
            self._look_in(min(2 * pause, self._longest_pause))


class Limit:
    """For `@step(limit=)`. Every step with a limit of this name shares it, on every worker.

    At most `concurrency` attempts run at once, and those that start in any period `per` weigh at
    most `rate` together. `weight` is a number, or a function of the step's arguments.

    With a `key` there is one such limit for each project, or for each value of that function.

    A step that gets a permit and does not start costs no rate, unless the limit cannot be told, as
    when the worker dies. A plain `def` step cannot be interrupted, so it keeps its permit until it
    returns.
    """

    def __init__(
        self,
        name: str,
        concurrency: int | None = None,
        rate: float | None = None,
        per: float | timedelta = 1.0,
        weight: float | Callable[..., float] | None = None,
        key: Literal["project"] | Callable[..., object] | None = None,
    ) -> None:
        self.name, self.key = check_key("The name of a limit", name), key
        self.concurrency, self.rate = concurrency, rate
        self.per = seconds(per, f"The per of the limit {name}", positive=True)
        self.weight = 1 if weight is None else weight
        if concurrency is None and rate is None:
            raise ConfigError(f"The limit {name} limits nothing. Give concurrency=, rate= or both.")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ConfigError(f"The limit {name} has concurrency={concurrency!r}. Use 1 or more.")
        if rate is not None and not (_is_amount(rate) and rate > 0):
            raise ConfigError(f"The limit {name} has rate={rate!r}. Use a number over 0.")
        if rate is None and weight is not None:
            raise ConfigError(
                f"The limit {name} has a weight, which only a rate counts. Add rate=."
            )
        if not (key is None or callable(key) or (isinstance(key, str) and key == "project")):
            raise ConfigError(  # which must not quote it, as it may be an API key
                f'The key of the limit {name} is neither "project" nor a function. '
                "Give one of those, such as key=lambda api_key, *_, **__: api_key."
            )
        for what, fn in ("weight", weight), ("key", key):
            if _is_async(fn):
                raise ConfigError(
                    f"The {what} of the limit {name} is async, and would never be awaited. "
                    "Make it a plain def."
                )
        if key is not None:
            check_key("The name of a limit with its key's digest", f"{name}#{bytes(16).hex()}")
        if not callable(self.weight):
            try:
                self._weigh((), {})
            except (InvalidArguments, LimitExceeded) as error:
                raise ConfigError(str(error)) from None
        per_ms = math.ceil(round(self.per * 1000, 2))  # up, but not for the noise in a float
        self._numbers = (concurrency, None if rate is None else float(rate), per_ms)

    def __repr__(self) -> str:
        return f"Limit({self.name!r})"

    def _weigh(self, args: Any, kwargs: Any) -> float:
        if self.rate is None:
            return 0.0
        weight = self.weight
        if callable(weight):
            weight = self._call("weight", weight, args, kwargs)
        if not _is_amount(weight):
            raise InvalidArguments(
                f"The weight for the limit {self.name} is {weight!r}. Give a number, 0 or more."
            )
        if weight > self.rate:
            raise LimitExceeded(
                f"A call that weighs {weight:g} can never pass the limit {self.name}, whose rate "
                f"is {self.rate:g}. Make the call smaller, or raise both rate= and per=."
            )
        return float(weight)

    def _call(self, what: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except TypeError as error:
            raise InvalidArguments(
                f"The {what} function of the limit {self.name} failed: {error}. It is given all "
                "of the step's arguments, so end its parameters with *_, **__ if it needs fewer."
            ) from error

    def _actor_key(self, attempt: Attempt) -> str:
        """A key's value may be a secret, so only its keyed digest leaves this function."""
        if self.key is None:
            return self.name
        value: object = attempt.run.project
        if callable(self.key):
            value = self._call("key", self.key, attempt.args, attempt.kwargs)
        if isinstance(value, SecretStr | SecretBytes):
            value = value.get_secret_value()
        try:
            plain = flatten(value, "a key")
        except Unstorable:
            raise InvalidArguments(
                f"The key for the limit {self.name} is of type {type(value).__name__}, which is "
                "not plain data. Give a string, a number or a tuple of them."
            ) from None
        return f"{self.name}#{attempt.run.vault.digest([self.name, plain]).hex()}"

    @asynccontextmanager
    async def around_step(self, attempt: Attempt) -> AsyncIterator[None]:
        weight, actor = self._weigh(attempt.args, attempt.kwargs), self._actor_key(attempt)
        permits, run = _handlers_of(actor), attempt.run
        # The limit may remember a project's share after the project has been erased.
        project = run.vault.digest(run.project).hex() if run.project else ""
        terms = await attempt.share() if project else DEFAULT_TERMS
        standing = (project, run.priority, _stage_of(attempt), *terms)
        request = (weight, *self._numbers, list(_held.get()), *standing)
        what = f"the limit {self.name}"
        async with attempt.hold(what, permits.request, permits.release, *request) as (
            ticket,
            answer,
        ):
            if isinstance(answer, str):
                raise Deadlock(answer)
            if answer is CROWDED:
                raise LimitExceeded(
                    f"The limit {self.name} has no room for more waiters. Start fewer runs at "
                    "once, or divide it with key=."
                )
            # A long line may have been joined under terms that have changed since.
            if project and (terms := await attempt.share()) != tuple(answer or DEFAULT_TERMS):
                attempt.tell(permits.set_terms, project, *terms)
            report = None
            token = _held.set((*_held.get(), (actor, ticket)))
            try:
                if weight:
                    await attempt.cleared()
                    report = _StartReport(attempt, permits, ticket, self.per / 10)
                yield
            finally:
                with suppress(ValueError):  # the collector closes a lost task in another context
                    _held.reset(token)
                if report is not None:
                    report.timer.cancel()
                if weight and not attempt.started:  # a budget refused it, or it was given up
                    attempt.tell(permits.unused, ticket)


def _stage_of(attempt: Attempt) -> int:
    return NESTED if attempt.nested else STARTED if attempt.under_way else NEW


def _is_async(given: object) -> bool:
    fn = given.func if isinstance(given, partial) else given
    return any(iscoroutinefunction(f) or isasyncgenfunction(f) for f in (fn, type(fn).__call__))


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e18
