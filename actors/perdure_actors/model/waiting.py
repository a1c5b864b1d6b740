"""The note that says what a run waits for. It is stored as text, and read only through here."""

from itertools import islice

_MOST = 3
_MORE = " and more"


def signal_wait(name: str) -> str:
    """How the note names a wait for this signal."""
    return f"the signal {name}"


def describe(waits: dict[str, str]) -> str:
    """The latest few of a handler's waits, given what each of its calls waits for."""
    latest = dict.fromkeys(islice(reversed(waits.values()), _MOST))
    return ", ".join(reversed(latest)) + (_MORE if len(waits) > _MOST else "")


def rules_out(note: str | None, wait: str) -> bool:
    """Whether the note names all of its run's waits, and this is not among them."""
    return bool(note and not note.endswith(_MORE) and f", {wait}, " not in f", {note}, ")
