"""How durable code talks to system actors, which locks, limits and approvals are made of.

A system actor never waits in a handler. It is sent a ticket with each request, keeps it in its
state, and calls `answer` when it can. Its runs are not listed and its history is trimmed. When its
state is back at its defaults, nothing of it is stored.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from perdure_actors.api.actor import Actor, actor_type, declare_actor
from perdure_actors.api.tasks import Startable, Task
from perdure_actors.model.context import handler_context
from perdure_actors.model.definitions import ActorType, check_name
from perdure_streams.codec.codec import flatten
from perdure_streams.errors import ConfigError, InvalidArguments
from perdure_streams.protocol.commands import is_reply_address, reply_run
from perdure_streams.protocol.constants import SYSTEM_QUEUE as SYSTEM_QUEUE

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A", bound=Actor)


def system_actor(
    name: str, version: int = 1, *, private: bool = False
) -> Callable[[type[A]], type[A]]:
    """Declare one. It belongs to every app, and every worker serves it, whatever its queues.

    Its history is trimmed within seconds, so that it keeps nothing of a run that is deleted. With
    `private`, for messages that hold more than ids and names, that is done as soon as it is idle.
    """
    _check_name("system_actor", name)

    def declare(cls: type[A]) -> type[A]:
        declare_actor(cls, None, name, version, SYSTEM_QUEUE)
        _TYPES[name] = actor_type(cls), private
        return cls

    return declare


def system_task(name: str) -> Callable[[Callable[P, Awaitable[R]]], Task[P, R]]:
    """Declare a task that every app has, and every worker serves."""
    _check_name("system_task", name)
    return lambda fn: Task(fn, None, name, SYSTEM_QUEUE)


def _check_name(decorator: str, name: object) -> None:
    if callable(name):
        raise ConfigError(f'@{decorator} needs a name. Write @{decorator}("package.name").')
    check_name(f"The name given to @{decorator}", name)


#: By name: each one, and whether it is private.
_TYPES: dict[str, tuple[ActorType, bool]] = {}


def is_system_actor(address: str) -> bool:
    return address.partition("/")[0] in _TYPES


def is_private(address: str) -> bool:
    return _TYPES.get(address.partition("/")[0], (None, False))[1]


def system_type(address: str) -> ActorType | None:
    return _TYPES.get(address.partition("/")[0], (None, False))[0]


def answer(ticket: str, value: object = None) -> None:
    """Wake the holder of a ticket with this value. A ticket whose run has moved on is ignored."""
    answer_all([ticket], value)


def answer_all(tickets: Iterable[str], value: object = None) -> None:
    """The same for each of these tickets, in order, at little more than the cost of one."""
    context = handler_context("answer()")
    if checked := [_checked(ticket) for ticket in tickets]:
        context.answer(checked, flatten(value, "an answer"))


def run_of(ticket: str) -> str:
    """The id of the run that holds this ticket."""
    return reply_run(_checked(ticket))


def _checked(ticket: object) -> str:
    if not isinstance(ticket, str) or not is_reply_address(ticket):
        raise InvalidArguments(
            f"This {type(ticket).__name__} is no ticket. Pass the string that came as the first "
            "argument of the request."
        )
    return ticket


def tell(call: Startable[..., Any], *args: object) -> None:
    """Queue a message without waiting for anything. It is never refused for a full mailbox."""
    handler_context("tell()").tell(call.target, args)
