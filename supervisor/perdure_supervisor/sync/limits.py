"""Fleet-wide limits on how many steps run at once, and how many start in a period.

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

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any

from perdure_actors.lowlevel import answer, check_key, seconds, system_actor, tell
from perdure_actors.public import (
    Attempt,
    ConfigError,
    Deadlock,
    InvalidArguments,
    LimitExceeded,
    handler,
)
from perdure_supervisor.alarms import Alarmed, clock
from perdure_supervisor.sync.limit_deadlocks import FullLimit, Permit, Waiter, deadlocked, describe

# Starts are kept in this many buckets a period, which bounds the state whatever the rate. Every
# message compares that state, and rounding up to a bucket costs at most a hundredth of the rate.
BUCKETS = 100
# A step that is over this soon needs no report of its start: its release is one.
REPORT_SECONDS = 0.01
# One probe serves for all the nested steps that join the line in this time.
PROBE_MS = 100

#: The permits of the running step and of those that it is nested in, outermost first.
_held: ContextVar[tuple[Permit, ...]] = ContextVar("perdure.permits", default=())


@system_actor("perdure.Limit")
class LimitState(Alarmed):
    """The system actor of one limit. It grants permits in the order of the requests."""

    # As the latest request gave them, so that a deploy changes them.
    concurrency: int | None = None
    rate: float | None = None
    per: int = 0
    #: Weights by ticket, first come first. A holder's is 0 once it has moved to `spent`.
    waiting: dict[str, float] = {}
    holders: dict[str, float] = {}
    #: Weights by the time at which they stop counting.
    spent: dict[int, float] = {}
    #: By holder, where in `spent` its weight is, and how much of it no nested step has taken over.
    paid: dict[str, tuple[int, float]] = {}
    #: For each waiter that is nested in limited steps, when it asked and the permits of those.
    nested: dict[str, tuple[int, list[Permit]]] = {}
    #: By holder, the nested step that is using its place.
    lent: dict[str, str] = {}
    #: When the next probe is due, if one is.
    probe_at: int = 0

    @handler
    async def request(
        self,
        ticket: str,
        weight: float,
        concurrency: int | None,
        rate: float | None,
        per: int,
        inside: list[Permit] | None = None,
    ) -> None:
        shortened = per < self.per
        self.concurrency, self.rate, self.per = concurrency, rate, per
        if shortened:  # or what was spent would hold up the line for the old period
            spent, self.spent, self.paid = self.spent, {}, {}
            self._spend(math.fsum(spent.values()))
        self.waiting[ticket] = weight
        if inside:
            self.nested[ticket] = (clock(), inside)
        await self.review()
        self._plan_probe()

    @handler
    async def started(self, ticket: str) -> None:
        if weight := self.holders.get(ticket):
            self.paid[ticket] = (self._spend(weight), weight)
            self.holders[ticket] = 0.0
            await self.review()

    @handler
    async def unused(self, ticket: str) -> None:
        """Comes just before a release. One alone may be a dead worker's, whose step did start."""
        if ticket in self.holders:
            self.holders[ticket] = 0.0

    @handler
    async def release(self, ticket: str) -> None:
        self.waiting.pop(ticket, None)
        self.nested.pop(ticket, None)
        self.paid.pop(ticket, None)
        # A borrower that outlasts this holder keeps the place. Else it goes back to its lender.
        heir = self.lent.pop(ticket, None)
        if lender := next((who for who, to in self.lent.items() if to == ticket), None):
            del self.lent[lender]
            if heir:
                self.lent[lender] = heir
        self._spend(self.holders.pop(ticket, 0.0))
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
        self._grant()
        if self.probe_at > now:
            self.set_alarm(self.probe_at)
        elif self.probe_at:
            self.probe_at = 0
            self._probe({})

    def _grant(self) -> None:
        """Serve the line in order. Only a borrower passes those that lack a place."""
        spent, waiting, holders = self.spent, self.waiting, self.holders
        load, short_of_rate = math.fsum([*spent.values(), *holders.values()]), False
        for ticket in list(waiting):
            outer = self._outer(ticket)
            borrows = bool(outer) and outer not in self.lent
            if not borrows and (short_of_rate or self._full):
                if self.nested:
                    continue
                return
            credit = min(waiting[ticket], self._credit(outer))
            if not outer or credit < waiting[ticket]:
                short_of_rate = short_of_rate or not self._fits(waiting[ticket], load - credit)
                if short_of_rate:
                    if spent:
                        self.set_alarm(next(iter(spent)))
                    continue
            if borrows:
                self.lent[outer] = ticket
            if credit:
                self._take_over(outer, credit)
            self.nested.pop(ticket, None)
            holders[ticket] = waiting.pop(ticket)
            load += holders[ticket] - credit
            answer(ticket)

    @property
    def _full(self) -> bool:
        places = len(self.holders) - len(self.lent)
        return self.concurrency is not None and places >= self.concurrency

    def _fits(self, weight: float, load: float) -> bool:
        # A weight that a lowered rate no longer fits goes alone, or it would block the line.
        return self.rate is None or not load or load + weight <= self.rate * (1 + 1e-12)

    def _outer(self, ticket: str) -> str:
        """The nearest holder of this limit that a waiter is nested in, if there is one."""
        _, inside = self.nested.get(ticket, (0, []))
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
        if self.nested and self._full and not self.probe_at:
            self.probe_at = clock() + PROBE_MS
            self.set_alarm(self.probe_at)

    def _line(self) -> FullLimit:
        waiters = []
        for ticket, (since, inside) in self.nested.items() if self._full else ():
            outer = self._outer(ticket)
            if not outer or outer in self.lent:  # or else it has a place, and waits for the rate
                waiters.append(Waiter(ticket, since, inside, self.lent.get(outer, "")))
        borrowers = set(self.lent.values())
        owners = [holder for holder in self.holders if holder not in borrowers] if waiters else []
        return FullLimit(self.concurrency or 0, owners, waiters)

    @handler
    async def probe(self, lines: dict[str, FullLimit]) -> None:
        self._probe(lines)

    def _probe(self, lines: dict[str, FullLimit]) -> None:
        lines = {**lines, self.key: self._line()}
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
            del self.waiting[ticket], self.nested[ticket]
            answer(ticket, describe(knot))
            await self.review()
        for name in probed:  # one waiter fewer may leave the deadlock standing, or another one
            tell(LimitState.ref(name).probe_again)

    @handler
    async def probe_again(self) -> None:
        self._plan_probe()


