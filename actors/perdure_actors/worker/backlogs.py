"""What a worker knows of the work that waits on the server, which it must not be unfair to."""

from collections import Counter
from collections.abc import Iterable

from perdure_streams.store.operations.fleet import Waiting


class Backlogs:
    """Whose work waits in each partition, from notifications and from the replies to polls."""

    def __init__(self) -> None:
        self.waiting: dict[int, Waiting] = {}

    def has_rival(self, project: str, priority: int) -> bool:
        """Whether work of another project, or of a higher priority, waits for a worker."""
        return any(w.project != project or w.priority > priority for w in self.waiting.values())

    def urgency(self) -> dict[int, int]:
        """Each partition's top priority, if they can be compared: all are of one project."""
        projects = {waiting.project for waiting in self.waiting.values()}
        if len(projects) > 1 or None in projects:
            return {}
        return {partition: waiting.priority for partition, waiting in self.waiting.items()}

    def owed(self, holders: Iterable[str], slots: int) -> tuple[str, int] | None:
        """The project that is furthest below its share of these slots, and by how many.

        Each partition shares out only the turns that it gets. So a project whose work lies in few
        of them falls behind, unless the worker asks for it. `holders` has a project for each slot
        that is in use.
        """
        weights = {name: w for each in self.waiting.values() for name, w in each.weights.items()}
        if len(weights) < 2:
            return None
        held = Counter(holders)
        contested = slots - sum(count for name, count in held.items() if name not in weights)
        unit = contested / sum(weights.values())
        project = max(weights, key=lambda name: unit * weights[name] - held[name])
        # The last slot is left to the partitions, which share fractions of one over time.
        short = int(unit * weights[project] - held[project] - 1)
        return (project, short) if short > 0 else None

    def has(self, partition: int, project: str) -> bool:
        return partition in self.waiting and project in self.waiting[partition].weights
