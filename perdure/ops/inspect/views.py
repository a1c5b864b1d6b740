"""What may be shown of values, failures, statuses and state: sanitized, and in JSON's types."""

import math
from dataclasses import dataclass, replace
from typing import Any

from pydantic import SecretBytes, SecretStr

from perdure.ops.inspect.advice import for_operators
from perdure_actors.api.actor import Actor
from perdure_actors.model.status import Status
from perdure_streams.codec import exceptions
from perdure_streams.codec.codec import flatten_or_describe
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.vault import Vault

PLAN_ITEMS = 200
TRACEBACK_CHARS = 20_000


def jsonable(value: Any, secrets: bool = False) -> Any:
    """The same in JSON's types. With `secrets`, a `SecretStr` is its text."""
    if isinstance(value, dict):
        # The keys 1 and "1" must not become one.
        spell = str if len(set(map(str, value))) == len(value) else repr
        return {spell(key): jsonable(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [jsonable(item, secrets) for item in value]
    if secrets and isinstance(value, SecretStr | SecretBytes):
        value = value.get_secret_value()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def shown(vault: Vault, payload: bytes) -> Any:
    """The view of a stored value."""
    return jsonable(vault.sanitizer.view(vault.open(payload))) if payload else None


def failure_line(vault: Vault, payload: bytes) -> str:
    """The line for a stored exception, sanitized."""
    return for_operators(exceptions.failure_line(shown(vault, payload)))


@dataclass
class Failure:
    """What a failure's line leaves out."""

    #: A line for each exception that led to it, the nearest first.
    causes: list[str]
    traceback: str

    @classmethod
    def of(cls, vault: Vault, payload: bytes, chars: int = TRACEBACK_CHARS) -> "Failure":
        plain, causes = vault.open(payload), []
        traceback = str(vault.sanitizer.newest(plain.get("traceback", ""), chars))
        while isinstance(plain := plain.get("cause"), dict):
            causes.append(exceptions.failure_line(vault.sanitizer.view(plain)))
        return cls(causes, traceback.rstrip())


def state_view(state: dict[str, Any], sanitizer: Sanitizer) -> dict[str, Any]:
    """Field by field, so that a long one does not crowd the others out of the view."""
    return {name: jsonable(sanitizer.newest({name: state[name]})).get(name) for name in state}


def actor_view(actor: Actor, sanitizer: Sanitizer) -> dict[str, Any]:
    """Of what `app.state` gives."""
    state = {name: flatten_or_describe(value, "the state") for name, value in actor}
    return state_view(state, sanitizer)


def sanitized(status: Status, sanitizer: Sanitizer) -> Status:
    """A status holds exact text. This one can be shown."""
    return replace(
        status,
        error=status.error and for_operators(sanitizer.text(status.error)),
        waiting_for=status.waiting_for and sanitizer.text(status.waiting_for),
        plan=[replace(item, text=sanitizer.text(item.text)) for item in status.plan[:PLAN_ITEMS]],
    )
