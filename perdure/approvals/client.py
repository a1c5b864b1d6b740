"""An approver's side of approvals. None of it needs a worker."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from perdure.approvals.request import SCOPES
from perdure.approvals.shards import (
    CROWDED,
    MISSING,
    MOST_GRANTS,
    SHARDS,
    ApprovalShard,
    StoredRequest,
    Transaction,
    open_grant,
    request_id,
    shard_for,
)
from perdure.approvals.types import (
    ApprovalNotFound,
    ApprovalRequest,
    Grant,
    Scope,
    ScopeRefused,
)
from perdure_actors.lowlevel import Reader, Registry, check_key, entries, seconds
from perdure_actors.public import (
    HistoryTrimmed,
    InvalidArguments,
    LimitExceeded,
    RunCancelled,
    RunNotFound,
)

# How long a worker gets to handle an order, before its outcome is worked out here.
WORKER_SECONDS = 0.1
# A request's event may be seen before the request has crossed to its shard's partition.
CROSSING_SECONDS = (0.02, 0.1, 0.3, 0.6)
# How long an erase waits for a worker to trim a shard, and how often it looks.
TRIM_SECONDS, TRIM_PAUSE_SECONDS = 10.0, 0.02
REASON_CHARS = 2**20
# How many runs' streams a listing reads together. Thousands of tasks keep the collector busy.
STREAMS_AT_ONCE = 256
# Fixes in errors, for which an operator is shown a command.
LIST_PENDING = "approvals.pending() lists"
LIST_GRANTS = "approvals.grants() lists"
SHORTEN_GRANTS = 'give them expires_in=, or use scope="once"'


class Host(Protocol):
    """What approvals need of their app."""

    registry: Registry


class _Forecast(NamedTuple):
    """A shard as it will be after its waiting mail."""

    shard: ApprovalShard
    #: Of that mail, by mark.
    outcomes: dict[str, Any]
    #: What that mail decides, by the id of the request.
    decisions: dict[str, dict[str, Any]]


class Approvals:
    """`app.approvals`: lists requests and grants, and decides on them."""

    def __init__(self, app: Host) -> None:
        self._app = app
        # A lock serves one event loop, and is dropped once nobody holds it or waits for it.
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    @property
    def _reader(self) -> Reader:
        return Reader.of(self._app.registry)

    async def pending(
        self, project: str | None = None, session: str | None = None, limit: int | None = None
    ) -> list[ApprovalRequest]:
        """The requests that wait for a decision, oldest first; with `limit`, only so many."""
        if limit is not None and (type(limit) is not int or limit < 0):
            raise InvalidArguments(f"limit is {limit!r}. Give a count, or None for all.")
        vault = self._reader.vault
        shards, time = await self._shards(project)
        rows: list[StoredRequest] = []
        for shard in shards:  # each has its requests oldest first
            stored = (StoredRequest.open(vault, row) for row in shard.requests.values())
            rows += islice((f for f in stored if _wanted(f.request, project, session, time)), limit)
        rows = sorted(rows, key=lambda row: row.request.created)[:limit]
        whole = await _with_arguments(self._reader, (row for row in rows if row.after is not None))
        found = (row.request if row.after is None else whole.get(row.request.id) for row in rows)
        return [request for request in found if request is not None]

    async def get(self, id: str) -> ApprovalRequest:
        """One pending request."""
        row = await self._stored(id)
        if row.after is None:
            return row.request
        if request := (await _with_arguments(self._reader, [row])).get(id):
            return request
        raise _not_pending(id)

    async def reveal(self, id: str) -> Any:
        """A pending request's arguments with nothing masked."""
        row = await self._stored(id)
        if not row.request.masked:
            return (await self.get(id)).args
        with suppress(HistoryTrimmed):
            async for entry in self._reader.entries(row.address, row.after or 0):
                if isinstance(entry, entries.Mark) and (entry.value, entry.name) == ("kept", id):
                    return self._reader.vault.open(entry.payload)
        await self._stored(id)  # its run may have been deleted meanwhile
        raise HistoryTrimmed(
            f"The request {id} was made by release 0.1.0, which kept only its masked arguments. "
            "Deny it, and resume its run to have it ask again."
        )

    async def undelivered(self, id: str) -> dict[str, Any] | None:
        """The decision on a request, as in its audit event, while that waits for a worker."""
        return (await self._read(id[0])).decisions.get(id) if id and id[0] in SHARDS else None

    async def _stored(self, id: str) -> StoredRequest:
        check_key("The id of a request", id)
        if id[0] in SHARDS and (sealed := (await self._read(id[0])).shard.requests.get(id)):
            row = StoredRequest.open(self._reader.vault, sealed)
            if _wanted(row.request, None, None, self._now(id[0])):
                return row
        raise _not_pending(id)

    async def count(self) -> int:
        """How many requests are open, without opening any or reading its arguments."""
        return sum(len(shard.requests) for shard in (await self._shards(None))[0])

    async def grants(self, project: str | None = None, session: str | None = None) -> list[Grant]:
        """The standing grants that were given in this project and session, oldest first."""
        vault = self._reader.vault
        shards, time = await self._shards(project)
        found = (open_grant(vault, row) for shard in shards for row in shard.grants.values())
        wanted = (grant for grant in found if _wanted(grant, project, session, time))
        return sorted(wanted, key=lambda grant: grant.created)

    async def grant(
        self,
        id: str,
        scope: Scope = "once",
        expires_in: float | timedelta | None = None,
        by: str | None = None,
    ) -> Grant:
        """Allow a request. A scope wider than `once` also allows the tool's other calls in it."""
        if scope not in SCOPES:
            raise ScopeRefused(f"There is no scope {scope!r}. Use one of {', '.join(SCOPES)}.")
        lasts = None if expires_in is None else seconds(expires_in, "expires_in")
        outcome = await self._decide("grant", id, scope=scope, lasts=lasts, by=_author(by))
        if outcome == CROWDED:
            raise LimitExceeded(
                f"{MOST_GRANTS:,} grants stand beside this one, which is the limit. Revoke some, "
                f"{SHORTEN_GRANTS}."
            )
        if "scopes" in outcome:
            raise ScopeRefused(
                f"The request {id} cannot be granted for its {scope}: its call does not accept "
                f"that scope, or its run has no {scope}. Use {' or '.join(outcome['scopes'])}."
            )
        return replace(Grant(*outcome["grant"]), by=by)

    async def deny(self, id: str, reason: str = "", by: str | None = None) -> None:
        """Refuse a request: its call raises `Denied` with this reason."""
        if not isinstance(reason, str):
            raise InvalidArguments(f"reason is of type {type(reason).__name__}. Pass a string.")
        if len(reason) > REASON_CHARS:
            raise LimitExceeded(
                f"The reason is {len(reason) / REASON_CHARS:.1f} MiB, over the limit of 1 MiB. "
                "Keep large data in a file or an object store, and use its address instead."
            )
        await self._decide("deny", id, reason=reason, by=_author(by))

    async def revoke(self, grant_id: str, by: str | None = None) -> None:
        """End a standing grant. The calls that it has allowed stay allowed."""
        check_key("The id of a grant", grant_id)
        if await self._order("revoke", grant_id, by=_author(by)) == MISSING:
            raise ApprovalNotFound(
                f"No grant {grant_id} stands: it was for one call, or has ended. "
                f"{LIST_GRANTS} those that do."
            )

    async def _decidable(self, id: str, wanted: Callable[[ApprovalRequest], bool]) -> bool:
        """Whether such a request is pending. One that is not `wanted` takes as long as none."""
        reader = self._reader
        for pause in self._pauses() if id and id[0] in SHARDS else ():
            await asyncio.sleep(pause)
            row = (await self._read(id[0]))[0].requests.get(id)
            if row and wanted(StoredRequest.open(reader.vault, row).request):
                return True
        return False

    def _pauses(self) -> tuple[float, ...]:
        return (0, *(CROSSING_SECONDS if self._reader.partitions > 1 else ()))

    async def _erase(self, project: str) -> dict[str, int]:
        """Drop a project's requests and grants. Gives how many of each there were, if any."""
        vault = self._reader.vault
        key = shard_for(vault, project, None, "")
        order = key + vault.digest(project).hex()  # which does not name the project
        if not any((await self._read(key)).shard.of_project(vault, order)):
            return {}
        return dict(zip(("approvals", "grants"), await self._order("erase", order), strict=True))

    async def _shed(self, project: str) -> None:
        """See to it that the project's shard no longer tells of what it had.

        Its history goes only while there is a worker.
        """
        reader = self._reader
        address, last = _address(shard_for(reader.vault, project, None, "")), 0
        for run_id, result in (await reader.kept_results(address)).items():
            if (
                type(result) is dict
                and "grant" in result
                and Grant(*result["grant"]).project == project
            ):
                await reader.take_back(run_id)
        for _ in range(int(TRIM_SECONDS / TRIM_PAUSE_SECONDS)):
            kept = [entry.seq async for entry in reader.recent_entries(address)]
            last = last or max(kept, default=0)
            # The first of the live workers is this process, whether or not it is one.
            if not kept or kept[0] > last or not (await reader.live_workers())[1:]:
                return
            await asyncio.sleep(TRIM_PAUSE_SECONDS)

    async def _decide(self, verb: str, id: str, **details: object) -> Any:
        check_key("The id of a request", id)
        for pause in self._pauses():
            await asyncio.sleep(pause)
            if (outcome := await self._order(verb, id, **details)) != MISSING:
                return outcome
        raise _not_pending(id)

    async def _order(self, verb: str, id: str, **details: object) -> Any:
        if id[0] not in SHARDS:
            return MISSING
        order, mark = ApprovalShard.ref(id[0]).order.target, os.urandom(12).hex()
        call = asyncio.ensure_future(self._reader.call(order, verb, {"id": id, **details}, mark))
        try:
            while not (await asyncio.wait([call], timeout=WORKER_SECONDS))[0]:
                # One at a time: a crowd of slow orders must not each read the whole shard at once.
                async with self._locks.setdefault(call.get_loop(), asyncio.Lock()):
                    if not call.done() and mark in (seen := (await self._read(id[0])).outcomes):
                        return seen[mark]
            return call.result()
        except (RunCancelled, RunNotFound):  # the run that asked was deleted, and the order with it
            return MISSING
        finally:
            call.cancel()

    async def _shards(self, project: str | None) -> tuple[list[ApprovalShard], datetime]:
        keys = SHARDS if project is None else shard_for(self._reader.vault, project, None, "")
        shards = [each.shard for each in await asyncio.gather(*map(self._read, keys))]
        return shards, self._now(keys[0])

    def _now(self, shard: str) -> datetime:
        return datetime.fromtimestamp(self._reader.now(_address(shard)) / 1000, UTC)

    async def _read(self, key: str) -> _Forecast:
        source, address = self._reader, _address(key)
        shard, mail = await source.actor_and_mail(ApprovalShard, address)
        forecast, time = _Forecast(shard, {}, {}), self._now(key)
        for message in mail:
            order = source.vault.open(message.payload)
            transaction = Transaction(
                source.vault, datetime.fromtimestamp(message.time / 1000, UTC), time
            )
            forecast.outcomes[order.get("mark", "")] = shard.apply(
                transaction, order["verb"], order["details"]
            )
            for reply_address, decision in transaction.answers:
                forecast.decisions[request_id(source.vault, key, reply_address)] = decision
        return forecast


