"""The table of routes, from which both requests are dispatched and the schema is made."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote, unquote

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Scope

from perdure.http import approvals, delivery, runs, shapes
from perdure.http.problems import Problem, not_found


@dataclass(frozen=True)
class Route:
    """`endpoint` takes an `Exchange`, and the path's parameters by name."""

    method: str
    path: str
    endpoint: Callable[..., Awaitable[Response]]
    summary: str
    query: type[BaseModel] | None = None
    body: type[BaseModel] | None = None
    #: The shape of its JSON, if it replies with that.
    reply: type | None = None

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """An id or a key may have slashes, which a client or a proxy has not always escaped."""
        spanning = re.sub(r"\{(id|key)\}", r"(?P<\1>.+)", self.path.replace(".", r"\."))
        return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", spanning))


START_TASK = Route("POST", "/tasks/{name}", runs.start_task, "Start a run", shapes.WaitQuery)
SEND_MESSAGE = Route(
    "POST", "/actors/{type}/{key}/{handler}", runs.send_message, "Send a message",
    shapes.MessageQuery,
)  # fmt: skip
SIGNAL = Route("POST", "/runs/{id}/signals/{name}", runs.signal_run, "Send a signal")
RUN_EVENTS = Route("GET", "/runs/{id}/events", runs.run_events, "Follow a run", shapes.EventsQuery)
ACTOR_EVENTS = Route(
    "GET", "/actors/{type}/{key}/events", runs.actor_events, "Follow an actor", shapes.EventsQuery
)
WEBHOOK = Route("POST", "/webhooks/{token}", delivery.deliver, "Deliver a webhook's signal")
#: Those that do not depend on what is exposed.
COMMON = (
    RUN_EVENTS,
    Route("POST", "/runs/{id}/cancel", runs.cancel_run, "Cancel a run"),
    Route("GET", "/runs/{id}", runs.get_run, "Read a run", shapes.WaitQuery, reply=shapes.RunReply),
    Route(
        "GET", "/runs", runs.list_runs, "List runs, newest first", shapes.RunsQuery,
        reply=shapes.RunPage,
    ),
    Route(
        "GET", "/approvals", approvals.list_approvals, "List pending approvals, oldest first",
        shapes.ApprovalsQuery, reply=shapes.ApprovalPage,
    ),
    Route(
        "POST", "/approvals/{id}/grant", approvals.grant, "Allow a call", body=shapes.GrantBody,
        reply=shapes.Granted,
    ),
    Route("POST", "/approvals/{id}/deny", approvals.deny, "Refuse a call", body=shapes.DenyBody),
)  # fmt: skip
ROUTES = (START_TASK, SEND_MESSAGE, SIGNAL, ACTOR_EVENTS, WEBHOOK, *COMMON)


def escaped_path(scope: Scope) -> str:
    """The path below the mount. In `scope["path"]`, an escaped slash looks like any other."""
    whole: str = scope["path"]
    root: str = scope.get("root_path", "").rstrip("/")
    wanted = whole.removeprefix(root) if whole.startswith(f"{root}/") else whole
    raw: str = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0]
    if root and wanted != whole:
        raw = "/" + raw.split("/", root.count("/") + 1)[-1]
    # A server need not give the raw path, and middleware may have rewritten only the other.
    return raw if unquote(raw) == wanted else quote(wanted, errors="replace")


def match(routes: tuple[Route, ...], method: str, path: str) -> tuple[Route, dict[str, str]]:
    """The first route that fits, and its parameters."""
    for route in routes:
        if route.method == method and (found := route.pattern.fullmatch(path)):
            return route, {name: unquote(value) for name, value in found.groupdict().items()}
    if allowed := ", ".join(sorted({r.method for r in routes if r.pattern.fullmatch(path)})):
        raise Problem(405, "method", f"This path takes {allowed}.", {"Allow": allowed})
    raise not_found("path")
