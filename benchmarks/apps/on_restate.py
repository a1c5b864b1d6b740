"""The benchmark program on Restate."""

from datetime import timedelta
from typing import Any

import restate

from benchmarks.apps import work

tasks = restate.Service("tasks")
counter = restate.VirtualObject("counter")
chat = restate.VirtualObject("chat")
# The default would hold a waiting run in the worker for a minute.
waiter = restate.Workflow("waiter", inactivity_timeout=timedelta(milliseconds=500))

if work.WORKLOAD == "W10":
    from restate.ext.pydantic import RestateAgent

    from benchmarks.apps.agent import new_agent

    agent = RestateAgent(new_agent(), auto_wrap_tools=True)


@tasks.handler()
async def tally(ctx: restate.Context, _: int) -> dict[str, int]:
    return dict(work.tally)


async def _produce_all(ctx: restate.Context, steps: int) -> int:
    chars = 0
    for index in range(steps):
        chars += len(await ctx.run_typed("produce", work.produce, index=index))
    return chars


@tasks.handler()
async def sequence(ctx: restate.Context, steps: int) -> int:
    return await _produce_all(ctx, steps)


@tasks.handler()
async def suspending(ctx: restate.Context, steps: int) -> int:
    chars = 0
    for index in range(steps):
        chars += len(await ctx.run_typed("fetch", work.fetch, index=index))
    return chars


@tasks.handler()
async def research(ctx: restate.Context, question: str) -> str:
    return (await agent.run(question)).output


@tasks.handler()
async def fan_out(ctx: restate.Context, children: int) -> int:
    calls = [ctx.service_call(sequence, 1) for _ in range(children)]
    return sum([await call for call in calls])


@tasks.handler()
async def traced(ctx: restate.Context, args: dict[str, Any]) -> int:
    total = 0
    for index in range(args["steps"]):
        total += await ctx.run_typed("trace", work.leave_trace, path=args["path"], index=index)
    return total


@waiter.main()
async def run(ctx: restate.WorkflowContext, steps: int) -> int:
    work.tally["entries"] += 1
    chars = await _produce_all(ctx, steps)
    await ctx.promise("go", type_hint=bool).value()
    return chars


@waiter.handler()
async def go(ctx: restate.WorkflowSharedContext, value: bool) -> None:
    await ctx.promise("go", type_hint=bool).resolve(value)


@counter.handler()
async def add(ctx: restate.ObjectContext, amount: int) -> int:
    count = (await ctx.get("count", type_hint=int) or 0) + amount
    ctx.set("count", count)
    return count


@chat.handler()
async def turn(ctx: restate.ObjectContext, text: str) -> int:
    history: list[dict[str, str]] = await ctx.get("history") or []
    reply = await ctx.run_typed("answer", work.answer, text=text)
    history += [{"role": "user", "text": text}, {"role": "agent", "text": reply}]
    ctx.set("history", history)
    return len(history)


app = restate.app([tasks, counter, chat, waiter])
