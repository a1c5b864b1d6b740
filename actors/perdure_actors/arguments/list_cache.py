"""Long lists that a run or an actor gives its steps again and again, such as a chat's history.

A list argument is identified block by block. So a block whose items are the same objects as at the
last call, and have not been edited, need not be taken apart, checked and hashed again. A call's
identity is the same whether or not anything was remembered.
"""

from contextlib import suppress
from functools import cached_property
from itertools import count
from operator import is_
from typing import Any

from perdure_actors.state.mutations import Watch
from perdure_streams.codec.codec import Codec
from perdure_streams.codec.packing import abridged, block_digest

#: Recorded calls are found by their identity, so this is part of the stored format.
BLOCK = 32
# A shorter list is as quickly taken apart again.
SHORTEST = 8


class _Block:
    """Up to `BLOCK` neighbouring items of a list, as given and validated, and their plain form."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.valid: list[Any] = []
        self.plain: list[Any] = []
        self._watch = Watch()

    def begins(self, items: list[Any]) -> bool:
        """Whether these start with its own, unedited."""
        same = len(items) >= len(self.items) and all(map(is_, self.items, items))
        return same and not self._watch.touched()

    def extend(self, items: list[Any], valid: list[Any], plain: list[Any]) -> None:
        self._watch.add(items)
        self.items += items
        self.valid += valid
        self.plain += plain

    @cached_property
    def digest(self) -> bytes:
        """Only for a full one."""
        return block_digest(self.plain)


class _History:
    """The list that one parameter was last given, in blocks."""

    def __init__(self, second: Any) -> None:
        self.second = second
        self.blocks: list[_Block] = []
        self.plain: list[Any] | None = None
        self.is_from_another_run = False

    def dump(self, codec: Codec, given: list[Any], valid: list[Any]) -> list[Any] | None:
        if self.is_from_another_run:
            self._keep_if_as_valid(valid)
        blocks, plain = [], []
        for index, at in enumerate(range(0, len(given), BLOCK)):
            items = given[at : at + BLOCK]
            is_known = index < len(self.blocks) and self.blocks[index].begins(items)
            block = self.blocks[index] if is_known else _Block()
            if (known := len(block.items)) < len(items):
                if (part := codec.dump_items(new := valid[at + known : at + BLOCK])) is None:
                    return None
                block.extend(items[known:], new, part)
            blocks.append(block)
            plain += block.plain
        self.blocks, self.plain = blocks, plain
        return plain

    def _keep_if_as_valid(self, valid: list[Any]) -> None:
        """A validator may go by the run, and this run's replay will remember no other."""
        blocks, self.blocks, self.is_from_another_run = self.blocks, [], False
        with suppress(Exception):  # an array's comparison has no truth value
            self.blocks = [
                block if block.valid == valid[at : at + len(block.valid)] else _Block()
                for at, block in zip(count(0, BLOCK), blocks)
            ]


class ListCache(dict[object, _History]):
    """The long lists that were last given to steps, by parameter. An actor's outlasts its runs."""

    __slots__ = ()

    def next_run(self) -> None:
        for history in self.values():
            history.is_from_another_run = True

    def dump(self, parameter: object, codec: Codec, given: Any, valid: Any) -> list[Any] | None:
        """The plain form of `valid`, which is `given` validated, or None if this is of no help."""
        if not (type(given) is type(valid) is list and SHORTEST <= len(given) == len(valid)):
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
                return abridged([b.digest for b in history.blocks[: end // BLOCK]], plain[end:])
        digests = [block_digest(plain[at : at + BLOCK]) for at in range(0, end, BLOCK)]
        return abridged(digests, plain[end:])
