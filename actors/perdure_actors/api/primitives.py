"""What a handler can do besides steps and calls."""

from datetime import datetime
from random import Random
from typing import Any, NoReturn, TypeVar, overload
from uuid import UUID

from perdure_actors.api.steps import running_step
from perdure_actors.durations import Duration, seconds
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import current, handler_context
from perdure_actors.model.hooks import RunInfo
from perdure_actors.model.status import moment
from perdure_streams.codec.codec import codec_for, flatten
from perdure_streams.errors import InvalidArguments
from perdure_streams.protocol.ids import check_key
from perdure_streams.protocol.limits import TAKEN_MESSAGES
from perdure_streams.protocol.tags import check_tags

T = TypeVar("T")


@overload
async def wait_signal(name: str, type: type[T]) -> T: ...
@overload
async def wait_signal(name: str, type: Any = ...) -> Any: ...
async def wait_signal(name: str, type: Any = Any) -> Any:
    """The next signal of this name, however early it was sent."""
    name = check_key("The name of a signal", name)
    return await handler_context("wait_signal()").wait_signal(name, codec_for(type))


@overload
def drain_signals(name: str, type: type[T]) -> list[T]: ...
@overload
def drain_signals(name: str, type: Any = ...) -> list[Any]: ...
def drain_signals(name: str, type: Any = Any) -> list[Any]:
    """The signals of this name that had arrived when the handler last woke. It does not wait."""
    return handler_context("drain_signals()").drain_signals(name, codec_for(type))


async def take_messages(limit: int | None = None, timeout: Duration = 0) -> list[dict[str, Any]]:
    """The arguments of the messages for this same handler that are next in the actor's mailbox.

    It waits up to `timeout` for one. Their runs end with this run's outcome, and each stores
    a copy of it. This run's events get a `taken` for each, and theirs get a `joined`.

    If this run is deleted, a taken run that has not succeeded can be resumed for a turn of its own.
    """
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InvalidArguments(f"limit is {limit!r}. Give 1 or more, or None for all that wait.")
    patience = seconds(timeout, "The timeout of take_messages()")
    return await handler_context("take_messages()").take_messages(limit or TAKEN_MESSAGES, patience)


def emit(name: str, data: object = None) -> None:
    """Append an event, once, however often the run replays."""
    name = check_key("The name of an event", name)
    handler_context("emit()").emit(name, lambda: flatten(data, f"the event {name}"))


def tag(**tags: str) -> None:
    """Add tags to the run, by which `app.runs(tags=)` finds it. They are stored in the clear."""
    context = handler_context("tag()")
    if tags:
        context.tag(check_tags(tags))


def now() -> datetime:
    """The time, in UTC, of what last woke the handler."""
    return moment(handler_context("now()").now())


def rng() -> Random:
    """The run's generator. It gives the same numbers on every replay."""
    return handler_context("rng()").random("rng")


def uuid() -> UUID:
    return UUID(int=handler_context("uuid()").random("uuid").getrandbits(128), version=4)


def patched(name: str) -> bool:
    """False for runs that passed this point before the code had it."""
    return handler_context("patched()").patched(check_key("The name of a patch", name))


def continue_as_new(*args: object, **kwargs: object) -> NoReturn:
    """Start this task again with these arguments, under the same id and with no history.

    Each generation goes through the unread signals, so take a large backlog with `drain_signals`.
    """
    handler_context("continue_as_new()").continue_as_new(args, kwargs)


class CurrentRun:
    """What `current_run()` gives."""

    def __init__(self, info: RunInfo) -> None:
        self.id, self.name, self.parent = info.id, info.name, info.parent
        self.project, self.session = info.project, info.session
        self._info = info

    def __repr__(self) -> str:
        return f"CurrentRun({self.id!r})"

    @property
    def tags(self) -> dict[str, str]:
        """A copy of those that it started with, and that `tag()` has added so far."""
        return self._info.tags

    @property
    def replaying(self) -> bool:
        """Whether the handler is going over what it has done before. A step never is."""
        context: Any = current.get()
        return context is not None and context.in_handler and bool(context.replaying)


def current_run() -> CurrentRun:
    """The run that this handler or step belongs to."""
    context: Any = current.get()
    if context is not None and context.in_handler:
        return CurrentRun(context.info)
    if (step := running_step.get()) is None or step.run is None:
        raise NotDurable("current_run() works only in a handler, or in a step that one has called.")
    return CurrentRun(step.run)
