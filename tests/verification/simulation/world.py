"""One seed: a server, a client, some workers, and all that happens to them."""

import asyncio
import gc
import hashlib
import logging
import math
import os
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from unittest.mock import patch

import redis

from perdure import current_step
from perdure.testing.server import Server
from perdure_streams.process import clock
from tests.verification.simulation import checker, conversations, past, scenarios, stores, tenants
from tests.verification.simulation.engine import empty_engine
from tests.verification.simulation.faults import Faults
from tests.verification.simulation.history import SimulatedHistory
from tests.verification.simulation.hosts import Host
from tests.verification.simulation.program import Broken, app
from tests.verification.simulation.scheduler import EPOCH, Scheduler

# Virtual seconds. Faults stop after the first; everything must have ended by the second.
STORM_SECONDS, LIMIT_SECONDS = 10, 120
# One seed in so many has a history store.
HISTORY_EVERY = 4
# The scenarios that have the most ways to go are played more often.
SCENARIOS = (*scenarios.SCENARIOS, *tenants.SCENARIOS * 2, *conversations.SCENARIOS * 4)
BY_NAME = {play.__name__: play for play in (*SCENARIOS, *past.SCENARIOS)}


class Effect(NamedTuple):
    step: str
    label: str
    after: str
    key: str
    time: int
    run: str
    process: str


@dataclass
class Span:
    """One execution of a step, up to the end of its unwinding or of its process."""

    label: str
    receipt: str
    run: str
    process: str
    began: int
    ended: float = math.inf
    cancelled: bool = False


class Outcome(NamedTuple):
    seed: int
    failure: str | None
    #: A digest of every command, reply and effect, with their times.
    fingerprint: str
    counts: Counter


class World:
    def __init__(self, seed, engine, verbose, history, url, play):
        rng = self.rng = random.Random(seed)
        self.scheduler = Scheduler(rng)
        self.scheduler.world = self
        self.server = Server(engine, lambda words: int(self.scheduler.now * 1e6))
        self.partitions = rng.choice((1, 1, 2, 3))
        self.history = SimulatedHistory(self, url) if history else None
        self.stores = stores.Stores(self.server.ask, self.history and self.history.engine)
        self.faults = Faults(self)
        self.tenancy = tenants.Tenancy(self)
        self.placed = self.tenancy.placed
        #: What is called after each command, and counts of situations that a batch should meet.
        self.watchers, self.met = [], Counter()
        #: The exceptions with which runs fail on purpose.
        self.expected = {Broken.__name__}
        self.down = False
        self.client, self.hosts = Host(self, "client"), {}
        self.plays = rng.choices(SCENARIOS, k=2)
        if history:
            self.plays = [
                rng.choice((play, *rng.choices((*past.SCENARIOS, *conversations.SCENARIOS), k=2)))
                for play in self.plays
            ]
        if play:
            self.plays = [BY_NAME[play]] * 2
        self.expects_outages = set(self.plays) <= set(past.SCENARIOS)
        self.trace, self._verbose = hashlib.sha1(), verbose
        self._slow = rng.choice((0.0, 0.02, 0.1))
        self._executions = Counter()
        # What the checker is given, besides the server's keys.
        self.effects, self.accepted, self.results = [], [], []
        self.exclusive, self.implied, self.forbidden = [], [], set()
        self.spans, self.follows, self.endings = [], {}, {}
        # Words that were only in what has been deleted, and the actors and runs that had them.
        self.secrets, self.deleted = set(), set()
        # What a scenario tells its steps, and the payments that the operator has been asked about.
        self.hurdles, self.by_courier, self.questioned = set(), set(), {}

    @property
    def milliseconds(self):
        return int(self.scheduler.now * 1e6) // 1000

    @property
    def age(self):
        return self.scheduler.now - EPOCH

    def latency(self):
        draw = self.rng.random
        return draw() * (0.05 if draw() < self._slow else 0.001)

    def step_seconds(self):
        return self.rng.choice((0, 0.01, 0.1, 0.5)) * self.rng.random()

    def note(self, process, *what):
        line = f"{self.scheduler.now - EPOCH:10.5f} {process.name:7}{what}"
        self.trace.update(line.encode())
        if self._verbose:
            print(line)

    def execute(self, process, words, sender=None):
        if words[0] == b"INFO":
            return self.history.memory
        if b"end_turn" in words:
            self.stores.witness()
        elif b"begin_turn" in words:
            self.history.turn_begun()
        try:
            reply = self.server.execute(words, sender)
        except redis.ResponseError as error:
            reply = error
        self.note(process, words[12:] if words[0].startswith(b"EVAL") else words, reply)
        for watcher in self.watchers:
            watcher()
        return reply

    def effect(self, step, label, after):
        process = asyncio.get_running_loop()
        key, run = current_step().idempotency_key, current_step().run.id
        self.effects.append(Effect(step, label, after, key, self.milliseconds, run, process.name))
        self.note(process, "EFFECT", label)
        if label in self.forbidden:
            self.scheduler.errors.append(f"approval: {label} ran without one")
        self.faults.on_activity(process, 2.0)
        self._executions[label] += 1
        return f"{label}#{self._executions[label]}"

    @contextmanager
    def span(self, label):
        receipt, process = self.effect("stubborn", label, ""), asyncio.get_running_loop()
        span = Span(label, receipt, current_step().run.id, process.name, self.milliseconds)
        self.spans.append(span)
        try:
            yield span
        finally:
            if process.alive:
                span.ended = self.milliseconds
                self.note(process, "UNWOUND", label)

    def died(self, process):
        for span in self.spans:
            if span.process == process.name:
                span.ended = min(span.ended, self.milliseconds)

    def saw(self, run_id, value):
        self.results.append((run_id, value, self.milliseconds))

    def start_worker(self):
        host = Host(self, f"w{len(self.hosts)}")
        self.hosts[host.name] = host
        self._launch(host, host.serve())

    def _launch(self, host, coroutine):
        def ended(task):
            if task.cancelled():
                self.scheduler.errors.append(f"{host.name} ended with a stray CancelledError")
            elif task.exception():
                self.scheduler.errors.append(task.exception())

        task = host.process.create_task(coroutine)
        task.add_done_callback(ended)
        return task

    async def _play(self):
        async with self.client.connected() as client:
            app.registry.clients[self.client.process] = client
            await self.tenancy.set_up()
            self.faults.armed = True
            self._launch(self.client, scenarios.operator(self))
            await asyncio.gather(*(play(self, f"s{n}") for n, play in enumerate(self.plays)))
            self.faults.armed = False
            while self._leftovers():
                await asyncio.sleep(0.55)

    def _leftovers(self):
        left = checker.leftovers(self.server.ask)
        if self.history and not left:
            return ["a call to the database"] if self.history.calls else self.stores.unmoved()
        return left

    def run(self):
        scheduler = self.scheduler
        for _ in range(self.rng.choice((1, 2, 2, 3))):
            self.start_worker()
        scheduler.after(STORM_SECONDS, setattr, self.faults, "armed", False)
        playing = self._launch(self.client, self._play())
        scheduler.run(EPOCH + LIMIT_SECONDS, playing.done)
        hosts = (self.client, *self.hosts.values())
        for error in scheduler.errors + [e for host in hosts for e in host.process.failures()]:
            raise error if isinstance(error, BaseException) else AssertionError(error)
        left = self._leftovers()
        checker.require(playing.done(), "liveness", f"still there: {left or 'a waiting client'}")
        playing.result()
        checker.check(self)


