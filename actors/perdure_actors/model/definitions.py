"""What an app declares: its tasks, its actor types and their handlers."""

import asyncio
import inspect
import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any, Protocol
from weakref import WeakSet

from perdure_actors.arguments.signature import Signature
from perdure_actors.model.hooks import Hooks
from perdure_actors.model.options import DEFAULT_QUEUE, Options
from perdure_actors.model.places import Place
from perdure_actors.model.propagation import Propagation
from perdure_actors.model.syntax import source_of
from perdure_streams.codec.class_lookup import module_of
from perdure_streams.errors import ConfigError
from perdure_streams.protocol.ids import check_key

log = logging.getLogger("perdure")


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,200}", name):
        raise ConfigError(
            f"{what} is {name!r}. Use up to 200 letters, digits, dots, dashes and underscores."
        )
    return name


@dataclass(eq=False)
class ActorType:
    """A declared actor class."""

    name: str
    cls: type[Any]
    version: int
    registry: "Registry | None"
    handlers: dict[str, "Definition"] = field(default_factory=dict)  # by attribute


@dataclass(eq=False)
class Definition:
    """A task, or one handler of an actor type."""

    name: str
    fn: Callable[..., Any]
    signature: Signature
    registry: "Registry | None"
    actor: ActorType | None = None
    queue: str = DEFAULT_QUEUE
    #: Whether its history is trimmed as it goes. perdure's own actors and loops set this.
    compact: bool = False
    #: Whether its changes to the state stay when it fails or is cancelled.
    keeps_state: bool = False
    #: Whether each of its runs stays on the version of the app that started it.
    pinned: bool = False

    def __post_init__(self) -> None:
        check_key(f"The queue of {self.name}", self.queue)

    @cached_property
    def has_dead_ends(self) -> bool:
        """Whether it has a variable in which a call could be left unawaited for good."""
        code = _code_of(self)
        return bool(code and source_of(code, self.fn.__module__).kept.get(code.co_firstlineno))

    @cached_property
    def system(self) -> bool:
        """Whether it belongs to a system actor, whose runs are not listed or kept."""
        return self.registry is None and self.actor is not None


@dataclass(slots=True)
class Target:
    """Whom a call is for, and with what options."""

    definition: Definition
    address: str | None  # of the actor; a task gets its own
    options: Options
    #: Whether its parent stops it by hand, so that a plain cancel of the parent passes it by.
    managed: bool = False
    #: Whether its sender made the id and never repeats it, so that retention need not keep it.
    numbered: bool = False
    #: What its sender says that the id stands for. The run finds it in its options.
    label: int | str | None = None


#: perdure's own tasks and system actors, which the workers of every app can run.
BUILT_IN: dict[str, Definition] = {}
_registries: "WeakSet[Registry]" = WeakSet()


class Openable(Protocol):
    """A resource, as a worker sees it."""

    def opened(self, client: Any, /) -> AbstractAsyncContextManager[None]: ...


