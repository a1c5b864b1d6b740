import io
import threading
import traceback
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from enum import Enum, StrEnum
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, SecretStr, computed_field
from typing_extensions import TypedDict

from perdure_streams.codec.codec import codec_for
from perdure_streams.codec.packing import pack, unpack
from perdure_streams.errors import ConfigError, Unreadable, Unstorable
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.vault import Vault

T = TypeVar("T")
SECRET = "hunter" + "2"


class Note(BaseModel, frozen=True):
    text: str


class LongNote(Note, frozen=True):
    pass


class Twin(BaseModel):
    text: str


class Awkward(BaseModel, strict=True, extra="forbid"):
    name: str = Field(alias="Name")
    hidden: int = Field(default=0, exclude=True)
    key: SecretStr | None = None
    _scratch: int = 0

    @computed_field
    @cached_property
    def upper(self) -> str:
        return self.name.upper()

    @pydantic.field_serializer("name")
    def mask(self, value):
        return "***"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Box(BaseModel, Generic[T], extra="allow"):
    item: T


class Row(TypedDict):
    at: tuple[int, int]


class Point(NamedTuple):
    x: int


class Colour(Enum):
    RED = (1, 0)


class Role(StrEnum):
    USER = "user"


@dataclass
class Job:
    notes: list[Note]
    size: int = field(init=False)

    def __post_init__(self):
        self.size = len(self.notes)


def awkward(**private):
    value = Awkward(Name="a", hidden=3, key=SecretStr(SECRET))
    assert value.upper == "A"
    value.__pydantic_private__.update(private)
    return value


def through(annotation, value, **options):
    codec = codec_for(annotation)
    return codec.load(unpack(pack(codec.dump(value, "it", **options))), "it")


NOTES = [Note(text=str(n)) for n in range(20)]
KEPT = [
    (None, None),
    (int | str | None, "1"),
    (Any, {"a": [(1, {2}), b"x", Decimal("1.0")]}),
    (set[tuple[int, str]], {(1, "a")}),
    (datetime, datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))),
    (list[Note], NOTES),
    (frozenset[Note], frozenset(NOTES[:1])),
    (Sequence[int], (1, 2)),
    (Awkward, awkward()),
    (Annotated[Cat | Dog, Field(discriminator="kind")], Dog()),
    (Cat | Dog, Dog()),
    (Box[Note], Box[Note](item=NOTES[0], more=[1])),
    (RootModel[list[int]], RootModel[list[int]]([1])),
    (Row, {"at": (1, 2)}),
    (Point, Point(1)),
    (Colour, Colour.RED),
    (dict[Role, Role], {Role.USER: Role.USER}),
    (Job, Job(NOTES)),
    (deque[int], deque([1])),
    (Counter[str], Counter("aab")),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (pydantic.Base64Bytes, b"\xff raw"),
    (pydantic.Json[list[int]], [1]),
    (Note, LongNote(text="a")),
    (list[Note], [*NOTES, LongNote(text="a")]),
    (Note | Twin, Twin(text="a")),
    (Any, {"a": [NOTES[0], Point(1), Colour.RED, Job(NOTES), Box[Note](item=NOTES[0], more=1)]}),
    (Any, [Counter("aab"), OrderedDict(b=Cat()), defaultdict(list, a=[1]), {Role.USER}]),
    (Any, Role.USER),
    (Any, pydantic.HttpUrl("https://example.com/a")),
    (Any, RootModel[list[int] | None]([1])),
    (dict[str, Any], {"a": NOTES[0]}),
    (dict[Note, int], {NOTES[0]: 1}),
    (Awkward, awkward(_scratch=1)),
    (deque[int], deque([1], 5)),
    (Note, Note.model_construct(text=None)),
    (Note, Note.model_construct()),
    (Iterable[Note], NOTES),
    (Iterable[int], (1, 2)),
    (Row, {"at": (1, 2), "more": 1}),
]
REFUSED = [
    (Note, Twin(text=SECRET), "holds a Twin"),
    (Note, {"text": SECRET}, "dict would come back as Note"),
    (list[Note], [*NOTES, Twin(text=SECRET)], "holds a Twin"),
    (Any, {"a": [Box(item=threading.Lock())]}, r"at \['a'\]\[0\].item is not data"),
    (Any, bytearray(b"a"), "Convert it"),
    (dict[str, int], {Role.USER: 1}, "Role"),
    (Awkward, awkward(_scratch=threading.Lock()), "_scratch"),
    (Annotated[str, AfterValidator(lambda text: text + "!")], SECRET, "validators"),
    (Annotated[str, AfterValidator(int)], SECRET, "does not fit"),
    (int, SECRET, "does not fit int"),
    (int, "1", "come back as int"),
    (list[int], [1] * 20 + [True], "bool"),
    (list[int], (1,), "tuple"),
    (float, 2**60 + 1, "come back as float"),
    (Iterable[int], iter([1]), "not data"),
    (Any, threading.Lock(), "not data"),
    (pydantic.Secret[str], pydantic.Secret(SECRET), "Secret"),
]


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize(("annotation", "value"), KEPT)
def test_comes_back_equal_and_of_its_type(annotation, value, lean):
    back = through(annotation, value, lean=lean)
    assert back == value and type(back) is type(value) and repr(back) == repr(value)


