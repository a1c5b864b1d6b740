"""What a scrape and the probes are answered with."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from perdure.ops.metrics.families import Families
from perdure.ops.metrics.fleet import Reporter
from perdure.ops.metrics.sharing import Processes
from perdure_actors.client.client import Client
from perdure_streams.errors import PerdureError
from perdure_streams.store.heartbeat.heartbeat import BLOCKED_SECONDS
from perdure_streams.store.operations import fleet

T = TypeVar("T")
#: How long a scrape or a probe waits for the event loop and the server.
ANSWER_SECONDS = 3.0


class MeteredApp(AbstractAsyncContextManager[Any], Protocol):
    """What the metrics need of an `App`."""

    name: str
    reporter: Reporter
    processes: Processes

    @property
    def client(self) -> Client: ...


class Endpoint:
    """What each path answers. Its methods block, and are called outside the client's loop."""

    def __init__(self, app: MeteredApp) -> None:
        self._app = app
        self._client: Client = app.client
        self._loop = asyncio.get_running_loop()

    def metrics(self) -> bytes:
        app = self._app
        try:
            up, stats = True, self._ask(app.reporter.read(self._client))
        except (TimeoutError, PerdureError):
            up, stats = False, None
        return Families(app.name, app.processes.read(), up, stats).text()

    def liveness_problem(self) -> str | None:
        """Why a restart would help. An outage of the server is no such reason."""
        now = time.monotonic()
        if any(now - pulse.time > BLOCKED_SECONDS for pulse in self._app.processes.read().pulses):
            return f"A worker's event loop has been blocked for {BLOCKED_SECONDS:g} s."
        return None

    def readiness_problem(self) -> str | None:
        """Why no work is being taken."""
        if all(pulse.draining for pulse in self._app.processes.read().pulses):
            return "No worker is running."
        try:
            self._ask(fleet.workers(self._client.store))
        except (TimeoutError, PerdureError):
            return "The server has not answered."
        return None

    def _ask(self, question: Coroutine[Any, Any, T]) -> T:
        answer = asyncio.run_coroutine_threadsafe(question, self._loop)
        try:
            return answer.result(ANSWER_SECONDS)
        finally:
            answer.cancel()
