"""A Cluster, and a primary under Sentinels."""

from contextlib import ExitStack

from redis.crc import key_slot

from tests.support.servers.base import HOST, Fixture, wait_until
from tests.support.servers.single import RedisServer


class _Group(Fixture):
    def __init__(self, config):
        self.config = config
        self.servers = []
        self._closing = ExitStack()

    def primaries(self):
        return [s for s in self.servers if s.alive and s.replication()["role"] == "master"]

    def replicas_of(self, primary):
        alive = [server for server in self.servers if server.alive]
        return [s for s in alive if s.replication().get("master_port") == primary.port]

    def close(self):
        self._closing.close()


class RedisCluster(_Group):
    """Three primaries, each with `replicas` replicas. `.servers` has them all."""

    def __init__(self, replicas=1, **config):
        super().__init__({"cluster_enabled": "yes", "cluster_node_timeout": 1000, **config})
        self._replicas = replicas

    @property
    def url(self):
        return next(server for server in self.servers if server.alive).url

    def start(self):
        for _ in range(3 * (1 + self._replicas)):
            # A replica whose offset is still zero is not listed, and pings advance it.
            server = RedisServer(repl_ping_replica_period=1, **self.config)
            server.config["cluster_port"] = server.spare_port()
            self.servers.append(self._closing.enter_context(server))
        primaries = self.servers[:3]
        for index, server in enumerate(primaries):
            first, end = index * 16384 // 3, (index + 1) * 16384 // 3
            _cluster(server, "ADDSLOTSRANGE", first, end - 1)
            _cluster(server, "SET-CONFIG-EPOCH", index + 1)
        for index, server in enumerate(self.servers):
            for other in self.servers[:index]:
                _cluster(server, "MEET", HOST, other.port, other.config["cluster_port"])
        self._await_view(lambda nodes: nodes.count(" connected") == len(self.servers))
        for index, server in enumerate(self.servers[3:]):
            _cluster(server, "REPLICATE", _cluster(primaries[index % 3], "MYID"))
        self._await_view(lambda nodes: nodes.count("slave") == 3 * self._replicas)
        for server in primaries:
            server.await_replicas(self._replicas)

    def owner(self, slot):
        """The live primary of a slot or a key, if it has one."""
        slot = key_slot(slot.encode()) if isinstance(slot, str) else slot
        for server in self.primaries():
            for first, last, (_, port, *_), *_ in _cluster(server, "SLOTS"):
                if first <= slot <= last and port == server.port:
                    return server
        return None

    def kill_primary(self, slot=0, wait=True):
        """SIGKILL the primary of a slot or a key, wait for its successor, and return the dead."""
        victim = self.owner(slot)
        victim.kill()
        if wait:
            wait_until(lambda: self.owner(slot), "a replica to be promoted")
            self._await_view(lambda nodes: nodes.count("master") == 4)
        return victim

    def migrate(self, slot, batch=10):
        """Move a slot, or a key's slot, to another primary `batch` keys at a time; return it."""
        slot = key_slot(slot.encode()) if isinstance(slot, str) else slot
        source = self.owner(slot)
        target, *others = [server for server in self.primaries() if server is not source]
        target_id = _cluster(target, "MYID")
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", target_id)
        with source.client() as client:
            while keys := client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, batch):
                client.migrate(HOST, target.port, keys, 0, 30_000, auth=target.password)
        for server in (target, source, *others):
            _cluster(server, "SETSLOT", slot, "NODE", target_id)
        return target

    def _await_view(self, right):
        def agreed(server):
            nodes = _cluster(server, "NODES")
            healthy = "cluster_state:ok" in _cluster(server, "INFO")
            return healthy and "handshake" not in nodes and right(nodes)

        wait_until(lambda: all(agreed(s) for s in self.servers if s.alive), "the nodes to agree")


def _cluster(server, *command):
    with server.client(decode_responses=True) as client:
        return client.execute_command("CLUSTER", *command)


class RedisSentinel(_Group):
    """A primary and its replicas (`.servers`), watched by three `.sentinels`."""

    service = "perdure"

    def __init__(self, replicas=1, **config):
        super().__init__(config)
        self._replicas = replicas
        self.sentinels = []

    @property
    def url(self):
        login = self.servers[0].url.removeprefix("redis://").rpartition(HOST)[0]
        hosts = ",".join(f"{HOST}:{sentinel.port}" for sentinel in self.sentinels)
        return f"redis+sentinel://{login}{hosts}/{self.service}"

    @property
    def primary(self):
        """The server that every live Sentinel names, or None while they disagree."""
        ports = {state["port"] for state in self._states()}
        return next((server for server in self.servers if {server.port} == ports), None)

    def start(self):
        password = self.config.get("requirepass")
        config = self.config | ({"masterauth": password} if password else {})
        primary = self._closing.enter_context(RedisServer(**config))
        self.servers.append(primary)
        for _ in range(self._replicas):
            replica = RedisServer(replicaof=f"{HOST} {primary.port}", **config)
            self.servers.append(self._closing.enter_context(replica))
        primary.await_replicas(self._replicas)
        watch = [
            f"monitor {self.service} {HOST} {primary.port} 2",
            f"down-after-milliseconds {self.service} 1000",
            f"failover-timeout {self.service} 3000",
            *([f"auth-pass {self.service} {password}"] if password else []),
        ]
        for _ in range(3):
            sentinel = RedisServer(sentinel=True)
            sentinel.config["sentinel"] = watch
            self.sentinels.append(self._closing.enter_context(sentinel))
        wait_until(lambda: all(map(self._informed, self._states())), "the Sentinels to meet")

    def kill_primary(self, wait=True):
        """SIGKILL the primary, wait for its successor, and return the dead server."""
        victim = wait_until(lambda: self.primary, "the Sentinels to agree")
        victim.kill()
        if wait:
            wait_until(lambda: self.primary not in (None, victim), "a replica to be promoted")
        return victim

    def _informed(self, state):
        return state["num-other-sentinels"] == 2 and state["num-slaves"] == self._replicas

    def _states(self):
        for sentinel in self.sentinels:
            if sentinel.alive:
                with sentinel.client() as client:
                    yield client.sentinel_master(self.service)
