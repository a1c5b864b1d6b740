"""Lets a handler call, where it stands, library functions that would be handed to a thread."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from perdure_actors.replay.sandbox import blocking
from perdure_streams.errors import ConfigError

#: A library hands every function to the executor inside one of these, which says nothing of it.
#: Each is given with the way to that function from the variables that it closes over.
_WRAPPERS = {
    "langchain_core.runnables.config.run_in_executor.<locals>.wrapper": ("func",),
    "langchain_core.runnables.base.RunnableLambda._ainvoke.<locals>.func": ("self", "func"),
    "langchain_core.runnables.base.RunnableLambda._atransform.<locals>.func": ("self", "func"),
}
#: Whether the guards stay on, by the full name of each function that may run in place.
_named: ContextVar[Mapping[str, bool] | None] = ContextVar("perdure.in_place", default=None)


@contextmanager
def run_in_place(*names: str, guarded: bool = True) -> Iterator[None]:
    """In this block, and the tasks that it starts, `run_in_executor` calls these functions at once.

    A name is a function's module and qualified name, like `openai._base_client.get_platform`, so
    the library need not be imported. The function is handler code, and runs again on replay.
    Without `guarded` it is run as in an `unguarded` block.
    """
    for name in names:
        if not isinstance(name, str) or "." not in name:
            raise ConfigError(f"run_in_place got {name!r}. Give a name like 'module.function'.")
    token = _named.set({**(_named.get() or {}), **dict.fromkeys(names, guarded)})
    try:
        yield
    finally:
        _named.reset(token)


def permitted(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], Any]:
    """The call that stands in for a thread's. Raises `NotDurable` unless its function is named."""
    # `partial` flattens partials. `asyncio.to_thread` also wraps its function in `Context.run`.
    call, context = partial(function, *args), copy_context()
    while isinstance(owner := getattr(call.func, "__self__", None), Context) and call.args:
        call, context = partial(call.args[0], *call.args[1:], **call.keywords), owner
    named = _named.get() or {}
    names = list(_names(call.func))
    guarded = next((named[name] for name in names if name in named), None)
    if guarded is None:
        raise blocking.refusal(f"run code in a thread ({names[-1]})")
    return partial(context.run, call if guarded else blocking.unguarded()(call))


def _names(function: Any) -> Iterator[str]:
    """Its own, and those of what it wraps, if it is a known wrapper."""
    function = function.func if isinstance(function, partial) else function
    yield (name := _name(function))
    if name in _WRAPPERS:
        variable, *attributes = _WRAPPERS[name]
        inner = inspect.getclosurevars(function).nonlocals.get(variable)
        for attribute in attributes:
            inner = getattr(inner, attribute, None)
        yield from _names(inner)


def _name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