class Registry:
    """All that one `App` has declared."""

    def __init__(self, name: str, version: str | None = None) -> None:
        self.name = check_name("The app's name", name)
        if not (
            version is None or (isinstance(version, str) and re.fullmatch(r"[!-~]{1,200}", version))
        ):
            raise ConfigError(
                f"The app's version is {version!r}. Give a string of up to 200 ASCII characters "
                "with no spaces, such as a commit's hash."
            )
        self.version = version
        self.definitions: dict[str, Definition] = {}
        self.actors: dict[str, ActorType] = {}
        self._places: dict[tuple[str, str], Place] = {}
        self.resources: list[Openable] = []
        self.hooks, self.propagation = Hooks(), Propagation()
        #: For how many seconds a finished run is kept.
        self.retention = math.inf
        #: What a client awaits after each delete, to remove what extensions have of its runs.
        self.after_delete: list[Callable[[], Awaitable[None]]] = []
        #: For a run that goes back to a step: each gives the keys of earlier holds that are to be
        #: asked for again. client/rewinding.py says what they are given.
        self.before_rewind: list[Callable[..., Iterable[str]]] = []
        #: The connected `Client` of each event loop.
        self.clients: dict[asyncio.AbstractEventLoop, Any] = {}
        self._same_named = WeakSet(other for other in _registries if other.name == name)
        _registries.add(self)

    @property
    def connected(self) -> bool:
        """Whether any event loop of this process is connected to the app's server."""
        return bool(self.clients)

    @property
    def lacks_version(self) -> bool:
        """Whether it has a pinned task or handler, and no version to pin its runs to."""
        return self.version is None and any(each.pinned for each in self.definitions.values())

    def check_version(self) -> None:
        if self.lacks_version:
            pinned = next(each.name for each in self.definitions.values() if each.pinned)
            raise ConfigError(
                f"{pinned} is pinned, and the app {self.name} has no version for its runs. "
                'Give App(version="...") or set PERDURE_VERSION, and change it with each deploy.'
            )

    def _claim(self, what: str, name: str, declared: object) -> bool:
        """Whether the name is new, or its declaration is run again, as a notebook's cell is."""
        place = Place.of(declared)
        before = self._places.setdefault((what, name), place)
        if is_free := before is place or place.repeats(before):
            self._places[what, name] = place
        return is_free

    def add_actor(self, kind: ActorType) -> None:
        """Its handlers are added afterwards."""
        is_free = self._claim("actor", kind.name, kind.cls)
        if kind.name in self.actors and not is_free:
            raise ConfigError(
                f"The app {self.name} already has an actor named {kind.name}. "
                "Rename one, or give it name=."
            )
        if replaced := self.actors.get(kind.name):
            for handler in replaced.handlers.values():
                self.definitions.pop(handler.name, None)
                self._places.pop(("definition", handler.name), None)
        self.actors[kind.name] = kind

    def add(self, definition: Definition) -> None:
        is_free = self._claim("definition", definition.name, definition.fn)
        if definition.name in self.definitions and not is_free:
            raise ConfigError(
                f"The app {self.name} already has a task or handler named {definition.name}. "
                "Rename one, or give it name=."
            )
        self.definitions[definition.name] = definition
        self._warn_of_duplicates(definition)

    def _warn_of_duplicates(self, definition: Definition) -> None:
        """Only a warning: the apps may be on two servers, or be two versions of one in a test."""
        for other in self._same_named:
            duplicate = other.definitions.get(definition.name)
            if duplicate is not None and _file_of(duplicate) != _file_of(definition):
                log.warning(
                    "Two apps are named %s, and both have %s: in %s and in %s. On one server they "
                    "are one app, and either's workers take those runs. Give each its own name.",
                    self.name, definition.name, _file_of(duplicate), _file_of(definition),
                )  # fmt: skip

    @property
    def is_the_only_version(self) -> bool:
        """False in a test that declares the app twice, to play a deploy in one process."""
        return all(other is self or other.name != self.name for other in _registries)

    def outdated_modules(self) -> set[str]:
        """Those that declare another version of this app in the same process, as in a test."""
        versions = (other for other in _registries if other.name == self.name)
        return set().union(*map(_modules_of, versions)) - _modules_of(self)

    def find(self, name: str) -> Definition | None:
        return self.definitions.get(name) or BUILT_IN.get(name)

    def use(self, middleware: object) -> None:
        """Workers that start from now on have it."""
        self.hooks = self.hooks.added(middleware)

    def client(self) -> Any:
        client = self.clients.get(asyncio.get_running_loop())
        if client is None:
            raise ConfigError(
                f"The app {self.name} is not connected in this event loop. Make the call inside "
                "`async with app:`, or `async with app.worker():` to run it here too."
            )
        return client


def _modules_of(registry: Registry) -> set[str]:
    return {module_of(definition.fn) for definition in registry.definitions.values()}


def _code_of(definition: Definition) -> CodeType | None:
    return getattr(inspect.unwrap(definition.fn), "__code__", None)


def _file_of(definition: Definition) -> str | None:
    code = _code_of(definition)
    return code.co_filename if code else None
