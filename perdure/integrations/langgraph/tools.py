"""A `ToolNode` in the handler: its middleware is handler code, and each tool call is a step."""

import asyncio
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import wrapt
from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools.base import _format_output
from langgraph._internal._constants import CONFIG_KEY_RUNTIME
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from perdure.integrations.common.retired import Retired
from perdure.integrations.common.tool_calls import ToolCall
from perdure.integrations.langgraph.changes import Watched
from perdure.integrations.langgraph.interrupts import answered, terms_of
from perdure.integrations.langgraph.nodes import own_options
from perdure.integrations.langgraph.scope import CONF, OPTIONS, VISIT, Visit, digest
from perdure.integrations.langgraph.steps import Work, finish, run_step
from perdure.integrations.langgraph.values import outline
from perdure_actors.lowlevel import in_handler
from perdure_actors.public import NotDurable, PerdureError

_plain_execute: Any = ToolNode._execute_tool_async


@dataclass
class _Wrapped(Visit):
    """One call's way through the middleware."""

    #: Middleware turns errors into text for the model, which may then call the tool again.
    #: perdure's own, such as OutcomeUnknown, are kept here to end the graph's run instead.
    fatal: list[Exception] = field(default_factory=list)
    #: The id under which it may have been approved. Middleware can give it another.
    call_id: str = ""


class _Call(ToolCall):
    """The middleware asks for approval, so only the step's record is looked for."""

    def asked_at(self) -> None:
        return None

    answered_at = asked_at


def install() -> None:
    def wrap(name: str, durably: Any, config_of: Any) -> None:
        def call(plain: Any, node: ToolNode, args: Any, kwargs: Any) -> Any:
            if not in_handler() or VISIT not in config_of(args[-1]).get(CONF, {}):
                return plain(*args, **kwargs)
            return durably(plain, node, *args)

        wrapt.wrap_function_wrapper(ToolNode, name, call)

    wrap("_arun_one", _through_middleware, lambda runtime: runtime.config)
    wrap("_execute_tool_async", _execute, lambda config: config)


async def _through_middleware(plain: Any, node: Any, call: Any, kind: str, runtime: Any) -> Any:
    outer: Visit = runtime.config[CONF][VISIT]
    if node._wrap_tool_call is not None and node._awrap_tool_call is None:
        raise NotDurable(
            f"The ToolNode of {outer.step} has only wrap_tool_call, which cannot await a step. "
            "Give it awrap_tool_call."
        )
    step = f"{outer.invocation.prefix}.tool.{call['name']}"
    visit = _Wrapped(outer.invocation, step, digest(outer.place, call["id"]), outer.timeout)
    visit.call_id = call["id"]

    async def run(config: Any) -> Any:
        var_child_runnable_config.set(config)
        try:
            result = await plain(call, kind, replace(runtime, config=config))
        except Exception:
            if not visit.fatal:
                raise
        if visit.fatal:
            raise visit.fatal[0]
        return result

    return await answered(visit, runtime.config, runtime.state, run)


async def _execute(plain: Any, node: Any, request: Any, kind: str, config: Any) -> Any:
    outer: _Wrapped = config[CONF][VISIT]
    if outer.fatal:
        raise outer.fatal[0]
    try:
        # In a task, so that the middleware keeps its own config.
        return await asyncio.create_task(_call(plain, node, request, kind, config))
    except GraphBubbleUp:
        raise
    except PerdureError as error:
        outer.fatal.append(error)
        raise
    except Exception as error:
        # Only now, so that the step has seen the error and could retry, may it become a message.
        failed = request.override(tool=_Failed(error))
        return await _plain_execute(_with(node, _inject_tool_args=_as_it_is), failed, kind, {})


async def _call(plain: Any, node: Any, request: Any, kind: str, config: Any) -> Any:
    outer: _Wrapped = config[CONF][VISIT]
    call, tool, invocation = request.tool_call, request.tool, outer.invocation
    name, state = call["name"], request.runtime.state
    visit = Visit(invocation, f"{invocation.prefix}.tool.{name}", outer.place, outer.timeout)
    identity = {"at": outer.place, "args": outline(call["args"])}
    if tool is None:
        retired = Retired(name, visit.step)
        await retired.was_called(call["id"], _Call(name, visit.step, identity), is_defined=False)
        if call["id"] in retired.kept:
            return _answering(call, *finish(await retired.record(identity), visit, state, config))
        return await plain(request, kind, config)
    if (refusal := await _changed_since_approval(outer, call | {"name": tool.name})) is not None:
        return ToolMessage(refusal, name=name, tool_call_id=call["id"], status="error")

    async def make(state: Any, config: Any) -> Any:
        var_child_runnable_config.set(config)
        given = config[CONF][CONFIG_KEY_RUNTIME]
        parts = {part: getattr(given, part) for part in ("context", "store", "stream_writer")}
        runtime = replace(request.runtime, state=state, config=config, **parts)
        own = replace(
            request, tool_call=call | {"args": Watched(call["args"]).value}, runtime=runtime
        )
        bare = _with(node, _handle_tool_errors=False)
        return [call["id"], await _plain_execute(bare, own, kind, config)]

    def from_mock(value: Any) -> Any:
        made_as = value.tool_call_id if isinstance(value, ToolMessage) else call["id"]
        return [made_as, _format_output(value, None, call["id"], name, "success")]

    given = (tool.metadata or {}).get(OPTIONS)
    options = own_options(given, invocation.settings.tool_step, f"the tool {name}")
    run = partial(make, state)
    if options is not None:
        work = Work(
            make, state, identity, options, call["args"], from_mock, tool.name, streams=False
        )
        run = partial(run_step, visit, work)
    return _answering(call, *await answered(visit, config, state, run))


def _answering(call: Any, made_as: str, result: Any) -> Any:
    """After a fresh start, a call gets the result of an at-most-once call that had another id."""
    found = [result] if made_as != call["id"] else []
    for part in found:
        if isinstance(part, ToolMessage) and part.tool_call_id == made_as:
            part.tool_call_id = call["id"]
        elif isinstance(part, Command):
            found.append(part.update)
        elif isinstance(part, dict | list | tuple):
            found += part.values() if isinstance(part, dict) else part
    return result


async def _changed_since_approval(visit: _Wrapped, call: Any) -> str | None:
    """Other middleware may edit an approved call, or swap its tool. It is then asked again."""
    approved = visit.invocation.approved
    if approved.get(visit.call_id, terms := terms_of(call)) == terms:
        return None
    refusal = await visit.invocation.settings.approver.refusal(call["name"], call["args"])
    if refusal is None:
        approved[visit.call_id] = terms
    return refusal


def _with(node: ToolNode, **attributes: Any) -> ToolNode:
    own = copy(node)
    vars(own).update(attributes)
    return own


def _as_it_is(call: Any, *others: Any) -> Any:
    return call


class _Failed:
    """A tool that raises what the step did."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    async def ainvoke(self, *args: Any) -> NoReturn:
        raise self._error
