"""Actors: a key, typed state, and handlers that take one message at a time."""

import inspect
from collections.abc import Awaitable, Callable
from functools import update_wrapper
from types import MethodType
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    cast,
    overload,
)

from pydantic import BaseModel, ConfigDict

from perdure_actors.api.run import Run
from perdure_actors.api.steps import Step
from perdure_actors.api.system_names import reserve
from perdure_actors.api.tasks import Startable
from perdure_actors.arguments.callables import CoroutineFunction, require_async, require_plain
from perdure_actors.arguments.signature import Signature
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import current, handler_context
from perdure_actors.model.definitions import (
    BUILT_IN,
    ActorType,
    Definition,
    Registry,
    Target,
    check_name,
)
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_streams.errors import ConfigError
from perdure_streams.protocol.ids import actor_address, check_key

P = ParamSpec("P")
R = TypeVar("R")
OnFailure = Literal["discard", "keep"]


class BoundHandler(Startable[P, R]):
    """A handler of the actor with one key."""

    def __init__(self, definition: Definition, address: str) -> None:
        self.target, self.fn = Target(definition, address, {}), definition.fn
        # The class has these too, so `__getattr__` would never be asked for them.
        self.__doc__, self.__module__ = self.fn.__doc__, self.fn.__module__
        self.__annotations__ = self.fn.__annotations__

    def __getattr__(self, name: str) -> Any:
        """What decorators and frameworks ask of a function. It is seldom needed, so made late."""
        if name == "__wrapped__":
            return MethodType(self.fn, self)
        if name in ("__name__", "__qualname__", "__globals__"):
            return getattr(self.fn, name)
        raise AttributeError(f"A handler has no attribute {name}.")

    async def send(self, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        """Queue a message, and return once it is durable."""
        return await self._start(*args, **kwargs)


class _OwnHandler(BoundHandler[P, R]):
    """A handler reached through `self`. Calling it is a plain call, unless it has options."""

    instance: "Actor"

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.target.options:
            return await super().__call__(*args, **kwargs)
        result: R = await self.target.definition.fn(self.instance, *args, **kwargs)
        return result


class _LooseHandler(_OwnHandler[P, R]):
    """A handler of an object that was made by hand, and so is no actor.

    A unit test may call it as a plain method. Wherever the actor could have been reached, the
    likelier story is a forgotten `.ref(key)`, and changes that would be lost without a word.
    """

    async def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        registry = self.target.definition.registry
        if self.target.options or current.get() is not None or (registry and registry.clients):
            raise self._refusal()
        return await super().__call__(*args, **kwargs)

    async def send(self, *args: P.args, **kwargs: P.kwargs) -> Run[R]:
        raise self._refusal()

    def _refusal(self) -> NotDurable:
        cls, method = type(self.instance).__name__, self.target.definition.fn.__name__
        return NotDurable(
            f"{cls}().{method} belongs to an object that has no key and is not stored. Say which "
            f"actor is meant: `await {cls}.ref(key).{method}(...)`. A unit test may call such an "
            "object only while the app is not connected."
        )


class Handler(CoroutineFunction, Generic[P, R]):
    """A method that `@handler` has marked. Reached through an actor, it gives a `BoundHandler`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str | None = None,
        queue: str | None = None,
        on_failure: OnFailure = "discard",
        pinned: bool = False,
    ) -> None:
        require_async(fn, "handler")
        if on_failure not in ("discard", "keep"):
            raise ConfigError(f'on_failure is {on_failure!r}. Use "discard" or "keep".')
        update_wrapper(self, fn)
        self.fn, self.queue, self.on_failure, self.pinned = fn, queue, on_failure, pinned
        self.name = check_name("The name of a handler", name or fn.__name__)
        self.signature = Signature(fn, self.name, method=True)

    async def __call__(self, instance: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """How a decorator that was put above `@handler` calls it."""
        result: R = await self.fn(instance, *args, **kwargs)
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> BoundHandler[P, R]:
        if instance is None:
            return cast(Any, self)  # type: ignore[no-any-return]
        kind = actor_type(type(instance))
        # Not one of the type's own handlers if it was reached through super().
        known = (d for d in kind.handlers.values() if d.fn is self.fn)
        definition = next(known, None) or Definition(
            f"{kind.name}.{self.name}", self.fn, self.signature, kind.registry, kind
        )
        key = instance.key
        binding = _OwnHandler if key else _LooseHandler
        bound: _OwnHandler[P, R] = binding(definition, actor_address(kind.name, key))
        bound.instance = instance
        return bound


class _Decorator(Protocol):
    """The type of `handler(...)` with options."""

    def __call__(self, fn: Callable[Concatenate[Any, P], Awaitable[R]], /) -> Handler[P, R]: ...


@overload
def handler(fn: Callable[Concatenate[Any, P], Awaitable[R]], /) -> Handler[P, R]: ...
@overload
def handler(
    *,
    name: str | None = None,
    queue: str | None = None,
    on_failure: OnFailure = "discard",
    pinned: bool = False,
) -> _Decorator: ...
def handler(fn: Any = None, /, **options: Any) -> Any:
    """Make this method one that messages can be sent to."""
    return Handler(fn, **options) if fn is not None else lambda fn: Handler(fn, **options)


class Actor(BaseModel):
    """The base of actor classes. Their pydantic fields are the durable state."""

    __slots__ = ("__perdure_key__",)
    model_config = ConfigDict(ignored_types=(Handler, Step), arbitrary_types_allowed=True)
    __perdure_type__: ClassVar[ActorType]

    @classmethod
    def ref(cls, key: str) -> Self:
        """The actor with this key, for calling its handlers. It need not exist yet."""
        kind = actor_type(cls)
        return cast(Self, _Ref(kind, check_key(f"The key of a {kind.name}", key)))

    @classmethod
    def migrate(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert state that was stored under an earlier `version` to today's."""
        return state

    @property
    def key(self) -> str:
        return getattr(self, "__perdure_key__", "")

    async def commit(self) -> None:
        """Commit the state so far: readers see it, and it stays even if the run then fails."""
        await handler_context("commit()").commit_state()


def with_key(instance: Actor, key: str) -> Actor:
    object.__setattr__(instance, "__perdure_key__", key)
    return instance


class _Ref:
    """What `Actor.ref` gives: the handlers of one key, and no state."""

    def __init__(self, kind: ActorType, key: str) -> None:
        self._kind, self.key = kind, key

    def __getattr__(self, attribute: str) -> BoundHandler[..., Any]:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        kind = self._kind
        definition = kind.handlers.get(attribute)
        if definition is None:
            raise AttributeError(
                f"{kind.name} has no handler {attribute}; it has {', '.join(kind.handlers)}. "
                f"To read its state, use `await app.state({kind.cls.__name__}, key)`."
            )
        return BoundHandler(definition, actor_address(kind.name, self.key))

    def __repr__(self) -> str:
        return f"{self._kind.name}.ref({self.key!r})"


def actor_type(cls: type) -> ActorType:
    kind: ActorType | None = getattr(cls, "__dict__", {}).get("__perdure_type__")
    if kind is None:
        raise ConfigError(
            f"{getattr(cls, '__name__', repr(cls))} is not an actor class of any app. "
            "Derive it from Actor and decorate it with @app.actor."
        )
    return kind


def declare_actor(
    cls: type[Actor],
    registry: Registry | None,
    name: str | None = None,
    version: int = 1,
    queue: str = DEFAULT_QUEUE,
) -> None:
    """Without a registry it is a system actor: one of perdure's own, which every app has."""
    _check_class(cls, version)
    kind = ActorType(
        check_name("The name of an actor", name or cls.__name__), cls, version, registry
    )
    reserve("actor", kind.name, cls, system=registry is None)
    if registry is not None:
        registry.add_actor(kind)
    members = {key: value for base in reversed(cls.__mro__) for key, value in vars(base).items()}
    for attribute, member in members.items():
        if inspect.isfunction(member):
            inner = inspect.unwrap(member, stop=lambda fn: isinstance(fn, Handler))
            if isinstance(inner, Handler):  # under a decorator, which is then part of the handler
                member = Handler(member, inner.name, inner.queue, inner.on_failure, inner.pinned)
                setattr(cls, attribute, member)
        if not isinstance(member, Handler):
            continue
        full_name, lane = f"{kind.name}.{member.name}", member.queue or queue
        definition = Definition(
            full_name, member.fn, member.signature, registry, kind, lane, not registry
        )
        definition.keeps_state, definition.pinned = member.on_failure == "keep", member.pinned
        kind.handlers[attribute] = definition
        if registry is None:
            BUILT_IN[full_name] = definition
        else:
            registry.add(definition)
    cls.__perdure_type__ = kind


def _check_class(cls: Any, version: int) -> None:
    if not isinstance(cls, type) or not issubclass(cls, Actor):
        raise ConfigError(f"@app.actor needs a class derived from perdure.Actor, and got {cls!r}.")
    if "__perdure_type__" in vars(cls):
        raise ConfigError(f"{cls.__name__} already belongs to an app. Derive a class from it.")
    if type(version) is not int or version < 1:
        raise ConfigError(f"The version of {cls.__name__} is {version!r}. Count from 1.")
    for name in ("key", "ref", "commit", "migrate"):
        if name in cls.model_fields or isinstance(getattr(cls, name), Handler):
            raise ConfigError(f"{cls.__name__}.{name} hides Actor.{name}. Choose another name.")
    require_plain(cls.migrate, f"{cls.__name__}.migrate")
    for name, field in cls.model_fields.items():
        if field.is_required():
            raise ConfigError(
                f"The field {cls.__name__}.{name} has no default. Give it one: an actor comes "
                "into being with its first message."
            )
