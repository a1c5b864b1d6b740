"""Makes a tool's arguments the ones that were approved.

A framework validates a call for the approver, and again for the tool, perhaps days later. A default
such as a new id or today's date then has another value.
"""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, TypeAdapter


def as_approved(value: Any, shown: Any, show: Callable[[Any], Any]) -> Any:
    """`value`, with the approved part in place of each that differs. `show` gives the JSON form.

    Validators are not run again, since they may not be idempotent. So some values cannot be
    restored: compare `show` of the result with `shown`, and ask again if they differ.
    """
    if show(value) == shown:
        return value
    if isinstance(value, dict) and isinstance(shown, dict):
        if value.keys() == shown.keys():
            return {key: as_approved(item, shown[key], show) for key, item in value.items()}
    elif type(value) in (list, tuple) and isinstance(shown, list):
        if len(value) == len(shown):
            return type(value)(as_approved(*pair, show) for pair in zip(value, shown, strict=True))
    elif (keys := _keys_of_fields(value)) and isinstance(shown, dict):
        own = copy.copy(value)
        for name, key in keys.items():
            if key in shown:
                object.__setattr__(own, name, as_approved(getattr(value, name), shown[key], show))
        return own
    with suppress(Exception):
        restored = TypeAdapter(type(value)).validate_python(shown)
        if show(restored) == shown and not isinstance(value, dict | list | tuple | set):
            return restored
    return value


def _keys_of_fields(value: Any) -> dict[str, str]:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return {name: field.serialization_alias or name for name, field in fields.items()}
    if dataclasses.is_dataclass(type(value)):
        return {field.name: field.name for field in dataclasses.fields(value)}
    return {}
