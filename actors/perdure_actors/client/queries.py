"""Reading runs and state, with no worker."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from perdure_actors.api.steps import step
from perdure_actors.model.context import context_for
from perdure_actors.model.messages import refusal
from perdure_actors.model.options import UNTIL_AVAILABLE, Budget
from perdure_actors.model.status import Phase, PlanItem, Status, Usage, moment
from perdure_actors.replay.actor_log import ActorLog
from perdure_actors.replay.journal import Journal, outlasts
from perdure_streams.codec.exceptions import failure_line
from perdure_streams.errors import HistoryTrimmed, InvalidArguments
from perdure_streams.protocol.constants import CARRIED_CEILINGS, REFUSED_EXPIRED, REFUSED_MISSING
from perdure_streams.protocol.entries import Continue, Delayed, End, Entry, Message, Signal
from perdure_streams.protocol.tags import tags_of
from perdure_streams.store.operations import reading
from perdure_streams.store.operations.reading import RunRecord
from perdure_streams.store.store import Store
from perdure_streams.vault import Vault


def status_of(record: RunRecord, vault: Vault) -> Status:
    phase, note = Phase(record.phase), record.note or None
    error = vault.show_note(note) if note and phase is Phase.PARKED else None
    if record.failure:
        error = failure_line(vault.open(record.failure))
    if phase is Phase.QUEUED and not note and record.active not in ("", record.id):
        note = f"its turn, after the run {record.active}"
    return Status(
        id=record.id,
        name=record.name,
        phase=phase,
        address=record.actor,
        created=moment(record.created / 1000),
        ended=moment(record.ended_at) if record.ended_at else None,
        waiting_for=note if phase in (Phase.QUEUED, Phase.WAITING) else None,
        error=error,
        parent=record.parent,
        children=record.children,
        project=record.project,
        session=record.session,
        usage=Usage.of(record.tree_usage),
        own_usage=Usage.of(record.own_usage),
        plan=[PlanItem(**item) for item in vault.open(record.pinned)] if record.pinned else [],
        cursor=record.cursor,
        tags=tags_of(record.tags),
        forked_from=record.forked_from,
        forked_at=int(record.forked_at) or None,
        version=record.version,
    )


async def full_status(store: Store, record: RunRecord) -> Status:
    """With what takes further reads, which a listing leaves out."""
    status = status_of(record, store.vault)
    if record.signalled and record.ended:
        return replace(status, unread_signals=await _unread_signals(store, record))
    return status


async def _unread_signals(store: Store, record: RunRecord) -> dict[str, int]:
    """How many signals of each name a run had been sent and had not taken when it ended."""

    async def entries(first: int, last: int) -> list[Entry]:
        found = reading.history(store, record.actor, first - 1, last) if first <= last else None
        return [entry async for entry in found if entry.run == record.id] if found else []

    with suppress(HistoryTrimmed, ValueError):  # it has been removed meanwhile
        (end,) = await entries(record.ended, record.ended)
        if isinstance(end, End) and end.seen is not None:
            seen, unread = end.seen, end.unread or {}
            since = await entries(min([seen + 1, *unread.values()]), record.signalled)
            return dict(
                Counter(e.name for e in since if isinstance(e, Signal) and outlasts(e, end))
            )
        # It was ended without its code, so only its records tell which it had waited for.
        journal = Journal(await entries(record.origin, record.ended))
        taken = journal.taken_signals(None)
        left = (e for queue in journal.signals.values() for e in queue if e.seq not in taken)
        return dict(Counter(signal.name for signal in left))
    return {}


async def own_budget(store: Store, run_id: str) -> Budget | None:
    """The budget that a run was started with, if any."""
    record = await reading.run_record(store, run_id)
    if record is None or record.is_tombstone:
        raise refusal(REFUSED_EXPIRED if record else REFUSED_MISSING, run_id, b"", store.vault)
    last = max(record.origin, record.mail)
    async for entry in reading.history(store, record.actor, record.origin - 1, last):
        if entry.run == run_id and isinstance(entry, Message | Delayed | Continue):
            ceilings = (entry.options or {}).get(CARRIED_CEILINGS, ())
            return next((Budget(*limits) for owner, *limits in ceilings if owner == run_id), None)
    return None


async def children_to_take_over(store: Store, journal: Journal) -> dict[str, list[str]]:
    """For a run that starts over: the earlier attempts' children that it must not start again.

    Each comes with the names of the at-most-once steps that have begun in it or under it. A child
    with none is kept if one may yet begin, if only in a cleanup: it has not succeeded, or a run
    under it is still at work.
    """
    records = await _records(store, [entry.subject for entry in journal.children.values()])
    kept = {}
    for key, record in zip(journal.children, records, strict=True):
        if record and (
            record.once or record.phase != Phase.DONE or await _busy_under(store, record)
        ):
            kept[key] = record.once.split()
    return kept


async def _records(store: Store, run_ids: Iterable[str]) -> list[RunRecord | None]:
    return await asyncio.gather(*(reading.run_record(store, id_, -1, True) for id_ in run_ids))


async def _busy_under(store: Store, record: RunRecord) -> bool:
    """Whether a run under this one is at work, or has just begun an at-most-once step."""
    level, seen = set(record.children), set[str]()
    while level:
        found = [each for each in await _records(store, level) if each]
        if any(r.once or not r.finished for r in found):
            return True
        seen |= level  # runs with ids of their own may have started each other
        level = {child for each in found for child in each.children} - seen
    return False


async def read_actor_log(store: Store, address: str, at: int | None = None) -> ActorLog | None:
    """The fold of an actor's stream, now or up to an event. None if there is no such actor."""
    loaded = await reading.load(store, address)
    if loaded is None:
        return None
    page: reading.Page | None = loaded.page
    goal = loaded.page.top if at is None else min(at, loaded.page.top)
    if goal < loaded.base:
        return await _fold_from_the_start(store, address, goal)
    actor_log = ActorLog(store.vault, loaded.base, loaded.snapshot)
    while page is not None:
        entries = [entry for entry in page.entries if entry.seq <= goal]
        actor_log.extend(entries, min(page.through, goal), page.skips_mail)
        if actor_log.seen >= goal:
            return actor_log
        page = await reading.scan(store, address, loaded.incarnation, actor_log.seen)
        # A snapshot that was taken meanwhile may have been followed by a trim.
        if (
            page is not None
            and page.through > actor_log.seen
            and await _trimmed(store, address, actor_log.seen)
        ):
            return await read_actor_log(store, address, at)
    return None


