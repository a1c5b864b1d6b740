"""Finding work: one poll of a partition fires its timers and claims its ready actors."""

import asyncio
import math

from perdure_actors.model.side_queues import Resting
from perdure_actors.worker.backlogs import Backlogs
from perdure_actors.worker.committer import Committer
from perdure_actors.worker.handoffs import Handoffs
from perdure_actors.worker.interfaces import Host
from perdure_streams.errors import PerdureError
from perdure_streams.process import clock
from perdure_streams.store.operations import fleet
from perdure_streams.store.store import Notification

# Notifications prompt polls. These are for the notifications that are missed.
POLL_SECONDS = 1.0
CLAIM_MOST, SERVICE_ROOM = 128, 32


class Poller:
    """Decides when to poll each partition, and activates the actors that it is given."""

    def __init__(self, worker: Host) -> None:
        self._worker = worker
        #: Partitions that may have ready actors, the longest neglected first, each with the rank
        #: of the first queue that may.
        self._ready = dict.fromkeys(range(worker.store.partitions), 0)
        self._due: set[int] = set()
        #: For each poll in flight, in order: the actors that notifications spoke of before its
        #: answer came. None stands for all.
        self._polling: dict[int, list[set[str | None]]] = {}
        self._timers: dict[int, tuple[int, asyncio.TimerHandle]] = {}
        self._scheduled = False
        self.backlogs = Backlogs()
        self._waiting = self.backlogs.waiting
        #: Partitions that may have actors in line that have been granted a permit.
        self._permits: set[int] = set()
        #: What it polls, in this order. The first is the service queue.
        self.queues = list(worker.queues)
        self._side_queues: list[Resting] = []
        self._rank()
        worker.store.notifications[b"ready"] = self._hear_ready
        worker.store.notifications[b"due"] = lambda partition, notification: self._set_timer(
            partition, notification[1]
        )
        worker.store.notifications[b"lease"] = self._hear_lease
        worker.store.notifications[b"permit"] = self._hear_permit
        self.handoffs = Handoffs(worker.store.partitions, self.queues)

    @property
    def idle(self) -> bool:
        return not self._polling

    async def run(self) -> None:
        partitions = self._worker.store.partitions
        try:
            while True:
                for partition in range(partitions):
                    self.look(partition)
                    await asyncio.sleep(POLL_SECONDS * min(partitions, 4) / partitions)
        finally:
            for _, timer in self._timers.values():
                timer.cancel()

    def look(self, partition: int) -> None:
        self._ready[partition] = 0
        self._permits.add(partition)
        self._fall_due(partition)

    def missed(self, partition: int, address: str | None) -> None:
        """A notification came for an actor that is not here, or any may have been lost."""
        for addresses in self._polling.get(partition, ()):
            addresses.add(address)

    def consider(self) -> None:
        if not self._scheduled and (self._ready or self._due or self._may_borrow):
            self._scheduled = True
            self._worker.loop.call_soon(self._dispatch)

    @property
    def _may_borrow(self) -> bool:
        return bool(self._permits) and self._worker.slots.has_one_to_lend

    def offer(self, committer: Committer, freed: int) -> None:
        """Leave an offer with the next commit, if freeing so many slots makes the worker idle."""
        worker = self._worker
        idle = worker.slots.free + freed == worker.slots.size and not self._ready
        # With replicas, a notification may show a lease that is not durable yet.
        if idle and not (worker.draining or committer.batcher.replicas or committer.is_bulky):
            self.handoffs.make(committer.batcher.partition, committer.commit)

    def claim_children(self, committer: Committer) -> None:
        """Poll right behind the commit that is about to be sent, which saves its tasks a call.

        Where other work waits, they take their turn. The room for one more shows that none is left.
        """
        partition, slots = committer.batcher.partition, self._worker.slots
        room = min(committer.commit.children + 1, slots.room, CLAIM_MOST)
        if room and not (self._ready or self._worker.draining):
            self._start(partition, room, len(self.queues), room)

    def _hear_lease(self, partition: int, notification: Notification) -> None:
        worker, lease = self._worker, fleet.Lease.of(notification[2])
        if notification[1] != self.handoffs.numbers[partition]:
            return
        # A notification may overtake the replies about earlier leases. The reply to a poll cannot.
        early = partition in self._polling or lease.address in worker.activations
        if early or worker.store.batcher(partition).replicas:
            self._fall_due(partition)
        else:
            worker.activate(
                partition, lease, self.handoffs.close(partition), False
            ).keep_if_admitted()

    def _hear_ready(self, partition: int, notification: Notification) -> None:
        if (rank := self._ranks.get(notification[1])) is not None:
            self._mark(partition, rank)
            if rank and (waiting := fleet.Waiting.of(notification[2:])):
                self._note_waiting(partition, waiting)
            self.consider()
        else:
            self.learn_of(notification[1].decode())

    def _note_waiting(self, partition: int, arrived: fleet.Waiting) -> None:
        before = self._waiting.get(partition)
        merged = (before or arrived).beside(arrived)
        self._waiting[partition] = merged
        if before != merged:
            self._worker.slots.wake_line()
            if before is not None:  # something new behind a backlog should not wait for a round
                self._ready = {partition: self._ready[partition], **self._ready}

    def _hear_permit(self, partition: int, notification: Notification) -> None:
        self._permits.add(partition)
        self.consider()

    def learn_of(self, queue: str) -> None:
        """Serve this queue from now on, if runs rest in it whose code this worker has."""
        worker, resting = self._worker, Resting.of(queue)
        if resting is None or queue in self.queues or resting.home not in worker.queues:
            return
        if resting.can_go_on(worker.registry):
            self._side_queues.append(resting)
            self.choose_queues()

    def serve(self, queue: str) -> None:
        """Serve one more ordinary queue."""
        self._worker.queues.append(queue)
        self.choose_queues()

    def choose_queues(self) -> None:
        """Of a queue that a newer version serves, it polls only the side queues."""
        worker = self._worker
        self.queues.clear()
        for home in worker.queues:
            self.queues += (side.queue for side in self._side_queues if side.home == home)
            self.queues += [] if home in worker.outdated else [home]
        self._rank()
        for partition in range(worker.store.partitions):
            self.look(partition)

    def _rank(self) -> None:
        self._ranks = {queue.encode(): rank for rank, queue in enumerate(self.queues)}

    def _mark(self, partition: int, rank: int) -> None:
        self._ready[partition] = min(rank, self._ready.get(partition, rank))

    def _set_timer(self, partition: int, due: int) -> None:
        current = self._timers.get(partition)
        if current is not None:
            if current[0] <= due:
                return
            current[1].cancel()
        delay = min(max(due - self._worker.store.batcher(partition).now(), 0) / 1000, 3600)
        self._timers[partition] = (due, self._worker.loop.call_later(delay, self._ring, partition))

    def _ring(self, partition: int) -> None:
        del self._timers[partition]
        self.look(partition)

    def _fall_due(self, partition: int) -> None:
        self._due.add(partition)
        self.consider()

    def _dispatch(self) -> None:
        self._scheduled = False
        worker = self._worker
        # A worker that is draining claims nothing, but still asks what its offer has brought.
        ready = [] if worker.draining else [p for p in self._ready if p not in self._polling]
        if len(self._waiting) > 1 and worker.slots.room:
            self._even_out(ready)
        ready.sort(key=self._ready.__getitem__)
        share = min(max(worker.slots.room // max(len(ready), 1), 1), CLAIM_MOST)
        for at, partition in enumerate(ready):
            if room := min(share, worker.slots.room):
                del self._ready[partition]
                # Later queues wait while a partition that gets no poll now may have an earlier one.
                unserved = at + -(-worker.slots.room // share)
                depth = (
                    self._ready[ready[unserved]] + 1 if unserved < len(ready) else len(self.queues)
                )
                self._start(partition, room, depth, reserved=room)
        # There is no room for the rest. But system actors need none, and a permit may borrow some.
        for partition in ready:
            if self._ready.get(partition) == 0:
                self._ready[partition] = 1  # which keeps its place in the round
                self._start(partition, SERVICE_ROOM, 1, reserved=0)
        due = self._due | self._permits if self._may_borrow and not worker.draining else self._due
        for partition in due - self._polling.keys():
            self._start(partition, 0, 0, reserved=0)

    def _even_out(self, ready: list[int]) -> None:
        """Put the partitions in order of urgency, and poll one first for a project that is owed."""
        worker, urgency = self._worker, self.backlogs.urgency()
        # One that nothing is known of may have anything.
        ready.sort(key=lambda partition: -urgency.get(partition, math.inf))
        holders = (each.project for each in worker.activations.values() if each.takes_a_slot)
        if owed := self.backlogs.owed(holders, worker.slots.size):
            project, room = owed[0], min(owed[1], worker.slots.room, CLAIM_MOST)
            for partition in [each for each in ready if self.backlogs.has(each, project)][:1]:
                ready.remove(partition)
                del self._ready[partition]
                self._start(partition, room, len(self.queues), room, project)

    def _start(
        self, partition: int, room: int, depth: int, reserved: int, owed: str | None = None
    ) -> None:
        self._due.discard(partition)
        self._polling.setdefault(partition, []).append(set())
        self._worker.slots.free -= reserved
        self._worker.store.spawn(self._poll, partition, room, depth, reserved, owed)

    async def _poll(
        self, partition: int, room: int, depth: int, reserved: int, owed: str | None
    ) -> None:
        """Claim up to `room` actors from the first `depth` queues."""
        worker, asked, offer = self._worker, clock.uptime(), self.handoffs.numbers[partition]
        depth = min(depth, len(self.queues))
        lenders, known = None, self._waiting.get(partition)
        if partition in self._permits and self._may_borrow and not worker.draining:
            self._permits.remove(partition)
            lenders = dict(worker.slots.lenders)
        try:
            polled = await fleet.poll(
                worker.store, partition, offer, room, self.queues, depth, lenders, owed
            )
        except PerdureError as error:
            worker.complain(f"Cannot look for work: {error}")
            polled = fleet.Polled([])
        missed = self._polling[partition].pop(0)
        if not self._polling[partition]:
            del self._polling[partition]
        worker.slots.free += reserved
        if polled.handed is not None and offer == self.handoffs.numbers[partition]:
            self.handoffs.close(partition)
            for lease in polled.handed:
                worker.activate(partition, lease, asked, True).keep_if_admitted()
        for lease in polled.leases:
            worker.activate(partition, lease, asked, None in missed or lease.address in missed)
        if lenders and polled.leases:
            self._permits.add(partition)
        is_whole = polled.queue or depth == len(self.queues)
        if is_whole and self._waiting.get(partition) is known:  # or there has been news since
            self._waiting.pop(partition, None)
        if polled.queue:
            self._mark(partition, self._ranks.get(polled.queue, 0))
            if polled.waiting:
                news = self._waiting.get(partition, polled.waiting)
                self._waiting[partition] = polled.waiting.beside(news)
                if known is None or polled.waiting[:2] != known[:2]:
                    worker.slots.wake_line()
        elif 0 < depth < len(self.queues):
            self._mark(partition, depth)
        if polled.next_timer is not None:
            self._set_timer(partition, polled.next_timer)
        if polled.timer_lag is not None:
            worker.call_hooks(worker.hooks.fired, polled.timer_lag / 1000)
        worker.slots.give_back(0)
        self.consider()
