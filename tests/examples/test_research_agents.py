from collections import Counter

import pytest

from examples import research_agents as example
from perdure import Budget, testing


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    return lambda: Counter(line.split()[0] for line in example.CALLS.read_text().splitlines())


async def test_neither_a_restart_nor_the_same_command_repeats_a_model_call(
    calls, server, seal_key, monkeypatch, capsys
):
    monkeypatch.setenv("PERDURE_URL", server.url)
    for _ in range(2):
        await example.main("tides", 100_000, 12)
        printed = capsys.readouterr().out
        assert printed == "12 findings, 0 stopped by the budget\n1 restarts, 2400 tokens\n"
    assert calls() == {"model": 24, "search": 13}


async def test_a_budget_that_covers_only_the_first_turns_still_buys_answers(calls, monkeypatch):
    monkeypatch.setattr(example, "UNDER_WAY", 2)
    async with testing.env(example.app):
        report = await example.research.options(budget=Budget(tokens=800))("moons", 8)
    assert len(report.findings) >= 3
    assert len(report.findings) + report.over_budget == 8
