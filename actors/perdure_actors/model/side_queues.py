"""Queues that stand beside an ordinary one, and that an actor is in for one entry only.

A run whose worker lacks its code rests, at no cost, in a queue that is named for the code. Only
workers that have the code serve that queue. A pinned run reaches its version's workers likewise.
"""

from typing import NamedTuple

from perdure_actors.model.definitions import Registry

PINNED = "@"


class Resting(NamedTuple):
    """What the runs in one side queue are waiting for."""

    #: The queue that the run came from.
    home: str
    #: That of a task or a handler, or `PINNED` and a version of the app.
    name: str
    #: The least version of the actor's class that will do, or 0 for a task.
    version: int

    @property
    def queue(self) -> str:
        return f"{self.home}\0{self.name}\0{self.version}"

    @classmethod
    def of(cls, queue: str) -> "Resting | None":
        """None for an ordinary queue. `home_queue` in leases.lua makes the same test."""
        match queue.rsplit("\0", 2):
            case [home, name, version] if name and version.isdecimal():
                return cls(home, name, int(version))
        return None

    def can_go_on(self, registry: Registry) -> bool:
        if self.name.startswith(PINNED):
            return self.name.removeprefix(PINNED) == registry.version
        definition = registry.find(self.name)
        if definition is None or definition.actor is None:
            return definition is not None and self.version == 0
        return 0 < self.version <= definition.actor.version
