"""The capability that makes a pydantic-ai agent durable."""

import asyncio
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from copy import copy
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    ApprovalRequired,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolCallPart,
    ToolDefinition,
    ToolDenied,
    _cancel,
    _durable_replay,
    _enqueue,
    _utils,
)
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from perdure.integrations.common.calls import (
    Approver,
    StepOptions,
    checked,
    in_step,
    keep_from_steps,
)
from perdure.integrations.common.client_retries import client_retries_are_off
from perdure.integrations.common.tool_calls import ASKED
from perdure.integrations.pydantic_ai import replays as replays
from perdure.integrations.pydantic_ai import usage
from perdure.integrations.pydantic_ai.approvals import ask, ask_about, hold_to_approvals, shown
from perdure.integrations.pydantic_ai.calls import (
    close_calls,
    find_call,
    model_step_name,
    open_calls,
)
from perdure.integrations.pydantic_ai.cancellation import keep_tokens_to_handlers
from perdure.integrations.pydantic_ai.outputs import processed
from perdure.integrations.pydantic_ai.run_time import InProcessCapability
from perdure.integrations.pydantic_ai.steps import METADATA_KEY, Backend, refuse_again
from perdure_actors.lowlevel import handler_context, in_handler
from perdure_actors.public import current_step, patched

keep_tokens_to_handlers()


