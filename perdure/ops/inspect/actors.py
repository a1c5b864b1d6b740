"""Which actors there are, and what their state is."""

import asyncio
from collections.abc import Collection, Container
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from perdure.app import App
from perdure.ops.inspect.views import actor_view, state_view
from perdure_actors.client.listing import Filter
from perdure_actors.client.queries import status_of, stored_state
from perdure_actors.model.status import Status
from perdure_actors.replay.live_state import read_only
from perdure_streams.errors import PerdureError
from perdure_streams.protocol.ids import home, split_address
from perdure_streams.store.admin.scanning import actor_addresses
from perdure_streams.store.operations import reading, searching
from perdure_streams.store.store import Store

# Of each handler.
MOST_MESSAGES = 900
MOST_SCANNED_PAGES = 100


async def lately_used(
    store: Store, handlers: Collection[str], most: int
) -> tuple[list[Status], list[str]]:
    """The latest message of up to `most` actors, newest first.

    If a few busy actors have had all the messages that were looked at, the addresses of others
    make up the number.
    """
    lists = await asyncio.gather(*(_latest(store, name, most) for name in handlers))
    latest: dict[str, str] = {}
    for _, run_id in sorted((row for rows, _ in lists for row in rows), reverse=True):
        latest.setdefault(home(run_id), run_id)
    ids = list(latest.values())[:most]
    records = await reading.run_records(store, ids)
    stored = (status_of(records[run_id], store.vault) for run_id in ids if run_id in records)
    found = [status for status in stored if not status.address.startswith("/")]
    crowded = zip(handlers, lists, strict=True)
    types = {name.partition(".")[0] for name, (_, is_cut) in crowded if is_cut}
    room = most - len(found)
    return found, await _others(store, types, latest, room) if types and room else []


async def _latest(store: Store, handler: str, most: int) -> tuple[list[searching.Listed], bool]:
    """Its newest messages, and whether the search was cut off before it had found enough actors.

    The id of a message begins with its actor's address, so no record is read.
    """
    found: list[searching.Listed] = []
    async with aclosing(searching.candidates(store, Filter(name=handler).search)) as pages:
        async for rows in pages:
            found += rows
            if len({home(run_id) for _, run_id in found}) >= most:
                break
            if len(found) >= MOST_MESSAGES:
                return found, True
    return found, False


async def _others(store: Store, types: Container[str], but: Container[str], most: int) -> list[str]:
    found = set[str]()
    async with aclosing(actor_addresses(store, most_pages=MOST_SCANNED_PAGES)) as addresses:
        async for address in addresses:
            if split_address(address)[0] in types and address not in but:
                found.add(address)
                if len(found) >= most:
                    break
    return sorted(found)


@dataclass
class ShownState:
    """An actor's state as `app.state` gives it or, if it cannot, as it is stored."""

    fields: dict[str, Any]
    #: The version that it is stored in, or 0 if nothing is stored.
    version: int
    #: How it differs from what is stored, or why it does not.
    note: str = ""


async def state_at(app: App, address: str, at: int) -> ShownState:
    stored, version = await stored_state(app.client.store, address, at)
    name, key = split_address(address)
    why = f"The console's code has no actor type {name}."
    if (kind := app.registry.actors.get(name)) is not None:
        try:
            fields = actor_view(read_only(kind, key, stored, version), app.sanitizer)
        except PerdureError as error:
            why = app.sanitizer.text(str(error))
        else:
            is_old = version not in (0, kind.version)
            note = f"Migrated from version {version} to {kind.version}, as a handler would get it."
            return ShownState(fields, version, note if is_old else "")
    note = f"Shown as it is stored, with no migration or defaults. {why}"
    return ShownState(state_view(stored, app.sanitizer), version, note)
