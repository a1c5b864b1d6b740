"""The request with which a compacting session shortens its history, which is a billed one."""

from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

from agents import OpenAIResponsesCompactionSession, Usage
from openai.types.responses import CompactedResponse
from pydantic import TypeAdapter

from perdure.integrations.common.calls import in_step, recorded
from perdure.integrations.common.pricing import Meter
from perdure_actors.lowlevel import in_handler

_USAGE = TypeAdapter(Usage)


def record_compaction() -> None:
    cls: Any = OpenAIResponsesCompactionSession
    get = cls.client.fget

    def client(session: Any) -> Any:
        real = get(session)
        return _Client(real) if in_handler() or in_step() else real

    cls.client = property(client)


class _Client(SimpleNamespace):
    def __init__(self, real: Any) -> None:
        responses = SimpleNamespace(compact=partial(_compact, real))
        super().__init__(real=real, responses=responses)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


async def _compact(client: Any, **request: Any) -> Any:
    async def body() -> Any:
        meter = Meter(request["model"], url=str(client.base_url))
        await meter.require_price()
        reply = (await client.responses.compact(**request)).to_dict(mode="json", warnings=False)
        meter.charge_reply(reply)
        return reply

    return CompactedResponse.construct(**await recorded("agent.session.compact", {}, body, {}))


async def counting(call: partial[Any]) -> Any:
    """Await `run_compaction` in a step, and give what it would add to the agent's usage."""
    if (wrapper := copy(call.keywords.get("wrapper"))) is None:
        return await call()
    wrapper.usage = Usage()
    await call(wrapper=wrapper)
    return _USAGE.dump_python(wrapper.usage, mode="json")


def count(call: partial[Any], usage: Any) -> None:
    if usage is not None:
        call.keywords["wrapper"].usage.add(_USAGE.validate_python(usage))
