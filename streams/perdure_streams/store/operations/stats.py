"""Typed stubs of the operations that monitoring reads the server with."""

import asyncio
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from perdure_streams.history.rows import Mark
from perdure_streams.store.operations import moving
from perdure_streams.store.script import key_prefix
from perdure_streams.store.servers.connect import closing, deadline, explained, info
from perdure_streams.store.servers.topology import Node, Topology
from perdure_streams.store.store import Store

if TYPE_CHECKING:
    from perdure_streams.history.database import Database


class Backlog(NamedTuple):
    """What waits for a worker in one queue."""

    actors: int  # that have work and no worker
    age: int  # of the oldest, in milliseconds
    capped: int = 0  # more actors, which wait because their projects are at their caps


class Pending(NamedTuple):
    """The work that no worker has taken yet."""

    queues: dict[str, Backlog]
    timers: int
    overdue: int  # how late the earliest timer is, in milliseconds
    #: The projects whose records steps wait to change, and those steps.
    awaited_projects: int
    postponed: int
    #: How many messages have ever been `taken` or `rejected`, or have `interrupted` a run.
    follow_ups: Counter[str]


class Memory(NamedTuple):
    """One server's memory, in bytes."""

    used: int
    limit: int  # 0 is none
    machine: int = 0  # all that its machine has, if it says

    @property
    def share(self) -> float:
        """How much of what it may have it uses."""
        most = self.limit or self.machine
        return self.used / most if most else 0.0


class Moving(NamedTuple):
    """What waits for the history store, over all partitions."""

    #: For how many milliseconds the next thing to move has been quiet, or -1 if there is none.
    quiet_for: int
    deletes: int
    restores: int

    def late(self, hot: float) -> float:
        """For how many seconds the next thing to move has been due."""
        return max(self.quiet_for / 1000 - hot, 0.0)


async def to_move(store: Store) -> Moving:
    found = await asyncio.gather(*(moving.backlog(store, n) for n in range(store.partitions)))
    deletes, restores = sum(each.orders for each in found), sum(each.wanted for each in found)
    return Moving(max(each.quiet_for for each in found), deletes, restores)


async def ask_history(store: Store) -> str:
    """What the history store is called. Raises unless it answers, and is the app's."""

    def ask(database: "Database") -> str:
        with database.reading(Mark(0, 0)):
            return database.label

    return await store.history.call(ask)


async def pending(store: Store) -> Pending:
    """What is there for workers to take, over all partitions."""
    queues: dict[str, Backlog] = {}
    timers = overdue = projects = postponed = 0
    follow_ups = Counter(taken=0, rejected=0, interrupted=0)
    requests = (store.request(partition, "stats") for partition in range(store.partitions))
    for rows, armed, late, awaited, waiters, counts in await asyncio.gather(*requests):
        timers, overdue = timers + armed, max(overdue, late)
        projects, postponed = projects + awaited, postponed + waiters
        follow_ups.update(
            dict(zip(map(bytes.decode, counts[::2]), map(int, counts[1::2]), strict=True))
        )
        for queue, actors, age, capped in rows:
            before = queues.get(queue.decode(), Backlog(0, 0))
            queues[queue.decode()] = Backlog(
                before.actors + actors, max(before.age, age), before.capped + capped
            )
    return Pending(queues, timers, overdue, projects, postponed, follow_ups)


async def memory(store: Store) -> dict[str, Memory]:
    """The bytes of each primary that holds a partition."""
    topology = store.topology
    nodes = sorted({topology.node(key_prefix(store.app, n)) for n in range(store.partitions)})
    replies = await asyncio.gather(*(_memory(topology, node) for node in nodes))
    return dict(zip(map(str, nodes), replies, strict=True))


async def _memory(topology: Topology, node: Node) -> Memory:
    # On a connection of its own, because some services keep INFO from scripts.
    with explained(topology.label):
        async with closing(await topology.connect(node)) as connection:
            with deadline(topology.timeout, node):
                stats = await info(connection, "memory")
    names = ("used_memory", "maxmemory", "total_system_memory")
    return Memory(*(int(stats.get(name, 0)) for name in names))


async def claim_reporting(store: Store, seconds: float) -> bool:
    """Become or stay the process that reports the fleet's stats. Returns whether this one is."""
    return bool(await store.request(0, "reporter", round(seconds * 1000)))
