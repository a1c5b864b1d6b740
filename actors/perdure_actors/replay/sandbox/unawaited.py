"""Catches a forgotten `await` before the handler acts on what it never got.

There is one rule: a coroutine that has not started fails the run if the source shows that the call
which made it can never be awaited. It is applied when Python frees such a coroutine, and to those
in the handler's variables when it makes another call. Any other that is freed is only logged,
because correct code drops coroutines too, as when it is cancelled.

An approval has a stricter guard, `prerequisite`, which holds however the call is kept.
"""

import ast
import gc
import inspect
import logging
import sys
import warnings
from asyncio import events
from collections.abc import Awaitable, Callable, Coroutine
from enum import Enum
from functools import partial
from types import FrameType
from typing import Any, TypeVar
from weakref import ref

from perdure_actors.api.steps import Step, running_step
from perdure_actors.api.tasks import Startable
from perdure_actors.errors import NotDurable
from perdure_actors.model.syntax import source_of
from perdure_actors.replay.call import Call
from perdure_actors.replay.sandbox.blocking import LOOP_MODULE, Guarded, handler_name

log = logging.getLogger("perdure")

T = TypeVar("T")

_IN_PLACE = "Call it where you await it: nothing else is started while it waits to be awaited."


def _advice(name: str) -> str:
    return f"{name}() was called and never awaited, so it did not run. Put `await` before it."


def _fail(loop: Guarded, advice: str) -> None:
    """A closed loop refuses the handler's next call, whatever the handler catches."""
    loop.fault, loop.closed = NotDurable(advice), True


async def _prerequisite(made_in: object, call: Callable[[], Awaitable[T]]) -> T:
    return await call()


def prerequisite(name: str, call: Callable[[], Awaitable[T]]) -> Coroutine[Any, Any, T]:
    """Have the handler start no step or run for as long as this call is left unawaited."""
    loop: object = events._get_running_loop()
    coroutine = _prerequisite(loop, call)
    coroutine.__qualname__ = name  # type: ignore[attr-defined]
    if isinstance(loop, Guarded):
        loop.prerequisites = loop.prerequisites or []
        loop.prerequisites.append(ref(coroutine))
    return coroutine


def check_prerequisites(loop: Guarded) -> None:
    """Call this when the loop is idle: by then whatever was given to a task has begun."""
    prerequisites, loop.prerequisites = loop.prerequisites or [], None
    for coroutine in filter(None, (weak() for weak in prerequisites)):
        if _is_unstarted(coroutine):
            _fail(loop, f"{_advice(coroutine.__qualname__)} {_IN_PLACE}")


def check_variables(loop: Guarded) -> None:
    """Fail the run if the handler holds a call in a variable that its code can never await."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (module := frame.f_globals.get("__name__")) != LOOP_MODULE:
        code = frame.f_code
        for name, call in source_of(code, module).kept.get(code.co_firstlineno, ()):
            value = frame.f_locals.get(name)
            if inspect.iscoroutine(value) and _is_unstarted(value) and _made(call, value, frame):
                place = f"It is in the variable {name} at {code.co_filename}, line {call.lineno}."
                _fail(loop, f"{_advice(_name_of(value))} {place}")
        frame = frame.f_back


def _is_used_up_by(frame: FrameType, coroutine: Any) -> bool:
    """Whether the frame's current line made the coroutine, only to discard, test or format it."""
    if gc.is_finalized(coroutine):  # the garbage collector is freeing it, at an arbitrary line
        return False
    source = source_of(frame.f_code, frame.f_globals.get("__name__"))
    return any(_made(call, coroutine, frame) for call in source.used_up.get(frame.f_lineno, ()))


