"""How a command fails: one line on stderr, and an exit code."""

import sys
from typing import NoReturn

from perdure.ops.inspect.advice import for_operators
from perdure.ops.inspect.text import one_line
from perdure_streams.errors import PerdureError, Unavailable

FAILED, BAD_USAGE, UNREACHABLE = 1, 2, 3


class Refused(PerdureError):
    """The command cannot be carried out as it was typed."""


def give_up(error: Exception) -> NoReturn:
    """End with one line, unless the error is one that perdure does not expect."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, PerdureError | OSError):
        raise error
    print("perdure:", one_line(for_operators(str(error))), file=sys.stderr)
    codes: dict[type, int] = {Refused: BAD_USAGE, Unavailable: UNREACHABLE}
    sys.exit(next((code for kind, code in codes.items() if isinstance(error, kind)), FAILED))
