"""Large values: a payload goes to the history store, and a reference to it goes to Redis.

The layers above the store never see a reference. It is put in as a commit or a command leaves, and
replaced as entries are read. lua/values.lua says how a value is kept for as long as it is needed.
"""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from perdure_streams.protocol import commands, references
from perdure_streams.protocol.commands import Command
from perdure_streams.protocol.commits import Commit
from perdure_streams.protocol.entries import Entry, patch_of
from perdure_streams.protocol.ids import home, home_of_address
from perdure_streams.protocol.limits import LARGE_VALUE_BYTES, MIB
from perdure_streams.protocol.references import is_reference
from perdure_streams.store.operations import moving
from perdure_streams.store.store import Store

if TYPE_CHECKING:
    from perdure_streams.history.database import Database

PART_BYTES = 8 * MIB
# A page of entries ends with the one that takes its large values past this.
PAGE_BYTES = 32 * MIB


async def _upload(store: Store, payload: bytes, place: str) -> bytes:
    """`place` is the home of the run or the actor that is to hold it."""
    reference = references.new_reference(payload)
    value = references.value_id(reference)

    def add(part: int, database: "Database") -> None:
        data = payload[part * PART_BYTES : (part + 1) * PART_BYTES]
        database.add_part_of_value(value, part, data)

    await store.history.call(lambda _: None)  # nothing is reserved while the database is down
    await moving.reserve_value(store, store.partition_of(place), value, place)
    for part in range(-(-len(payload) // PART_BYTES)):
        await store.history.call(partial(add, part))
    return reference


async def upload_commit(store: Store, address: str, commit: Commit) -> None:
    """Give each of its large payloads a reference."""
    while parts := commit.to_upload():
        payload, run = parts[0]
        place = home_of_address(address) if run is None else home(run)
        reference = await _upload(store, payload, place)
        commit.references = {**(commit.references or {}), id(payload): (payload, reference)}


def is_large(store: Store, command: Command) -> bool:
    return len(commands.payload_of(command)) >= LARGE_VALUE_BYTES and store.history.in_use


async def upload_command(store: Store, command: Command) -> Command:
    """The same command, with a reference in place of its large payload."""
    run, payload = str(command[1]), commands.payload_of(command)
    reference = await _upload(store, payload, home(run))
    return tuple(reference if word is payload else word for word in command)


async def resolved(store: Store, payload: bytes) -> bytes:
    """The payload itself, if this is a reference. Empty if the value has been deleted since."""
    if not is_reference(payload):
        return payload
    value, parts = references.value_id(payload), []

    def read(part: int, database: "Database") -> bytes:
        return database.part_of_value(value, part)

    for part in range(-(-references.value_size(payload) // PART_BYTES)):
        parts.append(await store.history.call(partial(read, part)))
    whole = b"".join(parts)
    return whole if references.refers_to(payload, whole) else b""


def has_references(entries: Iterable[Entry]) -> bool:
    for entry in entries:
        if is_reference(entry.payload) or ((patch := patch_of(entry)) and is_reference(patch[2])):
            return True
    return False


async def resolve_entries(store: Store, entries: list[Entry]) -> int:
    """Replace the references of as many entries as make a page, and return how many those are."""
    size = 0
    for count, entry in enumerate(entries, 1):
        entry.payload = await resolved(store, entry.payload)
        size += len(entry.payload)
        if patch := patch_of(entry):
            patch[2] = await resolved(store, patch[2])
            size += len(patch[2])
        if size > PAGE_BYTES:
            return count
    return len(entries)
