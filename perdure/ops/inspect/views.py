"""What may be shown of values, failures, statuses and state: sanitized, and in JSON's types."""

import math
from dataclasses import replace
from typing import Any

from perdure.ops.inspect.advice import for_operators
from perdure_actors.model.status import Status
from perdure_streams.codec import exceptions
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.vault import Vault

PLAN_ITEMS = 200


def jsonable(value: Any) -> Any:
    """The same in JSON's types."""
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def shown(vault: Vault, payload: bytes) -> Any:
    """The view of a stored value."""
    return jsonable(vault.sanitizer.view(vault.open(payload))) if payload else None


def failure_line(vault: Vault, payload: bytes) -> str:
    """The line for a stored exception, sanitized."""
    return for_operators(exceptions.failure_line(shown(vault, payload)))


def state_view(state: dict[str, Any], sanitizer: Sanitizer) -> dict[str, Any]:
    """Field by field, so that a long one does not crowd the others out of the view."""
    return {name: jsonable(sanitizer.view({name: state[name]})).get(name) for name in state}


def sanitized(status: Status, sanitizer: Sanitizer) -> Status:
    """A status holds exact text. This one can be shown."""
    return replace(
        status,
        error=status.error and for_operators(sanitizer.text(status.error)),
        waiting_for=status.waiting_for and sanitizer.text(status.waiting_for),
        plan=[replace(item, text=sanitizer.text(item.text)) for item in status.plan[:PLAN_ITEMS]],
    )
