"""The order of a limit's line, on a clock of the test's own."""

import heapq
import random
import sys
from collections import Counter
from itertools import count

import pytest

from perdure_actors.state.tracker import Tracker
from perdure_supervisor.sync.limit_line import LineState
from perdure_supervisor.sync.limit_queue import NESTED, NEW, STARTED


class Places:
    """A limit of concurrency. With `reloads`, it is loaded from what is stored at each turn."""

    def __init__(self, concurrency, reloads=False):
        self.concurrency, self.reloads, self.tracker = concurrency, reloads, Tracker(LineState, {})
        self.now, self.numbers = 1, count()
        self.lasts, self.ends, self.served = {}, [], []

    @property
    def state(self):
        return self.tracker.instance

    def join(self, project, lasts=10, weight=1, cap=None, priority=0, stage=NEW, run=None):
        number = next(self.numbers)
        ticket = f"r0 1 {number} {run or number}"
        self.lasts[ticket] = project, lasts
        self.state.line.join(ticket, 0.0, project, priority, stage, (weight, cap))
        return ticket

    def grant(self):
        line, before = self.state.line, len(self.served)
        while (free := self.concurrency - len(self.ends)) and (ticket := line.first(free)):
            line.grant(ticket, self.now, 0.0)
            heapq.heappush(self.ends, (self.now + self.lasts[ticket][1], len(self.served), ticket))
            self.served.append(ticket)
        line.tidy(self.now)
        self.tracker.diff()
        if self.reloads:
            self.tracker = Tracker(LineState, self.tracker.stored())
        return self.served[before:]

    def release(self):
        self.now, _, ticket = heapq.heappop(self.ends)
        self.state.line.leave(ticket, self.now, self.concurrency)
        return self.grant()

    def run(self, grants):
        self.grant()
        while len(self.served) < grants:
            self.release()
        return [self.lasts[ticket] for ticket in self.served]

    def holding(self):
        return Counter(self.lasts[ticket][0] for *_, ticket in self.ends)


@pytest.mark.parametrize("concurrency", [1, 2, 3, 4, 5, 7, 10, 50])
def test_places_are_shared_by_weight(concurrency):
    places, numbers = Places(concurrency), random.Random(concurrency)
    for weight in (1, 2, 4):
        for _ in range(1000):
            places.join(str(weight), numbers.randint(5, 15), weight)
    served = Counter(project for project, _ in places.run(1400))
    assert served == pytest.approx({"1": 200, "2": 400, "4": 800}, rel=0.06)


@pytest.mark.parametrize("concurrency", [1, 2, 3, 11])
def test_long_steps_get_no_more_time_than_short_ones(concurrency):
    places = Places(concurrency)
    for _ in range(3000):
        places.join("long", 200)
        places.join("short", 10)
    time = Counter()
    for project, lasts in places.run(3000):
        time[project] += lasts
    assert time["long"] == pytest.approx(time["short"], rel=0.1)


def test_long_steps_leave_a_project_its_whole_places():
    places = Places(11)
    for project in range(9):
        for _ in range(5):
            places.join(str(project), 10**9)
    for _ in range(200):
        places.join("short", 10)
    places.run(100)
    assert places.holding()["short"] == 1 and max(places.holding().values()) == 2
    assert places.now < 10**9


def test_one_long_step_at_a_time_is_remembered_between_them():
    places = Places(1)
    places.join("long", 500)
    for _ in range(100):
        places.join("short", 10)
    places.grant()
    places.release()
    again = places.join("long", 500)
    places.run(60)
    assert 49 <= places.served.index(again) <= 53


def test_places_that_nobody_else_wanted_are_not_held_against_a_project():
    places = Places(1)
    places.join("early", 10**6)
    second = places.join("early")
    places.grant()
    places.now = 10**6
    for _ in range(50):
        places.join("late")
    places.run(10)
    assert places.served.index(second) <= 3


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_newcomer_is_next(concurrency):
    places = Places(concurrency)
    for _ in range(300):
        for project, lasts in ("a", 3), ("b", 70), ("c", 20):
            places.join(project, lasts)
    for turn in range(10):
        places.run(len(places.served) + 7)
        newcomer = places.join(f"new {turn}")
        assert places.release() == [newcomer]


def test_priority_and_then_started_work_with_a_share_for_new_roots():
    places = Places(1)
    low = places.join("", priority=-1, stage=STARTED)
    new = [places.join("") for _ in range(3)]
    started = [places.join("", stage=STARTED) for _ in range(35)]
    high = places.join("", priority=5)
    places.run(40)
    order = [*started[:15], new[0], *started[15:30], new[1], *started[30:], new[2]]
    assert places.served == [high, *order, low]


def test_a_cap_counts_runs_and_leaves_the_other_places_to_others():
    places = Places(6)
    first, second, third = (places.join("capped", cap=2, run=run) for run in "abc")
    sibling = places.join("capped", cap=2, run="a")
    assert places.grant() == [first, second, sibling]
    nested = places.join("capped", cap=2, stage=NESTED)  # its run has a slot already
    other = places.join("other")
    assert {*places.grant()} == {nested, other}
    places.state.line.set_terms("capped", (1, None))
    assert places.grant() == [third]


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_no_place_stays_empty_no_cap_is_passed_and_nothing_is_left(seed, reloads):
    numbers, places = random.Random(seed), Places(5, reloads)
    caps = {"a": None, "b": 1, "c": 2, "": None}

    def runs_of(project):
        return {t.split()[3] for t, held in places.state.granted.items() if held[0] == project}

    for turn in range(10**4):
        state, project = places.state, numbers.choice(list(caps))
        if turn < 200 and numbers.random() < 0.6:
            lasts, weight, priority = (numbers.randint(1, 4) for _ in range(3))
            run, stage = f"{project}{priority}", numbers.choice([NEW, STARTED])
            places.join(project, lasts, weight, caps[project], priority, stage, run)
        elif state.waiting and numbers.random() < 0.2:
            state.line.leave(numbers.choice(list(state.waiting)), places.now, 5)
        elif places.ends:
            places.release()
        elif turn >= 200:
            break
        places.grant()
        assert all(len(runs_of(project)) <= cap for project, cap in caps.items() if cap)
        for ticket, (_, project, _, _) in (
            places.state.waiting.items() if len(places.ends) < 5 else ()
        ):
            running = runs_of(project)
            assert len(running) == caps[project] and ticket.split()[3] not in running
    assert places.state.model_dump() == LineState().model_dump()


def test_a_turn_runs_no_more_code_for_more_waiters():
    def calls(waiters):
        places, seen = Places(1), []
        for n in range(waiters):
            places.join("ab"[n % 2])
        places.run(4)
        before = sys.getprofile()
        sys.setprofile(lambda *_: seen.append(None))
        try:
            places.join("a")
            places.release()
        finally:
            sys.setprofile(before)
        return len(seen)

    assert calls(10_000) <= calls(10)
