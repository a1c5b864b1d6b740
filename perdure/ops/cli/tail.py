"""`perdure tail`."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer
from rich.text import Text

from perdure.app import App
from perdure.ops.cli import options
from perdure.ops.cli.apps import connected, existing_app
from perdure.ops.cli.output import compact, note_if_stuck, print_json, terminal, text
from perdure.ops.cli.runs import existing_actor
from perdure.ops.inspect.timeline import check_event, existing_run
from perdure.ops.inspect.views import jsonable, shown
from perdure_actors.client.events import event_of, follow, run_entries
from perdure_actors.client.masked_texts import MaskedTexts
from perdure_actors.client.stuck import why_stuck
from perdure_actors.model.status import Event, moment
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.operations import reading
from perdure_streams.store.store import Store
from perdure_streams.vault import Vault

# A view shows no more of one text than this.
LINE_CHARS = 2000


def tail(
    subject: options.SubjectArgument,
    key: options.KeyArgument = None,
    after: Annotated[int, typer.Option(min=0, help="Start after this event.")] = 0,
    live: Annotated[
        bool, typer.Option("--follow/--no-follow", help="Wait for events to come.")
    ] = True,
    app: options.AppOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Print the events of a run until it ends, or those of an actor.

    With --json each is one line.
    """
    console = terminal()

    async def read(app: App) -> None:
        store = app.client.store
        if key is None:
            if live:
                note_if_stuck(await why_stuck(store, subject))
            record = await existing_run(store, subject)
            address, run, entries = record.actor, subject, _run_entries(store, record, after, live)
        else:
            address = await existing_actor(app, subject, key, after)
            run, entries = "", _actor_entries(store, address, after, live)
        texts = MaskedTexts(store, address, after, app.sanitizer.stream, run)
        async for event in _events(app, entries, texts):
            if as_json:
                print_json(asdict(event), indent=None)
            else:
                console.print(_line(event, key is not None), soft_wrap=True)

    connected(existing_app(app), read)


async def _actor_entries(
    store: Store, address: str, after: int, live: bool
) -> AsyncIterator[Entry]:
    first = await reading.read(store, address, 0, 1)
    after = after or (first.trimmed if first else 0)
    async for entry in (follow if live else reading.history)(store, address, after):
        yield entry


async def _run_entries(
    store: Store, record: reading.RunRecord, after: int, live: bool
) -> AsyncIterator[Entry]:
    check_event(record.actor, after, record.cursor)
    if live or record.finished:
        entries: AsyncIterator[Entry] = run_entries(store, record.id, after)
    else:
        # From its own message, and not through all its actor's past.
        start = max(after, record.origin - 1)
        entries = _actor_entries(store, record.actor, start, live=False)
    async for entry in entries:
        if entry.run == record.id:
            yield entry


class _Views:
    """Opens a payload to its view."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    def open(self, payload: bytes) -> Any:
        return shown(self._vault, payload)

    def show_note(self, note: str) -> str:
        return self._vault.show_note(note)


class _Lines:
    """One step's streamed text by the line, since personal data may straddle chunks."""

    def __init__(self, sanitizer: Sanitizer) -> None:
        self._sanitizer, self._rest = sanitizer, ""

    def feed(self, chunk: Event) -> Iterator[Event]:
        self._last = chunk
        *lines, rest = (self._rest + chunk.data).split("\n")
        self._rest = rest[: 2 * LINE_CHARS]
        return self._events(lines)

    def flush(self) -> Iterator[Event]:
        return self._events([self._rest])

    def _events(self, lines: list[str]) -> Iterator[Event]:
        return (replace(self._last, data=self._sanitizer.text(line)) for line in lines if line)


async def _masked(entries: AsyncIterator[Entry], texts: MaskedTexts) -> AsyncIterator[Entry]:
    await texts.catch_up()
    async for stored in entries:
        for entry in texts.read(stored):
            yield entry
    for entry in texts.endings():
        yield entry


async def _events(
    app: App, entries: AsyncIterator[Entry], texts: MaskedTexts
) -> AsyncIterator[Event]:
    views, streams = _Views(app.client.store.vault), dict[str, _Lines]()
    async for entry in _masked(entries, texts):
        if isinstance(entry, kinds.Chunk):
            if chunk := event_of(entry, app.client.store.vault):
                for line in streams.setdefault(entry.key, _Lines(app.sanitizer)).feed(chunk):
                    yield line
        elif event := _event(entry, views):
            for call in list(streams) if isinstance(entry, kinds.End) else [entry.key]:
                if not isinstance(entry, kinds.Usage) and call in streams:
                    for line in streams.pop(call).flush():
                        yield line
            yield replace(event, data=jsonable(event.data))
    for stream in streams.values():
        for line in stream.flush():
            yield line


def _event(entry: Entry, views: _Views) -> Event | None:
    """With what an operator needs to know of going back, which a program's events leave out."""
    if isinstance(entry, kinds.Claimed):
        note = "got the outcome of an earlier call, and was not made again"
        return Event(
            entry.seq, entry.kind, entry.name, note, moment(entry.time), entry.run, entry.key
        )
    event = event_of(entry, views)
    if event and isinstance(entry, kinds.Branch):
        given = {"result": event.data} if entry.payload else {}
        return replace(event, data={"before": entry.step} | given)
    if event and isinstance(entry, kinds.Resume) and entry.rewind:
        return replace(event, data={"before": entry.rewind["at"]})
    return event


def _line(event: Event, with_run: bool) -> Text:
    parts = (
        text(f"{event.seq:>5} {event.time:%H:%M:%S}.{event.time.microsecond // 1000:03}", "dim"),
        text(event.run_id if with_run else "", "dim"),
        text(event.kind, "cyan"),
        text(event.name, "bold"),
        text("" if event.data is None else compact(event.data)),
    )
    return Text(" ").join(part for part in parts if part)
