"""The manual, as pages and their fenced blocks.

A Python block is a program, which is run, unless it starts with `# A fragment` or uses names that
it does not define. A text block straight after a program is what that prints. One that starts with
`# name.py` is a file for its page's shell session, which is the page's console blocks in order.
"""

import builtins
import re
import symtable
import textwrap
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PATTERNS = ("*.md", "docs/*.md", "examples/**/*.md", "benchmarks/*/README.md", "tests/*/README.md")
PAGES = sorted(path for pattern in PATTERNS for path in ROOT.glob(pattern))


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str
    output: str | None

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"

    @property
    def file(self):
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named and named[1]

    @property
    def kind(self):
        if self.language != "python":
            return self.language
        if self.file:
            return "file"
        if self.text.startswith("# A fragment"):
            return "fragment"
        if "asyncio.run(" in self.text:
            return "program"
        if "from perdure" not in self.text or _undefined(self.text):
            return "fragment"
        return "test" if "def test_" in self.text else "program"


def _undefined(source):
    # In a function, because a fragment may await at its top level.
    wrapped = "async def block():\n" + textwrap.indent(source, "    ")
    scopes, used = symtable.symtable(wrapped, "block", "exec").get_children(), set()
    while scopes:
        scope = scopes.pop()
        used |= {s.get_name() for s in scope.get_symbols() if s.is_global()}
        scopes += scope.get_children()
    return used - set(dir(builtins))


def blocks(page):
    found = tokens(page)
    for token, after in zip(found, [*found[1:], None], strict=True):
        if token.type == "fence":
            prints = "print(" in token.content and after and after.info == "text"
            output = after.content if prints else None
            yield Block(page, token.map[0] + 1, token.info, token.content, output)


BLOCKS = [block for page in PAGES for block in blocks(page)]


def of_kind(*kinds):
    return [block for block in BLOCKS if block.kind in kinds]
