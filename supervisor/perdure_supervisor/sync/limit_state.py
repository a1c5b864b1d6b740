"""The system actor that grants the permits of a limit, in the order that limit_line.py gives.

A grant may be used late: its run may have to wait for a slot, a thread or a worker. So its weight
counts against the rate from the grant until one period after the step is *known* to have started.
That covers the real start, whenever it was, and so no window of real starts exceeds the rate.
A grant that is known to have gone unused stops counting at once.

A step that is awaited inside others says which permits those hold. If one is for the same limit,
the step borrows its place, and takes over as much of its weight as still counts.

Such a step may have to wait, and so close a cycle. A probe then goes from its limit to those that
the waiters hold, and on from there, and collects their lines. If they show a deadlock, it goes
round again to confirm that nobody has left meanwhile, and the oldest waiter is refused.
"""

import math
from typing import Any

from pydantic import Field

from perdure_actors.lowlevel import (
    Bundling,
    TrackedDict,
    answer,
    answer_all,
    bundled,
    handler_context,
    system_actor,
    tell,
)
from perdure_actors.public import handler
from perdure_supervisor.alarms import Alarmed, clock
from perdure_supervisor.sync.limit_deadlocks import FullLimit, Permit, Waiter, deadlocked, describe
from perdure_supervisor.sync.limit_line import DEFAULT_TERMS, LineState, Terms
from perdure_supervisor.sync.limit_queue import STARTED

# Starts are kept in this many buckets a period, which bounds the state whatever the rate. Rounding
# up to a bucket costs at most a hundredth of the rate.
BUCKETS = 100
# One probe serves for all the nested steps that join the line in this time.
PROBE_MS = 100
#: The answer to a request for which the line has no room. A deadlock's is its description. A
#: grant's is the terms under which the project is served, or None for the default ones.
CROWDED = False


