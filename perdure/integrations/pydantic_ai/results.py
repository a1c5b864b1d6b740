"""A tool's result as it is recorded, so that the agent gets what the tool returned.

pydantic-ai's own form is JSON, in which a model is a dict, and has lost its aliases. So the value
itself is stored beside that, if it is anything but JSON. The JSON is for when a deploy has removed
its class.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic_ai.messages import is_multi_modal_content, tool_return_ta

from perdure_actors.lowlevel import Codec, NonRetryable
from perdure_actors.public import (
    ConfigError,
    LimitExceeded,
    NotDurable,
    Unreadable,
    Unstorable,
    current_step,
)

_WHAT = "the result of a tool"
_JSON = (str, int, float, bool, type(None))


class _ReadOnce(NotDurable, NonRetryable):
    """Another attempt would repeat the tool's effect, and return the same kind of value."""


def as_sent(outcome: Any) -> Any:
    """The outcome of a call, with its result as the model is sent it."""
    if not hasattr(outcome, "result"):
        return outcome
    if "return_value" in _parts(result := outcome.result):
        sent = replace(result, return_value=_sent(result.return_value))
        return replace(outcome, result=sent)
    return replace(outcome, result=_sent(result))


def _sent(value: Any) -> Any:
    if _is_kept(value):
        return value
    if type(value) in (list, tuple):
        return [_sent(item) for item in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _sent(item) for key, item in value.items()}
    if isinstance(value, Iterator):
        raise _ReadOnce(
            f"A tool returned a {type(value).__name__}, which can be read only once. pydantic-ai "
            "reads a result several times, and would send the model an empty list. Return a list."
        )
    return tool_return_ta.dump_python(value, mode="json", by_alias=True)


def _is_kept(value: Any) -> bool:
    """Whether pydantic-ai's form gives it back as it is."""
    if type(value) is list:
        return all(map(_is_kept, value))
    if type(value) is dict:
        return all(type(key) is str and _is_kept(item) for key, item in value.items())
    if type(value) is float:
        return value - value == 0  # JSON has no NaN, and no infinity
    return type(value) in _JSON or is_multi_modal_content(value)


def with_exact(record: dict[str, Any], outcome: Any) -> dict[str, Any]:
    exact = {}
    for name, value in _parts(getattr(outcome, "result", None)).items():
        if not _is_kept(value):
            try:
                exact[name] = Codec.of(Any).dump(value, _WHAT)
            except (Unstorable, ConfigError):
                _warn(type(value).__name__, "cannot be stored; storable() would let it be")
    if exact and (run := current_step().run) is not None:
        try:
            run.vault.check_size(record | {"exact": exact}, _WHAT)
            return record | {"exact": exact}
        except LimitExceeded:
            _warn("result", "is too large to be stored twice")
    return record


@cache
def _warn(kind: str, reason: str) -> None:
    logging.getLogger("perdure").warning(
        "A tool's %s reaches hooks and messages as the JSON that the model is sent, since it %s.",
        kind,
        reason,
    )


def _parts(result: Any) -> dict[str, Any]:
    if hasattr(result, "return_value") and type(result).__module__.startswith("pydantic_ai."):
        return {"return_value": result.return_value, "metadata": result.metadata}
    return {"result": result}


def restored(outcome: Any, record: dict[str, Any]) -> Any:
    for name, plain in record.get("exact", {}).items():
        with suppress(Unreadable):
            change = {name: Codec.of(Any).load(plain, _WHAT)}
            if name != "result":
                change = {"result": replace(outcome.result, **change)}
            outcome = replace(outcome, **change)
    return outcome
