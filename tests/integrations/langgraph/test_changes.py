"""What a node changes in its copy of the state is made again in the original."""

from collections import deque, namedtuple
from copy import deepcopy
from dataclasses import dataclass

import attrs
import pytest

from perdure import NotDurable
from perdure.integrations.langgraph.changes import Watched, apply
from tests.integrations.langgraph.graphs import Answer

Pair = namedtuple("Pair", "left right")


@dataclass(slots=True)
class Slotted:
    items: list
    count: int = 0


@attrs.define
class Defined:
    name: str


EDITS = {
    "nothing": lambda state: None,
    "append": lambda state: state["list"].append(4),
    "reorder and edit": lambda state: (state["list"].reverse(), state["list"][0].update(a=2)),
    "set": lambda state: state["set"].symmetric_difference_update({1, 5}),
    "deque": lambda state: state["deque"].append(3),
    "empty": lambda state: state["empty"].update(a=[]),
    "key": lambda state: state["list"][2].clear(),
    "model": lambda state: setattr(state["pair"].left, "item", "new"),
    "attrs": lambda state: setattr(state["pair"].right, "name", "new"),
    "slots": lambda state: (state["slots"].items.pop(), setattr(state["slots"], "count", 1)),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_reaches_the_original_only_through_its_record(name):
    state = {
        "list": [1, 2, {"a": 1}],
        "empty": {},
        "set": {1, 2},
        "deque": deque([1, 2], maxlen=2),
        "pair": Pair(Answer(item="old"), Defined("old")),
        "slots": Slotted([1]),
    }
    before, expected, watched = deepcopy(state), deepcopy(state), Watched(state)
    EDITS[name](watched.value)
    EDITS[name](expected)
    assert state == before and bool(watched.changes()) == (name != "nothing")
    apply(deepcopy(watched.changes()), state)
    assert state == expected


class Memory:
    def __init__(self, client=None):
        self.count, self._items, self.client = 0, [], client


@pytest.mark.parametrize(
    "edit", [lambda own: own._items.append(1), lambda own: setattr(own, "count", 1)]
)
def test_a_change_to_an_object_of_the_users_class_is_refused(edit):
    watched = Watched({"own": (own := Memory()), "cached": Memory(client=object())})
    watched.value["cached"]._items.append(1)
    assert watched.value["own"] is own and watched.changes() == []
    edit(own)
    with pytest.raises(NotDurable, match="changed the Memory"):
        watched.changes()
