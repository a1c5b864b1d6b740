"""A notebook's cell may run again. Two functions may not share a name."""

import pytest

from perdure import Actor, App, ConfigError, handler, testing

CELL = """
@app.task
async def job() -> int:
    return {0}

@app.actor
class Counter(Actor):
    count: int = 0
    field_{0}: int = {0}

    @handler
    async def add(self) -> int:
        self.count += self.field_{0}
        return self.count

    @handler
    async def only_{0}(self) -> None: ...
"""


@pytest.fixture
def names():
    return {"__name__": __name__, "app": App("notebook"), "Actor": Actor, "handler": handler}


async def test_a_cell_that_runs_again_replaces_what_it_declared(names):
    exec(CELL.format(1), names)
    async with testing.env(names["app"], replay=False):
        assert (await names["job"](), await names["Counter"].ref("a").add()) == (1, 1)
        exec(CELL.format(2).replace("count: int = 0", "count: int = 0; field_1: int = 1"), names)
        assert (await names["job"](), await names["Counter"].ref("a").add()) == (2, 3)
    assert set(names["app"].registry.definitions) == {"job", "Counter.add", "Counter.only_2"}


@pytest.mark.parametrize(
    "cells",
    [
        [CELL.format(1) + CELL.format(2)],
        [CELL.format(1), "@app.task(name='job')\nasync def other(): ..."],
        [CELL.format(1), "@app.actor(name='Counter')\nclass Other(Actor): ..."],
        [CELL.format(1), "__name__ = 'elsewhere'\n" + CELL.format(1)],
        ["for n in range(2):\n    @app.task\n    async def job(n: int = n): ..."],
        ["def make():\n    @app.task\n    async def job(): ...", "make(), make()"],
    ],
)
def test_two_with_one_name_are_refused(names, cells):
    for cell in cells[:-1]:
        exec(cell, names)
    with pytest.raises(ConfigError, match="already has"):
        exec(cells[-1], names)
