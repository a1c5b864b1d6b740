"""Child processes that log to a file and never outlive the benchmark."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
SCRIPTS = Path(sys.executable).parent
HOST = "127.0.0.1"


class BenchmarkError(Exception):
    """A figure cannot be had, or cannot be trusted."""


def free_ports(count: int) -> list[int]:
    # All are held at once, so that no two are the same.
    listeners = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def output_of(*command: str | Path, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise BenchmarkError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return str(done.stdout).strip()


async def until(holds: Callable[[], Awaitable[object]], what: str, every: float = 0.01) -> None:
    try:
        async with asyncio.timeout(60):
            while not await holds():
                await asyncio.sleep(every)
    except TimeoutError:
        raise BenchmarkError(f"waited a minute for {what}") from None


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and its children, both living and ended."""
    parent, total = psutil.Process(pid), 0.0
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Process:
    """A program in a process group of its own, so that a kill takes its children too."""

    def __init__(self, log: Path, *command: str | Path, cwd: Path = ROOT, **options: Any) -> None:
        self.log = log
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=cwd, start_new_session=True, **options
            )
        self.pid = self._child.pid

    async def prints(self, text: str) -> None:
        async def printed() -> bool:
            if self._child.poll() is not None:
                raise BenchmarkError(f"{self.log.stem} exited:\n{self.log.read_text()[-4000:]}")
            return text in self.log.read_text()

        await until(printed, f"{text!r} in {self.log}")

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        if self._child.poll() is None:
            self._child.send_signal(how)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(15)
            self.kill()
