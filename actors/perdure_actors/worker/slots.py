"""A worker's room for runs that are working. Runs that wait take none."""

from collections import Counter, deque
from collections.abc import Callable


class Slots:
    """Counts the free slots, and serves those who wait for one in order."""

    def __init__(self, size: int, on_room: Callable[[], None]) -> None:
        self.size = self.free = size
        #: How many steps wait, in their slot, for the permit of a step nested in them. Each lends
        #: a slot to the runs that are already here, since one of those may be about to use it.
        self.lent = 0
        self.lenders: Counter[str] = Counter()  # the same, by project
        self._line: deque[tuple[Slot, Callable[[], None]]] = deque()
        self._on_room = on_room

    @property
    def room(self) -> int:
        """How many more actors to claim. Those already here come first."""
        return 0 if self._line else max(self.free, 0)

    @property
    def has_one_to_lend(self) -> bool:
        return self.lent > 0 and not self._line and self.free + self.lent > 0

    def lend(self, count: int, project: str) -> None:
        self.lent += count
        self.lenders += Counter({project: count})
        self.give_back(0)

    def wake_line(self) -> None:
        """Have those who wait look again at whether to go on waiting here."""
        for slot, wake in self._line:
            if slot.waiting:
                wake()

    def give_back(self, count: int) -> None:
        self.free += count
        line = self._line
        while line and (not line[0][0].waiting or line[0][0].weight <= self.free + self.lent):
            slot, on_admitted = line.popleft()
            if slot.waiting:
                self.free -= slot.weight
                slot.waiting, slot.held = False, True
                on_admitted()
        if self.room or self.lent:
            self._on_room()


class Slot:
    """One actor's claim on the slots."""

    __slots__ = ("_slots", "held", "waiting", "weight")

    def __init__(self, slots: Slots, weight: int) -> None:
        self._slots, self.weight = slots, weight
        self.held = self.waiting = False

    def take(self, on_admitted: Callable[[], None]) -> bool:
        """Take it now if there is room, or else join the line."""
        slots = self._slots
        if not self.held and not self.waiting:
            if self.weight <= slots.room or (self.weight == 1 and slots.has_one_to_lend):
                slots.free -= self.weight
                self.held = True
            else:
                self.waiting = True
                slots._line.append((self, on_admitted))
        return self.held

    def leave(self) -> None:
        if self.held or self.waiting:
            freed = self.weight if self.held else 0
            self.held = self.waiting = False
            self._slots.give_back(freed)
