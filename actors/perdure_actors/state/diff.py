"""The baseline of one state field, and what has changed since.

The baseline is the field as it was last stored. `compare` leaves the baseline alone and returns a
"move": what `advance` needs to update it, once every field has proved storable. A baseline holds
reloaded copies, so an object that a handler put in counts as changed until the instance is
"settled", which replaces that object with its reloaded copy.
"""

from itertools import chain, compress, count, islice, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple, Protocol

from perdure_actors.state.layouts import Layout
from perdure_actors.state.mutations import Watch, same_objects
from perdure_actors.state.patches import Patch
from perdure_streams.codec.codec import Codec
from perdure_streams.codec.compare import same
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.packing import ATOMS, pack
from perdure_streams.errors import Unstorable
from perdure_streams.protocol.limits import STATE_BYTES, check_size

ABSENT: Any = object()

# Larger blocks make an edit dearer, since its whole block is stored and loaded again to find it.
# Smaller blocks make every diff dearer, since each block is checked.
_BLOCK_ITEMS = 128
_BLOCK_BYTES = 32 * 1024
# How often one diff may search for removed items. Each search reads the whole list, and a few are
# enough for a history whose older messages were replaced by a summary.
_CUT_SEARCHES = 3


class Field(Protocol):
    """The baseline of one state field, against which its live value is compared."""

    #: The bytes that the baseline takes when packed.
    size: int

    def compare(self, live: Any, patch: Patch, limit: int) -> tuple[int, Any] | None:
        """Adds to the patch. If the field was touched, returns its new size and a move."""

    def advance(self, move: Any, settle: bool) -> Any:
        """Moves the baseline. If told to settle, returns the value that the instance is to hold."""


def _round_trip(codec: Codec, live: Any, what: str) -> tuple[Any, Any]:
    if type(live) in codec.direct:
        return live, live
    check_expansion(live, what, STATE_BYTES)
    return codec.round_trip(live, what)


class WholeField:
    """A field that is stored whole whenever any part of it changes."""

    def __init__(self, layout: Layout, value: Any = ABSENT, plain: Any = ABSENT) -> None:
        self._layout = layout
        self.advance((value, b"" if plain is ABSENT else pack(plain)), True)

    def compare(self, live: Any, patch: Patch, limit: int) -> tuple[int, Any] | None:
        if live is self._value and not (self._watch and self._watch.touched()):
            return None
        layout = self._layout
        plain, value = _round_trip(layout.codec, live, layout.what)
        packed = pack(plain)
        if packed != self._packed:
            patch.setdefault("set", {})[layout.name] = plain
        return len(packed), (value, packed)

    def advance(self, move: tuple[Any, bytes], settle: bool) -> Any:
        self._value, self._packed = move
        self._watch = None if type(self._value) in ATOMS else Watch([self._value])
        self.size = len(self._packed)
        return self._value


class _Item(NamedTuple):
    """One item of a list or dict in the baseline: as it loads, as it is stored, and its size."""

    key: Any
    value: Any
    plain_key: Any
    plain: Any
    size: int


class _Block:
    """Neighbouring items, which are checked together."""

    __slots__ = ("items", "keys", "size", "values", "watch")

    def __init__(self, items: list[_Item]) -> None:
        self.items: list[_Item] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.size = 0
        self.watch = Watch()
        self.add(items)

    def add(self, items: list[_Item]) -> None:
        keys, values, _, _, sizes = zip(*items, strict=True)
        self.items += items
        self.keys += keys
        self.values += values
        self.size += sum(sizes)
        self.watch.add(values)


def _append(blocks: list[_Block], items: list[_Item]) -> None:
    start = 0
    while start < len(items):
        last = blocks[-1] if blocks else None
        if last and (
            len(last.items) >= _BLOCK_ITEMS or last.size + items[start].size > _BLOCK_BYTES
        ):
            last = None
        held, size = (len(last.items), last.size) if last else (0, 0)
        end = start + 1
        size += items[start].size
        while end < len(items) and held + end - start < _BLOCK_ITEMS:
            size += items[end].size
            if size > _BLOCK_BYTES:
                break
            end += 1
        if last:
            last.add(items[start:end])
        else:
            blocks.append(_Block(items[start:end]))
        start = end


