"""A dict that notes its own changes, so that storing them costs nothing for the items that stay."""

from collections.abc import MutableMapping
from typing import Any, Self, TypeVar

from pydantic_core import CoreSchema, core_schema

from perdure_actors.state.patches import Patch
from perdure_streams.codec.packing import pack
from perdure_streams.errors import Unstorable

K = TypeVar("K")
V = TypeVar("V")

_MISSING: Any = object()


class TrackedDict(dict[K, V]):
    """For a large field of an actor. A turn costs nothing for the items that it leaves alone.

    Keys and values are numbers, strings or tuples of them, and are not validated.
    """

    __slots__ = ("_removed", "_written", "derived", "size")

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        #: The keys that have been deleted, and those that have been set since, in order.
        self._removed: dict[K, None] = {}
        self._written: dict[K, None] = {}
        #: For an index of the state. It lasts from turn to turn, and is None after each load
        #: or failed turn.
        self.derived: Any = None
        #: About how many bytes it took when it was last stored.
        self.size = 0

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.dict_schema())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def __setitem__(self, key: K, value: V) -> None:
        dict.__setitem__(self, key, value)
        self._written[key] = None

    def __delitem__(self, key: K) -> None:
        dict.__delitem__(self, key)
        self._written.pop(key, None)
        self._removed[key] = None

    def pop(self, key: K, default: Any = _MISSING) -> Any:
        if key not in self and default is not _MISSING:
            return default
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[K, V]:
        key, value = dict.popitem(self)
        self._written.pop(key, None)
        self._removed[key] = None
        return key, value

    def clear(self) -> None:
        self._removed.update(dict.fromkeys(self))
        self._written.clear()
        dict.clear(self)

    # Those of dict would go past `__setitem__`.
    update = MutableMapping.update
    setdefault = MutableMapping.setdefault

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        MutableMapping.update(self, other)
        return self


class TrackedField:
    """The `Field` of a `TrackedDict`. Its baseline is in `state`, which the tracker patches."""

    def __init__(self, name: str, what: str, value: Any, state: dict[str, Any]) -> None:
        self._name, self._what, self._state = name, what, state
        self._own: Any = value if name in state else None
        self.size = value.size = _size(state.get(name, {}))

    def compare(self, live: Any, patch: Patch, limit: int) -> tuple[int, Any] | None:
        if live is not self._own:
            if not isinstance(live, TrackedDict):
                raise Unstorable(
                    f"Cannot store {self._what}: it holds a {type(live).__qualname__}. "
                    "Assign it a TrackedDict."
                )
            whole = patch.setdefault("set", {})[self._name] = dict(live)
            size = self._checked_size(whole)
            return size, (live, size)
        if not (live._written or live._removed):
            return None
        stored = self._state[self._name]
        # A key that was deleted and set again is in both, which keeps the dict's order.
        removed = {key: None for key in live._removed if key in stored}
        written = {key: live[key] for key in live._written}
        replaced = {key: stored[key] for key in (*removed, *written) if key in stored}
        for operation, argument in ("remove", removed), ("update", written):
            if argument:
                patch.setdefault(operation, {})[self._name] = argument
        size = self.size + self._checked_size(written) - _size(replaced)
        return size, (live, size)

    def _checked_size(self, items: dict[Any, Any]) -> int:
        try:
            hash(tuple(items.values()))
        except TypeError:
            raise Unstorable(
                f"Cannot store {self._what}: a TrackedDict would not notice an edit inside a "
                "value. Use numbers, strings and tuples of them."
            ) from None
        return _size(items)

    def advance(self, move: tuple[TrackedDict[Any, Any], int], settle: bool) -> Any:
        live, self.size = move
        self._own, live.size = live, self.size
        live._removed, live._written = {}, {}
        return live


def _size(items: dict[Any, Any]) -> int:
    """Without the header of msgpack's map, so that the sizes of parts add up."""
    count = len(items)
    return len(pack(items)) - (1 if count < 16 else 3 if count < 2**16 else 5) if count else 0
