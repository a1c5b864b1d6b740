"""Whether the servers keep what they acknowledge, and how many replicas a write must reach.

A write counts once it is on every replica that could be promoted, and, if there is none, on the
primary's disk. A primary that has lost sight of a replica is not believed about its death: that is
just what a primary sees when it is the one being replaced.
"""

import os
import re
from dataclasses import dataclass
from functools import partial
from typing import Literal

import redis
from redis.asyncio import Connection

from perdure_streams.errors import ConfigError
from perdure_streams.store.servers.connect import attempt, closing, deadline, explained, info, pairs
from perdure_streams.store.servers.embedded import OLDEST_VERSION
from perdure_streams.store.servers.nodes import Topology
from perdure_streams.store.servers.probe import probe
from perdure_streams.store.servers.readiness import when_ready
from perdure_streams.store.servers.replicas import (
    Links,
    is_primary,
    links,
    require_primary,
    term_of,
)
from perdure_streams.store.servers.rewriting import require_whole_log
from perdure_streams.store.servers.urls import Node

_SYNCED = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_NEARLY_FULL = 0.9


@dataclass(frozen=True)
class Finding:
    """One fact about one primary.

    `unsafe` is refused unless durability is relaxed, and `unusable` always.
    """

    topic: Literal["version", "role", "eviction", "persistence", "replicas", "memory", "scripts"]
    level: Literal["ok", "warning", "unsafe", "unusable"]
    text: str
    fix: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """What one primary says of itself. Memory is in bytes, and a maximum of 0 is no limit."""

    node: Node
    used_memory: int
    max_memory: int
    wait: int
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Durability:
    """How writes are made to count. Relaxed, they wait for no replica."""

    topology: Topology
    #: The most replicas that any primary's writes had to reach at the start.
    wait: int = 0
    relaxed: bool = False

    @property
    def recheck(self) -> float | None:
        """Seconds after which to ask `replicas_to_wait_for` again, or None for never.

        A replica that joins or comes back can be promoted, and no short WAIT announces it.
        """
        return 1.0 if self.topology.replicable and not self.relaxed else None

    async def replicas_to_wait_for(self, connection: Connection) -> int:
        """The count that WAIT must reach on this idle connection before a write counts.

        Raises redis-py's `ConnectionError` if its server is silent or no longer a primary.
        """
        if self.recheck is None:
            return 0
        topology = self.topology
        await require_whole_log(topology, connection)
        with deadline(topology.timeout, topology.label):
            replication = await info(connection, "replication")
        require_primary(replication, topology.label)
        if term_of(replication) == topology.ended_term:
            raise redis.ConnectionError("the address now leads to another server")
        if replicas := await _count(topology, connection, links(replication)):
            return replicas
        with deadline(topology.timeout, topology.label):
            # With neither a replica nor a synced disk, writes wait for a replica to return.
            return 0 if await _sync_settings(connection) == _SYNCED else 1


async def check_durability(topology: Topology, app: str | None = None) -> Durability:
    """Raise `ConfigError`, with the fix, if a primary could lose a write that it acknowledged.

    Given an app, the same goes for a primary on which its scripts cannot work.
    """
    relaxed = _relaxed()
    reports = await describe(topology, app)
    _refuse(topology, reports, "unusable", "cannot be used", "")
    if relaxed:
        return Durability(topology, relaxed=True)
    way_out = "\nOr set PERDURE_DURABILITY=relaxed to accept the risk."
    _refuse(topology, reports, "unsafe", "could lose acknowledged work", way_out)
    return Durability(topology, wait=max(report.wait for report in reports))


async def describe(topology: Topology, app: str | None = None) -> list[Report]:
    """Examine every primary, and try the app's scripts on it. Nothing is left changed."""
    return await when_ready(partial(_describe, topology, app))


async def _describe(topology: Topology, app: str | None) -> list[Report]:
    with explained(topology.label):
        try:
            return [await _examine(topology, node, app) for node in topology.primaries()]
        except redis.ResponseError:
            await topology.refresh()
            raise


def _relaxed() -> bool:
    setting = os.environ.get("PERDURE_DURABILITY") or "strict"
    if setting not in ("strict", "relaxed"):
        raise ConfigError(f"PERDURE_DURABILITY is {setting!r}. Set it to strict or relaxed.")
    return setting == "relaxed"


def _refuse(topology: Topology, reports: list[Report], level: str, why: str, end: str) -> None:
    lines = []
    for report in reports:
        for finding in report.findings:
            if finding.level == level:
                lines.append(f"- {report.node}: {finding.text}")
                lines.extend(f"    {command}" for command in finding.fix)
    if lines:
        raise ConfigError(f"{topology.label} {why}.\n" + "\n".join(lines) + end)


async def _examine(topology: Topology, node: Node, app: str | None) -> Report:
    async with closing(await topology.connect(node)) as connection:
        with deadline(topology.timeout, node):
            server = await info(connection)
            settings = await _sync_settings(connection)
        connected = links(server)
        replicas = await _count(topology, connection, connected)
        # A replica that is still syncing will soon be there for writes to rest on.
        expected = max(replicas, connected.syncing)
        with deadline(topology.timeout, node):
            waiting = await _replicas(connection, replicas, connected.syncing)
        used, limit = int(server.get("used_memory", 0)), int(server.get("maxmemory", 0))
        findings = [
            _version(server),
            _role(server, topology),
            _eviction(server),
            _persistence(settings, server, expected),
            waiting,
            _memory(used, limit),
        ]
        # perdure sets up the embedded server itself.
        if app and topology.replicable and all(found.level != "unusable" for found in findings):
            findings += await _scripts(topology, node, app, connection)
    return Report(node, used, limit, replicas, tuple(findings))


