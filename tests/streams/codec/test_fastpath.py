"""The copier that goes by types must accept nothing that a trial would refuse."""

import random
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PydanticUserError,
    TypeAdapter,
    create_model,
    field_validator,
)
from typing_extensions import TypedDict

from perdure_streams.codec import codec
from perdure_streams.codec.codec import Codec
from perdure_streams.codec.fastpath import copier
from perdure_streams.codec.flatten import TypedFlattener
from perdure_streams.codec.packing import pack, unpack
from perdure_streams.errors import Unstorable


class Role(StrEnum):
    USER = "user"


class Text(str):
    __slots__ = ()


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: float = 9


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    name: str | None = None


class Kitten(Cat):
    pass


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: str = Field(alias="a")


class Secretive(BaseModel):
    _seen: int = 0


@dataclass
class Spot:
    cat: Cat


def secretive(seen):
    value = Secretive()
    value._seen = seen
    return value


ODD = [None, True, 1, 2**70, 1.0, "", " A ", "\ud800", Text("cat"), Role.USER, b"x", (), {1}, Cat()]
# Each annotation, with values that fit it or very nearly do.
LEAVES = [
    (str, ["a", " A ", "\ud800"]),
    (int, [1, 2**70]),
    (float, [0.5, float("nan"), -0.0, 1, 2**60 + 1]),
    (bytes | bool, [b"\xff", False]),
    (float | int | None, [1, 1.0, None]),
    (Annotated[float | int, Field(union_mode="left_to_right")], [1, 2**60 + 1, 1.0]),
    (Any, [{"a": [1, (2,)]}, [Role.USER], Decimal("1.0")]),
    (Annotated[int, Field(gt=0)], [1, 0]),
    (Annotated[list[int], Field(max_length=1)], [[1], [1, 2]]),
    (Annotated[str, AfterValidator(str.lower)], ["a", "A"]),
    (Literal["cat", "dog"], ["cat", "cow"]),
    (Literal[1, "a"], [1, True]),
    (Role, [Role.USER, "user"]),
    (datetime, [datetime(2026, 1, 2, tzinfo=UTC)]),
    (Cat, [Cat(), Cat(lives=1), Kitten(), Cat().model_copy(update={"stray": 1})]),
    (Cat | Dog, [Cat(), Dog(name="a")]),
    (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        [Cat(), Dog(kind="pup"), Kitten(), Dog.model_construct(kind="cat")],
    ),
    (Swapped, [Swapped(b=1, a="x"), Swapped.model_construct(b=1)]),
    (Secretive, [secretive(0), secretive(1)]),
    (Spot, [Spot(Cat()), Spot(Kitten())]),
]
SETTINGS = [
    *[{}] * 6,
    {"strict": True, "extra": "forbid"},
    {"extra": "allow"},
    {"str_strip_whitespace": True},
    {"allow_inf_nan": False},
    {"use_enum_values": True},
    {"validate_default": True},
]


def invent(rng, depth):
    """An annotation, and a function that makes values for it, a few of them wrong."""
    annotation, make = invent_container(rng, depth - 1) if depth else (None, None)
    if make is None:
        annotation, values = rng.choice(LEAVES)
        return annotation, lambda: rng.choice(ODD if rng.random() < 0.08 else values)
    return annotation, lambda: rng.choice(ODD) if rng.random() < 0.03 else make()


def invent_container(rng, depth):
    inner, make = invent(rng, depth)
    shape = rng.choice(["list", "dict", "optional", "model", "model", "dataclass", "typed", "leaf"])
    if shape == "list":
        return list[inner], lambda: [make() for _ in range(rng.randrange(3))]
    if shape == "dict":
        key, keys = rng.choice([(str, ["a", "a", Role.USER]), (int, [1, 1, True]), (Any, [(1,)])])
        return dict[key, inner], lambda: {rng.choice(keys): make()}
    if shape == "optional":
        return inner | None, lambda: rng.choice([None, make()])
    if shape == "leaf":
        return None, None
    other, make_other = invent(rng, depth)
    more = [dict, lambda: {"default": make_other()}]
    if shape == "dataclass":
        last = field(default=None, init=rng.random() < 0.8)
        record = make_dataclass("Made", [("type", inner), ("default", other, last)])
        return record, lambda: altered(record(make()), rng.choice(more)())
    if shape == "typed":

        class Typed(TypedDict, total=rng.random() < 0.5):
            type: inner
            default: other

        return Typed, lambda: {rng.choice(["type", Text("type")]): make(), **rng.choice(more)()}
    default = rng.choice([..., None, " A ", Field(default_factory=list)])
    cls = create_model(
        "Made", __config__=rng.choice(SETTINGS), type=(inner, ...), default=(other, default)
    )
    extra = [{}, {}, {}, {"extra": 1}, {"extra": Role.USER}]
    return cls, lambda: cls.model_construct(type=make(), **rng.choice(more)(), **rng.choice(extra))


def altered(record, fields):
    vars(record).update(fields)
    return record


def outcome(subject, value, lean):
    try:
        return pack(subject.dump(value, "it", lean=lean))
    except Unstorable as error:
        return str(error)


@pytest.mark.parametrize("seed", range(3))
def test_going_by_types_agrees_with_a_trial(seed, monkeypatch):
    rng, copied = random.Random(seed), 0
    for _ in range(120):
        try:
            annotation, make = invent(rng, 3)
        except PydanticUserError:  # init=False under extra="allow"
            continue
        cases = [(make(), rng.random() < 0.5) for _ in range(25)]
        quick, slow = Codec(annotation), Codec(annotation)
        with monkeypatch.context() as patch:
            patch.setattr(codec, "copier", lambda *_: None)
            slow.direct = frozenset()
            expected = [outcome(slow, *case) for case in cases]
        assert [outcome(quick, *case) for case in cases] == expected, annotation
        copy = copier(TypeAdapter(annotation).core_schema, TypedFlattener(lean=False))
        for value, _ in cases:
            with suppress(Exception):
                copy(value)
                copied += 1
    assert copied > 300


def test_a_copy_shares_nothing():
    class Page(BaseModel):
        tags: list[str]
        meta: dict[str, int]

    page = Page(tags=["a"], meta={"n": 1})
    plain = Codec(list[Page]).dump([page], "it")
    page.tags.clear()
    page.meta.clear()
    page.tags = None
    assert plain == [{"tags": ["a"], "meta": {"n": 1}}]


def test_a_validator_sees_its_neighbours():
    class Span(BaseModel):
        start: int
        end: int

        @field_validator("end")
        @classmethod
        def ordered(cls, end, info):
            assert end >= (info.data or {}).get("start", 0)
            return end

    subject, span = Codec(Span), Span.model_construct(start=2, end=1)
    assert subject.load(subject.dump(span, "it"), "it") == span


def test_what_is_too_deep_to_load_is_refused():
    class Link(BaseModel):
        next: "Link | None" = None

    chain, subject, outcomes = Link(), Codec(Link), set()
    for depth in range(270):
        chain = Link(next=chain)
        if depth in (50, *range(250, 260)):
            try:
                plain = subject.dump(chain, "it")
            except Unstorable:
                outcomes.add("refused")
            else:
                outcomes.add(type(subject.load(unpack(pack(plain)), "it")))
    assert outcomes == {Link, "refused"}
