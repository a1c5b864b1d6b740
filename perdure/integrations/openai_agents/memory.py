"""Finding out whether a user's session keeps its items in the memory of its process."""

import json
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

#: How many objects are looked at, nearest first, since a session may lead to a whole program.
_MOST = 2000
_OURS = ("agents", "openai", "perdure", "perdure_actors", "perdure_supervisor")


def keeps_in_memory(session: Any, item: Any) -> bool:
    """Whether a list ends with the item, in the session, its class or what its methods name."""
    forms = [item]
    with suppress(TypeError, ValueError):
        forms.append(json.dumps(item))
    found = {id(session): session}
    waiting = deque([session])
    while waiting:
        value = waiting.popleft()
        if isinstance(value, list | deque | tuple):
            last = value[-1] if value else None
            if any(type(last) is type(form) and last == form for form in forms):
                return True
        for part in list(islice(_parts(value), _MOST - len(found))):
            if id(part) not in found and not isinstance(part, str | bytes | int | float):
                found[id(part)] = part
                waiting.append(part)
    return False


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return reversed(value.values())
    if isinstance(value, FunctionType):
        return _named_by(getattr(value, "unrecorded", value)) if _is_users(value) else ()
    if isinstance(value, type):
        return [part for kind in value.__mro__ if _is_users(kind) for part in vars(kind).values()]
    if _is_users(type(value)):
        return [*getattr(value, "__dict__", {}).values(), type(value)]
    return ()


def _named_by(function: Any) -> list[Any]:
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            named.append(cell.cell_contents)
    modules = [module for module in named if isinstance(module, ModuleType)]
    return named + [vars(module).get(name) for module in modules for name in names]


def _is_users(code: Any) -> bool:
    """The SDK and perdure hold the items too, while they pass them on."""
    package = str(code.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _OURS
