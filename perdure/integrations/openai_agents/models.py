"""The OpenAI Agents SDK's model requests as steps."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from agents import (
    ItemHelpers,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    Usage,
)
from agents.models._retry_runtime import (
    provider_managed_retries_disabled,
    websocket_pre_event_retries_disabled,
)
from pydantic_core import to_jsonable_python

from perdure.integrations.common.calls import in_step, recorded
from perdure.integrations.common.client_retries import client_retries_are_off
from perdure.integrations.common.mocking import Body, Mockable
from perdure.integrations.common.pricing import Meter, NoPrice
from perdure.integrations.common.results import OPENAI_MODEL
from perdure.integrations.openai_agents import responses
from perdure.integrations.openai_agents.calls import MODEL_STEP, answer_identity
from perdure.integrations.openai_agents.scope import Scope, active
from perdure.integrations.openai_agents.tools import open_calls
from perdure.integrations.openai_agents.transcripts import request_of
from perdure_actors.lowlevel import in_handler
from perdure_actors.public import current_step


class RecordedProvider(ModelProvider):
    """Wraps the models that agents give by name."""

    def __init__(self, wrapped: ModelProvider) -> None:
        self.wrapped = wrapped

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(self.wrapped.get_model(model_name))

    async def aclose(self) -> None:
        await self.wrapped.aclose()


class RecordedModel(Model):
    """Makes each request a step under a DurableRunner, and changes nothing elsewhere."""

    def __init__(self, wrapped: Model) -> None:
        self.wrapped = wrapped
        # `Model` has defaults for its other methods, which would hide the wrapped model's.
        for name, member in vars(Model).items():
            if callable(member) and name not in vars(RecordedModel) and not name.startswith("__"):
                setattr(self, name, getattr(wrapped, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    def _reports_dispatch(self, *, stream: bool) -> bool:
        return active.get() is None and self.wrapped._reports_dispatch(stream=stream)

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if (scope := active.get()) is None or not (in_handler() or in_step()):
            return self.wrapped.stream_response(*args, **kwargs)
        request = _Request(self.wrapped, scope, *args, **kwargs)
        return request.recorded_stream() if in_handler() else request.live_stream([])

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        if (scope := active.get()) is None:
            return await self.wrapped.get_response(*args, **kwargs)
        return await _Request(self.wrapped, scope, *args, **kwargs).response()


class _Request:
    """One request to a model."""

    def __init__(
        self,
        model: Model,
        scope: Scope,
        /,
        system_instructions: str | None,
        input: str | list[Any],
        model_settings: ModelSettings,
        tools: list[Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._model, self._scope, self._input, self._tools = model, scope, input, tools
        self._instructions, self._settings = system_instructions, model_settings
        self._args, self._kwargs = args, kwargs

    # In the handler.

    async def response(self) -> ModelResponse:
        response = responses.load_response(await self._record(self._whole))
        if in_handler():
            await open_calls(self._scope, self._tools, response.output)
        return response

    async def recorded_stream(self) -> AsyncIterator[Any]:
        async def body() -> dict[str, Any]:
            return responses.dump_events(await self._events())

        events = responses.load_events(await self._record(body))
        await open_calls(self._scope, self._tools, responses.final_response(events).output)
        for event in events:
            yield event
            await asyncio.sleep(0)  # the reader keeps pace, as it does with a real stream

    async def _record(self, body: Callable[[], Awaitable[dict[str, Any]]]) -> Any:
        async def mocked(answer: Body) -> dict[str, Any]:
            response = responses.mocked_response(await answer())
            self._charge(response.usage)
            return responses.dump_response(response)

        async def given(result: Any) -> dict[str, Any]:
            unused = replace(responses.mocked_response(result), usage=Usage(requests=1))
            if self._scope.stream:
                current_step().stream("".join(map(_text_of, unused.output)))
            return responses.dump_response(unused)

        def asked() -> dict[str, Any]:
            describe = partial(request_of, self._meter.model)
            return self._call(describe, self._settings)  # type: ignore[no-any-return]

        self._scope.check()
        mockable = Mockable(body, OPENAI_MODEL, {"input": self._input}, mocked, asked, given)
        identity = await _question(self._input)
        # An inner agent's error would become text for the outer model.
        with self._scope.guarded(NoPrice):
            return await recorded(MODEL_STEP, identity, mockable, self._scope.model_step)

    # In the step.

    async def _whole(self) -> dict[str, Any]:
        if self._scope.stream:
            return responses.dump_response(responses.final_response(await self._events()))
        await self._meter.require_price()
        try:
            with _sent_once():
                response: ModelResponse = await self._call(self._model.get_response, self._settings)
        except ModelBehaviorError as error:
            self._charge(error._terminal_usage)
            raise
        self._charge(response.usage)
        return responses.dump_response(response)

    async def _events(self) -> list[Any]:
        events: list[Any] = []
        with _sent_once():
            async for event in self.live_stream(events):
                if self._scope.stream and event.type == "response.output_text.delta":
                    current_step().stream(event.delta)
        return events

    async def live_stream(self, events: list[Any]) -> AsyncIterator[Any]:
        await self._meter.require_price()
        settings = self._settings
        if settings.include_usage is None:
            # Without this, a compatible endpoint leaves usage out of a stream.
            settings = replace(settings, include_usage=True)
        stream, cut_off = self._call(self._model.stream_response, settings), None
        try:
            async with aclosing(stream) if hasattr(stream, "aclose") else nullcontext():
                async for event in stream:
                    events.append(event)
                    yield event
        except ModelBehaviorError as error:
            cut_off = error._terminal_usage
            raise
        finally:
            final = getattr(responses.last_event(events), "response", None)
            self._charge(cut_off or (final and responses.usage_of(final)), final)

    def _call(self, method: Callable[..., Any], settings: ModelSettings) -> Any:
        arguments = self._instructions, self._input, settings, self._tools, *self._args
        return method(*arguments, **self._kwargs)

    @property
    def _meter(self) -> Meter:
        model = self._model
        name = getattr(model, "model", None) or type(model).__name__
        url = getattr(getattr(model, "_client", model), "base_url", None)
        return Meter(str(name), url=url and str(url))

    def _charge(self, usage: Usage | None, final: Any = None) -> None:
        if usage is None:
            return
        counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.input_tokens_details.cached_tokens,
            "cache_write_tokens": getattr(usage.input_tokens_details, "cache_write_tokens", 0),
        }
        asked = (self._settings.extra_args or {}).get("service_tier")
        self._meter.charge(counts, tier=getattr(final, "service_tier", None) or asked)


def _text_of(item: Any) -> str:
    return ItemHelpers.extract_last_text(item) or ""


@contextmanager
def _sent_once() -> Iterator[None]:
    """The SDK knows how to stop the retries of LiteLLM, any-llm and its own websocket."""
    if not client_retries_are_off():
        yield
        return
    with provider_managed_retries_disabled(True), websocket_pre_event_retries_disabled(True):
        yield


async def _question(input: str | list[Any]) -> dict[str, Any]:
    """What is new in a request: all before it follows from earlier records."""
    last = {"content": input} if isinstance(input, str) else input[-1] if input else {}
    if "call_id" in last:
        return await answer_identity(input) if in_handler() else {}
    return {"prompt": to_jsonable_python(last.get("content"))}
