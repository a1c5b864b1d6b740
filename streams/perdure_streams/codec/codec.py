"""Typed values to plain trees and back, by their annotation.

A value is taken apart, loaded again at once and compared with the original. So whatever a model's
validators, aliases or unions do, it either comes back as it was or is refused before it is written.
Where the value's types alone prove as much, a copier from `fastpath` skips that trial.

There are three forms, of which the first that passes is stored: the value's bare fields, what its
own serializers write, and the form in `described`, which names each class. That order decides the
digests of calls, so it is part of the stored format.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CoroutineType
from typing import Any, NewType, cast, get_origin

from pydantic import (
    ConfigDict,
    PydanticSchemaGenerationError,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import to_json

from perdure_streams.codec.class_lookup import find_class
from perdure_streams.codec.coercion import (
    A_REPLY,
    DroppedKeys,
    check_keys,
    lenient,
    lossless,
    validator_of,
)
from perdure_streams.codec.compare import Difference, difference, is_missing
from perdure_streams.codec.described import Describer, Misfit, Reviver, is_described
from perdure_streams.codec.expansion import check_expansion
from perdure_streams.codec.fastpath import Copier, copier
from perdure_streams.codec.flatten import SAFE, Flattener, NotData, TypedFlattener, clone
from perdure_streams.codec.from_dicts import input_schema
from perdure_streams.codec.json_bytes import BASE64, with_base64
from perdure_streams.codec.records import MissingField, has_loose_attributes
from perdure_streams.codec.schemas import (
    classes_in,
    invents,
    outer_classes,
    rebuilds,
    unchanged_types,
)
from perdure_streams.codec.type_names import UnknownClass, check_names
from perdure_streams.errors import ConfigError, Unreadable, Unstorable
from perdure_streams.protocol.limits import PAYLOAD_BYTES, STATE_BYTES

_PLAIN = Flattener()
_FULL = TypedFlattener(lean=False)
_LEAN = TypedFlattener(lean=True)
_CONTAINERS = frozenset({dict, list})
_ANYTHING = (Any, object, inspect.Parameter.empty)
# Pydantic's other messages are made of the schema alone; these may quote the input.
_QUOTING = {
    "union_tag_invalid": "Input should have the tag of one of the union's members",
    "timezone_offset": "Input should have the required offset from UTC",
}


class NotStorableType(Unstorable):
    """The value is not data at all, but something like a client or a lock."""


class Codec:
    """Stores the values of one annotation. `what` names the value in errors."""

    def __init__(
        self,
        annotation: Any,
        config: ConfigDict | None = None,
        names: Mapping[str, Any] | None = None,
    ) -> None:
        self._untyped = any(annotation is anything for anything in _ANYTHING)
        self._adapter = _adapt(Any if self._untyped else annotation, config or {}, names)
        schema, self._validator = lossless(self._adapter.core_schema, self._adapter.validator)
        self._schema, self._validate = schema, self._validator.validate_python
        self._name = inspect.formatannotation(annotation)
        self._classes = classes_in(schema)
        self._rebuilds = rebuilds(schema)
        # Pydantic's settings can change any value without showing in the schema, so a codec
        # that has some cannot go by types alone.
        self._by_types = not config
        #: The types whose values are their own plain form under this annotation.
        self.direct = SAFE if self._untyped else frozenset() if config else unchanged_types(schema)
        #: Whether a list is stored as its items are, with no rule about the whole.
        self.itemwise = self._untyped or (get_origin(annotation) or annotation) in (list, Sequence)

    @staticmethod
    def of(annotation: Any) -> "Codec":
        """The codec of an annotation. It is cached, since making one is slow."""
        return codec_for(annotation)

    @staticmethod
    def of_class_name(name: Sequence[str]) -> "Codec | None":
        """The codec of that class, or None if this process lacks it. It imports nothing."""
        kind = find_class(*name)
        return None if kind is None else codec_for(kind)

    def dump(self, value: Any, what: str, *, lean: bool = False, checked: bool = False) -> Any:
        """A fresh plain tree. With `lean`, it leaves out the unset defaults of models.

        `checked` says that the value has passed `check_expansion`. The other methods that take a
        value leave that check to their callers, who know the whole that it is a part of.
        """
        if type(value) in self.direct:
            return value
        if not checked:
            check_expansion(value, what)
        if not lean and type(value) not in _CONTAINERS and has_loose_attributes(value):
            with suppress(Unstorable):
                return self._described(value, what, _FULL)
        return self._dump(value, what, _LEAN if lean else _FULL)

    def dump_items(self, items: list[Any]) -> list[Any] | None:
        """The lean plain form of a slice of a list, or None if the list must be dumped whole."""
        with suppress(Unstorable):
            return list(self._bare(items, "", _LEAN))
        plain = []
        for item in items:
            try:
                plain += self._bare([item], "", _LEAN)
            except Unstorable:
                try:
                    plain += self._dump([item], "", _LEAN)
                except Unstorable:
                    return None
                if not is_described(plain[-1]):  # serializers are tried on the whole list first
                    return None
        return plain

    def load(self, plain: Any, what: str) -> Any:
        """The value again, from the plain data that `dump` gave."""
        if type(plain) in self.direct:
            return plain
        if is_described(plain):
            revived = self.revive(plain, what)
            return revived if self._untyped else self._load(revived, what, self._fit)
        return plain if self._untyped else self._load(plain, what, self._validate)

    def revive(self, plain: Any, what: str) -> Any:
        """A copy of `plain` with its described objects built, and the rest not yet validated."""
        try:
            return self._reviver.revive(plain)
        except UnknownClass as error:
            problem = (
                f"it holds a {error}, which this process does not know. Import that class where "
                "the app is defined, and call storable() for it if the writer did."
            )
        except Misfit as error:
            problem = (
                f"it holds a {error}, which does not fit {self._name}. "
                "Change the annotation so that it also accepts the stored value."
            )
        except MissingField as error:
            problem = f"it was stored without {error}. Give that field a default."
        except Exception as error:
            problem = (
                f"building an object in it raised {type(error).__qualname__}. Make its class, or "
                "its storable() load, accept the stored value."
            )
        raise Unreadable(f"Cannot read {what}: {problem}")

    def load_copy(self, plain: Any, what: str) -> Any:
        """A value that shares nothing mutable with `plain`."""
        is_copied = self._rebuilds or is_described(plain)
        return self.load(plain if is_copied else clone(plain), what)

    def round_trip(self, value: Any, what: str) -> tuple[Any, Any]:
        """The plain form, and the value as it loads. No two of the three share anything."""
        if type(value) in self.direct:
            return value, value
        plain = self._dump(value, what, _FULL)
        return plain, self.load_copy(plain, what)

    def coerce(self, value: Any, *, from_json: bool = False) -> Any:
        """Pydantic's validation of a caller's input. It raises whatever the validators raise."""
        if from_json:
            valid = self._for_json.validate_json(to_json(value, inf_nan_mode="constants"))
        elif self._untyped:
            return value
        else:
            try:
                valid = self._for_input.validate_python(value)
            except ValidationError:
                if self._fit is self._validate:
                    raise
                valid = self._fit(value)
        if self._classes and valid is not value and not _plainly_equal(value, valid):
            check_keys(value, valid)
        return valid

    @property
    def core_schema(self) -> Any:
        """Pydantic's own schema of the annotation."""
        return self._adapter.core_schema

    @cached_property
    def invents(self) -> bool:
        """Whether two loads of one plain value may differ."""
        return invents(self._schema)

    @cached_property
    def _copiers(self) -> dict[TypedFlattener, Copier | None]:
        schema = self._schema
        return {each: copier(schema, each) if self._by_types else None for each in (_LEAN, _FULL)}

    @cached_property
    def _outer_classes(self) -> tuple[type, ...]:
        return outer_classes(self._schema)

    @property
    def _reviver(self) -> Reviver:
        """A new one for each value, since a module may have been reloaded in between."""
        return Reviver(self._classes, self._outer_classes, _deserialize)

    @cached_property
    def _fit(self) -> Callable[..., Any]:
        """Validation for a value whose objects are to stay as they are."""
        validator = lenient(self._schema)
        return self._validate if validator is None else validator.validate_python

    @cached_property
    def _for_input(self) -> Any:
        schema = input_schema(self._schema, lambda kind, value: codec_for(kind).coerce(value))
        return self._validator if schema is self._schema else validator_of(schema)

    @cached_property
    def _for_json(self) -> Any:
        schema = input_schema(
            with_base64(self._schema),
            lambda kind, value: codec_for(kind).coerce(value, from_json=True),
        )
        return validator_of(schema, BASE64)

    def _load(self, plain: Any, what: str, validate: Callable[..., Any]) -> Any:
        try:
            return validate(plain, strict=False, by_alias=False, by_name=True)
        except Exception as error:
            raise Unreadable(
                f"Cannot read {what}: what is stored does not fit {self._name} ({explain(error)}). "
                "Change the annotation so that it also accepts the stored value."
            ) from None

    def _dump(self, value: Any, what: str, flattener: TypedFlattener) -> Any:
        try:
            return self._bare(value, what, flattener)
        except Unstorable:
            pass
        with suppress(Exception):
            return self._serialized(value, what)
        if self.itemwise and type(value) is list and len(value) > 1:
            with suppress(Unstorable):  # the whole list then gives the error its place
                return [self._dump([item], what, flattener)[0] for item in value]
        return self._described(value, what, flattener)

    def _bare(self, value: Any, what: str, flattener: TypedFlattener) -> Any:
        if self._untyped:
            return _flatten(_PLAIN.flatten, value, what)
        if copy := self._copiers[flattener]:
            try:
                return copy(value)
            except Exception:
                pass  # the full round trip below accepts the value, or explains why not
        return self._tried(value, _flatten(flattener.flatten, value, what), what)

    def _serialized(self, value: Any, what: str) -> Any:
        """Some types load only from what their own serializer writes."""
        if self._untyped:
            raise Unstorable(f"Cannot store {what} by an annotation, since it has none.")
        written = self._adapter.dump_python(value, round_trip=True, by_alias=False, warnings=False)
        check_expansion(written, what, STATE_BYTES)
        return self._tried(value, _flatten(_FULL.flatten, written, what), what)

    def _tried(self, value: Any, plain: Any, what: str) -> Any:
        """Return `plain` if it loads as `value` again, and raise `Unstorable` if not."""
        try:
            given = plain if self._rebuilds else clone(plain)
            back = self._validate(given, strict=False, by_alias=False, by_name=True)
            found = difference(value, back)
        except Exception as error:
            raise self._refusal(value, what, error) from None
        if found:
            raise changed(what, found)
        return plain

    def _described(self, value: Any, what: str, flattener: TypedFlattener) -> Any:
        """Validation leaves a model as it is, so here it only shows that the value fits.

        A description holds all there is, so two of them can be compared in place of the objects.
        """
        describer = Describer(flattener, _serialize)
        describe = describer.describe
        plain = _flatten(describe, value, what)
        try:
            check_names(describer.classes, self._classes)
            back = self._reviver.revive(plain)
            back = self._fit(back, strict=False, by_alias=False, by_name=True)
            again = describe(back)
            if found := difference(plain, again):  # `str` makes plain text of a subclass
                as_text = Describer(flattener, _serialize, bare_text=True).describe
                plain, found = again, difference(as_text(value), as_text(back))
        except Exception as error:
            raise self._refusal(value, what, error) from None
        if found:
            raise changed(what, difference(value, back) or Difference("", value, back))
        return plain

    def _refusal(self, value: Any, what: str, error: Exception) -> Unstorable:
        if isinstance(error, RecursionError | Unstorable):
            return _too_deep(what)
        if isinstance(error, UnknownClass):
            return Unstorable(
                f"Cannot store {what}: the class {error} could not be found again by its name. "
                "Define it at the top level of a module, or name it in the annotation."
            )
        reason = f"it holds a {error}" if isinstance(error, Misfit) else explain(error)
        return Unstorable(
            f"Cannot store {what}: this {type(value).__qualname__} does not fit {self._name} "
            f"({reason}). Correct the value or the annotation."
        )


