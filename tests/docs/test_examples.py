"""The manual's programs and shell sessions do what it says, on the embedded server."""

import re
from contextlib import closing

import pytest

from tests.docs.pages import BLOCKS, ROOT, name_of, of_kind
from tests.docs.shell import Shell
from tests.support.http_endpoint import Endpoint

ARCHIVE = """
import asyncio
from perdure import App, step
from perdure.ops.archive import export_app

app = App("shop")

@step
async def pack() -> str:
    return "packed"

@app.task
async def order() -> None:
    await pack()

async def main():
    async with app.worker():
        await order.options(id="order-1")()
    await export_app(app, "shop.perdure")

asyncio.run(main())
"""


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as opened:
        yield opened


@pytest.fixture
def endpoint(shell):
    with Endpoint() as opened:
        for provider in ("OPENAI", "ANTHROPIC"):
            shell.env |= {f"{provider}_BASE_URL": opened.url, f"{provider}_API_KEY": "unused"}
        yield opened


def programs(page):
    return [block for block in of_kind("program") if block.page == ROOT / page]


OWN_TESTS = programs("README.md")[:1] + programs("docs/backups.md")[:1] + programs("docs/http.md")
# Each starts an interpreter and a server, so `make test` has time only for those that show output.
PROGRAMS = [
    pytest.param(block, marks=() if block.output else pytest.mark.slow)
    for block in of_kind("program")
    if block not in OWN_TESTS
]


@pytest.mark.parametrize("block", PROGRAMS, ids=str)
def test_a_program_runs_and_prints_what_is_shown(block, shell):
    output = shell.python(block.text)
    assert block.output in (None, output)


@pytest.mark.slow
@pytest.mark.parametrize("block", programs("docs/http.md"), ids=str)
def test_a_recipe_for_a_client_prints_what_is_shown(block, shell, endpoint):
    assert shell.python(block.text) == block.output


def test_the_first_example_remembers_its_last_run(shell, endpoint):
    source = programs("README.md")[0].text
    assert [shell.python(source) for _ in range(2)] == ["It is 14 °C in Oslo.\n"] * 2
    roles = [message["role"] for message in endpoint.seen[-1].json["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    assert len(endpoint.seen) == 3


@pytest.mark.slow
def test_the_archive_example_reads_an_export(shell):
    shell.env["PERDURE_SEAL_KEY"] = "a key for the manual's example of an archive"
    shell.python(ARCHIVE)
    assert "pack packed" in shell.python(programs("docs/backups.md")[0].text)


@pytest.mark.slow
@pytest.mark.parametrize("block", of_kind("test"), ids=str)
def test_an_example_of_a_test_passes(block, shell):
    (shell.folder / "test_example.py").write_text(block.text)
    assert " passed" in shell.run("pytest -q test_example.py")


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted({block.page for block in of_kind("file")}), ids=name_of)
def test_a_page_can_be_followed_in_a_terminal(page, shell):
    follow(page, shell)


@pytest.mark.slow
def test_the_sessions_on_the_tutorials_app_can_be_followed(shell):
    app = next(block for block in of_kind("file") if block.file == "support.py")
    (shell.folder / app.file).write_text(app.text)
    for page in ("cli.md", "backups.md"):
        follow(ROOT / "docs" / page, shell)
    assert "<Look up the sky>" in shell.run("perdure show sky")  # in the imported copy


def follow(page, shell):
    for block in (block for block in BLOCKS if block.page == page):
        if block.kind == "file":
            (shell.folder / block.file).write_text(block.text)
        elif block.kind == "console":
            for exchange in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
                command, _, expected = exchange.partition("\n")
                shell.type(command, expected)
