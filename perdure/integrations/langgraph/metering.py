"""Watches the models that a step calls: their usage, their prices and their text."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any
from uuid import UUID

import wrapt
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import TAG_NOSTREAM

from perdure.integrations.common.pricing import Meter
from perdure.integrations.langgraph.scope import IN_HANDLER, OPTIONS
from perdure.integrations.langgraph.transcripts import request_of
from perdure_actors.lowlevel import NonRetryable
from perdure_actors.public import NotDurable, PerdureError, current_step


class NotInHandler(NotDurable, NonRetryable):
    """A step has done something that a graph can do durably only in the handler."""


class Watcher(BaseCallbackHandler):
    """It is called where the model is, which may be in a thread."""

    run_inline = raise_error = True

    def __init__(self, name: str, budget: str | None, tool: str | None) -> None:
        self._name, self._budget, self._tool = name, budget, tool
        self._meters: dict[UUID, Meter] = {}
        self._step = current_step()
        self._context = copy_context()  # a thread of the node's own does not know its step
        #: A node or its middleware may catch any error, so the step raises this one again.
        self.fault: PerdureError | None = None

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **more: Any) -> None:
        about = more.get("metadata") or {}
        name = about.get("ls_model_name") or (serialized or {}).get("name") or "unknown"
        meter = self._meters[run_id] = Meter(str(name), about.get("ls_provider"))
        try:
            meter.check_price(self._budget)
        except PerdureError as error:
            self.fault = error
            raise

    def on_chat_model_start(self, serialized: Any, messages: Any, **more: Any) -> None:
        self.on_llm_start(serialized, messages, **more)
        model, parameters = self._meters[more["run_id"]].model, more.get("invocation_params")
        for each in messages if self._tool is None else ():  # a tool's transcript is its arguments
            request = partial(request_of, model, each, parameters or {})
            self._context.copy().run(self._step.note_request, request)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **more: Any) -> None:
        if (meter := self._meters.pop(run_id, None)) is not None:
            self._context.copy().run(_charge, meter, response)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **more: Any) -> None:
        if (meter := self._meters.pop(run_id, None)) is None:
            return
        # The openai client raises for a structured reply that was cut off, which is billed.
        if hasattr(completion := getattr(error, "completion", None), "model_dump"):
            reply = completion.model_dump(warnings=False)  # type: ignore[union-attr]
            self._context.copy().run(meter.charge_reply, reply)
        elif (response := more.get("response")) is not None:
            self._context.copy().run(_charge, meter, response)

    def on_tool_start(self, serialized: Any, input_str: str, **more: Any) -> None:
        name = (serialized or {}).get("name")
        if (more.get("metadata") or {}).get(OPTIONS) and name != self._tool:
            self.fault = NotInHandler(
                f"The tool {name} was not called: it has a step's options, which would not hold "
                f"inside the step {self._name}. Call it through a ToolNode. If that is in a graph "
                f"that a node or a tool calls, {IN_HANDLER}."
            )
            raise self.fault


class Streamer(Watcher):
    """Also publishes the text. A model streams if a callback has the two `tap` methods."""

    def on_llm_new_token(self, token: Any, **more: Any) -> None:
        chunk = more.get("chunk")
        text = token if chunk is None else chunk.text
        if text and isinstance(text, str) and TAG_NOSTREAM not in (more.get("tags") or ()):
            self._step.stream(str(text))

    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter


#: LangChain adds this to every call's callbacks, even where a node gives a model others.
watcher: ContextVar[Watcher | None] = ContextVar("perdure.langgraph", default=None)


def install() -> None:
    register_configure_hook(watcher, inheritable=True)
    wrapt.register_post_import_hook(_ask_for_usage, "langchain_openai.chat_models.base")
    wrapt.wrap_function_wrapper(ThreadPoolExecutor, "submit", _submit)


def _submit(plain: Any, pool: Any, args: Any, kwargs: Any) -> Any:
    """A pool passes on no context variables, so the models that it calls would go uncounted."""
    if (watching := watcher.get()) is None or not args:
        return plain(*args, **kwargs)

    def watched() -> Any:
        token = watcher.set(watching)
        try:
            return args[0](*args[1:], **kwargs)
        finally:
            watcher.reset(token)

    return plain(watched)


def _ask_for_usage(module: Any) -> None:
    """At any address but OpenAI's own, ChatOpenAI does not ask for a stream's usage."""

    def should_ask(decide: Any, model: Any, args: Any, kwargs: Any) -> Any:
        return decide(*args, **kwargs) or (watcher.get() is not None and model.stream_usage is None)

    if hasattr(module.BaseChatOpenAI, "_should_stream_usage"):
        wrapt.wrap_function_wrapper(module.BaseChatOpenAI, "_should_stream_usage", should_ask)


def _charge(meter: Meter, response: LLMResult) -> None:
    # Each of one request's choices carries the usage of the whole request.
    replies = [getattr(choices[0], "message", None) for choices in response.generations if choices]
    counted: list[Any] = [reply for reply in replies if getattr(reply, "usage_metadata", None)]
    for reply in counted:
        usage, about = reply.usage_metadata, reply.response_metadata
        if usage.get("total_cost") == 0:
            continue  # LangChain's mark on a reply from its cache
        details = usage.get("input_token_details", {})
        counts = {
            "input_tokens": usage["input_tokens"],
            "output_tokens": usage["output_tokens"],
            "cache_read_tokens": _total(details, "cache_read"),
            "cache_write_tokens": _total(details, "cache_creation")
            or _total(details, "m_input_tokens") + _total(details, "h_input_tokens"),
        }
        billed = (about.get("token_usage") or {}).get("cost")
        model, tier = about.get("model_name"), about.get("service_tier")
        meter.charge(counts, answered_by=model, billed=billed, tier=tier)
    if not counted and (output := response.llm_output):
        meter.charge_reply({"usage": output.get("token_usage"), "model": output.get("model_name")})


def _total(details: dict[str, Any], ending: str) -> int:
    """A key may begin with a service tier, or with how long the cache lasts."""
    return sum(count or 0 for key, count in details.items() if key.endswith(ending))
