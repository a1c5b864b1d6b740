"""Printing. What users and models wrote is only ever text: no markup, no terminal escapes."""

import json
import sys
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from perdure.ops.inspect.advice import for_operators
from perdure.ops.inspect.text import ago, harmless, one_line

# A worker prints no tables, and starts sooner without rich.
if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

_PIPE_COLUMNS = 240
COLOURS = {
    **dict.fromkeys(("done", "ok"), "green"),
    **dict.fromkeys(("running", "open"), "cyan"),
    **dict.fromkeys(("waiting", "retried", "denied", "warning"), "yellow"),
    **dict.fromkeys(("failed", "problem"), "red"),
    **dict.fromkeys(("queued", "cancelled", "dropped"), "dim"),
    "parked": "magenta",
}


def compact(value: Any) -> str:
    """A value that is made of JSON's types, for reading."""
    return json.dumps(value, ensure_ascii=False)


def print_json(value: Any, indent: int | None = 2) -> None:
    """All but ASCII is escaped, so this too is safe in a terminal."""
    print(json.dumps(value, indent=indent, default=datetime.isoformat), flush=True)


def terminal() -> "Console":
    from rich.console import Console

    # In a pipe, a row that stays on its line is worth more than one that fits a screen.
    width = None if sys.stdout.isatty() else _PIPE_COLUMNS
    return Console(markup=False, emoji=False, highlight=False, width=width)


def text(value: object, style: str = "", lines: bool = False) -> "Text":
    from rich.text import Text

    return Text((harmless if lines else one_line)("" if value is None else str(value)), style)


def coloured(word: str) -> "Text":
    return text(word, COLOURS.get(word, ""))


def table(*headings: str, right: tuple[str, ...] = ()) -> "Table":
    """Give its rows as `text`. Nothing is cut short, since ids are there to be copied."""
    from rich.table import Column, Table

    columns = (
        Column(heading, overflow="fold", justify="right" if heading in right else "left")
        for heading in headings
    )
    return Table(*columns, box=None, pad_edge=False, show_header=any(headings))


def draw(*parts: "RenderableType") -> None:
    console = terminal()
    for part in parts:
        console.print(part)


def since(moment: datetime) -> str:
    return ago(max(datetime.now(UTC) - moment, timedelta()) / timedelta(milliseconds=1))


def note_if_more(found: int, limit: int) -> None:
    if found > limit:
        print(f"There are more than these {limit}. Raise --limit, or filter.", file=sys.stderr)


def note_if_stuck(advice: str | None) -> None:
    if advice:
        print(one_line(f"The run cannot go on yet: {for_operators(advice)}"), file=sys.stderr)
