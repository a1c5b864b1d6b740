"""The order of one project's waiters at a limit."""

from bisect import bisect_left, insort
from collections import OrderedDict
from typing import Final

from perdure_actors.lowlevel import run_of

#: How far a waiter's run has come: a root that has passed no step, any other, or one that is
#: running the step in which the waiter is nested.
NEW: Final = 0
STARTED: Final = 1
NESTED: Final = 2

# While both wait, one permit in this many goes to a new root.
NEW_SHARE = 16

# A plain dict gets slow at finding its first key once many have been removed.
_Tickets = OrderedDict[str, None]


class ProjectQueue:
    """Higher priority first, and then started work before new roots, each in order of arrival.

    With a `cap` on its running slots, that many of the project's runs may have permits at once.
    """

    def __init__(self, passed: int) -> None:
        #: How many permits have gone past a new root since the last one had its turn.
        self.passed = passed
        self.cap: int | None = None
        self._priorities: list[int] = []
        #: By priority: the new roots, and the others.
        self._levels: dict[int, tuple[_Tickets, _Tickets]] = {}
        #: The runs that count against the cap, with their permits and their nested waiters.
        self._running: dict[str, int] = {}
        #: Only with a cap: each run's priority and waiters, and the running runs among those.
        self._by_run: dict[str, tuple[int, _Tickets]] = {}
        self._wanting_more: dict[str, int] = {}

    @property
    def is_idle(self) -> bool:
        return not self._levels and not self._running

    @property
    def is_ready(self) -> bool:
        """Whether it has a waiter that may be served."""
        return bool(self._wanting_more if self._at_cap else self._levels)

    @property
    def _at_cap(self) -> bool:
        return self.cap is not None and len(self._running) >= self.cap

    def first(self) -> str:
        """The waiter to serve, of a queue that is ready."""
        if self._at_cap:
            run = max(self._wanting_more, key=self._wanting_more.__getitem__)
            return next(iter(self._by_run[run][1]))
        new, started = self._levels[self._priorities[-1]]
        return next(iter(new if new and (not started or self.passed >= NEW_SHARE - 1) else started))

    def set_cap(self, cap: int | None) -> None:
        had_one, self.cap = self.cap is not None, cap
        if cap is None:
            self._by_run, self._wanting_more = {}, {}
        elif not had_one:
            for priority, (new, started) in self._levels.items():
                for ticket in (*new, *started):
                    self._file_by_run(ticket, priority)

    def add(self, ticket: str, priority: int, stage: int) -> None:
        if priority not in self._levels:
            self._levels[priority] = OrderedDict(), OrderedDict()
            insort(self._priorities, priority)
        self._levels[priority][stage != NEW][ticket] = None
        if self.cap is not None:
            self._file_by_run(ticket, priority)
        if stage == NESTED:
            self.count_run(ticket, 1)

    def _file_by_run(self, ticket: str, priority: int) -> None:
        run = run_of(ticket)
        self._by_run.setdefault(run, (priority, OrderedDict()))[1][ticket] = None
        self._review(run)

    def remove(self, ticket: str, priority: int, stage: int, served: bool) -> None:
        new, started = level = self._levels[priority]
        del level[stage != NEW][ticket]
        if served and (new or stage == NEW):
            self.passed = 0 if stage == NEW else self.passed + 1
        if not new and not started:
            del self._levels[priority], self._priorities[bisect_left(self._priorities, priority)]
        if self.cap is not None:
            run = run_of(ticket)
            del self._by_run[run][1][ticket]
            if not self._by_run[run][1]:
                del self._by_run[run]
            self._review(run)
        if change := served - (stage == NESTED):
            self.count_run(ticket, change)

    def count_run(self, ticket: str, change: int) -> None:
        """The ticket's run has one reason more, or less, to count against the cap."""
        run, running = run_of(ticket), self._running
        running[run] = running.get(run, 0) + change
        if not running[run]:
            running.pop(run)
        if self.cap is not None:
            self._review(run)

    def _review(self, run: str) -> None:
        if run in self._running and run in self._by_run:
            self._wanting_more[run] = self._by_run[run][0]
        else:
            self._wanting_more.pop(run, None)
