"""Turns the OpenAI Agents SDK's tracing off in handlers, and leaves it on in their steps.

Each replay would upload a handler's trace again under a new id. A handler can open one without the
adapter, so this module does not import the SDK, and is called once the user has.
"""

from typing import Any

import wrapt

from perdure.integrations.common.calls import keep_from_steps
from perdure_actors.lowlevel import in_handler


def turn_off_in_handlers(tracing: Any) -> None:
    if not hasattr(tracing, "TraceProvider"):
        return  # the user's own package of that name

    class HandlerTrace(tracing.traces.NoOpTrace):  # type: ignore[misc]
        """Off for the handler only. One that the user has disabled is off for its steps too."""

    def create_trace(create: Any, provider: Any, args: Any, kwargs: Any) -> Any:
        trace = create(*args, **kwargs)  # nothing is reported until it starts
        if not in_handler():
            return trace
        keep_from_steps(tracing.scope._current_span)
        return trace if isinstance(trace, tracing.traces.NoOpTrace) else HandlerTrace()

    def get_current_trace(get: Any, scope: Any, args: Any, kwargs: Any) -> Any:
        trace = get()
        return None if isinstance(trace, HandlerTrace) and not in_handler() else trace

    provider = tracing.provider.DefaultTraceProvider
    wrapt.wrap_function_wrapper(provider, "create_trace", create_trace)
    wrapt.wrap_function_wrapper(tracing.scope.Scope, "get_current_trace", get_current_trace)
