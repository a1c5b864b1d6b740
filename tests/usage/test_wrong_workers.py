"""No worker, or another program's. Nothing hangs without a word."""

import asyncio

import pytest

from perdure import (
    App,
)
from tests.support.processes import until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("perdure_actors.client.stuck.ADVICE_SECONDS", 0.05)


async def test_waiting_with_no_worker_says_how_to_start_one(app, impatient, caplog):
    @app.task
    async def greet() -> str:
        return "hello"

    async with app:
        waiting = asyncio.create_task(greet())
        await until(lambda: "Start one with `perdure worker MODULE:APP`" in caplog.text)
        async with app.worker():
            assert await waiting == "hello"


async def test_workers_whose_files_differ_only_in_content_say_so(fleet):
    code = fleet.deploy("@app.task\nasync def greet() -> None: ...")
    fleet.start()
    with open(code.__file__, "a") as file:
        file.write("\n# another program")
    second = fleet.start()
    await until(lambda: f"runs another version of {code.__name__}.py" in second.output)


async def test_a_same_named_apps_worker_leaves_the_run_and_the_caller_is_told(
    app, impatient, caplog
):
    @app.task
    async def greet() -> str:
        return "hello"

    async with app, App(app.name, app.url).worker():
        waiting = asyncio.create_task(greet())
        await until(lambda: f"check that no other app is named {app.name}" in caplog.text)
        async with app.worker():
            assert await waiting == "hello"


def test_same_named_apps_that_declare_the_same_task_are_warned_of(fleet, caplog):
    source = "@app.task\nasync def greet() -> None: ..."
    first = fleet.deploy(source)
    assert caplog.text == ""
    second = fleet.deploy(source)
    assert f"Two apps are named {fleet.name}, and both have greet" in caplog.text
    assert f"in {first.__file__} and in {second.__file__}" in caplog.text
    assert "Give each its own name" in caplog.text
