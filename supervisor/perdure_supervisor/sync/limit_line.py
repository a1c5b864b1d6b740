"""Which project a limit serves next.

This is start-time fair queueing. Each project has a `used`: for how many milliseconds it has had
the whole limit, over its weight. A permit counts by the larger of its part of the rate and the time
for which it held a place. The project that has used least goes next. One that arrives starts just
below that one, so it neither waits for a backlog nor has saved anything up.

The time in a place is known only at the release, and by then long steps could have all the places.
So the places are divided by weight too. A project that has its share, rounded up, is passed over,
and the last free place goes to one that is a whole place short of its share, if there is any.
"""

from bisect import bisect_left, insort
from itertools import count
from math import inf, nextafter
from typing import NamedTuple

from pydantic import Field

from perdure_actors.lowlevel import TrackedDict
from perdure_actors.public import Actor
from perdure_supervisor.sync.limit_queue import ProjectQueue

# What any permit counts for, so that those which weigh nothing are served in turn.
LEAST_MS = 0.001
ROUNDING = 1e-9

#: A project's weight, and its cap on running slots.
Terms = tuple[float, int | None]
DEFAULT_TERMS: Terms = (1.0, None)


class LineState(Actor):
    """What is stored of a line. `Line` changes it, and keeps the indexes that make that quick."""

    #: By ticket, in order of arrival: its weight, project, priority and stage.
    waiting: TrackedDict[str, tuple[float, str, int, int]] = Field(default_factory=TrackedDict)
    #: By holder: its project, since when it has a place of its own (or 0), and what it has paid.
    granted: TrackedDict[str, tuple[str, int, float]] = Field(default_factory=TrackedDict)
    #: By project: its weight, cap, `used` and `ProjectQueue.passed`.
    shares: TrackedDict[str, tuple[float, int | None, float, int]] = Field(
        default_factory=TrackedDict
    )
    #: The least that a project with a waiter had used at the last grant.
    level: float = 0.0
    #: Since when projects have been competing, if they are. Until then a place was anybody's.
    contested: int = 0

    @property
    def line(self) -> "Line":
        line: Line | None = self.waiting.derived
        if line is None:
            line = self.waiting.derived = Line(self)
        return line


class _Rank(NamedTuple):
    """A project's item in a sorted list."""

    value: float
    number: int
    share: "_Share"


class _Share:
    """One project at this limit."""

    def __init__(self, project: str, weight: float, used: float, passed: int) -> None:
        self.project, self.weight, self.used = project, weight, used
        self.queue = ProjectQueue(passed)
        #: How many places it has.
        self.held = 0
        #: Its items in the lists of the line: two while it is ready, one while it is idle.
        self.ranks: tuple[_Rank, ...] = ()


