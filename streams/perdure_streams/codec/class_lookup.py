"""The stored name of a class, and the class for a stored name among those that the process has.

perdure's own classes are all stored with the module `perdure`, so they can move. One that is
renamed keeps its stored name by setting `__stored_name__` in its body.
"""

import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import PurePath
from typing import Any

from perdure_streams.codec.records import is_record

_SCRIPTS = ("__main__", "__mp_main__")
_OWN_PACKAGES = ("perdure", "perdure_streams", "perdure_actors", "perdure_supervisor")
_own_by_name: dict[str, type] = {}


def name_of(cls: type) -> str:
    return str(vars(cls).get("__stored_name__", cls.__qualname__))


def module_of(cls: Any) -> str:
    """The name under which other processes import the module of a class or a function."""
    name = str(cls.__module__)
    if _is_own(name):
        return "perdure"
    if name not in _SCRIPTS:
        return name
    script = sys.modules.get(name)
    if spec := getattr(script, "__spec__", None):
        return str(spec.name)
    return PurePath(getattr(script, "__file__", None) or "__main__").stem


def _is_own(module: str) -> bool:
    return module.partition(".")[0] in _OWN_PACKAGES


def own_classes() -> Iterator[type]:
    """Those of perdure's classes that have been imported, and whose objects can be stored."""
    for name, module in sys.modules.copy().items():
        for item in vars(module).copy().values() if _is_own(name) else ():
            defined_here = isinstance(item, type) and item.__module__ == name
            if defined_here and (issubclass(item, BaseException | Enum) or is_record(item)):
                yield item


def find_class(module: str, qualname: str) -> type | None:
    """A class that is reachable by name. A script's own comes before its imported twin's."""
    if _is_own(module):  # format 1 stored the whole path, where the class may no longer be
        if qualname not in _own_by_name:
            _own_by_name.update({name_of(cls): cls for cls in own_classes()})
        return _own_by_name.get(qualname)
    for name in (*_SCRIPTS, module):
        found: Any = sys.modules.get(name)
        for part in qualname.split("."):
            # Not getattr, with which a lazy module would import what the data names.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and module in (module_of(found), found.__module__):
            return found
    return None


def find_subclasses(base: type, module: str, qualname: str) -> list[type]:
    """Also finds classes local to a function, and those of a script imported from a package."""
    seen: dict[int, type] = {}
    waiting = [base]
    for cls in waiting:
        if id(cls) not in seen:  # hashing a class may run its metaclass's code
            seen[id(cls)] = cls
            waiting.extend(type.__subclasses__(cls))
    named = [c for c in seen.values() if c.__qualname__ == qualname and "_stands_in" not in vars(c)]
    return [c for c in named if module_of(c) == module] or [
        c for c in named if _same_script(c, module)
    ]


def _same_script(cls: type, module: str) -> bool:
    own = module_of(cls)
    return own.endswith(f".{module}") or (cls.__module__ in _SCRIPTS and module.endswith(f".{own}"))


def stand_in(classes: list[type], **members: Any) -> type:
    """A subclass of all the given classes, with the name of the first."""
    first = classes[0]
    names = {"__module__": first.__module__, "__qualname__": name_of(first)}
    return type(first.__name__, tuple(classes), {**names, "_stands_in": True, **members})
