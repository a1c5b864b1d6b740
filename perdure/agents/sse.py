"""Events as server-sent events, for Starlette and FastAPI."""

import json
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from pydantic_core import to_jsonable_python
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from perdure.approvals.types import APPROVAL
from perdure.batches import batches
from perdure_actors.client.events import event_of, follow, run_entries
from perdure_actors.client.masked_texts import MaskedTexts
from perdure_actors.model.status import Event
from perdure_streams.errors import HistoryTrimmed, InvalidArguments
from perdure_streams.protocol import entries
from perdure_streams.protocol.entries import Entry
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store

UI_KINDS = frozenset({"start", "chunk", "reset", "event", "plan", APPROVAL, "parked", "end"})
KINDS = UI_KINDS | {
    *(mail.kind for mail in entries.MAIL),
    *(
        entries.Delayed.kind,
        entries.Signal.kind,
        entries.Ask.kind,
        entries.Reply.kind,
        entries.State.kind,
    ),
    *(
        entries.Step.kind,
        entries.Retry.kind,
        entries.Usage.kind,
        entries.Timer.kind,
        entries.Fired.kind,
    ),
    *(entries.Cancel.kind, entries.Unpark.kind, entries.Takeover.kind),
}
# A reader that takes nothing for this long is dropped, and can come back with its cursor.
SEND_SECONDS = 60.0
RECONNECT_MS = 1000

_encode = json.JSONEncoder(separators=(",", ":")).encode


async def respond(
    store: Store,
    request: Request,
    address: str | None,
    run_id: str,
    kinds: Collection[str] | None,
    results: bool,
) -> Response:
    """The events of the actor at `address`, or else those of the run."""
    only = UI_KINDS if kinds is None else frozenset(kinds)
    if not only <= KINDS:
        raise InvalidArguments(
            f"kinds is {kinds!r}. Give a list of some of {', '.join(sorted(KINDS))}. "
            'Whatever its name, what emit() sends is of the kind "event".'
        )
    cursor = request.headers.get("last-event-id") or request.query_params.get("after") or "0"
    if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 16):
        return PlainTextResponse("Last-Event-ID and after must be the number of an event.", 400)
    after = int(cursor)
    if address is not None:
        source, ending = follow(store, address, after), "deleted"
    else:
        record = await reading.run_record(store, run_id)
        if record is None or (record.is_tombstone):
            return PlainTextResponse("There is no such run.", 404)
        if record.ended and after >= record.ended:
            return Response(status_code=204)  # which tells an EventSource not to reconnect
        address, source, ending = record.actor, run_entries(store, run_id, after), "ended"
    masker = partial(store.vault.sanitizer.stream, for_browser=True)
    texts = MaskedTexts(store, address, after, masker, run_id)
    events = _events(store, source, texts, "last-event-id" in request.headers, only)
    frames = _frames(events, ending, store.vault.sanitizer, results)
    return EventSourceResponse(frames, send_timeout=SEND_SECONDS)


async def _events(
    store: Store,
    source: AsyncGenerator[Entry],
    texts: MaskedTexts,
    reconnected: bool,
    only: frozenset[str],
) -> AsyncGenerator[list[Event]]:
    """The events in groups, each of one number."""

    def events_of(group: list[Entry]) -> list[Event]:
        return [event for entry in group if (event := event_of(entry, store.vault, only))]

    async with aclosing(source):
        again = await texts.catch_up() if "chunk" in only else []
        # Any other cursor may be a view's, whose text can have the ending that is held back here.
        if again and not reconnected and "reset" in only:
            yield events_of(again)
        async for stored in source:
            read = texts.read(stored) if "chunk" in only else [stored]
            for _, group in groupby(read, attrgetter("seq")):
                if events := events_of(list(group)):
                    yield events


async def _frames(
    events: AsyncGenerator[list[Event]], ending: str, sanitizer: Sanitizer, results: bool
) -> AsyncGenerator[bytes]:
    """Each write has all the events that are ready, since it costs more than any one of them."""
    yield ServerSentEvent(retry=RECONNECT_MS).encode()
    try:
        async with aclosing(batches(events)) as ready:
            async for batch in ready:
                yield b"".join(
                    _frame(event, event is group[-1], sanitizer, results)
                    for group in batch
                    for event in group
                )
    except HistoryTrimmed:
        ending = "stale"
    yield ServerSentEvent(_json({"reason": ending}), event="close").encode()


def _frame(event: Event, last: bool, sanitizer: Sanitizer, results: bool) -> bytes:
    """Only the `last` event of a number has an id, or a reconnect could skip the others."""
    body = vars(event) | {"data": _shown(event, sanitizer, results)}
    try:
        text = _json(body)
    except (TypeError, ValueError):  # to fail would stop every reader here, at every reconnect
        text = _json(body | {"data": None, "unsendable": True})
    return ServerSentEvent(text, event=event.kind, id=str(event.seq) if last else None).encode()


def _shown(event: Event, sanitizer: Sanitizer, results: bool) -> Any:
    data = event.data
    if event.kind == entries.Chunk.kind:
        return data  # masked already, together with its neighbours
    # Of an exception only the class is sent: its text and traceback tell of the code.
    if event.kind in (entries.End.kind, entries.Reply.kind) and event.name == "failed":
        return data and {"error": data["type"]}  # a deleted message leaves an end with no data
    if event.kind in (entries.Step.kind, entries.Retry.kind) and "error" in data:
        return data | {"error": data["error"]["type"]}
    if event.kind == entries.Parked.kind or (event.kind == entries.End.kind and not results):
        return None
    return sanitizer.for_browser(data)


def _json(value: Any) -> str:
    plain = to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=str)
    return _encode(plain)
