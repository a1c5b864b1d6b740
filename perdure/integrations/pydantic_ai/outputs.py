"""Runs an agent's output function and output validators as one step."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import ModelRetry, RunContext

from perdure.integrations.common.calls import StepOptions, lent, recorded
from perdure.integrations.pydantic_ai.usage import tallied

_FIX = "leave out output_step, so that output functions and validators run in the handler"


async def processed(
    agent: str, ctx: RunContext[Any], process: Callable[[], Awaitable[Any]], options: StepOptions
) -> Any:
    async def body() -> dict[str, Any]:
        with tallied(ctx.usage), lent(ctx.deps, "ctx.deps", _FIX, in_place=True):
            try:
                return {"value": await process()}
            except ModelRetry as retry:
                return {"retry": retry.message}

    call = {"turn": ctx.run_step, "id": ctx.tool_call_id}
    record = await recorded(f"{agent}.output", call, body, options)
    if "retry" in record:
        raise ModelRetry(record["retry"])
    return record["value"]
