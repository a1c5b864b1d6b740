"""Real threads, and waiting for them, in a program that gevent may have patched.

Patching turns each new thread into a greenlet of the thread that starts it, and makes locks unfit
for waking another real thread. It may happen after this module is imported, so each use asks.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import closing
from contextvars import Context
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The main thread's scheduler, once it has started a real thread.
_main_hub: Any = None


def _gevent() -> Any:
    """The gevent module if it has patched threads, or else None."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"] if monkey and monkey.is_module_patched("threading") else None


def is_patched() -> bool:
    return _gevent() is not None


class Outcome(Generic[T]):
    """A future that any thread may settle. A greenlet that waits for it lets the others run."""

    def __init__(self) -> None:
        self._results: list[Callable[[], T]] = []
        self._wakers: list[Callable[[], object]] = []

    def set(self, value: T) -> None:
        self._settle(lambda: value)

    def fail(self, error: BaseException) -> None:
        def result() -> T:
            raise error

        self._settle(result)

    def _settle(self, result: Callable[[], T]) -> None:
        self._results.append(result)
        while self._wakers:
            self._wakers.pop()()

    def wait(self) -> T:
        """The first value or error that was given."""
        if self._results:
            pass
        elif gevent := _gevent():
            loop, event = gevent.get_hub().loop, gevent.event.Event()
            # A hub that watches nothing takes the wait for a deadlock, and raises.
            with closing(loop.async_()) as watcher:
                watcher.start(event.set)
                self._sleep(event.wait, partial(loop.run_callback_threadsafe, event.set))
        else:
            lock = threading.Lock()
            lock.acquire()
            self._sleep(lock.acquire, lock.release)
        return self._results[0]()

    def _sleep(self, sleep: Callable[[], object], wake: Callable[[], object]) -> None:
        # In this order, a result that arrives at any moment either is seen or finds the waker.
        self._wakers.append(wake)
        if not self._results:
            sleep()


def start_thread(name: str, job: Callable[[], object]) -> Callable[[], None]:
    """Starts a real daemon thread with an empty context. Returns a function that joins it."""
    global _main_hub
    if not (gevent := _gevent()):
        thread = threading.Thread(target=Context().run, args=(job,), name=name, daemon=True)
        thread.start()
        return thread.join
    if gevent.get_hub().loop.default:
        _main_hub = gevent.get_hub()
    ended: Outcome[None] = Outcome()

    def run() -> None:
        hub = gevent.get_hub()
        try:
            Context().run(job)
        finally:
            hub.destroy(destroy_loop=True)
            ended.set(None)

    gevent.monkey.get_original("_thread", "start_new_thread")(run, ())
    return ended.wait


def on_main_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `fn` where it can start a process: gevent's subprocess fails in other real threads."""
    gevent = _gevent()
    if _main_hub is None or gevent.get_hub() is _main_hub:
        return fn(*args, **kwargs)
    outcome: Outcome[T] = Outcome()

    def run() -> None:
        try:
            outcome.set(fn(*args, **kwargs))
        except BaseException as error:
            outcome.fail(error)

    _main_hub.loop.run_callback_threadsafe(gevent.spawn, run)
    return outcome.wait()
