"""Events as server-sent events, for Starlette and FastAPI."""

import asyncio
import json
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from pydantic_core import to_jsonable_python
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from perdure.agents import ai_sdk
from perdure.agents.answer import standing
from perdure.approvals.types import APPROVAL
from perdure.batches import batches
from perdure_actors.client import events
from perdure_actors.client.masked_texts import MaskedTexts
from perdure_actors.client.queries import read_actor_log, status_of
from perdure_actors.client.reader import waiting_mail
from perdure_actors.client.tree_cursors import plain_number
from perdure_actors.client.tree_feed import Passage, TreeFeed
from perdure_actors.client.tree_members import Include
from perdure_actors.errors import RunNotFound
from perdure_actors.model.status import Event
from perdure_streams.errors import HistoryTrimmed, InvalidArguments
from perdure_streams.protocol import entries
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

UI_KINDS = frozenset({"start", "chunk", "reset", "event", "plan", APPROVAL, "parked", "end"})
KINDS = UI_KINDS | events.KINDS | {"restart", "shutdown"}  # the last two are a supervisor's
# A reader that takes nothing for this long is dropped, and can come back with its cursor.
SEND_SECONDS = 60.0
RECONNECT_MS = 1000
#: By protocol: how a stream ends whose reader may no longer have it. Without a `close`, an
#: EventSource comes back with its present credentials.
UNAUTHORIZED = {
    "perdure": b": unauthorized\n\n",
    "ai-sdk": b'data: {"type":"error","errorText":"Unauthorized"}\n\ndata: [DONE]\n\n',
}

_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Options:
    """Those of `App.event_stream`."""

    kinds: Collection[str] | None = None
    results: bool = False
    descendants: bool = False
    protocol: str = "perdure"
    include: Include | None = None

    def __post_init__(self) -> None:
        if self.protocol not in ("perdure", "ai-sdk"):
            raise InvalidArguments(f'protocol is {self.protocol!r}. Use "perdure" or "ai-sdk".')
        if self.protocol == "ai-sdk" and self.kinds is not None:
            raise InvalidArguments('The protocol "ai-sdk" has parts of its own. Leave out kinds.')
        if not self.only <= KINDS:
            raise InvalidArguments(
                f"kinds is {self.kinds!r}. Give a list of some of {', '.join(sorted(KINDS))}. "
                'Whatever its name, what emit() sends is of the kind "event".'
            )

    @property
    def only(self) -> frozenset[str]:
        return UI_KINDS if self.kinds is None else frozenset(self.kinds)


async def respond(
    store: Store, request: Request, address: str | None, run_id: str, options: Options
) -> Response:
    """The events of the actor at `address`, or else those of the run."""
    if options.protocol == "ai-sdk" and address is not None:
        run_id, address = await _current_run(store, address), None
        if not run_id:
            return Response(status_code=204)  # which tells the SDK that there is nothing to resume
    record = None
    if address is None:
        record = await reading.run_record(store, run_id)
        if record is None or record.is_tombstone:
            return PlainTextResponse("There is no such run.", 404)
        address = record.actor
    if record and options.protocol == "ai-sdk":
        frames = _message_frames(store, record, options)
        return EventSourceResponse(frames, headers=ai_sdk.HEADERS, send_timeout=SEND_SECONDS)
    source = _Source(store, address, record, options)
    cursor = request.headers.get("last-event-id") or request.query_params.get("after") or "0"
    try:
        if not await source.start_after(cursor, "last-event-id" in request.headers):
            return Response(status_code=204)  # which tells an EventSource not to reconnect
    except InvalidArguments:
        return PlainTextResponse("Last-Event-ID and after must be the id of an event.", 400)
    except HistoryTrimmed:
        return EventSourceResponse(iter([_closing("stale")]))
    frames = _frames(source.passages(), "ended" if record else "deleted", store, options)
    return EventSourceResponse(frames, send_timeout=SEND_SECONDS)


async def _current_run(store: Store, address: str) -> str:
    """The run whose turn it is, whether or not it has started."""
    while actor_log := await read_actor_log(store, address):
        with suppress(HistoryTrimmed):  # the actor has moved on, so read it again
            async for mail in waiting_mail(store, address, actor_log):
                return mail.run
            break
    return ""


