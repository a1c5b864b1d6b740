"""A seed's history store: a real database, whose calls take virtual time and can fail.

A call is carried out at one instant, as a transaction is, and even if its process has died since.
"""

import asyncio
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

from sqlalchemy import event

from perdure_actors.replay import actor_log
from perdure_actors.worker import activation
from perdure_streams.errors import HistoryUnavailable
from perdure_streams.history import database, engines, mover, tables
from perdure_streams.history.history import History
from perdure_streams.history.mover import Mover

# With this `hot`, things move only because the server says that it is short of memory.
NEVER = 3600


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="perdure-simulation-")


@cache
def shared_engine(url):
    """One for all processes and seeds, since compiling statements would take most of the time."""
    engine = engines.engine_for(url or f"sqlite:///{_folder().name}/history.sqlite")
    if not url:
        event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous=OFF"))
    return engine


class SimulatedHistory:
    def __init__(self, world, url):
        self._world, self._rng = world, world.rng
        self.engine = shared_engine(url)
        self.hot = world.rng.choice((0, 0, 0, 0, 0.03, 0.3, NEVER))
        self.down = False
        #: How many calls are on their way to the database.
        self.calls = 0
        self._slow = world.rng.choice((0.0, 0.05, 0.2))
        self._pause = world.rng.choice((0.03, 0.1, 0.3))
        self._awaiting_a_turn = []

    @property
    def memory(self):
        """The server's reply to INFO."""
        return b"used_memory:%d\r\nmaxmemory:100\r\n" % (90 if self.hot == NEVER else 1)

    @contextmanager
    def installed(self):
        tables.metadata.drop_all(self.engine)
        linger = self._rng.choice((0.005, 0.005, 0.1, activation.LINGER_SECONDS))
        snapshot_bytes = self._rng.choice((0, 300, actor_log.SNAPSHOT_BYTES))
        with ExitStack() as stack:
            for each in (
                patch.object(database.engines, "engine_for", lambda _: self.engine),
                patch.object(self.engine, "dispose"),
                patch.object(History, "in_a_thread", lambda _, work: self._call(work)),
                patch.multiple(activation, LINGER_SECONDS=linger, LINGER_FACTOR=0),
                patch.multiple(mover, FEWEST_MEMBERS=1, OVERDUE_MS_A_MEMBER=500),
                patch.object(actor_log, "SNAPSHOT_BYTES", snapshot_bytes),
            ):
                stack.enter_context(each)
            yield

    def start_mover(self, store):
        _Mover(store, self).start()

    def pause(self):
        """Between a mover's looks. It grows as the seed goes on, to save time."""
        return self._rng.random() * 2 * self._pause * max(self._world.age / 3, 1)

    def turn_begun(self):
        for begun in self._awaiting_a_turn:
            begun.set()
        self._awaiting_a_turn.clear()

    async def next_turn(self):
        self._awaiting_a_turn.append(begun := asyncio.Event())
        await begun.wait()

    def _latency(self):
        slow = self._world.faults.armed and self._rng.random() < self._slow
        return self._rng.random() * (self._rng.choice((0.1, 1.0)) if slow else 0.003)

    async def _call(self, work):
        if getattr(work, "__name__", "") in ("connect", "close"):  # neither asks the database
            return work()
        world, process = self._world, asyncio.get_running_loop()
        # Some scenarios do not expect `Unavailable`. For their client an outage is only a delay.
        sheltered = process is world.client.process and not world.expects_outages
        fault = None if sheltered else world.faults.on_sql(process)
        outcome, delay = process.create_future(), self._latency()

        def answer(result, error):
            if not outcome.done():
                outcome.set_exception(error) if error else outcome.set_result(result)

        def fail():
            process.call_soon(answer, None, HistoryUnavailable("The database is away."))

        def arrive():
            if self.down and sheltered:
                return world.scheduler.after(0.1, arrive)
            self.calls -= 1
            world.note(process, "SQL", "refused" if self.down else "done")
            if self.down:
                return fail()
            try:
                reply = (work(), None)
            except Exception as error:
                reply = (None, error)
            if fault == "lost SQL reply":
                return fail()
            return process.call_later(self._latency(), answer, *reply)

        if fault == "late SQL":  # it is carried out after its caller has given up
            world.scheduler.after(delay, fail)
            delay += self._rng.uniform(0, 3)
        self.calls += 1
        world.scheduler.after(delay, arrive)
        return await outcome


class _Mover(Mover):
    def __init__(self, store, history):
        self._history = history
        super().__init__(store, history.hot)

    async def _work(self, partition, backlog):
        self._pause = self._history.pause()
        return await super()._work(partition, backlog)
