"""One turn of a conversation whose history is kept whatever becomes of the turn."""

from collections.abc import MutableSequence, Sequence
from typing import Any, TypeVar

from pydantic_ai import (
    AgentRunResult,
    ModelMessage,
    ModelRequest,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
    capture_run_messages,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import repair_messages

from perdure.integrations.common.tool_calls import UNFINISHED

OutputT = TypeVar("OutputT")


async def run_turn(
    agent: AbstractAgent[Any, OutputT],
    prompt: str | Sequence[UserContent],
    history: MutableSequence[ModelMessage],
    **options: Any,
) -> AgentRunResult[OutputT]:
    """`agent.run(prompt, **options)` after `history`, to which the turn's messages are added.

    If the turn fails or is cancelled, the prompt and the finished tool calls are added all the
    same, and any other call is answered as interrupted. Use it with `on_failure="keep"`.
    """
    earlier = list(history)
    with capture_run_messages() as messages:
        try:
            result = await agent.run(prompt, message_history=earlier, **options)
        except BaseException:
            history.extend(_so_far(messages, earlier) or [ModelRequest([UserPromptPart(prompt)])])
            raise
    history.extend(result.new_messages())
    return result


def _so_far(messages: list[ModelMessage], earlier: list[ModelMessage]) -> list[ModelMessage]:
    # Not by position: the run merges and repairs the earlier messages, and a hook may drop some.
    runs = {None, *(message.run_id for message in earlier)}
    turn = repair_messages([m for m in messages if m.run_id not in runs and m.parts])
    for part in (part for message in turn for part in message.parts):
        # pydantic-ai's own words suggest that nothing happened, and so invite a second call.
        if isinstance(part, ToolReturnPart) and part.outcome == "interrupted":
            part.content = UNFINISHED
    return turn
