"""Folds the entries of one run into spans: what it did or waited for, from when to when."""

from collections import deque
from dataclasses import dataclass
from typing import Any, ClassVar

from perdure.ops.inspect import decisions
from perdure.ops.inspect.advice import for_operators
from perdure.ops.inspect.views import Failure, failure_line, shown
from perdure_actors.client.masked_texts import masked_so_far
from perdure_actors.client.texts import Piece, text_of
from perdure_actors.model.status import NANO, Phase, Status
from perdure_actors.model.waiting import rules_out, signal_wait
from perdure_actors.replay import journal as verbs
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.constants import ANSWER_CHANGED
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import split_address
from perdure_streams.vault import Vault

# Of each attempt. A run's own traceback is given whole.
SPAN_TRACEBACK_CHARS = 3000


@dataclass(slots=True)
class Span:
    """One row of a timeline."""

    #: queue, step, call, spawn, wait, timer, signal, event, state, takeover, parked, resume,
    #: cancel or end.
    kind: str
    name: str
    #: The number of its first event.
    seq: int
    start: int
    #: None while it lasts.
    end: int | None
    #: ok, failed, retried, cancelled, denied, open, or dropped if the run went on without it.
    state: str = "ok"
    #: One line about it, such as a call's arguments.
    detail: str = ""
    attempt: int = 0
    #: The result, the signal's or event's data, or the text that an unfinished step has streamed.
    value: Any = None
    error: str | None = None
    #: The other run that it concerns.
    run: str | None = None
    tokens: int = 0
    cost: float = 0.0
    failure: Failure | None = None
    #: Of a wait for approval, the id of the request.
    request: str | None = None
    #: Of a step's last attempt, the number that `fork` and `resume` take for the step.
    step: int | None = None
    #: Whether a fork has it from its original. It then takes no time.
    inherited: bool = False
    awaits_signal: ClassVar[bool] = False


class SignalWait(Span):
    """A wait for the signal that it is named for."""

    __slots__ = ()
    awaits_signal = True


def _inherit(span: Span, time: int) -> None:
    span.start, span.end, span.inherited = time, span.end and time, True
    span.tokens, span.cost = 0, 0.0


