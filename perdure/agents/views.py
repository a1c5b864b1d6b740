"""What a UI needs when it comes back: an actor as it was at one event."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from perdure.approvals.index import pinned
from perdure.approvals.types import APPROVAL, ApprovalRequest
from perdure_actors.api.actor import Actor, actor_type
from perdure_actors.api.run import Run
from perdure_actors.client.client import Client
from perdure_actors.client.masked_texts import masked_so_far
from perdure_actors.client.queries import read_actor_log
from perdure_actors.client.reader import Reader, waiting_mail
from perdure_actors.client.texts import Piece, Texts
from perdure_actors.model.status import PlanItem
from perdure_actors.replay.actor_log import ActorLog
from perdure_actors.replay.journal import SIDE
from perdure_actors.replay.live_state import read_only
from perdure_streams.errors import HistoryTrimmed
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import split_address
from perdure_streams.store.operations import reading
from perdure_streams.vault import Vault

A = TypeVar("A", bound=Actor)


@dataclass(frozen=True)
class Streamed:
    """The text of one call of a step so far. Later chunks and resets have the same `call`."""

    call: str
    step: str
    #: Masked as `event_stream` masks it.
    text: str
    finished: bool
    #: With nothing masked, as `events` gives it.
    exact: str = field(default="", repr=False)


@dataclass
class View(Generic[A]):
    """The actor as of the event `cursor`, so the events after it bring it up to date."""

    state: A
    cursor: int
    #: The run whose turn it is, once it has started, and those that wait for theirs.
    active: Run[object] | None = None
    queued: list[Run[object]] = field(default_factory=list)
    #: The active run's, then those of the tasks below the actor, whose events are in their streams.
    approvals: list[ApprovalRequest] = field(default_factory=list)
    # These two are the active run's own.
    streamed: list[Streamed] = field(default_factory=list)
    plan: list[PlanItem] = field(default_factory=list)


async def view_of(client: Client, cls: type[A], address: str) -> View[A]:
    while True:
        actor_log = await read_actor_log(client.store, address) or ActorLog(
            client.store.vault, 0, b""
        )
        state = read_only(actor_type(cls), split_address(address)[1], *actor_log.committed_state())
        view = View(state, actor_log.seen)
        try:
            await _add_runs(view, client, address, actor_log)
        except HistoryTrimmed:
            # Retention may take a run that has ended since; if nothing has happened, it is a fault.
            now = await reading.read(client.store, address, actor_log.seen)
            if now is not None and now.page.top == actor_log.seen:
                raise
        else:
            view.approvals += await _requests_below(Reader(client), address)
            return view


async def _requests_below(reader: Reader, actor: str) -> list[ApprovalRequest]:
    """A pin comes off only when its task goes on, so the task's stream says if it is still open."""
    places, starts = await pinned(reader, actor), dict[str, int]()
    for address, after in places.values():
        starts[address] = min(after, starts.get(address, after))

    async def still_open(address: str, after: int) -> list[ApprovalRequest]:
        progress = _Progress(reader.vault)
        with suppress(HistoryTrimmed):  # the task has ended since
            async for entry in reader.entries(address, after):
                progress.add(entry)
        return [request for request in progress.requests.values() if request.id in places]

    found = await asyncio.gather(*(still_open(*start) for start in starts.items()))
    return sorted((request for some in found for request in some), key=lambda r: r.created)


async def _add_runs(view: View[A], client: Client, address: str, actor_log: ActorLog) -> None:
    store, first = client.store, None
    async for mail in waiting_mail(store, address, actor_log):
        first = first or mail
        view.queued.append(Run(mail.run, client.registry))
    records = actor_log.records.get(first.run, []) if first else []
    if first is None or not any(
        isinstance(entry, (kinds.Start, kinds.Parked)) for entry in records
    ):
        return
    view.active, progress = view.queued.pop(0), _Progress(store.vault)
    # A resumed run goes on from what it did before it ended.
    carries_on = isinstance(first, kinds.Resume) and first.name != "fresh"
    after = int(first.key) if carries_on else records[0].seq - 1
    texts = Texts(store.vault, after)
    async for stored in Reader(client).entries(address, after, actor_log.seen):
        for entry in texts.read(stored) if stored.run == first.run else ():
            progress.add(entry)
    view.approvals, view.plan = list(progress.requests.values()), progress.plan
    view.streamed = [
        _streamed(call, step, pieces, call in progress.finished, store.vault)
        for (call, step), pieces in progress.texts.items()
    ]


def _streamed(call: str, step: str, pieces: list[Piece], finished: bool, vault: Vault) -> Streamed:
    text = masked_so_far(pieces, vault.sanitizer.stream(for_browser=True))
    return Streamed(call, step, text, finished, "".join(piece.text for piece in pieces))


class _Progress:
    """The fold of one run's entries."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._asked: dict[str, str] = {}  # the ids of requests, by the keys of their calls
        self.requests: dict[str, ApprovalRequest] = {}
        self.texts: dict[tuple[str, str], list[Piece]] = {}
        self.finished: set[str] = set()
        self.plan: list[PlanItem] = []

    def add(self, entry: Entry) -> None:
        kind, vault = type(entry), self._vault
        if isinstance(entry, Piece):
            self.texts.setdefault((entry.key, entry.name), []).append(entry)
        elif kind is kinds.Reset:
            self.texts[entry.key, entry.name] = []
            self.finished.discard(entry.key)
        elif kind is kinds.Step:
            self.finished.add(entry.key)
        elif request := ApprovalRequest.recorded_in(entry, vault):
            self.requests[request.id] = request
            self._asked[entry.key.partition(SIDE)[0]] = request.id
        elif kind is kinds.Reply and entry.key in self._asked:
            self.requests.pop(self._asked[entry.key], None)
        elif kind is kinds.End:
            self.requests.clear()
        elif isinstance(entry, kinds.Event) and (entry.tag, entry.name) == (APPROVAL, "withdrawn"):
            self.requests.pop(vault.open(entry.payload)["id"], None)
        elif isinstance(entry, kinds.Event) and entry.tag == "plan":
            self.plan = [PlanItem(**item) for item in vault.open(entry.payload)]
