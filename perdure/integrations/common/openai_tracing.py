"""Has the OpenAI Agents SDK send a handler's traces once, however often the handler is replayed.

A trace or a span gets the same id and times on every replay, and its processors hear only of what
happens live. A handler can open one without the adapter, so this module does not import the SDK,
and is called once the user has.
"""

from collections import OrderedDict
from datetime import UTC, datetime
from functools import partial
from typing import Any

import wrapt

from perdure_actors.lowlevel import handler_context, in_handler
from perdure_actors.public import unguarded

_EVENTS = ("on_trace_start", "on_trace_end", "on_span_start", "on_span_end")
#: What a handler does after its last record is live again when it is loaded anew.
_sent: OrderedDict[tuple[object, ...], None] = OrderedDict()
_MOST_REMEMBERED = 10_000


def send_traces_once(tracing: Any) -> None:
    if not hasattr(tracing, "TraceProvider"):
        return  # the user's own package of that name
    provider = tracing.provider.DefaultTraceProvider
    for kind, digits in (("trace", 32), ("span", 24), ("group", 24)):
        wrapt.wrap_function_wrapper(provider, f"gen_{kind}_id", partial(_new_id, kind, digits))
    wrapt.wrap_function_wrapper(provider, "time_iso", _time)
    for event in _EVENTS:
        processors = tracing.provider.SynchronousMultiTracingProcessor
        wrapt.wrap_function_wrapper(processors, event, partial(_tell, event))


def _new_id(kind: str, digits: int, new: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not in_handler():
        return new(*args, **kwargs)
    bits = handler_context("A trace").random(f"agents.tracing.{kind}").getrandbits(4 * digits)
    return f"{kind}_{bits:0{digits}x}"


def _time(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not in_handler():
        return real(*args, **kwargs)
    return datetime.fromtimestamp(handler_context("A trace").now() / 1000, UTC).isoformat()


def _tell(event: str, tell: Any, _: Any, args: Any, kwargs: Any) -> None:
    if in_handler():
        context, subject = handler_context("A trace"), next(iter(args or kwargs.values()))
        if context.replaying:
            return
        span = getattr(subject, "span_id", None)
        key = context.unique("agents.tracing"), len(context.resumes), event, subject.trace_id, span
        if key in _sent:
            return
        _sent[key] = None
        if len(_sent) > _MOST_REMEMBERED:
            _sent.popitem(last=False)
    with unguarded():  # a processor may start a thread, or write to a file
        tell(*args, **kwargs)
