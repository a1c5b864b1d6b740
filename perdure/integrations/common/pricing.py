"""What a model's reply counts as: its tokens, and their cost by the user's price or the list price.

The list is that of genai-prices. It is an extra, and slow to load, so it is imported when needed.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from perdure_actors.lowlevel import NonRetryable, Reader
from perdure_actors.public import ConfigError, current_step

#: The user's prices, by the model's name in lower case, in the terms of genai-prices.
_given: dict[str, dict[str, Decimal]] = {}

#: Whose layout a reply's usage has, by a key that it holds. The first that fits is taken.
_LAYOUTS = (
    ("prompt_tokens", "openai", "chat"),
    ("prompt_tokens", "openai", "embeddings"),
    ("input_tokens_details", "openai", "responses"),
    ("input_tokens", "anthropic", "default"),
    ("promptTokenCount", "google", "default"),
    ("inputTokens", "aws", "default"),
    ("billed_units", "cohere", "default"),
)
_USAGE_KEYS = ("usage", "usageMetadata")


class NoPrice(ConfigError, NonRetryable):
    """A run under a cost budget was about to call a model whose cost could not be counted."""


def set_price(
    model: str,
    *,
    input: float,
    output: float,
    cache_read: float | None = None,
    cache_write: float | None = None,
) -> None:
    """Give what a million of this model's tokens cost, in place of its list price if it has one.

    Tokens that are read from a cache, or written to one, cost what input does by default.
    """
    if not isinstance(model, str) or not model:
        raise ConfigError(f"set_price got {model!r}. Give the model's name, like 'gpt-4o'.")
    cached = {"cache_read": cache_read, "cache_write": cache_write}
    rates = {"input": input, "output": output} | {k: v for k, v in cached.items() if v is not None}
    for kind, rate in rates.items():
        is_number = isinstance(rate, int | float | Decimal) and not isinstance(rate, bool)
        if not is_number or not 0 <= float(rate) < math.inf:
            raise ConfigError(
                f"The price of {model} has {kind}={rate!r}. Give what a million tokens cost, as a "
                "number that is 0 or more."
            )
    _given[model.lower()] = {f"{kind}_mtok": Decimal(str(rate)) for kind, rate in rates.items()}


@dataclass(frozen=True)
class Meter:
    """Counts the replies of one model. Its methods are for the step that makes the request."""

    #: As it was asked for, with any prefix, like `anthropic/claude-sonnet-4-5` or `openai:gpt-4o`.
    model: str
    #: The provider's name and its address, if they are known. Providers differ in their prices.
    provider: str | None = None
    url: str | None = None

    async def require_price(self) -> None:
        """Call this before the request. A cost budget would never stop a model that costs 0."""
        self.check_price(await cost_budget())

    def check_price(self, budget: str | None) -> None:
        """The same where nothing can be awaited, given what `cost_budget` has said."""
        if budget and self.cost({}) is None:
            raise NoPrice(
                f"The model {self.model} was not called: no price is known for it, so {budget} "
                f"could not be kept. Call perdure.set_price({self.model!r}, input=..., output=...) "
                "where the app is defined, with what a million tokens cost, or 0 if it is free. "
                "Then resume the run."
            )

    def charge(
        self,
        counts: Mapping[str, Any],
        *,
        answered_by: str | None = None,
        billed: float | None = None,
        tier: str | None = None,
    ) -> float:
        """Add a reply to the run's usage, and give its cost.

        `counts` has the keys of genai-prices, where `input_tokens` includes `cache_read_tokens`
        and `cache_write_tokens`. `answered_by` is the model that the reply names, `billed` a cost
        that it states, and `tier` its service tier.
        """
        counts = {key: count for key, count in counts.items() if _is_amount(count) and count}
        meters = [replace(self, model=answered_by), self] if answered_by else [self]
        costs = [meter._given_cost(counts) for meter in meters]
        costs.append(billed if _is_amount(billed) else None)
        cost = _first(costs)
        if cost is None:
            cost = _first(meter._listed_cost(counts, tier) for meter in meters) or 0.0
        tokens = int(counts.get("input_tokens", 0)), int(counts.get("output_tokens", 0))
        if cost or any(tokens):
            current_step().usage(*tokens, float(cost))
        return float(cost)

    def charge_reply(self, reply: Any) -> bool:
        """The same for a provider's JSON, whole or cut off. Gives whether that held any usage."""
        usage = _usage_of(reply)
        if (counts := _counts(usage)) is None:
            return False
        name = reply.get("model") or reply.get("modelVersion")
        tier = reply.get("service_tier") or usage.get("service_tier")
        name, tier = (text if isinstance(text, str) else None for text in (name, tier))
        self.charge(counts, answered_by=name, billed=usage.get("cost"), tier=tier)
        return True

    def cost(self, counts: Mapping[str, Any]) -> float | None:
        """None if the model has no price. This works outside a step too."""
        given = self._given_cost(counts)
        return self._listed_cost(counts, None) if given is None else given

    def _given_cost(self, counts: Mapping[str, Any]) -> float | None:
        full = f"{self.provider}:{self.model}", f"{self.provider}/{self.model}"
        names = [*(full if self.provider else ()), *(name for _, name in _readings(self.model))]
        if (rates := _first(_given.get(name.lower()) for name in names)) is None:
            return None
        prices = _library()
        price = prices.types.ModelPrice(**rates)
        return _priced(lambda usage: price.calc_price(usage)["total_price"], counts)

    def _listed_cost(self, counts: Mapping[str, Any], tier: str | None) -> float | None:
        snapshot = _snapshot()
        readings = list(_readings(self.model))
        # The host that is paid comes first, then one that the name gives, then the model's maker.
        places: list[tuple[str, str | None, str | None]] = []
        places += [(name, None, self.url) for _, name in readings if self.url]
        places += [(name, self.provider, None) for _, name in readings if self.provider]
        places += [(name, prefix, None) for prefix, name in readings if prefix]
        places += [(name, None, None) for _, name in readings]
        for name, provider_id, url in places:
            try:
                provider, model = snapshot.find_provider_model(name, None, provider_id, url)
            except LookupError:
                continue
            return _list_price(provider, model, counts, tier)
        return None


