"""The names under which described objects store their classes.

A name is `module:qualified name`. For a generic model it is a tuple: the name of the generic class,
then those of its arguments. Finding a name imports nothing.
"""

import sys
from collections.abc import Collection
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel

from perdure_streams.codec.class_lookup import find_class, find_subclasses, module_of, name_of
from perdure_streams.codec.storables import CONVERSIONS

Name = str | tuple[Any, ...]

_FORMS: dict[str, Any] = {"None": NoneType, "Any": Any, "Union": Union, "...": ...}


class UnknownClass(Exception):
    """No class that this process has imported goes by the name."""


@lru_cache(maxsize=4096)
def type_name(kind: Any) -> Name:
    generic = getattr(kind, "__dict__", {}).get("__pydantic_generic_metadata__")
    if generic and generic["origin"]:
        return type_name(generic["origin"]), *map(type_name, generic["args"])
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "Literal", *arguments
    if origin is Annotated:
        return type_name(arguments[0])
    if origin and arguments:
        return type_name(Union if origin is UnionType else origin), *map(type_name, arguments)
    for name, form in _FORMS.items():
        if form is (NoneType if kind is None else kind):
            return name
    if isinstance(kind, type):
        return f"{module_of(kind)}:{name_of(kind)}"
    return f"~{getattr(kind, '__module__', '')}:{getattr(kind, '__name__', '')}"


def check_names(classes: Collection[type], known: Collection[type]) -> None:
    """Raise `UnknownClass` for a class whose name leads to another one."""
    for cls in classes:
        name = type_name(cls)
        # A local or generic class may be made anew, and is then the same in all but identity.
        if isinstance(name, str) and "<locals>" not in name and find_type(name, known) is not cls:
            raise UnknownClass(name)


def find_type(name: Name, known: Collection[type]) -> Any:
    """`known` are the classes of the annotation, which may be local to a function."""
    if isinstance(name, str) and (found := find_class(*name.partition(":")[::2])):
        return found
    for cls in (*known, *CONVERSIONS):
        if type_name(cls) == name:
            return cls
    if isinstance(name, tuple):
        if name[0] == "Literal":
            return Literal[name[1:]]
        origin: Any = find_type(name[0], known)
        if origin is not Union and issubclass(origin, BaseModel):
            for made in origin.__subclasses__():
                if type_name(made) == name:  # `A | B` and `Union[A, B]` would make two classes
                    return made
        elif origin is not Union and not issubclass(origin, Collection):
            raise UnknownClass(name[0])
        arguments = tuple(find_type(each, known) for each in name[1:])
        return origin[arguments if len(arguments) > 1 else arguments[0]]
    if name in _FORMS:
        return _FORMS[name]
    module, _, qualname = name.removeprefix("~").partition(":")
    if name.startswith("~"):  # the SDKs' parsed replies have a type variable for an argument
        variable = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
        if isinstance(variable, TypeVar):
            return variable
    else:
        for base in known:
            if local := find_subclasses(base, module, qualname):
                return local[-1]
    raise UnknownClass(name)
