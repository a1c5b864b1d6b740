"""Node.js, with the packages that scripts/install-tools.sh puts in .tools/node."""

import asyncio
import shutil
from pathlib import Path

from tests.ops.programs import PATH

PACKAGES = Path(__file__).parents[2] / ".tools/node/node_modules"


async def node(folder: Path, *arguments: str | Path) -> str:
    """Run Node in this folder, whose scripts can import the packages, and give what it printed."""
    program = shutil.which("node", path=PATH)
    assert program and PACKAGES.is_dir(), "Node or its packages are missing. Run `make tools`."
    if not (link := folder / "node_modules").exists():
        link.symlink_to(PACKAGES)
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        program, *arguments, cwd=folder, stdout=pipe, stderr=pipe
    )
    try:
        output, errors = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    assert child.returncode == 0, (output + errors).decode()
    return output.decode()
