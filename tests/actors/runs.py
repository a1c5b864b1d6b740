"""Bounded waits for a run, and a step that does nothing."""

import asyncio

from perdure import step
from tests.support.processes import status_when


async def outcome(run):
    async with asyncio.timeout(20):
        return await run.result()


async def until(run, waiting_for):
    await status_when(run, lambda s: waiting_for in (s.waiting_for or ""), f"await {waiting_for}")


@step
async def echo(text: str) -> str:
    return text
