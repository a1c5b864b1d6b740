"""Exceptions to plain dicts and back, as their own class.

No constructor is run: the object is allocated, and its arguments and attributes are put back. An
attribute that is not data, such as a client, comes back as None.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from perdure_streams.codec.class_lookup import (
    find_class,
    find_subclasses,
    module_of,
    name_of,
    stand_in,
)
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.http_parts import dump_part, load_part
from perdure_streams.codec.packing import ATOMS, pack
from perdure_streams.codec.records import is_record
from perdure_streams.errors import RemoteError, Unreadable, Unstorable

_TEXT_CHARS = 16_000
_DATA_BYTES = 256 * 1024
_DEPTH = 24
_MEMBERS = 1000
_NOTE = "Remote traceback:\n"
_OWN_NOTE = "perdure: "
_MEMBERS_IN_LINE = 3
_TAG = "__stored__"
# AttributeError.obj is whatever object was at hand; a group's members are set by its constructor.
_SKIPPED = {(AttributeError, "obj"), (BaseExceptionGroup, "exceptions")}


def dump_exception(exc: BaseException) -> dict[str, Any]:
    plain = _Writer().exception(exc, 0)
    plain["traceback"] = _text(_checked(exc.args, lambda: "".join(traceback.format_exception(exc))))
    return plain


def load_exception(plain: Any) -> BaseException:
    try:
        exc = _read_exception(plain)
        if text := plain["traceback"]:
            vars(exc).setdefault("__notes__", []).append(_NOTE + text.rstrip())
    except Exception:
        raise Unreadable("A stored exception is damaged. Restore the data from a backup.") from None
    return exc


def failure_line(plain: Any) -> str:
    """`Class: message` of a stored exception, with perdure's notes and what a group holds.

    It also takes a view of one, in which any part may have been cut off or masked.
    """
    if not isinstance(plain, dict):
        return str(plain)
    line = f"{plain.get('type', 'Error')}: {plain.get('message', '…')}".removesuffix(": ")
    # A fan-out tends to fail many times in one way, which should not crowd out the other ways.
    members = Counter(map(failure_line, _innermost(plain)))
    if members:
        parts = [text if n == 1 else f"{text} ({n} times)" for text, n in members.items()]
        more = ["…"] if len(parts) > _MEMBERS_IN_LINE else []
        line += ": " + "; ".join(parts[:_MEMBERS_IN_LINE] + more)
    notes = (note for note in _listed(plain, "notes") if str(note).startswith(_OWN_NOTE))
    return " ".join([line, *(f"({note})" for note in dict.fromkeys(notes))])


def error_line(exc: BaseException) -> str:
    """The same line for an exception that is at hand."""
    return failure_line(_Writer().exception(exc, 0))


def _innermost(group: dict[str, Any]) -> Iterator[Any]:
    for member in _listed(group, "exceptions"):
        if isinstance(member, dict) and _listed(member, "exceptions"):
            yield from _innermost(member)
        else:
            yield member


def _listed(plain: dict[str, Any], name: str) -> list[Any]:
    items = plain.get(name)
    return items if isinstance(items, list) else []


def _text(make: Callable[[], str], limit: int = _TEXT_CHARS) -> str:
    try:
        text = "".join([make(), ""])  # an exact str, whatever __str__ returned
    except Exception:
        return "<unprintable>"
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[... cut ...]\n{text[-limit // 2 :]}"


def _checked(value: Any, show: Callable[[], str]) -> Callable[[], str]:
    """Guard `show` with `check_expansion`, since text repeats a shared part as storing would."""

    def show_if_it_fits() -> str:
        check_expansion(value, "an exception")
        return show()

    return show_if_it_fits


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    """Attributes outside __dict__: those of __slots__, and built-in ones such as errno."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
        and name not in ("__weakref__", "__dict__")
        and (base, name) not in _SKIPPED
    }


