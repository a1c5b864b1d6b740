"""A client for synchronous programs: the asynchronous one, on an event loop in a thread."""

import atexit
import inspect
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import Any, Generic, NoReturn, ParamSpec, Protocol, Self, TypeVar
from weakref import WeakSet

import anyio

from perdure.batches import batches
from perdure.portal import Portal
from perdure_actors.api.actor import Actor, BoundHandler
from perdure_actors.api.run import Run
from perdure_actors.api.tasks import Startable, Task
from perdure_actors.durations import Duration, seconds
from perdure_actors.errors import NotDurable
from perdure_actors.model.context import in_handler
from perdure_actors.model.status import Event, Status, StepRecord, Usage
from perdure_streams.errors import ConfigError, InvalidArguments

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A", bound=Actor)


class Host(AbstractAsyncContextManager[object], Protocol):
    """What the blocking client needs of its app. It forwards all other names as they come."""

    async def state(self, cls: type[A], key: str, at: int | None = None) -> A: ...


class _Forwarding:
    """Has the attributes of its subject, with methods that block."""

    def __init__(self, client: "BlockingClient", subject: Any) -> None:
        self._client, self._subject = client, subject

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._subject, name)
        if callable(member):
            return partial(self._client.call, member)
        # A part of the app, like `approvals`.
        has_methods = any(map(inspect.iscoroutinefunction, vars(type(member)).values()))
        return _Forwarding(self._client, member) if has_methods else member


class BlockingRun(_Forwarding, Generic[R]):
    """A `Run` whose methods block."""

    id: str
    status: Callable[[], Status]
    events: Callable[..., Iterator[Event]]
    steps: Callable[[], list[StepRecord]]
    fork: "Callable[..., BlockingRun[R]]"

    def __repr__(self) -> str:
        return f"BlockingRun({self.id!r})"

    def result(self, timeout: Duration | None = None) -> R:
        """After `timeout` this raises TimeoutError, and the run carries on."""
        patience = None if timeout is None else seconds(timeout, "timeout")

        async def wait() -> Any:
            with anyio.fail_after(patience):
                return await self._subject.result()

        value: R = self._client.call(wait)
        return value


class BlockingClient(_Forwarding):
    """The app's methods, blocking. Any thread may use it, and so may a forked process.

    It connects on first use and stays connected until `close()`. If it is first used in a `with`
    block, it disconnects when the last such block is left. An iterator may read up to 256 items
    ahead of its caller. Under gevent the event loop still gets a real thread.
    """

    get_run: Callable[[str], BlockingRun[Any]]
    runs: Callable[..., Iterator[BlockingRun[Any]]]
    actors: Callable[..., Iterator[str]]
    usage: Callable[..., dict[str | None, Usage]]

    def __init__(self, app: Host) -> None:
        super().__init__(self, app)
        self._app = app
        self._reset()
        _clients.add(self)

    def _reset(self) -> None:
        # Nothing waits while it holds this lock. If gevent patches the program later, the lock
        # stays a real one, and a greenlet that waited for it would stop all the others.
        self._lock = threading.Lock()
        self._portal: Portal | None = None
        self._users = 0
        self._kept = False

    def call(self, fn: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Start a run of a task or handler and wait for its result; or await any other function."""
        if not callable(fn):
            raise InvalidArguments(
                f"Cannot call a {type(fn).__name__}. Pass a task or an actor's handler, and then "
                "its arguments: client.call(research, question)."
            )
        with self._connected() as portal:
            value: R = self._blocking(portal.call(partial(fn, *args, **kwargs)))
            return value

    def spawn(self, call: Startable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> BlockingRun[R]:
        """Start a run of a task or handler, and return once its message is durable."""
        if not isinstance(call, Task | BoundHandler):
            raise InvalidArguments(
                f"Cannot spawn a {type(call).__name__}. Pass a task or an actor's handler, and "
                "then its arguments: client.spawn(research, question)."
            )
        start = call.spawn if isinstance(call, Task) else call.send
        run: Any = self.call(start, *args, **kwargs)
        return run  # type: ignore[no-any-return]

    send = spawn

    def state(self, cls: type[A], key: str, at: int | None = None) -> A:
        return self.call(self._app.state, cls, key, at)

    def worker(self, *args: object, **kwargs: object) -> NoReturn:
        raise ConfigError(
            "The blocking client executes no runs. Start `perdure worker MODULE:APP` beside it."
        )

    def _blocking(self, value: Any) -> Any:
        if isinstance(value, Run):
            return BlockingRun(self, value)
        return self._iterate(value) if isinstance(value, AsyncIterator) else value

    def _iterate(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        ready = batches(items)  # a hop between the threads costs as much as a dozen items
        with self._connected() as portal:
            try:
                while batch := portal.call(partial(anext, ready, None)):
                    yield from map(self._blocking, batch)
            except GeneratorExit:
                if portal is self._portal:
                    portal.call(ready.aclose)
                raise

    # Connecting.

    def __enter__(self) -> Self:
        self._acquire(keep=False)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._release(self._portal)

    def close(self) -> None:
        """Disconnect. Calls that other threads are waiting in fail."""
        with self._lock:
            portal, self._portal = self._portal, None
        if portal is not None:
            portal.close()

    @contextmanager
    def _connected(self) -> Iterator[Portal]:
        portal = self._acquire(keep=True)
        try:
            yield portal
        finally:
            self._release(portal)

    def _acquire(self, keep: bool) -> Portal:
        if in_handler():
            raise NotDurable("A handler must not block. Await the call itself, with no client.")
        with self._lock:
            if self._portal is None or self._portal.failed:
                self._portal, self._users, self._kept = Portal(self._app), 0, keep
            self._users += 1
            portal = self._portal
        try:
            portal.ready.wait()
        except BaseException:
            self._release(portal)
            raise
        return portal

    def _release(self, portal: Portal | None) -> None:
        if portal is None or portal is not self._portal:
            return  # it has been closed, or this is a fork
        with self._lock:
            if portal is not self._portal:
                return
            self._users -= 1
            if self._users > 0 or (self._kept and not portal.failed):
                return
            self._portal = None
        portal.close()


_clients: WeakSet[BlockingClient] = WeakSet()


def _after_fork() -> None:
    for client in _clients:
        client._reset()


def _close_all() -> None:
    for client in list(_clients):
        client.close()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_close_all)
