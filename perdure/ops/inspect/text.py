"""Text for people, the same in a terminal and on a page."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from perdure_streams.errors import InvalidArguments

# What Python calls printable and yet is drawn as nothing: fillers, selectors and joining marks.
_BLANK = (
    "\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef"
)
_IS_BLANK = re.compile(f"[{_BLANK}]")
_PICTURE = "[\u2600-\u27bf\U0001f300-\U0001faff]"
# The selector and the joiner inside an emoji change what is drawn, so they hide nothing.
_SUSPECT = re.compile(f"({_PICTURE}\ufe0f?(?:\u200d(?={_PICTURE}))?)|[^\t\n -~]")
_UNITS = ((86_400_000, "d"), (3_600_000, "h"), (60_000, "min"))
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def harmless(text: str) -> str:
    """The text, with all spelled out that is invisible, reorders text or acts on a terminal."""
    return _SUSPECT.sub(_spelled, text)


def _spelled(found: re.Match[str]) -> str:
    is_visible = found[1] or (found[0].isprintable() and not _IS_BLANK.match(found[0]))
    return found[0] if is_visible else ascii(found[0])[1:-1]


def one_line(text: str) -> str:
    return " ".join(line.strip() for line in harmless(text).split("\n"))


def duration(span: float) -> str:
    """Of so many milliseconds."""
    for size, unit in _UNITS:
        if span >= size:
            return f"{round(span / size, 1):g} {unit}"
    return f"{span / 1000:.3g} s" if span >= 1000 else f"{max(span, 0):.0f} ms"


def ago(span: float) -> str:
    """Of a time so many milliseconds back. It is coarse, so that a live page stays calm."""
    parts: list[str] = []
    rest = abs(span)
    for size, unit in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count:.0f} {unit}" if count else "")
    if not parts and rest < 1000:
        return "just now"
    amount = " ".join(parts[:2]).strip() or f"{rest // 1000:.0f} s"
    return f"{amount} ago" if span > 0 else f"in {amount}"


def local_time(time: datetime, zone: str = "UTC") -> str:
    return f"{time.astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M:%S %Z}"


def parse_time(word: str) -> datetime:
    """A date or a time, which is in UTC unless it has an offset, or how long ago that was."""
    try:
        if back := re.fullmatch(r"(\d+) ?([smhd])", word):
            return datetime.now(UTC) - timedelta(seconds=int(back[1]) * _SECONDS[back[2]])
        parsed = datetime.fromisoformat(word.removesuffix(" UTC"))
    except (ValueError, OverflowError):
        raise InvalidArguments(
            f"{word!r} is not a time. Write it like 2027-01-31 or 2027-01-31T09:00+01:00, or say "
            "how long ago, like 90m, 12h or 7d."
        ) from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