def flatten(value: Any, what: str, limit: int = PAYLOAD_BYTES) -> Any:
    """The plain form of a value that has no annotation, with its models as dicts."""
    if type(value) in SAFE:
        return value
    check_expansion(value, what, limit)
    return _flatten(_FULL.flatten, value, what)


def flatten_or_describe(value: Any, what: str) -> Any:
    """The same, or else the described form, for a value that a codec will load, or nothing will."""
    try:
        return flatten(value, what)
    except Unstorable:
        return codec_for(Any).dump(value, what, checked=True)


def _serialize(value: Any) -> Any:
    codec = codec_for(type(value))
    with suppress(Unstorable):
        return codec._bare(value, "", _FULL)
    return codec._serialized(value, "")


def _deserialize(cls: type, plain: Any) -> Any:
    return codec_for(cls).load(plain, f"a {cls.__qualname__}")


def _plainly_equal(given: Any, valid: Any) -> bool:
    try:
        return type(given) is type(valid) and (given == valid) is True
    except Exception:  # such as arrays
        return False


def _flatten(take_apart: Callable[[Any], Any], value: Any, what: str) -> Any:
    try:
        return take_apart(value)
    except NotData as error:
        raise _not_data(what, error) from None
    except RecursionError:
        raise _too_deep(what) from None


