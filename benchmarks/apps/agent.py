"""The pydantic-ai agent of W10. Only the workers of that workload pay for importing this."""

from collections.abc import Callable
from typing import Any

import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.apps import work
from benchmarks.apps.tokens import endpoint_address

pydantic_ai.BANNER_ENABLED = False


async def search(query: str) -> list[dict[str, Any]]:
    """Find pages of the manual."""
    work.tally["steps"] += 1
    return [{"page": page, "excerpt": work.prose(page, work.RESULT_CHARS)} for page in range(5)]


async def read(page: int) -> str:
    """Read a page of the manual."""
    work.tally["steps"] += 1
    return work.prose(page)


def new_agent(
    *capabilities: Any, wrap_tool: Callable[[Any], Any] = lambda tool: tool
) -> pydantic_ai.Agent[None, str]:
    host, port = endpoint_address()
    provider = OpenAIProvider(base_url=f"http://{host}:{port}/v1", api_key="unused")
    return pydantic_ai.Agent(
        OpenAIChatModel("gpt-4o", provider=provider),
        name="researcher",
        instructions="Answer from Python's manual. Search it, and read the pages that you find.",
        tools=[wrap_tool(search), wrap_tool(read)],
        capabilities=capabilities,
    )
