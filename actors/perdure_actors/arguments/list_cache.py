"""Long lists that a run gives its steps again and again, such as a chat's history.

A list argument is identified block by block. So a block whose items are the same objects as at the
last call, and have not been edited, need not be taken apart, checked and hashed again. A call's
identity is the same whether or not anything was remembered.
"""

from typing import Any, NamedTuple

from perdure_actors.state.mutations import Watch, same_objects
from perdure_streams.codec.codec import Codec
from perdure_streams.codec.packing import abridged, block_digest

#: Recorded calls are found by their identity, so this is part of the stored format.
BLOCK = 32


class _Block(NamedTuple):
    """`BLOCK` neighbouring items of a list, with their plain form and its digest."""

    items: tuple[Any, ...]
    watch: Watch
    plain: list[Any]
    digest: bytes


class _History:
    """The list that one parameter was last given, in blocks."""

    def __init__(self, second: Any) -> None:
        self.second = second
        self.blocks: list[_Block] = []
        self.plain: list[Any] | None = None

    def dump(self, codec: Codec, given: list[Any], valid: list[Any]) -> list[Any] | None:
        blocks, plain = [], []
        end = len(given) - len(given) % BLOCK
        for index, at in enumerate(range(0, end, BLOCK)):
            items = tuple(given[at : at + BLOCK])
            block = self.blocks[index] if index < len(self.blocks) else None
            if block is None or not same_objects(block.items, items) or block.watch.touched():
                if (part := codec.dump_items(valid[at : at + BLOCK])) is None:
                    return None
                block = _Block(items, Watch(items), part, block_digest(part))
            blocks.append(block)
            plain += block.plain
        if (tail := codec.dump_items(valid[end:])) is None:
            return None
        self.blocks, self.plain = blocks, plain + tail
        return self.plain


class ListCache(dict[object, _History]):
    """The long lists that one run last gave its steps, by parameter."""

    __slots__ = ()

    def dump(self, parameter: object, codec: Codec, given: Any, valid: Any) -> list[Any] | None:
        """The plain form of `valid`, which is `given` validated, or None if this is of no help."""
        if not (type(given) is type(valid) is list and BLOCK <= len(given) == len(valid)):
            return None
        history = self.get(parameter)
        # Watching has its cost, so it begins when a list is seen again. A list is known by its
        # second item, since the first is often a system prompt made anew for each call.
        if history is None or history.second is not given[1]:
            self[parameter] = _History(given[1])
            return None
        try:
            return history.dump(codec, given, valid)
        except RecursionError:  # in a part of `given` that validation leaves out
            return None

    def identify(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What stands for these plain arguments in a digest."""
        for name, plain in arguments.items():
            if type(plain) is list and len(plain) >= BLOCK:
                arguments = arguments | {name: self._abridged(plain)}
        return arguments

    def _abridged(self, plain: list[Any]) -> Any:
        end = len(plain) - len(plain) % BLOCK
        for history in self.values():
            if history.plain is plain:
                return abridged([block.digest for block in history.blocks], plain[end:])
        digests = [block_digest(plain[at : at + BLOCK]) for at in range(0, end, BLOCK)]
        return abridged(digests, plain[end:])
