"""Library functions that a handler may call in place of a thread."""

import asyncio
import json
import subprocess
from functools import partial

import pytest

from perdure import ConfigError, NotDurable
from perdure.lowlevel import run_in_place


async def test_only_named_functions_run_in_place_and_only_in_the_block(app):
    @app.task
    async def work() -> list[object]:
        loop, order = asyncio.get_running_loop(), []
        loop.call_soon(order.append, "another task")
        with run_in_place("json.loads", "subprocess.call"):
            order.append(await asyncio.to_thread(json.loads, "1.5", parse_float=str))
            order.append(await loop.run_in_executor(None, partial(json.loads, "2")))
            with pytest.raises(json.JSONDecodeError):
                await asyncio.to_thread(json.loads, "{")
            with pytest.raises(NotDurable, match="in a thread"):
                await asyncio.to_thread(json.dumps, 1)
            with pytest.raises(NotDurable, match="start a process"):
                await asyncio.to_thread(subprocess.call, ["true"])
        with run_in_place("subprocess.call", guarded=False):
            order.append(await asyncio.to_thread(subprocess.call, ["true"]))
        with pytest.raises(NotDurable, match="in a thread"):
            await asyncio.to_thread(json.loads, "1")
        return list(order)

    async with app, app.worker():
        assert await work() == ["1.5", 2, 0]


def test_a_function_is_given_by_its_full_name():
    with pytest.raises(ConfigError, match="Give a name like"), run_in_place(json.loads):
        pass
