"""A tool's changes to its copy of `ctx.deps`, which are recorded with its outcome.

The handler makes the changes from the record, so they are the same live and on replay.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any, NamedTuple
from uuid import uuid4

from pydantic import BaseModel

from perdure.integrations.common import frames
from perdure.integrations.common.holders import SCALARS, attributes, is_holder
from perdure.integrations.common.lending import ChangeLost, Loan, Path
from perdure_actors.lowlevel import Codec, HandlerContext, handler_context
from perdure_actors.public import ConfigError, Unstorable

_WHAT = "a tool's change"
_A_PART = "a part of the agent's data"
_ANY_KEY, _THE_END = object(), object()
_MOST_REMEMBERED = 10_000


class _Touch(NamedTuple):
    """A change has replaced what `part` has under `key`, or has only gone through there."""

    part: Any
    key: Any
    replaces: bool


_touches: weakref.WeakKeyDictionary[HandlerContext, list[_Touch]] = weakref.WeakKeyDictionary()
# The records that each living object has had. One that outlives a handler meets them again.
_made: dict[int, deque[str]] = {}


def record_of(loan: Loan, fix: str) -> dict[str, Any] | None:
    """Ends the loan. An object that is put in two places is stored once, and stays one object."""
    values: list[list[Any]] = []
    numbers: dict[int, int] = {}

    def number(value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(values)
            values.append(entry := [])
            entry += stored(value)
        return numbers[id(value)]

    def stored(value: Any) -> list[Any]:
        if type(value) not in SCALARS and id(value) in loan.paths:
            return ["at", _dump(loan.paths[id(value)])]
        if frames.is_frame(value):
            return ["frame", _dump(frames.dump(value))]
        if type(value) is list and any(type(item) not in SCALARS for item in value):
            return ["list", [*map(number, value)]]
        if type(value) is dict and any(type(item) not in SCALARS for item in value.values()):
            return ["dict", [*map(number, value)], [*map(number, value.values())]]
        return ["value", _dump(value), [[_dump(way), number(part)] for way, part in known(value)]]

    def known(value: Any, way: Path = ()) -> Iterator[tuple[Path, Any]]:
        """The parts of a new object that are also elsewhere, and that storing would duplicate."""
        for key, part in _parts(value):
            if id(part) in loan.paths or (id(part) in numbers and type(part) not in SCALARS):
                yield (*way, key), part
            else:
                yield from known(part, (*way, key))

    edits = []
    for place, path, action, items in (ended := loan.end()):
        try:
            if action == "lost":
                raise Unstorable("It cannot be changed through a copy.")
            edits.append([place, _dump(path), action, [*map(number, items)]])
        except (Unstorable, ConfigError) as error:
            raise ChangeLost(
                f"A tool changed {place} in a way that cannot be recorded, so replay would not do "
                f"it again. {error} Or {fix}."
            ) from error
    return {"id": uuid4().hex, "edits": edits, "values": values} if ended else None


def _dump(value: Any) -> Any:
    return Codec.of(Any).dump(value, _WHAT)


def _load(plain: Any) -> Any:
    return Codec.of(Any).load(plain, _WHAT)


def changes_so_far() -> int:
    """For `apply`. Ask before the tool starts."""
    return len(_touches.get(handler_context("An agent"), ()))


def apply(record: dict[str, Any] | None, value: Any, since: int, fix: str) -> None:
    """Refuses a change that would undo one that another tool has made while this one ran."""
    if record is None:
        return
    log = _touches.setdefault(handler_context("An agent"), [])
    # All is found first, since one change may move what the next one's path leads through.
    items, work = _items(record["values"], value), []
    touches: list[_Touch] = []
    # The parts that it has moved, or put in a second place, must still be where they were.
    sources = [_load(entry[1]) for entry in record["values"] if entry[0] == "at"]
    for path in sources:
        touches += map(_Touch, _way(value, path, _A_PART), path, repeat(False))
    _refuse_clash(touches, log[since:], _A_PART, fix)
    for place, plain, action, numbers in record["edits"]:
        parts, own = _way(value, path := _load(plain), place), [items[n] for n in numbers]
        key = {"add": _THE_END, "fill": _ANY_KEY}.get(action) or own[0]
        new = [*map(_Touch, parts, (*path, key), (*(False for _ in path), action != "add"))]
        _refuse_clash(new, log[since:], place, fix)
        touches += new
        if record["id"] not in (made := _records_made(parts)):
            work.append((made, parts[-1], action, own))
    log += touches
    for made, part, action, own in work:
        _edit(part, action, own)
        if not made or made[-1] != record["id"]:
            made.append(record["id"])


def _refuse_clash(touches: list[_Touch], others: list[_Touch], place: str, fix: str) -> None:
    if any(_clash(one, other) for one in touches for other in others):
        raise ChangeLost(
            f"Two tools changed {place} at the same time, each in its own copy, so one would "
            f"undo the other's change. {fix}."
        )


def _clash(one: _Touch, other: _Touch) -> bool:
    if one.part is not other.part or not (one.replaces or other.replaces):
        return False
    return bool(one.key is _ANY_KEY or other.key is _ANY_KEY or one.key == other.key)


def _records_made(parts: list[Any]) -> deque[str]:
    for part in reversed(parts):
        with suppress(TypeError):  # a list or a dict has no weak references
            if id(part) not in _made:
                weakref.finalize(part, _made.pop, id(part), None)
            return _made.setdefault(id(part), deque(maxlen=_MOST_REMEMBERED))
    return deque()


def _items(values: list[list[Any]], root: Any) -> list[Any]:
    items: list[Any] = []
    for kind, plain, *_ in values:
        if kind in ("list", "dict"):
            items.append([] if kind == "list" else {})
        elif kind == "at":
            items.append(_way(root, _load(plain), _A_PART)[-1])
        else:
            items.append(frames.load(_load(plain)) if kind == "frame" else _load(plain))
    for at, (kind, _, *links) in enumerate(values):
        for way, number in links[0] if kind == "value" and links else ():
            items[at] = _with(items[at], _load(way), items[number])
    for item, (kind, *numbers) in zip(items, values, strict=True):
        if kind == "list":
            item.extend(items[n] for n in numbers[0])
        elif kind == "dict":
            item.update((items[k], items[n]) for k, n in zip(*numbers, strict=True))
    return items


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    is_record = type(value) not in SCALARS and is_holder(value, outermost=False)
    return attributes(value).items() if is_record else ()


def _with(value: Any, way: Path, item: Any) -> Any:
    """`value` with `item` at the end of that way."""
    key, *rest = way
    if rest:
        item = _with(_way(value, [key], _A_PART)[-1], (*rest,), item)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([*value[:key], item, *value[key + 1 :]])
    _edit(value, "set", [key, item])
    return value


def _way(value: Any, path: Any, place: str) -> list[Any]:
    parts = [value]
    try:
        for key in path:
            is_keyed = isinstance(parts[-1], dict | list | tuple | deque)
            parts.append(parts[-1][key] if is_keyed else getattr(parts[-1], key))
    except (LookupError, AttributeError, TypeError) as error:
        raise ChangeLost(
            f"A tool changed {place}, which is no longer there. Have the handler make that object "
            "as it did when the tool ran."
        ) from error
    return parts


def _edit(part: Any, action: str, items: list[Any]) -> None:
    if action == "fill":
        part.clear()
    if isinstance(part, dict):
        if action == "drop":
            part.pop(items[0], None)
        for key, item in zip(items[::2], items[1::2], strict=False):
            part[key] = item
    elif action in ("add", "fill"):
        (part.update if isinstance(part, set) else part.extend)(items)
    elif isinstance(part, list | deque):
        part[items[0]] = items[1]
    elif action == "drop":
        object.__delattr__(part, items[0])
    else:
        object.__setattr__(part, *items)  # the tool's own assignment has been through any hooks
        if isinstance(part, BaseModel) and items[0] in type(part).model_fields:
            part.model_fields_set.add(items[0])