class _Scan:
    """One pass of a live list or dict along its baseline."""

    def __init__(self, layout: Layout, live: Any, blocks: list[_Block], limit: int) -> None:
        self._limit = limit
        self.layout, self.blocks = layout, blocks
        self.keyed = layout.container is dict
        self.keys = tuple(live) if self.keyed else ()
        self.values = list(live.values()) if self.keyed else live
        self.position = 0
        self.revised: dict[int, list[_Item]] = {}
        self.loaded: dict[Any, Any] = {}
        self.updated: dict[Any, Any] = {}
        self.removed: dict[Any, None] = {}
        self.rekeyed = False
        self.growth = 0
        self.cut: list[int] = []
        self._cutting = 0
        self._copied = 0
        self._searches = 0 if self.keyed else _CUT_SEARCHES

    def follow(self) -> None:
        for index, block in enumerate(self.blocks):
            # Block by block, so that the items are read while they are in the processor's cache.
            span = slice(self.position, self.position + len(block.items))
            touched = block.watch.touched()
            if (
                not (touched or self._cutting)
                and same_objects(self.values[span], block.values)
                and (not self.keyed or same_objects(self.keys[span], block.keys))
            ):
                self.position += len(block.items)
            else:
                kept = [self._revise(item, touched) for item in block.items]
                self.revised[index] = [item for item in kept if item]

    def _revise(self, old: _Item, touched: bool) -> _Item | None:
        at = self.position
        if self._searches and at < len(self.values) and self.values[at] is not old.value:
            self._find_cut(at)
        if self._cutting:
            self._cutting -= 1
            self.growth -= old.size
            return None
        if at == len(self.values) or (self.keyed and not self._has_key(old.key)):
            # A key that has moved is removed here and added later, which keeps the dict's order.
            self.removed[old.plain_key] = None
            self.growth -= old.size
            return None
        self.position += 1
        live = self.values[at]
        if live is old.value and (not touched or type(live) in ATOMS):
            return old
        new = self._item(at, old.key, old.plain_key)
        self.growth += new.size - old.size
        if new.size != old.size or pack(new.plain) != pack(old.plain):
            self.updated[old.plain_key if self.keyed else at] = new.plain
        return new

    def _find_cut(self, at: int) -> None:
        """Notices that items were taken out here, as from a history that is kept short.

        A wrong guess only makes the patch larger: the items that follow are compared as usual.
        """
        self._searches -= 1
        live = self.values[at:]
        items = chain.from_iterable(block.items for block in self.blocks)
        old = list(map(attrgetter("value"), islice(items, at, None)))
        gone = next(compress(count(), map(is_, old, repeat(live[0]))), 0)
        if gone and sum(map(is_, live, old[gone:])) > sum(map(is_, live, old)):
            self.cut, self._cutting, self._searches = [at, at + gone], gone, 0

    def _has_key(self, key: Any) -> bool:
        live = self.keys[self.position]
        if live is key:
            return True
        equal = same(live, key)
        self.rekeyed |= equal
        return equal

    def tail(self) -> list[_Item]:
        items = []
        if len(self.values) - self.position > _BLOCK_ITEMS:  # millions of small items take long
            check_expansion(self.values[self.position :], self.layout.what, STATE_BYTES)
        for at in range(self.position, len(self.values)):
            plain_key = key = None
            if self.layout.keys:
                plain_key, key = self._key(self.layout.keys, self.keys[at])
            items.append(self._item(at, key, plain_key))
            self.growth += items[-1].size
        return items

    def _key(self, codec: Codec, live: Any) -> tuple[Any, Any]:
        plain, key = _round_trip(codec, live, f"a key of {self.layout.what}")
        try:
            hash(plain)
        except TypeError:
            plain = ABSENT
        if plain is ABSENT or key != live:
            raise Unstorable(
                f"Cannot store {self.layout.what}: it has a {type(live).__qualname__} key that "
                "could not be looked up again. Use strings or numbers as keys."
            )
        self.rekeyed |= key is not live
        return plain, key

    def _item(self, at: int, key: Any, plain_key: Any) -> _Item:
        what = f"item {at} of {self.layout.what}"
        plain, value = _round_trip(self.layout.codec, self.values[at], what)
        self.loaded[key if self.keyed else at] = value
        size = _size(self.keyed, plain_key, plain)
        # Checked after each item: many references to one large item could fill memory first.
        self._copied += size
        if self._copied > self._limit:
            check_size(f"The start of {self.layout.what}", self._copied, self._limit)
        return _Item(key, value, plain_key, plain, size)