def _made(call: ast.Call, coroutine: Any, frame: FrameType) -> bool:
    """Whether the call makes coroutines. `calls.get(key)` only finds one, and `clear` drops one."""
    callee = inspect.unwrap(_value_of(call.func, frame), stop=_is_async)
    if _is_async(callee):
        return True
    if not callable(callee):  # as in `Box.ref(key).put()`, where only the name can tell
        return _names(call, coroutine)
    if code := getattr(callee, "__code__", None):
        returned = source_of(code, callee.__module__).returned.get(code.co_firstlineno, ())
        return any(_names(inner, coroutine) for inner in returned)
    return False


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """The expression's value, or None if it would take running the user's code to find it."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return (frame.f_builtins | frame.f_globals | dict(frame.f_locals)).get(name)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value_of(owner, frame), name, None)
        case ast.Call(ast.Name("getattr"), [owner, key, *_]):
            if isinstance(attribute := _value_of(key, frame), str):
                return inspect.getattr_static(_value_of(owner, frame), attribute, None)
        case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "get"), [key, *_]):
            table, index = _value_of(owner, frame), _value_of(key, frame)
            if type(table) is dict and isinstance(index, str | int | Enum):
                return table.get(index)
    return None


def _is_async(callee: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (callee, type(callee).__call__)))


def _names(call: ast.Call, coroutine: Any) -> bool:
    """Whether what is called is written with the name of the coroutine's function."""
    names = [coroutine.__qualname__.rpartition(".")[2]]
    for owner in coroutine.cr_frame.f_locals.values():
        if isinstance(owner, Startable | Step):
            names.append(getattr(getattr(owner, "fn", None), "__name__", ""))
    callee = call.func
    if isinstance(callee, ast.Call) and isinstance(callee.func, ast.Attribute):
        callee = callee.func.value  # as in `task.options(id=key)()`
    return ast.unparse(callee).rpartition(".")[2] in names


def _is_unstarted(coroutine: Any) -> bool:
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED


def _name_of(coroutine: Any) -> str:
    owner = coroutine.cr_frame.f_locals.get("self")
    return owner.target.definition.name if isinstance(owner, Startable) else coroutine.__qualname__


def report_left_behind(handler: str, steps: list[Call]) -> None:
    """Only a warning: the loser of a race may have been about to make a call too."""
    log.warning(
        "The handler %s returned without waiting for %s, so that was not started. "
        "Put `await` before the gather() or the task that calls it.",
        handler,
        ", ".join(dict.fromkeys(call.name for call in steps)),
    )


def _never_awaited(warn: Any, coroutine: Any) -> None:
    """Python calls this when it frees a coroutine that was never started."""
    loop: object = events._get_running_loop()
    advice = _advice(_name_of(coroutine))
    if not isinstance(loop, Guarded):
        if isinstance(coroutine.cr_frame.f_locals.get("self"), Startable | Step):
            _dropped_outside_a_handler(coroutine, advice, loop is None, sys._getframe(1))
        if coroutine.cr_origin is not None:
            warn(coroutine)  # it says where the coroutine was made
        else:  # Python's own would blame this line
            message = f"coroutine {coroutine.__qualname__!r} was never awaited"
            warnings.warn(message, RuntimeWarning, stacklevel=2, source=coroutine)
    elif not loop.closed:
        frame = sys._getframe(1)
        # The collector may free one run's prerequisite while another's code is running.
        if coroutine.cr_frame.f_locals.get("made_in") is loop or _is_used_up_by(frame, coroutine):
            advice += f" The call is at {frame.f_code.co_filename}, line {frame.f_lineno}."
            log.error("%s fails: %s", handler_name(), advice)
            _fail(loop, advice)  # nothing can be raised from here
        else:
            log.error("%s: %s", handler_name(), advice)


def _dropped_outside_a_handler(call: Any, advice: str, blocking: bool, frame: FrameType) -> None:
    step = running_step.get()
    if step is not None and blocking:
        advice += " A plain def step cannot await, so make that call from the handler."
    log.error("%s", advice)
    if step is not None and _is_used_up_by(frame, call):
        step.fault = NotDurable(advice)


# The hook costs nothing until the mistake is made, and it sees every kind of coroutine.
_hooks = vars(warnings)
_hooks["_warn_unawaited_coroutine"] = partial(_never_awaited, _hooks["_warn_unawaited_coroutine"])
