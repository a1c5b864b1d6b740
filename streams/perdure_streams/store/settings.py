"""What is stored once per app: its format version, its partitions and its wrapped data key."""

import base64
import os
from dataclasses import dataclass
from functools import partial

from perdure_streams.errors import ConfigError, MustRestart, Unreadable
from perdure_streams.protocol.entries import FORMAT
from perdure_streams.protocol.ids import random_id
from perdure_streams.store.script import OPEN, key_prefix
from perdure_streams.store.servers.connect import ask, closing, deadline, explained, pairs
from perdure_streams.store.servers.readiness import MOVING, when_ready
from perdure_streams.store.servers.topology import Topology
from perdure_streams.vault import new_data_key, unwrap_key, wrap_key

CLUSTER_PARTITIONS = 64


@dataclass(frozen=True)
class Settings:
    """An app's identity, its number of partitions and its wrapped data key."""

    id: str
    partitions: int
    wrapped_key: bytes
    importing: bool = False
    #: The app's own secret names and patterns; see masks.py.
    masks: str = ""
    #: Whether it has been given a history store.
    has_history: bool = False

    @classmethod
    def new(cls, topology: Topology, partitions: int | None) -> "Settings":
        partitions = partitions or (CLUSTER_PARTITIONS if topology.cluster else 1)
        return cls(random_id(), partitions, wrap_key(new_data_key(), seal_key(topology)))

    def data_key(self, topology: Topology) -> bytes:
        return open_key(self.wrapped_key, seal_key(topology))

    def is_wrapped_in(self, key: str) -> bool:
        return _fits(self.wrapped_key, key)

    def fields(self, partition: int) -> tuple[str | int, ...]:
        """Only the first partition has the key, so that changing it is one write."""
        shared = ("format", FORMAT, "app", self.id, "partitions", self.partitions)
        if partition:
            return shared
        key = base64.b64encode(self.wrapped_key).decode()
        # An import replaces the data key, and so whatever was sealed with the one before.
        masks = ("masks", self.masks) if self.masks or self.importing else ()
        return (*shared, "key", key, *masks, *(("importing", 1) if self.importing else ()))


def open_key(wrapped: bytes, current: str) -> bytes:
    """Unwrap a data key with the current seal key or, during a rotation, the one before it."""
    old = os.environ.get("PERDURE_OLD_SEAL_KEY")
    return unwrap_key(wrapped, old if old and not _fits(wrapped, current) else current)


def _fits(wrapped: bytes, key: str) -> bool:
    try:
        unwrap_key(wrapped, key)
    except ConfigError:
        return False
    return True


async def agree(
    topology: Topology, app: str, partition: int, proposal: Settings, *, importing: bool = False
) -> Settings:
    """The partition's settings, which are the proposal if it had none.

    An app that is partly imported is refused, except to one who is `importing`.
    """
    opening = partial(_open, topology, key_prefix(app, partition), proposal.fields(partition))
    stored = pairs(await when_ready(opening))
    if not stored.get("format", "").isdigit():
        raise ConfigError(
            f"The key {key_prefix(app, partition)}meta on {topology.label} is not perdure's. "
            "Give the app another name."
        )
    if int(stored["format"]) > FORMAT:
        raise MustRestart(
            f"The app {app} is stored in format {stored['format']}, and this release of perdure "
            f"knows only up to {FORMAT}. Upgrade perdure."
        )
    if "importing" in stored and not importing:
        raise ConfigError(
            f"The import of the app {app} into {topology.label} has not finished. Wait for it, or "
            "if it was cut short, run `perdure import` again."
        )
    try:
        key = base64.b64decode(stored.get("key", ""))
        app_id = stored.get("app") or stored["id"]  # main.lua says why format 1 has another field
        states = "importing" in stored, stored.get("masks", ""), "history" in stored
        return Settings(app_id, int(stored["partitions"]), key, *states)
    except (KeyError, ValueError):
        raise Unreadable(
            f"The settings of the app {app}, in {key_prefix(app, partition)}meta, are damaged. "
            "Restore the data from a backup."
        ) from None


async def _open(topology: Topology, prefix: str, fields: tuple[str | int, ...]) -> list[str]:
    with explained(topology.label):
        try:
            async with closing(await topology.connect(topology.node(prefix))) as connection:
                with deadline(max(topology.timeout, 10.0), topology.label):
                    command = (*OPEN.command(prefix, cached=False), *fields)
                    reply: list[str] = await ask(connection, *command)
                    return reply
        except MOVING:
            await topology.refresh()
            raise


def seal_key(topology: Topology) -> str:
    if topology.seal_key is None:
        raise ConfigError(
            f"PERDURE_SEAL_KEY is not set, and {topology.label} needs it: it protects the secrets "
            "in stored values. Make one with `perdure keygen`, give the same one to every "
            "process of the app, and keep it safe."
        )
    return topology.seal_key
