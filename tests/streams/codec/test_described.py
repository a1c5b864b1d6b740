"""Values that are stored with their classes, and what a stored class name may lead to."""

import json
import random
import sys
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

import attrs
import pytest
from pydantic import BaseModel, Field, PrivateAttr
from typing_extensions import TypedDict

from perdure import Actor, ConfigError, InvalidArguments, RunParked, step, storable, wait_signal
from perdure_actors.arguments.signature import Signature
from perdure_actors.state.patches import apply_patch
from perdure_actors.state.tracker import Tracker, load_state
from perdure_streams.codec.codec import codec_for
from perdure_streams.codec.compare import same
from perdure_streams.codec.ext_types import Mark
from perdure_streams.codec.packing import canonical, pack, unpack
from perdure_streams.errors import Unreadable, Unstorable
from perdure_streams.redact.sanitizer import Sanitizer
from tests.support.processes import phase

T = TypeVar("T")
SECRET = "hunter" + "2"


class Pet(BaseModel, extra="allow"):
    name: str
    toy: Any = None
    legs: int = 4


class Dog(Pet):
    tricks: list[Any] = []
    _mood: Any = PrivateAttr(default="calm")


class Box(BaseModel, Generic[T]):
    item: T


class Key(StrEnum):
    PASSWORD = "password"


class Size(Enum):
    BIG = (1, 2)


class Pair(NamedTuple):
    left: Any
    right: Any = 0


@dataclass(slots=True)
class Slotted:
    held: Any
    more: list[int] = field(default_factory=list)


@attrs.define
class Defined:
    held: Any


@dataclass(frozen=True)
class Spot:
    x: int


class Opaque:
    loads = 0

    def __init__(self, held):
        self.held = held
        Opaque.loads += 1


storable(Opaque, dump=lambda value: [value.held], load=lambda parts: Opaque(*parts))


def stored(plain):
    return unpack(pack(plain))


def invent(rng, depth):
    if depth == 0:
        atoms = [None, True, 1, -0.0, "a", b"b", "$class", Key.PASSWORD, Size.BIG, Spot(1)]
        return rng.choice(atoms)

    def inner():
        return invent(rng, rng.randrange(depth))

    return rng.choice(
        [
            lambda: [inner() for _ in range(rng.randrange(4))],
            lambda: (inner(), inner()),
            lambda: {invent(rng, 0): inner(), "class": inner()},
            lambda: {invent(rng, 0), invent(rng, 0)},
            lambda: invent_pet(rng, inner),
            lambda: Box[rng.choice([Any, list[Pet], int | None])].model_construct(item=inner()),
            lambda: rng.choice([Pair, Slotted, Defined, Opaque])(inner()),
            lambda: rng.choice([deque([inner()], 3), OrderedDict(b=inner(), a=1)]),
        ]
    )()


def invent_pet(rng, inner):
    names = rng.sample(["name", "toy", "legs", "tricks", "other"], rng.randrange(5))
    fields = {name: rng.choice(["a", inner()]) for name in names}
    pet = rng.choice([Pet, Dog]).model_construct(**fields)
    if type(pet) is Dog and rng.random() < 0.3:
        pet._mood = inner()
    return pet


class Kennel(Actor):
    pets: list[Pet] = []
    things: dict[str, Any] = {}
    thing: Any = None
    log: list[Any] = []


@pytest.mark.parametrize("seed", range(3))
def test_whatever_is_there_comes_back(seed):
    rng, tracker, state = random.Random(seed), Tracker(Kennel, {}), {}
    for _ in range(60):
        thing, pet = invent(rng, 4), invent_pet(rng, lambda: invent(rng, 2))
        for annotation, value in (Any, thing), (Pet, pet), (list[Pet], [Pet(name="a"), pet]):
            codec, lean = codec_for(annotation), rng.random() < 0.5
            plain = codec.dump(value, "it", lean=lean)
            back = codec.load(stored(plain), "it")
            assert same(back, value), value
            assert canonical(codec.dump(back, "it", lean=lean)) == canonical(plain)
        kennel = tracker.instance
        kennel.pets = [*kennel.pets[-3:], pet]
        kennel.thing = kennel.things[rng.choice("ab")] = thing
        kennel.log = [*kennel.log[-1:], thing]
        expected = [list(kennel.pets), dict(kennel.things), thing, list(kennel.log)]
        apply_patch(state, stored(tracker.diff()))
        assert same(list(dict(load_state(Kennel, state)).values()), expected)


def test_a_value_that_needs_no_class_is_stored_without_one():
    plain = codec_for(list[Pet]).dump([Pet(name="a"), Dog(name="b")], "it", lean=True)
    assert plain == [{"name": "a"}, {Mark.CLASS: f"{__name__}:Dog", "name": "b"}]


