"""The marked blocks of docs/performance.md."""

import re

from benchmarks.processes import ROOT

PAGE = ROOT / "docs" / "performance.md"


def store(name: str, text: str) -> None:
    """Replace the block of this name, or add one at the end."""
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    block, page = f"{begin}\n{text}\n{end}", PAGE.read_text()
    page, found = re.subn(f"{begin}.*{end}", lambda _: block, page, flags=re.DOTALL)
    PAGE.write_text(page if found else f"{page}\n{block}\n")
