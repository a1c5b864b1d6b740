"""Middleware: where limits, budgets, metrics, traces and users' own code attach to the kernel."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from perdure_streams.errors import ConfigError
from perdure_streams.protocol.entries import Entry, Usage
from perdure_streams.vault import Vault


@dataclass(slots=True)
class RunInfo:
    """A run that a worker is executing."""

    #: Its own id.
    id: str
    #: That of its task or handler.
    name: str
    #: Where its stream is.
    address: str
    #: What its message carries: parent, owner, project, session, timeout, budgets, depth, trace.
    options: dict[str, Any]
    #: When it was sent, in milliseconds on the server's clock.
    queued: int
    #: When it began, on the same clock.
    started: int
    #: Whether it is a message to a system actor.
    system: bool
    #: Whether an earlier attempt at it ended, and it has been resumed or restarted.
    resumed: bool
    #: The number of the entry that gave it its turn.
    mail: int
    #: Whether it is a run of the app's own code, and not of perdure's or an extension's.
    of_app: bool
    #: Opens what its entries hold.
    vault: Vault
    #: Whether it was over at once, so that its end is its only entry.
    instant: bool = False
    #: What its handler raised, once it has failed.
    error: BaseException | None = None

    @property
    def parent(self) -> str | None:
        """The id of the run that started it, if any."""
        return self.options.get("parent")

    @property
    def project(self) -> str | None:
        """The project that it was given or has inherited."""
        return self.options.get("project")

    @property
    def session(self) -> str | None:
        """The session that it was given or has inherited."""
        return self.options.get("session")

    @property
    def priority(self) -> int:
        """The priority in its options, or 0."""
        priority: int = self.options.get("priority", 0)
        return priority

    @property
    def tags(self) -> dict[str, str]:
        """A copy of those that it started with, and that its handler has added so far."""
        return dict(self.options.get("tags", ()))


class Attempt(Protocol):
    """One attempt at a step, as middleware sees it."""

    @property
    def name(self) -> str:
        """The step's."""

    @property
    def shown(self) -> str:
        """The arguments as a short text with secrets masked."""

    @property
    def arguments(self) -> dict[str, Any]:
        """`args` and `kwargs` by the names of their parameters, with the defaults filled in."""

    @property
    def cleaning_up(self) -> bool:
        """Whether its run has been cancelled or has timed out, or was started by one that has."""

    #: The run that called the step.
    run: RunInfo
    #: Counts from 1.
    attempt: int
    #: Not as the caller spelled them: keywords may have become positions, and a value that equals
    #: its default is left out. To check a value, read `arguments`.
    args: Any
    #: The rest of the same call.
    kwargs: Any
    #: Whether the step's body has begun.
    started: bool
    #: What the body returned, once it has.
    result: Any

    @property
    def nested(self) -> bool:
        """Whether it is awaited inside another step. Only a limit sees such attempts."""

    @property
    def under_way(self) -> bool:
        """Whether its tree has started: its run has a parent, or an outcome on record."""

    async def share(self) -> tuple[float, int | None]:
        """The weight of its run's project, and that project's cap on running slots."""

    async def cleared(self) -> None:
        """Wait until nothing but middleware keeps the body from starting."""

    def hold(
        self, what: str, request: Any, release: Any, *args: object
    ) -> AbstractAsyncContextManager[tuple[str, Any]]:
        """What `HandlerContext.hold` is for a handler. It gives the ticket and the answer."""

    def tell(self, call: Any, *args: object) -> None:
        """Send a system actor a message with the next commit."""

    def postpone(self, what: str, version: int, until: int) -> NoReturn:
        """Leave all middleware and the step's limit, and enter them again later.

        That is once the record of the run's project is past `version`, or at the time `until`, in
        milliseconds since 1970. Meanwhile the run waits for `what`, and needs no worker.
        """


