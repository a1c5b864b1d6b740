"""Reading the JSON that an operator types."""

import json
import math
from typing import Any


def load_json(source: str | bytes) -> Any:
    """Python alone would take NaN and Infinity, and read 1e999 as infinite."""
    return json.loads(source, parse_float=_finite, parse_constant=_finite)


def _finite(word: str) -> float:
    if not math.isfinite(number := float(word)):
        raise ValueError("a number must be finite")
    return number
