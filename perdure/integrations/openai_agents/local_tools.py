"""The calls of the SDK's shell, patch and computer tools as steps."""

import asyncio
import inspect
import json
from collections.abc import Callable
from copy import copy
from functools import partial, partialmethod
from typing import Any

import wrapt
from agents import ApplyPatchTool, ComputerTool, LocalShellTool, ShellTool
from agents.run_internal.tool_actions import ComputerAction
from pydantic_core import to_jsonable_python

from perdure.integrations.common.calls import recorded
from perdure.integrations.common.lending import lent
from perdure.integrations.common.mocking import Body, Mockable
from perdure.integrations.common.results import OPENAI_TOOL
from perdure.integrations.openai_agents import results
from perdure.integrations.openai_agents.scope import OPTIONS, active
from perdure_actors.lowlevel import in_handler


def record_local_tool(tool: Any) -> None:
    if isinstance(tool, ShellTool | LocalShellTool):
        executor: Any = tool.executor
        if executor is not None and not isinstance(executor, _Executor):
            tool.executor = _Executor(executor, tool)
    elif isinstance(tool, ApplyPatchTool) and not isinstance(tool.editor, _Editor):
        tool.editor = _Editor(tool.editor, tool)


def record_computers() -> None:
    """A call's actions and its screenshot are one step. Only the SDK has them together."""

    def act(execute: Any, _: Any, args: Any, kwargs: Any) -> Any:
        computer, call = args
        if (scope := active.get()) is None or not in_handler():
            return execute(*args, **kwargs)
        tools = [t for a in scope.agents.values() for t in a.tools if isinstance(t, ComputerTool)]
        tool = next((t for t in tools if t.computer is computer), tools[0] if tools else None)
        actions = {"actions": ComputerAction._iter_actions(call)}
        return _step(tool, "computer", call.call_id, actions, partial(execute, *args, **kwargs))

    wrapt.wrap_function_wrapper(ComputerAction, "_execute_action_and_capture", act)


class _Wrapper:
    def __init__(self, wrapped: Any, tool: Any) -> None:
        self._wrapped, self._tool = wrapped, tool

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def _call(self, function: Any, request: Any, call_id: str, arguments: Any) -> Any:
        if active.get() is None or not in_handler() or getattr(self._tool, OPTIONS, {}) is None:
            return function(request)
        return _step(
            self._tool, self._tool.name, call_id, arguments, partial(_run, function, request)
        )


class _Executor(_Wrapper):
    def __call__(self, request: Any) -> Any:
        return self._call(self._wrapped, request, request.data.call_id, request.data.action)


class _Editor(_Wrapper):
    def _edit(self, name: str, operation: Any) -> Any:
        arguments = {key: getattr(operation, key) for key in ("type", "path", "diff", "move_to")}
        return self._call(getattr(self._wrapped, name), operation, operation.call_id, arguments)

    create_file = partialmethod(_edit, "create_file")
    update_file = partialmethod(_edit, "update_file")
    delete_file = partialmethod(_edit, "delete_file")


async def _run(function: Callable[[Any], Any], request: Any) -> Any:
    request = copy(request)
    ctx = request.ctx_wrapper = copy(request.ctx_wrapper)
    fix = "mark the tool with not_a_step, so that it runs in the handler"
    with lent(ctx.context, "ctx_wrapper.context", fix) as ctx.context:
        # On the event loop, a command that blocks would stall every run on the worker.
        if inspect.iscoroutinefunction(function):
            value = function(request)
        else:
            value = await asyncio.to_thread(function, request)
        return await value if inspect.isawaitable(value) else value


async def _step(tool: Any, name: str, call_id: str, arguments: Any, make: Body) -> Any:
    async def dumped(answer: Body) -> dict[str, Any]:
        return results.dump(await answer())

    scope = active.get()
    assert scope is not None
    if (options := getattr(tool, OPTIONS, scope.tool_step)) is None:
        return await make()
    text = json.dumps(to_jsonable_python(arguments, exclude_none=True), sort_keys=True)
    call = scope.call(name, call_id, text)
    body = Mockable(partial(dumped, make), OPENAI_TOOL, call.shown, dumped)
    with scope.guarded():
        if call.lacks_approval() and (refusal := await call.ask(scope.approver)) is not None:
            return refusal
        return results.load(await recorded(call.step, call.identity, body, options))
