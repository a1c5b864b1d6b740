"""What calls go through. Replay is the context inside a handler, and the client outside one."""

from asyncio import TimerHandle
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from random import Random
from typing import Any, NoReturn, Protocol, TypeVar

from perdure_actors.errors import NotDurable
from perdure_actors.model.definitions import Registry, Target
from perdure_actors.model.hooks import RunInfo
from perdure_streams.codec.codec import Codec
from perdure_streams.vault import Vault

T = TypeVar("T")


class Runs(Protocol):
    """Starts runs and acts on them: directly for a client, and by recorded calls for a handler."""

    registry: Registry
    in_handler: bool

    def call(self, target: Target, args: Any, kwargs: Any) -> Awaitable[Any]:
        """Start a run and wait for its result."""

    def send(self, target: Target, args: Any, kwargs: Any) -> Awaitable[str]:
        """Start a run, and give its id."""

    def result(self, run_id: str, codec: Codec) -> Awaitable[Any]: ...

    def signal(self, run_id: str, name: str, plain: Any) -> Awaitable[None]: ...

    def cancel(self, run_id: str, force: bool) -> Awaitable[None]: ...

    def resume(self, run_id: str, on_divergence: str, fresh: bool) -> Awaitable[None]: ...

    def delete_run(self, run_id: str) -> Awaitable[None]: ...

    def delete_actor(self, address: str) -> Awaitable[None]: ...

    def order(self, make: Callable[..., Any], subject: str, *args: Any) -> Awaitable[None]:
        """Carry out the command `make(subject, reply, *args)`. Its name is stored."""


class Context(Protocol):
    """A client, or a `HandlerContext`."""

    #: All that its app has declared.
    registry: Registry
    #: Whether it is a `HandlerContext`.
    in_handler: bool

    @property
    def runs(self) -> Runs:
        """What calls of tasks and of a `Run`'s methods go through."""


class Hold(Protocol):
    """A request to a system actor, from `HandlerContext.request_hold`.

    The methods up to `keep` are for its `prepare`, and all that they add is committed together.
    A `target` is the `.target` of a system actor's handler.
    A message's `key` tells it from the run's others to the same handler. It defaults to the hold's.
    """

    @property
    def key(self) -> str:
        """That of its call, which is the same on every replay."""

    @property
    def reply_address(self) -> str:
        """What the system actor gives to `answer`. A resume changes it."""

    #: A short text that `prepare` may set. It is stored in the clear, and given back on replay.
    label: str

    def request(self, target: Target, *args: object, key: str = "") -> None:
        """Set the message that asks. `prepare` must call this."""

    def on_release(self, target: Target, *args: object, key: str = "") -> None:
        """Set the message that is sent once, when `held` is left or the run ends."""

    def tell(self, target: Target, *args: object, key: str = "") -> None:
        """Send a system actor one more message."""

    def add_finalizer(self, name: str, target: Target, *args: object, key: str = "") -> None:
        """Send this when the run ends, or sooner by `HandlerContext.emit(finalizer=name)`."""

    def emit(self, name: str, payload: bytes, tag: str | None = None) -> None:
        """Append an event, whose payload is from `Vault.seal`. Each needs a name of its own."""

    def keep(self, payload: bytes) -> None:
        """Store a payload that no event shows: a `Mark` of the value `kept`, named by the label."""

    def held(self, what: str) -> AbstractAsyncContextManager[Any]:
        """Wait for the answer, and give it to the block. `what` is waited for, and is public."""

    def blame(self, error: BaseException, timer: TimerHandle | None = None) -> BaseException:
        """Mark an error as caused by the answer: if it ends the run, a resume asks again.

        If a `timer` of the handler's loop brought that answer about, a resume starts it anew too.
        """


class PreparedCall(Protocol):
    """A call with its own copy of its arguments, which one run may start any number of times."""

    #: That of its task or handler.
    name: str
    #: What `.options(id=)` gave it.
    id: str | None
    #: Whether `start` waits for an answer, and so may be cancelled after the run has begun.
    waits: bool

    async def start(self, id: str | None = None) -> Any:
        """Start a child run, with this id in place of its own, and give its `Run`."""


