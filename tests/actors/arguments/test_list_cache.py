import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic
import pytest
from pydantic import BaseModel, BeforeValidator, Field

from perdure_actors.arguments.list_cache import BLOCK, ListCache
from perdure_actors.arguments.signature import Signature
from perdure_streams.codec.codec import codec_for
from perdure_streams.codec.compare import difference
from perdure_streams.codec.packing import canonical
from perdure_streams.errors import InvalidArguments, Unstorable


class Message(BaseModel):
    text: str
    tags: list[Any] = []
    name: str | None = None


def signature_of(annotation):
    def ask(history): ...

    ask.__annotations__ = {"history": annotation}
    return Signature(ask, "ask")


def identity(signature, history, histories):
    plain = signature.dump((history,), {}, histories)
    return plain, canonical(histories.identify(plain))


def fields(item):
    return item if type(item) is dict else vars(item)


EDITS = [
    lambda h, at, make: h.extend(make(str(n)) for n in range(at % 9)),
    lambda h, at, make: h.pop(at),
    lambda h, at, make: h.pop(),
    lambda h, at, make: h.__setitem__(at, make("other")),
    lambda h, at, make: fields(h[at]).update(text=f"edit {at}"),
    lambda h, at, make: fields(h[at])["tags"].append([at]),
    lambda h, at, make: fields(h[at])["tags"].__setitem__(0, [1, True, 1.0][at % 3]),
    lambda h, at, make: type(h[at]) is dict or setattr(h[at], "name", None),
]


def as_model(text):
    return Message(text=text, tags=[1])


def as_dict(text):
    return {"text": text, "tags": [1]}


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (list[Message], as_model),
        (Sequence[Message], as_model),
        (list[Message], as_dict),
        (list[dict[str, Any]], as_dict),
        (Any, as_dict),
        (Any, as_model),
    ],
)
@pytest.mark.parametrize("length", [BLOCK // 2, 3 * BLOCK])
def test_remembering_changes_neither_the_arguments_nor_the_identity(annotation, make, length):
    signature, histories, rng = signature_of(annotation), ListCache(), random.Random(1)
    history, seen = [make(str(n)) for n in range(length)], {}
    for _ in range(120):
        if rng.random() < 0.3:
            histories.next_run()
        rng.choice(EDITS)(history, rng.randrange(len(history)), make)
        plain, digest = identity(signature, history, histories)
        fresh, fresh_digest = identity(signature, history, ListCache())
        assert (canonical(plain), digest) == (canonical(fresh), fresh_digest)
        assert seen.setdefault(digest, canonical(plain)) == canonical(plain)
        fields(signature.load(plain)[0][0][0])["tags"].append("the step's own")


def test_an_unchanged_block_is_not_dumped_again():
    signature, histories = signature_of(list[Message]), ListCache()
    history = [as_model(str(n)) for n in range(2 * BLOCK)]
    _, before = (signature.dump((history,), {}, histories)["history"] for _ in range(2))
    history[-1].text = "edited"
    after = signature.dump((history,), {}, histories)["history"]
    assert after[0] is before[0] and after[-1]["text"] == "edited"


def test_a_validator_that_goes_by_the_run_is_not_answered_from_another_run():
    tenant = ["a"]
    signature = signature_of(list[Annotated[str, BeforeValidator(lambda text: tenant[0])]])
    histories, history = ListCache(), ["a"] * (BLOCK + 3)
    for _ in range(2):
        signature.dump((history,), {}, histories)
    tenant[0] = "b"
    histories.next_run()
    assert identity(signature, history, histories) == identity(signature, history, ListCache())


def test_a_remembered_history_is_refused_as_any_other():
    signature, histories = signature_of(list[Message]), ListCache()
    history = [as_model(str(n)) for n in range(2 * BLOCK)]
    for _ in range(2):
        signature.dump((history,), {}, histories)
    with pytest.raises(InvalidArguments, match=str(2 * BLOCK)):
        signature.dump(([*history, 5],), {}, histories)
    history[40].tags.append(object())
    with pytest.raises(Unstorable, match=r"at \[40\]\.tags"):
        signature.dump((history,), {}, histories)


class Open(BaseModel, extra="allow"):
    pass


class Tree(BaseModel):
    rows: dict[str, list[int]]
    below: list["Tree"] = []


class Loose(BaseModel):
    held: Any
    below: list["Loose"] = []


@dataclass
class Spot:
    path: list


def take(value):
    return value.pop()


def containers(value):
    inner = [vars(value), value.__pydantic_extra__] if isinstance(value, BaseModel) else None
    if type(value) in (list, dict, set, tuple):
        inner = value.values() if type(value) is dict else value
    elif type(value) is Spot:
        inner = [value.path]
    own = {id(value)} if type(value) in (list, dict, set) else set()
    return own.union(*map(containers, inner or ()))


@pytest.mark.parametrize(
    ("annotation", "plain"),
    [
        (list[str], ["a"]),
        (set[int], {1}),
        (list, [[1]]),
        (dict[str, Any], {"a": [1]}),
        (tuple[list[int], ...], ([1],)),
        (list[int] | list[list[int]] | None, [[1]]),
        (Tree, {"rows": {"a": [1]}, "below": [{"rows": {}}]}),
        (Loose, {"held": 1, "below": [{"held": [1]}]}),
        (Open, {"more": [1]}),
        (Spot, {"path": [[1]]}),
        (Annotated[int, BeforeValidator(take)], [1]),
        (Annotated[list[int], Field(min_length=1)], [1]),
        (pydantic.SkipValidation[list[int]], [1]),
    ],
)
def test_a_loaded_copy_shares_and_changes_nothing(annotation, plain):
    before = copy.deepcopy(plain)
    loaded = codec_for(annotation).load_copy(plain, "it")
    assert plain == before and not containers(plain) & containers(loaded)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, True),
        (0.0, -0.0),
        ([1], (1,)),
        ([[1], []], [[], [1]]),
        ({1: 1}, {True: 1}),
        ({"a": 1}, {"b": 1}),
        ({"a": [1]}, {"a": [2]}),
        ({1}, {2}),
        (Message(text="a"), Message(text="b")),
        (Open(a=1), Open(a=2)),
    ],
)
def test_one_difference_deep_in_a_long_list_is_found(one, other):
    def rows(odd):
        return [
            Loose(held=[n, "a", None, copy.deepcopy(odd if n == 7 else one)]) for n in range(20)
        ]

    assert difference(rows(one), rows(one)) is None
    assert difference(rows(one), rows(other)).place.startswith("[7].held[3]")
