"""The benchmark program on perdure, with tasks that turn the worker's profiler on and off."""

import cProfile

from benchmarks.apps.on_perdure import *  # noqa: F403
from benchmarks.apps.on_perdure import app
from perdure import step

profile = cProfile.Profile()


@step
async def _switch(path: str | None) -> None:
    if path is None:
        profile.clear()
        profile.enable()
    else:
        profile.dump_stats(path)


@app.task
async def start_counting() -> None:
    await _switch(None)


@app.task
async def stop_counting(path: str) -> None:
    await _switch(path)
