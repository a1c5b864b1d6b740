"""Real servers on loopback, each in a temporary folder. All are context managers.

PERDURE_TEST_SERVER names Redis's program. The default is the one that perdure itself would start.
"""

from tests.support.servers.base import HOST, reserve_port, wait_until
from tests.support.servers.groups import RedisCluster, RedisSentinel
from tests.support.servers.postgres import PostgresServer
from tests.support.servers.proxy import Proxy
from tests.support.servers.single import RedisServer, server_program

__all__ = [
    "HOST",
    "PostgresServer",
    "Proxy",
    "RedisCluster",
    "RedisSentinel",
    "RedisServer",
    "reserve_port",
    "server_program",
    "wait_until",
]
