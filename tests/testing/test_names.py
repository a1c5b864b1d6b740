"""The kit takes a step's name wherever it takes a step."""

import pytest

from perdure import App, ConfigError, step, testing

app = App("names")


@step
async def charge_card(amount: int) -> str:
    return "real"


@step
async def settle_up() -> str:
    return await charge_card(2)


@app.task
async def order() -> list[str]:
    return [await charge_card(1), await settle_up()]


async def test_mocks_calls_and_crashes_go_by_name():
    async with testing.env(app) as t:
        t.mock(charge_card, lambda amount: "replaced by the next mock")
        t.mock("charge_card", lambda amount: f"fake {amount}")
        await t.crash(during="charge_card")
        assert await order() == ["fake 1", "fake 2"]
        assert t.calls("charge_card") == t.calls(charge_card) == [(1,), (1,), (2,)]
    assert await settle_up() == "real"


async def test_a_step_is_spared_by_name():
    async with testing.env(app) as t:
        numbers = []
        t.mock("settle_up", lambda: numbers.append(1) or str(len(numbers)))

        async def scenario():
            numbers.clear()
            return await order()

        assert await t.crash_everywhere(scenario, spare=["settle_up"]) == ["real", "1"]
        with pytest.raises(ConfigError, match="Give a list"):
            await t.crash_everywhere(scenario, spare="settle_up")


@pytest.mark.parametrize(
    ("name", "said"), [("charge_crad", "Did you mean charge_card"), ("zzz", "No step is named zzz")]
)
async def test_a_misspelt_name_fails_the_test(name, said):
    with pytest.raises(AssertionError, match=said):
        async with testing.env(app) as t:
            t.mock(name, print)
            await order()
