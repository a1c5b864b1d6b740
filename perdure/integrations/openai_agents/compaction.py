"""The request with which a compacting session shortens its history, which is a billed one."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from agents import OpenAIResponsesCompactionSession, Usage
from agents.memory import openai_responses_compaction_session as sdk
from agents.usage import _response_usage_to_usage
from openai.types.responses import CompactedResponse
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from perdure.integrations.common.calls import in_step, recorded
from perdure.integrations.common.pricing import Meter
from perdure_actors.lowlevel import in_handler

_USAGE = TypeAdapter(Usage)
#: In a step, what answers the SDK's request in place of the provider.
_stand_in: ContextVar[Callable[[Any], Any] | None] = ContextVar("perdure.compact", default=None)
_real_client = vars(OpenAIResponsesCompactionSession)["client"].fget


class _Asked(Exception):
    """Stops the SDK at its request, before it has changed the history."""


def record_compaction() -> None:
    def client(session: Any) -> Any:
        return _Client(session) if in_handler() or in_step() else _real_client(session)

    OpenAIResponsesCompactionSession.client = property(client)  # type: ignore[assignment, method-assign]


class _Client(SimpleNamespace):
    def __init__(self, session: Any) -> None:
        responses = SimpleNamespace(compact=partial(_compact, session))
        super().__init__(session=session, responses=responses)

    def __getattr__(self, name: str) -> Any:
        return getattr(_real_client(self.session), name)


async def _compact(session: Any, **request: Any) -> Any:
    if (stand_in := _stand_in.get()) is not None:
        return stand_in(to_jsonable_python(request))

    async def body() -> Any:
        client = _real_client(session)
        meter = Meter(request["model"], url=str(client.base_url))
        await meter.require_price()
        reply = (await client.responses.compact(**request)).to_dict(mode="json", warnings=False)
        meter.charge_reply(reply)
        return reply

    return CompactedResponse.construct(**await recorded("agent.session.compact", {}, body, {}))


async def in_steps(
    session: Any,
    call: partial[Any],
    step: Callable[[str, Callable[[], Any]], Awaitable[Any]],
    look: Callable[[], Awaitable[str | None]],
) -> None:
    """The SDK's `run_compaction`, with its reply recorded before that replaces the history.

    `look` gives a digest of the session's end, or None if it is empty.
    """
    wrapper = call.keywords.get("wrapper")
    args = (call.args[1] if len(call.args) > 1 else call.keywords.get("args")) or {}

    async def run(args: Any, answer: Callable[[Any], Any]) -> Any:
        """Gives the request at which `answer` stopped it, if it did."""
        if (scratch := copy(wrapper)) is not None:
            scratch.usage = Usage()
        token = _stand_in.set(answer)
        try:
            await call.func(session, args, wrapper=scratch)
        except _Asked as asked:
            return asked.args[0]
        finally:
            _stand_in.reset(token)

    def stop(request: Any) -> Any:
        raise _Asked(request)

    async def plan() -> list[Any] | None:
        request = await run(args, stop)
        return request and [request, await look()]

    async def apply() -> None:
        if (now := await look()) == before:
            await run({**args, "force": True}, lambda new: reply if new == request else stop(new))
            return
        # An earlier attempt has replaced it, or another writer has made the reply stale.
        session._mutation_generation += 1
        session._deferred_response_id = session._compaction_window = None
        if now is None and not hasattr(session.underlying_session, "_atomic_replace_items"):
            # Such a store is cleared and then filled, and a worker died in between.
            items = sdk._normalize_compaction_output_items(reply.output or [])
            await session.add_items(sdk._strip_orphaned_assistant_ids(items))

    if (planned := await step("plan_compaction", plan)) is None:
        return
    request, before = planned
    reply = await _compact(session, **request)
    if wrapper is not None and reply.usage is not None:
        wrapper.usage.add(_response_usage_to_usage(reply.usage))
    await step("apply_compaction", apply)


async def counting(call: partial[Any]) -> Any:
    """Await a user's `run_compaction` in a step, and give what it adds to the agent's usage."""
    if (wrapper := copy(call.keywords.get("wrapper"))) is None:
        return await call()
    wrapper.usage = Usage()
    await call(wrapper=wrapper)
    return _USAGE.dump_python(wrapper.usage, mode="json")


def count(call: partial[Any], usage: Any) -> None:
    if usage is not None:
        call.keywords["wrapper"].usage.add(_USAGE.validate_python(usage))
