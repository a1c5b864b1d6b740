"""Where a task or an actor was declared, to tell a cell that is run again from a clash of names."""

import inspect
from types import CodeType
from typing import NamedTuple, Self


class Place(NamedTuple):
    """One declaration."""

    #: The module and the qualified name of what was declared, and the module that declared it.
    names: tuple[str | None, ...]
    #: The top-level code that was running. A cell or a module is compiled anew for each run.
    top_level: CodeType | None

    @classmethod
    def of(cls, declared: object) -> Self:
        """Call it while `declared` is being declared."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a function's
            frame = frame.f_back
        own = (getattr(declared, name, None) for name in ("__module__", "__qualname__"))
        if frame is None:
            return cls((*own, None), None)
        return cls((*own, frame.f_globals.get("__name__")), frame.f_code)

    def repeats(self, earlier: "Place") -> bool:
        return self.names == earlier.names and self.top_level is not earlier.top_level
