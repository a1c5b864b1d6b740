"""Finding out that a lock's holder waits, through other runs, for someone in the lock's own line.

A deadlock here is a set of runs that wait for nothing but each other and each other's locks. Only
a cancel can wake any of them, whichever branch holds the lock, so finding one is proof. Anything
else that a run may be waiting for, or any doubt, means that there is none yet.
"""

from collections.abc import Callable

from perdure_actors.lowlevel import Reader, run_of
from perdure_actors.public import PerdureError, Phase, step

LOCK = "perdure.Lock"


class _NoDeadlock(Exception):
    """Some run may yet go on."""


@step(name="perdure.knot")
async def deadlocked_waiters(name: str) -> list[str]:
    """The tickets in this lock's line that its holder cannot go on without."""
    try:
        return await _Search(Reader.of()).waiters(name)
    except (_NoDeadlock, PerdureError):  # to fail would lose the lock its next look
        return []


class _Search:
    """Follows what a lock's holder waits for, until it has seen every run that could wake it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._todo: list[str] = []
        #: For each run seen, whether it has given up a ticket. None if it waits for its turn.
        self._gave_up: dict[str, Callable[[str], bool] | None] = {}
        #: By the name of a lock: its holder's ticket, and its waiters' by their runs.
        self._lines: dict[str, tuple[str, dict[str, list[str]]]] = {}
        self._stuck: list[tuple[str, str]] = []

    async def waiters(self, name: str) -> list[str]:
        await self._line(name)
        while self._todo:
            if (run_id := self._todo.pop()) not in self._gave_up:
                self._gave_up[run_id] = await self._visit(run_id)
        for holder, _ in self._lines.values():
            gave_up = self._gave_up[run_of(holder)]
            if gave_up is None or gave_up(holder):  # its release is on the way
                raise _NoDeadlock
        return [ticket for lock, ticket in self._stuck if lock == name]

    async def _line(self, name: str) -> dict[str, list[str]]:
        if name not in self._lines:
            state = await self._reader.state(self._reader.address(LOCK, name))
            if not state.get("tickets"):
                raise _NoDeadlock
            holder, *waiters = state["tickets"]
            self._lines[name] = holder, {}
            for ticket in waiters:
                self._lines[name][1].setdefault(run_of(ticket), []).append(ticket)
            self._todo.append(run_of(holder))
        return self._lines[name][1]

    async def _visit(self, run_id: str) -> Callable[[str], bool] | None:
        record = await self._reader.run(run_id)
        if record is None or record.cancelling:
            raise _NoDeadlock
        if record.phase == Phase.QUEUED and record.active not in ("", run_id):
            self._todo.append(record.active)
            return None
        if record.phase != Phase.WAITING:
            raise _NoDeadlock
        run = await self._reader.suspended(record)
        # Most holders wait for a person or a time, which shows without a replay.
        if run is None or not any(wait.run or _lock(wait.holds) for wait in run.unanswered()):
            raise _NoDeadlock
        if not (waits := await run.waits()):
            raise _NoDeadlock
        for wait in waits:
            if wait.run:
                self._todo.append(wait.run)
            elif (name := _lock(wait.holds)) and (
                tickets := list(filter(wait.has, (await self._line(name)).get(run_id, ())))
            ):
                self._stuck.append((name, tickets[-1]))
            else:
                raise _NoDeadlock
        return run.gave_up


def _lock(actor: tuple[str, str] | None) -> str | None:
    """The name of the lock that an actor's type and key stand for, if they do."""
    return actor[1] if actor and actor[0] == LOCK else None
