"""The page on extending lists the whole interface for extensions, with its true parameters."""

import inspect
import re

import pytest

from perdure import Attempt, Middleware, RunInfo, lowlevel
from tests.docs.pages import ROOT, blocks

PAGE = ROOT / "docs/extending.md"
SECTIONS = dict(
    re.findall(r"^##+ `?([^`\n]+)`?\n(.*?)(?=^##|\Z)", PAGE.read_text(), re.MULTILINE | re.DOTALL)
)
MIDDLEWARE = SECTIONS["Middleware"] + SECTIONS["The other hooks"]


def members(cls):
    names = {name for base in cls.__mro__ for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def rows(section):
    return re.findall(r"^\| (`.*)", section, re.MULTILINE)


def names_in(text):
    return set(re.findall(r"`(?:await |@)?(\w+)[^`]*`", text))


def subjects(section):
    """The first column of its tables."""
    return " ".join(row.partition(" | ")[0] for row in rows(section))


@pytest.mark.parametrize(
    ("owner", "section"),
    [
        (lowlevel, SECTIONS["perdure.lowlevel"]),
        (lowlevel.HandlerContext, SECTIONS["HandlerContext"]),
        (lowlevel.Hold, SECTIONS["Hold"]),
        (lowlevel.Reader, SECTIONS["Reader"]),
        (Middleware, MIDDLEWARE),
        (Attempt, MIDDLEWARE),
        (RunInfo, MIDDLEWARE),
    ],
    ids=["lowlevel", "HandlerContext", "Hold", "Reader", "Middleware", "Attempt", "RunInfo"],
)
def test_no_name_is_missing(owner, section):
    names = set(lowlevel.__all__) if owner is lowlevel else members(owner)
    assert names - names_in(" ".join(rows(section))) == set()


@pytest.mark.parametrize(
    ("owners", "section"),
    [
        ([lowlevel], SECTIONS["perdure.lowlevel"]),
        ([lowlevel.HandlerContext], SECTIONS["HandlerContext"]),
        ([lowlevel.Hold], SECTIONS["Hold"]),
        ([lowlevel.Reader], SECTIONS["Reader"]),
        ([lowlevel.Codec], SECTIONS["Codec"].replace("Codec.", "")),
        ([Middleware, Attempt], MIDDLEWARE),
    ],
    ids=["lowlevel", "HandlerContext", "Hold", "Reader", "Codec", "Middleware"],
)
def test_each_function_exists_and_takes_what_is_shown(owners, section):
    calls = re.findall(r"[`@ ](\w+)\(([^`]*)\)`", subjects(section))
    assert calls
    for name, arguments in calls:
        (function,) = (getattr(owner, name) for owner in owners if hasattr(owner, name))
        shown = re.findall(r"(?:^|, )\*?(\w+)", arguments)
        real = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        assert shown == [p.name for p in real if p.name in shown or p.default is p.empty], name


def test_no_name_is_listed_that_is_gone():
    assert names_in(subjects(SECTIONS["perdure.lowlevel"])) <= set(lowlevel.__all__)
    assert names_in(subjects(SECTIONS["HandlerContext"])) <= members(lowlevel.HandlerContext)


def test_the_examples_import_only_public_names():
    source = "".join(block.text for block in blocks(PAGE))
    assert set(re.findall(r"(?:from|import) (perdure\S*)", source)) == {
        "perdure",
        "perdure.lowlevel",
    }
