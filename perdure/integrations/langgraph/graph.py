"""`durable`, and the start and the end of a graph's run in a handler."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from copy import copy
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import wrapt
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as keys
from langgraph._internal._config import ensure_config, merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.runtime import Runtime
from langgraph.types import Command
from langsmith._internal._context import _TRACING_ENABLED

from perdure.approvals.types import Scope
from perdure.integrations.common.calls import (
    Approver,
    StepOptions,
    checked,
    declare,
    keep_from_steps,
)
from perdure.integrations.langgraph import callbacks, metering, models, nodes, storage, tools
from perdure.integrations.langgraph.scope import (
    CHECKPOINTED,
    CONF,
    IN_HANDLER,
    INVOCATION,
    OPTIONS,
    VISIT,
    Interrupts,
    Invocation,
    Settings,
    Visit,
    digest,
    next_place,
)
from perdure.integrations.langgraph.storage import RecordedCache, RecordedSaver, RecordedStore
from perdure.integrations.langgraph.values import outline
from perdure_actors.lowlevel import check_key, handler_context, in_handler
from perdure_actors.public import ConfigError, NotDurable

GraphT = TypeVar("GraphT", bound=Pregel[Any, Any, Any, Any])

_SETTINGS = "_perdure_settings"
_STATE_METHODS = ("get_state", "get_state_history", "bulk_update_state")


def durable(
    graph: GraphT,
    name: str,
    *,
    stream: bool = False,
    node_step: StepOptions | None = None,
    model_step: StepOptions | None = None,
    tool_step: StepOptions | None = None,
    interrupts: Interrupts = None,
    approval_timeout: float | timedelta | None = None,
    approval_scopes: Sequence[Scope] = ("once",),
) -> GraphT:
    """A copy of a compiled graph. In a handler, each of its nodes and tool calls is a step.

    The steps' names begin with `name`. Outside a handler the copy runs as the graph does.

    `stream` leaves out the models that tools call, and those tagged `nostream`. `model_step`
    applies to the node named `model`. A node's `timeout` is kept inside its step, but that of a
    subgraph or an entrypoint, and `step_timeout`, also count the time that the run waits.
    `interrupt_before` works only on the outermost graph, and a subgraph is saved only if it has
    `checkpointer=True`.

    A checkpointer loads the thread in a step, and saves it in a step after each superstep. Each
    step is a run of its own to callbacks and to LangSmith, which hear nothing of the whole graph
    or its routers. Only `UsageMetadataCallbackHandler` keeps its totals across a replay. In
    `astream`, a step's messages and custom output arrive once the step is recorded.
    """
    if not isinstance(graph, Pregel):
        raise ConfigError(
            f"durable() got a {type(graph).__name__}. Give it what compile(), create_agent() or "
            "@entrypoint returns."
        )
    if not callable(interrupts) and interrupts not in (None, "signal", "approval"):
        raise ConfigError(
            f'interrupts is {interrupts!r}. Give "signal", "approval" or an async function.'
        )
    settings = Settings(
        check_key("The name of a graph", name),
        stream,
        checked(node_step, "node_step"),
        None if model_step is None else checked(model_step, "model_step"),
        checked(tool_step, "tool_step"),
        interrupts,
        Approver(approval_timeout, approval_scopes),
    )
    if model_step is not None:
        _require_model_node(graph, name)
    _declare(graph, settings, name)
    _install()
    own = copy(graph)
    # On a class, since with_config() builds its copy anew from the class and a few attributes.
    own.__class__ = type(type(graph).__name__, (type(graph),), {_SETTINGS: settings})
    return own


def _declare(graph: Any, settings: Settings, prefix: str) -> None:
    """This also finds mistakes now, and not when a run first reaches the node."""
    _check_entrypoint(graph)
    for name, node in graph.nodes.items():
        options, bound = nodes.node_options(graph, name, settings), nodes.unwrapped(node.bound)
        if options is not None:
            declare(f"{prefix}.{name}", options)
        elif isinstance(bound, Pregel) and not hasattr(bound, _SETTINGS):
            _declare(bound, settings, f"{prefix}.{name}")
        for tool in bound.tools_by_name.values() if isinstance(bound, ToolNode) else ():
            nodes.own_options((tool.metadata or {}).get(OPTIONS), None, f"the tool {tool.name}")


def _require_model_node(graph: Any, name: str) -> None:
    graphs = [graph, *(inner for _, inner in graph.get_subgraphs(recurse=True))]
    if not any(nodes.MODEL in getattr(each, "nodes", ()) for each in graphs):
        raise ConfigError(
            f'model_step is for the node "model", which the graph {name} lacks. Give the node '
            'that asks the model metadata={"perdure": {...}}, or use node_step.'
        )


def _check_entrypoint(graph: Any) -> None:
    for name, node in graph.nodes.items() if nodes.is_entrypoint(graph) else ():
        if node.bound.func is not None:
            raise ConfigError(
                f"The entrypoint {name} is a plain function, which cannot wait for a step. Make it "
                "async, and await its tasks in place of calling result(). They may stay plain."
            )


def is_adapted(graph: Any, config: Any) -> bool:
    """Whether it is durable itself, or a node of a durable graph is running it."""
    return hasattr(graph, _SETTINGS) or VISIT in ensure_config(graph.config, config)[CONF]


@cache
def _install() -> None:
    for module in (callbacks, metering, models, nodes, storage, tools):
        module.install()
    wrapt.wrap_function_wrapper(Pregel, "astream", _astream)
    wrapt.wrap_function_wrapper(Pregel, "stream", _stream)
    wrapt.wrap_function_wrapper(Pregel, "astream_events", _astream_events)
    for name in _STATE_METHODS:
        wrapt.wrap_function_wrapper(Pregel, name, _use_state)
        wrapt.wrap_function_wrapper(Pregel, f"a{name}", _use_state)


def _astream(plain: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    def start(input: Any, config: Any = None, **options: Any) -> Any:
        if in_handler() and is_adapted(graph, config):
            return _run(plain, graph, input, config, options)
        return _stream(plain, graph, args, kwargs)

    return start(*args, **kwargs)


def _stream(plain: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    around: Any = var_child_runnable_config.get() or {}
    if graph.checkpointer is True and around.get(CONF, {}).get(CHECKPOINTED):
        raise metering.NotInHandler(
            "A step ran a subgraph with checkpointer=True, which would save its turn twice if the "
            f"step ran again. Make its caller async, and {IN_HANDLER}."
        )
    return plain(*args, **kwargs)


def _astream_events(plain: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    if in_handler() and hasattr(graph, _SETTINGS):
        raise callbacks.event_stream_refusal()
    return plain(*args, **kwargs)


def _use_state(plain: Any, graph: Any, args: Any, kwargs: Any) -> Any:
    if in_handler():
        raise NotDurable(
            "A handler read or changed a graph's checkpoints, which may be different on replay. "
            "Call get_state or update_state inside a @step."
        )
    return plain(*args, **kwargs)


async def _run(plain: Any, graph: Any, input: Any, config: Any, options: Any) -> AsyncIterator[Any]:
    whole = ensure_config(graph.config, config)
    _check_start(graph, input, whole)
    caller: Visit | None = whole[CONF].get(VISIT)
    invocation = _invocation(graph, input, whole, options, caller)
    if caller is not None and invocation.place in caller.subgraphs:
        for chunk in caller.subgraphs[invocation.place]:
            yield chunk
        return
    entries = {INVOCATION: invocation, **_storage(invocation, whole[CONF], caller is None)}
    added: Any = {CONF: entries}
    if caller is None:
        added["callbacks"] = [callbacks.MARKER]
        keep_from_steps(var_child_runnable_config)
        # Each replay would upload the trace again.
        handler_context("A graph").set_for_handler(_TRACING_ENABLED, False)
    saver = entries[keys.CONFIG_KEY_CHECKPOINTER]
    if saver is not None and options.get("durability") != "exit":
        options = options | {"durability": "sync"}  # so that no save begins after a node's failure
    chunks = []
    async with aclosing(plain(input, merge_configs(config, added), **options)) as stream:
        async for chunk in stream:
            if caller is not None:
                chunks.append(chunk)
            yield chunk
    if saver is not None:
        await saver.save("end")  # after a deploy, every other save may have found a record
    if caller is not None:
        caller.subgraphs[invocation.place] = chunks


def _check_start(graph: Any, input: Any, config: Any) -> None:
    callbacks.refuse_event_streams(config)
    _check_entrypoint(graph)
    if isinstance(input, Command) and input.resume is not None:
        raise NotDurable(
            "A handler gave a graph Command(resume=...), but a durable graph waits at interrupt() "
            "by itself. Send the run the signal that its interrupt event names, or answer through "
            "durable(interrupts=...). Finish a thread that a plain run has paused inside a @step."
        )


def _invocation(graph: Any, input: Any, config: Any, options: Any, caller: Any) -> Invocation:
    modes = options.get("stream_mode") or graph.stream_mode
    custom = "custom" in ([modes] if isinstance(modes, str) else modes)
    settings: Settings | None = getattr(graph, _SETTINGS, None)
    if caller is not None:
        outer, place = caller.invocation, next_place(caller, outline(input))
        prefix = caller.step if settings is None else settings.name
        custom = custom or outer.streams_custom
        settings = settings or outer.settings
        return Invocation(graph, settings, prefix, place, outer.saver, custom, outer.approved)
    assert settings is not None
    conf = config[CONF]
    saver = conf.get(keys.CONFIG_KEY_CHECKPOINTER, graph.checkpointer)
    saver = saver if isinstance(saver, BaseCheckpointSaver) else None
    if saver is not None and "thread_id" not in conf:
        raise ConfigError(
            f"The graph {settings.name} has a checkpointer, so it needs a config such as "
            '{"configurable": {"thread_id": "1"}}. It is durable without a checkpointer too.'
        )
    place = digest(outline(input), outline(conf.get("thread_id")))
    return Invocation(graph, settings, settings.name, place, saver, custom, {})


def _storage(invocation: Invocation, conf: Any, is_root: bool) -> dict[str, Any]:
    """The entries of a config that LangGraph prefers to the graph's own attributes."""
    graph, prefix, place = invocation.graph, invocation.prefix, invocation.place
    entries: dict[str, Any] = {keys.CONFIG_KEY_CHECKPOINTER: None}
    if invocation.saver is not None and (is_root or graph.checkpointer is True):
        entries[keys.CONFIG_KEY_CHECKPOINTER] = RecordedSaver(invocation)
    else:
        entries[keys.CONFIG_KEY_DURABILITY] = "async"  # "sync" would wait for a checkpointer
    if (cached := conf.get(keys.CONFIG_KEY_CACHE, graph.cache)) is not None:
        cached = cached.cache if isinstance(cached, RecordedCache) else cached
        entries[keys.CONFIG_KEY_CACHE] = RecordedCache(cached, prefix, place)
    if is_root:
        runtime = conf.get(keys.CONFIG_KEY_RUNTIME) or Runtime(store=graph.store)
        if runtime.store is not None:
            store = RecordedStore(runtime.store, prefix)
            entries[keys.CONFIG_KEY_RUNTIME] = runtime.override(store=store)
    return entries
