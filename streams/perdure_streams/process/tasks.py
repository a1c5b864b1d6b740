"""Starting perdure's own tasks on an event loop that belongs to the user's program."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(
    coroutine: Coroutine[Any, Any, T],
    context: Context | None = None,
    loop: asyncio.AbstractEventLoop | None = None,
) -> asyncio.Task[T]:
    """A task that begins only after the caller's own code, whatever the loop's task factory.

    An eager factory would run it at once, before the caller has noted that it exists.
    """
    loop = loop or asyncio.get_running_loop()  # which before Python 3.12 is a system call
    if loop.get_task_factory() is None:
        return loop.create_task(coroutine, context=context)
    return asyncio.Task(coroutine, loop=loop, context=context)