async def _count(topology: Topology, connection: Connection, connected: Links) -> int:
    """WAIT cannot tell replicas apart, so every one that acknowledges has to be counted."""
    # Twice the timeout, because asking servers that are silent takes one and then succeeds.
    with deadline(2 * topology.timeout, topology.label):
        return max(await topology.standbys(connection, connected.syncing), connected.online)


async def _scripts(
    topology: Topology, node: Node, app: str, connection: Connection
) -> list[Finding]:
    # The probe writes, so its reply waits for the disk.
    with deadline(max(topology.timeout, 10.0), node):
        refusals = await probe(topology, node, app, connection)
    fine = Finding("scripts", "ok", "It allows every command, key and channel that perdure uses.")
    return [Finding("scripts", "unusable", *refusal) for refusal in refusals] or [fine]


async def _sync_settings(connection: Connection) -> dict[str, str] | None:
    """None where CONFIG is forbidden. INFO does not tell how often the log is synced."""
    reply = await attempt(connection, "CONFIG", "GET", *_SYNCED)
    return None if isinstance(reply, Exception) else pairs(reply) or None


def _version(server: dict[str, str]) -> Finding:
    if "valkey_version" in server:
        return Finding("version", "ok", f"Valkey {server['valkey_version']}.")
    version = server.get("redis_version", "0")
    if tuple(map(int, re.findall(r"\d+", version))) >= OLDEST_VERSION:
        return Finding("version", "ok", f"Redis {version}.")
    return Finding("version", "unusable", f"Redis {version} is too old. Upgrade to 7.0 or newer.")


def _role(server: dict[str, str], topology: Topology) -> Finding:
    if is_primary(server):
        return Finding("role", "ok", "It is a primary.")
    if topology.fails_over:
        raise redis.ReadOnlyError("a failover is under way")
    primary = Node(server["master_host"], int(server["master_port"]))
    return Finding("role", "unusable", f"It is a replica. Point the URL at its primary, {primary}.")


def _eviction(server: dict[str, str]) -> Finding:
    # Only readers' positions have a TTL, so the volatile-* policies choose no data.
    policy = server.get("maxmemory_policy", "noeviction")
    if not policy.startswith("allkeys"):
        return Finding("eviction", "ok", f"The policy {policy} evicts none of perdure's data.")
    fix = ("CONFIG SET maxmemory-policy noeviction", "CONFIG REWRITE")
    if server.get("maxmemory") == "0":
        text = f"The policy {policy} will delete actors if maxmemory is ever set. Run:"
        return Finding("eviction", "warning", text, fix)
    text = f"The policy {policy} deletes actors when memory is full. Run, or have your host set:"
    return Finding("eviction", "unsafe", text, fix)


def _persistence(settings: dict[str, str] | None, server: dict[str, str], replicas: int) -> Finding:
    if settings == _SYNCED:
        return Finding("persistence", "ok", "Every write is synced to disk before its reply.")
    wrong = [
        (name, value) for name, value in _SYNCED.items() if (settings or {}).get(name) != value
    ]
    fix = (*(f"CONFIG SET {name} {value}" for name, value in wrong), "CONFIG REWRITE")
    if settings is None and server.get("aof_enabled") != "0":
        fact = "CONFIG GET is forbidden, so appendfsync cannot be checked"
        advice = "Add a replica, or allow the check:"
        fix = ("ACL SETUSER <user> +config|get",)
    else:
        fact, advice = "Writes are not synced to disk before their reply", "Run:"
    if replicas:
        text = f"{fact}: writes rest on its replicas, and stop while it has none. {advice}"
        return Finding("persistence", "warning", text, fix)
    return Finding("persistence", "unsafe", f"{fact}, and it has no replica. {advice}", fix)


async def _replicas(connection: Connection, replicas: int, syncing: int) -> Finding:
    if not replicas and not syncing:
        return Finding("replicas", "ok", "It has no replica to wait for.")
    if isinstance(await attempt(connection, "WAIT", 0, 1), Exception):
        text = "WAIT is forbidden, so a promoted replica may lack writes. Allow it:"
        return Finding("replicas", "unsafe", text, ("ACL SETUSER <user> +wait",))
    text = f"Replicas that each write waits for: {replicas}."
    if syncing:
        text += f" In a full sync: {syncing}. Data is lost if one is promoted before it has ended."
    return Finding("replicas", "warning" if syncing else "ok", text)


def _memory(used: int, limit: int) -> Finding:
    text = f"{used / 2**20:,.1f} MiB in use, " + (
        f"of {limit / 2**20:,.1f} MiB." if limit else "with no limit."
    )
    if limit and used > _NEARLY_FULL * limit:
        return Finding("memory", "warning", f"{text} Raise maxmemory, or delete finished runs.")
    return Finding("memory", "ok", text)
