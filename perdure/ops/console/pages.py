"""What each page reads. None reads more than a bounded part of what is stored."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from perdure.app import App
from perdure.ops.console.inputs import app_of, store_of, whole_number
from perdure.ops.console.projects import project, projects
from perdure.ops.console.rendering import link, page
from perdure.ops.console.transcripts import compare, step, transcript
from perdure.ops.inspect.actors import lately_used, state_at
from perdure.ops.inspect.approvals import Revealed, show_undelivered
from perdure.ops.inspect.queueing import why_idle, why_queued
from perdure.ops.inspect.schedules import track_records
from perdure.ops.inspect.text import parse_time
from perdure.ops.inspect.timeline import timeline
from perdure.ops.inspect.tree import tree
from perdure.ops.inspect.views import sanitized
from perdure_actors.client.listing import EXACT, Filter, actor_keys, candidates
from perdure_actors.model.status import Status
from perdure_streams.errors import (
    HistoryTrimmed,
    HistoryUnavailable,
    InvalidArguments,
    LimitExceeded,
)
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import actor_address, check_key
from perdure_streams.protocol.tags import parse_tags
from perdure_streams.store import masks
from perdure_streams.store.operations import fleet, reading
from perdure_streams.store.store import Store

ROWS = 50
KEYS = 200
PINNED_RUNS = 5
MOST_CANDIDATES = 500
NEARBY_EVENTS = 12
_END = 2**53


async def _newest(
    store: Store, where: Filter, most: int, before: int = _END
) -> tuple[list[Status], int | None]:
    """Up to so many runs, and where to go on from if there may be more."""
    found: list[Status] = []
    looked_at = 0
    async with aclosing(candidates(store, where, before)) as each:
        async for place, status in each:
            # Runs may share a place, and the next page starts after all of them.
            if place < before and (len(found) >= most or looked_at >= MOST_CANDIDATES):
                return found, before
            if status is not None:
                found.append(sanitized(status, store.vault.sanitizer))
            before, looked_at = place, looked_at + 1
    return found, None


async def _glimpse(store: Store, where: Filter, most: int) -> list[Status] | None:
    """None while the history store is down, when the rest of the overview is needed most."""
    try:
        return (await _newest(store, where, most))[0][:most]
    except HistoryUnavailable:
        return None


async def _workers(store: Store) -> list[dict[str, Any]]:
    found = (about | {"name": name} for name, about in (await fleet.workers(store)).items())
    return sorted(found, key=lambda worker: worker["started"])


async def overview(request: Request) -> Response:
    store = store_of(request)
    counts, workers, approvals, recent, parked, failed = await asyncio.gather(
        reading.counts(store),
        _workers(store),
        app_of(request).approvals.count(),
        _glimpse(store, Filter(), 60),
        _glimpse(store, Filter(phase="parked"), 4),
        _glimpse(store, Filter(phase="failed"), 4),
    )
    versions = await app_of(request).versions.list()
    totals, names = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for (name, phase), count in counts.items():
        totals[phase] += count.runs
        names[name][phase] = count.runs
    queued = (count.oldest // 1000 for (_, phase), count in counts.items() if phase == "queued")
    return page(
        request,
        "overview",
        totals=totals,
        names=sorted(names.items(), key=lambda item: (-item[1].total(), item[0]))[:ROWS],
        oldest_queued=min(queued, default=None),
        workers=[worker for worker in workers if worker["live"]],
        stranded=[version for version in versions if not version.workers],
        approvals=approvals,
        recent=recent,
        stuck=[*(parked or ()), *(failed or ())][:5],
    )


async def runs(request: Request) -> Response:
    store, query = store_of(request), request.query_params
    chosen: dict[str, Any] = {name: query.get(name) or None for name in (*EXACT, "since", "until")}
    chosen["tag"] = [word for word in query.getlist("tag") if word]
    names = sorted({name for name, _ in await reading.counts(store)} | {query.get("name") or ""})
    values = {"chosen": chosen, "names": list(filter(None, names))}
    try:
        where = _filter(chosen)
    except (InvalidArguments, LimitExceeded) as error:
        # The form stays, so that the mistake can be corrected.
        return page(request, "runs", 400, mistake=str(error), **values)
    found, more = await _newest(store, where, ROWS, whole_number(query, "before") or _END)
    older = more and link("/runs", **chosen, before=more)
    reasons = await why_queued(store, found)
    return page(request, "runs", mistake=None, runs=found, reasons=reasons, older=older, **values)


def _filter(chosen: dict[str, Any]) -> Filter:
    since, until = (chosen[name] and parse_time(chosen[name]) for name in ("since", "until"))
    tags = parse_tags(chosen["tag"]) or None
    return Filter(**{name: chosen[name] for name in EXACT}, tags=tags, since=since, until=until)


async def run(request: Request) -> Response:
    store, run_id = store_of(request), request.query_params.get("id", "")
    after = whole_number(request.query_params, "after")
    line, root = await asyncio.gather(timeline(store, run_id, after), tree(store, run_id))
    await show_undelivered(app_of(request), line)
    reason = await why_idle(store, line.status)
    return page(request, "run", line=line, run=line.status, root=root, after=after, reason=reason)


async def actors(request: Request) -> Response:
    store, query = store_of(request), request.query_params
    names = {name for name, _ in await reading.counts(store) if "." in name}
    # The name of a task may have a dot in it too.
    known = app_of(request).registry
    handlers = {
        n for n in names if n.partition(".")[0] in known.actors or n not in known.definitions
    }
    types = {name.partition(".")[0] for name in handlers}
    values = {"types": sorted(types), "kind": query.get("type"), "key": query.get("key", "")}
    if kind := query.get("type"):
        prefix, after = query.get("key", ""), query.get("after", "")
        keys = [key async for key in actor_keys(store, kind, prefix, None) if key > after]
        more = keys[KEYS:] and link("/actors", type=kind, key=prefix, after=keys[KEYS - 1])
        return page(request, "actors", keys=keys[:KEYS], more=more, **values)
    latest, quiet = await lately_used(store, handlers, ROWS)
    return page(request, "actors", latest=latest, quiet=quiet, **values)


async def actor(request: Request) -> Response:
    store, query = store_of(request), request.query_params
    kind = check_key("The actor's type", query.get("type", ""))
    key = check_key("The actor's key", query.get("key", ""))
    address, wanted = actor_address(kind, key), whole_number(query, "at")
    extent = await reading.read(store, address, 1, 1)
    if extent is None:
        raise HTTPException(404, f"There is no {kind} with the key {key}. Check both.")
    top = extent.page.top
    at = top if wanted is None else min(wanted, top)
    low = max(min(at - NEARBY_EVENTS, top - 2 * NEARBY_EVENTS), 0)
    nearby = await reading.read(store, address, low, low + 2 * NEARBY_EVENTS)
    try:
        state = await state_at(app_of(request), address, at)
    except HistoryTrimmed:
        state = None
    events = [(entry, _changes_state(entry)) for entry in (nearby.page.entries if nearby else ())]
    values = {"kind": kind, "key": key, "at": at, "top": top, "pinned": wanted is not None}
    return page(request, "actor", state=state, events=events, **values)


def _changes_state(entry: Entry) -> bool:
    patched = isinstance(entry, kinds.End) and entry.patch
    return isinstance(entry, kinds.State) or bool(patched)


async def approvals(request: Request) -> Response:
    app, query = app_of(request), request.query_params
    chosen = {name: query.get(name) or None for name in ("project", "session")}
    pending, grants = await asyncio.gather(
        app.approvals.pending(**chosen, limit=ROWS + 1), app.approvals.grants(**chosen)
    )
    asked = {each.id for each in pending[:ROWS]}.intersection(query.getlist("reveal"))
    revealed = {id: await Revealed.of(app, id) for id in asked}
    values = {"more": len(pending) > ROWS, "grants": grants[-ROWS:], "standing": len(grants)}
    return page(
        request, "approvals", requests=pending[:ROWS], revealed=revealed, chosen=chosen, **values
    )


async def schedules(request: Request) -> Response:
    app, query = app_of(request), request.query_params
    project, after = query.get("project") or None, query.get("after", "")
    found, services = await asyncio.gather(
        app.schedules(project, after=after, limit=ROWS + 1), app.services()
    )
    more = found[ROWS:] and link("/schedules", project=project, after=found[ROWS - 1].id)
    values = {"services": services, "project": project, "more": more}
    records = await track_records(store_of(request), found[:ROWS])
    return page(request, "schedules", schedules=found[:ROWS], records=records, **values)


async def workers(request: Request) -> Response:
    app = app_of(request)
    found, versions = await asyncio.gather(_workers(store_of(request)), app.versions.list())
    old = [version.name for version in versions if version.runs and not version.newest][:ROWS]
    pinned = {name: await _some_pinned(app, name) for name in old}
    values = {"versions": versions[:ROWS], "pinned": pinned, "silent_ms": fleet.SILENT_MS}
    return page(request, "workers", workers=found, **values)


async def _some_pinned(app: App, version: str) -> list[str]:
    ids = []
    async for run in app.versions.runs(version):
        ids.append(run.id)
        if len(ids) == PINNED_RUNS:
            break
    return sorted(ids)


async def _pass(request: Request) -> Response:
    """Nothing but the header that the guard adds, so that signing in needs no server."""
    return Response(status_code=204)


def _route(path: str, view: Callable[[Request], Awaitable[Response]]) -> Route:
    async def respond(request: Request) -> Response:
        # A console outlives deploys, and each may add secret names and patterns.
        store = store_of(request)
        await masks.refresh(store, store.vault)
        return await view(request)

    return Route(path, respond)


_VIEWS = (
    runs,
    run,
    actors,
    actor,
    approvals,
    projects,
    project,
    schedules,
    workers,
    transcript,
    step,
    compare,
)
ROUTES = [
    Route("/pass", _pass),
    _route("/", overview),
    *(_route(f"/{view.__name__}", view) for view in _VIEWS),
]
