"""Finding an app's actors while it runs. They have no index, so this needs the right to SCAN."""

from collections.abc import AsyncGenerator

from redis.asyncio import Connection

from perdure_streams.store.exclusive import command, direct
from perdure_streams.store.script import key_prefix
from perdure_streams.store.store import Store
from perdure_streams.store.topology import Node

KEYS_AT_ONCE = 2048


async def actor_addresses(store: Store) -> AsyncGenerator[str]:
    """The address of each actor but the tasks, in no order.

    Nothing is remembered, so if the server's table shrinks meanwhile, a few come twice.
    """
    topology, prefixes = store.topology, dict[Node, list[str]]()
    await topology.refresh()
    for partition in range(store.partitions):
        prefix = key_prefix(store.app, partition)
        prefixes.setdefault(topology.node(prefix), []).append(prefix)
    scan = ("MATCH", f"{store.app}:{{*}}:a:[^/]*", "COUNT", KEYS_AT_ONCE)
    for node, served in prefixes.items():
        async with direct(topology, node) as connection:
            await _require_settled(connection, served)
            cursor = None
            while cursor != b"0":
                cursor, keys = await command(connection, "SCAN", cursor or 0, *scan)
                for key in keys:
                    # The pattern also matches other keys, if a user's id has `}:a:` in it.
                    family, _, address = key.decode().partition("}:")[2].partition(":")
                    if family == "a" and not address.startswith("/"):
                        yield address
            await _require_settled(connection, served)


async def _require_settled(connection: Connection, prefixes: list[str]) -> None:
    """SCAN would silently miss a slot that is moving, and these commands fail on one."""
    for prefix in prefixes:
        await command(connection, "EXISTS", prefix + "meta", prefix + "never")
