"""Keeping acknowledged writes out of a log that somebody else's server may have loaded torn.

With `aof-load-truncated yes`, the default, Redis starts from a torn log and leaves a MULTI open in
it; aof.py tells what then happens at the next start. No command shows whether it has. A rewrite
replaces the log with what is in memory, so such a server has to finish one after each start before
a write to it counts.
"""

import asyncio
import logging
from functools import cache
from weakref import WeakSet

import redis
from redis.asyncio import Connection

from perdure_streams.errors import Unavailable
from perdure_streams.store.servers.connect import ask, deadline, info
from perdure_streams.store.servers.nodes import Topology

log = logging.getLogger("perdure")

_POLL_SECONDS = 0.02
_POLLS = 100
# A restart breaks every connection, so one look for each is enough.
_examined: WeakSet[Connection] = WeakSet()


async def require_whole_log(topology: Topology, connection: Connection) -> None:
    """Have the log rewritten, if need be. Raises redis-py's `ConnectionError` while that lasts."""
    if connection in _examined:
        return
    for _ in range(_POLLS):
        with deadline(topology.timeout, topology.label):
            if await _settled(connection, topology.label):
                _examined.add(connection)
                return
        await asyncio.sleep(_POLL_SECONDS)
    raise redis.ConnectionError(
        "it is rewriting its log, in case it started from a torn one. A server that is started "
        "with `aof-load-truncated no` needs no rewrite"
    )


async def _settled(connection: Connection, label: str) -> bool:
    """Whether there is no rewrite to wait for. Asks for one if it is needed."""
    state = await info(connection, "persistence")
    if state.get("aof_enabled") != "1":
        return True
    if state.get("aof_last_write_status") == "err":
        # The server refuses every write with MISCONF meanwhile, and a rewrite would fail too.
        raise Unavailable(
            f"{label} cannot write its log to its disk, which is probably full. Free some space "
            "there, and work goes on."
        )
    failed = state.get("aof_last_bgrewrite_status") == "err"
    if state.get("aof_last_rewrite_time_sec") != "-1" and not failed:
        return True
    try:
        if not await _loads_torn_logs(connection):
            return True
        if failed:
            _warn(label, "its last rewrite failed, and its own log says why")
            return True
        if "1" not in (state.get("aof_rewrite_in_progress"), state.get("aof_rewrite_scheduled")):
            await ask(connection, "BGREWRITEAOF")
    except redis.ResponseError as error:
        if "in progress" not in str(error) and not str(error).startswith("BUSY"):
            _warn(label, str(error).partition(", with args")[0])
            return True
    return False


async def _loads_torn_logs(connection: Connection) -> bool:
    try:
        return "no" not in await ask(connection, "CONFIG", "GET", "aof-load-truncated")
    except redis.exceptions.NoPermissionError:
        raise  # A user who may not even read a setting has no business starting a rewrite.
    except redis.ResponseError:
        return True


@cache
def _warn(label: str, reason: str) -> None:
    log.warning(
        "If %s started from a log that a power cut had torn, its next restart may replace "
        "acknowledged writes. A rewrite of the log prevents that, and perdure could not have one "
        "made: %s. Run BGREWRITEAOF there now. From then on, start it with `aof-load-truncated "
        "no` as docs/servers.md shows, or allow the user +config|get and +bgrewriteaof.",
        label,
        reason,
    )
