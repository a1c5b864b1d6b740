"""Finding an app's keys, which needs the right to SCAN, on connections outside the batchers."""

import math
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from redis.asyncio import Connection

from perdure_streams.protocol.commands import Arg
from perdure_streams.store.batcher import REPLY_SECONDS
from perdure_streams.store.script import key_prefix
from perdure_streams.store.servers.connect import closing, deadline, explained
from perdure_streams.store.servers.topology import Node, Topology
from perdure_streams.store.store import Store

KEYS_AT_ONCE = 512


@asynccontextmanager
async def direct(topology: Topology, node: Node) -> AsyncIterator[Connection]:
    """A connection on which nothing is sent again."""
    with explained(topology.label):
        async with closing(await topology.connect(node)) as connection:
            yield connection


async def command(connection: Connection, *words: Arg) -> Any:
    with deadline(REPLY_SECONDS, "the server"):
        await connection.send_command(*words)
        return await connection.read_response()


async def scan(store: Store, pattern: str) -> AsyncGenerator[list[tuple[int, str]]]:
    """Pages of keys, each as its partition and what follows the prefix, which `pattern` matches.

    Nothing is remembered, so if the server's table shrinks meanwhile, a few come twice.
    """
    topology, prefixes = store.topology, dict[Node, list[str]]()
    await topology.refresh()
    for partition in range(store.partitions):
        prefix = key_prefix(store.app, partition)
        prefixes.setdefault(topology.node(prefix), []).append(prefix)
    options = ("MATCH", f"{store.app}:{{*}}:{pattern}", "COUNT", KEYS_AT_ONCE)
    for node, served in prefixes.items():
        async with direct(topology, node) as connection:
            await _require_settled(connection, served)
            cursor = None
            while cursor != b"0":
                cursor, keys = await command(connection, "SCAN", cursor or 0, *options)
                parts = (key.decode().partition("{")[2].partition("}:") for key in keys)
                yield [(int(partition), rest) for partition, _, rest in parts]
            await _require_settled(connection, served)


async def actor_addresses(
    store: Store, prefix: str = "", most_pages: float = math.inf
) -> AsyncGenerator[str]:
    """The address of each actor but the tasks, or of those with a prefix, in no order."""
    start = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) or "[^/]"
    async with aclosing(scan(store, f"a:{start}*")) as pages:
        async for keys in pages:
            for _, key in keys:
                # The pattern also matches other keys, if a user's id has `}:a:` in it.
                if key.startswith(f"a:{prefix}") and not key.startswith("a:/"):
                    yield key[2:]
            if (most_pages := most_pages - 1) <= 0:
                return


async def _require_settled(connection: Connection, prefixes: list[str]) -> None:
    """SCAN would silently miss a slot that is moving, and these commands fail on one."""
    for prefix in prefixes:
        await command(connection, "EXISTS", prefix + "meta", prefix + "never")