async def _trimmed(store: Store, address: str, after: int) -> bool:
    found = await reading.read(store, address, after, after or 1)
    return found is not None and found.trimmed > after


async def _fold_from_the_start(store: Store, address: str, goal: int) -> ActorLog:
    actor_log = ActorLog(store.vault, 0, b"")
    try:
        if goal > 0:
            async for entry in reading.history(store, address, 0, goal):
                actor_log.extend([entry], entry.seq)
            actor_log.extend([], goal)
    except HistoryTrimmed:
        raise HistoryTrimmed(
            f"The state of {address} at event {goal} has been removed by retention. "
            "Ask for a later event."
        ) from None
    return actor_log


async def stored_state(store: Store, address: str, at: int | None) -> tuple[dict[str, Any], int]:
    """The committed state as it is stored, and its version: 0 if nothing is."""
    actor_log = await read_actor_log(store, address, at)
    if at is not None and at > (last := actor_log.seen if actor_log else 0):
        known = f"Its last is {last}" if last else "It has none yet"
        raise InvalidArguments(
            f"{address} has no event {at}. {known}. Leave out at= for the state as it is now."
        )
    return actor_log.committed_state() if actor_log else ({}, 0)


@step(name="perdure.state", retry=UNTIL_AVAILABLE)
async def state_step(address: str, at: int | None) -> tuple[dict[str, Any], int]:
    """Another actor's state changes, so a handler reads it through a step."""
    client: Any = context_for(None)
    return await stored_state(client.store, address, at)