@pytest.mark.parametrize(("annotation", "value", "says"), REFUSED)
def test_is_refused_by_place_and_never_by_value(annotation, value, says):
    with pytest.raises(Unstorable, match=f"the result of step draft.*{says}") as caught:
        codec_for(annotation).dump(value, "the result of step draft")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_numbers():
    assert repr(through(list[float], [1, float("nan"), -0.0])) == "[1.0, nan, -0.0]"


@pytest.mark.parametrize("annotation", [Any, list, list[dict[str, Any]]])
def test_a_dump_shares_nothing_and_refuses_a_cycle(annotation):
    value = [{"a": [1]}]
    plain = codec_for(annotation).dump(value, "it")
    value[0]["a"].append(value)
    assert plain == [{"a": [1]}]
    with pytest.raises(Unstorable, match="contains itself"):
        codec_for(annotation).dump(value, "it")


def test_unset_fields_stay_unset():
    class Update(BaseModel):
        name: str | None = None
        email: str | None = None
        tax: float = 10.5

    update = Update(name=None)
    assert through(Update, update, lean=True).model_fields_set == {"name"}
    assert codec_for(Update).dump(update, "it") == {"name": None, "tax": 10.5}


def test_a_secret_stays_wrapped_in_the_plain_tree():
    assert SECRET not in repr(codec_for(Awkward).dump(awkward(), "it"))


@pytest.mark.parametrize("secret", [SecretStr(SECRET), pydantic.SecretBytes(SECRET.encode())])
def test_a_secret_is_sealed_whatever_it_is_called(secret):
    vault = Vault(bytes(32), Sanitizer())
    payload = vault.seal({"thing": secret}, "it")
    assert SECRET.encode() not in payload and SECRET.encode().hex().encode() not in payload
    assert vault.open(payload) == {"thing": secret}


def test_a_stored_value_that_no_longer_fits():
    with pytest.raises(Unreadable, match=r"the result.*text: Field required") as caught:
        codec_for(Note).load({"body": SECRET}, "the result")
    assert SECRET not in str(caught.value)


def test_an_unusable_annotation():
    with pytest.raises(ConfigError, match="Missing"):
        codec_for(list["Missing"])  # noqa: F821


@pytest.mark.parametrize("annotation", [Any, datetime])
def test_a_zone_that_could_not_be_found_again_is_refused(annotation):
    # The least that a TZif file can hold: one local time type, named UTC.
    data = b"TZif" + bytes(32) + (1).to_bytes(4) + (4).to_bytes(4) + bytes(6) + b"UTC\0"
    zone = ZoneInfo.from_file(io.BytesIO(data), key="Nowhere/Special")
    with pytest.raises(Unstorable, match="time zone"):
        codec_for(annotation).dump(datetime(2026, 1, 2, tzinfo=zone), "it")
