"""Fleet-wide locks, first come first served.

A request says which locks its block is nested in. If it has to wait, each of those learns what its
holder wants, and sends a probe along such wants. One that comes back has found a deadlock.
A cycle that also has waits for runs in it is found later, by `lock_deadlocks`.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from perdure_actors.lowlevel import answer, check_key, handler_context, run_of, system_actor, tell
from perdure_actors.public import Deadlock, handler
from perdure_supervisor.alarms import Alarmed, clock
from perdure_supervisor.sync.lock_deadlocks import LOCK, deadlocked_waiters

log = logging.getLogger("perdure")

#: It looks for a deadlock this long after the line last moved, and then at doubling intervals.
FIRST_LOOK_MS, LAST_LOOK_MS = 1000, 30 * 86_400_000
PATIENCE_MS = 10_000

#: The name of a lock, and the ticket of one who waits for it.
Want = tuple[str, str]


@system_actor(LOCK)
class LockState(Alarmed):
    """The system actor of one lock. It grants the lock in the order of the requests."""

    #: The holder's ticket, and then those of the waiters.
    tickets: dict[str, bool] = {}
    #: What the holder has waited for inside its block, by the name of the lock.
    wants: dict[str, str] = {}
    #: Since when the holder has kept others waiting, and when the line last moved.
    since: int = 0
    moved: int = 0
    warned: bool = False

    @property
    def holder(self) -> str:
        return next(iter(self.tickets), "")

    def _waits(self, ticket: str) -> bool:
        return ticket in self.tickets and ticket != self.holder

    @handler
    async def request(self, ticket: str, inside: list[str]) -> None:
        self.tickets[ticket] = True
        if ticket == self.holder:
            answer(ticket)
            return
        for name in inside:
            tell(LockState.ref(name).blocked, (self.key, ticket))
        self._note_move()

    @handler
    async def release(self, ticket: str) -> None:
        held = ticket == self.holder
        self.tickets.pop(ticket, None)
        if held:
            self.wants, self.since, self.warned = {}, 0, False
            if self.tickets:
                answer(self.holder)
        self._note_move()

    @handler
    async def blocked(self, want: Want) -> None:
        name, ticket = want
        if self.tickets and run_of(self.holder) == run_of(ticket):
            self.wants[name] = ticket
            tell(LockState.ref(name).probe, [want])

    @handler
    async def probe(self, path: list[Want]) -> None:
        """Each want is that of the holder of the lock before it. The last is for this lock."""
        if not self._waits(path[-1][1]):
            return
        for want in self.wants.items():
            if want == path[0]:
                tell(LockState.ref(want[0]).refuse, path)
            elif want not in path:
                tell(LockState.ref(want[0]).probe, [*path, want])

    @handler
    async def refuse(self, cycle: list[Want]) -> None:
        ticket = cycle[0][1]
        if self._waits(ticket):
            del self.tickets[ticket]
            waits = "; ".join(f"the run {run_of(who)} waits for {name}" for name, who in cycle)
            answer(ticket, f"Runs wait for each other's locks: {waits}. Take locks in one order.")

    def _note_move(self) -> None:
        if len(self.tickets) < 2:
            self.since = self.moved = 0
            return
        self.moved = clock()
        self.since = self.since or self.moved
        self.set_alarm(self.moved + FIRST_LOOK_MS)

    async def review(self) -> None:
        now = clock()
        if len(self.tickets) < 2:
            return
        if now - self.since >= PATIENCE_MS and not self.warned:
            self.warned = True
            log.warning(
                "The run %r has held the lock %r for over %g s, and %d wait for it.",
                run_of(self.holder), self.key, PATIENCE_MS / 1000, len(self.tickets) - 1,
            )  # fmt: skip
        # A lock that keeps changing hands is in no deadlock.
        if now - self.since >= FIRST_LOOK_MS // 2:
            await self._break_deadlock()
        if len(self.tickets) > 1 and now - self.moved < LAST_LOOK_MS:
            self.set_alarm(now + max(now - self.moved, FIRST_LOOK_MS))

    async def _break_deadlock(self) -> None:
        for ticket in await deadlocked_waiters(self.key):
            if self._waits(ticket):
                del self.tickets[ticket]
                answer(
                    ticket,
                    f"The lock {self.key} is held by the run {run_of(self.holder)}, which "
                    f"waits in turn for the run {run_of(ticket)}. Take the lock in only one "
                    "of them, or wait for the run after the block.",
                )


@dataclass
class _Block:
    """One `async with lock()` that the running code is inside of."""

    name: str
    #: A task that was started inside the block may outlast it.
    open: bool = True


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("perdure.locks", default=())


@asynccontextmanager
async def lock(name: str) -> AsyncIterator[None]:
    """Hold the lock of this name, across the fleet. It is freed however the run ends."""
    name = check_key("The name of a lock", name)
    outer = [block for block in _blocks.get() if block.open]
    inside = [block.name for block in outer]
    if name in inside:
        raise Deadlock(
            f"The lock {name} is taken again inside its own block, and would wait for itself. "
            "Take it in one place only."
        )
    line, block = LockState.ref(name), _Block(name)
    what = f"the lock {name}"
    async with handler_context(what).hold(what, line.request, line.release, inside) as deadlock:
        if deadlock:
            raise Deadlock(deadlock)
        _blocks.set((*outer, block))
        try:
            yield
        finally:
            block.open = False
