import copy
import random
from collections import deque
from dataclasses import dataclass
from typing import Any
from uuid import UUID, uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, model_validator

from perdure_actors.state import diff
from perdure_actors.state.patches import apply_patch
from perdure_actors.state.tracker import Tracker, load_state
from perdure_streams.codec.packing import pack, unpack
from perdure_streams.errors import LimitExceeded, Unreadable, Unstorable


class Message(BaseModel):
    text: str
    meta: dict[str, Any] = {}


@dataclass
class Spot:
    path: list[int]


@dataclass(slots=True)
class Slim:
    path: list[int]


class Case(BaseModel):
    history: list[Message] = []
    index: dict[str, Any] = {}
    loose: list = []
    other: list = []
    last: Message | None = None
    spots: dict[int, tuple[Spot, Slim]] = {}
    queue: deque[int] = deque()
    count: int = 0
    _cache: list = []


def settled(cls=Case, **stored):
    tracker = Tracker(cls, stored)
    tracker.diff()
    return tracker, tracker.instance


def test_the_first_patch_holds_the_defaults():
    class Fresh(BaseModel):
        id: UUID = Field(default_factory=uuid4)
        items: list[int] = []
        old: int = 0

    tracker = Tracker(Fresh, {"old": 1})
    assert tracker.diff() == {"set": {"id": tracker.instance.id, "items": []}}
    assert tracker.diff() is None


@pytest.mark.parametrize(
    "stored", [{"one": {}}, {"many": [{"id": UUID(int=1)}, {}]}, {"keyed": {"a": {}}}]
)
def test_a_nested_default_that_differs_at_each_load_is_stored_once(stored):
    class Item(BaseModel):
        id: UUID = Field(default_factory=uuid4)

    class Shelf(BaseModel):
        one: Item | None = None
        many: list[Item] = []
        keyed: dict[str, Item] = {}

    tracker, shelf = settled(Shelf, **stored)
    again = Tracker(Shelf, tracker.stored())
    assert again.instance == shelf
    assert again.diff() is None


def test_patches_hold_only_what_changed():
    history = [{"text": str(n), "meta": {}} for n in range(500)]
    tracker, case = settled(history=history, index={"a": 1, "b": 2, "c": 3})
    case.history[3].meta["seen"] = True
    case.history.append(Message(text="new"))
    case.index["a"] = True
    del case.index["b"]
    case.count = 0
    assert repr(sorted(tracker.diff().items())) == repr(
        [
            ("extend", {"history": [{"text": "new", "meta": {}}]}),
            ("remove", {"index": {"b": None}}),
            (
                "update",
                {"history": {3: {"text": "3", "meta": {"seen": True}}}, "index": {"a": True}},
            ),
        ]
    )
    case.history = copy.deepcopy(case.history)
    assert tracker.diff() is None


def test_a_history_that_is_kept_short_stores_only_the_difference():
    tracker, case = settled(history=[{"text": str(n), "meta": {}} for n in range(500)])
    new = {"text": "new", "meta": {}}
    case.history = [*case.history[2:], Message(text="new")]
    assert tracker.diff() == {"cut": {"history": [0, 2]}, "extend": {"history": [new]}}
    case.history[1:300] = [Message(text="new")]
    assert tracker.diff() == {"cut": {"history": [2, 300]}, "update": {"history": {1: new}}}
    case.history[2], case.history[-1] = case.history[-1], case.history[2]
    assert list(tracker.diff()) == ["update"]
    assert load_state(Case, tracker.stored()).history == case.history


def pick(items, n):
    return items[n % len(items)]


def rename(mapping):
    key, value = mapping.popitem()
    mapping[key + "'"] = value


def move_to_end(mapping, n):
    key = pick(list(mapping), n)
    mapping[key] = mapping.pop(key)


EDITS = [
    lambda c, n: c.history.extend([Message(text=str(n))] * n),
    lambda c, n: c.history.pop(n),
    lambda c, n: c.history.reverse(),
    lambda c, n: c.history.__delitem__(slice(n // 3, n)),
    lambda c, n: c.history.__setitem__(slice(n), [Message(text="summary")]),
    lambda c, n: setattr(c, "history", c.history[n:]),
    lambda c, n: c.other.extend([n % 2, n % 3] * n),
    lambda c, n: c.other.pop(n),
    lambda c, n: setattr(pick(c.history, n), "text", "edited"),
    lambda c, n: pick(c.history, n).meta.update(k=pick([1, True, 1.0], n)),
    lambda c, n: rename(pick(c.history, n).meta),
    lambda c, n: setattr(c, "last", pick(c.history, n)),
    lambda c, n: setattr(c, "history", c.history[:n]),
    lambda c, n: c.index.update({str(k): [k] for k in range(n)}),
    lambda c, n: c.index.update(shared=c.loose),
    lambda c, n: pick(list(c.index.values()), n).append(n),
    lambda c, n: c.index.pop(str(n)),
    lambda c, n: move_to_end(c.index, n),
    lambda c, n: rename(c.index),
    lambda c, n: setattr(c, "index", dict(reversed(c.index.items()))),
    lambda c, n: c.loose.append([[1], [2], {n}]),
    lambda c, n: pick(c.loose, n)[1].insert(0, pick(c.loose, n)[0].pop()),
    lambda c, n: pick(c.loose, n)[2].add(n),
    lambda c, n: c.loose.clear(),
    lambda c, n: setattr(c, "other", c.loose),
    lambda c, n: c.spots.update({n % 2: (Spot([]), Slim([]))}),
    lambda c, n: c.spots[0][n % 2].path.append(n),
    lambda c, n: setattr(c.spots[1][n % 2], "path", [n]),
    lambda c, n: c.queue.append(n),
]


def edit(case, number, n):
    try:
        EDITS[number](case, n)
    except (LookupError, ZeroDivisionError, TypeError, AttributeError):
        return False
    return True


def exact(case):
    return pack(unpack(pack({**case.model_dump(), "queue": list(case.queue)})))


def run_rounds(rounds):
    """The tracked instance must do just what one reloaded after every run does."""
    tracker, _ = settled()
    folded = copy.deepcopy(tracker.stored())
    twin = load_state(Case, folded)
    for edits, ending in rounds:
        for number, n in edits:
            assert edit(tracker.instance, number, n) == edit(twin, number, n)
        if ending == "rollback":
            tracker.rollback()
        else:
            apply_patch(folded, unpack(pack(tracker.diff(settle=ending == "end") or {})))
            assert exact(load_state(Case, folded)) == exact(twin)
        if ending != "commit":
            twin = load_state(Case, folded)
        assert exact(tracker.instance) == exact(twin)
        assert pack(tracker.stored()) == pack(folded)


ENDINGS = ["end", "end", "commit", "rollback"]
edits = st.lists(st.tuples(st.integers(0, len(EDITS) - 1), st.integers(0, 7)), max_size=5)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(edits, st.sampled_from(ENDINGS)), max_size=12))
def test_any_edits_match_a_reload(rounds):
    run_rounds(rounds)