class StreamUsage:
    """Gathers a stream's usage from its events, as JSON, into a `reply` for `charge_reply`.

    Providers send totals so far, and some send the input's count first and the output's last. So
    this is right for a stream that breaks off too.
    """

    def __init__(self) -> None:
        self.reply: dict[str, Any] = {"usage": {}}

    def add(self, event: Any) -> None:
        if not isinstance(event, Mapping):
            return
        inner = (event.get(key) for key in ("response", "message", "x_groq"))
        for part in (event, *(each for each in inner if isinstance(each, Mapping))):
            self.reply["usage"].update((k, v) for k, v in _usage_of(part).items() if v is not None)
            names = ("model", "modelVersion", "service_tier")
            self.reply.update((name, part[name]) for name in names if part.get(name))


async def cost_budget() -> str | None:
    """Words for a cost budget that the running step is under, if there is one."""
    if (run := current_step().run) is None:
        return None
    for owner, _, cost in run.options.get("budgets", ()):
        if cost is not None:
            return f"the cost budget of the run {owner}"
    if run.project is not None:
        settings = await Reader.of().project_settings(run.project)
        if settings.cost is not None:
            return f"the cost budget of the project {run.project}"
    return None


def _readings(name: str) -> Iterator[tuple[str | None, str]]:
    """A name as it is, and then without each of its prefixes, with the last that was taken off."""
    yield None, name
    # A fine-tuned model, such as ft:gpt-4o:acme, does not cost what its base does.
    while (parts := re.fullmatch(r"(?!ft:)([^/:]+)[/:](.+)", name)) is not None:
        prefix, name = parts.groups()
        yield prefix, name


def _usage_of(reply: Any) -> Mapping[str, Any]:
    found = (reply.get(key) for key in _USAGE_KEYS) if isinstance(reply, Mapping) else ()
    return next((usage for usage in found if isinstance(usage, Mapping)), {})


def _counts(usage: Mapping[str, Any]) -> dict[str, Any] | None:
    for key, provider_id, flavor in _LAYOUTS:
        if usage.get(key) is not None:
            provider = (
                _library().data_snapshot.get_snapshot().find_provider(None, provider_id, None)
            )
            with suppress(ValueError):
                reply = dict.fromkeys(_USAGE_KEYS, usage)
                return dict(vars(provider.extract_usage(reply, api_flavor=flavor)[1]))
    inputs = _first(usage.get(key) for key in ("input_tokens", "prompt_tokens"))
    outputs = _first(usage.get(key) for key in ("output_tokens", "completion_tokens"))
    if inputs is None and outputs is None:
        return None
    return {"input_tokens": inputs, "output_tokens": outputs}


def _list_price(provider: Any, model: Any, counts: Mapping[str, Any], tier: str | None) -> float:
    context = {"service_tier": tier} if tier else None
    return _priced(
        lambda usage: model.calc_price(usage, provider, price_context=context).total_price, counts
    )


def _priced(price: Any, counts: Mapping[str, Any]) -> float:
    usage = _library().Usage
    # Details that contradict the totals must not make a paid reply fail, or count as free.
    basic = ("input_tokens", "output_tokens")
    for keys in (counts, (*basic, "cache_read_tokens", "cache_write_tokens")):
        with suppress(ValueError):
            return float(price(usage(**{key: counts.get(key) for key in keys})))
    return float(price(usage(**{key: counts.get(key) for key in basic})))


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and 0 <= float(value) < math.inf


def _first(values: Iterable[Any]) -> Any:
    return next((value for value in values if value is not None), None)


def _snapshot() -> Any:
    return _library().data_snapshot.get_snapshot()


def _library() -> Any:
    try:
        import genai_prices
    except ImportError:
        raise ConfigError(
            "Counting a model's usage needs the package genai-prices. Install it with pip."
        ) from None
    return genai_prices
