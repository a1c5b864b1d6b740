"""A run as one assistant message of Vercel's AI SDK, in the chunks of its UI message stream.

The SDK can take back only the parts since its last `start-step`, and only all of them. So a new
step of the message starts only when no text can be reset any more, and a reset sends again what is
to stay.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from perdure.agents.answer import LongArguments
from perdure.approvals.types import APPROVAL
from perdure_actors.client.events import event_of
from perdure_actors.model.status import Event
from perdure_streams.codec.ext_types import Mark
from perdure_streams.codec.packing import unpack
from perdure_streams.protocol import entries
from perdure_streams.protocol.constants import PHASE_CANCELLED, PHASE_FAILED
from perdure_streams.protocol.entries import Entry
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
#: The fields of a chunk that hold what a user's code has given.
VALUES = ("data", "input", "output", "messageMetadata")

Chunk = dict[str, Any]

# The adapters name a tool's step AGENT.tool.NAME.
_TOOL_STEP = re.compile(r"(?:^|.*\.)tool\.([^.]+)")
# How an excerpt of arguments marks what it has left out.
_CUT = re.compile(r"…|\.\.\. \[[\d,]+ (?:characters|bytes)\]")
_PHASES: dict[type[Entry], str] = {
    entries.Message: "queued",
    entries.Delayed: "queued",
    entries.Resume: "running",
    entries.Start: "running",
    entries.Unpark: "running",
    entries.Parked: "parked",
}
_WITH_DATA = frozenset({"chunk", "event", "plan", APPROVAL})


class UIMessage:
    """Is given the entries of a run's tree, with their text masked, and returns chunks."""

    def __init__(self, run: RunRecord, store: Store, results: bool) -> None:
        self._id, self._vault, self._results = run.id, store.vault, results
        #: The run whose work is shown, which is another once that has taken this one's message.
        self._root, self._is_early = run.id, False
        self._arguments = LongArguments(store)
        # The end of an earlier attempt is not the end of a run that has been resumed since.
        self._mail = run.mail
        self._end: Entry | None = None
        self._ready: list[Chunk] = []
        #: The chunks of the message's current step.
        self._step: list[Chunk] = []
        #: By run and call: the type and id of each text that a reset could still take back.
        self._texts: dict[tuple[str, str], tuple[str, str]] = {}
        self._parts = 0
        self._runs: dict[str, dict[str, str]] = {}
        #: By id: the requests that wait for an answer, and those granted whose tool has yet to end.
        self._asked: dict[str, dict[str, Any]] = {}
        self._granted: dict[str, dict[str, Any]] = {}

    def start(self) -> list[Chunk]:
        return [{"type": "start", "messageId": self._id}, {"type": "start-step"}]

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def go_on_with(self, taker: RunRecord) -> None:
        """The rest of the message is what this run does once it has taken the follow-up."""
        self._root, self._mail, self._is_early = taker.id, taker.mail, True

    async def read(self, passage: Sequence[Entry], parent: str) -> list[Chunk]:
        for entry in () if self.has_ended else passage:
            self._arguments.note(entry)
            self._is_early &= not (type(entry) is entries.Taken and entry.name == self._id)
            if not self._is_early:
                await self._entry(entry)
            self._note_phase(entry, parent)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Chunk]:
        """A run that has not ended by now has been removed."""
        for place in list(self._texts):
            self._end_text(place)
        self._withdraw(None)
        if (end := self._end) is None:
            last: Chunk = {"type": "error", "errorText": "RunNotFound"}
        elif end.name == PHASE_FAILED:
            last = {"type": "error", "errorText": self._error_of(end)}
        elif end.name == PHASE_CANCELLED:
            last = {"type": "abort"}
        else:
            last = {"type": "finish", "finishReason": "stop"}
            if self._results and end.payload:
                last["messageMetadata"] = {"result": self._shown(self._vault.open(end.payload))}
        return [*self._ready, {"type": "finish-step"}, last]

    async def _entry(self, entry: Entry) -> None:
        if event := event_of(entry, self._vault, _WITH_DATA):
            self._event(event)
        elif type(entry) is entries.Reset:
            self._reset(entry)
        elif type(entry) is entries.Step:
            await self._step_ended(entry)
        elif type(entry) is entries.End:
            self._withdraw(entry.run)
            if entry.run == self._root and entry.seq > self._mail:
                self._end = entry

    def _send(self, type: str, **fields: Any) -> None:
        self._ready.append(chunk := {"type": type, **fields})
        self._step.append(chunk)

    def _shown(self, value: Any) -> Any:
        return self._vault.sanitizer.for_browser(value)

    def _error_of(self, entry: Entry) -> str:
        """Only the class: an exception's text tells of the code."""
        return str(self._vault.open(entry.payload)["type"]) if entry.payload else PHASE_FAILED

    def _event(self, event: Event) -> None:
        run = event.run_id
        if event.kind == "chunk":
            self._text(event)
        elif event.kind == "plan":
            self._send("data-plan", id=run, data={"run": run, "items": self._shown(event.data)})
        elif event.kind == "event":
            data = {"run": run, "name": event.name, "data": self._shown(event.data)}
            self._send("data-event", data=data)
        elif event.name == "requested":
            self._request(event.data | {"run_id": run})  # a fork has its original's requests
        elif event.data["id"] in self._asked:
            self._answer(event.data["id"], event.name, event.data.get("reason"))

    def _note_phase(self, entry: Entry, parent: str) -> None:
        """The root's own phase is told only once it has parked, which nothing else would show."""
        phase = entry.name if type(entry) is entries.End else _PHASES.get(type(entry))
        known = self._runs.get(entry.run)
        if phase and (parent or known or type(entry) is entries.Parked):
            known = known or {"run": entry.run, "name": entry.name, "parent": parent}
            self._runs[entry.run] = known
            if not self._is_early:
                self._send("data-run", id=entry.run, data=known | {"phase": phase})

    # Text.

    def _text(self, event: Event) -> None:
        """A descendant's text is no part of the answer, so it goes where a UI shows thinking."""
        if (place := (event.run_id, event.call)) not in self._texts:
            if self._parts and not self._texts:
                self._ready += {"type": "finish-step"}, {"type": "start-step"}
                self._step = []
            self._parts += 1
            kind = "text" if event.run_id == self._root else "reasoning"
            self._texts[place] = kind, f"text-{self._parts}"
            source = {"perdure": {"run": event.run_id, "step": event.name}}
            self._send(f"{kind}-start", id=f"text-{self._parts}", providerMetadata=source)
        kind, id = self._texts[place]
        self._send(f"{kind}-delta", id=id, delta=event.data)

    def _reset(self, entry: Entry) -> None:
        if text := self._texts.pop((entry.run, entry.key), None):
            own = (f"{text[0]}-start", text[1]), (f"{text[0]}-delta", text[1])
            self._step = [c for c in self._step if (c["type"], c.get("id")) not in own]
            self._ready += {"type": "reset-step"}, *self._step

    def _end_text(self, place: tuple[str, str]) -> None:
        if text := self._texts.pop(place, None):
            self._send(f"{text[0]}-end", id=text[1])

    # Tools and approvals.

    def _withdraw(self, run: str | None) -> None:
        """A run that is ended by force leaves its requests open. None stands for all runs."""
        for id in [id for id, asked in self._asked.items() if run in (None, asked["run_id"])]:
            self._answer(id, "withdrawn", None)

    def _request(self, asked: dict[str, Any]) -> None:
        id = asked["id"]
        self._asked[id] = asked
        self._call(id, asked["tool"], self._shown(asked["args"]), asked["run_id"])
        terms = {name: asked[name] for name in ("scopes", "masked", "timeout")}
        self._send("tool-approval-request", approvalId=id, toolCallId=id, approvalDescriptor=terms)

    def _answer(self, id: str, answer: str, reason: str | None) -> None:
        asked, approved = self._asked.pop(id), answer == "granted"
        why = {} if approved else {"reason": self._shown(reason or answer)}
        self._send("tool-approval-response", approvalId=id, approved=approved, **why)
        if approved:
            self._granted[id] = asked
        else:
            self._send("tool-output-denied", toolCallId=id)

    def _call(self, id: str, tool: str, input: Any, run: str) -> None:
        # Unless the provider is said to execute it, the SDK asks the page to.
        fields = {"toolCallId": id, "toolName": tool, "toolMetadata": {"run": run}}
        self._send("tool-input-available", **fields, input=input, providerExecuted=True)

    async def _step_ended(self, step: entries.Step) -> None:
        if step.ok:  # a resume makes a failed call again
            self._end_text((step.run, step.key))
        named = _TOOL_STEP.fullmatch(step.name)
        tool = named[1] if named else step.name
        own = (asked for asked in self._granted.values() if asked["run_id"] == step.run)
        granted = [asked for asked in own if asked["tool"] == tool]
        if not (named or granted):
            return
        input, is_adapters = await self._input_of(step)
        if granted:
            id = next((g for g in granted if g["args"] == input), granted[0])["id"]
            del self._granted[id]
        else:
            id = f"{step.run} {step.seq}"
            self._call(id, tool, input if self._results else {}, step.run)
        if not step.ok:
            self._send("tool-output-error", toolCallId=id, errorText=self._error_of(step))
            return
        output = self._vault.open(step.payload) if self._results else None
        output = _returned(output) if is_adapters else output
        self._send("tool-output-available", toolCallId=id, output=self._shown(output))

    async def _input_of(self, step: entries.Step) -> tuple[Any, bool]:
        """Also whether it is an adapter's call, whose entry has the model's request."""
        if not step.shown or isinstance(step.shown, str):
            return {}, False
        input: Any = unpack(self._vault.open_packed(step.shown))
        is_adapters = type(input) is dict and "args" in input and bool({"id", "at"} & {*input})
        if step.whole or not _CUT.search(repr(input)):
            return self._shown(_asked(input) if is_adapters else input), is_adapters
        if (input := await self._arguments.of(step)) is None:
            # Only this view finds a secret that has been cut in two.
            return {"excerpt": self._vault.show_arguments(step.shown)}, is_adapters
        if is_adapters and input.keys() == {"call", "body"}:
            input = _asked(input["call"])
        return self._shown(input), is_adapters


def _asked(call: dict[str, Any]) -> Any:
    """The tool's arguments, out of the request by which an adapter knows the call."""
    arguments = call["args"] or {}
    with suppress(ValueError):  # a model gives them as JSON
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments


def _returned(record: Any) -> Any:
    """What the tool returned, out of the record in which an adapter keeps it."""
    match record:
        case {"value": {"kind": "tool_return", "result": value}}:  # pydantic-ai
            return value
        case {Mark.VALUE: {"value": [str(), {"type": "tool", "content": value}]}}:
            return value  # LangGraph
        case {"value": value}:  # the OpenAI Agents SDK
            return value
    return record
