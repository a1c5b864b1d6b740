"""pydantic-ai's operations as steps: their names, identities and usage."""

from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic_ai import (
    ApprovalRequired,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    RunUsage,
    TextPart,
    UserPromptPart,
)
from pydantic_ai import durable_exec as durable
from pydantic_ai._genai_prices import fill_response_cost
from pydantic_ai.durable_exec import JSON_CODEC, DurableOperationId
from pydantic_ai.durable_exec._toolset import CallToolResult, _ToolReturn, record_tool_call_result
from pydantic_ai.exceptions import ToolFailed, _CategorizedHTTPError

from perdure.integrations.common import changes
from perdure.integrations.common.calls import StepOptions, checked, recorded
from perdure.integrations.common.lending import Loan
from perdure.integrations.common.mocking import Body, Mockable, answering
from perdure.integrations.common.results import PYDANTIC_MODEL, PYDANTIC_TOOL, ending_in
from perdure.integrations.common.tool_calls import NOT_MADE, step_position
from perdure.integrations.pydantic_ai import results
from perdure.integrations.pydantic_ai.approvals import ask_about, shown
from perdure.integrations.pydantic_ai.calls import (
    PydanticCall,
    call_identity,
    find_call,
    model_step_name,
    question,
    tool_step_name,
)
from perdure.integrations.pydantic_ai.transcripts import request_of
from perdure.integrations.pydantic_ai.usage import charge, charge_failure, tallied
from perdure_actors.public import current_step

METADATA_KEY = "perdure"
_IN_HANDLER = "make the tool async and give it durable=False, so that it runs in the handler"
_IN_TURN = "Give the tools sequential=True, so that they take turns"
# In the record of a tool, or among the attributes of its error.
_CHANGES = "perdure_changes"


class Backend(durable.JournalCallableOperationBackend[StepOptions]):
    """Runs each of an agent's operations as a step."""

    def __init__(self, agent: str, model: StepOptions, tools: StepOptions) -> None:
        self._agent, self._tools = agent, tools
        self.parameter_transports = _Transports()
        config = durable.RoleBasedOperationConfig[StepOptions](
            model=model, event={}, capability={}, tool=tools, resolve_tool=self._options_of
        )
        super().__init__(agent_name=agent, config=config)

    def _options_of(
        self, operation: DurableOperationId, tool: Any, name: str
    ) -> StepOptions | Literal[False]:
        own = (tool.tool_def.metadata or {}).get(METADATA_KEY) if tool else None
        if own is False:
            return False
        if not isinstance(operation, durable.ToolsetCallToolId):
            return {}
        return self._tools if own is None else checked(own, f"The metadata of the tool {name}")

    def bind(self, operation: Any) -> durable.BoundDurableOperation[Any, Any, Any]:
        is_tool = isinstance(operation.operation_id, durable.ToolsetCallToolId)
        metered = _Metered(operation.handler, operation.result_codec, is_tool)
        return super().bind(
            replace(operation, handler=metered, cache_identity=metered, result_codec=metered)
        )

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[Any, ...],
        config: StepOptions,
    ) -> object:
        params, metered = cache_key
        ctx = getattr(params, _context_field(params))
        call: dict[str, Any] = {"turn": ctx.run_step} if ctx else {}
        if isinstance(operation_id, durable.ModelRequestId):
            name, call = model_step_name(self._agent), call | _question(params.messages)
            body = Mockable(
                body,
                PYDANTIC_MODEL,
                {"messages": params.messages},
                partial(metered.mocked_model, operation_id.streaming),
                partial(request_of, operation_id.model_name, params),
                partial(metered.given_response, operation_id.streaming),
            )
        elif ctx:
            call |= _tool_call(ctx)
        asked_for = find_call(ctx, ctx.tool_call_id) if "args" in call else None
        if isinstance(operation_id, durable.ToolsetCallToolId):
            name = tool_step_name(self._agent, params.name)
            args, mocked, given = params.tool_args, metered.mocked_tool, metered.given_result
            body = Mockable(body, PYDANTIC_TOOL, args, mocked, given=given)
            if asked_for is not None:
                asked_for.step = name  # only now is it known for a renamed MCP or dynamic tool
                await admit(ctx, asked_for)
        elif (
            isinstance(operation_id, durable.ToolsetValidateToolArgumentsId)
            and asked_for is not None
            and (asked_for.was_made() or asked_for.was_asked_about())
            and step_position(name, call) is None
        ):
            # A validator that is newer than the call.
            return {"value": JSON_CODEC.dump(CallToolResult, _ToolReturn(result=None))}
        since = changes.changes_so_far()
        try:
            return absorbed(await recorded(name, call, body, config or {}), ctx, since)
        except Exception as error:
            _restore_http_class(error)
            if _CHANGES in vars(error):
                changes.apply(vars(error).pop(_CHANGES), ctx.deps, since, _IN_TURN)
            raise


def _restore_http_class(error: BaseException) -> None:
    """An HTTP error's class has the name of its category, so it is loaded as the mere category."""
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        _restore_http_class(member)
    for kind in _CategorizedHTTPError.__subclasses__():
        if type(error) is kind.category and "status_code" in vars(error):
            error.__class__ = kind


async def admit(ctx: RunContext[Any], call: PydanticCall) -> None:
    """The last word before a tool is called."""
    if call.lacks_approval():
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        # pydantic-ai does not ask twice about one call.
        if refusal := await ask_about(call, shown(call.validated or call.part.args_as_dict())):
            raise ToolFailed(refusal)
    await refuse_again(call)


