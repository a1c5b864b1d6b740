"""What an extension may read of an app, from a step or a client. It needs no worker."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, TypeVar

from perdure_actors.api.actor import Actor
from perdure_actors.client.client import Client
from perdure_actors.client.queries import read_actor_log, stored_state
from perdure_actors.client.reminders import Reminders
from perdure_actors.client.waits import Suspended
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import context_for
from perdure_actors.model.definitions import Registry, Target
from perdure_actors.replay.actor_log import ActorLog
from perdure_actors.state.tracker import load_state
from perdure_streams.errors import HistoryTrimmed
from perdure_streams.protocol import commands
from perdure_streams.protocol.constants import REPLY_TO_CLIENT
from perdure_streams.protocol.entries import MAIL, Entry
from perdure_streams.protocol.ids import actor_address
from perdure_streams.store.operations import commanding, erasing, fleet, reading
from perdure_streams.store.operations.projects import ProjectRecord, project_record
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store

A = TypeVar("A", bound=Actor)


def client_of(registry: Registry | None) -> Client:
    client = context_for(registry)
    if not isinstance(client, Client):
        raise NotDurable("What this reads changes over time, so a handler must do it in a step.")
    return client


class Reader:
    """With `patient`, a read waits out an outage of the server in place of raising."""

    def __init__(self, client: Client) -> None:
        self._client, self._store, self.vault = client, client.store, client.store.vault

    @classmethod
    def of(cls, registry: Registry | None = None) -> "Reader":
        """For the app of `app.registry`, or in a step for that of its worker."""
        return cls(client_of(registry))

    @property
    def partitions(self) -> int:
        """How many the app has. With several, a message may arrive after its sender's commit."""
        return self._store.partitions

    @property
    def reminders(self) -> Reminders:
        """The app's reminders, to read, list, count and delete."""
        return Reminders(self._client)

    def now(self, address: str) -> int:
        """The time in milliseconds, on the server that has this actor."""
        return self._store.batcher(reading.partition_at(self._store, address)).now()

    async def run(self, run_id: str, patient: bool = False) -> RunRecord | None:
        """A run's record, without its children. None if there is no such run."""
        return await reading.run_record(self._store, run_id, patient=patient)

    async def project(self, name: str, patient: bool = False) -> tuple[ProjectRecord, int]:
        """A project's settings and spending, and the time on its server in milliseconds."""
        record = await project_record(self._store, name, patient)
        return record, self._store.batcher(self._store.partition_of(name)).now()

    async def project_settings(self, name: str) -> ProjectRecord:
        """The same record, which a worker keeps until the settings change. Its spending is old."""
        return await self._client.project_settings.get(name)

    def known_settings(self, name: str) -> ProjectRecord | None:
        """What `project_settings` would give, if that needs no waiting."""
        return self._client.project_settings.known(name)

    async def suspended(self, run: RunRecord) -> Suspended | None:
        """What a run is waiting for. None unless it has begun and still has its actor's turn."""
        return await Suspended.read(self._client, run.actor, run.id)

    def address(self, actor_type: str, key: str) -> str:
        """That of the actor with this key, given the name of its type."""
        return actor_address(actor_type, key)

    async def state(self, address: str) -> dict[str, Any]:
        """An actor's committed state, as plain data."""
        return (await stored_state(self._store, address, None))[0]

    async def state_and_mail(self, address: str) -> tuple[dict[str, Any], list[Entry]]:
        """That state, and the mail that the actor has yet to handle, as of one moment."""
        while actor_log := await read_actor_log(self._store, address):
            with suppress(HistoryTrimmed):  # the actor has moved on, so read it again
                mail = [entry async for entry in waiting_mail(self._store, address, actor_log)]
                return actor_log.committed_state()[0], mail
        return {}, []

    async def actor_and_mail(self, cls: type[A], address: str) -> tuple[A, list[Entry]]:
        """The same, with the state as an object of its class. Changing it stores nothing."""
        state, mail = await self.state_and_mail(address)
        return load_state(cls, state), mail

    async def call(self, target: Target, *args: object) -> Any:
        """Call a system actor's handler in this app. Unlike the reads, it waits for a worker."""
        return await self._client.call(target, args, {})

    async def send(self, target: Target, *args: object) -> None:
        """Send a system actor's handler a message, and return once that is durable."""
        await self._client.send(target, args, {})

    async def take_back(self, run_id: str) -> None:
        """Delete a message to a system actor. If it has not been handled yet, it never will be."""
        command = commands.delete_run(run_id, REPLY_TO_CLIENT + self._store.session)
        await commanding.execute(self._store, self._store.partition_of(run_id), command)

    async def kept_results(self, address: str) -> dict[str, Any]:
        """The plain outcomes that a system actor's runs still keep for their clients, by id."""
        kept = await erasing.kept_results(self._store, address)
        return {id: self.vault.open(result) for id, result in kept.items() if result}

    async def recent_entries(self, address: str) -> AsyncIterator[Entry]:
        """Those that a system actor has not trimmed yet. Unlike its state, they are few."""
        after, top = 0, 1
        while after < top and (found := await reading.read(self._store, address, after)):
            for entry in found.page.entries:
                yield entry
            after, top = found.page.through, top if after else found.page.top

    def entries(self, address: str, after: int, through: int = 0) -> AsyncIterator[Entry]:
        """A stretch of an actor's stream. Raises `HistoryTrimmed` if some of it is gone."""
        return reading.history(self._store, address, after, through)

    async def live_workers(self) -> list[str]:
        """Their ids. In a step, they include its own worker's."""
        return [self._store.session, *await fleet.live_workers(self._store, patient=True)]


async def waiting_mail(store: Store, address: str, actor_log: ActorLog) -> AsyncIterator[Entry]:
    """The mail of every run that had not ended at the actor log's last entry, in order."""
    for entry in actor_log.mailbox:
        if entry.seq not in actor_log.ended:
            yield entry
    if actor_log.mail_through < actor_log.seen:
        async for entry in reading.history(store, address, actor_log.mail_through, actor_log.seen):
            if isinstance(entry, MAIL) and entry.seq not in actor_log.ended:
                yield entry
