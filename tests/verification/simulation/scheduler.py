"""Virtual time, and processes: each has an event loop of its own, which can be frozen or killed."""

import asyncio
import itertools
from asyncio import events
from collections import deque
from heapq import heappop, heappush

# The kernel binds the real monotonic clock in one default, so this is far above any real reading.
EPOCH = 1_000_000_000.0
# What one pass of a loop takes, so that messages and faults can fall between any two.
PASS_SECONDS = 20e-6


class Scheduler:
    def __init__(self, rng):
        self.rng, self.now = rng, EPOCH
        self.runnable = []
        self.errors = []
        self._agenda, self._order = [], itertools.count()

    def at(self, when, action, *args):
        heappush(self._agenda, (when, next(self._order), action, args))

    def after(self, delay, action, *args):
        self.at(self.now + delay, action, *args)

    def run(self, until, done):
        agenda, runnable = self._agenda, self.runnable
        while self.now < until and not done() and not self.errors:
            if agenda and (not runnable or agenda[0][0] <= self.now):
                when, _, action, args = heappop(agenda)
                self.now = max(self.now, when)
                action(*args)
            elif runnable:
                self.now += PASS_SECONDS
                runnable.pop(int(self.rng.random() * len(runnable))).run_pass()
            else:
                return


class _Task(asyncio.Task):
    """A set of these has the same order in every run."""

    def __hash__(self):
        return self.number


class Process(asyncio.AbstractEventLoop):
    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name
        self.alive, self.frozen, self._killed_at_work = True, False, False
        self._ready, self._listed = deque(), False
        # Kept, so that a killed process runs no `finally` block.
        self._tasks = []

    def run_pass(self):
        if self.alive and not self.frozen:
            ready = self._ready
            events._set_running_loop(self)
            try:
                for _ in range(len(ready)):
                    handle = ready.popleft()
                    if not handle._cancelled:
                        handle._run()
            finally:
                events._set_running_loop(None)
        self._listed = False
        self._enlist()

    def kill(self):
        self.alive, self._killed_at_work = False, bool(self._ready)

    def thaw(self):
        self.frozen = False
        self._enlist()

    def _enlist(self):
        if self._ready and not self._listed and self.alive and not self.frozen:
            self._listed = True
            self.scheduler.runnable.append(self)

    def _queue(self, handle):
        if not handle._cancelled:
            self._ready.append(handle)
            if not self._listed:
                self._enlist()
        return handle

    def time(self):
        return self.scheduler.now

    def call_soon(self, callback, *args, context=None):
        return self._queue(asyncio.Handle(callback, args, self, context))

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.scheduler.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        self.scheduler.at(when, self._queue, handle)
        return handle

    def _timer_handle_cancelled(self, handle):
        pass

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = _Task.__new__(_Task)
        task.number = len(self._tasks)
        task.__init__(coro, loop=self, **{k: v for k, v in options.items() if v is not None})
        self._tasks.append(task)
        return task

    def failures(self):
        """What its tasks raised, where nobody looked. One killed in mid-work was yet to look."""
        if self._killed_at_work:
            return []
        return [task.exception() for task in self._tasks if task._log_traceback]

    def call_exception_handler(self, context):
        if self.alive and "never retrieved" not in context["message"]:
            self.scheduler.errors.append(context.get("exception") or context["message"])

    def get_debug(self):
        return False

    def get_task_factory(self):
        return None

    def is_running(self):
        return True

    def is_closed(self):
        return False
