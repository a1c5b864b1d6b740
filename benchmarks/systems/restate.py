"""Restate with four partitions, its SDK under granian, and aiohttp as the client."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import tools
from benchmarks.processes import HOST, SCRIPTS, BenchmarkError, Process, free_ports, until
from benchmarks.systems.base import System

CONFIG = """
base-dir = {data}
default-num-partitions = 4
disable-telemetry = true
listen-mode = "tcp"
bind-ip = "{host}"
bind-address = "{host}:{node}"
advertised-address = "http://{host}:{node}"
[ingress]
bind-address = "{host}:{ingress}"
[admin]
bind-address = "{host}:{admin}"
"""


class Restate(System):
    ready_line = "Started worker-1"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        node, ingress, admin, self._worker_port = free_ports(4)
        self._ingress, self._admin = f"http://{HOST}:{ingress}", f"http://{HOST}:{admin}"
        config = self.folder / "restate.toml"
        data = json.dumps(str(self.folder / "data"))
        config.write_text(
            CONFIG.format(data=data, host=HOST, node=node, ingress=ingress, admin=admin)
        )
        server = Process(self.folder / "restate.log", tools.restate_server(), "-c", config)
        self.server_pid = server.pid
        try:
            # No limit on connections, all kept alive.
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._http:
                await server.prints("Ingress HTTP listening")
                async with self.working("registration"):
                    await until(self._register, "Restate to register the worker", every=0.1)
                yield
        finally:
            server.kill()

    async def _register(self) -> bool:
        try:
            worker = {"uri": f"http://{HOST}:{self._worker_port}"}
            await self._post(f"{self._admin}/deployments", worker)
            await self.task("tally")
        except (aiohttp.ClientError, BenchmarkError):
            return False
        return True

    async def _request(self, method: str, url: str, **options: Any) -> Any:
        headers = {"accept": "application/json"}
        async with self._http.request(method, url, headers=headers, **options) as response:
            body = await response.read()
        if not response.ok:
            raise BenchmarkError(f"{url} gave {response.status}: {body.decode()}")
        return json.loads(body or b"null")

    async def _post(self, url: str, value: object) -> Any:
        return await self._request("POST", url, json=value)

    async def _scalar(self, query: str) -> int:
        (row,) = (await self._post(f"{self._admin}/query", {"query": query}))["rows"]
        return int(next(iter(row.values()), 0) or 0)

    async def version(self) -> str:
        sdk = f"restate-sdk {version('restate-sdk')}, granian {version('granian')}"
        return f"Restate {tools.RESTATE_VERSION} ({sdk})"

    def launch_worker(self, log: Path) -> Process:
        # Workers share the port, so the server finds the survivor at the same address.
        flags = (
            f"--interface asginl --http 2 --loop uvloop --host {HOST} --port {self._worker_port}"
        )
        return Process(log, SCRIPTS / "granian", *flags.split(), "benchmarks.apps.on_restate:app")

    def stop_workers(self) -> None:
        # A graceful stop would wait for the server to close its idle connections.
        while self.workers:
            self.workers.pop().kill()

    async def task(self, name: str, **arguments: Any) -> Any:
        # A Restate handler takes exactly one value.
        value = arguments if len(arguments) > 1 else next(iter(arguments.values()), 0)
        return await self._post(f"{self._ingress}/tasks/{name}", value)

    async def start_waiter(self, key: str, steps: int) -> None:
        before = (await self.task("tally")).get("steps", 0)
        await self._post(f"{self._ingress}/waiter/{key}/run/send", steps)

        async def suspended() -> bool:
            query = "SELECT count(*) FROM sys_invocation WHERE status = 'suspended'"
            executed = (await self.task("tally")).get("steps", 0) - before
            return bool(executed >= steps and await self._scalar(query))

        await until(suspended, "the invocation to be suspended", every=0.2)

    async def wake_waiter(self, key: str) -> int:
        chars, _ = await asyncio.gather(
            self._request("GET", f"{self._ingress}/restate/workflow/waiter/{key}/attach"),
            self._post(f"{self._ingress}/waiter/{key}/go", True),
        )
        return int(chars)

    async def add(self, key: str) -> int:
        return int(await self._post(f"{self._ingress}/counter/{key}/add", 1))

    async def turn(self, key: str, text: str) -> int:
        return int(await self._post(f"{self._ingress}/chat/{key}/turn", text))

    async def stored_bytes(self) -> int:
        journals = await self._scalar(
            "SELECT sum(raw_length) FROM sys_journal WHERE id IN"
            " (SELECT id FROM sys_invocation WHERE target_service_name = 'chat')"
        )
        state = await self._scalar(
            "SELECT sum(value_length) FROM state WHERE service_name = 'chat'"
        )
        return journals + state
