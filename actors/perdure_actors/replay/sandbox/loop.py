"""A run's private event loop: no I/O, durable timers, and an order that depends on nothing else."""

# mypy: disable-error-code="override"

import asyncio
import inspect
import logging
import sys
import threading
import zlib
from asyncio import events
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any, NoReturn, Protocol

from perdure_actors.errors import NotDurable
from perdure_actors.model.context import current
from perdure_actors.replay.sandbox import blocking, in_place, ordering, sharing
from perdure_actors.replay.sandbox.blocking import refusal
from perdure_actors.replay.sandbox.clock import polling
from perdure_actors.replay.sandbox.install import diverted, install
from perdure_streams.process.clock import monotonic

log = logging.getLogger("perdure")

# A loop that only spins counts as idle after a fixed number of passes, so that replay agrees.
# anyio spins on purpose: it posts a cancellation again and again until the task takes it.
ANYIO_PASSES = 8
PASSES = 100_000
CLOSING_ROUNDS, CLOSING_PASSES = 16, 1000
_SUBMIT = "WorkerThreadPool.submit"
_NO_VARIABLES = Context()


class Timer(asyncio.TimerHandle):
    """A timer of the loop, which a durable timer fires."""

    __slots__ = ("call", "millisecond")
    call: Any
    millisecond: int


class _Soon(asyncio.Handle):
    """Unlike its base it does not ask for `get_debug`, which here is slow."""

    __slots__ = ()

    def __init__(self, callback: Any, args: Any, loop: "Loop", context: Context | None) -> None:
        self._callback, self._args, self._loop = callback, args, loop
        self._context = copy_context() if context is None else context
        self._cancelled, self._repr, self._source_traceback = False, None, None


class Driver(Protocol):
    """What the loop needs of replay."""

    #: How many cancelled steps have yet to stop.
    stopping: set[Any]

    def arm(self, timer: Timer, delay: float) -> None: ...

    def disarm(self, timer: Timer) -> None: ...


# Sets of tasks and futures are iterated in the order of their hashes, by `wait` and by both kinds
# of task group. An address differs from process to process; a creation number does not.
class _Future(asyncio.Future[Any]):
    """A future that hashes by the order of its creation."""

    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


class _Task(asyncio.Task[Any]):
    """A task that hashes by the order of its creation."""

    __slots__ = ("number",)
    number: int

    def __hash__(self) -> int:
        return self.number


def _nothing() -> None:
    pass


