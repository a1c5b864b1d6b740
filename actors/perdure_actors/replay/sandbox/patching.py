"""Changes what a function of CPython does inside handlers, for everyone who holds it.

Rebinding `time.time` would miss `from time import time`, a default argument, and a default factory
that pydantic keeps in compiled code. So the function object stays where it is and gets another
class: a subclass of its own, whose `__call__` is a property that picks what to call. Outside a
handler that is the original code, which then runs with no frame of ours on the stack.

The object keeps its identity, its hash and its C fields. So it pickles as before, and libraries
that patch those fields, as time-machine does, still find them.
"""

import ctypes
import gc
import threading
from asyncio.events import _get_running_loop
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from perdure_actors.replay.sandbox.blocking import Guarded, running
from perdure_streams.process.clock import original as original

Function = Callable[..., Any]
#: Given the running loop and the function that is being called in a handler, this returns what to
#: call in its place, or None for the function itself.
Chooser = Callable[[Guarded, Any], Function | None]

# Py_TPFLAGS_IMMUTABLETYPE, Py_TPFLAGS_BASETYPE, and the place of tp_flags in a type object.
_IMMUTABLE, _SUBCLASSABLE = 1 << 8, 1 << 10
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
_FUNCTION_TYPES = frozenset({BuiltinFunctionType, FunctionType, MethodType})
_lock = threading.RLock()


@contextmanager
def _unlocked(cls: type) -> Iterator[None]:
    """Allow subclasses of a built-in type, and moving its objects to one of the same layout."""
    with _lock:
        flags, before = ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET), cls.__flags__
        if flags.value != before:
            raise TypeError("type objects are not laid out as in CPython")
        toggled = (before & _IMMUTABLE) | (~before & _SUBCLASSABLE)
        flags.value ^= toggled
        try:
            yield
        finally:
            flags.value ^= toggled


def divert(function: Any, choose: Chooser) -> None:
    base, real = type(function), original(function)

    def target(self: Any) -> Function:
        loop: object = _get_running_loop() if running else None
        if loop is not None and isinstance(loop, Guarded):
            return choose(loop, self) or real
        return real

    members = {
        "__slots__": (),
        "__call__": property(target),
        "__doc__": function.__doc__,
        "__module__": function.__module__,
    }
    # The copy and pickle modules know functions by their exact type.
    if base is not MethodType:
        members["__copy__"] = members["__deepcopy__"] = lambda self, memo=None: self
    if base is FunctionType:
        members["__reduce__"] = lambda self: self.__qualname__
    # It must never be freed: Python 3.14 would reuse its memory, and its class, for a new function.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    with _unlocked(base):
        function.__class__ = type(base.__name__, (base,), members)


class _DivertedClassMethod:
    """A built-in class method makes a new function at each look-up, which has to be diverted."""

    def __init__(self, descriptor: Any, choose: Chooser) -> None:
        @cache
        def bound(cls: type) -> Any:
            divert(function := descriptor.__get__(None, cls), choose)
            return function

        self._bound = bound

    def __get__(self, instance: object, cls: type | None = None) -> Any:
        return self._bound(cls or type(instance))


def divert_class_method(cls: type, name: str, choose: Chooser) -> None:
    """This affects later look-ups. `existing` finds the results of earlier ones."""
    # On Python 3.14 `setattr` on such a type, even unlocked, writes to the wrong dictionary.
    [members] = gc.get_referents(vars(cls))
    members[name] = _DivertedClassMethod(members[name], choose)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def existing(names: Collection[str]) -> list[Any]:
    """Every function and bound method with one of these names, whoever holds it.

    A module's attributes would not do: a test may have mocked them at this moment.
    """
    objects = gc.get_objects()
    if not any(each is len for each in objects):
        # The program has called gc.freeze(), which hides all that was older.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    functions = (each for each in objects if type(each) in _FUNCTION_TYPES)
    return [each for each in functions if _name(each) in names]


def _name(function: Any) -> str | None:
    # A method may wrap any object, and asking that for its name could run someone's code.
    inner = function.__func__ if type(function) is MethodType else function
    return inner.__name__ if type(inner) in (FunctionType, BuiltinFunctionType) else None
