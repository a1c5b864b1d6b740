"""Notices edits in place, at any depth, without a loop in Python.

A watch lists every container under some values, once. They are untouched for as long as each one
refers to the very same objects, which the garbage collector reports for all of them in one call.
Going by identity also tells 1 from True, and never reads the text of a long string.
"""

import gc
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import chain
from operator import is_
from typing import Any

from pydantic import AnyUrl, BaseModel

from perdure_streams.codec.packing import ATOMS
from perdure_streams.codec.records import is_record, shape_of

_IMMUTABLE = (Enum, AnyUrl)


def same_objects(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


class Watch:
    """Tells whether anything inside some values has been edited since they were added."""

    __slots__ = ("_dicts", "_found", "_held", "_lengths", "_nodes", "_opaque", "_sized")

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._nodes: tuple[Any, ...] = ()
        self._found: list[Any] = []
        # Lengths are compared too. Otherwise an item that moved from the end of one container to
        # the start of the next would leave the joined referents the same.
        self._sized: list[Any] = []
        self._dicts: list[Any] = []  # get_referents leaves out keys that are strings
        self._opaque = False
        self.add(values)

    def add(self, values: Iterable[Any]) -> None:
        """Watch these values too. From now on, all that is watched counts as unedited."""
        self._collect(values)
        self._nodes += tuple(self._found)  # `*` would copy a list at every check
        self._found.clear()
        self._held, self._lengths = self._look()

    def touched(self) -> bool:
        if self._opaque or not self._nodes:
            return self._opaque
        held, lengths = self._look()
        return lengths != self._lengths or not same_objects(held, self._held)

    def _look(self) -> tuple[list[Any], list[int]]:
        referents = gc.get_referents(*self._nodes)
        if self._dicts:
            referents.extend(chain.from_iterable(self._dicts))
        return referents, list(map(len, self._sized))

    def _collect(self, values: Iterable[Any]) -> None:
        for value in values:
            kind: Any = type(value)
            if kind in ATOMS:
                continue
            if kind is dict:
                self._found.append(value)
                self._sized.append(value)
                self._dicts.append(value)
                self._collect(value.values())
            elif kind is list or kind is set:
                self._found.append(value)
                self._sized.append(value)
                self._collect(value)
            elif BaseModel in kind.__mro__:
                self._collect_model(value)
            elif isinstance(value, tuple | frozenset):
                self._collect(value)
            elif is_record(kind):
                # Python makes __dict__ when it is first read, which changes the object's referents.
                self._collect([getattr(value, "__dict__", None)])
                self._found.append(value)
                self._collect([getattr(value, name, None) for name in shape_of(kind).slots])
            elif not isinstance(value, _IMMUTABLE):
                self._opaque = True

    def _collect_model(self, model: BaseModel) -> None:
        fields = model.__dict__
        self._found += (model, fields)
        if not ATOMS.issuperset(map(type, fields.values())):
            self._collect(fields.values())
        given = model.__pydantic_fields_set__
        if len(given) != len(fields):
            self._sized.append(given)
        if model.__pydantic_extra__ is not None or model.__pydantic_private__ is not None:
            self._collect((model.__pydantic_extra__, model.__pydantic_private__))
