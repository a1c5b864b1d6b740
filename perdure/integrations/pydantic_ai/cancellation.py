"""Keeps a `CancellationToken` to the handler that made it, which fires it again on replay."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, ref

import wrapt
from pydantic_ai import CancellationToken

from perdure_actors.lowlevel import HandlerContext, handler_context, in_handler
from perdure_actors.public import NotDurable

_FIX = "Make and cancel the token in the handler, as after wait_signal. Or use run.cancel()."
_makers: WeakKeyDictionary[CancellationToken, ref[HandlerContext]] = WeakKeyDictionary()


def _is_this_handlers(token: CancellationToken) -> bool:
    return in_handler() and token in _makers and _makers[token]() is handler_context("A token")


def _made(make: Any, token: CancellationToken, args: Any, kwargs: Any) -> None:
    make(*args, **kwargs)
    if in_handler():
        _makers[token] = ref(handler_context("A token"))


def _given(register: Any, token: CancellationToken, args: Any, kwargs: Any) -> None:
    if in_handler() and not _is_this_handlers(token):
        raise NotDurable(f"An agent got a CancellationToken from outside its handler. {_FIX}")
    register(*args, **kwargs)


def _fired(cancel: Any, token: CancellationToken, args: Any, kwargs: Any) -> None:
    if token in _makers and not _is_this_handlers(token):
        raise NotDurable(
            "A handler's CancellationToken was cancelled from outside it, which replay would not "
            f"do again. {_FIX}"
        )
    cancel(*args, **kwargs)


@cache
def keep_tokens_to_handlers() -> None:
    for method, wrapper in (("__init__", _made), ("_register", _given), ("cancel", _fired)):
        wrapt.wrap_function_wrapper(CancellationToken, method, wrapper)