class _Writer:
    """Writes one exception and all that hangs off it, within one budget of bytes."""

    def __init__(self) -> None:
        self._room = _DATA_BYTES
        self._members = _MEMBERS
        self._open: set[int] = set()

    def exception(self, exc: BaseException, depth: int) -> dict[str, Any]:
        limit = _TEXT_CHARS if depth == 0 or self._room > 0 else 100
        plain = {**_name(type(exc)), "message": _text(_checked(exc.args, exc.__str__), limit)}
        self._room -= len(plain["message"]) + 100
        self._open.add(id(exc))
        with suppress(Exception):  # what has been written so far still loads
            self._details(exc, plain, depth + 1)
        self._open.discard(id(exc))
        return plain

    def _details(self, exc: BaseException, plain: dict[str, Any], depth: int) -> None:
        # Notes come first: a stored view keeps only the beginning, and `failure_line` needs them.
        with suppress(Exception):  # __notes__ may have been set to anything
            if notes := [n for n in getattr(exc, "__notes__", ()) if not n.startswith(_NOTE)]:
                plain["notes"] = self._or_none(notes, depth)
        if isinstance(exc, BaseExceptionGroup):
            members = exc.exceptions[: max(self._members, 1)] if depth < _DEPTH else ()
            self._members -= len(members)
            plain["exceptions"] = [self.exception(member, depth) for member in members]
        elif isinstance(exc, ValidationError):
            plain["title"] = _text(lambda: exc.title, 200)
            plain["hide_input"] = "input_value=" not in plain["message"]
            errors = exc.errors(include_url=False, include_input=not plain["hide_input"])[:_MEMBERS]
            plain["errors"] = [self._fields(e, depth) for e in errors if self._room > 1000]
        attributes = _attributes(exc)
        if "response" in attributes:  # first, so that a long copy of its body leaves it room
            attributes = {"response": None} | attributes
        plain["attributes"] = self._fields(attributes, depth)
        if "exceptions" not in plain:
            plain["args"] = [self._argument(arg, depth) for arg in exc.args[:100]]
        if exc.__cause__ is not None:
            plain["cause"] = self._or_none(exc.__cause__, depth)

    def _argument(self, value: Any, depth: int) -> Any:
        plain = self._or_none(value, depth)
        if plain is None and value is not None and self._room > 0:
            plain = _text(_checked(value, lambda: str(value)))
            self._room -= len(plain)
        return plain

    def _fields(self, fields: Any, depth: int) -> dict[str, Any]:
        plain = {}
        for name, value in fields.items():
            if type(name) is str and name != "__notes__" and len(name) < self._room:
                self._room -= len(name) + 2
                plain[name] = self._or_none(value, depth)
        return plain

    def _or_none(self, value: Any, depth: int) -> Any:
        room = self._room
        try:
            return self._value(value, depth)
        except Exception:
            # A failed attempt costs a part of what it used, which bounds the time as well.
            self._room = room - (room - max(self._room, 0)) // 4
            return None

    def _value(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._room -= len(pack(value)) if kind in ATOMS else 5
        if self._room < 0 or depth > _DEPTH or id(value) in self._open:
            raise Unstorable
        depth += 1
        if kind in ATOMS:
            return value
        if kind in (list, tuple, set, frozenset):
            return kind([self._value(item, depth) for item in value])
        if kind is dict and _TAG not in value:
            return {self._value(k, depth): self._value(v, depth) for k, v in value.items()}
        if isinstance(value, BaseException):
            return {_TAG: "exception", **self.exception(value, depth)}
        self._room -= 100
        if isinstance(value, Enum):
            return {_TAG: "enum", **_name(kind), "value": self._value(value.value, depth)}
        if part := dump_part(value):
            self._room -= len(pack(part))
            if self._room < 0:
                raise Unstorable
            return {_TAG: "http", **part}
        if is_record(kind):
            return {
                _TAG: "object",
                **_name(kind),
                "fields": self._fields(_attributes(value), depth),
            }
        raise Unstorable


def _name(cls: type) -> dict[str, Any]:
    return {"type": name_of(cls), "module": module_of(cls)}


def _attributes(value: Any) -> dict[str, Any]:
    found = {}
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            item = slot.__get__(value)
            # A built-in slot reads None when empty, yet prints differently once set to it.
            if slot.__objclass__.__module__ != "builtins" or item is not None:
                found[name] = item
    found.pop("__suppress_context__", None)
    return found | getattr(value, "__dict__", {})


def _restore(target: Any, fields: dict[str, Any]) -> None:
    slots = _slots(type(target))
    for name, plain in fields.items():
        if name in slots:
            with suppress(AttributeError, TypeError):  # read-only, or of one type only
                slots[name].__set__(target, _read(plain))
        elif name != "__notes__":
            vars(target)[name] = _read(plain)


def _read(plain: Any) -> Any:
    kind = type(plain)
    if kind is list or kind is tuple:
        return kind(map(_read, plain))
    if kind is not dict:
        return set(plain) if kind is set else plain
    if _TAG not in plain:
        return {key: _read(item) for key, item in plain.items()}
    if plain[_TAG] == "exception":
        return _read_exception(plain)
    if plain[_TAG] == "http":
        return load_part(plain)
    cls = find_class(plain["module"], plain["type"])
    if cls is None:
        cls = next(reversed(find_subclasses(object, plain["module"], plain["type"])), object)
    if plain[_TAG] == "enum":
        value = _read(plain["value"])
        members = cls.__members__.values() if issubclass(cls, Enum) else ()
        return next((member for member in members if member.value == value), value)
    if not is_record(cls):
        return None
    record: Any = object.__new__(cls)
    _restore(record, plain["fields"])
    return record


def _read_exception(plain: dict[str, Any]) -> BaseException:
    module, name, message = plain["module"], plain["type"], plain["message"]
    if not type(module) is type(name) is type(message) is str:
        raise TypeError
    exc: BaseException = RemoteError(f"{module}.{name}: {message}")
    if cls := _exception_class(module, name):
        with suppress(Exception):  # the class has changed, or only native code can make one
            exc = _build(cls, plain)
            try:
                str(exc)
            except Exception:  # its __str__ needs an attribute that was not data
                exc = _build(stand_in([cls], __str__=lambda _: message), plain)
    if notes := plain.get("notes"):
        vars(exc)["__notes__"] = [note for note in notes if type(note) is str]
    if cause := plain.get("cause"):
        BaseException.__setattr__(exc, "__cause__", _read_exception(cause))
    return exc


def _exception_class(module: str, name: str) -> type | None:
    cls = find_class(module, name)
    if cls and issubclass(cls, BaseException):
        return cls
    # Each call of a function makes its local class anew, and any of them may be the one that an
    # `except` is waiting for.
    newest_first = find_subclasses(BaseException, module, name)[::-1]
    if len(newest_first) > 1:
        with suppress(Exception):
            return stand_in(newest_first[:256])
    return newest_first[0] if newest_first else None


def _build(cls: Any, plain: dict[str, Any]) -> BaseException:
    if issubclass(cls, ValidationError):
        errors = [_line_error(_read(error)) for error in plain["errors"]]
        title = str(plain["title"])  # pydantic panics on any other type
        return cls.from_exception_data(title, errors, hide_input=plain["hide_input"])  # type: ignore[no-any-return]
    native = cls
    while type(vars(native).get("__new__")) is not BuiltinFunctionType:
        native = native.__base__
    if issubclass(cls, BaseExceptionGroup):
        members = [_read_exception(member) for member in plain["exceptions"]]
        title = plain.get("attributes", {}).get("message") or ""
        exc: BaseException = native.__new__(cls, title, members)
    else:
        exc = native.__new__(cls)
        BaseException.__setattr__(exc, "args", _read(plain.get("args", [plain["message"]])))
    _restore(exc, plain.get("attributes", {}))
    return exc


def _line_error(error: dict[str, Any]) -> Any:
    """One of pydantic's own errors if it reads the same, else a custom one that does."""
    line = {"loc": (), "input": None, **error}
    with suppress(Exception):
        if ValidationError.from_exception_data("", [line]).errors()[0]["msg"] == error["msg"]:  # type: ignore[list-item]
            return line
    kind = PydanticCustomError(error["type"], error["msg"], error.get("ctx"))
    return {"type": kind, "loc": line["loc"], "input": line["input"]}
