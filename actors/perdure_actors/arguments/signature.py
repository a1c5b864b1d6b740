"""A call's arguments to a plain dict by parameter name, and back."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

from perdure_actors import fixes
from perdure_actors.arguments.annotations import Scope, read_signature
from perdure_actors.arguments.capture import NOT_RECORDED, captured
from perdure_actors.arguments.copies import copy_argument
from perdure_actors.arguments.list_cache import ListCache
from perdure_streams.codec.codec import Codec, NotStorableType, explain
from perdure_streams.codec.coercion import DroppedKeys
from perdure_streams.codec.compare import same
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.packing import ATOMS
from perdure_streams.errors import InvalidArguments, Unreadable, Unstorable

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_EMPTY = Parameter.empty
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class _Slot:
    """One parameter. For *args and **kwargs, the codec is that of each item."""

    def __init__(self, parameter: Parameter, function: str, scope: Scope) -> None:
        self.name = parameter.name
        self.default = parameter.default
        self.optional = self.default is not _EMPTY
        self.kind = parameter.kind
        self.what = f"the argument {parameter.name} of {function}"
        self.codec = scope.codec(parameter.annotation, self.what)
        self.starred = self.kind not in (*_POSITIONAL, *_NAMED)
        self.direct = frozenset() if self.starred else self.codec.direct
        self.itemwise = self.codec.itemwise and not self.starred

    def each(self, convert: Callable[[Any], Any], value: Any) -> Any:
        if not self.starred:
            return convert(value)
        if self.kind is Parameter.VAR_POSITIONAL:
            return [convert(item) for item in value]
        return {key: convert(item) for key, item in value.items()}

    def is_default(self, value: Any) -> bool:
        return type(value) is type(self.default) and same(value, self.default)

    def coerce(self, value: Any, from_json: bool = False) -> Any:
        try:
            return self.codec.coerce(value, from_json=from_json)
        except Exception as error:
            fix = "Pass a value that fits the annotation, or change it."
            if isinstance(error, DroppedKeys):
                fix = 'Add the field, or set the class to extra="allow" or extra="ignore".'
            elif inspect.iscoroutine(value):
                fix = "Put `await` before the call that made it."
            raise InvalidArguments(
                f"Cannot accept this {type(value).__qualname__} as {self.what} "
                f"({explain(error)}). {fix}"
            ) from None

    def from_json(self, value: Any) -> Any:
        """The call validates its arguments too, and a validator that decodes must run only once."""
        valid = self.coerce(value, from_json=True)
        with suppress(InvalidArguments):
            if type(valid) in self.direct or same(self.coerce(valid), valid):
                return valid
        return value

    def dump(self, value: Any) -> Any:
        try:
            return self.codec.dump(value, self.what, lean=True, checked=True)
        except NotStorableType as error:
            raise Unstorable(
                f"{error} Get a client or a pool from an @app.resource inside the step, or give "
                "the step `identity=` so that it can be passed as it is."
            ) from None

    def load(self, plain: Any) -> Any:
        if self.optional and type(plain) in ATOMS and self.is_default(plain):
            return plain  # a default need not fit the annotation, as in `limit: int = None`
        return self.codec.load_copy(plain, self.what)


class Signature:
    """Validates, stores and loads a function's arguments and result by its annotations."""

    def __init__(self, fn: Callable[..., Any], name: str, method: bool = False) -> None:
        signature = read_signature(fn)
        parameters = list(signature.parameters.values())[int(method) :]
        self.name = name
        self._scope = Scope(fn)
        self._signature = signature.replace(parameters=parameters)
        self._positional = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._named = {p.name for p in parameters if p.kind in _NAMED}
        self.has_defaults = any(p.default is not _EMPTY for p in parameters)
        self._required = {
            p.name for p in parameters if p.default is _EMPTY and p.kind in (*_POSITIONAL, *_NAMED)
        }

    @cached_property
    def result(self) -> Codec:
        return self._scope.codec(self._signature.return_annotation, f"the result of {self.name}")

    @property
    def parameters(self) -> list[tuple[Parameter, Codec]]:
        """For *args and **kwargs, the codec is that of each item."""
        return [(p, self._slots[name].codec) for name, p in self._signature.parameters.items()]

    def as_result(self, value: Any) -> Any:
        """A value that is given in place of the function's own, validated as an argument is."""
        try:
            return self.result.coerce(value)
        except Exception as error:
            raise InvalidArguments(
                f"Cannot accept this {type(value).__qualname__} as the result of {self.name} "
                f"({explain(error)}). Give a value that fits its annotation."
            ) from None

    @property
    def returns_nothing(self) -> bool:
        return self._signature.return_annotation in (None, "None")

    @cached_property
    def _slots(self) -> dict[str, _Slot]:
        parameters = self._signature.parameters
        return {name: _Slot(p, self.name, self._scope) for name, p in parameters.items()}

    @cached_property
    def _leading(self) -> dict[int, list[_Slot]]:
        """The parameters that so many values fill by position, if they make a whole call."""
        names = self._positional
        return {
            count: [self._slots[name] for name in names[:count]]
            for count in range(len(names) + 1)
            if self._required.issubset(names[:count])
        }

    def dump(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], list_cache: ListCache | None = None
    ) -> dict[str, Any]:
        """Validated arguments by name. Those that equal their default are left out.

        That is the form for a digest. `with_defaults` makes of it the form to store.
        With `list_cache` the result shares parts with earlier ones, so it must not be changed.
        """
        plain = None if kwargs else self.as_they_are(args)
        return self._dump(args, kwargs, list_cache) if plain is None else plain

    def as_they_are(self, args: Sequence[Any]) -> dict[str, Any] | None:
        """What `dump` gives for the usual call: by position, with nothing to convert or leave out.

        The values are then immutable, and need no copies either.
        """
        if (leading := self._leading.get(len(args))) is None:
            return None
        plain = {}
        at = 0
        for slot in leading:
            value = plain[slot.name] = args[at]
            if type(value) not in slot.direct or (slot.optional and slot.is_default(value)):
                return None
            at += 1  # noqa: SIM113 (zip and enumerate cost more than this whole loop)
        return plain

    def _dump(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], list_cache: ListCache | None
    ) -> dict[str, Any]:
        slots = self._slots
        plain = {}
        for name, value in self._bind(args, kwargs).items():
            slot = slots[name]
            if slot.optional and slot.is_default(value):
                continue
            if type(value) not in slot.direct:
                check_expansion(value, slot.what)  # validation would write out its shared parts
                given, value = value, slot.each(slot.coerce, value)
                if type(value) is not type(given):  # such as a list made from a generator
                    check_expansion(value, slot.what)
                if slot.optional and slot.is_default(value):
                    continue
                known = None
                if list_cache is not None and slot.itemwise:
                    known = list_cache.dump(slot, slot.codec, given, value)
                value = known or slot.each(slot.dump, value)
            plain[name] = value
        return plain

    def with_defaults(
        self, plain: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Put back the arguments that `dump` left out, since a deploy may change their default."""
        if not self.has_defaults:
            return plain
        stored = {}
        for name, value in self._bind(args, kwargs).items():
            slot = self._slots[name]
            if name in plain:
                stored[name] = plain[name]
            elif type(value) in ATOMS and slot.is_default(value):
                stored[name] = value
            else:
                with suppress(InvalidArguments, Unstorable):  # a sentinel, which is no value
                    stored[name] = slot.dump(slot.coerce(value))
        return stored

    def capture(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], hidden: bool
    ) -> dict[str, Any]:
        """For the transcript: the arguments, unvalidated, with placeholders for what is no data."""
        plain = {}
        with suppress(InvalidArguments):  # the step itself fails on these
            for name, value in self._bind(args, kwargs).items():
                plain[name] = (
                    NOT_RECORDED if hidden else captured(value, partial(self._exact, name))
                )
        return plain

    def _exact(self, name: str, value: Any) -> Any:
        slot = self._slots[name]
        return slot.each(slot.dump, value)

    def load_one(self, name: str, plain: Any) -> Any:
        """One stored argument as its type. Raises `Unreadable` if the parameter cannot take it."""
        if (slot := self._slots.get(name)) is None:
            raise self._misfit(f"it has no parameter {name}")
        shape = list if slot.kind is Parameter.VAR_POSITIONAL else dict
        if slot.starred and type(plain) is not shape:
            raise self._misfit(f"{name} was not a starred parameter")
        return slot.each(slot.load, plain)

    def default_of(self, name: str) -> tuple[Any] | None:
        """The parameter's default as `with_defaults` gives it, if it has one that is a value."""
        if (slot := self._slots.get(name)) is None or not slot.optional:
            return None
        with suppress(InvalidArguments, Unstorable):
            value = slot.default
            return (value if type(value) in ATOMS else slot.dump(slot.coerce(value)),)
        return None

    def load(self, plain: Mapping[str, Any]) -> Arguments:
        if type(plain) is not dict:
            raise self._misfit("they are damaged")
        if (leading := self._leading.get(len(plain))) is None:
            return self._load(plain)
        args = []
        for slot in leading:
            value = plain.get(slot.name, _EMPTY)
            if type(value) not in slot.direct:
                return self._load(plain)
            args.append(value)
        return tuple(args), {}

    def _load(self, plain: dict[str, Any]) -> Arguments:
        slots = self._slots
        if not self._required <= plain.keys():
            raise self._misfit(f"they lack {', '.join(sorted(self._required - plain.keys()))}")
        values = {
            name: item
            if name in slots and type(item) in slots[name].direct
            else self.load_one(name, item)
            for name, item in plain.items()
        }
        return self.spread(values)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every parameter's value, with copies of the defaults."""
        bound = self._signature.bind(*args, **kwargs)
        given = set(bound.arguments)
        bound.apply_defaults()
        return {n: v if n in given else copy_argument(v) for n, v in bound.arguments.items()}

    def copy(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Copies of the arguments that are data. The others are passed as they are."""
        named = {name: copy_argument(value) for name, value in kwargs.items()}
        return tuple(map(copy_argument, args)), named

    def from_json(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Typed arguments from parsed JSON, in which a date, say, is a string."""
        values = {}
        for name, value in self._bind(args, kwargs).items():
            slot = self._slots[name]
            if not slot.is_default(value):
                value = slot.each(slot.from_json, value)
            values[name] = value
        return self.spread(values)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = dict(zip(self._positional, args))  # noqa: B905 (the lengths are checked below)
        if kwargs and kwargs.keys() <= self._named:
            bound.update(kwargs)
        if len(bound) == len(args) + len(kwargs) and self._required <= bound.keys():
            return bound
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            # The defaults are left out because they may be secrets.
            raise InvalidArguments(
                f"Cannot call {self.name}: {error}{fixes.CALL_AS}"
                f"{self.name}({', '.join(self._signature.parameters)})."
            ) from None

    def spread(self, values: dict[str, Any]) -> Arguments:
        """A call's arguments from values by parameter name."""
        if list(values) == self._positional[: len(values)]:
            return tuple(values.values()), {}
        slots = self._slots
        # Whatever comes before *args, or is positional only, cannot be skipped or named.
        if any(slots[name].kind is Parameter.VAR_POSITIONAL for name in values):
            filled = self._positional
        else:
            filled = [name for name in self._positional if name not in self._named]
        defaults = {name: slots[name].default for name in filled}
        bound = inspect.BoundArguments(self._signature, defaults | values)
        return bound.args, bound.kwargs

    def _misfit(self, reason: str) -> Unreadable:
        return Unreadable(
            f"The stored arguments no longer fit {self.name}: {reason}. Keep a parameter until the "
            "runs that use it have ended, and give a new one a default."
        )
