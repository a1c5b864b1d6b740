"""What the store needs to know of its servers, and the two set-ups that have only one."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from urllib.parse import quote

import anyio
import redis
from anyio import to_thread
from redis.asyncio import Connection

from perdure_streams.store.servers.connect import (
    CONNECT_TIMEOUT,
    Connector,
    Endpoint,
    closing,
    deadline,
    info,
)
from perdure_streams.store.servers.data_dir import HISTORY_FILE
from perdure_streams.store.servers.embedded import EmbeddedServer
from perdure_streams.store.servers.replicas import is_primary, require_primary, term_of
from perdure_streams.store.servers.urls import Node


class Topology(ABC):
    """Finds the primary for a key and connects to it. The defaults suit a single server."""

    cluster: bool = False
    #: Whether something that perdure can ask decides which replica replaces a primary.
    fails_over: bool = False
    #: Whether it could ever have a replica.
    replicable: bool = False
    seal_key: str | None = None
    #: The URL of a history store of its own, and whether that has been made yet.
    history_url: str | None = None
    has_history = False
    #: Names the server in messages. It never holds a password.
    label: str = "the server"
    #: How many seconds connecting, or a short question, may take.
    timeout: float = CONNECT_TIMEOUT
    #: The last term that is known to have ended, though its primary may not know that.
    ended_term: str | None = None

    @abstractmethod
    def node(self, key: str) -> Node:
        """The primary that served `key` when last heard of. Does no I/O."""

    @abstractmethod
    async def connect(self, node: Node) -> Connection:
        """A new connection with no retries and no read timeout.

        Raises redis-py's `ConnectionError` if the node is down. Discard a connection that has
        failed: used again, it would reconnect by itself, with no deadline and no checks.
        """

    def endpoint(self, node: Node, timeout: float) -> Endpoint:
        """What another process needs to connect to the node, with the current login.

        It blocks while a credential provider is asked, so call it in a thread.
        """
        raise NotImplementedError(f"No other process can reach {self.label}.")

    def primaries(self) -> list[Node]:
        """Every primary, as last heard of."""
        return [self.node("")]

    async def standbys(self, connection: Connection, syncing: int) -> int:
        """How many replicas writes must reach for fear of a promotion, seen by the primary or not.

        The primary sees `syncing` replicas in a full sync. Up to that many may be left out.
        """
        return 0

    async def term(self, connection: Connection) -> str:
        """Names this server's unbroken time as the primary, for `replaced`."""
        return ""

    async def replaced(self, node: Node, term: str) -> bool:
        """Find out whether the node has stopped being the primary, at any time since that term.

        A server that is replaced may keep its connections, and tell them nothing.
        """
        await self.refresh()
        return node not in self.primaries()

    async def refresh(self) -> None:
        """Learn the primaries again. If nobody answers, what was known is kept."""
        return

    async def close(self) -> None:
        """Let go of the server. Connections are closed by whoever opened them."""
        return


class Remote(Topology):
    """Servers that somebody else runs."""

    replicable = True

    def __init__(self, label: str, connector: Connector) -> None:
        self.label = label
        self.seal_key = os.environ.get("PERDURE_SEAL_KEY") or None
        self.timeout = connector.timeout
        self._connector = connector

    async def connect(self, node: Node) -> Connection:
        return await self._connector.connect(node)

    def endpoint(self, node: Node, timeout: float) -> Endpoint:
        return self._connector.endpoint(node, timeout)


class Single(Remote):
    """One address, which a managed service may move from server to server."""

    def __init__(self, label: str, connector: Connector, node: Node) -> None:
        super().__init__(label, connector)
        self._node = node

    def node(self, key: str) -> Node:
        return self._node

    async def term(self, connection: Connection) -> str:
        with deadline(self.timeout, self.label):
            replication = await info(connection, "replication")
        require_primary(replication, self.label)
        return term_of(replication)

    async def replaced(self, node: Node, term: str) -> bool:
        # Only a new connection shows where the address leads now.
        async with closing(await self.connect(node)) as connection:
            with deadline(self.timeout, self.label):
                replication = await info(connection, "replication")
        if not is_primary(replication):
            return True
        if term_of(replication) == term:
            return False
        self.ended_term = term
        return True


class Embedded(Topology):
    """The server of a data folder, restarted whenever it is found dead."""

    # It is known to exist, so silence means a busy machine and not a wrong address.
    timeout = 10.0

    def __init__(self, folder: Path) -> None:
        self._server = EmbeddedServer(folder)
        self._connector = Connector({"socket_connect_timeout": self.timeout})
        # Steps may hold every thread of the default pool while they wait for the server.
        self._threads = anyio.CapacityLimiter(1)
        self.label = f"the embedded server in {self._server.folder}"
        history = self._server.folder / HISTORY_FILE
        self.history_url, self.has_history = f"sqlite:///{quote(str(history))}", history.exists()

    async def join(self) -> None:
        """Start the server, or share the one that is running."""
        try:
            await to_thread.run_sync(self._server.join, limiter=self._threads)
        except BaseException:
            await self.close()
            raise
        self.seal_key = self._server.seal_key

    def node(self, key: str) -> Node:
        # The folder and not the socket, whose path may change when the server is revived.
        return Node(str(self._server.folder))

    async def connect(self, node: Node) -> Connection:
        try:
            return await self._connector.connect(self._socket())
        except redis.ConnectionError:
            await to_thread.run_sync(self._server.revive, limiter=self._threads)
        return await self._connector.connect(self._socket())

    def endpoint(self, node: Node, timeout: float) -> Endpoint:
        return self._connector.endpoint(self._socket(), timeout)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(self._server.leave, limiter=self._threads)

    def _socket(self) -> Node:
        return Node(str(self._server.socket))