@pytest.mark.parametrize(
    ("annotation", "name", "says"),
    [
        (Any, "this:Zen", "does not know"),
        (Any, "os:_wrap_close", "does not know"),
        (Any, ("os:_wrap_close", "builtins:int"), "does not know"),
        (Pet, f"{__name__}:Opaque", "does not fit"),
        (list[int] | Pet, f"{__name__}:Slotted", "does not fit"),
    ],
)
def test_a_name_leads_only_to_imported_data_that_fits(annotation, name, says):
    before = Opaque.loads, set(sys.modules)
    with pytest.raises(Unreadable, match=says):
        codec_for(annotation).load({Mark.CLASS: name, Mark.VALUE: [1]}, "it")
    assert Opaque.loads == before[0] and "this" not in set(sys.modules) - before[1]


def signature_for(annotation):
    def function(value): ...

    function.__annotations__ = {"value": annotation}
    return Signature(function, "function")


@pytest.mark.parametrize("key", ["$class", "class", "Mark.CLASS"])
def test_json_names_no_class(key):
    signature = signature_for(Any)
    given = json.loads(json.dumps({key: f"{__name__}:Dog", "name": "a"}))
    assert signature.load(stored(signature.dump(*signature.from_json([given], {})))) == (
        (given,),
        {},
    )


def test_a_class_may_gain_a_field_with_a_default():
    codec = codec_for(Any)
    assert codec.load({Mark.CLASS: f"{__name__}:Slotted", "held": 1}, "it") == Slotted(1, [])
    with pytest.raises(Unreadable, match=r"without Slotted\.held"):
        codec.load({Mark.CLASS: f"{__name__}:Slotted"}, "it")


def test_a_local_class_has_to_be_reached_from_the_annotation():
    class Cat(Pet):
        pass

    codec = codec_for(Pet)
    assert type(codec.load(codec.dump(Cat(name="a"), "it"), "it")) is Cat
    with pytest.raises(Unstorable, match="top level of a module"):
        codec_for(Any).dump(Cat(name="a"), "it")


def test_a_class_whose_name_leads_to_another_is_refused():
    twin = dataclass(type("Spot", (), {"__annotations__": {"x": int}, "__module__": __name__}))
    with pytest.raises(Unstorable, match="Spot could not be found again"):
        codec_for(Any).dump(twin(1), "it")


class Address(BaseModel):
    city: str = Field(alias="City")


class Careless(BaseModel, extra="ignore"):
    city: str


class Letter(TypedDict):
    to: Address


@pytest.mark.parametrize("from_json", [False, True])
def test_no_argument_loses_keys(from_json):
    def through(annotation, value):
        signature = signature_for(annotation)
        call = signature.from_json([value], {}) if from_json else ([value], {})
        return signature.load(signature.dump(*call))[0][0]

    letter = {"to": {"City": "a"}, "stamp": 1}
    assert through(list[Letter], [letter]) == [{"to": Address(City="a"), "stamp": 1}]
    assert through(Careless, {"city": "a", "zip": 1}) == Careless(city="a")
    with pytest.raises(InvalidArguments, match=r"Address has no field for 'zip'.*extra="):
        through(list[Letter], [{"to": {"City": "a", "zip": 1}}])
    with pytest.raises(InvalidArguments, match="Spot has no field for 'y'"):
        through(Spot, {"x": 1, "y": 2})


def test_a_view_masks_by_name_inside_a_description():
    value = [Pet(name="a", password=SECRET), {Key.PASSWORD: SECRET}, OrderedDict(password=SECRET)]
    shown = repr(Sanitizer().view(codec_for(Any).dump(value, "it")))
    assert "Pet" in shown and SECRET not in shown


def test_storable_refuses_what_could_not_work():
    class Lossy:
        n = 1

    with pytest.raises(ConfigError, match="cannot change how dict"):
        storable(dict, dump=list, load=dict)
    with pytest.raises(ConfigError, match="takes a class"):
        storable(Lossy(), dump=str, load=str)
    storable(Lossy, dump=lambda value: value.n, load=lambda n: n)
    with pytest.raises(Unstorable, match="Lossy"):
        codec_for(Any).dump(Lossy(), "it")


async def test_an_unknown_class_parks_the_run_until_it_is_there(app, monkeypatch):
    sent = []

    @step
    async def fetch():
        sent.append("fetched")
        return Stray(1)

    @app.task
    async def job() -> int:
        stray = await fetch()
        await wait_signal("go")
        return stray.n

    async with app.worker():
        run = await job.spawn()
        await phase(run, "waiting")
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Stray")
        async with app.worker():
            await run.signal("go")
            with pytest.raises(RunParked, match=r"Stray.*Import that class"):
                await run.result()
    async with app.worker():
        await run.resume()
        assert await run.result() == 1
    assert sent == ["fetched"]


@dataclass
class Stray:
    n: int