class Limit:
    """For `@step(limit=)`. Every step with a limit of this name shares it, on every worker.

    At most `concurrency` attempts run at once, and those that start in any period `per` weigh at
    most `rate` together. `weight` is a number, or a function of the step's arguments.
    """

    def __init__(
        self,
        name: str,
        concurrency: int | None = None,
        rate: float | None = None,
        per: float | timedelta = 1.0,
        weight: float | Callable[..., float] | None = None,
    ) -> None:
        self.name = check_key("The name of a limit", name)
        self.concurrency, self.rate = concurrency, rate
        self.per = seconds(per, f"The per of the limit {name}", positive=True)
        self.weight = 1 if weight is None else weight
        if concurrency is None and rate is None:
            raise ConfigError(f"The limit {name} limits nothing. Give concurrency=, rate= or both.")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ConfigError(f"The limit {name} has concurrency={concurrency!r}. Use 1 or more.")
        if rate is not None and not (_is_amount(rate) and rate > 0):
            raise ConfigError(f"The limit {name} has rate={rate!r}. Use a number over 0.")
        if rate is None and weight is not None:
            raise ConfigError(
                f"The limit {name} has a weight, which only a rate counts. Add rate=."
            )
        if _is_async(weight):
            raise ConfigError(
                f"The weight of the limit {name} is async, and would never be awaited. "
                "Make it a plain def."
            )
        if not callable(self.weight):
            try:
                self._weigh((), {})
            except (InvalidArguments, LimitExceeded) as error:
                raise ConfigError(str(error)) from None
        self._permits = LimitState.ref(self.name)

    def __repr__(self) -> str:
        return f"Limit({self.name!r})"

    def _weigh(self, args: Any, kwargs: Any) -> float:
        if self.rate is None:
            return 0.0
        try:
            weight = self.weight(*args, **kwargs) if callable(self.weight) else self.weight
        except TypeError as error:
            raise InvalidArguments(
                f"The weight function of the limit {self.name} failed: {error}. It is given all "
                "of the step's arguments, so end its parameters with *_, **__ if it needs fewer."
            ) from error
        if not _is_amount(weight):
            raise InvalidArguments(
                f"The weight for the limit {self.name} is {weight!r}. Give a number, 0 or more."
            )
        if weight > self.rate:
            raise LimitExceeded(
                f"A call that weighs {weight:g} can never pass the limit {self.name}, whose rate "
                f"is {self.rate:g}. Make the call smaller, or raise both rate= and per=."
            )
        return float(weight)

    @asynccontextmanager
    async def around_step(self, attempt: Attempt) -> AsyncIterator[None]:
        permits, weight = self._permits, self._weigh(attempt.args, attempt.kwargs)
        per_ms = math.ceil(round(self.per * 1000, 2))  # up, but not for the noise in a float
        terms = (weight, self.concurrency, self.rate, per_ms, list(_held.get()))
        what = f"the limit {self.name}"
        async with attempt.hold(what, permits.request, permits.release, *terms) as (
            ticket,
            refusal,
        ):
            if refusal:
                raise Deadlock(refusal)
            loop = asyncio.get_running_loop()
            timer: asyncio.TimerHandle | None = None

            def report(pause: float) -> None:
                nonlocal timer
                if attempt.started:
                    attempt.tell(permits.started, ticket)
                else:
                    timer = loop.call_later(pause, report, min(2 * pause, self.per / 10))

            token = _held.set((*_held.get(), (self.name, ticket)))
            try:
                if weight:
                    await attempt.cleared()
                    timer = loop.call_later(REPORT_SECONDS, report, REPORT_SECONDS)
                yield
            finally:
                with suppress(ValueError):  # the collector closes a lost task in another context
                    _held.reset(token)
                if timer is not None:
                    timer.cancel()
                if weight and not attempt.started:  # a budget refused it, or it was given up
                    attempt.tell(permits.unused, ticket)


def _is_async(weight: object) -> bool:
    fn = weight.func if isinstance(weight, partial) else weight
    return any(iscoroutinefunction(f) or isasyncgenfunction(f) for f in (fn, type(fn).__call__))


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e18
