"""The source files that the manual and the models' comments name exist."""

import re
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.docs.pages import PAGES, ROOT, blocks, name_of

SOURCES = [path for kind in ("py", "lua") for path in ROOT.glob(f"[a-z]*/**/*.{kind}")]
MODELS = sorted(ROOT.glob("spec/*.tla"))
# A changelog speaks of earlier releases too.
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]
FILE = r"\w[\w/]*\.(?:py|lua)\b"


def sources_named(name):
    return [path for path in SOURCES if path.as_posix().endswith(f"/{name}")]


@pytest.mark.parametrize("page", MANUAL + MODELS, ids=name_of)
def test_a_file_that_is_named_exists(page):
    # The reader's own files are those that the page has them write, and any in `FILE.py:app`.
    readers = {block.file for block in blocks(page)}
    named = set(re.findall(rf"{FILE}(?!:app)", page.read_text())) - readers
    assert [name for name in sorted(named) if not sources_named(name)] == []


def test_a_function_that_the_models_name_is_in_its_file():
    text = "".join(model.read_text() for model in MODELS)
    named = re.findall(rf"\\\* ({FILE}), (?!under )(\w+)(?: and (\w+))?", text)
    assert named
    for file, *functions in named:
        source = "".join(path.read_text() for path in sources_named(file))
        for function in filter(None, functions):
            assert re.search(rf"(def|function) (\w+\.)?{function}\(", source), (file, function)


def test_the_map_has_each_folder_of_the_packages_and_no_other():
    page = (ROOT / "docs/architecture.md").read_text()
    mapped = set(re.findall(r"(\w+)/`", page))
    packages = [ROOT / "perdure", *ROOT.glob("[as]*/perdure_*")]
    rooms = {path.parent.name for package in packages for path in package.glob("*/__init__.py")}
    assert rooms <= mapped <= {path.parent.name for path in SOURCES}


def test_no_modules_import_each_other_in_a_circle():
    packages = [path.name for path in ROOT.glob("[as]*/perdure_*")]
    graph = grimp.build_graph("perdure", *packages, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # its CycleError lists the circle
    assert order.index("perdure_streams.vault") < order.index("perdure.app")
