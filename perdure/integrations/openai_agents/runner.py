"""Running an agent of the OpenAI Agents SDK in a handler."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import wrapt
from agents import Agent, Handoff, Model, RunConfig, Runner, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner
from agents.tracing import get_trace_provider
from agents.tracing.provider import DefaultTraceProvider

from perdure.integrations.common.calls import Approver, StepOptions, checked
from perdure.integrations.openai_agents.approvals import StreamedRun, decided
from perdure.integrations.openai_agents.history import call_keeper, on_failure
from perdure.integrations.openai_agents.local_tools import record_computers, record_local_tool
from perdure.integrations.openai_agents.mcp import record_servers
from perdure.integrations.openai_agents.models import RecordedModel, RecordedProvider
from perdure.integrations.openai_agents.scope import Scope, active, entered, in_tool
from perdure.integrations.openai_agents.sessions import record_session, record_sessions
from perdure.integrations.openai_agents.tools import record_tool
from perdure_actors.lowlevel import in_handler

# A handler may use a server or a session before it runs any agent.
record_servers()
record_sessions()
record_computers()


class DurableRunner:
    """Stands in for `Runner`. In a handler, each model request and tool call is a step.

    `stream` publishes the model's text as chunks. `model_step` and `tool_step` are the steps'
    options; `@as_step` on a tool replaces the latter. The approval options are those of
    `require_approval`.

    The first run wraps the agents' models, tools and tool guardrails in place. Each try of
    `ModelSettings.retry` is a step. A streamed request asks for usage unless `include_usage` is
    set. The text of an `as_tool` agent goes to its `on_stream`, and not to the run's events. Hosted
    tools are part of the model's step, and a `ComputerProvider`'s `create` and `dispose` are
    handler code.
    """

    def __init__(
        self,
        *,
        stream: bool = False,
        model_step: StepOptions | None = None,
        tool_step: StepOptions | None = None,
        approval_timeout: float | timedelta | None = None,
        approval_scopes: Sequence[str] = ("once",),
    ) -> None:
        self._stream = stream
        self._options = checked(model_step, "model_step"), checked(tool_step, "tool_step")
        self._approver = Approver(approval_timeout, approval_scopes)

    async def run(
        self,
        starting_agent: Agent[Any],
        input: str | list[Any] | RunState[Any],
        **options: Any,
    ) -> RunResult:
        """Takes what `Runner.run` takes, and waits for approvals instead of returning them."""
        scope = self._prepare(starting_agent, options, self._stream)
        with entered(scope), on_failure(call_keeper(scope, options.get("session"))):
            result = await Runner.run(starting_agent, input, **options)
            while in_handler() and result.interruptions:
                state = await decided(scope, result)
                options.pop("context", None)  # the state holds it, along with the decisions
                result = await Runner.run(starting_agent, state, **options)
        return result

    def run_streamed(
        self,
        starting_agent: Agent[Any],
        input: str | list[Any] | RunState[Any],
        **options: Any,
    ) -> RunResultStreaming:
        """The same for `Runner.run_streamed`. Its events come once their response is recorded."""
        scope = self._prepare(starting_agent, options, True)

        def start(input: Any) -> RunResultStreaming:
            with entered(scope):
                result = Runner.run_streamed(starting_agent, input, **options)
            options.pop("context", None)
            return result

        if not in_handler():
            return start(input)
        streamed = StreamedRun(start(input), start, scope, options.get("session"))
        return cast(RunResultStreaming, streamed)

    def _prepare(self, agent: Agent[Any], options: dict[str, Any], stream: bool) -> Scope:
        durable, config = in_handler(), options.get("run_config")
        config = RunConfig(**config) if isinstance(config, dict) else config
        config = options["run_config"] = replace(config or RunConfig())
        _record_config(config)
        record_session(options.get("session"))
        scope = Scope(stream and durable, *self._options, self._approver, {})
        _record_agent(agent, scope.agents)
        # Each replay would upload the trace again. openai_tracing.py covers the default provider.
        if durable and not isinstance(get_trace_provider(), DefaultTraceProvider):
            config.tracing_disabled = True
        return scope


def _inside_a_tool(start: Any, runner: Any, args: Any, kwargs: Any) -> Any:
    """An agent that a tool's step runs with the plain Runner is part of it, and is charged too."""
    if (loop := in_tool.get()) is None or loop is not asyncio._get_running_loop():
        return start(*args, **kwargs)
    agent = args[0] if args else kwargs["starting_agent"]
    provider = getattr(kwargs.get("run_config"), "model_provider", None)
    if (outer := active.get()) and id(agent) in outer.agents and type(provider) is RecordedProvider:
        return start(*args, **kwargs)
    scope = DurableRunner()._prepare(agent, kwargs, False)

    async def run() -> Any:
        with entered(scope):
            return await start(*args, **kwargs)

    if start.__name__ == "run":
        return run()
    with entered(scope):
        return start(*args, **kwargs)


wrapt.wrap_function_wrapper(AgentRunner, "run", _inside_a_tool)
wrapt.wrap_function_wrapper(AgentRunner, "run_streamed", _inside_a_tool)


# Handoffs and agents used as tools keep their agent in a closure, where a copy cannot be put. So
# the wrappers go into the user's own objects, and do nothing outside a DurableRunner.


def _record_config(config: RunConfig) -> None:
    config.model = _recorded(config.model)
    if not isinstance(config.model_provider, RecordedProvider):
        config.model_provider = RecordedProvider(config.model_provider)


def _recorded(model: str | Model | None) -> str | Model | None:
    bare = isinstance(model, Model) and not isinstance(model, RecordedModel)
    return RecordedModel(model) if bare else model  # type: ignore[arg-type]


def _record_agent(agent: Any, seen: dict[int, Any]) -> None:
    if id(agent) in seen:
        return
    seen[id(agent)] = agent
    agent.model = _recorded(agent.model)
    for tool in agent.tools:
        record_tool(tool)
        record_local_tool(tool)
        if (inner := getattr(tool, "_agent_instance", None)) is not None:
            _record_agent(inner, seen)
            if (config := tool._resolve_agent_tool_run_config(None)) is not None:
                _record_config(config)
    for target in agent.handoffs:
        if isinstance(target, Handoff):
            _record_handoff(target)
            target = target._agent_ref and target._agent_ref()
        if target is not None:
            _record_agent(target, seen)


def _record_handoff(handoff: Handoff[Any, Any]) -> None:
    """One that is written by hand names its agent only when it is taken."""
    invoke = handoff.on_invoke_handoff
    if handoff._agent_ref is not None or getattr(invoke, "recorded", False):
        return

    async def take(ctx: Any, arguments: str) -> Any:
        agent = await invoke(ctx, arguments)
        _record_agent(agent, scope.agents if (scope := active.get()) else {})
        return agent

    take.recorded = True  # type: ignore[attr-defined]
    handoff.on_invoke_handoff = take
