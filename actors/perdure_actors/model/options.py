"""The options of calls and steps."""

import math
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from perdure_actors.arguments.callables import plain_result, require_plain
from perdure_actors.durations import Duration, seconds
from perdure_actors.model.status import NANO
from perdure_streams.errors import ConfigError, InvalidArguments, Unavailable
from perdure_streams.protocol.ids import check_key
from perdure_streams.protocol.limits import TOP_PRIORITY
from perdure_streams.protocol.tags import check_tags

DEFAULT_QUEUE = "default"


@dataclass(frozen=True)
class Budget:
    """What a run and all its descendants may spend together."""

    tokens: int | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.tokens, self.cost) if limit is not None]
        if not limits or not all(type(n) in (int, float) and 0 <= n < 1e18 for n in limits):
            raise ConfigError(f"{self} is not a budget. Give tokens=, cost= or both, as numbers.")

    @property
    def stored(self) -> tuple[int | None, int | None]:
        """Whole tokens, and the cost in billionths."""
        tokens = None if self.tokens is None else math.ceil(self.tokens)
        return tokens, None if self.cost is None else min(round(self.cost * NANO), 2**62)

    def raised(self, tokens: int, billionths: int) -> "Budget":
        cost = self.stored[1]
        return Budget(
            None if self.tokens is None else self.tokens + tokens,
            self.cost if cost is None or not billionths else (cost + billionths) / NANO,
        )


def top_up_amounts(budget: Budget, tokens: int, cost: float, whose: str) -> tuple[int, int]:
    """Those of a top-up of this budget, with the cost in billionths."""
    are_numbers = type(tokens) is int and type(cost) in (int, float)
    if not (are_numbers and 0 <= tokens < 2**52 and 0 <= cost < 2**52 / NANO and (tokens or cost)):
        raise InvalidArguments(
            f"Cannot top up by tokens={tokens!r} and cost={cost!r}. Give a whole number of tokens, "
            "a cost or both, over 0."
        )
    if (tokens and budget.tokens is None) or (cost and budget.cost is None):
        limited = "cost" if budget.tokens is None else "tokens"
        raise InvalidArguments(
            f"The budget of {whose} limits only {limited}. Top it up with {limited}= alone."
        )
    return tokens, round(cost * NANO)


class Options(TypedDict, total=False):
    """What `.options()` takes."""

    id: str | None
    on_conflict: Literal["raise", "existing"]
    delay: Duration | None
    timeout: Duration | None
    queue: str | None
    detach: bool
    project: str | None
    session: str | None
    budget: Budget | None
    tags: Mapping[str, str] | None
    priority: int | None
    root: bool
    when_busy: Literal["queue", "reject", "interrupt"]


def checked(options: Options) -> Options:
    """A copy with durations in seconds, and without those that are None."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InvalidArguments(
            f"There is no option {min(unknown)}. There are: {', '.join(Options.__annotations__)}."
        )
    result: dict[str, object] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in ("id", "queue", "project", "session"):
            value = check_key(f"The option {name}", value)
        elif name in ("delay", "timeout"):
            value = seconds(value, f"The option {name}")  # type: ignore[arg-type]
        elif name == "tags":
            value = check_tags(value)
        elif name == "on_conflict" and value not in ("raise", "existing"):
            raise InvalidArguments(f'on_conflict is {value!r}. Use "raise" or "existing".')
        elif name == "when_busy" and value not in ("queue", "reject", "interrupt"):
            raise InvalidArguments(f'when_busy is {value!r}. Use "queue", "reject" or "interrupt".')
        elif name == "priority":
            value = _priority(value)
        elif name == "budget" and not isinstance(value, Budget):
            raise InvalidArguments("The option budget must be a Budget(tokens=, cost=).")
        result[name] = value
    return result  # type: ignore[return-value]


def check_when_busy(options: Options, address: str | None) -> None:
    if options.get("when_busy", "queue") != "queue" and (address is None or options.get("delay")):
        raise InvalidArguments(
            "when_busy is about what an actor is doing as a message is sent, so it does not go "
            "with a task or with a delay. Leave it out."
        )


def _priority(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or abs(value) > TOP_PRIORITY:
        raise InvalidArguments(
            f"priority is {value!r}. Give a whole number from {-TOP_PRIORITY:,} to "
            f"{TOP_PRIORITY:,}. Higher goes first."
        )
    return int(value)


_TEST = "The test in Retry(on=)"

ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Retry:
    """How a step is tried again.

    `attempts` counts the first. The wait starts at `backoff` and doubles up to `max_backoff`, plus
    up to a quarter at random. `on` gives the errors to retry, as classes or as a test.
    """

    attempts: int = 3
    backoff: Duration = 1.0
    on: ErrorTypes | Callable[[Exception], bool] = Exception
    max_backoff: Duration = 60.0

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise ConfigError(f"Retry's attempts is {self.attempts!r}. It must be 1 or more.")
        if not callable(self.on) and not isinstance(self.on, tuple):
            raise ConfigError("Retry's on must be an exception class, a tuple of them, or a test.")
        if not isinstance(self.on, type | tuple):
            require_plain(self.on, _TEST)
        self.wait(1)

    def covers(self, error: Exception) -> bool:
        if isinstance(self.on, type | tuple):
            return isinstance(error, self.on)
        return bool(plain_result(self.on(error), _TEST))

    def wait(self, failures: int) -> float:
        first = seconds(self.backoff, "Retry's backoff")
        longest = max(first, seconds(self.max_backoff, "Retry's max_backoff"))
        return min(first * 2.0 ** min(failures - 1, 64), longest) * random.uniform(1, 1.25)


#: For the steps in which perdure reads its own stores. An outage must not fail the run that asked.
UNTIL_AVAILABLE = Retry(attempts=sys.maxsize, backoff=0.5, on=Unavailable, max_backoff=10)
