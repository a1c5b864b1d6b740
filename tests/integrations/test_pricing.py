"""Tokens and cost from a provider's reply, the user's prices, and models that have none."""

import genai_prices
import pytest

from perdure import Budget, ConfigError, NoPrice, Retry, set_price, step
from perdure.integrations.common import pricing
from perdure.integrations.common.pricing import Meter, StreamUsage

PLAIN = {"input_tokens": 1000, "output_tokens": 100}
CACHED = PLAIN | {"cache_read_tokens": 300, "cache_write_tokens": 500}
CLAUDE = "claude-sonnet-4-5"


@pytest.fixture(autouse=True)
def no_prices(monkeypatch):
    monkeypatch.setattr(pricing, "_given", {})


@pytest.fixture
def charged(monkeypatch):
    reports = []

    class Step:
        def usage(self, *amounts):
            reports.append(amounts)

    monkeypatch.setattr(pricing, "current_step", Step)
    return reports


def listed(name, counts, **where):
    return float(genai_prices.calc_price(genai_prices.Usage(**counts), name, **where).total_price)


@pytest.mark.parametrize("prefix", ["", "anthropic/", "anthropic:", "litellm/anthropic/", "mine/"])
def test_a_prefix_does_not_hide_a_price(prefix):
    meter = Meter(prefix + CLAUDE, "openai", "http://127.0.0.1:1/v1")
    assert meter.cost(CACHED) == listed(CLAUDE, CACHED) != listed(CLAUDE, PLAIN)


def test_the_host_that_is_paid_sets_the_price():
    name, url = "openai/gpt-oss-120b", "https://api.groq.com/openai/v1"
    price = listed(name, PLAIN, provider_id="groq")
    assert Meter(name, "openai", url).cost(PLAIN) == Meter(f"groq/{name}").cost(PLAIN) == price


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 200, "cache_read_input_tokens": 300, "cache_creation_input_tokens": 500}
        | {"output_tokens": 100},
        PLAIN | {"input_tokens_details": {"cached_tokens": 300, "cache_write_tokens": 500}},
        {"prompt_tokens": 1000, "completion_tokens": 100, "completion_tokens_details": None}
        | {"prompt_tokens_details": {"cached_tokens": 300, "cache_write_tokens": 500}},
    ],
)
def test_each_layout_of_usage_counts_the_cache(charged, usage):
    assert Meter("alias").charge_reply({"model": CLAUDE, "usage": usage})
    assert charged == [(1000, 100, listed(CLAUDE, CACHED))]


@pytest.mark.parametrize("reply", [None, [], {}, {"usage": None}, {"usage": {"disk": 3}}])
def test_other_json_is_not_charged(charged, reply):
    assert not Meter(CLAUDE).charge_reply(reply)
    assert not charged


def test_details_that_contradict_the_totals_are_left_out(charged):
    Meter(CLAUDE).charge(PLAIN | {"cache_read_tokens": 5000})
    assert charged == [(1000, 100, listed(CLAUDE, PLAIN))]


def test_a_stream_is_charged_its_last_totals(charged):
    stream = StreamUsage()
    stream.add({"message": {"model": CLAUDE, "usage": {"input_tokens": 1000, "output_tokens": 1}}})
    stream.add("[DONE]")
    stream.add({"usage": {"input_tokens": None, "output_tokens": 100}})
    Meter("").charge_reply(stream.reply)
    assert charged == [(1000, 100, listed(CLAUDE, PLAIN))]


def test_the_users_price_comes_before_the_bill_and_the_list(charged):
    meter = Meter(f"anthropic/{CLAUDE}")
    assert meter.charge(CACHED, billed=7.0) == 7
    set_price(CLAUDE, input=1000, output=2000, cache_read=0)
    assert meter.charge(CACHED, billed=7.0) == pytest.approx(0.7 + 0.2)


@pytest.mark.parametrize("rate", [-1, "3", None, float("nan"), True])
def test_a_price_is_a_number(rate):
    with pytest.raises(ConfigError, match="million tokens"):
        set_price("mine", input=rate, output=1)


async def test_a_model_with_no_price_is_refused_under_a_cost_budget(app):
    calls = []

    @step(retry=Retry(attempts=3))
    async def request() -> None:
        await Meter("mine").require_price()
        calls.append(Meter("mine").charge(PLAIN))

    @app.task
    async def child() -> None:
        await request()

    @app.task
    async def parent() -> None:
        await child()

    async with app.worker():
        await app.projects.set("capped", budget=Budget(cost=5))
        await app.projects.set("counted", budget=Budget(tokens=10**6))
        await parent.options(project="counted", budget=Budget(tokens=10**6))()
        with pytest.raises(NoPrice, match="project capped"):
            await parent.options(project="capped")()
        run = await parent.options(budget=Budget(cost=5)).spawn()
        with pytest.raises(NoPrice, match=r"set_price\('mine'"):
            await run.result()
        assert calls == [0]
        set_price("mine", input=1000, output=0)
        await run.resume()
        await run.result()
        assert calls == [0, 1]
