"""Values with shared parts. One that is not refused in time hits the cap on memory."""

import resource
from collections import OrderedDict, deque
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import psutil
import pytest
from pydantic import BaseModel, ConfigDict, SecretStr

from perdure import Actor, Unstorable, emit, require_approval, step
from perdure_actors.arguments.signature import Signature
from perdure_actors.state.tracker import Tracker
from perdure_streams.codec.codec import codec_for, flatten
from perdure_streams.codec.exceptions import dump_exception, load_exception
from perdure_streams.codec.packing import pack
from perdure_streams.protocol.limits import MIB
from perdure_streams.redact.excerpts import excerpt
from perdure_streams.redact.sanitizer import Sanitizer

TEXT = "t" * MIB


class Fork(BaseModel):
    left: "Fork | None" = None
    right: "Fork | None" = None


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")


class Note(BaseModel):
    text: str = "d" * 10_000


@dataclass(slots=True)
class Pair:
    one: Any
    other: Any


def doubled(join, value=None, times=60):
    for _ in range(times):
        value = join(value)
    return value


def pairs():
    return doubled(lambda v: (v, v))


def forks():
    return doubled(lambda v: Fork(left=v, right=v))


HUGE = {
    "tuples": pairs,
    "dicts": lambda: doubled(lambda v: {"a": v, "b": v}),
    "number keys": lambda: doubled(lambda v: {1: v, 2: v}),
    "mixed": lambda: doubled(lambda v: [1, v, "x", {"k": v}]),
    "deep": lambda: doubled(lambda v: [v, v], times=3000),
    "models": forks,
    "extras": lambda: doubled(lambda v: Loose(a=v, b=v)),
    "dataclasses": lambda: doubled(lambda v: Pair(v, v)),
    "subclasses": lambda: doubled(lambda v: OrderedDict(a=deque([v, v]))),
    "a string": lambda: [TEXT] * 50_000,
    "a string among others": lambda: [1, None, TEXT] * 50_000,
    "a string in rows": lambda: [{"n": n, "text": TEXT} for n in range(20_000)],
    "a string in models": lambda: [Note(text=TEXT) for _ in range(20_000)],
    "a key": lambda: [{TEXT: n} for n in range(20_000)],
    "a key beside a number": lambda: [{TEXT: 0}, {1: 0}] * 20_000,
    "bytes": lambda: dict.fromkeys(range(50_000), bytes(MIB)),
    "a list": lambda: [list(range(50_000))] * 50_000,
    "a number": lambda: [1 << 8 * MIB] * 50_000,
    "a decimal": lambda: [Decimal("7" * MIB)] * 50_000,
    "a secret": lambda: [SecretStr(TEXT)] * 50_000,
}


@pytest.fixture(autouse=True)
def capped_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 1024 * MIB, before[1])
    )
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def refusal(fn):
    """The error's text. A traceback would have pytest print the value, which never ends."""
    try:
        fn()
    except (Exception, pytest.fail.Exception) as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


@pytest.mark.parametrize("shape", HUGE)
def test_every_shape_is_refused(shape):
    said = refusal(lambda: flatten(HUGE[shape](), "the event e"))
    assert said.startswith("LimitExceeded: Cannot store the event e") and "16 MiB" in said


def test_arguments_are_refused_before_validation():
    def fn(cube: list[list[list[int]]] = (), tree: Fork | None = None, *more: list[str]): ...

    signature = Signature(fn, "fn")
    cube = [[[0] * 5000] * 5000] * 5000
    for args in (
        [cube],
        [[], None, iter([TEXT] * 5000)],
        [[], doubled(lambda v: {"left": v, "right": v})],
        [[], None, *[[TEXT]] * 5000],
    ):
        said = refusal(lambda args=args: signature.dump(args, {}))
        assert said.startswith("LimitExceeded")


class Holder(Actor):
    whole: Any = None
    items: list[Any] = []
    named: dict[Any, Any] = {}


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state, "whole", pairs()),
        lambda state: state.items.append(pairs()),
        lambda state: state.items.extend([[0] * 200] * 400_000),
        lambda state: state.items.__setitem__(slice(None), [[TEXT]] * 2000),
        lambda state: state.named.update({(TEXT,) * 5000: 1}),
    ],
    ids=["field", "item", "tail", "replaced items", "key"],
)
def test_state_is_refused_and_rolls_back(change):
    tracker = Tracker(Holder, {"items": list(range(2000))})
    change(tracker.instance)
    said = refusal(tracker.diff)
    assert said.startswith("LimitExceeded") and "64 MiB" in said
    tracker.rollback()
    assert tracker.instance.items == list(range(2000)) and tracker.instance.whole is None


def test_shared_parts_under_the_limit_are_written_out():
    value = doubled(lambda v: [v, v], "leaf", 10)
    plain = codec_for(Any).dump(value, "it")
    assert plain == value and plain[0] is not plain[1]
    assert 15 * MIB < len(pack(flatten([TEXT] * 15, "it"))) < 16 * MIB
    assert codec_for(list[Note]).dump([Note()] * 5000, "it", lean=True) == [{}] * 5000
    tracker = Tracker(Holder, {})
    tracker.instance.whole = [TEXT] * 20
    assert tracker.diff()["set"]["whole"] == [TEXT] * 20


def test_a_value_that_is_large_without_sharing_is_left_to_whatever_stores_it():
    texts = [TEXT + str(n) for n in range(20)]
    assert flatten(texts, "it") == texts


def test_a_value_that_contains_itself_is_still_named_as_such():
    value = []
    value += value, value
    with pytest.raises(Unstorable, match="contains itself"):
        flatten(value, "it")


def test_previews_and_exceptions_keep_what_fits():
    assert len(Sanitizer().preview(excerpt({"value": pairs()})[0])) <= 200
    error = ValueError("bad")
    error.small, error.huge, error.texts, error.tree = [1], pairs(), [TEXT] * 5000, forks()
    plain = dump_exception(error)
    assert len(pack(plain)) < MIB
    back = load_exception(plain)
    assert (back.small, back.huge, back.texts) == ([1], None, None)


async def test_every_path_of_a_run_refuses_it(app):
    @step
    async def give() -> Any:
        return pairs()

    @step
    async def give_typed() -> Fork:
        return forks()

    @step
    async def take(value) -> None: ...

    @step(identity=lambda value: value)
    async def identified(value) -> None: ...

    @step(identity=lambda value: 0)
    async def copied(value) -> None: ...

    @app.task
    async def child(value: Any = None) -> Any:
        return pairs()

    async def emitting():
        emit("e", pairs())

    paths = {
        "a step's result": give,
        "a step's typed result": give_typed,
        "a step's argument": lambda: take(pairs()),
        "an identity": lambda: identified(forks()),
        "a copy": lambda: copied({"tree": forks()}),
        "a task's argument": lambda: child(pairs()),
        "a task's result": child,
        "a signal": lambda: app.get_run("any").signal("s", pairs()),
        "an event": emitting,
        "an approval": lambda: require_approval("tool", pairs()),
    }

    @app.task
    async def attempt(path: str) -> str:
        try:
            await paths[path]()
        except Exception as error:
            return type(error).__name__
        return "accepted"

    async with app.worker():
        outcomes = {path: await attempt(path) for path in paths}
    assert outcomes == dict.fromkeys(paths, "LimitExceeded")


def test_an_exception_is_stored_without_writing_out_its_arguments():
    error = load_exception(dump_exception(ValueError(pairs())))
    assert type(error) is ValueError and len(str(error)) < 100_000
