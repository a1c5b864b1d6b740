"""The order of service among runs, for what waits in one process. lua/lines.lua has the queues'."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

#: So that they never starve, one turn in so many goes to runs that have only just begun.
RESERVED_TURN = 16


class Place(NamedTuple):
    """What decides when something is served."""

    run: str
    project: str = ""
    weight: float = 1
    priority: int = 0
    #: Whether its tree has done some of its work already.
    under_way: bool = False


@dataclass
class _Project(Generic[T]):
    weight: float
    #: By priority and whether under way: the runs, in the order of their turns, with their items.
    ranks: dict[tuple[int, bool], dict[str, deque[T]]] = field(default_factory=dict)
    turns: int = 0


class FairLine(Generic[T]):
    """The project that holds least for its weight is next. Runs of one rank take turns."""

    def __init__(self) -> None:
        self._projects: dict[str, _Project[T]] = {}
        self._held: Counter[str] = Counter()

    def add(self, place: Place, item: T) -> None:
        project = self._projects.get(place.project)
        if project is None:
            project = self._projects[place.project] = _Project(place.weight)
        runs = project.ranks.setdefault((place.priority, place.under_way), {})
        runs.setdefault(place.run, deque()).append(item)

    def take(self) -> tuple[str, T]:
        """The next item and its project, which holds one more until that is given back."""
        name = min(self._projects, key=lambda name: self._held[name] / self._projects[name].weight)
        project = self._projects.pop(name)
        rank = max(project.ranks)
        project.turns += 1
        if project.turns % RESERVED_TURN == 0 and (rank[0], False) in project.ranks:
            rank = (rank[0], False)
        runs = project.ranks[rank]
        items = runs.pop(run := next(iter(runs)))
        item = items.popleft()
        if items:
            runs[run] = items
        elif not runs:
            del project.ranks[rank]
        if project.ranks:
            self._projects[name] = project  # last among its equals
        self._held[name] += 1
        return name, item

    def give_back(self, project: str) -> None:
        self._held[project] -= 1
        if not self._held[project]:
            del self._held[project]
