"""An actor's state: a model's fields, stored as a plain dict and changed by patches.

A field that the class has gained gets its default, and the next commit stores it. So does a nested
model's new field that has a `default_factory`, because an id must not change at each load. A
constant default of a nested model is filled in at each load, until that item changes.
"""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from perdure_actors.state.diff import ABSENT, Field, ItemsField, WholeField
from perdure_actors.state.layouts import layout_of
from perdure_actors.state.patches import Patch, apply_patch, inverse
from perdure_actors.state.tracked import TrackedField
from perdure_streams.codec.codec import changed, explain
from perdure_streams.codec.compare import difference
from perdure_streams.codec.flatten import clone
from perdure_streams.errors import LimitExceeded, Unreadable, Unstorable
from perdure_streams.protocol.limits import STATE_BYTES, check_size

M = TypeVar("M", bound=BaseModel)

_MIGRATE = "Raise the actor's `version=` and convert the stored state in a `migrate` classmethod."


def load_state(cls: type[M], stored: dict[str, Any]) -> M:
    """A new instance, which shares nothing mutable with `stored`."""
    fields = layout_of(cls).fields
    if type(stored) is not dict:
        raise Unreadable(f"The stored state of {cls.__name__} is not a dict. {_MIGRATE}")
    if unknown := stored.keys() - fields.keys():
        names = ", ".join(sorted(map(str, unknown)))
        raise Unreadable(
            f"The stored state of {cls.__name__} has fields that the class lacks: {names}. "
            f"{_MIGRATE}"
        )
    try:
        return _validate(cls, stored)
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(
            f"The stored state of {cls.__name__} does not fit it ({explain(error)}). {_MIGRATE}"
        ) from None


def _validate(cls: type[M], stored: dict[str, Any]) -> M:
    layout = layout_of(cls)
    plain = stored if layout.rebuilds else clone(stored)
    plain = {name: layout.fields[name].revived(item) for name, item in plain.items()}
    instance: M = layout.validate(plain, strict=False, by_alias=False, by_name=True)
    return instance


class Tracker(Generic[M]):
    """A live instance, and the baseline that is stored of it."""

    instance: M

    def __init__(self, cls: type[M], stored: dict[str, Any], limit: int = STATE_BYTES) -> None:
        self._cls, self._limit = cls, limit
        self._stored = stored
        layout = layout_of(cls)
        self._layouts, self._has_rules = layout.fields, layout.has_rules
        self._load()

    def stored(self) -> dict[str, Any]:
        """The baseline itself, which the next diff changes."""
        return self._stored

    def diff(self, settle: bool = True, undo: Patch | None = None) -> Patch | None:
        """What has changed since the last diff. If it raises, the baseline stays as it was.

        Afterwards the instance is as if freshly loaded. A commit in the middle of a handler passes
        `settle=False`, which leaves the instance alone: the handler may hold references into it.
        `undo` is filled in with the patch that leads back.
        """
        patch: Patch = {}
        moves = self._compare(patch)
        reloaded = None
        if self._has_rules and (patch or (settle and self._has_more(self.instance))):
            reloaded = self._reload(patch)
        if patch:
            if undo is not None:
                undo.update(inverse(self._stored, patch))
            apply_patch(self._stored, patch)
        live = self.instance.__dict__
        for name, field, move in moves:
            value = field.advance(move, settle)
            if settle:
                live[name] = value
        if settle:
            self._forget(live, reloaded)
        return patch or None

    def apply(self, patch: Patch) -> None:
        """Change the baseline, and the instance with it."""
        apply_patch(self._stored, patch)
        self._load()

    def rollback(self) -> None:
        try:
            untouched = not self._has_rules and not self._compare({})
        except (Unstorable, LimitExceeded):
            untouched = False
        if untouched:
            self._forget(self.instance.__dict__, None)
        else:
            self._load()

    def _load(self) -> None:
        self.instance = load_state(self._cls, self._stored)
        self.instance.__pydantic_fields_set__.update(self._layouts)
        self._fields: dict[str, Field] = {}
        for name, layout in self._layouts.items():
            kind = ItemsField if layout.container else WholeField
            value, plain = self.instance.__dict__[name], self._stored.get(name, ABSENT)
            if layout.tracked:
                self._fields[name] = TrackedField(name, layout.what, value, self._stored)
                continue
            if plain is ABSENT or layout.was_filled_in(value, plain):
                value = ABSENT  # so that the next commit stores it
            self._fields[name] = kind(layout, value, plain)

    def _compare(self, patch: Patch) -> list[tuple[str, Field, Any]]:
        """Fill in the patch, and return what `advance` needs for each field that was touched."""
        live = self.instance.__dict__
        moves = []
        size = 0
        for name, field in self._fields.items():
            if name not in live:
                raise Unstorable(
                    f"Cannot store the state of {self._cls.__name__}: its field {name} was "
                    "deleted. Assign it an empty value instead."
                )
            change = field.compare(live[name], patch, self._limit)
            if change is None:
                size += field.size
            else:
                size += change[0]
                moves.append((name, field, change[1]))
        if size > self._limit and patch:
            check_size(f"The state of {self._cls.__name__}", size, self._limit)
        return moves

    def _reload(self, patch: Patch) -> M:
        """The class's own validators see the whole state, so they are tried on the whole of it."""
        what = f"the state of {self._cls.__name__}"
        stored: dict[str, Any] = {}
        apply_patch(stored, {"set": self._stored})
        apply_patch(stored, patch)
        try:
            reloaded = _validate(self._cls, stored)
        except Exception as error:
            raise Unstorable(
                f"Cannot store {what}: it would not load again ({explain(error)}). "
                "Leave the fields as the class's validators accept them."
            ) from None
        for name in self._fields:
            if found := difference(self.instance.__dict__[name], reloaded.__dict__[name]):
                raise changed(what, found.under(f".{name}"))
        return reloaded

    def _has_more(self, instance: M) -> bool:
        return instance.__pydantic_private__ is not None or len(vars(instance)) != len(self._fields)

    def _forget(self, live: dict[str, Any], reloaded: M | None) -> None:
        """Drops whatever the instance holds beside its fields."""
        instance = self.instance
        if len(live) != len(self._fields):
            for name in live.keys() - self._fields.keys():
                del live[name]
        if instance.__pydantic_extra__:
            instance.__pydantic_fields_set__.intersection_update(self._fields)
            instance.__pydantic_extra__.clear()
        if reloaded is not None:
            # Private attributes that a validator set may refer to that instance's own fields.
            # They cannot be copied to this instance, so a new one is loaded.
            if self._has_more(reloaded):
                self._load()
        elif instance.__pydantic_private__ is not None:
            object.__setattr__(instance, "__pydantic_private__", None)
            instance.model_post_init(None)
