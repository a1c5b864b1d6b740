"""The events of a Responses stream as they are stored: each as it differs from the last."""

from collections.abc import Iterator
from typing import Any

ENDS = ("response.completed", "response.incomplete", "response.failed")


def shrunk(fields: dict[str, Any], kind: str, last: dict[str, dict[str, Any]]) -> list[Any]:
    """The fields that differ from the last of this kind, and the names of those that are gone."""
    before, last[kind] = last.get(kind, {}), fields
    changed = {name: v for name, v in fields.items() if name not in before or before[name] != v}
    return [changed, *(name for name in before if name not in fields)]


def _grown(kept: list[Any], kind: str, last: dict[str, dict[str, Any]]) -> dict[str, Any]:
    changed, *gone = kept
    last[kind] = {name: v for name, v in last.get(kind, {}).items() if name not in gone} | changed
    return dict(last[kind])


def expanded(kept: list[list[Any]]) -> Iterator[dict[str, Any]]:
    last: dict[str, dict[str, Any]] = {}
    for kind, *fields in kept:
        event = _grown(fields, kind, last)
        if isinstance(event.get("response"), list):
            event["response"] = _grown(event["response"], "response", last)
        yield {"type": kind, **event}
