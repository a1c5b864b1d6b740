"""Decides, for each task that LangGraph's loop runs, whether it is a step or handler code.

A task is a node or a call of a `@task`, followed by its writers: the edges and the routers. The
writers, and the retries, always stay in the handler.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack

import wrapt
from langchain_core.callbacks import AsyncCallbackManager
from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, PREVIOUS, PUSH
from langgraph.func import _TaskFunction
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel, _runner
from langgraph.pregel._read import DEFAULT_BOUND
from langgraph.pregel._retry import _should_retry_on

from perdure.integrations.common.calls import StepOptions, checked
from perdure.integrations.langgraph.interrupts import answered
from perdure.integrations.langgraph.scope import (
    CONF,
    INVOCATION,
    OPTIONS,
    Invocation,
    Settings,
    Visit,
    next_place,
)
from perdure.integrations.langgraph.steps import Work, run_step
from perdure.integrations.langgraph.transcripts import input_of
from perdure.integrations.langgraph.values import outline
from perdure_actors.lowlevel import in_handler, run_in_place
from perdure_actors.public import ConfigError, PerdureError

TaskT = TypeVar("TaskT", bound=_TaskFunction[..., Any])

#: The node of `create_agent` that asks the model.
MODEL = "model"
_IN_A_THREAD = (
    # LangChain hands every plain function, such as a router, to a thread through this one.
    "langchain_core.runnables.config.run_in_executor.<locals>.wrapper",
    # LangSmith's wrapper around a tool's middleware calls these, even with its tracing off.
    "langsmith.run_helpers._setup_run",
    "langsmith.run_helpers._handle_container_end",
)


def as_step(**options: Unpack[StepOptions]) -> Callable[[TaskT], TaskT]:
    """Give one task's step these options. It goes above LangGraph's `@task`."""
    return lambda task: _marked(task, checked(options, "as_step"))


def not_a_step(task: TaskT) -> TaskT:
    """Run this task in the handler, where it may call steps, tasks and actors, and replays."""
    return _marked(task, False)


def _marked(task: TaskT, options: StepOptions | bool) -> TaskT:
    if not isinstance(task, _TaskFunction):
        raise ConfigError(
            f"{task!r} is not a task. Put this decorator above LangGraph's @task. A node or a tool "
            'takes metadata={"perdure": ...}.'
        )
    setattr(task.func, OPTIONS, options)
    return task


def own_options(given: Any, default: StepOptions | None, what: str) -> StepOptions | None:
    """None for what runs in the handler."""
    if given is None or given is False:
        return None if given is False else default
    return checked(given, f'The "perdure" metadata of {what}')


def node_options(graph: Any, name: str, settings: Settings) -> StepOptions | None:
    node = graph.nodes[name]
    default = settings.model_step if name == MODEL else None
    default = settings.node_step if default is None else default
    if is_entrypoint(graph) or isinstance(unwrapped(node.bound), Pregel | ToolNode):
        default = None  # what it calls are steps
    return own_options((node.metadata or {}).get(OPTIONS), default, f"the node {name}")


def is_entrypoint(graph: Any) -> bool:
    return PREVIOUS in graph.channels


def unwrapped(runnable: Any) -> Any:
    while isinstance(runnable, RunnableBindingBase | RunnableWithFallbacks):
        runnable = (
            runnable.runnable if isinstance(runnable, RunnableWithFallbacks) else runnable.bound
        )
    return runnable


def install() -> None:
    def run(plain: Any, instance: None, args: Any, kwargs: Any) -> Any:
        invocation = args[0].config[CONF].get(INVOCATION)
        if invocation is None or not in_handler():
            return plain(*args, **kwargs)
        return _run(partial(plain, **kwargs), invocation, *args)

    wrapt.wrap_function_wrapper(_runner, "arun_with_retry", run)


async def _run(plain: Any, invocation: Invocation, task: Any, policies: Any) -> Any:
    with run_in_place(*_IN_A_THREAD):
        is_call = task.path[0] == PUSH and task.path[-1] is True
        if not is_call and invocation.graph.nodes[task.name].bound is DEFAULT_BOUND:
            return await plain(task, policies)
        node = _Node(invocation, task, is_call)
        policies = [_sparing(policy) for policy in task.retry_policy or policies or ()]
        own = replace(task, proc=node.with_writers(), retry_policy=policies, timeout=node.timeout)
        invocation.running += 1
        failed = True
        try:
            result, failed = await plain(own, None), False
        finally:
            invocation.running, invocation.failing = invocation.running - 1, failed
        return result


def _sparing(policy: Any) -> Any:
    """No policy retries perdure's own errors, such as OutcomeUnknown or a spent budget."""

    def retry_on(error: Exception) -> bool:
        return not isinstance(error, PerdureError) and _should_retry_on(policy, error)

    return policy._replace(retry_on=retry_on)


