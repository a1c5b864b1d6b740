"""What an API lets its callers reach: tasks, handlers and signals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter
from typing import Any

from pydantic_core import SchemaSerializer

from perdure_actors.api.actor import Handler, actor_type
from perdure_actors.api.tasks import Task
from perdure_actors.arguments.signature import Arguments
from perdure_actors.model.definitions import ActorType, Definition, Registry
from perdure_actors.model.options import Options
from perdure_streams.codec.codec import Codec, codec_for
from perdure_streams.codec.json_bytes import BASE64, with_base64
from perdure_streams.errors import ConfigError, InvalidArguments
from perdure_streams.protocol.ids import check_key

SHOWN_CHARS = 60


@dataclass(frozen=True)
class Signal:
    """In `expose`: a signal whose value has to fit `type`."""

    name: str
    type: Any = Any

    def __post_init__(self) -> None:
        check_key("The name of a signal", self.name)


class ExposedCall:
    """A task or a handler, with its arguments and its result as JSON."""

    def __init__(self, definition: Definition, options: Options) -> None:
        self.definition, self.options = definition, options
        parameters = [parameter for parameter, _ in definition.signature.parameters]
        starred = {parameter.kind: parameter.name for parameter in parameters}
        self.star_args = starred.get(Parameter.VAR_POSITIONAL)
        self.star_kwargs = starred.get(Parameter.VAR_KEYWORD)
        self._names = dict.fromkeys(p.name for p in parameters if p.name != self.star_kwargs)
        self.required = [
            parameter.name
            for parameter in parameters
            if parameter.default is Parameter.empty
            and parameter.name not in (self.star_args, self.star_kwargs)
        ]

    def arguments(self, body: Any) -> Arguments:
        """`*args` is a list under its own name, and `**kwargs` takes the names that are left."""
        name, signature = self.definition.name, self.definition.signature
        if type(body) is not dict:
            raise InvalidArguments(f"Send the arguments of {name} as a JSON object, by name.")
        if missing := [each for each in self.required if each not in body]:
            raise InvalidArguments(f"{name} needs the argument {missing[0]}. Add it to the body.")
        values = {each: body[each] for each in self._names if each in body}
        if len(values) < len(body):
            others = {key: value for key, value in body.items() if key not in values}
            if self.star_kwargs is None:
                raise InvalidArguments(
                    f"{name} has no parameter {next(iter(others))[:SHOWN_CHARS]!r}. "
                    f"It has: {', '.join(self._names) or 'none'}."
                )
            values[self.star_kwargs] = others
        if self.star_args in values and type(values[self.star_args]) is not list:
            raise InvalidArguments(f"Send the argument {self.star_args} of {name} as a list.")
        return signature.from_json(*signature.spread(values))

    def result_json(self, value: Any) -> bytes:
        """By the annotation, so the fields that only a subclass has are left out."""
        return self._serializer.to_json(value, by_alias=True, warnings=False, fallback=_fields)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        schema = with_base64(self.definition.signature.result.core_schema)
        return SchemaSerializer(schema, BASE64 | {"ser_json_inf_nan": "null"}, _use_prebuilt=False)


def _fields(value: Any) -> dict[str, Any]:
    """Pydantic knows nothing of attrs classes. For any other unknown type, this raises."""
    names = (field.name for field in value.__attrs_attrs__)
    return {name: getattr(value, name) for name in names if not name.startswith("_")}


class Exposure:
    """The checked form of `expose`."""

    def __init__(self, registry: Registry, expose: Sequence[object], results: bool) -> None:
        if not isinstance(expose, list | tuple):
            raise ConfigError(f"expose is {expose!r}. Give a list, like [research, Chat.say].")
        self._registry = registry
        #: Whether event streams have runs' results, and tools' inputs and outputs.
        self.results = results
        #: By the names of their runs: `task`, or `Type.handler`.
        self.calls: dict[str, ExposedCall] = {}
        self.actors: dict[str, ActorType] = {}
        self.signals: dict[str, Codec] = {}
        for item in expose:
            if isinstance(item, str | Signal):
                signal = Signal(item) if isinstance(item, str) else item
                self.signals[signal.name] = codec_for(signal.type)
            else:
                options = item.target.options if isinstance(item, Task) else Options()
                self._add(self._definition(item), options)

    def _add(self, definition: Definition, options: Options) -> None:
        if definition.registry is not self._registry:
            raise ConfigError(
                f"{definition.name} does not belong to the app {self._registry.name}. "
                "Expose it in its own app's API."
            )
        if "id" in options:
            raise ConfigError(
                f"{definition.name} is exposed with an id, which all its callers would share. "
                "Leave it out: a caller gives one as Idempotency-Key."
            )
        self.calls[definition.name] = ExposedCall(definition, options)
        if definition.actor is not None:
            self.actors[definition.actor.name] = definition.actor

    def _definition(self, item: object) -> Definition:
        match item:
            case Definition():
                return item
            case Task():
                return item.target.definition
            case (type() as cls, str() as method) if method in actor_type(cls).handlers:
                return actor_type(cls).handlers[method]
            case Handler():
                return self._handler(item)
        raise ConfigError(
            f"Cannot expose {item!r}. List tasks, handlers as in Chat.say, and signals by name."
        )

    def _handler(self, handler: Handler[..., Any]) -> Definition:
        found = [d for d in self._registry.definitions.values() if d.signature is handler.signature]
        if not found:
            raise ConfigError(
                f"No actor of the app {self._registry.name} has the handler "
                f"{handler.fn.__qualname__}. Declare its class with @app.actor first."
            )
        if len(found) > 1:  # an inherited handler is one object, whichever class it is read from
            raise ConfigError(
                f"{handler.fn.__qualname__} could be {' or '.join(d.name for d in found)}. "
                f'Say which class is meant, as in (TheClass, "{handler.fn.__name__}").'
            )
        return found[0]