class _Source:
    """The entries that one response is made of, with their text masked."""

    def __init__(
        self, store: Store, address: str, record: RunRecord | None, options: Options
    ) -> None:
        self._store, self._address, self._record, self._only = store, address, record, options.only
        self._tree, has_ids = None, options.protocol == "perdure"
        if options.descendants:
            self._tree = TreeFeed(store, address, record, self._texts_of, has_ids, options.include)
        self._texts: list[MaskedTexts] = []
        self._cursor, self._repeats = "0", False

    async def start_after(self, cursor: str, reconnected: bool) -> bool:
        """Returns whether anything may come after it."""
        number, record = plain_number(cursor), self._record
        # Any other cursor may be a view's, whose text can have the ending that is held back here.
        self._repeats = number is not None and not reconnected and "reset" in self._only
        self._cursor = cursor
        if self._tree is not None:
            self._texts = await self._tree.start_after(cursor)
            return not self._tree.has_ended
        if number is None:
            raise InvalidArguments("The cursor is not the number of an event.")
        self._texts = [self._texts_of(self._address, number, record.id if record else "")]
        return not (record and record.ended and number >= record.ended)

    async def passages(self) -> AsyncGenerator[Passage]:
        if "chunk" in self._only:
            for again in await asyncio.gather(*(texts.catch_up() for texts in self._texts)):
                if again and self._repeats:
                    yield Passage(again, self._cursor)
        async with aclosing(self._tree.passages() if self._tree else self._own()) as passages:
            async for passage in passages:
                yield passage

    async def _own(self) -> AsyncGenerator[Passage]:
        [texts], after = self._texts, int(self._cursor)
        if self._record:
            source = events.run_entries(self._store, self._record.id, after)
        else:
            source = events.follow(self._store, self._address, after)
        async with aclosing(source):
            async for stored in source:
                read = texts.read(stored) if "chunk" in self._only else [stored]
                for seq, group in groupby(read, attrgetter("seq")):
                    yield Passage(list(group), str(seq))

    def _texts_of(self, address: str, after: int, run: str) -> MaskedTexts:
        sanitizer = self._store.vault.sanitizer
        return MaskedTexts(self._store, address, after, lambda: sanitizer.stream(True), run)


async def _frames(
    passages: AsyncGenerator[Passage], ending: str, store: Store, options: Options
) -> AsyncGenerator[bytes]:
    """Each write has all the events that are ready, since it costs more than any one of them."""
    vault, only = store.vault, options.only

    def frames_of(passage: Passage) -> bytes:
        found = [event for e in passage.entries if (event := events.event_of(e, vault, only))]
        return b"".join(
            # Only the last event of a number has an id, or a reconnect could skip the others.
            _frame(event, passage, event is found[-1], vault.sanitizer, options)
            for event in found
        )

    yield ServerSentEvent(retry=RECONNECT_MS).encode()
    try:
        async with aclosing(batches(passages)) as ready:
            async for batch in ready:
                if frames := b"".join(map(frames_of, batch)):
                    yield frames
    except HistoryTrimmed:
        ending = "stale"
    yield _closing(ending)


def _closing(reason: str) -> bytes:
    return ServerSentEvent(_json({"reason": reason}), event="close").encode()


def _frame(
    event: Event, passage: Passage, has_id: bool, sanitizer: Sanitizer, options: Options
) -> bytes:
    body = vars(event) | {"data": _shown(event, sanitizer, options.results)}
    del body["cursor"], body["parent"]
    if options.descendants:
        body["parent"] = passage.parent
    id = passage.cursor if has_id else None
    return ServerSentEvent(_sendable(body, "data"), event=event.kind, id=id).encode()


async def _answer(
    store: Store, run: RunRecord, options: Options, message: ai_sdk.UIMessage
) -> AsyncGenerator[Passage]:
    """The run's passages and, if another run takes its message, then that one's."""
    source, taker = _Source(store, run.actor, run, options), None
    await source.start_after("0", False)
    async with aclosing(standing(source.passages(), run)) as passages:
        async for passage in passages:
            last = passage.entries[-1]
            if type(last) is entries.Joined and last.run == run.id:
                taker = await _taker(store, last, options)
            if taker:
                break
            yield passage
    if taker:
        message.go_on_with(taker)
        async with aclosing(_answer(store, taker, options, message)) as passages:
            async for passage in passages:
                yield passage


async def _taker(store: Store, joined: entries.Joined, options: Options) -> RunRecord | None:
    record = await reading.run_record(store, joined.name)
    if record is None or record.is_tombstone:
        return None
    is_wanted = options.include is None or options.include(status_of(record, store.vault))
    return record if is_wanted else None


async def _message_frames(store: Store, run: RunRecord, options: Options) -> AsyncGenerator[bytes]:
    """The message ends with its run, whatever goes on below that."""

    def frames_of(chunks: list[ai_sdk.Chunk]) -> bytes:
        texts = (_sendable(chunk, *ai_sdk.VALUES) for chunk in chunks)
        return "".join(f"data: {text}\n\n" for text in texts).encode()

    message = ai_sdk.UIMessage(run, store, options.results)
    yield frames_of(message.start())
    with suppress(HistoryTrimmed, RunNotFound):
        async with aclosing(batches(_answer(store, run, options, message))) as ready:
            async for batch in ready:
                chunks = [c for read, _, parent in batch for c in await message.read(read, parent)]
                if chunks:
                    yield frames_of(chunks)
                if message.has_ended:
                    break
    yield frames_of(message.finish()) + b"data: [DONE]\n\n"


def _sendable(body: dict[str, Any], *values: str) -> str:
    """`values` names the fields that hold what a user's code has given."""
    try:
        return _json(body)
    except (TypeError, ValueError):  # to fail would stop every reader here, at every reconnect
        return _json(body | {name: None for name in values if name in body} | {"unsendable": True})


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
