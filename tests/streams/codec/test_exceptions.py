import json
import random
import subprocess
import sys
import threading
from dataclasses import dataclass
from http import HTTPStatus

import pytest
from pydantic import BaseModel, ValidationError, field_validator

from perdure_streams.codec.exceptions import (
    dump_exception,
    error_line,
    failure_line,
    load_exception,
)
from perdure_streams.codec.packing import pack, unpack
from perdure_streams.errors import RemoteError, Unreadable
from perdure_streams.redact.masking import View
from perdure_streams.redact.scanner import Scanner


class Detail(BaseModel):
    code: int

    @field_validator("code")
    @classmethod
    def positive(cls, code):
        if code < 0:
            raise ValueError("negative {code}")
        return code


class ApiError(Exception):
    def __init__(self, message, *, status, response=None, detail=None):
        super().__init__(message)
        self.status, self.response, self.detail = status, response, detail


@dataclass(frozen=True, slots=True)
class Frozen(Exception):
    reason: str


class NeedsResponse(Exception):
    def __str__(self):
        return f"locked: {self.response.locked()}"


def through(exc):
    return load_exception(unpack(pack(dump_exception(exc))))


def raised(fn):
    with pytest.raises(Exception) as caught:
        fn()
    return caught.value


@pytest.mark.parametrize(
    "exc",
    [
        KeyError(("a", 1)),
        TimeoutError(),
        SystemExit(3),
        OSError("plain"),
        OSError(2, "gone", "a\udcff", None, "b"),
        Frozen("why"),
        subprocess.CalledProcessError(2, ["ls"], b"out"),
        raised(lambda: b"\xff".decode()),
        raised(lambda: json.loads("{")),
        raised(lambda: compile("a b", "file", "exec")),
        raised(lambda: threading.Lock().nothing),
        raised(lambda: Detail(code="x")),
        raised(lambda: Detail(code=-1)),
        ExceptionGroup("two", [ValueError(1), ExceptionGroup("one", [OSError(13, "no")])]),
    ],
    ids=lambda exc: type(exc).__name__,
)
def test_comes_back_as_it_was(exc):
    back = through(exc)
    assert (type(back), str(back), repr(back)) == (type(exc), str(exc), repr(exc))
    for name in ("errno", "filename", "code", "lineno", "returncode", "reason"):
        assert getattr(back, name, None) == getattr(exc, name, None)


def test_keyword_constructor_and_attributes():
    status, lock = HTTPStatus.TOO_MANY_REQUESTS, threading.Lock()
    exc = ApiError("slow", status=status, response=lock, detail={"a": [Detail(code=1)]})
    exc.__cause__ = ConnectionResetError(104, "reset")
    back = through(exc)
    assert type(back) is ApiError and back.args == ("slow",) and back.status is status
    assert (back.response, back.detail, back.__cause__.errno) == (None, exc.detail, 104)


def test_a_message_that_needs_a_lost_attribute():
    exc = NeedsResponse()
    exc.response = threading.Lock()
    back = through(through(exc))
    assert isinstance(back, NeedsResponse) and str(back) == "locked: False"


def test_validation_errors_keep_their_details():
    exc = raised(lambda: Detail(code="x"))
    assert isinstance(exc, ValidationError) and through(exc).errors() == exc.errors()


def test_a_local_class_is_caught_by_every_call_of_its_function():
    def define():
        class Local(Exception):
            pass

        return Local

    first = define()
    assert type(through(first())) is first
    second = define()
    back = through(first())
    assert isinstance(back, first) and isinstance(back, second)


