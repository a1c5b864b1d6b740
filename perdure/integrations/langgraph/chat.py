"""One turn of a conversation whose history is kept whatever becomes of the turn."""

from collections.abc import Iterator, MutableSequence
from contextlib import aclosing
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage, convert_to_messages
from langgraph.pregel import Pregel

from perdure.integrations.common.tool_calls import UNFINISHED


async def run_turn(
    graph: Pregel[Any, Any, Any, Any],
    prompt: Any,
    history: MutableSequence[AnyMessage],
    **options: Any,
) -> Any:
    """Run the graph on `history` and `prompt`, and put its `messages` in `history`.

    If the turn fails or is cancelled, the prompt and the finished tool calls are kept all the
    same, and any other call is answered as unfinished. Use it with `on_failure="keep"`.
    """
    state: Any = {"messages": [*history, *convert_to_messages([prompt])]}
    results: dict[str, ToolMessage] = {}  # the state gets them only when all have ended
    stream: Any = graph.astream(state, stream_mode=["values", "updates"], **options)
    try:
        async with aclosing(stream):
            async for mode, data in stream:
                if mode == "values":
                    state, results = data, {}
                else:
                    results |= {result.tool_call_id: result for result in _results(data)}
    except BaseException:
        messages = _messages(state)
        history[:] = [*messages, *_answers(messages, results)]
        raise
    history[:] = _messages(state)
    return state


def _messages(state: Any) -> list[Any]:
    return list(state["messages"] if isinstance(state, dict) else state.messages)


def _results(update: Any) -> Iterator[ToolMessage]:
    if isinstance(update, ToolMessage):
        yield update
    elif isinstance(update, dict | list | tuple):
        for part in update.values() if isinstance(update, dict) else update:
            yield from _results(part)


def _answers(messages: list[Any], results: dict[str, ToolMessage]) -> Iterator[ToolMessage]:
    """A provider refuses a history in which a call has no result."""
    at = len(messages)
    while at and isinstance(messages[at - 1], ToolMessage):
        at -= 1
    answered = {message.tool_call_id for message in messages[at:]}
    for call in (
        asking.tool_calls if at and isinstance(asking := messages[at - 1], AIMessage) else ()
    ):
        if (id := call["id"] or "") not in answered:
            unfinished = ToolMessage(UNFINISHED, name=call["name"], tool_call_id=id, status="error")
            yield results.get(id, unfinished)