class Fold:
    """Is given a run's entries in order, and makes its spans."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self.arguments = self.result = b""
        #: What the run's message carries.
        self.options: dict[str, Any] = {}
        self._spans: list[Span] = []
        self._open: dict[str, Span] = {}
        # Only the spans that are shown in the end have their payloads decoded.
        self._payloads: dict[int, bytes] = {}
        self._arguments: dict[int, kinds.Shown] = {}
        self._chunks: dict[int, list[kinds.Chunk]] = {}
        self._waiting: dict[str, deque[str]] = {}
        self._early: dict[str, int] = {}
        self._awaited: dict[str, str] = {}
        self._fired: Entry | None = None
        #: The keys of the steps whose outcomes a fork has got from its original's later records.
        self._claimed: set[str] = set()

    def add(self, entry: Entry) -> None:
        count = len(self._spans)
        if (handle := getattr(self, "_on_" + entry.kind, None)) is not None:
            handle(entry)
        if type(entry) is kinds.Step and not entry.began and entry.key in self._claimed:
            for span in self._spans[count:]:
                _inherit(span, entry.time)

    def spans(self, status: Status, now: int) -> list[Span]:
        """In the order of the stream."""
        if status.phase.finished:
            self._drop_open(now)
        elif status.phase is not Phase.QUEUED and "queue" in self._open:
            self._close("queue", self._open["queue"].start)
        # Giving up a timer or a result leaves no entry, but the status names all of a few waits.
        if status.phase is Phase.WAITING:
            for key, span in list(self._open.items()):
                if key in self._awaited and rules_out(status.waiting_for, self._awaited[key]):
                    self._close(key, max(span.start, self._spans[-1].start), "dropped")
        return self._spans

    def described(self, span: Span) -> Span:
        """With its arguments, and its value or error."""
        if span.seq in self._arguments:
            span.detail = self._vault.show_arguments(self._arguments[span.seq])
        if span.seq in self._payloads:
            if span.state in ("failed", "retried"):
                span.value, span.error = None, failure_line(self._vault, self._payloads[span.seq])
                if span.kind != "end":
                    payload = self._payloads[span.seq]
                    span.failure = Failure.of(self._vault, payload, SPAN_TRACEBACK_CHARS)
            else:
                span.value = shown(self._vault, self._payloads[span.seq])
        elif span.seq in self._chunks:
            # Personal data may straddle two chunks, so they are masked as one text.
            pieces = [Piece.of(c, text_of(c, self._vault)) for c in self._chunks[span.seq]]
            sanitizer = self._vault.sanitizer
            span.value = sanitizer.newest(masked_so_far(pieces, sanitizer.stream()))
        return span

    def _point(
        self, entry: Entry, kind: str, name: str, detail: str = "", cls: type[Span] = Span
    ) -> Span:
        span = cls(kind, name, entry.seq, entry.time, entry.time, detail=detail)
        self._spans.append(span)
        return span

    def _begin(
        self, key: str, entry: Entry, kind: str, name: str, detail: str = "", cls: type[Span] = Span
    ) -> Span:
        self._close(key, entry.time, "dropped")
        span = self._open[key] = self._point(entry, kind, name, detail, cls)
        span.end, span.state = None, "open"
        return span

    def _close(self, key: str, time: int, state: str = "ok") -> Span | None:
        if (span := self._open.pop(key, None)) is not None:
            span.end, span.state = max(time, span.start), state
        return span

    def _drop_open(self, time: int) -> None:
        for key in list(self._open):
            self._close(key, time, "dropped")
        self._waiting.clear()

    def _keep(self, span: Span, entry: Entry) -> None:
        if entry.payload:
            self._payloads[span.seq] = entry.payload

    # The run's turns.

    def _on_delayed(self, entry: kinds.Delayed) -> None:
        self.arguments, self.options = entry.payload, entry.options or {}
        self._begin("delay", entry, "timer", "delay")

    def _on_message(self, entry: kinds.Message) -> None:
        self.arguments, self.options = entry.payload, entry.options or {}
        self._close("delay", entry.time)
        self._begin("queue", entry, "queue", "queued")

    def _on_continue(self, entry: kinds.Continue) -> None:
        self.options = entry.options
        self._drop_open(entry.time)
        self._keep(self._point(entry, "resume", "continued as new"), entry)

    def _on_resume(self, entry: Entry) -> None:
        self._close("parked", entry.time)
        span = self._point(entry, "resume", "resumed", "" if entry.name == "park" else entry.name)
        if isinstance(entry, kinds.Resume) and entry.rewind:
            span.detail = f"from before event {entry.rewind['at']} {span.detail}".strip()

    _on_unpark = _on_resume

    def _on_branch(self, entry: kinds.Branch) -> None:
        if entry.heritage is None:  # its original was a fork too
            return
        self._spans = [span for span in self._spans if span.kind != "queue"]
        for span in self._spans:
            _inherit(span, entry.time)
        self._point(entry, "resume", "forked", f"before {entry.step}")
        self._begin("queue", entry, "queue", "queued")

    def _on_claimed(self, entry: kinds.Claimed) -> None:
        self._claimed.add(entry.key)

    def _on_moved(self, entry: kinds.Moved) -> None:
        self._point(entry, "resume", "moved", f"to the version {entry.name}" if entry.name else "")

    def _on_start(self, entry: kinds.Start) -> None:
        self._close("queue", entry.started)

    def _on_parked(self, entry: kinds.Parked) -> None:
        self._close("queue", entry.time)
        span = self._begin("parked", entry, "parked", "parked")
        span.error = for_operators(self._vault.show_note(str(entry.reason)))

    def _on_takeover(self, entry: kinds.Takeover) -> None:
        for key, span in list(self._open.items()):
            if span.kind == "step":
                self._close(key, entry.time, "dropped")
        self._point(entry, "takeover", "worker replaced", entry.name)

    def _on_cancel(self, entry: kinds.Cancel) -> None:
        self._point(entry, "cancel", "asked to cancel", entry.name)

    def _on_end(self, entry: kinds.End) -> None:
        self._close("queue", entry.time)
        self._drop_open(entry.time)
        span = self._point(entry, "end", entry.name)
        self.result = entry.payload if entry.name == "done" else b""
        span.state = "ok" if entry.name == "done" else entry.name
        if entry.name == "failed":
            self._keep(span, entry)

    # Steps. One that is under way has an entry only if it reports something or is at most once.

    def _step(self, entry: Entry) -> Span:
        return self._open.get(entry.key) or self._begin(entry.key, entry, "step", entry.name)

    def _on_begun(self, entry: kinds.Begun) -> None:
        self._arguments[self._step(entry).seq] = entry.shown

    def _on_chunk(self, entry: kinds.Chunk) -> None:
        span = self._step(entry)
        span.attempt = entry.attempt
        self._chunks.setdefault(span.seq, []).append(entry)

    def _on_merged(self, entry: kinds.Merged) -> None:
        span = self._step(entry)
        span.attempt, span.start = entry.attempt, min(entry.since or span.start, span.start)
        self._chunks[span.seq] = [] if entry.quotes else [entry]  # its result is shown instead

    def _on_reset(self, entry: kinds.Reset) -> None:
        self._close(entry.key, entry.time, "dropped")

    def _on_stopped(self, entry: kinds.Stopped) -> None:
        self._close(entry.key.removeprefix(verbs.STOP).rpartition(".")[0], entry.time, "dropped")

    def _on_usage(self, entry: kinds.Usage) -> None:
        span, (given, produced, cost) = self._step(entry), entry.amounts
        span.tokens += given + produced
        span.cost += cost / NANO

    def _on_step(self, entry: kinds.AttemptEnd) -> None:
        span = self._step(entry)
        ok, span.attempt, began = entry.ok, entry.attempt, entry.began
        self._arguments[span.seq] = entry.shown
        span.start = min(began or span.start, span.start)
        failure = "retried" if isinstance(entry, kinds.Retry) else "failed"
        span.step = entry.seq if isinstance(entry, kinds.Step) else None
        self._close(entry.key, entry.time, "ok" if ok else failure)
        self._keep(span, entry)

    _on_retry = _on_step

    # Waits.

    def _on_ask(self, entry: kinds.Ask) -> None:
        verb, subject = entry.verb, entry.subject
        if entry.name:
            self._arguments[entry.seq] = entry.shown
        if verb == verbs.HOLD:
            service, key = split_address(subject)
            name = service.removeprefix("perdure.").removesuffix("s").lower()
            # A lock's or limit's key is its name. An approval's is only where it is filed.
            span = self._begin(entry.key, entry, "wait", name, "" if name == "approval" else key)
            if name == "approval":
                span.request = self._vault.show_arguments(entry.shown)
        elif verb == verbs.ORDER and verbs.SIDE in entry.key:
            self._begin(entry.key, entry, "wait", "project", subject)
        elif verb == verbs.WATCH:
            self._begin(entry.key, entry, "call", "result of", subject).run = subject
            self._awaited[entry.key] = f"the run {subject}"
        elif verb == verbs.CALL and entry.name:
            self._begin(entry.key, entry, "call", entry.name).run = subject
        elif verb in (verbs.SEND, verbs.TELL, verbs.SIGNAL) and entry.name:
            kind = "signal" if verb == verbs.SIGNAL else "spawn"
            self._point(entry, kind, entry.name).run = subject

    def _on_reply(self, entry: kinds.Reply) -> None:
        if entry.name == ANSWER_CHANGED:
            self._close(entry.key, entry.time)
            return
        state = {"done": "ok", "ok": "ok", "cancelled": "cancelled"}.get(entry.name, "failed")
        if (span := self._close(entry.key, entry.time, state)) is None:
            return
        if span.request and entry.name == "done":
            decision = self._vault.open(entry.payload)
            span.state = decisions.state_of(decision)
            span.detail = decisions.in_words(span.request, decision, self._vault.sanitizer)
        elif entry.name in ("done", "failed"):
            self._keep(span, entry)
        elif state == "failed":
            span.error = entry.name

    def _on_timer(self, entry: kinds.Timer) -> None:
        self._begin(entry.key, entry, "timer", "timer", entry.shown)
        self._awaited[entry.key] = entry.shown

    def _on_fired(self, entry: kinds.Fired) -> None:
        if self._close(entry.key, entry.time):
            self._fired = entry

    def _on_mark(self, entry: kinds.Mark) -> None:
        if entry.key.startswith(verbs.RELEASE):
            hold = entry.key.removeprefix(verbs.RELEASE).rpartition(".")[0]
            self._close(hold, entry.time, "dropped")
        elif entry.value == "wait":
            self._wait_for_signal(entry)
        elif entry.value == "left":
            key = entry.key.rpartition(verbs.SIDE)[0]
            if (span := self._close(key, entry.time, "dropped")) is not None:
                span.detail = "a signal, which did not come"
                self._waiting[span.name].remove(key)

    def _wait_for_signal(self, entry: Entry) -> None:
        waiting, fired = self._waiting.setdefault(entry.name, deque()), self._fired
        # Format 1 has no record of giving up, but to wait again after a timer is to have timed out.
        while waiting and fired and self._open.get(waiting[0], fired).seq <= fired.seq:
            self._close(waiting.popleft(), fired.time, "dropped")
        self._begin(entry.key, entry, "wait", entry.name, "a signal", SignalWait)
        self._awaited[entry.key] = signal_wait(entry.name)
        if self._early.get(entry.name):
            self._early[entry.name] -= 1
            self._close(entry.key, entry.time)
        else:
            waiting.append(entry.key)

    def _on_signal(self, entry: kinds.Signal) -> None:
        if waiting := self._waiting.get(entry.name):
            self._close(waiting.popleft(), entry.time)
        else:
            self._early[entry.name] = self._early.get(entry.name, 0) + 1
        self._keep(self._point(entry, "signal", entry.name, "received"), entry)

    def _on_taken(self, entry: kinds.Taken) -> None:
        span = self._point(entry, "signal", "message taken")
        span.run = entry.name
        self._keep(span, entry)

    def _on_joined(self, entry: kinds.Joined) -> None:
        self._close("queue", entry.time)
        self._point(entry, "signal", "taken by", entry.name).run = entry.name

    def _on_event(self, entry: kinds.Event) -> None:
        name = " ".join(dict.fromkeys(filter(None, (entry.tag, entry.name))))
        self._keep(self._point(entry, "event", name), entry)

    def _on_state(self, entry: kinds.State) -> None:
        self._point(entry, "state", "state committed")
