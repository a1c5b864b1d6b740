"""Searching all that an app has stored, as it lies or as somebody with its key could read it."""

import base64
import random
import re
from contextlib import suppress

import msgpack
from sqlalchemy import MetaData, select

from perdure_streams.errors import Unreadable

_READS = {
    b"string": lambda client, key: client.get(key),
    b"hash": lambda client, key: client.hgetall(key),
    b"set": lambda client, key: client.smembers(key),
    b"zset": lambda client, key: client.zrange(key, 0, -1),
    b"stream": lambda client, key: client.xrange(key),
    b"none": lambda client, key: None,  # it has gone since the scan
}
# A payload that is stored as text, and the results that are kept of a process's last batch.
_AS_TEXT = re.compile(rb"sealed:([\w+/=]+)").fullmatch
_RESULTS = re.compile(rb"\d+ \d+ (.+)", re.DOTALL).fullmatch


def noise(size):
    """Text that still takes at least so many bytes once it is compressed."""
    return base64.b64encode(random.Random(size).randbytes(size)).decode()


def in_redis(server, app):
    """What each of the app's keys holds, by the key's name without its prefix."""
    found = {}
    for node in server.primaries() if hasattr(server, "primaries") else [server]:
        with node.client() as client:
            for key in client.scan_iter(f"{app.name}:*", count=10_000):
                held = found.setdefault(key.decode().partition("}:")[2], [key])
                held.append(_READS[client.type(key)](client, key))
    return found


async def in_history(app):
    """Every row of every table of a connected app's history store, by table and place."""

    def read(database):
        with database.reading() as connection:
            found = MetaData()
            found.reflect(connection)  # so that no table can be forgotten here
            return {
                f"{name} {at}": list(row)
                for name, table in found.tables.items()
                for at, row in enumerate(connection.execute(select(table)))
            }

    history = app.client.store.history
    return await history.call(read) if history.in_use else {}


async def readable(server, app, *texts):
    """The keys and rows from which somebody with the app's key can read one of the texts."""
    # Data that moves meanwhile is met in one store or in both.
    stored = in_redis(server, app) | await in_history(app)
    return places_with(stored, *texts, vault=app.client.store.vault)


def pieces(value, vault=None):
    """Every string in a value as bytes, at any depth of packing and, given a vault, of sealing."""
    if isinstance(value, dict):
        yield from pieces(list(value.items()), vault)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from pieces(item, vault)
    elif isinstance(value, str):
        yield from pieces(value.encode(), vault)
    elif isinstance(value, bytes):
        yield value
        inner = []
        with suppress(ValueError, TypeError):
            inner.append(msgpack.unpackb(value, raw=True, strict_map_key=False, use_list=False))
        if match := _RESULTS(value):
            inner.append(match[1])
        if match := _AS_TEXT(value):
            inner.append(base64.b64decode(match[1]))
        if vault is not None:
            with suppress(Unreadable):
                inner.append(vault.open_packed(value))
        yield from pieces(inner, vault)


def places_with(stored, *texts, vault=None):
    """The names in `stored`, such as `in_redis` gives, under which one of the texts can be read."""
    wanted = [text.encode() for text in texts]
    return sorted(
        name
        for name, value in stored.items()
        if any(text in piece for piece in pieces(value, vault) for text in wanted)
    )
