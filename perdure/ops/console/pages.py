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

from perdure.ops.console.rendering import app_of, link, page
from perdure.ops.inspect.timeline import timeline
from perdure.ops.inspect.tree import tree
from perdure.ops.inspect.views import sanitized, state_view
from perdure_actors.client.listing import EXACT, Filter, candidates, newest_ids
from perdure_actors.client.queries import status_of, stored_state
from perdure_actors.model.status import Status
from perdure_streams.errors import HistoryTrimmed, HistoryUnavailable
from perdure_streams.protocol import entries as kinds
from perdure_streams.protocol.entries import Entry
from perdure_streams.protocol.ids import actor_address, check_key, home
from perdure_streams.protocol.tags import parse_tags
from perdure_streams.store import masks
from perdure_streams.store.operations import fleet, reading
from perdure_streams.store.store import Store

ROWS = 50
MOST_CANDIDATES = 500
NEARBY_EVENTS = 12
_END = 2**53


def _store(request: Request) -> Store:
    return app_of(request).client.store


def _number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text and not (text.isdecimal() and len(text) < 17):
        raise HTTPException(400, f"{name} must be a whole number, 0 or more.")
    return int(text) if text else None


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
    store = _store(request)
    counts, workers, approvals, recent, parked, failed = await asyncio.gather(
        reading.counts(store),
        _workers(store),
        app_of(request).approvals.count(),
        _glimpse(store, Filter(), 60),
        _glimpse(store, Filter(phase="parked"), 4),
        _glimpse(store, Filter(phase="failed"), 4),
    )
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
        approvals=approvals,
        recent=recent,
        stuck=[*(parked or ()), *(failed or ())][:5],
    )


async def runs(request: Request) -> Response:
    store = _store(request)
    chosen = {name: request.query_params.get(name) or None for name in (*EXACT, "tag")}
    exact: dict[str, Any] = {name: chosen[name] for name in EXACT}
    where = Filter(**exact, tags=parse_tags([chosen["tag"]]) if chosen["tag"] else None)
    counts = await reading.counts(store)
    before = _number(request, "before") or _END
    found, more = await _newest(store, where, ROWS, before)
    older = more and link("/runs", **chosen, before=more)
    names = sorted({name for name, _ in counts} | {chosen["name"] or ""} - {""})
    return page(request, "runs", runs=found, chosen=chosen, older=older, names=names)


async def run(request: Request) -> Response:
    store, run_id = _store(request), request.query_params.get("id", "")
    after = _number(request, "after")
    line, root = await asyncio.gather(timeline(store, run_id, after), tree(store, run_id))
    return page(request, "run", line=line, run=line.status, root=root, after=after)


async def actors(request: Request) -> Response:
    store = _store(request)
    handlers = {name for name, _ in await reading.counts(store) if "." in name}
    lists = await asyncio.gather(*(newest_ids(store, Filter(name=name)) for name in handlers))
    # The id of a message begins with its actor's address.
    latest: dict[str, str] = {}
    for _, run_id in sorted((row for rows in lists for row in rows), reverse=True):
        latest.setdefault(home(run_id), run_id)
    ids = list(latest.values())[:ROWS]
    records = await reading.run_records(store, ids)
    found = [status_of(records[run_id], store.vault) for run_id in ids if run_id in records]
    messages = [status for status in found if not status.address.startswith("/")]
    types = sorted({name.partition(".")[0] for name in handlers})
    return page(request, "actors", latest=messages, types=types)


async def actor(request: Request) -> Response:
    store, query = _store(request), request.query_params
    kind = check_key("The actor's type", query.get("type", ""))
    key = check_key("The actor's key", query.get("key", ""))
    address, wanted = actor_address(kind, key), _number(request, "at")
    extent = await reading.read(store, address, 1, 1)
    if extent is None:
        raise HTTPException(404, f"There is no {kind} with the key {key}. Check both.")
    top = extent.page.top
    at = top if wanted is None else min(wanted, top)
    low = max(min(at - NEARBY_EVENTS, top - 2 * NEARBY_EVENTS), 0)
    nearby = await reading.read(store, address, low, low + 2 * NEARBY_EVENTS)
    try:
        stored, version = await stored_state(store, address, at)
        state = state_view(stored, store.vault.sanitizer)
    except HistoryTrimmed:
        state, version = None, 0
    events = [(entry, _changes_state(entry)) for entry in (nearby.page.entries if nearby else ())]
    values = {"kind": kind, "key": key, "at": at, "top": top, "pinned": wanted is not None}
    return page(request, "actor", state=state, version=version, events=events, **values)


def _changes_state(entry: Entry) -> bool:
    patched = isinstance(entry, kinds.End) and entry.patch
    return isinstance(entry, kinds.State) or bool(patched)


async def approvals(request: Request) -> Response:
    app, query = app_of(request), request.query_params
    chosen = {name: query.get(name) or None for name in ("project", "session")}
    pending, grants = await asyncio.gather(
        app.approvals.pending(**chosen, limit=ROWS + 1), app.approvals.grants(**chosen)
    )
    values = {"more": len(pending) > ROWS, "grants": grants[-ROWS:], "standing": len(grants)}
    return page(request, "approvals", requests=pending[:ROWS], chosen=chosen, **values)


async def schedules(request: Request) -> Response:
    app, query = app_of(request), request.query_params
    project, after = query.get("project") or None, query.get("after", "")
    found, services = await asyncio.gather(
        app.schedules(project, after=after, limit=ROWS + 1), app.services()
    )
    more = found[ROWS:] and link("/schedules", project=project, after=found[ROWS - 1].id)
    values = {"services": services, "project": project, "more": more}
    return page(request, "schedules", schedules=found[:ROWS], **values)


async def workers(request: Request) -> Response:
    return page(request, "workers", workers=await _workers(_store(request)))


def _route(path: str, view: Callable[[Request], Awaitable[Response]]) -> Route:
    async def respond(request: Request) -> Response:
        # A console outlives deploys, and each may add secret names and patterns.
        store = _store(request)
        await masks.refresh(store, store.vault)
        return await view(request)

    return Route(path, respond)


ROUTES = [
    _route("/", overview),
    *(
        _route(f"/{view.__name__}", view)
        for view in (runs, run, actors, actor, approvals, schedules, workers)
    ),
]
