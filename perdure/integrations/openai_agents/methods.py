"""Wrapping the methods of a family of the SDK's classes, those still to be defined included."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any


def for_each_subclass(base: type, adapt: Callable[[type], None]) -> None:
    def on_subclass(cls: type, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]
        adapt(cls)

    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[method-assign, assignment]
    waiting: list[type] = base.__subclasses__()
    while waiting:
        adapt(cls := waiting.pop())
        waiting += cls.__subclasses__()


def wrap_method(cls: type, name: str, around: Callable[..., Any]) -> None:
    """Have `around(method, self, *args, **kwargs)` awaited in place of an async method."""
    method = inspect.getattr_static(cls, name, None)
    is_async = inspect.isfunction(method) and inspect.iscoroutinefunction(method)
    if not is_async or hasattr(method, "unrecorded"):
        return

    async def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await around(method, self, *args, **kwargs)

    update_wrapper(wrapper, method)
    vars(wrapper)["unrecorded"] = method
    setattr(cls, name, wrapper)
    # The SDK's sessions recognise their own `get_items` by a second name for it.
    for alias in [alias for alias, member in vars(cls).items() if member is method]:
        setattr(cls, alias, wrapper)