class _Count:
    """One of a scratchpad's counters, which can be set back."""

    def __init__(self) -> None:
        self.value = 0

    def __call__(self) -> int:
        self.value += 1
        return self.value - 1


class _Node(Runnable[Any, Any]):
    """Stands in for one task's node or function."""

    def __init__(self, invocation: Invocation, task: Any, is_call: bool) -> None:
        self.name, self._task, self._is_call = task.name, task, is_call
        settings, graph = invocation.settings, invocation.graph
        self._writers: Sequence[Any]
        if is_call:
            self._bound, *self._writers = task.proc.steps
            given = getattr(self._bound.func or self._bound.afunc, OPTIONS, None)
            self._options = own_options(given, settings.node_step, f"the task {task.name}")
        else:
            node = graph.nodes[task.name]
            self._bound, self._writers = node.bound, node.flat_writers
            self._options = node_options(graph, task.name, settings)
        sent = outline(task.input) if task.path[0] == PUSH and not self._has_tools() else None
        step = f"{invocation.prefix}.{task.name}"
        if is_entrypoint(graph) and not is_call:
            step = invocation.prefix
        # Tasks cannot be declared beforehand, so a renamed one is known by having the same place.
        place = next_place(invocation, [None if is_call else task.name, sent], task.name)
        self._visit = Visit(invocation, step, place)
        #: The timeout that the handler keeps.
        self.timeout = task.timeout
        if self._options is not None or self._has_tools():
            self._visit.timeout, self.timeout = task.timeout, None
        elif task.timeout is not None and task.timeout.idle_timeout is not None:
            raise ConfigError(
                f"{step} has an idle_timeout, but it runs in the handler, which cannot see its "
                "steps' progress. Give the timeout to the nodes or tasks that it calls."
            )
        # The runner counts calls on the task's own scratchpad, whatever config the node is given.
        self._counts = {"call_counter": _Count(), "subgraph_counter": _Count()}
        for name, counter in self._counts.items():
            object.__setattr__(task.config[CONF][CONFIG_KEY_SCRATCHPAD], name, counter)

    def _has_tools(self) -> bool:
        return self._options is None and isinstance(unwrapped(self._bound), ToolNode)

    def with_writers(self) -> Any:
        if not self._writers:
            return self
        sequence = copy(self._task.proc)
        sequence.steps = [self, *self._writers]
        return sequence

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        return self._bound.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        starts = {name: counter.value for name, counter in self._counts.items()}
        self._visit.subgraphs.clear()

        def run(config: Any) -> Awaitable[Any]:
            for name, counter in self._counts.items():
                counter.value = starts[name]
            var_child_runnable_config.set(config)
            if self._options is None:
                return self._bound.ainvoke(input, config, **kwargs)  # type: ignore[no-any-return]
            return run_step(self._visit, self._work(input, self._options), config)

        whole = partial(answered, self._visit, config, input, run)
        return await (self._once(whole) if self._is_call else whole())

    async def _once(self, run: Callable[[], Awaitable[Any]]) -> Any:
        """A caller that starts again after an interrupt may find this task still at work."""
        tasks = self._visit.invocation.tasks
        if (earlier := tasks.get(self._task.id)) and (result := await asyncio.shield(earlier)):
            return result[0]
        done = tasks[self._task.id] = asyncio.get_running_loop().create_future()
        result = []
        try:
            result.append(await run())
            return result[0]
        finally:
            done.set_result(result)

    def _work(self, input: Any, options: StepOptions) -> Work:
        work = Work(self._traced, input, {"at": self._visit.place}, options, {"state": input})
        work.shares_state = self._task.path[0] == PUSH  # a Send's argument may be part of the state
        if self._is_call:
            work.arguments = self._task.proc.trace_inputs(input)
        elif self.name == MODEL and isinstance(input, dict) and "messages" in input:
            work.arguments, work.from_mock = {"messages": input["messages"]}, _reply
        work.asked = partial(input_of, work.arguments if self._is_call else input)
        return work

    async def _traced(self, input: Any, config: Any) -> Any:
        """To the user's callbacks, each step is a chain with the node's name."""
        tags, metadata = config.get("tags"), config["metadata"]
        manager = AsyncCallbackManager.configure(
            config["callbacks"], inheritable_tags=tags, inheritable_metadata=metadata
        )
        shown = self._task.proc.trace_inputs(input) if self._is_call else input
        chain = await manager.on_chain_start(None, shown, name=self.name)
        own: Any = {**config, "callbacks": chain.get_child()}
        var_child_runnable_config.set(own)
        try:
            result = await self._bound.ainvoke(input, own)
        except BaseException as error:
            await chain.on_chain_error(error)
            raise
        await chain.on_chain_end(result)
        return result


def _reply(value: Any) -> Any:
    """A mock of the model may give just the text or the message."""
    value = AIMessage(value) if isinstance(value, str) else value
    return {"messages": [value]} if isinstance(value, AIMessage) else value
