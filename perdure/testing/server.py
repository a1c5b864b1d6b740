"""A server inside this process. Its clock and its notifications are the test's to control."""

import asyncio
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import msgpack

from perdure_streams.protocol.constants import HEADER_WORDS
from perdure_streams.store.servers.nodes import Topology
from perdure_streams.store.servers.urls import Node

#: Carries out one command, and returns the reply in the shapes of RESP2.
Engine = Callable[..., Any]

_SHIM = b"".join((files(__package__) / name).read_bytes() for name in ("msgpack.lua", "shim.lua"))


def fake_engine() -> Engine:
    # Without lupa, fakeredis would import, and then not know the commands that run scripts.
    if not (find_spec("fakeredis") and find_spec("lupa")):
        raise ImportError(
            "perdure.testing needs fakeredis with Lua, which perdure's extra `testing` brings. "
            "Install that, or run: pip install 'fakeredis[lua]'"
        )
    from fakeredis import FakeRedis, FakeServer

    pool: Any = FakeRedis(server=FakeServer(), protocol=2).connection_pool
    engine = engine_of(pool.get_connection())
    # Exports and imports ask whether the server is durable.
    engine("CONFIG", "SET", "appendonly", "yes", "appendfsync", "always")
    engine("CONFIG", "SET", "no-appendfsync-on-rewrite", "no")
    return engine


def engine_of(connection: Any) -> Engine:
    def execute(*command: Any) -> Any:
        connection.send_command(*command)
        return connection.read_response()

    return execute


class Server:
    """Runs perdure's real scripts, on fakeredis."""

    def __init__(self, engine: Engine, clock: Callable[[int], int]) -> None:
        """`clock` is told how many words a call has, and gives its time in microseconds."""
        self._engine, self._clock = engine, clock
        #: How many commands have come in.
        self.commands = 0
        self.subscribers: dict[bytes, list[Connection]] = {}
        self._scripts: dict[bytes, bytes] = {}
        # A blocking client has a thread and an event loop of its own.
        self._lock = threading.RLock()

    def ask(self, *command: Any) -> Any:
        """Look at the data, or change it, behind perdure's back."""
        with self._lock:
            return self._engine(*command)

    def execute(self, words: list[bytes], sender: "Connection | None" = None) -> Any:
        with self._lock:
            self.commands += 1
            name = words[0].upper()
            if name in (b"EVAL", b"EVALSHA"):
                return self._evaluate(name, words)
            if sender is not None and name in (b"SSUBSCRIBE", b"SUNSUBSCRIBE"):
                self._unsubscribe(sender, [words[1]])
                if name == b"SSUBSCRIBE":
                    self.subscribers.setdefault(words[1], []).append(sender)
                return [name.lower(), words[1], 1]
            return [b"pong", b""] if name == b"PING" else self._engine(*words)

    def forget(self, connection: "Connection") -> None:
        with self._lock:
            self._unsubscribe(connection, list(self.subscribers))

    def _unsubscribe(self, connection: "Connection", channels: list[bytes]) -> None:
        for channel in channels:
            if others := [c for c in self.subscribers.get(channel, ()) if c is not connection]:
                self.subscribers[channel] = others
            else:
                self.subscribers.pop(channel, None)

    def _evaluate(self, name: bytes, words: list[bytes]) -> Any:
        sha = words[1]
        if name == b"EVAL":
            sha, source = _shimmed(words[1])
            if sha not in self._scripts:
                self._scripts[sha] = self._engine("SCRIPT", "LOAD", source)
        now = [b"%d" % part for part in divmod(self._clock(len(unpacked_call(words))), 1_000_000)]
        keys = [*words[3:5], *now, *self.subscribers]
        reply, published = self._engine(
            "EVALSHA", self._scripts.get(sha, sha), len(keys), *keys, *words[5:]
        )
        # Sorted, because the order of a Lua table's keys differs between interpreters.
        for channel, message in sorted(published, key=lambda pair: pair[0]):
            for connection in self.subscribers.get(channel, ()):
                connection.receive([b"smessage", channel, message])
        return reply


def unpacked_call(words: list[bytes]) -> list[bytes]:
    """The command that runs a script, as it would be if the batcher had not packed its words."""
    start = 5 + HEADER_WORDS
    if words[start : start + 1] != [b"packed"]:
        return words
    packed = [word for pack in words[start + 1 :] for word in msgpack.unpackb(pack, raw=True)]
    return words[:start] + packed[HEADER_WORDS:]


@cache
def _shimmed(source: bytes) -> tuple[bytes, bytes]:
    sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    return sha, b"%s\nreturn {(function() %s\nend)(), published}" % (_SHIM, source)


class Connection:
    """As much of redis-py's connection as the store uses."""

    def __init__(self, server: Server) -> None:
        self.server, self.is_connected = server, True
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._replies: deque[Any] = deque()
        self._arrived = asyncio.Event()

    async def send_command(self, *command: str | bytes | int) -> None:
        self.send(words_of(command))

    async def send_packed_command(
        self, packed: bytes | list[bytes], check_health: bool = False
    ) -> None:
        for command in [packed] if isinstance(packed, bytes) else packed:
            self.send(_unpack(command))

    def send(self, words: list[bytes]) -> None:
        try:
            reply = self.server.execute(words, self)
        except Exception as error:
            reply = error
        self.receive(reply)

    def receive(self, reply: Any) -> None:
        self._replies.append(reply)
        if threading.get_ident() == self._thread:
            self._arrived.set()
        else:
            self._loop.call_soon_threadsafe(self._arrived.set)

    async def read_response(self) -> Any:
        while not self._replies:
            if not self.is_connected:
                raise ConnectionError("the connection is closed")
            self._arrived.clear()
            await self._arrived.wait()
        reply = self._replies.popleft()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self.is_connected = False
        self.server.forget(self)
        self._arrived.set()

    async def disconnect(self, nowait: bool = False) -> None:
        self.close()


def words_of(command: Iterable[str | bytes | int]) -> list[bytes]:
    return [word if isinstance(word, bytes) else str(word).encode() for word in command]


def _unpack(packed: bytes) -> list[bytes]:
    words, at = [], packed.index(b"\n") + 1
    while at < len(packed):
        start = packed.index(b"\n", at) + 1
        stop = start + int(packed[at + 1 : start])
        words.append(packed[start:stop])
        at = stop + 2
    return words


class InProcess(Topology):
    """The topology whose one node is a `Server`."""

    label = "the test's server"
    seal_key = "This key seals only data that never leaves a test."

    def __init__(self, server: Server) -> None:
        self.server = server

    def node(self, key: str) -> Node:
        return Node("in-process")

    async def connect(self, node: Node) -> Any:
        return Connection(self.server)
