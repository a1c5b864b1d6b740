"""W10: what each system's pydantic-ai adapter adds to an agent."""

from statistics import median

from benchmarks import endpoint
from benchmarks.apps.work import RESULT_CHARS, prose
from benchmarks.systems.bare import bare_beside
from benchmarks.systems.base import System
from benchmarks.workloads import Figures, Size, executing, expect, timed

WARM_UPS = 2


async def research(system: System) -> float:
    """The milliseconds of one run of the agent."""
    before = await endpoint.ask("completions")
    run = system.task("research", question=prose(0, RESULT_CHARS))
    elapsed = await timed(run, endpoint.FINAL_ANSWER)
    expect("model requests", await endpoint.ask("completions") - before, endpoint.TURNS)
    return 1000 * elapsed


async def added_time(system: System, size: Size) -> Figures:
    """Bare and durable runs take turns, so that the two of a pair share their noise."""

    def tool_calls() -> int:
        return (WARM_UPS + size.pairs) * (endpoint.TURNS - 1)

    async with (
        bare_beside(system) as bare,
        executing(bare, tool_calls),
        executing(system, tool_calls),
    ):
        runs = range(WARM_UPS + size.pairs)
        pairs = [(await research(bare), await research(system)) for _ in runs][WARM_UPS:]
    return {
        "W10": median(durable - plain for plain, durable in pairs),
        "The bare agent, ms": median(plain for plain, _ in pairs),
    }
