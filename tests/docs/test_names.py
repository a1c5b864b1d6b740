"""The names that the manual uses exist, and the reference has all that exist."""

import ast
import dataclasses
import importlib
import inspect
import re

import pytest

import perdure
from perdure_actors.api.actor import Handler
from perdure_actors.model.options import Options
from perdure_streams.protocol import limits
from tests.docs.pages import PAGES, ROOT, of_kind

REFERENCE = (ROOT / "docs/reference.md").read_text()
CODE = " ".join(re.findall(r"`([^`]+)`", REFERENCE))
PUBLIC = {name: getattr(perdure, name) for name in perdure.__all__}
# What the manual's fragments call things.
CUSTOMARY = {
    "app": perdure.App("manual"),
    "run": perdure.Run("manual", None),
    "sup": perdure.Supervisor,
    "testing": perdure.testing,
    "perdure": perdure,
}


def keywords_of(thing):
    """The keywords that it takes, or None for any."""
    if thing == CUSTOMARY["app"].actor:
        return {"name", "version", "queue"}
    thing = {perdure.step: perdure.Step, perdure.handler: Handler}.get(thing, thing)
    parameters = inspect.signature(thing).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    return set(parameters)


def resolve(node, names):
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Call) and resolve(node.func, names) is perdure.current_step:
        return perdure.StepInfo
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, names)) is not None:
        return getattr(owner, node.attr)
    return None


def check(source):
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    compile(source, "block", "exec", flags)
    nodes, names = list(ast.walk(ast.parse(source))), PUBLIC | CUSTOMARY
    if "app.blocking()" in source:
        del names["run"]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("perdure"):
            module = importlib.import_module(node.module)
            names |= {alias.name: getattr(module, alias.name) for alias in node.names}
    for node in nodes:
        resolve(node, names)
        if isinstance(node, ast.Call) and (given := {k.arg for k in node.keywords if k.arg}):
            if (called := resolve(node.func, names)) is not None:
                assert given <= (keywords_of(called) or given), ast.unparse(node)
            elif getattr(node.func, "attr", None) == "options":
                assert given <= Options.__annotations__.keys(), ast.unparse(node)


@pytest.mark.parametrize("block", of_kind("fragment", "file"), ids=str)
def test_a_fragment_compiles_and_uses_names_that_exist(block):
    check(block.text)


@pytest.mark.parametrize(
    "source",
    [
        "await (",
        "from perdure import Workflow",
        "await run.abort()",
        "app.approvals.allow(1)",
        "current_step().key",
        "step(retries=3)",
        "job.options(key='a')",
    ],
)
def test_a_wrong_fragment_is_noticed(source):
    with pytest.raises((SyntaxError, AttributeError, AssertionError)):
        check(source)


@pytest.mark.parametrize("module", ["perdure", *re.findall(r"\[`(perdure\.[\w.]+)`\]", REFERENCE)])
def test_the_reference_has_every_public_name(module):
    assert set(importlib.import_module(module).__all__) <= set(re.findall(r"\w+", CODE))


def test_the_reference_gives_whole_and_true_signatures():
    names = PUBLIC | CUSTOMARY
    for name, arguments in re.findall(r"(?<![\w.])([\w.]+)\(((?:[^()]|\([^()]*\))*)\)", CODE):
        if name.partition(".")[0] in names and "..." not in arguments:
            thing = resolve(ast.parse(name, mode="eval").body, names)
            listed = set(re.findall(r"(?:^|, )\*{0,2}(\w+)", arguments))
            taken = keywords_of(thing)
            if taken is None:
                assert "**" in arguments, name
                taken = set(inspect.signature(thing).parameters)
            assert listed - {"fn"} == taken - {"fn"}, name
    options = re.search(r"`\.options\((.*)\)`", REFERENCE)[1]
    assert re.findall(r"(\w+)=", options) == list(Options.__annotations__)


def test_the_reference_has_the_fields_of_each_record():
    for name, thing in PUBLIC.items():
        row = re.search(rf"^\| `{name}` \|(.*)", REFERENCE, re.MULTILINE)
        if row and dataclasses.is_dataclass(thing):
            fields = {field.name for field in dataclasses.fields(thing) if field.name[0] != "_"}
            listed = set(re.findall(r"`(\w+)`", row[1]))
            assert fields <= listed <= fields | set(dir(thing)), name


def variables(paths):
    return {name for path in paths for name in re.findall(r"PERDURE_[A-Z_]+", path.read_text())}


def test_the_reference_has_exactly_the_variables_that_are_read():
    folders = ("perdure", "streams", "actors", "supervisor")
    read = variables(path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    assert variables([ROOT / "docs/reference.md"]) == read
    assert variables(PAGES) <= read | variables((ROOT / "tests").rglob("*.py"))


def test_the_reference_has_the_limits_that_are_enforced():
    for name, value in vars(limits).items():
        if name.isupper() and name not in ("MIB", "CRASHES_TO_THIN", "CRASHES_TO_ISOLATE"):
            shown = f"{value // limits.MIB} MiB" if value >= limits.MIB else f"{value:,}"
            assert f"| {shown}" in REFERENCE, name
