"""The page on extending names the whole interface for extensions, and the source describes it."""

import inspect
import re

import pytest

from perdure import Attempt, Middleware, RunInfo, lowlevel
from tests.docs.pages import ROOT, blocks

PAGE = ROOT / "docs/extending.md"
EXAMPLES = ROOT / "examples/extending/README.md"
CLASSES = [
    *(lowlevel.HandlerContext, lowlevel.Hold, lowlevel.Reader, lowlevel.Reminder),
    *(lowlevel.Erasure, lowlevel.Codec, Middleware, Attempt, RunInfo),
]
# Extensions call the public functions, which go through these.
BEHIND_PUBLIC_FUNCTIONS = set(
    re.findall(
        r"def (\w+)",
        inspect.getsource(lowlevel.HandlerContext).partition("# What the public functions")[2],
    )
)


def is_described(thing, name, source):
    """By a docstring of its own or, for a plain value, by a `#:` comment above it."""
    if inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing):
        return bool(thing.__doc__) and not thing.__doc__.startswith(f"{name}(")
    commented = re.search(rf"#:.*\n *{name}\b *[:=]", source)
    return bool(commented or (isinstance(thing, property) and thing.__doc__))


def test_the_page_lists_exactly_the_names_of_lowlevel():
    table = PAGE.read_text().partition("| For | Names |")[2]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(lowlevel.__all__)


def test_each_name_is_described():
    source = "".join(path.read_text() for path in ROOT.glob("[as]*/perdure_*/**/*.py"))
    names = lowlevel.__all__
    assert [name for name in names if not is_described(getattr(lowlevel, name), name, source)] == []


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_each_member_is_described(cls):
    bases = [base for base in cls.__mro__ if base.__module__.startswith("perdure")]
    source = "".join(map(inspect.getsource, bases))
    names = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    if cls is lowlevel.HandlerContext:
        names -= BEHIND_PUBLIC_FUNCTIONS
    public = sorted(name for name in names if not name.startswith("_"))
    assert [
        name for name in public if not is_described(getattr(cls, name, None), name, source)
    ] == []


def test_each_hook_takes_what_is_shown():
    hooks = re.findall(r"^\| `(\w+)\((.*)\)` \|", PAGE.read_text(), re.MULTILINE)
    assert hooks
    for name, arguments in hooks:
        real = list(inspect.signature(getattr(Middleware, name)).parameters)
        assert real == ["self", *arguments.split(", ")]


def test_the_examples_import_only_public_names():
    source = "".join(block.text for page in (PAGE, EXAMPLES) for block in blocks(page))
    assert set(re.findall(r"(?:from|import) (perdure\S*)", source)) == {
        "perdure",
        "perdure.lowlevel",
    }
