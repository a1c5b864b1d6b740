"""A node, a task or a tool call as a step.

The step gets nothing through which it could change the handler's objects. What it would have done
to them is part of its record, and is done in the handler: live and on replay alike.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as keys
from langgraph.errors import GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.pregel import _retry
from langgraph.pregel._call import get_runnable_for_task
from langgraph.types import Interrupt

from perdure.integrations.common.calls import StepOptions, lent, recorded
from perdure.integrations.common.mocking import Body, Mockable, answering
from perdure.integrations.common.pricing import cost_budget
from perdure.integrations.common.results import GRAPH_NODE, GRAPH_TOOL, ending_in
from perdure.integrations.langgraph import callbacks, changes
from perdure.integrations.langgraph.interrupts import Unfit, with_answers
from perdure.integrations.langgraph.metering import NotInHandler, Streamer, Watcher, watcher
from perdure.integrations.langgraph.scope import (
    CHECKPOINTED,
    CONF,
    IN_HANDLER,
    INVOCATION,
    OPTIONS,
    VISIT,
    Visit,
    configured,
    digest,
)
from perdure.integrations.langgraph.storage import RecordedStore
from perdure.integrations.langgraph.values import dump, load, outline

_HERE = "__here__"
#: The attribute of a step's error that holds what it had sent to the graph's streams.
_OUTPUT = "perdure_output"
_HANDLERS_OWN = (INVOCATION, VISIT, keys.CONFIG_KEY_DURABILITY, keys.CONFIG_KEY_CACHE)


@dataclass
class Work:
    """What a step is to do."""

    #: Is given a copy of `state`, and the step's own config.
    run: Callable[[Any, Any], Awaitable[Any]]
    state: Any
    identity: dict[str, Any]
    options: StepOptions
    #: What a mock is called with, and what is made of the value that it returns.
    arguments: dict[str, Any]
    from_mock: Callable[[Any], Any] = lambda value: value
    #: The name of the tool, if this is a tool call.
    tool: str | None = None
    #: Whether `stream=True` publishes the text of its models.
    streams: bool = True
    #: Whether the graph may read `state` itself again, and not only its parts.
    shares_state: bool = False
    #: Its transcript, if that is not `arguments`. The requests to chat models are added as it runs.
    asked: Callable[[], dict[str, Any]] | None = None


async def run_step(visit: Visit, work: Work, config: Any) -> Any:
    async def mocked(answer: Body) -> Any:
        return dump({"value": work.from_mock(await answer())})

    async def given(result: Any) -> Any:
        if (ending := ending_in(result)) is not None:
            return ending
        with suppress(KeyError, TypeError):  # a "$" of the caller's own
            result = load(result)
        return await mocked(answering(result))

    async def body() -> Any:
        # In a task, so that the context variables that it sets are its own.
        return dump(await asyncio.create_task(_Attempt(visit, work, config).outcome()))

    form = GRAPH_NODE if work.tool is None else GRAPH_TOOL
    mockable = Mockable(body, form, work.arguments, mocked, work.asked, given)
    try:
        record = await _recorded(visit, work, mockable)
    except Exception as error:
        callbacks.deliver(load(vars(error).pop(_OUTPUT, None) or []), config)
        raise
    return finish(record, visit, work.state, config)


def finish(record: Any, visit: Visit, state: Any, config: Any) -> Any:
    """Do in the handler what the record says that the step did."""
    outcome = load(record)
    callbacks.deliver(outcome.get("output", []), config)
    if "interrupt" in outcome:
        value, schema = outcome["interrupt"]
        raise GraphInterrupt([Interrupt(value, response_schema=schema)])
    if "unfit" in outcome:
        raise Unfit(outcome["unfit"])
    changes.apply(outcome.get("changes", []), state)
    if (command := outcome.get("command")) is not None:
        here = config[CONF][keys.CONFIG_KEY_CHECKPOINT_NS]
        raise ParentCommand(replace(command, graph=here) if command.graph == _HERE else command)
    return outcome["value"]


async def _recorded(visit: Visit, work: Work, body: Body) -> Any:
    if not work.options.get("at_most_once"):
        return await recorded(visit.step, work.identity, body, work.options)
    once, key = visit.invocation.once, digest(visit.step, work.identity, outline(visit.answers))
    if key not in once:
        try:
            once[key] = await recorded(visit.step, work.identity, body, work.options)
        except Exception as error:
            once[key] = error
    if isinstance(once[key], Exception):
        raise once[key]
    return once[key]


class _Attempt:
    """All of this runs inside the step."""

    def __init__(self, visit: Visit, work: Work, config: Any) -> None:
        self._visit, self._work, self._config = visit, work, config
        self._output = callbacks.Output(config)
        self._loop = asyncio.get_running_loop()
        #: Counts the graphs and tasks that it runs. An interrupt would have them run again.
        self._subgraphs, self._tasks = count(), count()

    async def outcome(self) -> dict[str, Any]:
        visit, work = self._visit, self._work
        kind = Streamer if visit.invocation.settings.stream and work.streams else Watcher
        watcher.set(watching := kind(visit.step, await cost_budget(), work.tool))
        state = changes.Watched(work.state, work.shares_state)
        context = self._config[CONF][keys.CONFIG_KEY_RUNTIME].context
        try:
            with lent(context, "runtime.context", IN_HANDLER) as own:
                outcome = await self._ending(state.value, self._own_config(own))
        except Exception as error:
            if watching.fault is None:
                if items := self._output.items():
                    vars(error)[_OUTPUT] = dump(items)
                raise
        if watching.fault is not None:
            raise watching.fault
        extras = {"output": self._output.items(), "changes": state.changes()}
        return outcome | {name: items for name, items in extras.items() if items}

    async def _ending(self, state: Any, config: Any) -> dict[str, Any]:
        try:
            return {"value": await self._timed(state, config)}
        except GraphInterrupt as pause:
            if next(self._subgraphs) or next(self._tasks):
                raise NotInHandler(
                    f"The step {self._visit.step} was interrupted after it had started a graph or "
                    f"a task, whose work would be done again with the answer. Make it async, and "
                    f"{IN_HANDLER}."
                ) from None
            first = pause.args[0][0]
            return {"interrupt": [first.value, first.response_schema]}
        except ParentCommand as signal:
            # A namespace holds the id of a task, which may differ on replay.
            command, here = signal.args[0], config[CONF][keys.CONFIG_KEY_CHECKPOINT_NS]
            return {"command": replace(command, graph=_HERE) if command.graph == here else command}
        except Exception as error:
            if not is_invalid_resume(error):
                raise
            return {"unfit": str(error)}

    async def _timed(self, state: Any, config: Any) -> Any:
        """On the handler's clock, a timeout would also count a crash and the wait for an answer."""

        def run(state: Any, config: Any) -> Awaitable[Any]:
            var_child_runnable_config.set(config)
            return self._work.run(state, config)

        if self._visit.timeout is None:
            return await run(state, config)
        name, proc = config["metadata"]["langgraph_node"], SimpleNamespace(ainvoke=run)
        task: Any = SimpleNamespace(name=name, input=state, proc=proc, writes=[])
        timeout = _retry._resolve_timeout(self._visit.timeout)
        return await _retry._arun_with_timeout(task, config, timeout, None, stream=False)

    def _own_config(self, context: Any) -> Any:
        config, invocation = self._config, self._visit.invocation
        conf = {key: value for key, value in config[CONF].items() if key not in _HANDLERS_OWN}
        runtime = conf[keys.CONFIG_KEY_RUNTIME]
        writer = self._output.writer("custom") if invocation.streams_custom else lambda value: None
        store = runtime.store.store if isinstance(runtime.store, RecordedStore) else runtime.store
        scratchpad = conf[keys.CONFIG_KEY_SCRATCHPAD]
        conf |= self._output.entries() | {
            keys.CONFIG_KEY_RUNTIME: replace(
                runtime, context=context, store=store, stream_writer=writer
            ),
            keys.CONFIG_KEY_SCRATCHPAD: replace(
                scratchpad, subgraph_counter=self._subgraphs.__next__
            ),
            keys.CONFIG_KEY_CHECKPOINTER: None,
            keys.CONFIG_KEY_CALL: self._call,
            CHECKPOINTED: invocation.saver is not None,
        }
        metadata = {key: value for key, value in config["metadata"].items() if key != OPTIONS}
        own = {**config, CONF: conf, "metadata": metadata, "callbacks": self._output.callbacks()}
        return with_answers(own, self._visit.answers)

    def _call(self, function: Any, arguments: Any, **options: Any) -> Any:
        """A `@task` that a step calls is part of that step."""
        next(self._tasks)
        writes: deque[Any] = deque()
        task: Any = SimpleNamespace(
            name=(proc := get_runnable_for_task(function)).get_name(),
            id="",
            input=arguments,
            proc=proc,
            writes=writes,
            writers=(),
            config=configured(
                var_child_runnable_config.get(), {keys.CONFIG_KEY_SEND: writes.extend}
            ),
            retry_policy=options.get("retry_policy"),
            timeout=options.get("timeout"),
        )
        if getattr(function, OPTIONS, None):
            raise NotInHandler(
                f"The task {task.name} has a step's options, which would not hold inside the step "
                f"{self._visit.step}. Make its caller async, and {IN_HANDLER}."
            )
        run = _retry.arun_with_retry(task, None)
        if asyncio._get_running_loop() is self._loop:
            return self._loop.create_task(run)
        return asyncio.run_coroutine_threadsafe(run, self._loop)
