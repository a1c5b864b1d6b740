"""Refuses a framework whose version an adapter was not tested with.

An extra's range binds only the install that names it. The adapters use private names, so another
version could fail after the model has been paid, or leave a call unrecorded.
"""

import re
from importlib import metadata


def require_tested(distribution: str, lowest: str, below: str, *, extra: str) -> None:
    """Call this before importing the framework. The range is that of the extra."""
    wanted = f"{distribution}>={lowest},<{below}"
    fix = f"Install perdure's extra `{extra}`, or run: pip install '{wanted}'"
    try:
        found = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"{distribution} is not installed. {fix}") from None
    if not _release(lowest) <= _release(found) < _release(below):
        raise ImportError(
            f"perdure's adapter is tested with {distribution} from {lowest} and below {below}, "
            f"and {found} is installed. {fix}"
        )


def _release(version: str) -> list[int]:
    """A pre-release counts as the release that it leads to."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return [*map(int, numbers[0].split(".") if numbers else ()), 0, 0, 0, 0][:4]