class HandlerContext(Context, Protocol):
    """The run whose handler is executing. An `identity` is plain data that names a call."""

    #: The run, as middleware sees it.
    info: RunInfo
    #: Seals and opens the app's payloads.
    vault: Vault

    @property
    def replaying(self) -> bool:
        """Whether the handler is going over what it has done before, or is being unloaded."""

    @property
    def unloading(self) -> bool:
        """Whether the run is leaving this worker, so that a `CancelledError` is no real cancel.

        The handler must then await nothing.
        """

    @property
    def position(self) -> int:
        """The number of the furthest entry that the handler has been given."""

    @property
    def resumes(self) -> list[int]:
        """When the run was resumed, in milliseconds, up to the point that the handler is at."""

    def prepare(self, call: Any, args: Any, kwargs: Any) -> PreparedCall:
        """A call of a task or a handler, for child runs that the caller itself will stop.

        If this run fails or is cancelled, the kernel leaves it to the handler to cancel them.
        """

    async def outcome(self, run: Any) -> tuple[Any, BaseException | None]:
        """Wait for a `Run` to end. Gives its value and None, or None and what it failed with.

        So whatever this raises, such as `RunCancelled`, is about that run and not from it.
        """

    def error_line(self, error: BaseException) -> str:
        """An exception as one line of text, the way that a run's status shows it."""

    @property
    def rules_version(self) -> int:
        """The version of replay's rules that the run began under. It is 1 for release 0.1."""

    def now(self) -> int:
        """The run's clock, in milliseconds since 1970."""

    def unique(self, key: str) -> str:
        """The same for this key on every replay and resume, and for nothing else."""

    def seed(self, purpose: str) -> str:
        """The same, for what the handler's calls depend on: a fork replays its original's."""

    def random(self, purpose: str) -> Random:
        """A generator of its own for each purpose, which gives the same on every replay."""

    def set_for_handler(self, variable: ContextVar[T], value: T) -> None:
        """Set a variable that has a default, in such a way that steps do not see the value."""

    def emit(
        self,
        name: str,
        plain: Callable[[], Any],
        tag: str | None = None,
        *,
        pin: bool = False,
        key: str = "",
        finalizer: str = "",
    ) -> None:
        """Append an event. `tag` is its kind to readers, in place of `event`.

        With `pin`, it replaces the one event that is read with the run's status. `key` names the
        call in place of its name and tag; it is stored in the clear, and must have no slash. The
        `finalizer` of that name, from `Hold.add_finalizer`, is sent in the same commit.
        """

    async def sleep_until(self, deadline: int) -> None:
        """Wait until this time, in milliseconds since 1970, whenever the timer is armed."""

    def hold(
        self, what: str, request: Any, release: Any, *args: object
    ) -> AbstractAsyncContextManager[Any]:
        """Send a system actor `request(ticket, *args)`, and give its answer to the block.

        `release(ticket)` is sent exactly once: when the block or the wait is left, or by whatever
        ends the run. If the run is resumed from inside the block, it asks anew. `what` is shown as
        what the run waits for.
        """

    def request_hold(self, identity: Any, address: str, prepare: Callable[[Hold], None]) -> Hold:
        """The general form of `hold`: ask the system actor at `address`, and then enter `held`.

        `prepare` says what to send and to record. It is not called if the request has a record.
        """

    def mark(self, identity: Any, name: str, value: str) -> None:
        """Record that the handler has passed this point."""

    def position_of(self, identity: Any) -> int | None:
        """Where the record is that the next mark or request with this identity would claim."""

    def position_of_step(self, step: str, identity: Any) -> int | None:
        """Where the record is that the next call of this step would claim."""

    def has_record(self, step: str, identity: Any, effect: object = None) -> bool:
        """Whether a call of this step would claim a record, if only by its `effect`."""

    def has_gone_further(self) -> bool:
        """Whether there is a record that the handler, having come this far, has yet to ask for."""

    async def caught_up(self) -> None:
        """Wait until replay has delivered all that the handler's other tasks can claim."""

    async def left_out(self, step: str, identity: Any, problem: str) -> str | None:
        """Say that the handler cannot make this call of a step, because its code is gone.

        Gives None if the call has no record. If it has, the run parks with `problem`, and once it
        is resumed this gives "keep" or "rerun". That is recorded, since a later resume may differ.
        """

    # What the public functions of the same names go through.

    def tell(self, target: Target, args: Any) -> None: ...

    def answer(self, tickets: Sequence[str], plain: Any) -> None: ...

    async def wait_signal(self, name: str, codec: Codec) -> Any: ...

    def drain_signals(self, name: str, codec: Codec) -> list[Any]: ...

    async def take_messages(self, limit: int, timeout: float) -> list[dict[str, Any]]: ...

    def tag(self, tags: dict[str, str]) -> None: ...

    def patched(self, name: str) -> bool: ...

    async def commit_state(self) -> None: ...

    def continue_as_new(self, args: Any, kwargs: Any) -> NoReturn: ...


current: ContextVar[Context | None] = ContextVar("perdure.context", default=None)


def context_for(registry: Registry | None) -> Runs:
    """What a call into this app goes through. perdure's own actors belong to every app."""
    context = current.get()
    if context is not None and (registry is None or context.registry is registry):
        return context.runs
    if registry is None:
        raise NotDurable("This works only inside a handler or a step.")
    if context is not None and context.in_handler:
        raise NotDurable(
            f"A handler of the app {context.registry.name} called into the app {registry.name}. "
            "Make that call in a step."
        )
    client: Runs = registry.client()
    return client


def in_handler() -> bool:
    """Whether a handler is running this code, as opposed to a step or a client."""
    context = current.get()
    return context is not None and context.in_handler


def handler_context(what: str) -> HandlerContext:
    """Outside a handler it raises `NotDurable`, which says that `what` works only there."""
    context: Any = current.get()
    if context is None or not context.in_handler:
        raise NotDurable(
            f"{what} works only in a task or an actor's handler that a worker is running, and "
            "not in a step. Move the call there."
        )
    return context  # type: ignore[no-any-return]
