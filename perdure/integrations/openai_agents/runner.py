"""Running an agent of the OpenAI Agents SDK in a handler."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from agents import Agent, Handoff, Model, RunConfig, Runner, RunResult, ToolApprovalItem
from agents.tracing import get_trace_provider
from agents.tracing.provider import DefaultTraceProvider

from perdure.integrations.common.calls import Approver, StepOptions, checked
from perdure.integrations.openai_agents.models import RecordedModel, RecordedProvider
from perdure.integrations.openai_agents.scope import Scope, active, entered
from perdure.integrations.openai_agents.tools import record_tool
from perdure_actors.lowlevel import in_handler
from perdure_actors.public import ConfigError


class DurableRunner:
    """Stands in for `Runner`. In a handler, each model request and tool call is a step.

    `stream` publishes the model's text as chunks. `model_step` and `tool_step` are the steps'
    options; `@as_step` on a tool replaces the latter. The approval options are those of
    `require_approval`.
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
        input: str | list[Any],
        *,
        run_config: RunConfig | dict[str, Any] | None = None,
        **options: Any,
    ) -> RunResult:
        """Takes what `Runner.run` takes, and waits for approvals instead of returning them."""
        durable = in_handler()
        if durable and options.get("session") is not None:
            raise ConfigError(
                "A session would be read and written again on replay. Keep "
                "result.to_input_list() in a field of an actor, and pass that as the input."
            )
        config = RunConfig(**run_config) if isinstance(run_config, dict) else run_config
        config = replace(config or RunConfig())
        _record_config(config)
        scope = Scope(self._stream and durable, *self._options, self._approver, {})
        _record_agent(starting_agent, scope.agents)
        # Each replay would upload the trace again. openai_tracing.py covers the default provider.
        if durable and not isinstance(get_trace_provider(), DefaultTraceProvider):
            config.tracing_disabled = True
        with entered(scope):
            result = await Runner.run(starting_agent, input, run_config=config, **options)
            while durable and result.interruptions:
                state = result.to_state()
                refusals = await asyncio.gather(*map(partial(_ask, scope), result.interruptions))
                for item, refusal in zip(result.interruptions, refusals, strict=True):
                    if refusal is None:
                        state.approve(item)
                    else:
                        state.reject(item, rejection_message=refusal)
                options.pop("context", None)  # the state holds it, along with the decisions
                result = await Runner.run(starting_agent, state, run_config=config, **options)
        return result


async def _ask(scope: Scope, item: ToolApprovalItem) -> str | None:
    call = scope.call(item.qualified_name or "tool", item.call_id or "", item.arguments or "")
    return await call.approval(partial(call.ask, scope.approver))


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
    if agent.mcp_servers and in_handler():
        raise ConfigError(
            f"The agent {agent.name} has mcp_servers, whose connections a handler cannot use. "
            "Call the server from a function tool, or run this agent inside a @step."
        )
    agent.model = _recorded(agent.model)
    for tool in agent.tools:
        record_tool(tool)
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
