"""The marked blocks of the pages that hold the measured figures."""

import re
from pathlib import Path

from benchmarks.processes import ROOT

PAGE = ROOT / "docs" / "performance.md"
FEATURES_PAGE = ROOT / "benchmarks" / "features" / "README.md"


def store(path: Path, name: str, text: str) -> None:
    """Replace the block of this name, or add one at the end."""
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    block, page = f"{begin}\n{text}\n{end}", path.read_text()
    page, found = re.subn(f"{begin}.*{end}", lambda _: block, page, flags=re.DOTALL)
    path.write_text(page if found else f"{page}\n{block}\n")