def codec_for(annotation: Any) -> Codec:
    try:
        hash(annotation)
    except TypeError:
        return Codec(annotation)
    # `A | B` equals `B | A`, but they validate differently, so the spelling is part of the key.
    return _cached(annotation, "" if isinstance(annotation, type) else repr(annotation))


@lru_cache(maxsize=4096)
def _cached(annotation: Any, spelling: str) -> Codec:
    return Codec(annotation)


def _adapt(
    annotation: Any, config: ConfigDict, names: Mapping[str, Any] | None
) -> TypeAdapter[Any]:
    try:
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(
                annotation, config={**config, "arbitrary_types_allowed": True}
            )
        except PydanticUserError as error:
            if error.code != "type-adapter-config-unused":
                raise
            try:
                adapter = TypeAdapter(annotation)
            except PydanticSchemaGenerationError:  # such as a dataclass that holds an array
                alias = cast(Any, NewType)("alias", annotation)
                adapter = TypeAdapter(alias, config={"arbitrary_types_allowed": True})
        adapter.rebuild(_types_namespace=names or {})
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"The annotation {inspect.formatannotation(annotation)} cannot be used: {reason} "
            "Use a type that pydantic supports, defined at the top level of a module."
        ) from error
    return adapter


def explain(error: Exception) -> str:
    """Where and why validation failed, without the values, which may be secrets."""
    if isinstance(error, DroppedKeys):
        return str(error)
    if not isinstance(error, ValidationError):
        return f"a validator raised {type(error).__qualname__}"
    problems = []
    items = error.errors(include_input=False, include_context=False)
    for item in [each for each in items if A_REPLY not in each["loc"]][:3]:
        problem = _without_value(item["type"], item["msg"], is_custom="url" not in item)
        place = ".".join([text[:40] for text in map(str, item["loc"]) if A_REPLY not in text])
        problems.append(f"{place}: {problem}" if place else problem)
    return "; ".join(problems)


