"""The user's callbacks and the graph's streams, on either side of a step.

Replay would call a callback again, so the user's are silent in the handler and are called inside
the steps. What a step adds to the graph's streams is recorded, and given to them in the handler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt
from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler, manager
from langchain_core.messages import AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks, add_usage
from langchain_core.tracers._streaming import _StreamingCallbackHandler
from langchain_core.tracers.context import _configure_hooks
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINT_NS,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_SEND,
    CONFIG_KEY_STREAM,
    NS_SEP,
)
from langgraph.pregel._messages import StreamMessagesHandler
from langgraph.pregel._tools import StreamToolCallHandler
from langgraph.pregel.protocol import StreamProtocol

from perdure.integrations.common.unadapted import http_recording
from perdure.integrations.langgraph.scope import CONF
from perdure.integrations.langgraph.values import ATOMS
from perdure_actors.lowlevel import in_handler
from perdure_actors.public import NotDurable

_STREAMS = (StreamMessagesHandler, StreamToolCallHandler)
_MODEL_STARTS = ("on_chat_model_start", "on_llm_start")
#: Among a call's callbacks, it says that the call is part of a durable graph.
MARKER = BaseCallbackHandler()
MARKER.run_inline = True


def install() -> None:
    def handle(deliver: Any, instance: None, args: Any, kwargs: Any) -> Any:
        handlers, *rest = args
        if any(handler is MARKER for handler in handlers) and in_handler():
            if rest[0] in _MODEL_STARTS and http_recording.get() is None:
                raise NotDurable(
                    "A graph's router, entrypoint or other handler code asked a model in a way "
                    "that cannot be a step, so replay would ask again. Make that code async and "
                    "await a chat model's ainvoke, or ask in a node or a task."
                )
            handlers = [handler for handler in handlers if isinstance(handler, _STREAMS)]
        return deliver(handlers, *rest, **kwargs)

    for name in ("handle_event", "ahandle_event"):
        wrapt.wrap_function_wrapper(manager, name, handle)


def handlers_of(config: Any) -> list[Any]:
    callbacks = config.get("callbacks") or []
    return list(getattr(callbacks, "inheritable_handlers", callbacks))


def refuse_event_streams(config: Any) -> None:
    for handler in handlers_of(config):
        if isinstance(handler, _StreamingCallbackHandler) and type(handler) not in _STREAMS:
            raise event_stream_refusal()


def event_stream_refusal() -> NotDurable:
    return NotDurable(
        "A handler called astream_events or astream_log on a graph, but a node's inner events are "
        "not recorded. Call astream, or give durable() stream=True and read the run's events."
    )


class Output:
    """Gathers, inside a step, all that its node sends to the handler apart from its result."""

    def __init__(self, config: Any) -> None:
        self._config, self._depth = config, len(_namespace(config))
        self._usage = UsageMetadataCallbackHandler()
        self._items: list[list[Any]] = []

    def callbacks(self) -> list[Any]:
        """The step's callbacks. Those that gather something for the handler get stand-ins."""
        for variable, *_ in _configure_hooks:
            if isinstance(variable.get(), UsageMetadataCallbackHandler):
                variable.set(None)
        handlers = handlers_of(self._config)
        own = [each for each in handlers if not isinstance(each, _GATHERING) and each is not MARKER]
        for at, each in _streams(handlers).items():
            own.append(type(each)(partial(self._add, at), each.subgraphs, parent_ns=each.parent_ns))
        return [*own, self._usage] if _usage_handlers(handlers) else own

    def entries(self) -> dict[str, Any]:
        """What the step's config has in place of the handler's streams and writes."""
        entries: dict[str, Any] = {CONFIG_KEY_SEND: self.writer("writes")}
        if (stream := self._config[CONF].get(CONFIG_KEY_STREAM)) is not None:
            entries[CONFIG_KEY_STREAM] = StreamProtocol(partial(self._add, None), stream.modes)
        return entries

    def writer(self, kind: str) -> Callable[[Any], None]:
        return lambda value: self._items.append([kind, value])

    def _add(self, stream: str | None, chunk: Any) -> None:
        namespace, mode, payload = chunk
        if mode == "messages":
            message, about = payload
            last: Any = self._items[-1] if self._items else [""]
            if last[0] == mode and last[1] == stream and _continues(last[3][-1], message):
                last[3].append(message)
                return
            known = self._config["metadata"]
            new = {k: v for k, v in about.items() if _is_plain(v) and known.get(k) != v}
            self._items.append([mode, stream, namespace[self._depth :], [message], new])
        else:
            self._items.append(["chunk", stream, namespace[self._depth :], mode, payload])

    def items(self) -> list[list[Any]]:
        """A message's chunks are joined, since the handler gets them all at one moment."""
        items = [item for item in self._items if item != ["writes", []]]
        for item in items:
            if item[0] == "messages":
                first, *others = item[3]
                item[3] = add_ai_message_chunks(first, *others) if others else first
        usage = self._usage.usage_metadata
        return [*items, ["usage", usage]] if usage else items


def deliver(items: list[list[Any]], config: Any) -> None:
    """Send on, in the handler, what `Output` has gathered. A deploy may have closed a stream."""
    conf, handlers, here = config[CONF], handlers_of(config), _namespace(config)
    streams = _streams(handlers)
    for item in items:
        match item:
            case ["writes", writes]:
                conf[CONFIG_KEY_SEND](writes)
            case ["custom", value]:
                conf[CONFIG_KEY_RUNTIME].stream_writer(value)
            case ["usage", usage]:
                for handler in _usage_handlers(handlers):
                    for model, counts in usage.items():
                        totals = handler.usage_metadata
                        totals[model] = add_usage(totals.get(model), counts)
            case ["messages", at, below, message, about]:
                if isinstance(stream := streams.get(at), StreamMessagesHandler):
                    stream._emit((here + below, {**config["metadata"], **about}), message)
            case ["chunk", at, below, mode, payload]:
                own = getattr(streams.get(at), "stream", None)
                if (put := conf.get(CONFIG_KEY_STREAM) if at is None else own) is not None:
                    put((here + below, mode, payload))


_GATHERING = (*_STREAMS, UsageMetadataCallbackHandler)


def _streams(handlers: list[Any]) -> dict[str, Any]:
    """By their kind and their graph's depth. LangChain keeps its handlers in no fixed order."""
    streams = (handler for handler in handlers if isinstance(handler, _STREAMS))
    return {f"{type(each).__name__} {len(each.parent_ns or ())}": each for each in streams}


def _usage_handlers(handlers: list[Any]) -> list[Any]:
    return [handler for handler in handlers if isinstance(handler, UsageMetadataCallbackHandler)]


def _namespace(config: Any) -> tuple[str, ...]:
    """That of the graph whose node has this config."""
    return tuple(config[CONF][CONFIG_KEY_CHECKPOINT_NS].split(NS_SEP)[:-1])


def _continues(last: Any, message: Any) -> bool:
    return type(last) is type(message) is AIMessageChunk and last.id == message.id


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or (type(value) is list and all(map(_is_plain, value)))