def _not_pending(id: str) -> ApprovalNotFound:
    return ApprovalNotFound(
        f"No request with the id {id} is pending. Give a request's own id, in full; if that "
        "is one, it has been decided, has timed out, or its run has ended. "
        f"{LIST_PENDING} those that are pending."
    )


async def _with_arguments(
    source: Reader, rows: Iterable[StoredRequest]
) -> dict[str, ApprovalRequest]:
    """From the streams of the runs that asked. One that has been deleted since is left out."""
    streams: dict[str, list[StoredRequest]] = {}
    for row in rows:
        streams.setdefault(row.address, []).append(row)
    found: dict[str, ApprovalRequest] = {}

    async def search(address: str, rows: list[StoredRequest]) -> None:
        missing = {row.request.id for row in rows}
        with suppress(HistoryTrimmed):
            async for entry in source.entries(address, min(row.after or 0 for row in rows)):
                if request := ApprovalRequest.recorded_in(entry, source.vault):
                    found[request.id] = request
                    missing.discard(request.id)
                    if not missing:
                        return

    left = iter(streams.items())
    while some := list(islice(left, STREAMS_AT_ONCE)):
        await asyncio.gather(*(search(*stream) for stream in some))
    return found


def _wanted(
    item: ApprovalRequest | Grant, project: str | None, session: str | None, time: datetime
) -> bool:
    current = item.expires is None or time < item.expires
    return current and project in (None, item.project) and session in (None, item.session)


def _address(shard: str) -> str:
    return ApprovalShard.ref(shard).order.target.address or ""


def _author(by: str | None) -> str | None:
    return None if by is None else check_key("by", by)