@system_actor("perdure.Limit", version=2)
class LimitState(LineState, Bundling, Alarmed):
    """The system actor of one limit, or of one key of a limit. An idle one is not stored."""

    # As the latest request gave them, so that a deploy changes them.
    concurrency: int | None = None
    rate: float | None = None
    per: int = 0
    #: Weights by ticket. A holder's is 0 once it has moved to `spent`.
    holders: TrackedDict[str, float] = Field(default_factory=TrackedDict)
    #: Weights by the time at which they stop counting.
    spent: TrackedDict[int, float] = Field(default_factory=TrackedDict)
    #: By holder, where in `spent` its weight is, and how much of it no nested step has taken over.
    paid: TrackedDict[str, tuple[int, float]] = Field(default_factory=TrackedDict)
    #: For each waiter that is nested in limited steps, when it asked and the permits of those.
    nested: TrackedDict[str, tuple[int, tuple[Permit, ...]]] = Field(default_factory=TrackedDict)
    #: By holder, the nested step that is using its place.
    lent: dict[str, str] = {}
    #: When the next probe is due, if one is.
    probe_at: int = 0

    @classmethod
    def migrate(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Version 1 knew no projects, so its waiters and holders count as having none."""
        waiting, holders = state.get("waiting", {}), state.get("holders", {})
        nested = state.get("nested", {})
        return state | {
            "waiting": {ticket: (weight, "", 0, STARTED) for ticket, weight in waiting.items()},
            "granted": dict.fromkeys(holders, ("", 0, 0.0)),
            "shares": {"": (*DEFAULT_TERMS, 0.0, 0)},
            "nested": {ticket: (at, tuple(inside)) for ticket, (at, inside) in nested.items()},
        }

    @bundled
    def request(
        self,
        ticket: str,
        weight: float,
        concurrency: int | None,
        rate: float | None,
        per: int,
        inside: list[Permit] | None = None,
        project: str = "",
        priority: int = 0,
        stage: int = STARTED,
        project_weight: float = 1.0,
        project_cap: int | None = None,
    ) -> None:
        if ticket in self.waiting or ticket in self.holders:
            return
        # A state that grew too large to store would lose whole bundles, with their releases.
        stored = self.waiting.size + self.granted.size + self.nested.size
        if stored > handler_context("A limit").info.vault.state_limit // 3:
            answer(ticket, CROWDED)
            return
        if (concurrency, rate, per) != (self.concurrency, self.rate, self.per):
            self._change_to(concurrency, rate, per)
        self.line.join(ticket, weight, project, priority, stage, (project_weight, project_cap))
        if inside:
            self.nested[ticket] = (clock(), tuple(inside))
        if self.nested:
            self._plan_probe()

    def _change_to(self, concurrency: int | None, rate: float | None, per: int) -> None:
        shortened = per < self.per
        self.concurrency, self.rate, self.per = concurrency, rate, per
        if shortened:  # or what was spent would hold up the line for the old period
            spent = math.fsum(self.spent.values())
            self.spent.clear()
            self.paid.clear()
            self._spend(spent)

    @bundled
    def set_terms(self, project: str, weight: float, cap: int | None) -> None:
        self.line.set_terms(project, (weight, cap))

    @bundled
    def started(self, ticket: str) -> None:
        if weight := self.holders.get(ticket):
            self.paid[ticket] = (self._spend(weight), weight)
            self.holders[ticket] = 0.0

    @bundled
    def unused(self, ticket: str) -> None:
        """Comes just before a release. One alone may be a dead worker's, whose step did start."""
        if ticket in self.holders:
            self.holders[ticket] = 0.0

    @bundled
    def release(self, ticket: str) -> None:
        self.line.leave(ticket, clock(), self.concurrency)
        self.nested.pop(ticket, None)
        self.paid.pop(ticket, None)
        if self.lent:
            # A borrower that outlasts this holder keeps the place. Else it goes back to its lender.
            heir = self.lent.pop(ticket, None)
            if lender := next((who for who, to in self.lent.items() if to == ticket), None):
                del self.lent[lender]
                if heir:
                    self.lent[lender] = heir
        if weight := self.holders.pop(ticket, 0.0):
            self._spend(weight)

    async def after_bundle(self) -> None:
        await self.review()

    def _spend(self, weight: float) -> int:
        """Count a weight for one period from now. Returns when that ends."""
        bucket = max(self.per // BUCKETS, 1)
        expiry = ((clock() + self.per) // bucket + 1) * bucket
        if weight:
            self.spent[expiry] = self.spent.get(expiry, 0.0) + weight
        return expiry

    async def review(self) -> None:
        now, spent = clock(), self.spent
        while spent and (first := next(iter(spent))) <= now:
            del spent[first]
        if self.waiting:
            self._grant(now)
        self.line.tidy(now)
        if self.probe_at and not (self.nested and self._full):
            self.probe_at = 0
        if self.probe_at > now:
            self.set_alarm(self.probe_at)
        elif self.probe_at:
            self.probe_at = 0
            self._probe({})
        if not self.waiting and not self.holders:
            self._go_idle()

    def _go_idle(self) -> None:
        """Return to the defaults once no weight counts any more, so that nothing stays stored."""
        if self.spent:
            self.set_alarm(max(self.spent))
        else:
            self.concurrency, self.rate, self.per = None, None, 0

    def _grant(self, now: int) -> None:
        """Serve the line in order. Only a borrower passes those that lack a place or the rate."""
        line, waiting, holders = self.line, self.waiting, self.holders
        load, short_of_rate = math.fsum([*self.spent.values(), *holders.values()]), False
        ms_per_weight = self.per / self.rate if self.rate else 0.0
        served: dict[Terms, list[str]] = {}

        def serve(ticket: str, outer: str) -> bool:
            nonlocal load, short_of_rate
            weight = waiting[ticket][0]
            credit = min(weight, self._credit(outer)) if outer else 0.0
            if not outer or credit < weight:
                short_of_rate = short_of_rate or not self._fits(weight, load - credit)
                if short_of_rate:
                    return False
            if borrows := bool(outer) and outer not in self.lent:
                self.lent[outer] = ticket
            if credit:
                self._take_over(outer, credit)
            self.nested.pop(ticket, None)
            holders[ticket], load = weight, load + weight - credit
            terms = line.grant(ticket, 0 if borrows else now, (weight - credit) * ms_per_weight)
            served.setdefault(terms, []).append(ticket)
            return True

        while (free := self._free) != 0 and (ticket := line.first(free)):
            if not serve(ticket, self._outer(ticket)):
                break
        for ticket in list(self.nested):
            if (outer := self._outer(ticket)) and (outer not in self.lent or not self._full):
                serve(ticket, outer)
        if short_of_rate and self.spent:
            self.set_alarm(next(iter(self.spent)))
        for terms, tickets in served.items():
            answer_all(tickets, None if terms == DEFAULT_TERMS else list(terms))

    @property
    def _free(self) -> int | None:
        """How many places are free, if they are limited."""
        if self.concurrency is None:
            return None
        return max(self.concurrency - len(self.holders) + len(self.lent), 0)

    @property
    def _full(self) -> bool:
        return self._free == 0

    def _fits(self, weight: float, load: float) -> bool:
        # A weight that a lowered rate no longer fits goes alone, or it would block the line.
        return self.rate is None or not load or load + weight <= self.rate * (1 + 1e-12)

    def _outer(self, ticket: str) -> str:
        """The nearest holder of this limit that a waiter is nested in, if there is one."""
        if ticket not in self.nested:
            return ""
        _, inside = self.nested[ticket]
        return next((outer for _, outer in reversed(inside) if outer in self.holders), "")

    def _credit(self, holder: str) -> float:
        """How much of a holder's weight still counts against the rate."""
        expiry, weight = self.paid.get(holder, (0, 0.0))
        return weight if expiry in self.spent else self.holders.get(holder, 0.0)

    def _take_over(self, holder: str, weight: float) -> None:
        if holder in self.paid:
            expiry, left = self.paid[holder]
            self.paid[holder] = (expiry, left - weight)
            self.spent[expiry] -= weight
        else:
            self.holders[holder] -= weight

    # Deadlocks.

    def _plan_probe(self) -> None:
        """`review` must follow, which sets the alarm unless nobody is left who could be stuck."""
        self.probe_at = self.probe_at or clock() + PROBE_MS

    def _as_probed(self) -> FullLimit:
        waiters = []
        for ticket, (since, inside) in self.nested.items() if self._full else ():
            outer = self._outer(ticket)
            if not outer or outer in self.lent:  # or else it has a place, and waits for the rate
                waiters.append(Waiter(ticket, since, list(inside), self.lent.get(outer, "")))
        borrowers = set(self.lent.values())
        owners = [holder for holder in self.holders if holder not in borrowers] if waiters else []
        return FullLimit(self.concurrency or 0, owners, waiters)

    @handler
    async def probe(self, lines: dict[str, FullLimit]) -> None:
        self._probe(lines)

    def _probe(self, lines: dict[str, FullLimit]) -> None:
        lines = {**lines, self.key: self._as_probed()}
        held = {name for line in lines.values() for w in line.waiters for name, _ in w.inside}
        if unseen := held - lines.keys():
            tell(LimitState.ref(min(unseen)).probe, lines)
        elif cycle := deadlocked(lines):
            # The route ends at the limit of the waiter that is to be refused.
            route = list(dict.fromkeys(name for name, _ in cycle))
            tell(LimitState.ref(route.pop()).confirm, cycle, route, sorted(lines))

    @handler
    async def confirm(
        self, knot: list[tuple[str, Waiter]], route: list[str], probed: list[str]
    ) -> None:
        if all(waiter.ticket in self.waiting for name, waiter in knot if name == self.key):
            if route:
                tell(LimitState.ref(route[-1]).confirm, knot, route[:-1], probed)
                return
            ticket = knot[0][1].ticket
            self.line.leave(ticket, clock(), self.concurrency)
            del self.nested[ticket]
            answer(ticket, describe(knot))
            await self.review()
        for name in probed:  # one waiter fewer may leave the deadlock standing, or another one
            tell(LimitState.ref(name).probe_again)

    @bundled
    def probe_again(self) -> None:
        self._plan_probe()
