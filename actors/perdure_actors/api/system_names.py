"""A system actor or task belongs to every app, so nothing else in the process may have its name."""

from typing import Any, Literal

from perdure_streams.errors import ConfigError

#: By kind and name: the class or function that is the system's, or None if apps have the name.
_owners: dict[tuple[str, str], str | None] = {}


def reserve(kind: Literal["actor", "task"], name: str, declared: Any, *, system: bool) -> None:
    """The same class or function may come again, as it does when its module is reloaded."""
    new = None
    if system:
        new = f"{declared.__module__}.{getattr(declared, '__qualname__', name)}"
    if (owner := _owners.setdefault((kind, name), new)) != new:
        other = f"the system {kind} {owner}" if owner else f"an app's {kind}"
        raise ConfigError(
            f"The name {name} is taken by {other}, and a system {kind} belongs to every app. "
            f"Rename one. Start a system {kind}'s name with that of its package."
        )