def _without_value(kind: str, message: str, is_custom: bool) -> str:
    if is_custom or kind in ("value_error", "assertion_error"):  # the words are the validator's
        return f"rejected by validation [{kind}]"
    if kind.endswith("_parsing"):  # what follows the comma may quote some of the input
        return message.partition(",")[0]
    return _QUOTING.get(kind, message)


def changed(what: str, found: Difference) -> Unstorable:
    given, back = type(found.given).__qualname__, type(found.back).__qualname__
    if is_missing(found.back) or given == back:
        outcome = "would not come back equal"
        fix = "Make validators leave a valid value as it is, and storable() load what it dumps."
    else:
        outcome = f"would come back as {back}"
        fix = f"Convert it, or annotate it as {given}."
    return Unstorable(f"Cannot store {what}: the {given}{_at(found.place)} {outcome}. {fix}")


def _not_data(what: str, error: NotData) -> Unstorable:
    kind = type(error.value)
    start = f"Cannot store {what}: the {kind.__qualname__}{_at(error.place)}"
    if error.problem:
        return Unstorable(f"{start}: {error.problem}")
    if kind is CoroutineType:
        return Unstorable(f"{start} is a call that was never awaited. Put `await` before it.")
    return NotStorableType(
        f"{start} is not data that can be stored. "
        "Convert it to str, bytes, numbers, lists, dicts, a dataclass or a pydantic model, or "
        "teach perdure its class with storable()."
    )


def _too_deep(what: str) -> Unstorable:
    return Unstorable(
        f"Cannot store {what}: it contains itself or is nested too deeply. Flatten it."
    )


def _at(place: str) -> str:
    return f" at {place}" if place else ""
