import copy
import random

import pytest
from pydantic import BaseModel, Field

from perdure import Unstorable
from perdure.lowlevel import TrackedDict
from perdure_actors.state.patches import apply_patch
from perdure_actors.state.tracker import Tracker
from perdure_streams.codec.packing import pack, unpack


class State(BaseModel):
    items: TrackedDict[int, tuple[int, str]] = Field(default_factory=TrackedDict)


def edit(state, numbers):
    items, key, value = state.items, numbers.randrange(30), (numbers.randrange(999), "x")
    match numbers.randrange(40):
        case 0:
            items.clear()
        case 1:
            state.items = TrackedDict(reversed(items.items()))
        case 2 if items:
            items.popitem()
        case 3:
            items.update({key: value})
        case 4:
            items |= {key: value}
        case 5:
            items.setdefault(key, value)
        case 6 | 7 if key in items:
            del items[key]
        case 8 | 9 | 10 | 11:
            items.pop(key, None)
        case _:
            items[key] = value


@pytest.mark.parametrize("seed", range(5))
def test_its_patches_fold_to_its_items_in_order(seed):
    numbers, tracker, folded = random.Random(seed), Tracker(State, {}), {}
    apply_patch(folded, tracker.diff())
    for _ in range(200):
        for _ in range(numbers.randrange(8)):
            edit(tracker.instance, numbers)
        if numbers.random() < 0.1:
            tracker.rollback()
        elif patch := tracker.diff(settle=numbers.random() < 0.8):
            apply_patch(folded, unpack(pack(patch)))
        items = tracker.instance.items
        assert list(items.items()) == list(folded["items"].items())
        assert items.size == sum(len(pack(k)) + len(pack(v)) for k, v in items.items())


def test_a_patch_has_only_what_was_touched():
    tracker = Tracker(State, {"items": {n: (n, "x") for n in range(1000)}})
    items = tracker.instance.items
    items[5], items[-1] = (0, "y"), (0, "brief")
    del items[7], items[-1]
    assert tracker.diff() == {"remove": {"items": {7: None}}, "update": {"items": {5: (0, "y")}}}
    assert tracker.diff() is None


def test_what_is_derived_lasts_until_a_change_is_undone():
    tracker = Tracker(State, {"items": {}})
    tracker.instance.items.derived = "index"
    tracker.instance.items[1] = (1, "x")
    tracker.diff()
    assert tracker.instance.items.derived == "index"
    assert copy.deepcopy(tracker.instance.items) == {1: (1, "x")}
    del tracker.instance.items[1]
    tracker.rollback()
    assert tracker.instance.items.derived is None


@pytest.mark.parametrize("wrong", [{}, TrackedDict({1: [1]}), TrackedDict({1: (1, object())})])
def test_what_it_cannot_follow_is_refused(wrong):
    tracker = Tracker(State, {"items": {}})
    tracker.instance.items = wrong
    with pytest.raises(Unstorable):
        tracker.diff()
