"""The context of calls that are made outside a handler."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from perdure_actors.client.events import run_events
from perdure_actors.client.forks import Fork
from perdure_actors.client.project_settings import ProjectSettings
from perdure_actors.client.queries import full_status, own_budget
from perdure_actors.client.records import StoredRun, step_records
from perdure_actors.client.rewinding import go_back, stopped_at
from perdure_actors.client.stuck import advise_on_long_waits
from perdure_actors.client.tree_feed import tree_events
from perdure_actors.model.definitions import Registry, Target
from perdure_actors.model.messages import message_command, refusal, run_id_for
from perdure_actors.model.options import Budget
from perdure_actors.model.status import Event, Status, StepRecord
from perdure_streams.codec.codec import Codec
from perdure_streams.errors import Unavailable, Unreadable
from perdure_streams.history import values
from perdure_streams.history.mover import deleting
from perdure_streams.protocol import commands
from perdure_streams.protocol.commands import Command
from perdure_streams.protocol.constants import (
    PHASE_DONE,
    REFUSED_DELETING,
    REFUSED_MISSING,
    RETRY_TAKER,
    RETRY_WATCH,
)
from perdure_streams.protocol.ids import home_of_address, random_id
from perdure_streams.protocol.references import is_reference
from perdure_streams.store.operations import commanding, reading, staging
from perdure_streams.store.store import Notification, Store

_AGAIN, _DONE, _DELETING = RETRY_WATCH.encode(), PHASE_DONE.encode(), REFUSED_DELETING.encode()
_TAKER = f"{RETRY_TAKER} ".encode()
# How long a signal waits before it asks again whether its run has ended.
CLOSING_PAUSE_SECONDS = 0.002


class _Watch(commanding.CommandRequest):
    """A command that watches a run. It is done when the run has ended, or may have."""

    registered = False
    news: Any = None

    def answered(self, reply: Any) -> None:
        if reply != b"ok":
            super().answered(reply)
        elif self.news is not None:
            super().answered(self.news)
        else:
            self.registered = True

    def tell(self, news: Any) -> None:
        if self.registered:
            super().answered(news)
        else:
            self.news = news


class Client:
    """The context of calls that are made outside a handler, in steps too."""

    in_handler = False

    @property
    def runs(self) -> "Client":
        return self

    def __init__(self, registry: Registry, store: Store) -> None:
        self.registry, self.store = registry, store
        self._reply = "s" + store.session
        self.project_settings = ProjectSettings(store)
        self._watches: dict[str, list[_Watch]] = {}
        #: The ids of runs, by the generators of their events.
        self._followed: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        store.notifications[b"ended"] = self._ended
        store.gap_callbacks.append(self._gap)
        store.spawn(self._keep_watch)

    async def call(self, target: Target, args: Any, kwargs: Any) -> Any:
        run_id, command = self._message(target, args, kwargs, watch=True)
        return await self._outcome(run_id, command, target.definition.signature.result)

    async def send(self, target: Target, args: Any, kwargs: Any) -> str:
        run_id, command = self._message(target, args, kwargs, watch=False)
        await self._post(run_id, command)
        return run_id

    async def result(self, run_id: str, codec: Codec) -> Any:
        return await self._outcome(run_id, commands.watch(run_id, self._reply), codec)

    async def signal(self, run_id: str, name: str, plain: Any, receipt: str = "") -> None:
        payload = self.store.vault.seal(plain, f"The signal {name}")
        await self._post(run_id, commands.signal(run_id, self._reply, name, payload, receipt))

    async def cancel(self, run_id: str, force: bool) -> None:
        await self._post(run_id, commands.cancel(run_id, self._reply, force))

    async def resume(self, run_id: str, on_divergence: str, fresh: bool) -> None:
        await self._post(run_id, commands.resume(run_id, self._reply, on_divergence, fresh))

    async def steps(self, run_id: str) -> list[StepRecord]:
        return await step_records(self.store, run_id)

    async def rewind(self, run_id: str, at: int, on_divergence: str) -> None:
        run = await StoredRun.read(self.store, run_id)
        step = stopped_at(run, at, forking=False)
        head = (await go_back(self.registry, run, step, on_divergence, forking=False)).head()
        await self._post(run_id, commands.rewind(run_id, self._reply, head, run.record.mail))

    async def fork(
        self, run_id: str, at: int, result: object, id: str | None, key: str | None, policy: str
    ) -> str:
        fork = Fork(self.registry, await StoredRun.read(self.store, run_id), at, result, id, key)
        entries = await fork.entries(policy)
        async with staging.staged(self.store, fork.address, entries) as (token, summary):
            await self._post(fork.id, fork.command(self._reply, token, summary))
        return fork.id

    async def order(self, make: Callable[..., Command], subject: str, *args: Any) -> None:
        await self._post(subject, make(subject, self._reply, *args))
        await self.store.relay.flush(self.store.partition_of(subject))

    async def own_budget(self, run_id: str) -> Budget | None:
        return await own_budget(self.store, run_id)

    async def delete_run(self, run_id: str) -> None:
        async with self._deleting():
            await self._post(run_id, commands.delete_run(run_id, self._reply))

    async def delete_actor(self, address: str) -> None:
        partition = self.store.partition_of(home_of_address(address))
        command = commands.delete_actor(address, self._reply)
        async with self._deleting():
            while await commanding.execute(self.store, partition, command) == _DELETING:
                pass  # each request erases a page

    @asynccontextmanager
    async def _deleting(self) -> AsyncIterator[None]:
        async with deleting(self.store):
            yield
        for tidy in self.registry.after_delete:
            await tidy()

    async def status(self, run_id: str) -> Status:
        record = await reading.run_record(self.store, run_id, children=-1)
        if record is None:
            raise refusal(REFUSED_MISSING, run_id, b"", self.store.vault)
        return await full_status(self.store, record)

    def events(self, run_id: str, after: int | str, descendants: bool) -> AsyncIterator[Event]:
        if descendants:
            events = tree_events(self.store, None, run_id, after)
        else:
            events = run_events(self.store, run_id, after)
        self._followed[events] = run_id
        return events

    def _message(self, target: Target, args: Any, kwargs: Any, watch: bool) -> tuple[str, Command]:
        plain = target.definition.signature.dump(args, kwargs)
        run_id, vault = run_id_for(target, random_id()), self.store.vault
        return run_id, message_command(
            self.registry, vault, target, run_id, (args, kwargs), plain, self._reply, None, watch
        )

    async def _post(self, run_id: str, command: Command) -> None:
        store = self.store
        partition = store.partition_of(run_id)
        if values.is_large(store, command):
            command = await values.upload_command(store, command)
        # The server says "closing" for a second at most.
        while (reply := await commanding.execute(store, partition, command)) == b"closing":
            await asyncio.sleep(CLOSING_PAUSE_SECONDS)
        if reply.startswith(_TAKER):
            taker = reply.removeprefix(_TAKER).decode()
            await self._post(taker, (command[0], taker, *command[2:]))
        elif reply != b"ok":
            raise self._error(run_id, reply)

    async def _outcome(self, run_id: str, command: Command, codec: Codec) -> Any:
        store = self.store
        partition, patient = store.partition_of(run_id), False
        if values.is_large(store, command):
            command = await values.upload_command(store, command)
        while True:
            watch = _Watch(command, patient)
            watches = self._watches.setdefault(run_id, [])
            watches.append(watch)
            try:
                store.submit(partition, watch)
                reply = await watch
            finally:
                watches.remove(watch)
                if not watches:
                    del self._watches[run_id]
            if commanding.is_cold(reply):
                reply = await self._cold_outcome(run_id, command, reply)
            if reply != _AGAIN:
                break
            command, patient = commands.watch(run_id, self._reply), True
        if type(reply) is list and is_reference(reply[1]):
            outcome = await values.resolved(store, reply[1])
            reply = [reply[0], outcome] if outcome else await self._without_its_outcome(run_id)
        if type(reply) is list and reply[0] == _DONE:
            return codec.load(store.vault.open(reply[1]), f"the result of the run {run_id}")
        raise self._error(run_id, reply)

    async def _cold_outcome(self, run_id: str, command: Command, reply: bytes) -> Any:
        """What a watch would give, for a run that is not in Redis."""
        store = self.store
        reply = await commanding.past_history(store, store.partition_of(run_id), command, reply)
        if not commanding.is_cold(reply):
            return _AGAIN if reply == b"ok" else reply
        record = await reading.run_record(store, run_id)
        if record is None:
            return REFUSED_MISSING.encode()
        if not record.ended:
            return _AGAIN
        outcome: bytes | None = record.failure
        if record.phase == PHASE_DONE:
            outcome = await reading.payload_at(store, record.actor, record.ended)
        # Without its result, it has been deleted meanwhile.
        gone = record.phase == PHASE_DONE and not outcome
        return REFUSED_MISSING.encode() if gone else [record.phase.encode(), outcome]

    async def _without_its_outcome(self, run_id: str) -> bytes:
        """The run's outcome is a large value that is not there, most likely as it is deleted."""
        if await reading.run_record(self.store, run_id) is None:
            return REFUSED_MISSING.encode()
        raise Unreadable(
            f"The history store lacks the outcome of the run {run_id}. Restore it from a backup."
        )

    def _error(self, run_id: str, reply: Any) -> BaseException:
        status, detail = reply if type(reply) is list else reply.partition(b" ")[::2]
        return refusal(status.decode(), run_id, detail, self.store.vault)

    def _ended(self, partition: int, notification: Notification) -> None:
        # Only success is final, and only without replicas is what a notification shows already
        # durable.
        final = notification[2] == _DONE and not self.store.batcher(partition).replicas
        for watch in self._watches.get(notification[1].decode(), ()):
            watch.tell(notification[2:] if final else _AGAIN)

    def _gap(self, partition: int) -> None:
        for run_id, watches in self._watches.items():
            if self.store.partition_of(run_id) == partition:
                for watch in watches:
                    watch.tell(_AGAIN)

    async def _keep_watch(self) -> None:
        self.store.keep_running(advise_on_long_waits, self.store, self._longest_awaited)
        try:
            await asyncio.get_running_loop().create_future()  # until the store closes
        finally:
            for watches in self._watches.values():
                for watch in watches:
                    watch.failed(Unavailable("The app was closed while a result was awaited."))

    def _longest_awaited(self) -> str | None:
        followed = (run_id for events, run_id in self._followed.items() if events.ag_running)
        return next(chain(self._watches, followed), None)
