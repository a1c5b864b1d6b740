"""A Redis server set as in deployment, on a loopback port."""

import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from redis.asyncio import Redis

from benchmarks import tools
from benchmarks.processes import HOST, ROOT, Process, free_ports

CONFIG = ROOT / "deploy" / "redis.conf"


@asynccontextmanager
async def redis_server(folder: Path) -> AsyncIterator[int]:
    """Yields the port."""
    (port,) = free_ports(1)
    settings = {
        "bind": HOST,
        "port": str(port),
        "dir": str(folder),
        "appendonly": "yes",
        "appendfsync": "always",
    }
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    server = Process(folder / "redis.log", tools.redis_server(), CONFIG, *flags)
    try:
        await server.prints("Ready to accept connections")
        yield port
    finally:
        server.kill()


@asynccontextmanager
async def perdure_server(folder: Path) -> AsyncIterator[Redis]:
    """One that apps reach through the environment, here and in the processes started from here."""
    async with redis_server(folder) as port, Redis(host=HOST, port=port) as redis:
        os.environ["PERDURE_URL"] = f"redis://{HOST}:{port}"
        os.environ["PERDURE_SEAL_KEY"] = secrets.token_hex(32)
        yield redis


@asynccontextmanager
async def new_server() -> AsyncIterator[tuple[Redis, Path]]:
    """The same, in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        async with perdure_server(Path(folder)) as redis:
            yield redis, Path(folder)


async def stored_bytes(redis: Redis) -> int:
    memory = await redis.info("memory")
    # Buffers come and go with the traffic, and hold nothing that is kept.
    return int(memory["used_memory"] - memory["mem_clients_normal"] - memory["mem_aof_buffer"])
