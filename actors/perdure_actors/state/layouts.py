"""What is worked out once for an actor's class: how each of its fields is stored."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from perdure_actors.state.tracked import TrackedDict
from perdure_streams.codec.codec import Codec, codec_for
from perdure_streams.codec.coercion import lenient, lossless
from perdure_streams.codec.described import is_described
from perdure_streams.codec.schemas import rebuilds
from perdure_streams.errors import ConfigError, Unstorable

# The settings of a model that bear on how its fields' values load.
_VALUE_SETTINGS = ("str_", "use_enum_values", "allow_inf_nan", "coerce_", "regex_", "url_")


@dataclass(frozen=True, slots=True)
class Layout:
    """How a field is stored. For a list or dict, `codec` is that of its items."""

    name: str
    what: str
    codec: Codec
    container: type | None = None
    keys: Codec | None = None
    #: Whether it is a `TrackedDict`, which needs no codec.
    tracked: bool = False

    def is_itemwise(self, plain: Any) -> bool:
        """Whether this stored value has the field's items. The annotation may have changed."""
        return type(plain) is self.container and not (type(plain) is dict and is_described(plain))

    def revived(self, plain: Any) -> Any:
        """The stored value, or a copy of it in which the described objects are built."""
        kind = type(plain)
        if kind is not list and kind is not dict:
            return plain
        # Each item was stored by itself, and shows at its own top whether it is described.
        items = plain if kind is list else list(plain.values())
        lists = (item for item in items if type(item) is list)
        if (kind is dict and is_described(plain)) or any(map(is_described, (items, *lists))):
            return self.codec.revive(plain, self.what)
        return plain

    def was_filled_in(self, value: Any, plain: Any) -> bool:
        """Whether loading `plain` as `value` added defaults that the next load might not."""
        if not self.codec.invents:
            return False
        itemwise = self.is_itemwise(plain)
        if not itemwise:
            value, plain = [value], [plain]
        elif self.keys:
            value, plain = value.values(), plain.values()
        try:
            pairs = zip(value, plain, strict=False)
            return any(
                self.codec.round_trip(item, self.what)[0] != stored for item, stored in pairs
            )
        except Unstorable:  # the value is refused when a handler next changes it, and not on load
            return False


@dataclass(frozen=True, slots=True)
class StateLayout:
    """How the whole state of an actor class is stored."""

    fields: dict[str, Layout]
    #: Whether loading runs code of the class's own.
    has_rules: bool
    #: Whether loading makes every container anew, and so needs no copy of what is stored.
    rebuilds: bool
    validate: Callable[..., Any]


@lru_cache(maxsize=1024)
def layout_of(cls: type[BaseModel]) -> StateLayout:
    try:
        cls.model_rebuild()
    except NameError as error:
        raise ConfigError(
            f"A field of {cls.__name__} has an annotation that cannot be resolved: {error.name}. "
            "Define or import the type at the top level of the module."
        ) from error
    fields = {name: _layout(cls, name, field) for name, field in cls.model_fields.items()}
    schema, validator = lossless(cls.__pydantic_core_schema__, cls.__pydantic_validator__)
    validator = lenient(schema) or validator
    return StateLayout(fields, _has_rules(cls), rebuilds(schema), validator.validate_python)


def _has_rules(cls: type[BaseModel]) -> bool:
    found = cls.__pydantic_decorators__
    hook = inspect.unwrap(cls.model_post_init)
    return bool(
        found.field_validators
        or found.model_validators
        or found.validators
        or found.root_validators
        or cls.__pydantic_custom_init__
        or not hook.__module__.startswith("pydantic.")
    )


def _layout(cls: type[BaseModel], name: str, field: FieldInfo) -> Layout:
    config: Any = {k: v for k, v in cls.model_config.items() if k.startswith(_VALUE_SETTINGS)}

    def codec(annotation: Any) -> Codec:
        return Codec(annotation, config) if config else codec_for(annotation)

    what = f"the field {name} of {cls.__name__}"
    rules = list(field.metadata)
    if field.discriminator:
        rules.append(Field(discriminator=field.discriminator))
    if rules:
        return Layout(name, what, codec(Annotated[field.annotation, *rules]))
    container = get_origin(field.annotation) or field.annotation
    inner = get_args(field.annotation) or (Any, Any)
    if container is TrackedDict:
        return Layout(name, what, codec(Any), tracked=True)
    if container is list:
        return Layout(name, what, codec(inner[0]), list)
    if container is dict:
        return Layout(name, what, codec(inner[1]), dict, codec(inner[0]))
    return Layout(name, what, codec(field.annotation))
