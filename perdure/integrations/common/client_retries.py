"""Keeps a provider's client from repeating a request inside one attempt of a step.

A `Limit` gives one permit for an attempt, and `at_most_once` allows one attempt. The clients of
openai, anthropic and their like would send up to three requests in it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import wrapt

from perdure_actors.lowlevel import NonRetryable
from perdure_actors.public import Retry, RetryAfter, current_step

# One generator makes all of these, so they have the same inner parts.
_CLIENTS = ("openai", "anthropic", "groq", "cerebras.cloud.sdk")
# The clients themselves ignore a longer Retry-After.
_LONGEST_WAIT_SECONDS = 60
_MOST_CAUSES = 8

_off: ContextVar[bool] = ContextVar("perdure.client_retries_off", default=False)


def client_retries_are_off() -> bool:
    return _off.get()


@contextmanager
def without_client_retries(retry: Retry | None = None) -> Iterator[None]:
    """For a step's body. The step's own `retry` then waits for as long as the provider asks."""
    _patch_clients()
    token = _off.set(True)
    try:
        yield
    except Exception as error:
        if _will_retry(retry, error) and (wait := _wait_asked_for(error)):
            raise RetryAfter(wait) from error
        raise
    finally:
        _off.reset(token)


def _will_retry(retry: Retry | None, error: Exception) -> bool:
    if retry is None or isinstance(error, NonRetryable) or current_step().attempt >= retry.attempts:
        return False
    with suppress(Exception):  # the step reports a faulty test
        return retry.covers(error)
    return False


def _wait_asked_for(error: BaseException | None) -> float | None:
    for _ in range(_MOST_CAUSES):
        headers = getattr(getattr(error, "response", None), "headers", None) or {}
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, TypeError, ValueError):
                if 0 < (wait := float(headers[name]) * unit) <= _LONGEST_WAIT_SECONDS:
                    return wait
        error = error and error.__cause__
    return None


@cache
def _patch_clients() -> None:
    for client in _CLIENTS:
        wrapt.register_post_import_hook(_patch, f"{client}._models")


def _patch(models: Any) -> None:
    def most_retries(get: Any, options: Any, args: Any, kwargs: Any) -> Any:
        return 0 if _off.get() else get(*args, **kwargs)

    wrapt.wrap_function_wrapper(models.FinalRequestOptions, "get_max_retries", most_retries)