def test_a_script_and_its_imported_self(tmp_path):
    (tmp_path / "job.py").write_text(
        "from perdure_streams.codec.exceptions import *\n"
        "class Oops(Exception): pass\n"
        "def go(stored):\n"
        "    assert not stored or type(load_exception(eval(stored))) is Oops\n"
        "    print(dump_exception(Oops()))\n"
        "if __name__ == '__main__': go(input())\n"
    )
    stored = b"\n"
    for how in (["job.py"], ["-c", "import job; job.go(input())"], ["-m", "job"]):
        stored = subprocess.check_output([sys.executable, *how], input=stored, cwd=tmp_path)
    assert b"'module': 'job'" in stored


@pytest.mark.parametrize(
    ("module", "name"), [("this", "Oops"), ("os", "system"), ("builtins", "int")]
)
def test_an_unknown_class_imports_and_runs_nothing(module, name):
    back = load_exception({**dump_exception(ValueError("why")), "module": module, "type": name})
    assert type(back) is RemoteError and str(back) == f"{module}.{name}: why"
    assert "this" not in sys.modules


def test_notes_do_not_pile_up():
    exc = raised(lambda: json.loads("{"))
    exc.add_note("mine")
    for _ in range(300):
        exc = through(exc)
    mine, remote = exc.__notes__
    assert mine == "mine" and "raw_decode" in remote and len(remote) < 17_000


def test_any_exception_is_written_within_a_bound():
    loop = ApiError("x" * 10**6, status=list(range(10**5)), detail=[])
    loop.detail += [loop, loop.detail]
    loop.__cause__ = loop
    wide = ExceptionGroup("wide", [ValueError("y" * 5000)] * 3000)
    deep = ValueError()
    for _ in range(100):
        deep = ExceptionGroup("deep", [deep])
    for exc in (loop, wide, deep, NeedsResponse()):
        assert len(pack(dump_exception(exc))) < 2**20
        assert isinstance(through(exc), type(exc))


def damage(value, rng):
    if rng.random() < 0.04:
        return rng.choice([None, -1, "x", [], {}, [[]], {"__stored__": "object"}])
    if type(value) is dict:
        return {key: damage(item, rng) for key, item in value.items() if rng.random() > 0.02}
    return [damage(item, rng) for item in value] if type(value) is list else value


def test_damaged_data_is_unreadable_or_an_exception():
    members = [ApiError("a", status=HTTPStatus.OK, detail=Detail(code=1)), raised(Detail)]
    good, rng, refused = dump_exception(ExceptionGroup("g", members)), random.Random(1), 0
    for _ in range(500):
        try:
            assert isinstance(load_exception(damage(good, rng)), BaseException)
        except Unreadable:
            refused += 1
    assert 0 < refused < 500


def noted(error, *notes):
    error.__notes__ = list(notes)
    return error


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (ValueError("bad"), "ValueError: bad"),
        (ValueError(), "ValueError"),
        (noted(OSError("x"), "theirs", "perdure: ours"), "OSError: x (perdure: ours)"),
        (
            ExceptionGroup("g", [ExceptionGroup("h", [noted(OSError("x"), "perdure: ours")])]),
            "ExceptionGroup: g (1 sub-exception): OSError: x (perdure: ours)",
        ),
        (
            ExceptionGroup("g", [*(OSError("x") for _ in range(50)), *map(ValueError, "abc")]),
            "ExceptionGroup: g (53 sub-exceptions): OSError: x (50 times); ValueError: a; "
            "ValueError: b; …",
        ),
    ],
)
def test_the_line_of_a_failure(error, line):
    stored = unpack(pack(dump_exception(error)))
    assert failure_line(stored) == error_line(error) == error_line(load_exception(stored)) == line


def test_a_view_that_is_cut_anywhere_has_a_line():
    inner = noted(OSError("x" * 30), "perdure: ours")
    plain = dump_exception(ExceptionGroup("g", [ExceptionGroup("h", [inner]), ValueError("y")]))
    scanner = Scanner((), ())
    lines = [failure_line(View(scanner, size).copy(plain)) for size in range(30, 1000)]
    assert all(line.startswith("ExceptionGroup: ") for line in lines)
    assert lines[-1] == failure_line(plain)