class Line:
    """No change takes longer for more waiters."""

    def __init__(self, state: LineState) -> None:
        self._state, self._numbers = state, count()
        self._shares: dict[str, _Share] = {}
        #: The projects that are ready, by `used` and by how many places one more would give them.
        self._by_use: list[_Rank] = []
        self._by_places: list[_Rank] = []
        #: The sums of their weights and of their places.
        self._weight, self._held = 0.0, 0
        #: The idle projects that are remembered until the others have used as much.
        self._idle: list[_Rank] = []
        for project, (weight, cap, used, passed) in state.shares.items():
            self._shares[project] = _Share(project, weight, used, passed)
            self._shares[project].queue.set_cap(cap)
        for ticket, (project, since, _) in state.granted.items():
            self._shares[project].queue.count_run(ticket, 1)
            self._shares[project].held += bool(since)
        for ticket, (_, project, priority, stage) in state.waiting.items():
            self._shares[project].queue.add(ticket, priority, stage)
        for share in self._shares.values():
            self._rank(share)

    def join(
        self, ticket: str, weight: float, project: str, priority: int, stage: int, terms: Terms
    ) -> None:
        self._state.waiting[ticket] = (weight, project, priority, stage)
        share = self._shares.get(project)
        if share is None:
            share = self._shares[project] = _Share(project, terms[0], -inf, 0)
        queue = share.queue
        if queue.cap is None and queue.is_ready and terms == (share.weight, None):
            queue.add(ticket, priority, stage)  # which leaves the project where it is
            return
        self._unrank(share)
        share.weight = terms[0]
        queue.set_cap(terms[1])
        queue.add(ticket, priority, stage)
        self._store(share)

    def set_terms(self, project: str, terms: Terms) -> None:
        if share := self._shares.get(project):
            self._unrank(share)
            share.weight = terms[0]
            share.queue.set_cap(terms[1])
            self._store(share)

    def first(self, free: int | None) -> str | None:
        """The waiter that is next, given the number of free places if those are limited."""
        by_use = self._by_use
        if len(by_use) > 1 and free:
            due = (free + self._held) / self._weight  # in places for each unit of weight
            one_is_short = free == 1 and self._by_places[0].value <= due * (1 + ROUNDING)
            for _, _, share in by_use:
                if (
                    (share.held + 1) / share.weight <= due * (1 + ROUNDING)
                    if one_is_short
                    else share.held / share.weight < due * (1 - ROUNDING)
                ):
                    return share.queue.first()
        return by_use[0].share.queue.first() if by_use else None

    def grant(self, ticket: str, since: int, paid: float) -> Terms:
        """Make a waiter a holder. Returns the terms under which its project is served."""
        state = self._state
        _, project, priority, stage = state.waiting.pop(ticket)
        share, paid = self._shares[project], max(paid, LEAST_MS)
        if self._by_use:
            state.level = max(state.level, self._by_use[0].value)
        state.granted[ticket] = (project, since, paid)
        self._unrank(share)
        share.queue.remove(ticket, priority, stage, served=True)
        share.held += bool(since)
        share.used += paid / share.weight
        self._store(share)
        return share.weight, share.queue.cap

    def leave(self, ticket: str, now: int, concurrency: int | None) -> None:
        """For a waiter, a holder, or a ticket that is neither."""
        state = self._state
        if ticket in state.granted:
            project, since, paid = state.granted.pop(ticket)
            self._unrank(share := self._shares[project])
            share.queue.count_run(ticket, -1)
            share.held -= bool(since)
            if since and concurrency and state.contested:
                held_for = (now - max(since, state.contested)) / concurrency
                share.used += max(held_for - paid, 0.0) / share.weight
            self._store(share)
        elif ticket in state.waiting:
            _, project, priority, stage = state.waiting.pop(ticket)
            self._unrank(share := self._shares[project])
            share.queue.remove(ticket, priority, stage, served=False)
            self._store(share)

    def tidy(self, now: int) -> None:
        """Call this once all who can be served have been."""
        state, idle = self._state, self._idle
        even = len(idle) if not state.waiting else bisect_left(idle, (state.level, inf))
        for _, _, share in idle[:even]:
            del self._shares[share.project], state.shares[share.project]
        del idle[:even]
        if not self._shares:
            state.level = 0.0
        state.contested = (state.contested or now) if state.waiting and len(self._shares) > 1 else 0

    def _store(self, share: _Share) -> None:
        self._rank(share)
        queue = share.queue
        self._state.shares[share.project] = (share.weight, queue.cap, share.used, queue.passed)

    def _rank(self, share: _Share) -> None:
        if share.queue.is_ready:
            share.used = max(share.used, nextafter(self._state.level, -inf))
            number = next(self._numbers)
            share.ranks = by_use, by_places = (
                _Rank(share.used, number, share),
                _Rank((share.held + 1) / share.weight, number, share),
            )
            insort(self._by_use, by_use)
            insort(self._by_places, by_places)
            self._weight += share.weight
            self._held += share.held
        elif share.queue.is_idle:
            share.ranks = (_Rank(share.used, next(self._numbers), share),)
            insort(self._idle, share.ranks[0])

    def _unrank(self, share: _Share) -> None:
        """Before any change of a share. `_store` ends the change."""
        ranks, share.ranks = share.ranks, ()
        if len(ranks) == 1:
            del self._idle[bisect_left(self._idle, ranks[0])]
        elif ranks:
            del self._by_use[bisect_left(self._by_use, ranks[0])]
            del self._by_places[bisect_left(self._by_places, ranks[1])]
            self._weight = self._weight - share.weight if self._by_use else 0.0
            self._held -= share.held
