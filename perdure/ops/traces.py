"""OpenTelemetry spans for sends, runs and steps.

A run can outlast any process, and a span that is open when its process dies is never exported. So
no span is held open for a run. Its message carries the context of the short span that sent it,
which is the parent of the run's steps, of its own sends, and of one span for the whole run that is
made when its end is committed. Replay sends nothing, runs no step and commits no end, so it makes
none of these. handler_spans.py deals with the spans that a handler opens itself.
"""

import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, attach, get_current
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.ops.handler_spans import NANOSECONDS, follow_handler, wrap_sdk
from perdure_actors.model.definitions import Registry
from perdure_actors.model.hooks import Attempt, Middleware, RunInfo
from perdure_streams.codec.exceptions import dump_exception, failure_line
from perdure_streams.protocol.entries import Continue, End, Entry, Parked
from perdure_streams.redact.sanitizer import Sanitizer

# Not the global propagator: that would add baggage, and a message's options are public.
_PROPAGATOR = TraceContextTextMapPropagator()
_OUTCOMES = {Continue.kind: "continued", Parked.kind: "parked"}


class Tracing(Middleware):
    """Makes perdure's own spans, and puts each handler in its caller's trace."""

    def __init__(self, provider: TracerProvider, registry: Registry, sanitizer: Sanitizer) -> None:
        self._tracer = provider.get_tracer("perdure")
        self._registry, self._sanitizer = registry, sanitizer
        wrap_sdk()

    def run_loading(self, run: RunInfo) -> None:
        attach(self._anchor(run))  # never detached: the context ends with the handler
        follow_handler(self._attributes(run.name, run.id, run.options))

    def sending(
        self, options: dict[str, Any], sender: RunInfo | None, name: str, run_id: str
    ) -> None:
        if name not in self._registry.definitions:
            return
        if sender is None:
            parent = get_current()  # the caller's current span
        else:
            # A schedule or a service would otherwise put all that it ever starts in one trace.
            parent = self._parent(sender) if self._is_users(sender) else Context()
        # Apart from the handler's context, since a send is new even if the handler is replaying.
        apart = contextvars.Context()
        apart.run(self._mark, "send", SpanKind.PRODUCER, parent, name, run_id, options)

    @asynccontextmanager
    async def around_step(self, attempt: Attempt) -> AsyncIterator[None]:
        run, name = attempt.run, attempt.name
        attributes: dict[str, Any] = self._attributes(run.name, run.id, run.options) | {
            "perdure.step.name": name,
            "perdure.step.attempt": attempt.attempt,
            "perdure.step.arguments": attempt.shown,
        }
        # The API's own record of an exception would hold its message and stack unmasked.
        with self._tracer.start_as_current_span(
            f"step {name}",
            self._parent(run),
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Exception as error:
                self._fail(span, self._sanitizer.view(dump_exception(error)))
                raise

    def committed(self, run: RunInfo, entry: Entry) -> None:
        if not isinstance(entry, (End, Continue, Parked)) or not self._is_users(run):
            return
        outcome = _OUTCOMES.get(entry.kind, entry.name)
        attributes = self._attributes(run.name, run.id, run.options)
        attributes |= {"perdure.run.outcome": outcome, "perdure.run.restarted": run.resumed}
        started = min(max(run.started, run.queued), entry.time)
        span = self._tracer.start_span(
            f"run {run.name}",
            self._anchor(run),
            SpanKind.CONSUMER,
            attributes,
            start_time=started * NANOSECONDS,
        )
        if outcome == "failed":
            self._fail(span, self._sanitizer.view(run.vault.open(entry.payload)))
        elif isinstance(entry, Parked):
            span.set_status(StatusCode.ERROR, run.vault.show_note(entry.reason))
        span.end(entry.time * NANOSECONDS)

    def _is_users(self, run: RunInfo) -> bool:
        return run.name in self._registry.definitions

    def _parent(self, run: RunInfo) -> Context:
        """The span that the handler has open, unless it has left the run's trace."""
        anchor = self._anchor(run)
        ours, open_now = (trace.get_current_span(c).get_span_context() for c in (anchor, None))
        return get_current() if open_now.trace_id == ours.trace_id else anchor

    def _anchor(self, run: RunInfo) -> Context:
        """The parent of a run's spans. If its caller was not traced, a trace begins here."""
        if "trace" not in run.options:
            self._mark("receive", SpanKind.CONSUMER, Context(), run.name, run.id, run.options)
        return _PROPAGATOR.extract(run.options["trace"], Context())

    def _mark(
        self,
        verb: str,
        kind: SpanKind,
        parent: Context,
        name: str,
        run_id: str,
        options: dict[str, Any],
    ) -> None:
        attributes = self._attributes(name, run_id, options)
        span = self._tracer.start_span(f"{verb} {name}", parent, kind, attributes)
        span.end()
        options["trace"] = {}
        _PROPAGATOR.inject(options["trace"], trace.set_span_in_context(span))

    def _attributes(self, name: str, run_id: str, options: dict[str, Any]) -> dict[str, Any]:
        labels = {
            f"perdure.{key}": options[key] for key in ("project", "session") if key in options
        }
        app = self._registry.name
        return {"perdure.app": app, "perdure.run.name": name, "perdure.run.id": run_id, **labels}

    def _fail(self, span: Span, failure: Any) -> None:
        """`failure` is the sanitized view of an exception, which may have been cut short."""
        shown = failure if isinstance(failure, dict) else {}
        kind = str(shown.get("type", "Exception"))
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, failure_line(failure))