@pytest.mark.parametrize("seed", range(8))
def test_long_histories_match_a_reload_across_blocks(seed, monkeypatch):
    monkeypatch.setattr(diff, "_BLOCK_ITEMS", 3)
    rng = random.Random(seed)
    run_rounds(
        ([(rng.randrange(len(EDITS)), rng.randrange(8)) for _ in range(3)], rng.choice(ENDINGS))
        for _ in range(200)
    )


def test_a_commit_keeps_the_handlers_references_alive():
    tracker, case = settled()
    case.history.append(reply := Message(text="draft"))
    tracker.diff(settle=False)
    reply.text = "final"
    assert tracker.diff() == {"update": {"history": {0: {"text": "final", "meta": {}}}}}


def test_what_is_not_a_field_is_forgotten():
    tracker, case = settled()
    for forget in (tracker.diff, tracker.rollback):
        case._cache.append(1)
        vars(case)["stray"] = 1
        forget()
        assert tracker.instance._cache == [] and not hasattr(tracker.instance, "stray")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("count", "1"),
        ("count", True),
        ("history", ()),
        ("history", [{"text": "a"}]),
        ("index", {1: 1}),
    ],
)
def test_a_wrong_type_leaves_the_baseline(name, value):
    tracker, case = settled()
    before = copy.deepcopy(tracker.stored())
    case.loose.append(1)
    setattr(case, name, value)
    with pytest.raises(Unstorable, match=f"field {name} of Case"):
        tracker.diff()
    assert tracker.stored() == before
    tracker.rollback()
    assert tracker.instance == Case() and tracker.diff() is None


def test_a_state_that_would_not_load_is_not_written():
    class Account(BaseModel):
        entries: list[int] = []
        tags: list[str] = Field(default=[], max_length=1)
        _total: int = 0

        @model_validator(mode="after")
        def solvent(self):
            self._total = sum(self.entries)
            assert self._total >= 0
            return self

    tracker, account = settled(Account)
    account.entries.append(5)
    assert tracker.diff() == {"extend": {"entries": [5]}} and tracker.instance._total == 5
    for name, more in (("entries", [-6]), ("tags", ["a", "b"])):
        getattr(tracker.instance, name).extend(more)
        with pytest.raises(Unstorable):
            tracker.diff()
        tracker.rollback()
    assert tracker.stored() == {"entries": [5], "tags": []}


def test_the_limit_follows_growth_and_shrinkage(monkeypatch):
    monkeypatch.setattr(Tracker.__init__, "__defaults__", (10_000,))
    tracker, case = settled(loose=["x" * 4000])
    for n in range(10):
        case.index.clear()
        case.index[str(n)] = "y" * 4000
        tracker.diff()
    case.last = Message(text="z" * 4000)
    with pytest.raises(LimitExceeded, match="state of Case"):
        tracker.diff()
    case.loose.pop()
    assert tracker.diff()["set"]["loose"] == []


@pytest.mark.parametrize("load", [Tracker, load_state])
@pytest.mark.parametrize("stored", [{"renamed": 1}, {"count": "many"}])
def test_stored_state_that_does_not_fit(load, stored):
    with pytest.raises(Unreadable, match=f"{next(iter(stored))}.*version=.*migrate"):
        load(Case, stored)


junk = st.recursive(
    st.none() | st.integers(-2, 3) | st.sampled_from(["a", "d"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "d", 0, -1]), inner),
    max_leaves=5,
)
operations = st.sampled_from(["set", "cut", "truncate", "remove", "update", "extend", "other"])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(junk | st.dictionaries(operations, junk | st.dictionaries(st.sampled_from("ad"), junk)))
def test_a_damaged_patch_is_unreadable_or_leaves_a_state(patch):
    state = {"a": [1, 2], "d": {"a": 1}}
    try:
        apply_patch(state, patch)
    except Unreadable:
        return
    assert set(state) == {"a", "d"} and "other" not in patch
