"""The app: what a program declares, how it connects, and the parts that it is put together from."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, Self, TypeVar, overload
from zoneinfo import ZoneInfo

from perdure.agents.budgets import Budgets
from perdure.agents.views import View, view_of
from perdure.approvals.client import Approvals
from perdure.approvals.moot import drop_moot_decisions
from perdure.approvals.rewinding import approvals_to_ask_again
from perdure.blocking import BlockingClient
from perdure.connections import Connections, wanted_partitions
from perdure.declarations import Declarations, checked_schedule
from perdure.integrations.common.results import RESULT_FORMS
from perdure.integrations.common.unadapted import refuse_unadapted_runs
from perdure.ops.metrics.fleet import Reporter
from perdure.ops.metrics.sharing import Processes
from perdure.projects import Projects
from perdure.retention import moving, retaining
from perdure.schedules import Schedules
from perdure.versions import Versions
from perdure_actors.api.actor import Actor, actor_type, declare_actor
from perdure_actors.api.resources import Resource
from perdure_actors.api.run import Run
from perdure_actors.api.tasks import Startable, Task
from perdure_actors.client.client import Client
from perdure_actors.client.events import actor_events
from perdure_actors.client.listing import Filter, actor_keys, listed_runs
from perdure_actors.client.queries import state_step, stored_state
from perdure_actors.client.reader import Reader
from perdure_actors.client.tree_feed import tree_events
from perdure_actors.client.usage import Grouping, usage_by
from perdure_actors.durations import Duration, seconds
from perdure_actors.errors import NotDurable
from perdure_actors.lowlevel import result_forms
from perdure_actors.model.context import context_for, in_handler
from perdure_actors.model.definitions import Registry
from perdure_actors.model.options import DEFAULT_QUEUE
from perdure_actors.model.propagation import Propagation
from perdure_actors.model.status import Event, Status, Usage
from perdure_actors.replay.live_state import read_only
from perdure_actors.worker.worker import CONCURRENCY, GRACE_SECONDS, LEASE_SECONDS, Worker
from perdure_streams.errors import ConfigError, InvalidArguments
from perdure_streams.protocol.ids import actor_address, check_key
from perdure_streams.redact.sanitizer import Sanitizer
from perdure_streams.store.operations import fleet
from perdure_streams.store.servers.topology import CredentialProvider, Topology, open_topology
from perdure_streams.store.store import Store
from perdure_supervisor.scheduling.manifest import (
    CatchUp,
    Overlap,
)
from perdure_supervisor.scheduling.scheduler import KEY, Scheduler
from perdure_supervisor.scheduling.schedules import ScheduleInfo
from perdure_supervisor.scheduling.services import ServiceInfo

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from starlette.requests import Request
    from starlette.responses import Response

    from perdure.http.api import Authorize, HttpApi

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A", bound=Actor)

HOT_SECONDS = 300
BODY_BYTES = 2**20


class _TaskDecorator(Protocol):
    """The type of `app.task(...)` with options."""

    def __call__(self, fn: Callable[P, Awaitable[R]], /) -> Task[P, R]: ...


class App:
    """An application: its tasks and actors, and its connection to the server."""

    def __init__(
        self,
        name: str,
        url: str | None = None,
        retention: Duration | None = None,
        *,
        version: str | None = None,
        history: str | None = None,
        hot: Duration = HOT_SECONDS,
        credentials: CredentialProvider | None = None,
        secret_keys: Sequence[str] = (),
        secret_patterns: Sequence[str] = (),
        middleware: Sequence[object] = (),
        propagate: Sequence[ContextVar[Any]] = (),
    ) -> None:
        """`name` prefixes every key. The server is `url`, else PERDURE_URL, else the embedded one.

        `version`, or else PERDURE_VERSION, names this code, for the runs that are pinned to it.
        `history` is the URL of the SQL database to which things move once they have been quiet for
        `hot`. Without it that is PERDURE_HISTORY_URL, or the embedded server's own.
        `credentials` is asked for the login of each new connection, for tokens that expire.
        `secret_keys` and `secret_patterns` add to the names and shapes that are masked.
        `middleware` wraps steps, the first outermost. The values of the variables in `propagate`
        go from a caller to its run.
        """
        self.registry = Registry(
            name, os.environ.get("PERDURE_VERSION") or None if version is None else version
        )
        self.name, self.url = name, url
        if not isinstance(history, str | None):
            raise ConfigError(f'history is {history!r}. Give a URL, like "sqlite:///history.db".')
        self.history, self.hot = history, seconds(hot, "hot")
        self._credentials = credentials
        self.retention = (
            None if retention is None else seconds(retention, "retention", positive=True)
        )
        self.registry.retention = self.retention or self.registry.retention
        self.sanitizer = Sanitizer(secret_keys, secret_patterns)
        self.registry.propagation = Propagation(propagate)
        self.processes = Processes(name)
        self.reporter = Reporter(
            lambda: self.approvals.count(), lambda: self._schedules.count(), lambda: self.hot
        )
        self.registry.after_delete.append(lambda: drop_moot_decisions(Reader.of(self.registry)))
        self.registry.before_rewind.append(approvals_to_ask_again)
        result_forms.update(RESULT_FORMS)
        if not isinstance(middleware, list | tuple):
            raise ConfigError(
                f"middleware is {middleware!r}. Give a list, like middleware=[Audit()]."
            )
        for each in (Budgets(), self.processes.meter, *middleware):
            self.registry.use(each)
        self._declarations, self._blocking = Declarations(self.registry), BlockingClient(self)
        self._schedules = Schedules(self.registry, self._declarations)
        self._connections = Connections(self.registry, lambda: self.open_client())
        self._traced = False
        #: Entered, in order, once each worker is running, and left before it drains.
        self.worker_hooks: list[Callable[[Worker], Any]] = [
            lambda worker: moving(worker, self.hot),
            lambda worker: retaining(worker, self.retention),
            self.processes.watch,
            lambda worker: self._declarations.announced(Reader(worker.client), worker.store),
        ]
        refuse_unadapted_runs()

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    # Declaring.

    @overload
    def task(self, fn: Callable[P, Awaitable[R]], /) -> Task[P, R]: ...
    @overload
    def task(
        self, /, *, name: str | None = None, queue: str = DEFAULT_QUEUE, pinned: bool = False
    ) -> _TaskDecorator: ...
    def task(
        self,
        fn: Any = None,
        /,
        *,
        name: str | None = None,
        queue: str = DEFAULT_QUEUE,
        pinned: bool = False,
    ) -> Any:
        """Make this function a task: each call of it is a durable run."""

        def declare(fn: Any) -> Task[..., Any]:
            return Task(fn, self.registry, name, queue, pinned=pinned)

        return declare if fn is None else declare(fn)

    @overload
    def actor(self, cls: type[A], /) -> type[A]: ...
    @overload
    def actor(
        self, /, *, name: str | None = None, version: int = 1, queue: str = DEFAULT_QUEUE
    ) -> Callable[[type[A]], type[A]]: ...
    def actor(self, cls: Any = None, /, **options: Any) -> Any:
        """Make this class an actor type."""

        def declare(cls: type[A]) -> type[A]:
            declare_actor(cls, self.registry, **options)
            return cls

        return declare if cls is None else declare(cls)

    def resource(self, fn: Callable[[], AsyncIterator[R]], /) -> Resource[R]:
        """Have each worker open this once. Steps reach what it yields with `.get()`."""
        resource = Resource(fn)
        self.registry.resources.append(resource)
        return resource

    def schedule(
        self,
        call: Startable[..., Any],
        cron: str,
        args: Sequence[Any] = (),
        id: str | None = None,
        tz: str | ZoneInfo = "UTC",
        overlap: Overlap = "skip",
        catch_up: CatchUp = "latest",
    ) -> None:
        """Start one run of a task or handler at each tick, however many workers there are.

        An expression whose hour or minute starts with `*` follows the real hours when the clocks
        change. A new expression or zone counts from its deploy, with no catching up. Retention
        removes a tick's run whole, and leaves no tombstone.
        """
        schedule = checked_schedule(self.registry, call, cron, args, tz, overlap, catch_up)
        self._declarations.schedule(id, schedule)

    def service(
        self, task: Task[..., Any], /, *args: Any, id: str | None = None, version: object = ""
    ) -> None:
        """Keep one run of this task going. A change to its source, args or version replaces it."""
        self._declarations.service(task, args, id, version)

    # Connecting.

    @asynccontextmanager
    async def open_client(self) -> AsyncIterator[Client]:
        """A client with connections of its own."""
        if in_handler():
            raise NotDurable("A handler is connected already. Leave out `async with app`.")
        if not self._traced and not self.registry.clients and (provider := _global_provider()):
            self.trace_with(provider)
        partitions = wanted_partitions()
        async with (
            self.open_topology() as topology,
            Store.open(
                self.name, topology, self.sanitizer, partitions, history=self.history_url
            ) as store,
        ):
            yield Client(self.registry, store)

    @property
    def history_url(self) -> str | None:
        """That of the history store that it has been given, if any."""
        return self.history or os.environ.get("PERDURE_HISTORY_URL") or None

    @asynccontextmanager
    async def open_topology(self) -> AsyncIterator[Topology]:
        """The app's server, without opening the app."""
        url = self.url or os.environ.get("PERDURE_URL") or None
        data = Path(os.environ.get("PERDURE_DATA") or ".perdure")
        topology = await open_topology(url, data, self._credentials)
        try:
            yield topology
        finally:
            await topology.close()

    async def __aenter__(self) -> Self:
        await self._connections.enter()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connections.leave()

    @asynccontextmanager
    async def worker(
        self,
        concurrency: int = CONCURRENCY,
        lease: Duration = LEASE_SECONDS,
        queues: Sequence[str] = (DEFAULT_QUEUE,),
        grace: Duration = GRACE_SECONDS,
    ) -> AsyncIterator[Worker]:
        """Connect, and execute runs in this process.

        Up to `concurrency` runs work at once. If the process freezes for `lease`, others take its
        actors. On leaving, steps in flight get `grace` to finish.
        """
        async with self, self.open_client() as client, AsyncExitStack() as stack:
            worker = Worker(client, concurrency, lease, queues, grace)
            await stack.enter_async_context(worker.running())
            for hook in self.worker_hooks:
                await stack.enter_async_context(hook(worker))
            yield worker

    @property
    def client(self) -> Client:
        """The connected client. In a handler there is none: its calls are recorded instead."""
        context = context_for(self.registry)
        if not isinstance(context, Client):
            raise NotDurable(
                "What this reads changes over time, so a handler must do it in a step."
            )
        return context

    # Reading and ending.

    def runs(
        self,
        phase: str | None = None,
        name: str | None = None,
        parent: str | None = None,
        project: str | None = None,
        session: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        since: date | None = None,
        until: date | None = None,
    ) -> AsyncIterator[Run[Any]]:
        """The runs that match all that is given, newest first.

        They were created at or after `since`, and before `until`. Each is a datetime, or a date,
        which stands for its start in UTC.
        """
        where = Filter(phase, name, parent, project, session, tags, since, until)
        return listed_runs(self.client, where)

    def actors(
        self, cls: type[Actor], prefix: str = "", project: str | None = None
    ) -> AsyncIterator[str]:
        """The keys of a type's actors, in order; with `project`, of those that have a run of it."""
        self.address(cls, prefix or "any")  # refuses what no key could start with
        return actor_keys(self.client.store, actor_type(cls).name, prefix or "", project)

    async def usage(
        self,
        by: Grouping = "project",
        project: str | None = None,
        since: date | None = None,
        until: date | None = None,
    ) -> dict[str | None, Usage]:
        """What the runs that `runs` would list have spent, by project, name or day of creation."""
        (totals,) = await usage_by(self.client.store, by, project=project, since=since, until=until)
        return totals

    def get_run(self, id: str) -> Run[Any]:
        return Run(id, self.registry)

    async def state(self, cls: type[A], key: str, at: int | None = None) -> A:
        """The committed state, now or at an event number. It needs no worker."""
        if at is not None and (type(at) is not int or at < 0):
            raise InvalidArguments(f"at is {at!r}. Give the number of an event.")
        address = self.address(cls, key)
        if context_for(self.registry).in_handler:
            stored = await state_step(address, at)
        else:
            stored = await stored_state(self.client.store, address, at)
        state: A = read_only(actor_type(cls), key, *stored)
        return state

    async def delete(self, cls: type[Actor], key: str) -> None:
        """Cancel and erase an actor, with its child tasks."""
        await context_for(self.registry).delete_actor(self.address(cls, key))

    def address(self, cls: type[Actor], key: str) -> str:
        """Where the actor's stream is."""
        kind = actor_type(cls)
        if kind.registry not in (self.registry, None):
            raise ConfigError(f"{kind.name} is an actor of another app than {self.name}.")
        return actor_address(kind.name, check_key(f"The key of a {kind.name}", key))

    async def services(self) -> list[ServiceInfo]:
        """The services that workers have declared, each with the id of its current run."""
        services = (await self.state(Scheduler, KEY)).services
        return [state.info() for _, state in sorted(services.items()) if state.wanted]

    def blocking(self) -> BlockingClient:
        """The client for synchronous code. Each call gives the same one."""
        return self._blocking

    @cached_property
    def projects(self) -> Projects:
        return Projects(self.registry)

    @cached_property
    def versions(self) -> Versions:
        return Versions(self.registry)

    # Schedules. None of this needs a worker, and in a handler it is recorded.

    async def schedules(
        self, project: str | None = None, *, after: str = "", limit: int | None = None
    ) -> list[ScheduleInfo]:
        """Those in force, declared or set, by id. The next page is `after` the last id."""
        declared = (await self.state(Scheduler, KEY)).schedules
        in_force = [state.info() for _, state in sorted(declared.items()) if not state.dormant]
        return await self._schedules.page(in_force, project, after, limit)

    async def set_schedule(
        self,
        id: str,
        call: Startable[..., Any],
        cron: str,
        args: Sequence[Any] = (),
        tz: str | ZoneInfo = "UTC",
        overlap: Overlap = "skip",
        catch_up: CatchUp = "latest",
    ) -> None:
        """Make or change a schedule that deploys leave alone.

        It belongs to the call's project, or else to that of the run that sets it. A new
        expression or zone counts from now, and a paused schedule stays paused.
        """
        schedule = checked_schedule(self.registry, call, cron, args, tz, overlap, catch_up)
        await self._schedules.set(id, schedule)

    async def pause_schedule(self, id: str) -> None:
        """Drop its ticks from now on, and those that wait. Runs that it has started carry on."""
        await self._schedules.change("pause", id)

    async def resume_schedule(self, id: str) -> None:
        """Have it tick again, from now on."""
        await self._schedules.change("resume", id)

    async def trigger_schedule(self, id: str) -> Run[Any] | None:
        """Tick now, even if it is paused. Gives None if `overlap` drops the tick or has it wait."""
        return await self._schedules.trigger(id)

    async def delete_schedule(self, id: str) -> bool:
        """Erase it with its arguments, and say whether there was one. Its runs stay."""
        return bool(await self._schedules.change("delete", id))

    # Approvals and events.

    @cached_property
    def approvals(self) -> Approvals:
        return Approvals(self)

    def events(
        self, cls: type[Actor], key: str, after: int | str = 0, *, descendants: bool = False
    ) -> AsyncIterator[Event]:
        """An actor's events after this number: the past, and then live until it is deleted.

        With `descendants`, those of all the runs below it too, after an event's `cursor`.
        """
        if descendants:
            return tree_events(self.client.store, self.address(cls, key), "", after)
        return actor_events(self.client.store, self.address(cls, key), after)

    async def workers(self) -> list[str]:
        """The ids of the app's live workers, so that a UI can say when there is none."""
        return list(await fleet.live_workers(self.client.store))

    async def inspect(self, cls: type[A], key: str) -> View[A]:
        """One consistent view of an actor, for a UI that reconnects. It needs no worker."""
        return await view_of(self.client, cls, self.address(cls, key))

    async def event_stream(
        self,
        request: "Request",
        of: type[Actor] | Run[Any],
        key: str = "",
        *,
        kinds: Collection[str] | None = None,
        results: bool = False,
        descendants: bool = False,
        protocol: Literal["perdure", "ai-sdk"] = "perdure",
        include: Callable[[Status], bool] | None = None,
    ) -> "Response":
        """Server-sent events of a run, or of the actor with this key. Authorise the reader first.

        They start after `Last-Event-ID`, or else the query's `after`. Secrets are masked. Without
        `kinds` they are those that a UI needs, and without `results` a run's end has no value.
        `descendants` adds the runs below, except a child for which `include` is false, and its own.
        The protocol "ai-sdk" gives one run as a UI message.
        """
        from perdure.agents.sse import Options, respond  # workers need not load a web framework

        address, run_id = (None, of.id) if isinstance(of, Run) else (self.address(of, key), "")
        options = Options(kinds, results, descendants, protocol, include)
        return await respond(self.client.store, request, address, run_id, options)

    def http_api(
        self,
        authorize: "Authorize",
        expose: Sequence[object] = (),
        max_body: int = BODY_BYTES,
        *,
        results: bool = False,
    ) -> "HttpApi":
        """An ASGI app through which callers start, follow and steer runs.

        `await authorize(request)` gives a `perdure.http.Caller`, or None to refuse the request.
        `expose` lists the tasks, handlers and names of signals that a caller may use. If several
        actor classes share a handler, list it as `(Chat, "say")`.
        `results` is that of `event_stream`, for the API's streams.
        """
        from perdure.http.api import HttpApi

        return HttpApi(self, authorize, expose, max_body, results)

    # Metrics and traces. What exports them is imported on use, for a quick start.

    def serve_metrics(self, port: int, host: str = "127.0.0.1") -> AbstractAsyncContextManager[int]:
        """Serve /metrics, /healthz and /readyz. Gives the port, which 0 leaves to the system."""
        from perdure.ops.metrics.server import serve_metrics

        return serve_metrics(self, port, host)

    async def metrics(self) -> str:
        """The metrics in Prometheus's text format, for a route of your own web server."""
        from perdure.ops.metrics.endpoint import Endpoint

        return (await asyncio.to_thread(Endpoint(self).metrics)).decode()

    def trace_with(self, provider: "TracerProvider") -> None:
        """Send spans to this OpenTelemetry provider, instead of the global one."""
        from perdure.ops.traces import Tracing

        if self._traced or self.registry.clients:
            raise ConfigError(f"Call trace_with() once, before the app {self.name} connects.")
        self.registry.use(Tracing(provider, self.registry, self.sanitizer))
        self._traced = True


def _global_provider() -> "TracerProvider | None":
    """Whoever has set one has imported the API, which need not even be installed otherwise."""
    if "opentelemetry.trace" not in sys.modules and "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if unset else provider