class _Complaints(logging.Handler):
    """No fault that is simulated is a reason to log an error. A failure on purpose is one."""

    def __init__(self, errors, expected):
        super().__init__(logging.ERROR)
        self._errors, self._expected = errors, expected

    def emit(self, record):
        if not (record.exc_info and record.exc_info[0].__name__ in self._expected):
            self._errors.append(f"logged: {self.format(record)}")


@contextmanager
def _virtual(world, seed):
    scheduler, log = world.scheduler, logging.getLogger("perdure")
    names = ("time", "monotonic", "perf_counter", "clock_gettime")
    clocks = dict.fromkeys(names, lambda *which: scheduler.now)
    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(time, **clocks, monotonic_ns=lambda: int(scheduler.now * 1e9))
        )
        stack.enter_context(patch.multiple(clock, monotonic=time.monotonic, uptime=time.monotonic))
        stack.enter_context(patch.object(os, "urandom", random.Random(f"ids {seed}").randbytes))
        stack.enter_context(
            patch.multiple(
                log, handlers=[_Complaints(scheduler.errors, world.expected)], propagate=False
            )
        )
        if world.history:
            stack.enter_context(world.history.installed())
        stack.callback(app.registry.clients.clear)
        random.seed(seed)
        yield


def _simulate(seed, engine, verbose, history, url, play):
    world, failure = World(seed, engine, verbose, history, url, play), None
    with _virtual(world, seed):
        try:
            world.run()
        except checker.Violation as violation:
            failure = str(violation)
        except Exception as error:
            failure = "error: " + "".join(traceback.format_exception(error))
    for host in (world.client, *world.hosts.values()):
        host.process.alive = False
    if verbose:
        for address, records in world.stores.streams().items():
            print(address, *(tuple(record) for record in records), sep="\n  ")
    counts = world.faults.counts + world.met + Counter(play.__name__ for play in world.plays)
    counts.update(f"parked payments told to {choice}" for choice in world.questioned.values())
    counts.update(steps=len(world.effects), commands=world.server.commands)
    counts["seeds with several partitions"] = int(world.partitions > 1)
    if history:
        counts.update({"seeds with a history store": 1, **world.stores.counts})
    return Outcome(seed, failure, world.trace.hexdigest(), counts)


def simulate(seed, engine=None, verbose=False, history=False, url=None, play=None):
    """`history` gives any seed a history store. That is at `url`, or else in SQLite.

    `play` names the only scenario to play, which then has no history store that it does not need.
    """
    history = history or (BY_NAME[play] in past.SCENARIOS if play else seed % HISTORY_EVERY == 0)
    # Collecting garbage runs the `finally` blocks of dead processes, so it waits until the end.
    gc.disable()
    try:
        return _simulate(seed, engine or empty_engine(), verbose, history, url, play)
    finally:
        logging.disable()
        with patch.object(sys, "unraisablehook", lambda _: None), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            while gc.collect():
                pass
        logging.disable(logging.NOTSET)
        gc.enable()