def _size(keyed: bool, plain_key: Any, plain: Any) -> int:
    return len(pack(plain)) + (len(pack(plain_key)) if keyed else 0)


class ItemsField:
    """A list or dict, which is stored item by item."""

    def __init__(self, layout: Layout, value: Any = ABSENT, plain: Any = ABSENT) -> None:
        self._layout = layout
        self._blocks: list[_Block] = []
        self._own = value
        # If the annotation has changed, what is stored may have another shape: it is written anew.
        self._stored = (
            layout.is_itemwise(plain) and type(value) is type(plain) and len(plain) == len(value)
        )
        if self._stored:
            keyed = layout.container is dict
            pairs = [c.items() if keyed else zip(repeat(None), c) for c in (value, plain)]
            items = [
                _Item(key, item, plain_key, stored, _size(keyed, plain_key, stored))
                for (key, item), (plain_key, stored) in zip(*pairs, strict=True)
            ]
            _append(self._blocks, items)
        self.size = sum(block.size for block in self._blocks)

    def compare(self, live: Any, patch: Patch, limit: int) -> tuple[int, Any] | None:
        layout = self._layout
        if type(live) is not layout.container:
            wanted = "dict" if layout.keys else "list"
            raise Unstorable(
                f"Cannot store {layout.what}: it holds a {type(live).__qualname__}, but is "
                f"annotated as a {wanted}. Convert the value, or change the annotation."
            )
        scan = _Scan(layout, live, self._blocks, limit)
        scan.follow()
        tail = scan.tail()
        if self._stored and live is self._own and not scan.revised and not tail:
            return None
        for operation, argument in self._operations(scan, tail).items():
            patch.setdefault(operation, {})[layout.name] = argument
        return self.size + scan.growth, (live, scan, tail)

    def _operations(self, scan: _Scan, tail: list[_Item]) -> dict[str, Any]:
        added: Any = {i.plain_key: i.plain for i in tail} if scan.keyed else [i.plain for i in tail]
        if not self._stored or (scan.position == 0 and scan.removed):
            return {"set": added}
        if scan.keyed:
            operations: dict[str, Any] = {"remove": scan.removed, "update": scan.updated | added}
        else:
            length = scan.position if scan.removed else 0
            operations = {
                "cut": scan.cut,
                "truncate": length,
                "update": scan.updated,
                "extend": added,
            }
        return {name: argument for name, argument in operations.items() if argument}

    def advance(self, move: tuple[Any, _Scan, list[_Item]], settle: bool) -> Any:
        live, scan, tail = move
        if scan.revised:
            old, self._blocks = self._blocks, []
            for index, block in enumerate(old):
                if index in scan.revised:
                    _append(self._blocks, scan.revised[index])
                else:
                    self._blocks.append(block)
        _append(self._blocks, tail)
        self.size += scan.growth
        self._stored = True
        if not settle:
            self._own = ABSENT  # so that it is rebuilt from the baseline later
        elif live is self._own and not scan.rekeyed:
            for place, value in scan.loaded.items():
                live[place] = value
        else:
            items = [item for block in self._blocks for item in block.items]
            self._own = {i.key: i.value for i in items} if scan.keyed else [i.value for i in items]
        return self._own
