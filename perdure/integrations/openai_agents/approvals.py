"""Waiting for a person where the SDK's runner would return its interruptions."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from agents import RunResult, RunResultStreaming, RunState, StreamEvent, ToolApprovalItem
from pydantic_core import to_jsonable_python

from perdure.integrations.openai_agents.history import call_keeper, on_failure
from perdure.integrations.openai_agents.scope import Scope


async def decided(scope: Scope, result: RunResult | RunResultStreaming) -> RunState[Any]:
    """The state to go on from, once each of its calls has been granted or denied."""
    state = result.to_state()
    refusals = await asyncio.gather(*map(partial(_ask, scope), result.interruptions))
    for item, refusal in zip(result.interruptions, refusals, strict=True):
        if refusal is None:
            state.approve(item)
        else:
            state.reject(item, rejection_message=refusal)
    return state


async def _ask(scope: Scope, item: ToolApprovalItem) -> str | None:
    call = scope.call(item.qualified_name or "tool", item.call_id or "", _arguments(item))
    return await call.approval(partial(call.ask, scope.approver))


def _arguments(item: ToolApprovalItem) -> str:
    """The SDK gives none for a shell's commands or a patch, which an approver has to see."""
    if item.arguments is not None:
        return item.arguments
    raw = to_jsonable_python(item.raw_item, exclude_none=True)
    if "operations" in raw:
        return json.dumps({"operations": raw["operations"]})
    found = raw.get("action") or raw.get("operation")
    return json.dumps(found, sort_keys=True) if found else ""


class StreamedRun:
    """A `RunResultStreaming` whose events go on after approvals.

    The SDK ends a result at each interruption, so this stands for the latest of them.
    """

    def __init__(
        self,
        result: RunResultStreaming,
        start: Callable[[RunState[Any]], RunResultStreaming],
        scope: Scope,
        session: Any,
    ) -> None:
        vars(self).update(
            _result=result, _start=start, _scope=scope, _keep=call_keeper(scope, session)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_result"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._result, name, value)

    def __str__(self) -> str:
        return str(self._result)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return RunResultStreaming

    def cancel(self, mode: str = "immediate") -> None:
        self._result.cancel(mode)
        if mode == "immediate":
            self._keep()

    async def stream_events(self) -> AsyncIterator[StreamEvent]:
        with on_failure(self._keep):
            while True:
                try:
                    async with aclosing(self._result.stream_events()) as events:
                        async for event in events:
                            yield event
                except Exception:
                    self._scope.check()
                    raise
                self._scope.check()
                if not self._result.interruptions or self._result._cancel_mode != "none":
                    return
                vars(self)["_result"] = self._start(await decided(self._scope, self._result))