class Middleware:
    """Hears of what happens live, and never of what is replayed. Override the hooks that you need.

    All but `around_step` are plain functions on the worker's event loop, and must not block.
    """

    def around_step(self, attempt: Attempt) -> AbstractAsyncContextManager[object] | None:
        """What to be inside of during an attempt, if anything.

        An error on entering is recorded as the step's outcome, with no retry.
        """
        return None

    def run_started(self, run: RunInfo) -> None:
        """The start of a run has been committed, or its restart after a resume.

        Its first step may have run by then. A run that is cancelled before it starts has no hooks.
        """

    def run_ended(self, run: RunInfo, phase: str) -> None:
        """Its end has been committed: `done`, `failed`, `cancelled`, or `continued` as new."""

    def sending(
        self, options: dict[str, Any], sender: RunInfo | None, name: str, run_id: str
    ) -> None:
        """A message is about to be sent. What is added to its options is stored in the clear."""

    def run_loading(self, run: RunInfo) -> None:
        """A handler is about to be called, live or for a replay. It sees the variables set here."""

    def committed(self, run: RunInfo, entry: Entry) -> None:
        """This worker has committed an entry."""

    def replayed(self, run: RunInfo, steps: int, usage: list[Usage], recovering: bool) -> None:
        """A run has been loaded with this many steps recorded.

        It is `recovering` after a crash or a restart, as opposed to waking from a wait.
        """

    def called(self, operations: int, seconds: float) -> None:
        """The server has answered a batch."""

    def reclaimed(self, actors: int) -> None:
        """This worker has freed so many actors of a dead one."""

    def fenced(self) -> None:
        """This worker has lost an actor to another."""

    def fired(self, lag: float) -> None:
        """Timers have been fired, the earliest this many seconds late."""


class Hooks:
    """An app's middleware, sorted by hook, so that a hook that nothing uses costs nothing."""

    around_step: tuple[Callable[[Attempt], AbstractAsyncContextManager[object] | None], ...]
    run_started: tuple[Callable[[RunInfo], None], ...]
    run_ended: tuple[Callable[[RunInfo, str], None], ...]
    sending: tuple[Callable[[dict[str, Any], RunInfo | None, str, str], None], ...]
    run_loading: tuple[Callable[[RunInfo], None], ...]
    committed: tuple[Callable[[RunInfo, Entry], None], ...]
    replayed: tuple[Callable[[RunInfo, int, list[Usage], bool], None], ...]
    called: tuple[Callable[[int, float], None], ...]
    reclaimed: tuple[Callable[[int], None], ...]
    fenced: tuple[Callable[[], None], ...]
    fired: tuple[Callable[[float], None], ...]

    def __init__(self, middleware: Sequence[object] = ()) -> None:
        self.middleware = tuple(middleware)
        for name in _NAMES:
            setattr(self, name, tuple(filter(None, (_hook(each, name) for each in middleware))))

    def added(self, middleware: object) -> "Hooks":
        """With one more, which is the innermost around a step."""
        if isinstance(middleware, type) or not any(_hook(middleware, name) for name in _NAMES):
            raise ConfigError(
                f"{middleware!r} is no middleware. Give an object with a method around_step, "
                "run_started or run_ended."
            )
        for name in _NAMES:
            hook = _hook(middleware, name)
            if inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
                fix = "Make it a plain def."
                if name == "around_step":
                    fix = "Have it yield once, under @contextlib.asynccontextmanager."
                raise ConfigError(f"{type(middleware).__name__}.{name} is async. {fix}")
            _check_parameters(hook, name, type(middleware).__name__)
        return Hooks((*self.middleware, middleware))


_NAMES = [name for name in vars(Middleware) if not name.startswith("_")]


def _hook(middleware: object, name: str) -> Any:
    hook = getattr(middleware, name, None)
    return None if getattr(hook, "__func__", None) is getattr(Middleware, name) else hook


def _check_parameters(hook: Any, name: str, owner: str) -> None:
    _, *wanted = inspect.signature(getattr(Middleware, name)).parameters
    try:
        if inspect.isfunction(hook) or inspect.ismethod(hook):
            inspect.signature(hook, follow_wrapped=False).bind(*wanted)
    except TypeError:
        raise ConfigError(f"{owner}.{name} must take ({', '.join(wanted)}).") from None
    if name == "around_step" and hook and inspect.isgeneratorfunction(inspect.unwrap(hook)):
        raise ConfigError(
            f"{owner}.around_step is a plain generator. Make it an async def, under "
            "@contextlib.asynccontextmanager."
        )


class StepLimit(Protocol):
    """What `@step(limit=)` takes: middleware for one step, which is entered before all other."""

    def around_step(self, attempt: Attempt) -> AbstractAsyncContextManager[object] | None: ...