class Durability(InProcessCapability[AgentDepsT]):
    """In a handler, each model request and tool call of this agent is a step.

    `stream` publishes the model's text as chunks. `model_step` and `tool_step` are the steps'
    options; a tool's `metadata={"perdure": {...}}` replaces the latter. With `output_step`, even an
    empty one, the output function and validators are a step too. The approval options are those of
    `require_approval`, and the rest are pydantic-ai's own.

    An agent with no name has steps named `agent`. An MCP toolset that is given to one run needs an
    `id`. With a toolset of your own class each call is a step, but the listing of tools is handler
    code, and so is a `WrapperToolset`'s own code.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="perdure",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=durable.JSON_CODEC,
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset(),
        tool_config_key=METADATA_KEY,
        accepts_cancellation_token=True,
        thread_wakeable_loop=False,
        _records_unit_failures=True,
    )
    _records_wrapper_toolset_leaves = True
    _delivers_failed_unit_side_effects = True

    def __init__(
        self,
        *,
        stream: bool = False,
        model_step: StepOptions | None = None,
        tool_step: StepOptions | None = None,
        output_step: StepOptions | None = None,
        approval_timeout: float | timedelta | None = None,
        approval_scopes: Sequence[str] = ("once",),
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._stream = stream
        self._options = checked(model_step, "model_step"), checked(tool_step, "tool_step")
        self._output_step = None if output_step is None else checked(output_step, "output_step")
        self._approver = Approver(approval_timeout, approval_scopes)

    def _bind_for_agent(self, agent: Any) -> Self:
        named = copy(self)
        named.name = self.name or agent.name or "agent"
        # The test kit can then tell this step, before it has run, from a misspelt name.
        checked(self._options[0], model_step_name(named.name))
        return super(Durability, named)._bind_for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return in_handler()

    def get_durable_operation_backend(self) -> Backend:
        return Backend(self.name, *self._options)

    # The same ids and times on every replay, so that messages can be stored and passed to steps.

    def get_default_run_id(self) -> str | None:
        if not in_handler():
            return None
        return f"{handler_context('An agent').random('pydantic-ai').getrandbits(128):032x}"

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable.conversation_id_from_run_id(run_id) if in_handler() else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        if not in_handler():
            return None
        # Every agent run asks this first, in its caller's context, whereas `wrap_run` misses the
        # hooks of outer capabilities. Nothing is undone: the context ends with the handler.
        handler_context("An agent").set_for_handler(_utils._disable_threads, True)
        # A step is never replayed, and only perdure may cancel its task.
        keep_from_steps(_durable_replay._scope, _cancel._run_work)
        # Its events must come through its record, and not straight into the handler's queues.
        keep_from_steps(_enqueue._UNIT_BODIES_RUN_HERE, _enqueue._HOOK_ENQUEUES)
        # It tells the run's time in the handler, and the real time to an agent inside a step.
        return _utils.now_utc

    async def _patched(self, patch_id: str) -> bool:
        return patched(patch_id)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: Any) -> AgentRunResult[Any]:
        if not in_handler():
            return await handler()  # type: ignore[no-any-return]
        context = handler_context("An agent")
        with durable.replay_scope(is_replaying=lambda: context.replaying):
            try:
                result = await super().wrap_run(ctx, handler=handler)
            except Exception:
                close_calls(ctx, failed=True)
                raise
        close_calls(ctx)
        return result

    async def before_node_run(self, ctx: RunContext[AgentDepsT], *, node: Any) -> Any:
        node = await super().before_node_run(ctx, node=node)
        if not in_handler():
            return node
        close_calls(ctx)
        manager = ctx.tool_manager
        if isinstance(node, CallToolsNode) and manager is not None and manager.tools is not None:
            calls = open_calls(self.name, self._approver, ctx, node.model_response)
            for call in calls:
                tool = manager.tools.get(call.name)
                call.is_step = not self._durable_opts_out(tool)
                call.reached = tool is not None and tool.tool_def.kind == "output"
            await replays.follow_records(manager, calls)
            hold_to_approvals(manager, {call.part.tool_call_id: call for call in calls})
        return node

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        **rest: Any,
    ) -> Any:
        if replays.stands_in(tool_def):
            return await replays.answer(ctx, tool_def, call, rest["args"])
        if in_handler() and (found := find_call(ctx, call.tool_call_id)) and not found.is_step:
            # Only a request that came before the tool's own code is marked. That code runs again.
            if found.marked_at(ASKED) and not ctx.tool_call_approved:
                raise ApprovalRequired
            await refuse_again(found)
        return await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, **rest)

    async def wrap_output_process(
        self, ctx: RunContext[AgentDepsT], *, output_context: Any, output: Any, handler: Any
    ) -> Any:
        if self._output_step is None or not in_handler():
            return await handler(output)
        if ctx.partial_output:
            return output  # the whole output follows at once, from the same record
        return await processed(self.name, ctx, partial(handler, output), self._output_step)

    # Usage. An agent that runs inside a step of the user's charges that step.

    async def before_model_request(self, ctx: RunContext[AgentDepsT], request_context: Any) -> Any:
        if _charges_itself():
            await usage.require_price(request_context.model)
        return await super().before_model_request(ctx, request_context)

    async def after_model_request(
        self, ctx: RunContext[AgentDepsT], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        if _charges_itself():
            usage.charge(response, request_context.model)
        return response

    async def _unit_request_settings(self, ctx: RunContext[AgentDepsT], model: Model) -> Any:
        """Every step that makes a request asks this first."""
        await usage.require_price(model)
        settings = await super()._unit_request_settings(ctx, model)
        if client_retries_are_off() and all(map(_takes_max_retries, usage.leaves(model))):
            return {**(settings or {}), "max_retries": 0}
        return settings

    async def _withdraw_unreturned_response(self, params: Any, response: Any) -> None:
        """Called when a request fails or is cancelled, with as much as had arrived."""
        if response is not None:
            usage.charge(response)
        await super()._withdraw_unreturned_response(params, response)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return (self._stream and in_handler()) or super().has_wrap_run_event_stream

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT]:
        return partial(_publish, super()._model_stream_event_handler())

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not in_handler():
            return None

        async def decide(part: ToolCallPart) -> tuple[str, bool | ToolDenied]:
            args = requests.validated_args.get(part.tool_call_id, part.args_as_dict())
            if (call := find_call(ctx, part.tool_call_id)) is None:
                _, refusal = await ask(self.name, self._approver, part, args)
            else:
                if not call.is_step and not call.reached:
                    call.mark(ASKED)
                # A gate in front of an MCP tool asks about the arguments that the server will get.
                assert ctx.tool_manager is not None
                is_gate = part.tool_call_id in ctx.tool_manager._deferred_inner_args
                args = args if is_gate or call.validated is None else shown(call.validated)
                refusal = await call.approval(partial(ask_about, call, args))
                call.approved = None if is_gate else call.approved
            return part.tool_call_id, True if refusal is None else ToolDenied(refusal)

        decisions = await asyncio.gather(*map(decide, requests.approvals))
        return requests.build_results(approvals=dict(decisions))


def _charges_itself() -> bool:
    return not in_handler() and in_step() and not usage.is_tallied()


def _takes_max_retries(model: Model) -> bool:
    return "max_retries" not in model._unsupported_settings()


async def _publish(
    handler: EventStreamHandler[Any] | None,
    ctx: RunContext[Any],
    events: AsyncIterable[AgentStreamEvent],
) -> None:
    async def published() -> AsyncIterable[AgentStreamEvent]:
        async for event in events:
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    current_step().stream(text)
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    current_step().stream(text)
            yield event

    stream = published()
    if handler is not None:
        await handler(ctx, stream)
    async for _ in stream:
        pass