async def refuse_again(call: PydanticCall) -> None:
    if await call.was_refused():
        raise ModelRetry(NOT_MADE)
    call.reached = True


def absorbed(record: dict[str, Any], ctx: RunContext[Any], since: int) -> dict[str, Any]:
    """Does to the handler's `ctx` what the step did to its own."""
    if _CHANGES in record:
        changes.apply(record[_CHANGES], ctx.deps, since, _IN_TURN)
    if "usage" in record:
        ctx.usage.incr(JSON_CODEC.load(RunUsage, record["usage"]))
    return record


def _context_field(params: object) -> str:
    return "ctx" if hasattr(params, "ctx") else "run_context"


def _question(messages: list[Any]) -> dict[str, Any]:
    """What is new in a request: all before it follows from earlier records.

    Instructions are left out. They often hold the date, and a deploy may reword them.
    """
    prompts, answers = [], []
    for part in messages[-1].parts if messages else ():
        if isinstance(part, UserPromptPart):
            items = [part.content] if isinstance(part.content, str) else part.content
            prompts += [item if isinstance(item, str) else type(item).__name__ for item in items]
        elif getattr(part, "tool_name", None):
            answers.append(part.tool_call_id)
    return question(prompts, answers)


def _tool_call(ctx: RunContext[Any]) -> dict[str, Any]:
    responses = (m for m in reversed(ctx.messages) if isinstance(m, ModelResponse))
    if ctx.tool_call_id and (response := next(responses, None)):
        for call in response.tool_calls:
            if call.tool_call_id == ctx.tool_call_id:
                return call_identity(call)
    return {}


def _keep_changes(error: Exception, loan: Loan) -> None:
    """They count only if this is the step's last attempt."""
    if changed := changes.record_of(loan, _IN_HANDLER):
        vars(error)[_CHANGES] = changed


def _response(answer: Any) -> ModelResponse:
    if isinstance(answer, str):
        return ModelResponse([TextPart(answer)])
    if isinstance(answer, dict) and "parts" in answer:
        answer = JSON_CODEC.load(ModelResponse, answer)
    if not isinstance(answer, ModelResponse):
        raise TypeError(
            f"A model's answer cannot be a {type(answer).__name__}. Give a str or a ModelResponse, "
            'or the dict of one, with its "parts".'
        )
    return answer


class _Outcome(NamedTuple):
    value: Any
    usage: RunUsage | None = None
    changed: dict[str, Any] | None = None


@dataclass
class _Metered:
    """An operation whose record also holds what it added to `ctx.usage`, and changed in `deps`.

    The handler takes that from the record, so it is the same live and on replay.
    """

    handler: Callable[[Any], Awaitable[Any]]
    codec: durable.ResultCodec[Any]
    is_tool: bool

    def project(self, params: object) -> tuple[object, ...]:
        return params, self

    async def __call__(self, params: Any) -> _Outcome:
        name = _context_field(params)
        if (ctx := getattr(params, name)) is None:
            return _Outcome(await self.handler(params))
        loan = Loan(ctx.deps, "ctx.deps") if hasattr(params, "tool_args") else None
        with tallied(ctx.usage) as tally:
            own = copy(ctx)
            own.usage, own.deps = tally.usage, loan.own if loan else ctx.deps
            try:
                value = await self.handler(replace(params, **{name: own}))
            except BaseException as error:
                if hasattr(params, "messages"):
                    charge_failure(error)
                elif loan and isinstance(error, Exception):
                    _keep_changes(error, loan)
                raise
            if isinstance(response := getattr(value, "response", value), ModelResponse):
                # The record then has the price, which the handler need not work out again.
                fill_response_cost(response)
                charge(response)
        changed = changes.record_of(loan, _IN_HANDLER) if loan else None
        return _Outcome(value, tally.added() if tally.has_grown() else None, changed)

    async def mocked_tool(self, answer: Body) -> object:
        return self.dump(_Outcome(await record_tool_call_result(answer())))

    async def given_result(self, result: Any) -> object:
        if (ending := ending_in(result)) is not None:
            return {"value": self.codec.dump(self.codec.load(ending))}
        return await self.mocked_tool(answering(result))

    async def mocked_model(self, streaming: bool, answer: Body) -> object:
        charge(response := _response(await answer()))
        return self._answered(streaming, response)

    async def given_response(self, streaming: bool, result: Any) -> object:
        """No request is made, so nothing is used."""
        unused = replace(_response(result), usage=RequestUsage(), failed_attempts=None)
        return self._answered(streaming, unused)

    def _answered(self, streaming: bool, response: ModelResponse) -> object:
        if streaming and response.text:
            current_step().stream(response.text)
        return self.dump(_Outcome(response))

    def dump(self, outcome: _Outcome) -> object:
        value, usage, changed = outcome
        record = {"value": self.codec.dump(results.as_sent(value) if self.is_tool else value)}
        if usage is not None and (usage.has_values() or usage.unmeasured_requests):
            record["usage"] = JSON_CODEC.dump(RunUsage, usage)
        if changed:
            record[_CHANGES] = changed
        return results.with_exact(record, value) if self.is_tool else record

    def load(self, payload: Any) -> Any:
        return results.restored(self.codec.load(payload["value"]), payload)


class _Passed:
    """Hands parameters to a step as they are."""

    def dump(self, params: Any) -> Any:
        return params

    def load(self, payload: Any, *, runtime: object) -> Any:
        return payload


class _Transports(durable.ParameterTransports):
    """Has each step open and close its own dynamic toolset.

    With the default transport the handler would close it, on a loop that has no I/O.
    """

    def dynamic_get_tools(self, toolset: Any) -> Any:
        return _Passed()
