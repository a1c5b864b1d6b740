"""Reminders: named values, each of which has a system actor called when it is due.

One costs no worker anything until then, and reading or changing one needs none. A change holds
only if nobody else has made one since it was read, and the runs that it starts are part of it.
"""

import asyncio
from typing import Any

from perdure_actors.api.later_calls import StoredCall
from perdure_actors.client.client import Client
from perdure_actors.model.definitions import Target
from perdure_actors.model.messages import message_command, refusal, run_id_for
from perdure_streams.errors import LimitExceeded
from perdure_streams.protocol import commands, constants
from perdure_streams.protocol.commands import Command
from perdure_streams.protocol.ids import random_id
from perdure_streams.protocol.limits import REMINDER_BYTES
from perdure_streams.store.operations import reminders

PAGE = 256


class Reminder:
    """One reading of a reminder, and what is to be done along with the next write.

    A reminder is a sealed value that has a system actor called when it is due. `app.schedules()`
    reads every reminder as a schedule, so store no others.
    """

    def __init__(self, client: Client, id: str, found: reminders.Found) -> None:
        self._client, self._version = client, found.version
        self._posts: list[Command] = []
        self.id = id
        #: When it was read, in milliseconds on the server's clock.
        self.now = found.now
        #: Plain data, or None if there is no such reminder.
        self.state: Any = client.store.vault.open(found.state) if found.state else None

    def start(self, call: StoredCall, id: str, label: int | str | None = None) -> str:
        """As `StoredCall.tell`. The run has no parent."""
        target = call.numbered(id, self._client.registry, label)
        self._posts.append(self._message(target, "", call.arguments))
        return run_id_for(target, "")

    def cancel(self, run_id: str) -> None:
        """Cancel a run, as part of the next write."""
        self._posts.append(commands.cancel(run_id, commands.NO_REPLY, False))

    def ring_after(self, run_id: str) -> None:
        """Have the reminder ring when this run has ended, too."""
        self._posts.append(commands.ring_after(run_id, self.id))

    async def write(
        self, state: Any, due: int | None, ring: Target, project: str | None, what: str
    ) -> bool:
        """Returns False, having done nothing, if the reminder has changed since it was read.

        From `due` on, the handler `ring` is called with no arguments each minute, until there is
        another write. Its actor is deleted with the reminder. The `project` must not change.
        Errors name `what`.
        """
        store, version = self._client.store, random_id()
        sealed = store.vault.seal(state, what, REMINDER_BYTES)
        row = reminders.Row(version, project, due, sealed, self._message(ring, version))
        status = await reminders.put(store, self.id, self._version, row, self._posts)
        if status == constants.REFUSED_FULL:
            raise LimitExceeded(
                f"{what} was not stored, as the server's memory is full. Raise maxmemory, set "
                "retention=, or delete finished runs."
            )
        if status == constants.REFUSED_ERASING:
            raise refusal(status, self.id, (project or "").encode(), store.vault)
        if self._posts:
            await self.delivered()
        return status == "ok"

    async def delivered(self) -> None:
        """Wait until what has been written so far has reached runs in other partitions."""
        store = self._client.store
        if store.partitions > 1:
            await store.relay.flush(store.partition_of(self.id))

    def _message(self, target: Target, unique: str, *args: object) -> Command:
        registry, vault = self._client.registry, self._client.store.vault
        plain, run_id = target.definition.signature.dump(args, {}), run_id_for(target, unique)
        return message_command(
            registry, vault, target, run_id, (args, {}), plain, commands.NO_REPLY
        )


class Reminders:
    """Those of one app. `Reader.reminders` gives this."""

    def __init__(self, client: Client) -> None:
        self._client, self._store = client, client.store

    async def read(self, id: str) -> Reminder:
        return Reminder(self._client, id, await reminders.read(self._store, id))

    async def delete(self, id: str) -> bool:
        """Returns whether there was one."""
        found = await reminders.delete(self._store, id)
        await self._store.relay.emptied()
        return found

    async def states(self, project: str | None, after: str, limit: int | None) -> list[Any]:
        """In the order of their ids: those that follow `after`, of one project or of all."""
        found: list[Any] = []
        while count := PAGE if limit is None else min(limit - len(found), PAGE):
            ids = await reminders.ids(self._store, project, after, count)
            page = await asyncio.gather(*map(self.read, ids))
            found += (each.state for each in page if each.state is not None)
            if len(ids) < count:
                break
            after = ids[-1]
        return found

    async def count(self) -> tuple[int, int]:
        """How many there are, and how many of those have no due time."""
        return await reminders.count(self._store)