def _refusing(what: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise refusal(what)

    return refuse


class Loop(blocking.Guarded, asyncio.AbstractEventLoop):
    """Runs a handler's callbacks until it is idle. Only replay moves its clock."""

    _exception_handler: Any = None

    def __init__(self, replay: Driver, run: str) -> None:
        if not diverted:
            install()
        #: Seconds since the run's start, by the latest entry delivered.
        self.clock = 0.0
        self.closed = False
        #: Whether it was left with callbacks that will only spin until something is delivered.
        self.spinning = False
        #: What went wrong outside any task. It fails the run.
        self.fault: BaseException | None = None
        #: Whether replay is at work on it. Whatever wakes a task at another time is not the run's.
        self.driven = True
        #: Called, from any thread, when something outside the run has caused a fault.
        self.on_fault: Callable[[], object] = _nothing
        #: The context of the run's handler.
        self.variables = Context()
        self.replay = replay
        self.ready: deque[asyncio.Handle] = deque()
        self._tasks: list[_Task] = []
        # asyncio keeps all tasks in one set, where those of different runs must not collide. The
        # low bits decide the order in a run's own sets, so they are left to the count.
        self._count = self._first = zlib.crc32(run.encode()) << 20
        self._prune_at = 64
        self._task_factory: Any = None
        self._debug = False
        #: Whether the future that is being made is known to be perdure's own.
        self.making_future = False
        self._thread = threading.get_ident()
        self._host: tuple[Any, Any] | None = None

    def run_until_idle(self) -> None:
        """Call this from a plain callback: from Python 3.14 a thread has one current task."""
        if self._host is None:
            self._host = events._get_running_loop(), sys.get_asyncgen_hooks()
            self.context = self.variables.get(current)
        outer, hooks = self._host
        events._set_running_loop(self)
        sys.set_asyncgen_hooks(None, self._finalize_generator)
        blocking.running.append(None)
        try:
            self._run_passes()
        except SystemExit:
            self.fault = RuntimeError("The handler called sys.exit(). Raise an exception instead.")
        finally:
            blocking.running.pop()
            sys.set_asyncgen_hooks(*hooks)
            events._set_running_loop(outer)

    def _run_passes(self) -> None:
        ready, now, self.spinning = self.ready, monotonic(), False
        left, passes, spins = len(ready), 1, 0
        while ready:
            if not left:
                spins = spins + 1 if _is_anyio_cancelling(ready[-1]) and self._only_spins() else 0
                self.spinning = spins >= ANYIO_PASSES
                if self.spinning or passes >= (CLOSING_PASSES if self.closed else PASSES):
                    if self.readings[1] >= PASSES:  # it waits for the clock, around sleep(0)
                        self.fault = polling()
                    return
                left, passes = len(ready), passes + 1
            left -= 1
            handle = ready.popleft()
            if not handle._cancelled:
                handle._run()
                began, now = now, monotonic()
                if now - began > blocking.STALL_SECONDS:
                    handle._context.run(blocking.report_stall, now - began)  # type: ignore[attr-defined]

    def _only_spins(self) -> bool:
        """A task group takes anyio's cancel and waits again, for as long as a step is stopping."""
        stopping = not self.closed and self.replay.stopping
        return all(
            _is_anyio_cancelling(handle) or (stopping and _wakes_with_a_cancel(handle))
            for handle in self.ready
        )

    def shut(self) -> None:
        """Unwind every task that is left. Its timers no longer fire."""
        self.closed = self.driven = True
        if not all(map(_Task.done, self._tasks)):
            self._cancel_all()
        self._tasks.clear()
        if self.variables is not _NO_VARIABLES:  # these refer back to the loop
            del self.replay
            self.variables, self.context = _NO_VARIABLES, None
        self.ready.clear()

    def _cancel_all(self) -> None:
        for _ in range(CLOSING_ROUNDS):
            left = [task for task in self._tasks if not task.done()]
            if not left:
                return
            for task in left:
                task.cancel()
            self.run_until_idle()
        # These swallow every cancel. Left to the collector, they would wake outside any run, where
        # a step just runs. So they are closed here, and one that swallows that too is kept.
        for task in left:
            self.call_soon(_close, task, context=self.variables)
        self.run_until_idle()

    def waits_in(self) -> list[object]:
        """The locks, events and queues that tasks are waiting in."""
        return [found for task in self._tasks if (found := sharing.awaited_primitive(task))]

    def time(self) -> float:
        return self.clock

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        handle = _Soon(callback, args, self, context)
        if self.driven:
            self.ready.append(handle)
        else:
            self._fail_from_outside(sharing.refusal())
        return handle

    def _fail_from_outside(self, fault: BaseException) -> None:
        """To raise would reach only the outsider, and leave the handler waiting for it."""
        self.fault = self.fault or fault
        self.on_fault()

    def call_soon_threadsafe(
        self, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        if threading.get_ident() == self._thread:
            return self.call_soon(callback, *args, context=context)
        self._fail_from_outside(refusal("use a thread"))
        return asyncio.Handle(callback, args, self, context)

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        timer = Timer(self.clock + delay, callback, args, self, context)
        timer.call = None
        if delay <= 0:
            self.ready.append(timer)
        elif delay != float("inf") and not self.closed:
            self.replay.arm(timer, delay)
        return timer

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        timer = self.call_later(when - self.clock, callback, *args, context=context)
        timer._when = when
        return timer

    def fire(self, timer: Timer) -> None:
        self.clock = max(self.clock, timer.when())
        self.ready.append(timer)

    def _timer_handle_cancelled(self, timer: Timer) -> None:
        if timer.call is not None and not self.closed:
            self.replay.disarm(timer)

    def create_future(self) -> asyncio.Future[Any]:
        if sys._getframe(1).f_code.co_name == "wrap_future":
            raise refusal("run code in a thread")
        future = _Future(loop=self)
        future.number = self._count = self._count + 1
        return future

    def create_task(
        self, coro: Any, *, name: object = None, context: Context | None = None, **options: Any
    ) -> asyncio.Task[Any]:
        task = _Task.__new__(_Task)
        task.number = self._count = self._count + 1
        if options and options.get("eager_start", False) is None:
            del options["eager_start"]
        if self._task_factory is not None:
            options.setdefault("eager_start", True)
        name = f"Task-{task.number - self._first}" if name is None else str(name)
        self.making_future = True
        _Task.__init__(task, coro, loop=self, name=name, context=context, **options)
        self._tasks.append(task)
        if len(self._tasks) > self._prune_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._prune_at = 2 * len(self._tasks) + 64
        return task

    def _finalize_generator(self, generator: Any) -> None:
        if not self.closed and threading.get_ident() == self._thread:
            # The collector may have found it while another run's code was running.
            driven, self.driven = self.driven, True
            self.create_task(generator.aclose(), context=self.variables.copy())
            self.driven = driven

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if self.closed:
            return
        # The collector may report a task while another run's code, or the worker's, is running.
        if self._exception_handler is None or events._get_running_loop() is not self:
            self.default_exception_handler(context)
            return
        try:
            self._exception_handler(self, context)
        except Exception as error:
            self.default_exception_handler(
                {"message": "The exception handler raised", "exception": error}
            )

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        kind = type(context.get("exception")).__name__
        log.error("In a handler: %s (%s)", context.get("message", "").partition("(")[0], kind)

    def set_exception_handler(self, handler: Any) -> None:
        if handler is not None and not callable(handler):
            raise TypeError(f"An exception handler is a function or None, and not {handler!r}.")
        self._exception_handler = handler

    def get_exception_handler(self) -> Any:
        return self._exception_handler

    def set_task_factory(self, factory: Any) -> None:
        if factory is not None and factory is not getattr(asyncio, "eager_task_factory", None):
            raise NotDurable(
                "A handler set a task factory, whose tasks would be ordered by their addresses in "
                "memory, and so differently on replay. Wrap the coroutine that you give to "
                "create_task() instead. Only asyncio.eager_task_factory can be set."
            )
        self._task_factory = factory

    def get_task_factory(self) -> Any:
        return self._task_factory

    async def shutdown_asyncgens(self) -> None:
        """It keeps no list of generators: each is closed when it is dropped."""

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """It has none."""

    def remove_reader(self, watched: object) -> bool:
        return False

    remove_writer = remove_signal_handler = remove_reader  # type: ignore[assignment]

    def set_debug(self, enabled: bool) -> None:
        self._debug = enabled

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def get_debug(self) -> bool:
        # A new future asks this, and anyio's thread pool asks the loop nothing else.
        # Getting a frame calls the audit hook, and so does reading its code.
        if self.making_future:
            self.making_future = False
            return self._debug
        frame = sys._getframe(1)
        if "WorkerThreadPool" in frame.f_globals and frame.f_code.co_qualname == _SUBMIT:
            raise refusal("run code in a thread")
        return self._debug

    def run_in_executor(self, executor: Any, function: Any, *args: Any) -> asyncio.Future[Any]:
        call = in_place.permitted(function, args)
        # A library may do this only at its first use in a process, which a replay need not be. So
        # the future takes no number of its own, and awaiting it lets no other task go first.
        future = _Future(loop=self)
        future.number = self._count
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future

    set_default_executor = _refusing("run code in a thread")
    run_forever = run_until_complete = _refusing("run an event loop")
    stop = close = _refusing("stop its event loop")
    subprocess_exec = subprocess_shell = _refusing("start a process")
    add_signal_handler = _refusing("handle a process signal")
    getaddrinfo = getnameinfo = _refusing("look up a host")
    create_connection = create_unix_connection = sock_connect = _refusing("open a connection")
    create_server = create_unix_server = sock_accept = _refusing("listen on a socket")
    create_datagram_endpoint = connect_accepted_socket = start_tls = _refusing("use a socket")
    sock_recv = sock_recv_into = sock_recvfrom = sock_recvfrom_into = _refusing("use a socket")
    sock_sendall = sock_sendto = sock_sendfile = sendfile = _refusing("use a socket")
    add_reader = add_writer = connect_read_pipe = connect_write_pipe = _refusing("wait for I/O")


_immortal: list[object] = []


def _close(task: Any) -> None:
    task._log_destroy_pending = False
    chain = [task.get_coro()]
    while inspect.iscoroutine(chain[-1]):
        chain.append(chain[-1].cr_await)
    with suppress(BaseException):
        chain[0].close()
    _immortal.extend(each for each in chain[:-1] if each.cr_frame is not None)


def _is_anyio_cancelling(handle: Any) -> bool:
    return getattr(handle._callback, "__name__", None) == "_deliver_cancellation"


def _wakes_with_a_cancel(handle: Any) -> bool:
    awaited = handle._args[0] if handle._args else None
    return isinstance(awaited, asyncio.Future) and awaited.cancelled()


ordering.install(Loop)
sharing.install(Loop)
