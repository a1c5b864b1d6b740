"""Runs an agent's output function and output validators as one step."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import ModelRetry, RunContext

from perdure.integrations.common.calls import StepOptions, recorded
from perdure.integrations.pydantic_ai.usage import tallied


async def processed(
    agent: str, ctx: RunContext[Any], process: Callable[[], Awaitable[Any]], options: StepOptions
) -> Any:
    async def body() -> dict[str, Any]:
        with tallied(ctx.usage):
            try:
                return {"value": await process()}
            except ModelRetry as retry:
                return {"retry": retry.message}

    call = {"turn": ctx.run_step, "id": ctx.tool_call_id}
    record = await recorded(f"{agent}.output", call, body, options)
    if "retry" in record:
        raise ModelRetry(record["retry"])
    return record["value"]
