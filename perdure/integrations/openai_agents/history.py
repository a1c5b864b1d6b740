"""A conversation in an actor's state, and what a turn that fails or is stopped leaves in it."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from agents import ItemHelpers, SessionSettings
from openai.types.responses import ResponseFunctionToolCall
from pydantic_core import to_jsonable_python

from perdure.integrations.common.tool_calls import UNFINISHED
from perdure.integrations.openai_agents.scope import OPTIONS, Scope
from perdure_actors.public import ConfigError

_UNCHECKED = "The call was made. The turn ended before its result could be checked."


class ListSession:
    """A session that keeps its items in the list that it is given, such as an actor's field."""

    session_settings: SessionSettings | None = None

    def __init__(self, items: list[Any], session_id: str = "") -> None:
        if not isinstance(items, list):
            raise ConfigError(
                f"ListSession got a {type(items).__name__}. Give it a list, such as a field "
                "`history: list[dict] = []` of an actor."
            )
        self.items, self.session_id = items, session_id
        setattr(self, OPTIONS, None)

    async def get_items(self, limit: int | None = None) -> list[Any]:
        start = 0 if limit is None else max(len(self.items) - limit, 0)
        return [deepcopy(item) for item in self.items[start:]]

    async def add_items(self, items: list[Any]) -> None:
        self.items.extend(to_jsonable_python(items))

    async def pop_item(self) -> Any:
        return self.items.pop() if self.items else None

    async def clear_session(self) -> None:
        self.items.clear()


async def note_call(scope: Scope, tool: Any, ctx: Any, making: Awaitable[Any]) -> Any:
    """Await a call, and keep in `scope.begun` what the model should learn if the turn ends."""
    if not isinstance(call := getattr(ctx, "tool_call", None), ResponseFunctionToolCall):
        return await making
    noted = scope.begun[call.call_id] = [call, UNFINISHED]
    value = await making
    noted[1] = _UNCHECKED if getattr(tool, "tool_output_guardrails", None) else value
    return value


def call_keeper(scope: Scope, session: Any) -> Callable[[], None]:
    """Gives what to call if the turn that begins now ends early.

    The SDK saves a response's calls only once all have ended, and forgets those that have. A
    session that is kept elsewhere is left as it is, since a resume could not undo the addition.
    """
    if not isinstance(session, ListSession):
        return lambda: None
    known = len(session.items)

    def keep() -> None:
        saved = {item.get("call_id") for item in session.items[known:]}
        for call_id, (call, value) in scope.begun.items():
            if call_id not in saved:
                # With its `id`, the API would ask for the reasoning that came before it.
                session.items.append(call.model_dump(exclude={"id"}, exclude_none=True))
            if not _is_answered(session.items[known:], call_id):
                session.items.append(dict(ItemHelpers.tool_call_output_item(call, value)))

    return keep


@contextmanager
def on_failure(keep: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        keep()
        raise


def _is_answered(items: list[Any], call_id: str) -> bool:
    return any(item.get("call_id") == call_id and "output" in item for item in items)
